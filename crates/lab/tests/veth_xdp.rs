//! A veth takes what its peer's XDP program sends. Kernels differ here.

use std::os::fd::{AsFd, FromRawFd, OwnedFd};
use std::ptr;
use std::time::Duration;

use anyhow::Result;
use libbpf_rs::libbpf_sys::{self as sys, bpf_insn};
use libbpf_rs::{Xdp, XdpFlags};
use twinpath_lab::{Link, Namespace, Offload, Veth, require_root};

const TIMEOUT: Duration = Duration::from_secs(5);
const SILENCE: Duration = Duration::from_millis(50);
const FRAME: [u8; 64] = [0x88; 64];

const MOVE: u8 = (sys::BPF_ALU64 | sys::BPF_MOV | sys::BPF_K) as u8;
const CALL: u8 = (sys::BPF_JMP | sys::BPF_CALL) as u8;
const EXIT: u8 = (sys::BPF_JMP | sys::BPF_EXIT) as u8;

fn pair() -> Result<(Link, Link)> {
    let (a, b) = (Namespace::without_ipv6()?, Namespace::without_ipv6()?);
    Veth::new().connect(&a, "near", &b, "far")
}

/// Each instruction is an opcode, a destination register and an immediate.
fn attach(link: &Link, instructions: &[(u8, u8, u32)]) -> Result<()> {
    let mut program = vec![bpf_insn::default(); instructions.len()];
    for (slot, &(code, register, imm)) in program.iter_mut().zip(instructions) {
        slot.code = code;
        slot.set_dst_reg(register);
        slot.imm = imm as i32;
    }
    // SAFETY: the string is terminated, the count is that of `program`, and the rest may be null.
    let fd = unsafe {
        sys::bpf_prog_load(
            sys::BPF_PROG_TYPE_XDP,
            ptr::null(),
            c"Dual MIT/GPL".as_ptr(),
            program.as_ptr(),
            program.len() as _,
            ptr::null_mut(),
        )
    };
    assert!(fd >= 0, "cannot load a program: error {fd}");
    // SAFETY: the descriptor is new, and nothing else owns it.
    let fd = unsafe { OwnedFd::from_raw_fd(fd) };
    let attach = || Xdp::new(fd.as_fd()).attach(link.index() as i32, XdpFlags::DRV_MODE);
    Ok(link.namespace().run(attach)?)
}

#[test]
fn redirects_arrive_while_gro_is_on() -> Result<()> {
    require_root!();
    let (near, far) = pair()?;
    let redirect_back = [
        (MOVE, 1, far.index()),
        (MOVE, 2, 0),
        (CALL, 0, sys::BPF_FUNC_redirect),
        (EXIT, 0, 0),
    ];
    attach(&far, &redirect_back)?;
    let port = near.port()?;

    port.send(&FRAME)?;
    assert_eq!(port.recv(TIMEOUT)?, Some(FRAME.into()));

    near.set_offload(Offload::Gro, false)?;
    port.send(&FRAME)?;
    assert_eq!(port.recv(SILENCE)?, None);
    Ok(())
}

#[test]
fn xdp_tx_arrives_where_it_is_accepted() -> Result<()> {
    require_root!();
    let (near, far) = pair()?;
    near.accept_xdp_tx()?;
    attach(&far, &[(MOVE, 0, sys::XDP_TX), (EXIT, 0, 0)])?;
    let port = near.port()?;

    port.send(&FRAME)?;
    assert_eq!(port.recv(TIMEOUT)?, Some(FRAME.into()));
    Ok(())
}
