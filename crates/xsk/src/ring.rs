//! Our end of a single-producer, single-consumer ring shared with the kernel.
//!
//! Indices run freely and wrap at 2^32. Each end keeps a copy of the other's index and reloads
//! it only when the copy falls short, as that load takes a cache line from another core.

use std::io;
use std::marker::PhantomData;
use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use crate::sys::Mapping;

/// A mapped ring of `T`, which is `u64` or `xdp_desc`.
#[derive(Debug)]
pub struct Ring<T> {
    mapping: Mapping,
    producer: usize,
    consumer: usize,
    flags: usize,
    slots: usize,
    size: u32,
    entry: PhantomData<T>,
}

impl<T: Copy> Ring<T> {
    /// # Safety
    /// At `offset`, `fd` must hold a ring with this `layout` and `size` slots of `T`, a power of
    /// two. Nothing else may act as the end that this value becomes.
    pub unsafe fn map(
        fd: BorrowedFd,
        offset: u64,
        layout: &libc::xdp_ring_offset,
        size: u32,
    ) -> io::Result<Self> {
        let len = layout.desc as usize + size as usize * size_of::<T>();
        Ok(Self {
            mapping: Mapping::shared(len, fd, offset)?,
            producer: layout.producer as usize,
            consumer: layout.consumer as usize,
            flags: layout.flags as usize,
            slots: layout.desc as usize,
            size,
            entry: PhantomData,
        })
    }

    /// `offset` is one of the three in `self`.
    #[inline]
    fn word(&self, offset: usize) -> &AtomicU32 {
        // SAFETY: the layout puts an aligned word there, which both ends access atomically.
        unsafe { self.mapping.start().add(offset).cast().as_ref() }
    }

    #[inline]
    fn slot(&self, index: u32) -> *mut T {
        let slots = self
            .mapping
            .start()
            .as_ptr()
            .wrapping_add(self.slots)
            .cast::<T>();
        slots.wrapping_add((index & (self.size - 1)) as usize)
    }
}

/// The writing end: of a fill or Tx ring.
#[derive(Debug)]
pub struct Producer<T> {
    ring: Ring<T>,
    next: u32,
    consumed: u32,
}

impl<T: Copy> Producer<T> {
    pub fn new(ring: Ring<T>) -> Self {
        let next = ring.word(ring.producer).load(Relaxed);
        let consumed = ring.word(ring.consumer).load(Acquire);
        Self {
            ring,
            next,
            consumed,
        }
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.ring.size as usize
    }

    /// The entries ever pushed, modulo 2^32.
    pub fn pushed(&self) -> u32 {
        self.next
    }

    /// The entries that the other end has not yet reported as taken.
    #[inline]
    pub fn queued(&self) -> usize {
        self.next
            .wrapping_sub(self.ring.word(self.ring.consumer).load(Relaxed)) as usize
    }

    /// How many of `wanted` entries fit.
    #[inline]
    pub fn room(&mut self, wanted: usize) -> usize {
        if self.known_room() < wanted {
            // Acquire: the other end has finished reading the slots that it gives back.
            self.consumed = self.ring.word(self.ring.consumer).load(Acquire);
        }
        self.known_room().min(wanted)
    }

    #[inline]
    fn known_room(&self) -> usize {
        (self.ring.size - self.next.wrapping_sub(self.consumed)) as usize
    }

    /// Publishes as many `entries` as [`Self::room`] last found room for, and returns the count.
    /// If `entries` panics, none is published.
    #[inline]
    pub fn push(&mut self, entries: impl Iterator<Item = T>) -> usize {
        let mut next = self.next;
        for entry in entries.take(self.known_room()) {
            // SAFETY: the slot is in the mapping, and ours until the store below.
            unsafe { self.ring.slot(next).write(entry) };
            next = next.wrapping_add(1);
        }
        let count = next.wrapping_sub(self.next);
        if count > 0 {
            self.next = next;
            // Release: the slots, and the packets they name, are written before they are seen.
            self.ring.word(self.ring.producer).store(next, Release);
        }
        count as usize
    }

    /// Whether the driver has gone to sleep on this ring.
    #[inline]
    pub fn needs_wakeup(&self) -> bool {
        // Were the flag read before our index is visible, each side could wait for the other.
        std::sync::atomic::fence(SeqCst);
        self.ring.word(self.ring.flags).load(Relaxed) & libc::XDP_RING_NEED_WAKEUP != 0
    }
}

/// The reading end: of an Rx or completion ring.
#[derive(Debug)]
pub struct Consumer<T> {
    ring: Ring<T>,
    next: u32,
    produced: u32,
}

impl<T: Copy> Consumer<T> {
    pub fn new(ring: Ring<T>) -> Self {
        let next = ring.word(ring.consumer).load(Relaxed);
        Self {
            ring,
            next,
            produced: next,
        }
    }

    /// The entries that wait.
    #[inline]
    pub fn pending(&self) -> usize {
        self.ring
            .word(self.ring.producer)
            .load(Relaxed)
            .wrapping_sub(self.next) as usize
    }

    /// Takes up to `max` entries, appends what `convert` makes of each, and returns the count.
    #[inline]
    pub fn pop<U>(&mut self, out: &mut Vec<U>, max: usize, convert: impl Fn(T) -> U) -> usize {
        if (self.produced.wrapping_sub(self.next) as usize) < max {
            // Acquire: the slots, and the packets they name, were written before the index.
            self.produced = self.ring.word(self.ring.producer).load(Acquire);
        }
        let (ring, first) = (&self.ring, self.next);
        let count = max.min(self.produced.wrapping_sub(first) as usize);
        if count == 0 {
            return 0;
        }
        // Advance first, so that not even a panic lets an entry be read twice.
        self.next = first.wrapping_add(count as u32);
        // SAFETY: the slots are in the mapping, and ours until the store below.
        let read = |i| unsafe { ring.slot(first.wrapping_add(i)).read() };
        out.extend((0..count as u32).map(read).map(convert));
        // Release: the slots are read before the other end may write them again.
        ring.word(ring.consumer).store(self.next, Release);
        count
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;
    use std::fs::File;
    use std::os::fd::{AsFd, FromRawFd};

    use proptest::prelude::*;

    use super::*;

    /// Both ends of one ring, each with a mapping of its own, and both indices at `start`.
    fn ends(size: u32, start: u32) -> (Producer<u64>, Consumer<u64>) {
        let layout = libc::xdp_ring_offset {
            producer: 0,
            consumer: 64,
            flags: 128,
            desc: 192,
        };
        // SAFETY: the name is a C string.
        let fd = crate::sys::check(unsafe { libc::memfd_create(c"ring".as_ptr(), 0) }).unwrap();
        // SAFETY: the descriptor is new.
        let file = unsafe { File::from_raw_fd(fd) };
        file.set_len(layout.desc + u64::from(size) * 8).unwrap();
        // SAFETY: the file has room for the layout, and each end is made once.
        let map = || unsafe { Ring::map(file.as_fd(), 0, &layout, size) }.unwrap();
        let ring = map();
        ring.word(ring.producer).store(start, Relaxed);
        ring.word(ring.consumer).store(start, Relaxed);
        (Producer::new(ring), Consumer::new(map()))
    }

    proptest! {
        #[test]
        fn behaves_as_a_bounded_queue_across_wraparound(
            size in (0..7u32).prop_map(|bits| 1usize << bits),
            before_wrap in 0..100u32,
            steps in prop::collection::vec((any::<bool>(), 0..80usize), 1..300),
        ) {
            let (mut producer, mut consumer) = ends(size as u32, before_wrap.wrapping_neg());
            let mut model = VecDeque::new();
            let mut serial = 0..;
            for (push, wanted) in steps {
                if push {
                    let entries: Vec<u64> = serial.by_ref().take(wanted).collect();
                    let fits = wanted.min(size - model.len());
                    prop_assert_eq!(producer.room(wanted), fits);
                    prop_assert_eq!(producer.push(entries.iter().copied()), fits);
                    model.extend(&entries[..fits]);
                } else {
                    let expected: Vec<u64> = model.drain(..wanted.min(model.len())).collect();
                    let mut got = Vec::new();
                    prop_assert_eq!(consumer.pop(&mut got, wanted, |entry| entry), expected.len());
                    prop_assert_eq!(got, expected);
                }
                prop_assert_eq!(producer.queued(), model.len());
                prop_assert_eq!(consumer.pending(), model.len());
            }
        }
    }

    #[test]
    fn keeps_order_between_threads() {
        const COUNT: u64 = 200_000;
        let (mut producer, mut consumer) = ends(1024, u32::MAX - 100_000);
        let writer = std::thread::spawn(move || {
            let mut next = 0;
            while next < COUNT {
                if producer.room(37) == 0 {
                    std::thread::yield_now();
                }
                next += producer.push((next..COUNT).take(37)) as u64;
            }
        });
        let mut got = Vec::new();
        while !writer.is_finished() || consumer.pending() > 0 {
            if consumer.pop(&mut got, 64, |entry| entry) == 0 {
                std::thread::yield_now();
            }
        }
        assert!(got.into_iter().eq(0..COUNT));
    }
}
