//! Loads a plugin's program, and traces the verifier's refusal back to its author's source.

use std::ffi::CStr;
use std::slice::from_raw_parts;

use libbpf_rs::libbpf_sys as bpf;
use libbpf_rs::{AsRawLibbpf, Object, OpenObject};

use super::refusal::{self, Line};

/// Enough for the path to any refusal but that of a loop without end.
const LOG_BYTES: usize = 16 << 20;

/// Loads `object`, which is prepared. If the verifier refuses it, the inner error explains why.
pub(crate) fn load(object: OpenObject) -> libbpf_rs::Result<Result<Object, String>> {
    let program = object.progs().find(|program| program.autoload());
    let program = program.ok_or_else(|| std::io::Error::other("it has no such program"))?;
    let program = program.as_libbpf_object().as_ptr();
    let mut log = vec![0u8; LOG_BYTES];
    // SAFETY: libbpf gives null or the array with its length, and null or a string of the BTF's. It
    // keeps both until the object closes, and writes to `log` only in the load below.
    let lines: Vec<_> = unsafe {
        // With no level, libbpf asks for the log only after a refusal.
        bpf::bpf_program__set_log_buf(program, log.as_mut_ptr().cast(), (LOG_BYTES - 1) as _);
        let btf = bpf::bpf_object__btf(object.as_libbpf_object().as_ptr());
        let lines = bpf::bpf_program__line_info(program);
        if btf.is_null() || lines.is_null() {
            return Err(std::io::Error::other("the program has no BTF").into());
        }
        let text = |offset| match bpf::btf__name_by_offset(btf, offset) {
            text if text.is_null() => String::new(),
            text => CStr::from_ptr(text).to_string_lossy().into_owned(),
        };
        let lines = from_raw_parts(lines, bpf::bpf_program__line_info_cnt(program) as usize);
        let lines = lines.iter().map(|line| Line {
            first_insn: line.insn_off,
            file: text(line.file_name_off),
            number: line.line_col >> 10,
            text: text(line.line_off),
        });
        lines.collect()
    };
    let error = match object.load() {
        Ok(object) => return Ok(Ok(object)),
        Err(error) => error,
    };
    let log = CStr::from_bytes_until_nul(&log).unwrap_or_default();
    if log.is_empty() {
        return Err(error);
    }
    let is_cut = log.count_bytes() >= LOG_BYTES - 2;
    Ok(Err(refusal::explain(
        &log.to_string_lossy(),
        is_cut,
        &lines,
    )))
}
