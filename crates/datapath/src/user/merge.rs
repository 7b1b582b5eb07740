//! GRO for the frames that a worker hands to Linux. The rules are in `engines/merge.c`.

use std::io::IoSlice;
use std::mem::MaybeUninit;

use super::BATCH;
use crate::entry::{self, tp_bytes, tp_merged, tp_offload};

/// Calls `write` for each run of `frames` that can be one, in their order. It gets a
/// `virtio_net_hdr` and the frame, in parts, and the number of frames that this stands for.
///
/// # Panics
/// If there are more than a batch.
pub fn merge(frames: &[&[u8]], with_udp: bool, mut write: impl FnMut(&[IoSlice], usize)) {
    const OFFLOAD: usize = size_of::<tp_offload>();
    let spans: [_; BATCH] = std::array::from_fn(|at| {
        let frame = frames.get(at).copied().unwrap_or_default();
        let (start, length) = (frame.as_ptr(), frame.len() as u32);
        tp_bytes { start, length }
    });
    let mut at = 0;
    while at < frames.len() {
        let (rest, mut merged) = (&spans[at..frames.len()], MaybeUninit::<tp_merged>::zeroed());
        // SAFETY: the spans are those of `frames`, and the C only reads them. `merged` has no padding.
        let (count, merged, bytes) = unsafe {
            let count = entry::tp_merge(
                rest.as_ptr(),
                rest.len() as u32,
                with_udp,
                merged.as_mut_ptr(),
            );
            let bytes = &*merged.as_ptr().cast::<[u8; size_of::<tp_merged>()]>();
            (count as usize, merged.assume_init_ref(), bytes)
        };
        let headers = usize::from(merged.offload.header_length);
        let head = IoSlice::new(&bytes[..OFFLOAD + headers]);
        if count == 1 {
            write(&[head, IoSlice::new(frames[at])], 1);
        } else {
            let mut parts = [head; 1 + BATCH];
            for (part, frame) in parts[1..].iter_mut().zip(&frames[at..][..count]) {
                *part = IoSlice::new(&frame[headers..]);
            }
            write(&parts[..=count], count);
        }
        at += count;
    }
}
