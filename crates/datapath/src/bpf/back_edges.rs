//! Makes every loop end in a jump, for the verifier of Linux 6.1.
//!
//! That verifier takes a loop only if a jump closes it. Clang sometimes puts a loop's last block
//! in front of its first, so that it closes by falling through, and no way of writing the C rules
//! that out. So each fall into a jump's target becomes a jump by zero. The kernel removes those
//! once it has verified the program, and they cost nothing when it runs.

use std::ptr::NonNull;
use std::{io, slice};

use libbpf_rs::libbpf_sys::{self as bpf, bpf_insn};

const JUMP: u8 = (bpf::BPF_JMP | bpf::BPF_JA) as u8;
const CALL: u8 = (bpf::BPF_JMP | bpf::BPF_CALL) as u8;
const EXIT: u8 = (bpf::BPF_JMP | bpf::BPF_EXIT) as u8;

fn is_jump(insn: &bpf_insn) -> bool {
    let class = u32::from(insn.code & 7);
    (class == bpf::BPF_JMP || class == bpf::BPF_JMP32) && insn.code != CALL && insn.code != EXIT
}

fn calls_subprogram(insn: &bpf_insn) -> bool {
    insn.code == CALL && u32::from(insn.src_reg()) == bpf::BPF_PSEUDO_CALL
}

/// The instructions with the jumps put in, and the new place of each old one.
fn padded(old: &[bpf_insn]) -> io::Result<(Vec<bpf_insn>, Vec<usize>)> {
    let target = |at: usize, by: i32| (at + 1).wrapping_add_signed(by as isize);
    let mut is_target = vec![false; old.len()];
    for (at, insn) in old.iter().enumerate().filter(|(_, insn)| is_jump(insn)) {
        is_target[target(at, insn.off.into())] = true;
    }
    let (mut new, mut place) = (Vec::<bpf_insn>::new(), Vec::new());
    for (insn, is_target) in old.iter().zip(is_target) {
        if is_target
            && new
                .last()
                .is_some_and(|last| !is_jump(last) && last.code != EXIT)
        {
            new.push(bpf_insn {
                code: JUMP,
                ..Default::default()
            });
        }
        place.push(new.len());
        new.push(*insn);
    }
    for (at, insn) in old.iter().enumerate() {
        let distance = |by| place[target(at, by)] as i32 - place[at] as i32 - 1;
        if is_jump(insn) {
            new[place[at]].off = distance(insn.off.into())
                .try_into()
                .map_err(io::Error::other)?;
        } else if calls_subprogram(insn) {
            new[place[at]].imm = distance(insn.imm);
        }
    }
    Ok((new, place))
}

/// # Safety
/// `program` must be of an object that is prepared and not yet loaded, and not otherwise in use.
pub(super) unsafe fn pad(program: NonNull<bpf::bpf_program>) -> io::Result<()> {
    let program = program.as_ptr();
    // SAFETY: libbpf gives each of a program's arrays with its length, and keeps them until the
    // object closes. `set_insns` copies, and the old instructions are not used after it.
    unsafe {
        let count = bpf::bpf_program__insn_cnt(program) as usize;
        let (mut new, place) = padded(slice::from_raw_parts(
            bpf::bpf_program__insns(program),
            count,
        ))?;
        let functions = bpf::bpf_program__func_info(program);
        for at in 0..bpf::bpf_program__func_info_cnt(program) as usize {
            let offset = &mut (*functions.add(at)).insn_off;
            *offset = place[*offset as usize] as u32;
        }
        let lines = bpf::bpf_program__line_info(program);
        for at in 0..bpf::bpf_program__line_info_cnt(program) as usize {
            let offset = &mut (*lines.add(at)).insn_off;
            *offset = place[*offset as usize] as u32;
        }
        match bpf::bpf_program__set_insns(program, new.as_mut_ptr(), new.len() as _) {
            0 => Ok(()),
            error => Err(io::Error::from_raw_os_error(-error)),
        }
    }
}
