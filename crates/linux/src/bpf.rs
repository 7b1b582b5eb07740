//! The few BPF calls that libbpf-rs has no safe form of, for programs that are not the data path's.

use std::ffi::CStr;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::{io, ptr};

use libbpf_rs::libbpf_sys::{self as sys, bpf_attach_type, bpf_insn, bpf_prog_type};
use libbpf_rs::{AsRawLibbpf, OpenMapMut};

/// BPF_MPROG_MAX.
const MAX_PROGRAMS: usize = 64;

pub const MOVE: u8 = (sys::BPF_ALU64 | sys::BPF_MOV | sys::BPF_K) as u8;
pub const CALL: u8 = (sys::BPF_JMP | sys::BPF_CALL) as u8;
pub const EXIT: u8 = (sys::BPF_JMP | sys::BPF_EXIT) as u8;

/// libbpf returns a negative error number.
fn check(result: i32) -> io::Result<i32> {
    match result {
        0.. => Ok(result),
        _ => Err(io::Error::from_raw_os_error(-result)),
    }
}

/// Loads a tiny program. Each instruction is an opcode, a destination register and an immediate.
pub fn load(kind: bpf_prog_type, name: &CStr, code: &[(u8, u8, u32)]) -> io::Result<OwnedFd> {
    let mut program = vec![bpf_insn::default(); code.len()];
    for (slot, &(opcode, register, immediate)) in program.iter_mut().zip(code) {
        (slot.code, slot.imm) = (opcode, immediate as i32);
        slot.set_dst_reg(register);
    }
    let (name, licence) = (name.as_ptr(), c"Dual MIT/GPL".as_ptr());
    let (start, count) = (program.as_ptr(), program.len() as _);
    // SAFETY: the strings are terminated, the count is that of `program`, and options may be null.
    let fd =
        check(unsafe { sys::bpf_prog_load(kind, name, licence, start, count, ptr::null_mut()) })?;
    // SAFETY: the descriptor is new.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

/// Attaches a program to a TCX hook, until the link is closed.
pub fn link_tcx(program: impl AsFd, ifindex: u32, hook: bpf_attach_type) -> io::Result<OwnedFd> {
    let program = program.as_fd().as_raw_fd();
    // SAFETY: the options may be null.
    let fd = check(unsafe { sys::bpf_link_create(program, ifindex as i32, hook, ptr::null()) })?;
    // SAFETY: the descriptor is new.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

/// Attaches a program to a TCX hook without a link, until the interface goes.
pub fn attach_tcx(program: impl AsFd, ifindex: u32, hook: bpf_attach_type) -> io::Result<()> {
    let program = program.as_fd().as_raw_fd();
    // SAFETY: it takes no pointer.
    check(unsafe { sys::bpf_prog_attach(program, ifindex as i32, hook, 0) }).map(drop)
}

/// The ids of a program and of its link, which is 0 if it has none.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Attached {
    pub program: u32,
    pub link: u32,
}

/// The programs on a TCX hook.
pub fn query_tcx(ifindex: u32, hook: bpf_attach_type) -> io::Result<Vec<Attached>> {
    let (mut programs, mut links) = ([0; MAX_PROGRAMS], [0; MAX_PROGRAMS]);
    let mut options = sys::bpf_prog_query_opts {
        sz: size_of::<sys::bpf_prog_query_opts>() as _,
        prog_ids: programs.as_mut_ptr(),
        link_ids: links.as_mut_ptr(),
        ..Default::default()
    };
    options.__bindgen_anon_1.count = MAX_PROGRAMS as u32;
    // SAFETY: both arrays have room for that count.
    let result = unsafe { sys::bpf_prog_query_opts(ifindex as i32, hook, &mut options) };
    // The kernel has no TCX, the device has gone, or it never had a program.
    if matches!(-result, libc::EINVAL | libc::ENODEV | libc::ENOENT) {
        return Ok(Vec::new());
    }
    check(result)?;
    let attached = programs.into_iter().zip(links);
    let attached = attached.take_while(|&(program, _)| program != 0);
    Ok(Vec::from_iter(
        attached.map(|(program, link)| Attached { program, link }),
    ))
}

/// Keeps a map that asks to be pinned by its name from being pinned, and so from being shared.
pub fn never_pin(map: &mut OpenMapMut<'_>) -> io::Result<()> {
    let map = map.as_libbpf_object().as_ptr();
    // SAFETY: the map is open, and a null path stands for none.
    check(unsafe { sys::bpf_map__set_pin_path(map, ptr::null()) }).map(drop)
}
