//! The control code's side of the words that packets write: usage, buckets and queues.

use std::mem::offset_of;
use std::sync::atomic::{AtomicU64, Ordering};

use twinpath_datapath::Array;
use twinpath_datapath::layout::{
    self, upf_bucket, upf_drops, upf_marks, upf_session, upf_usage, upf_usage_rest,
};

use super::arenas::{Arenas, Kind};
use super::compile;
use crate::n4::{Count, Marks, Usage, Watch};
use crate::rules::Qer;

fn cell_words<T>(array: &Array, cell: u32) -> &[AtomicU64] {
    let words = size_of::<T>() / 8;
    &array.words()[cell as usize * words..][..words]
}

/// As `upf_widen`.
fn widen(base: u64, low: u64, bits: u32) -> u64 {
    base.wrapping_add_signed((low.wrapping_sub(base) << (64 - bits)) as i64 >> (64 - bits))
}

/// A URR's cell.
pub(super) struct Counters<'a> {
    usage: &'a [AtomicU64],
    rest: &'a [AtomicU64],
    drops: &'a [AtomicU64],
}

impl<'a> Counters<'a> {
    pub fn at(arenas: &'a Arenas, cell: u32) -> Self {
        Self {
            usage: cell_words::<upf_usage>(arenas.array(Kind::Usage), cell),
            rest: cell_words::<upf_usage_rest>(&arenas.usage_rests, cell),
            drops: cell_words::<upf_drops>(&arenas.drops, cell),
        }
    }

    pub fn reset(&self) {
        for word in self.usage.iter().chain(self.rest).chain(self.drops) {
            word.store(0, Ordering::Relaxed);
        }
    }

    fn read_with(&self, fetch: impl Fn(&AtomicU64) -> u64) -> Usage {
        let [uplink, downlink] = [0, 1].map(|direction| {
            let at = |offset: usize| offset / 8 + direction;
            let word = fetch(&self.usage[at(offset_of!(upf_usage, word))]) >> 1;
            let (bits, base) = (
                layout::UPF_USAGE_BYTE_BITS,
                &self.usage[at(offset_of!(upf_usage, base_bytes))],
            );
            let bytes = widen(base.load(Ordering::Relaxed), word, bits);
            let packets = widen(
                self.rest[at(offset_of!(upf_usage_rest, base_packets))].load(Ordering::Relaxed),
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

    /// What QERs have dropped.
    pub fn dropped(&self) -> Usage {
        let [uplink, downlink] = [0, 1].map(|direction| {
            let load = |offset: usize| self.drops[offset / 8 + direction].load(Ordering::Relaxed);
            Count {
                bytes: load(offset_of!(upf_drops, bytes)),
                packets: load(offset_of!(upf_drops, packets)),
            }
        });
        Usage { uplink, downlink }
    }

    /// The last reading. A packet that it lacks is dropped.
    pub fn seal(&self) -> Usage {
        self.read_with(|word| word.fetch_or(layout::UPF_USAGE_SEALED.into(), Ordering::SeqCst))
    }

    /// Takes back the seal of a deletion that was never answered.
    pub fn unseal(&self) {
        for word in &self.usage[offset_of!(upf_usage, word) / 8..][..2] {
            word.fetch_and(!u64::from(layout::UPF_USAGE_SEALED), Ordering::SeqCst);
        }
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
        for (words, offset, marks) in [
            (self.rest, offset_of!(upf_usage_rest, report), report),
            (self.rest, offset_of!(upf_usage_rest, stop), stop),
            (self.usage, offset_of!(upf_usage, nearest), nearest),
        ] {
            for (word, mark) in words[offset / 8..].iter().zip(marks) {
                word.store(mark, Ordering::Relaxed);
            }
        }
        let armed = u64::from(watch != Watch::NONE) * ((serial << 1) | 1);
        self.usage[offset_of!(upf_usage, watch) / 8].store(armed, Ordering::Release);
    }
}

/// A bucket whose rate changes starts afresh: its debt was in the old rate's time.
pub(super) fn set_rates(arenas: &Arenas, cell: u32, qer: &Qer, is_new: bool) {
    for (direction, kbps) in (0..).zip(compile::rates(qer)) {
        let words = cell_words::<upf_bucket>(arenas.array(Kind::Qer), cell * 2 + direction);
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
    let words = cell_words::<upf_session>(arenas.array(Kind::Session), cell);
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
        let words = cell_words::<upf_session>(arenas.array(Kind::Session), cell);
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

    /// Forgets the packets that are on their way. Too low a count can only reorder them.
    pub fn clear(&self) {
        self.0.store(0, Ordering::SeqCst);
    }

    /// After `clear`: whether a packet that found no room has taken back what it added before.
    pub fn has_wrapped(&self) -> bool {
        self.0.load(Ordering::SeqCst) & (Self::FULL | 1 << 31) != 0
    }

    pub fn set_full(&self, full: bool) {
        match full {
            true => self.0.fetch_or(Self::FULL, Ordering::Relaxed),
            false => self.0.fetch_and(!Self::FULL, Ordering::Relaxed),
        };
    }
}
