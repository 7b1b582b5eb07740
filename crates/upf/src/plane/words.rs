//! The control code's side of the words that packets write: usage, buckets and queues.

use std::mem::offset_of;
use std::sync::atomic::{AtomicU64, Ordering};

use twinpath_datapath::layout::{self, upf_bucket, upf_marks, upf_session, upf_usage};

use super::arenas::{Arenas, Kind};
use super::compile;
use crate::n4::{Count, Marks, Usage, Watch};
use crate::rules::Qer;

fn cell_words<T>(arenas: &Arenas, kind: Kind, cell: u32) -> &[AtomicU64] {
    let words = size_of::<T>() / 8;
    &arenas.array(kind).words()[cell as usize * words..][..words]
}

/// As `upf_widen`.
fn widen(base: u64, low: u64, bits: u32) -> u64 {
    base.wrapping_add_signed((low.wrapping_sub(base) << (64 - bits)) as i64 >> (64 - bits))
}

/// A URR's cell.
pub(super) struct Counters<'a>(&'a [AtomicU64]);

impl<'a> Counters<'a> {
    pub fn at(arenas: &'a Arenas, cell: u32) -> Self {
        Self(cell_words::<upf_usage>(arenas, Kind::Usage, cell))
    }

    pub fn reset(&self) {
        self.0.iter().for_each(|w| w.store(0, Ordering::Relaxed));
    }

    fn read_with(&self, fetch: impl Fn(&AtomicU64) -> u64) -> Usage {
        let [uplink, downlink] = [0, 1].map(|direction| {
            let field = |offset: usize| &self.0[offset / 8 + direction];
            let word = fetch(field(offset_of!(upf_usage, word))) >> 1;
            let base = |offset| field(offset).load(Ordering::Relaxed);
            let bits = layout::UPF_USAGE_BYTE_BITS;
            let bytes = widen(base(offset_of!(upf_usage, base_bytes)), word, bits);
            let packets = widen(
                base(offset_of!(upf_usage, base_packets)),
                word.wrapping_sub(bytes) >> bits,
                layout::UPF_USAGE_PACKET_BITS,
            );
            Count { bytes, packets }
        });
        Usage { uplink, downlink }
    }

    pub fn read(&self) -> Usage {
        self.read_with(|word| word.load(Ordering::SeqCst))
    }

    /// The last reading. A packet that it lacks is dropped.
    pub fn seal(&self) -> Usage {
        self.read_with(|word| word.fetch_or(layout::UPF_USAGE_SEALED.into(), Ordering::SeqCst))
    }

    /// `serial` differs from that of the watch before.
    pub fn watch(&self, watch: Watch, serial: u64) {
        let raw = |marks: Marks| -> [u64; 3] {
            bytemuck::cast(upf_marks {
                direction: [marks.uplink, marks.downlink],
                total: marks.total,
            })
        };
        let (report, stop) = (raw(watch.report), raw(watch.stop));
        let nearest = std::array::from_fn(|at| report[at].min(stop[at]));
        for (offset, marks) in [
            (offset_of!(upf_usage, report), report),
            (offset_of!(upf_usage, stop), stop),
            (offset_of!(upf_usage, nearest), nearest),
        ] {
            for (word, mark) in self.0[offset / 8..].iter().zip(marks) {
                word.store(mark, Ordering::Relaxed);
            }
        }
        let armed = u64::from(watch != Watch::NONE) * ((serial << 1) | 1);
        self.0[offset_of!(upf_usage, watch) / 8].store(armed, Ordering::Release);
    }
}

/// A bucket whose rate changes starts afresh: its debt was in the old rate's time.
pub(super) fn set_rates(arenas: &Arenas, cell: u32, qer: &Qer, is_new: bool) {
    for (direction, kbps) in (0..).zip(compile::rates(qer)) {
        let words = cell_words::<upf_bucket>(arenas, Kind::Qer, cell * 2 + direction);
        let (cost, word) = (
            compile::cost(kbps),
            &words[offset_of!(upf_bucket, cost) / 8],
        );
        if is_new || word.load(Ordering::Relaxed) != cost {
            word.store(cost, Ordering::Relaxed);
            words[offset_of!(upf_bucket, due) / 8].store(0, Ordering::Relaxed);
        }
    }
}

pub(super) fn set_ipv6(arenas: &Arenas, cell: u32, address: layout::tp_addr) {
    let words = cell_words::<upf_session>(arenas, Kind::Session, cell);
    for (word, half) in words[offset_of!(upf_session, ipv6) / 8..]
        .iter()
        .zip(address.word)
    {
        word.store(half, Ordering::Relaxed);
    }
}

/// One direction's queue word.
pub(super) struct Queue<'a>(&'a AtomicU64);

impl<'a> Queue<'a> {
    const FULL: u64 = 1 << layout::UPF_QUEUE_FULL_SHIFT;

    pub fn at(arenas: &'a Arenas, cell: u32, direction: usize) -> Self {
        let words = cell_words::<upf_session>(arenas, Kind::Session, cell);
        Self(&words[offset_of!(upf_session, queue) / 8 + direction])
    }

    /// Has new packets follow through the slow path, as if one were on its way.
    pub fn hold(&self) {
        self.0.fetch_add(1, Ordering::SeqCst);
    }

    /// A packet has been sent or buffered, or a hold is over.
    pub fn advance(&self) {
        let step = |word: u64| match word as u32 {
            0 => None,
            1 => Some(word & Self::FULL),
            _ => Some(word - 1),
        };
        let _ = self
            .0
            .fetch_update(Ordering::SeqCst, Ordering::SeqCst, step);
    }

    pub fn set_full(&self, full: bool) {
        match full {
            true => self.0.fetch_or(Self::FULL, Ordering::Relaxed),
            false => self.0.fetch_and(!Self::FULL, Ordering::Relaxed),
        };
    }
}
