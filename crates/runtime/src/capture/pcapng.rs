//! The blocks of a capture, little-endian, as in draft-ietf-opsawg-pcapng.

use twinpath_datapath::Engine;
use twinpath_datapath::tap::{Fate, SNAP_LENGTH, Tapped};

const SECTION: u32 = 0x0a0d_0d0a;
const INTERFACE: u32 = 1;
pub(super) const STATISTICS: u32 = 5;
pub(super) const PACKET: u32 = 6;
const BYTE_ORDER: u32 = 0x1a2b_3c4d;
const ETHERNET: u32 = 1;

const OPT_COMMENT: u16 = 1;
const IF_NAME: u16 = 2;
const SHB_USERAPPL: u16 = 4;
const ISB_OSDROP: u16 = 7;
const IF_TSRESOL: u16 = 9;
/// Where [`end`] puts the value of its option.
pub(super) const LOST_AT: usize = 24;

fn block(out: &mut Vec<u8>, kind: u32, fields: &[u32], data: &[u8], options: &[(u16, &[u8])]) {
    let start = out.len();
    let padded = |out: &mut Vec<u8>, bytes: &[u8]| {
        out.extend(bytes);
        out.resize(out.len().next_multiple_of(4), 0);
    };
    out.extend(
        [kind, 0]
            .iter()
            .chain(fields)
            .flat_map(|it| it.to_le_bytes()),
    );
    padded(out, data);
    for &(code, value) in options.iter().chain(&[(0, &[][..])]) {
        out.extend(
            [code, value.len() as u16]
                .map(u16::to_le_bytes)
                .as_flattened(),
        );
        padded(out, value);
    }
    let length = ((out.len() - start + 4) as u32).to_le_bytes();
    out[start + 4..][..4].copy_from_slice(&length);
    out.extend(length);
}

pub(super) fn start(interfaces: &[String]) -> Vec<u8> {
    let mut out = Vec::new();
    // Version 1.0, and a length that is not known.
    let fields = [BYTE_ORDER, 1, u32::MAX, u32::MAX];
    let program = concat!("twinpath ", env!("CARGO_PKG_VERSION")).as_bytes();
    block(&mut out, SECTION, &fields, &[], &[(SHB_USERAPPL, program)]);
    for name in interfaces {
        let options = [(IF_NAME, name.as_bytes()), (IF_TSRESOL, &[9])];
        block(&mut out, INTERFACE, &[ETHERNET, SNAP_LENGTH], &[], &options);
    }
    out
}

pub(super) fn packet(out: &mut Vec<u8>, packet: &Tapped, time_ns: u64) {
    let verdict = match packet.fate {
        Fate::Dropped => "dropped",
        Fate::Passed => "passed",
        Fate::Forwarded => "forwarded",
        Fate::Delivered => "via_linux",
    };
    let engine = match packet.engine {
        Engine::Kernel => "kernel",
        Engine::User => "user",
    };
    let comment = format!("verdict={verdict} engine={engine}");
    let (high, low) = ((time_ns >> 32) as u32, time_ns as u32);
    let kept = packet.bytes.len() as u32;
    let fields = [packet.port.into(), high, low, kept, packet.length];
    let options = [(OPT_COMMENT, comment.as_bytes())];
    block(out, PACKET, &fields, &packet.bytes, &options);
}

/// The losses of all interfaces are given as the first one's.
pub(super) fn end(time_ns: u64, lost: u64) -> Vec<u8> {
    let mut out = Vec::new();
    let fields = [0, (time_ns >> 32) as u32, time_ns as u32];
    let options = [(ISB_OSDROP, &lost.to_le_bytes()[..])];
    block(&mut out, STATISTICS, &fields, &[], &options);
    out
}
