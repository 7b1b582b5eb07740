//! Loads a function that was built outside, with its code in the place of the engine's call of it.
//!
//! A call and its return cost several times a tail call, and a tail call would need a second one to
//! come back. The engine keeps no register across the call, so the function's instructions can
//! stand there as they are. Only its stack moves, to below the engine's.

use std::ffi::CStr;
use std::io;
use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr::NonNull;
use std::slice::from_raw_parts;

use libbpf_rs::libbpf_sys::{self as bpf, bpf_func_info, bpf_insn, bpf_line_info};

use super::back_edges::{EXIT, JUMP, calls_subprogram, is_jump, padded};
use super::refusal::{self, Line};

const FRAME_POINTER: u8 = 10;
const ADD: u8 = (bpf::BPF_ALU64 | bpf::BPF_ADD | bpf::BPF_K) as u8;
/// Enough for the path to any refusal but that of a loop without end.
const LOG_BYTES: usize = 16 << 20;

/// Whether it loads from or stores to an offset from the frame pointer.
fn accesses_stack(insn: &bpf_insn) -> bool {
    match u32::from(insn.code & 7) {
        bpf::BPF_LDX => insn.src_reg() == FRAME_POINTER,
        bpf::BPF_ST | bpf::BPF_STX => insn.dst_reg() == FRAME_POINTER,
        _ => false,
    }
}

/// Whether it begins to work out an address on the stack.
fn takes_stack_address(insn: &bpf_insn) -> bool {
    u32::from(insn.code & 0xf) == bpf::BPF_ALU64 | bpf::BPF_X && insn.src_reg() == FRAME_POINTER
}

/// The bytes of stack that a function uses.
fn depth(insns: &[bpf_insn]) -> i16 {
    let lowest = insns.iter().enumerate().filter_map(|(at, insn)| {
        if takes_stack_address(insn) {
            let is_offset = |add: &&bpf_insn| add.code == ADD && add.dst_reg() == insn.dst_reg();
            return insns[at..].iter().find(is_offset).map(|add| add.imm as i16);
        }
        accesses_stack(insn).then_some(insn.off)
    });
    -(lowest.min().unwrap_or(0).min(0) & !7)
}

/// A program whose subprogram `body` has moved to where the first `main` instructions call it.
/// Each instruction comes with its old place.
fn spliced(
    old: &[bpf_insn],
    main: usize,
    body: std::ops::Range<usize>,
) -> io::Result<Vec<(bpf_insn, usize)>> {
    let target = |at: usize, by: i32| (at + 1).wrapping_add_signed(by as isize);
    let below = depth(&old[..main]);
    let (mut new, mut place) = (Vec::new(), vec![0; old.len()]);
    // The new places of jumps whose new targets are known.
    let mut aimed = Vec::new();
    for at in (0..old.len()).filter(|at| !body.contains(at)) {
        place[at] = new.len();
        if !(at < main && calls_subprogram(&old[at]) && target(at, old[at].imm) == body.start) {
            new.push((old[at], at));
            continue;
        }
        for at in body.clone() {
            let mut insn = old[at];
            place[at] = new.len();
            if accesses_stack(&insn) {
                insn.off = insn.off.saturating_sub(below);
            }
            new.push((insn, at));
            if takes_stack_address(&insn) {
                let mut add = bpf_insn {
                    code: ADD,
                    imm: (-below).into(),
                    ..Default::default()
                };
                add.set_dst_reg(insn.dst_reg());
                new.push((add, at));
            }
        }
        for at in body.clone() {
            if old[at].code == EXIT {
                new[place[at]].0.code = JUMP;
                aimed.push((place[at], Some(new.len())));
            } else if is_jump(&old[at]) {
                let to = target(at, old[at].off.into());
                aimed.push((place[at], body.contains(&to).then(|| place[to])));
            }
        }
    }
    let astray = || io::Error::other("a jump leads too far: the function is too long");
    for (from, (insn, at)) in new.iter_mut().enumerate() {
        if calls_subprogram(insn) {
            insn.imm =
                *place.get(target(*at, insn.imm)).ok_or_else(astray)? as i32 - from as i32 - 1;
        } else if is_jump(insn) && !body.contains(at) {
            aimed.push((from, place.get(target(*at, insn.off.into())).copied()));
        }
    }
    for (from, to) in aimed {
        let distance = to.and_then(|to| (to as i32 - from as i32 - 1).try_into().ok());
        new[from].0.off = distance.ok_or_else(astray)?;
    }
    Ok(new)
}

/// Loads `program`. If the verifier refuses it, the inner error explains why.
///
/// # Safety
/// `program` must be of `object`, which must be prepared and have BTF.
pub(super) unsafe fn load(
    object: NonNull<bpf::bpf_object>,
    program: NonNull<bpf::bpf_program>,
) -> io::Result<Result<OwnedFd, String>> {
    let (object, program) = (object.as_ptr(), program.as_ptr());
    // SAFETY: libbpf gives each of a program's arrays with its length, and keeps them and the BTF
    // until the object closes.
    let (btf, entry, old, functions, lines) = unsafe {
        let btf = bpf::bpf_object__btf(object);
        let (functions, lines) = (
            bpf::bpf_program__func_info(program),
            bpf::bpf_program__line_info(program),
        );
        if btf.is_null() || functions.is_null() || lines.is_null() {
            return Err(io::Error::other("the program has no BTF"));
        }
        (
            btf,
            bpf::btf__find_by_name_kind(btf, c"tp_outside_run".as_ptr(), bpf::BTF_KIND_FUNC),
            from_raw_parts(
                bpf::bpf_program__insns(program),
                bpf::bpf_program__insn_cnt(program) as usize,
            ),
            from_raw_parts(functions, bpf::bpf_program__func_info_cnt(program) as usize),
            from_raw_parts(lines, bpf::bpf_program__line_info_cnt(program) as usize),
        )
    };
    let start = |number: usize| {
        functions
            .get(number)
            .map_or(old.len(), |f| f.insn_off as usize)
    };
    let number = functions.iter().position(|f| f.type_id as i32 == entry);
    let number =
        number.ok_or_else(|| io::Error::other("the program does not call the function"))?;
    let (insns, origins): (Vec<_>, Vec<_>) =
        spliced(old, start(1), start(number)..start(number + 1))?
            .into_iter()
            .unzip();
    let (insns, places) = padded(&insns)?;

    let (mut new_functions, mut new_lines, mut sources) = (Vec::new(), Vec::new(), Vec::new());
    let mut last = None;
    for (origin, place) in origins.into_iter().zip(places) {
        if last.replace(origin) == Some(origin) {
            continue;
        }
        let insn_off = place as u32;
        let function = functions
            .iter()
            .find(|f| f.insn_off as usize == origin && f.type_id as i32 != entry);
        new_functions.extend(function.map(|f| bpf_func_info { insn_off, ..*f }));
        if let Ok(at) = lines.binary_search_by_key(&(origin as u32), |line| line.insn_off) {
            new_lines.push(bpf_line_info {
                insn_off,
                ..lines[at]
            });
            sources.push(origin >= start(1));
        }
    }

    let mut options = bpf::bpf_prog_load_opts {
        sz: size_of::<bpf::bpf_prog_load_opts>() as _,
        func_info: new_functions.as_ptr().cast(),
        func_info_cnt: new_functions.len() as u32,
        func_info_rec_size: size_of::<bpf_func_info>() as u32,
        line_info: new_lines.as_ptr().cast(),
        line_info_cnt: new_lines.len() as u32,
        line_info_rec_size: size_of::<bpf_line_info>() as u32,
        ..Default::default()
    };
    let mut log = vec![0u8; LOG_BYTES];
    // With no level, libbpf asks for the log only after a refusal.
    (options.log_buf, options.log_size) = (log.as_mut_ptr().cast(), LOG_BYTES as u32 - 1);
    // SAFETY: the program is alive, and all that `options` points to outlives the call.
    let result = unsafe {
        options.prog_btf_fd = bpf::btf__fd(btf) as u32;
        options.prog_flags = bpf::bpf_program__flags(program);
        options.expected_attach_type = bpf::bpf_program__expected_attach_type(program);
        let (kind, name) = (
            bpf::bpf_program__type(program),
            bpf::bpf_program__name(program),
        );
        let license = c"Dual MIT/GPL".as_ptr();
        bpf::bpf_prog_load(
            kind,
            name,
            license,
            insns.as_ptr(),
            insns.len() as _,
            &mut options,
        )
    };
    if result >= 0 {
        // SAFETY: the descriptor is new, and ours.
        return Ok(Ok(unsafe { OwnedFd::from_raw_fd(result) }));
    }
    let log = CStr::from_bytes_until_nul(&log)
        .unwrap_or_default()
        .to_string_lossy();
    if log.is_empty() {
        return Err(io::Error::from_raw_os_error(-result));
    }
    let text = |offset| {
        // SAFETY: libbpf gives null, or a string of the BTF's.
        let text = unsafe {
            bpf::btf__name_by_offset(btf, offset)
                .as_ref()
                .map(|c| CStr::from_ptr(c))
        };
        text.unwrap_or_default().to_string_lossy().into_owned()
    };
    let line_of = |insn: u32| {
        let at = new_lines
            .partition_point(|line| line.insn_off <= insn)
            .checked_sub(1)?;
        let line = sources[at].then_some(&new_lines[at])?;
        Some(Line {
            file: text(line.file_name_off),
            number: line.line_col >> 10,
            text: text(line.line_off),
        })
    };
    Ok(Err(refusal::explain(
        &log,
        -result == libc::ENOSPC,
        line_of,
    )))
}
