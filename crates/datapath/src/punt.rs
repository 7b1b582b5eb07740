//! The control code's end of the ring that `c/include/twinpath/punt.h` fills.

use std::ffi::{c_int, c_void};
use std::mem::offset_of;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytemuck::{Pod, Zeroable};
use libbpf_rs::libbpf_sys as bpf;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::eventfd::{EfdFlags, EventFd};

use crate::bpf::syscall::own;
use crate::doorbell::Doorbell;
use crate::layout::{tp_punt_head, tp_punt_ring, tp_punt_slot};
use crate::{Array, Dataplane, Error, Function, FunctionInstance, Grace, Memory, Result};

/// libbpf's reader of a ring buffer.
struct Reader(NonNull<bpf::ring_buffer>);

// SAFETY: libbpf's reader belongs to no thread, and only `&mut self` reaches it.
unsafe impl Send for Reader {}
// SAFETY: as above.
unsafe impl Sync for Reader {}

impl Reader {
    fn new(map: BorrowedFd<'_>) -> Result<Self> {
        extern "C" fn ignore(_: *mut c_void, _: *mut c_void, _: bpf::size_t) -> c_int {
            0
        }
        let (map, context) = (map.as_raw_fd(), ptr::null_mut());
        // SAFETY: the callback uses none of its arguments, and there are no options.
        let reader = unsafe { bpf::ring_buffer__new(map, Some(ignore), context, ptr::null()) };
        let reader = NonNull::new(reader).ok_or_else(|| Error::last("map a ring buffer"))?;
        Ok(Self(reader))
    }

    fn discard(&mut self) {
        // SAFETY: the reader is alive.
        unsafe { bpf::ring_buffer__consume(self.0.as_ptr()) };
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        // SAFETY: nothing uses it after this.
        unsafe { bpf::ring_buffer__free(self.0.as_ptr()) };
    }
}

fn ring_buffer() -> Result<OwnedFd> {
    let (kind, name) = (bpf::BPF_MAP_TYPE_RINGBUF, c"tp_doorbell".as_ptr());
    // A whole number of pages, whatever their size.
    let bytes = 1 << 16;
    // SAFETY: the name is valid for the call, and there are no options.
    let map = unsafe { bpf::bpf_map_create(kind, name, 0, 0, bytes, ptr::null()) };
    own(map, || "create a ring buffer".into())
}

/// What a function has handed over.
pub struct Punt {
    /// Of the chain that it was in.
    pub port: u16,
    /// The function's own.
    pub note: [u64; 2],
    /// From the IP header on; as much as the function asked for, which may be nothing.
    pub packet: Vec<u8>,
}

/// A ring that both engines write, and this one reader empties in their order.
pub struct Punts {
    ring: Array,
    slots: Array,
    doorbell: Arc<Doorbell>,
    reader: Option<Reader>,
    epoll: Epoll,
}

/// The writers' end of [`Punts`].
#[derive(Clone)]
pub struct Ring {
    ring: Array,
    slots: Array,
    /// The C knows the eventfd by its number, so whatever may ring it must keep this.
    pub(crate) doorbell: Arc<Doorbell>,
}

impl Ring {
    /// As [`FunctionInstance::new`], for a function that punts into this ring.
    pub fn instance<S: Pod>(
        &self,
        dataplane: &Dataplane,
        function: &'static Function,
        settings: &S,
        mut arrays: Vec<(String, Array)>,
    ) -> Result<FunctionInstance> {
        arrays.extend(self.arrays("tp_punt"));
        let mut instance = FunctionInstance::new(dataplane, function, settings, arrays)?;
        instance.doorbell = Some(self.doorbell.clone());
        Ok(instance)
    }

    /// For C that declares it as `name`.
    pub(crate) fn arrays(&self, name: &str) -> [(String, Array); 2] {
        [("ring", &self.ring), ("slots", &self.slots)]
            .map(|(part, array)| (format!("{name}_{part}"), array.clone()))
    }
}

impl Punts {
    /// With room for `slots` packets: a power of two, or 0 for a ring that takes nothing.
    pub fn new(dataplane: &Dataplane, slots: u32) -> Result<Self> {
        assert!(slots == 0 || slots.is_power_of_two());
        let failed = |cause| Error::system("make a doorbell", cause);
        let eventfd =
            EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK).map_err(failed)?;
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).map_err(failed)?;
        let shared = dataplane.memory() == Memory::Shared;
        let doorbell = Doorbell {
            eventfd,
            ring_buffer: shared.then(ring_buffer).transpose()?,
        };
        for fd in [doorbell.eventfd.as_fd()]
            .into_iter()
            .chain(doorbell.ring_buffer())
        {
            (epoll.add(fd, EpollEvent::new(EpollFlags::EPOLLIN, 0))).map_err(failed)?;
        }
        let ring = tp_punt_ring {
            slots,
            eventfd: doorbell.eventfd.as_raw_fd() as u32,
            asleep: 1,
            ..Zeroable::zeroed()
        };
        Ok(Self {
            ring: dataplane.array_of(&[ring])?,
            slots: dataplane.array::<tp_punt_slot>(slots as usize)?.share(),
            reader: doorbell.ring_buffer().map(Reader::new).transpose()?,
            doorbell: Arc::new(doorbell),
            epoll,
        })
    }

    /// Takes over the [`arrays`](Self::arrays) of a process that has ended, with what is in them.
    /// Its programs may go on writing, but ring its doorbell: pop once after they are replaced.
    pub fn adopt(dataplane: &Dataplane, ring: Array, slots: Array) -> Result<Self> {
        let mut punts = Self::new(dataplane, 0)?;
        (punts.ring, punts.slots) = (ring, slots);
        let found: tp_punt_ring = punts.ring.read(0);
        const { assert!(offset_of!(tp_punt_ring, eventfd) == offset_of!(tp_punt_ring, slots) + 4) };
        let halves = [found.slots, punts.doorbell.eventfd.as_raw_fd() as u32];
        let word = punts.word(offset_of!(tp_punt_ring, slots));
        word.store(bytemuck::cast(halves), Ordering::Relaxed);

        // A slot that is unfinished after this was a worker's, and would hold up the ring for ever.
        Grace::new(dataplane).wait()?;
        for place in found.taken..found.reserved {
            let at = place as usize % punts.slots.count();
            let head: tp_punt_head = punts.slots.read_at(at * size_of::<tp_punt_slot>());
            if head.sequence != place + 1 {
                let mut empty = tp_punt_slot::zeroed();
                empty.head.sequence = place + 1;
                punts.slots.write(at, &empty);
            }
        }
        Ok(punts)
    }

    /// By the names that the C gives them.
    pub fn arrays(&self) -> [(&'static str, Array); 2] {
        [
            ("tp_punt_ring", self.ring.clone()),
            ("tp_punt_slots", self.slots.clone()),
        ]
    }

    /// For the functions that write it.
    pub fn ring(&self) -> Ring {
        Ring {
            ring: self.ring.clone(),
            slots: self.slots.clone(),
            doorbell: self.doorbell.clone(),
        }
    }

    fn word(&self, offset: usize) -> &AtomicU64 {
        &self.ring.words()[offset / 8]
    }

    /// The oldest slot, if its writer has finished it.
    fn ready(&self) -> Option<usize> {
        let taken = self.word(offset_of!(tp_punt_ring, taken));
        let taken = taken.load(Ordering::Relaxed);
        let start = taken as usize % self.slots.count() * size_of::<tp_punt_slot>();
        let sequence = &self.slots.words()[(start + offset_of!(tp_punt_head, sequence)) / 8];
        (sequence.load(Ordering::SeqCst) == taken + 1).then_some(start)
    }

    /// Takes the oldest. After `None`, the next to come makes the descriptor readable.
    pub fn pop(&mut self) -> Option<Punt> {
        let start = self.ready().or_else(|| {
            self.sleep();
            self.ready()
        })?;
        let head: tp_punt_head = self.slots.read_at(start);
        let length = head.length as usize;
        let words = &self.slots.words()[(start + offset_of!(tp_punt_slot, bytes)) / 8..];
        let mut packet = vec![0; length.next_multiple_of(8)];
        for (bytes, word) in packet.chunks_exact_mut(8).zip(words) {
            bytes.copy_from_slice(&word.load(Ordering::Relaxed).to_ne_bytes());
        }
        packet.truncate(length);
        let taken = self.word(offset_of!(tp_punt_ring, taken));
        taken.store(head.sequence, Ordering::Release);
        Some(Punt {
            port: head.port as u16,
            note: head.note,
            packet,
        })
    }

    /// Silences the doorbell, and asks for it to be rung.
    fn sleep(&mut self) {
        // A writer clears `asleep` before it rings, so the doorbell may sound while that is set.
        // This fails only if nobody has rung.
        let _ = self.doorbell.eventfd.read();
        if let Some(reader) = &mut self.reader {
            reader.discard();
        }
        let asleep = self.word(offset_of!(tp_punt_ring, asleep));
        asleep.store(1, Ordering::SeqCst);
    }
}

impl AsFd for Punts {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.0.as_fd()
    }
}
