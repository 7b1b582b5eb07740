//! Copies of the packets that either engine decides, for one reader that nobody waits for.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, mpsc};

use libbpf_rs::{MapHandle, MapType, RingBuffer, RingBufferBuilder, libbpf_sys as bpf};

use crate::bpf::Program;
use crate::clock::monotonic_ns;
use crate::entry::{self, tp_frame};
use crate::jump::Jump;
use crate::layout::{self, tp_tap_cpu_slot, tp_tap_head};
use crate::rust::Resumes;
use crate::{Array, Dataplane, Engine, Error, PortOptions, Result};

/// The most that is kept of a frame.
pub const SNAP_LENGTH: u32 = layout::TP_TAP_BYTES;
/// What can wait for the reader: bytes from the kernel engine, and packets from the workers.
const RING_BYTES: u32 = 8 << 20;
const QUEUE_PACKETS: usize = 8192;

/// The total that a packet was counted in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Dropped,
    /// To Linux, untouched.
    Passed,
    /// Sent out by the fast path.
    Forwarded,
    /// Rewritten, and left to Linux.
    Delivered,
}

impl Fate {
    fn of(raw: layout::tp_fate) -> Self {
        match raw {
            layout::TP_FATE_PASSED => Self::Passed,
            layout::TP_FATE_FORWARDED => Self::Forwarded,
            layout::TP_FATE_DELIVERED => Self::Delivered,
            _ => Self::Dropped,
        }
    }
}

/// A packet as it arrived.
pub struct Tapped {
    /// On the clock of [`monotonic_ns`].
    pub time_ns: u64,
    pub port: u16,
    pub engine: Engine,
    pub fate: Fate,
    /// Of the whole frame.
    pub length: u32,
    /// Up to [`SNAP_LENGTH`].
    pub bytes: Vec<u8>,
}

/// The engines' end.
#[derive(Clone)]
pub struct Tap {
    ring: Arc<MapHandle>,
    cpu_slots: Array,
    queue: mpsc::SyncSender<Tapped>,
    lost: Arc<AtomicU64>,
}

/// The other end.
pub struct Reader {
    ring: RingBuffer<'static>,
    from_ring: mpsc::Receiver<Tapped>,
    queue: mpsc::Receiver<Tapped>,
    tap: Tap,
}

impl Tap {
    /// It gets packets once it has been given to chains.
    pub fn new(dataplane: &Dataplane) -> Result<(Self, Reader)> {
        let failed = |error| Error::System {
            what: "make a ring buffer for captured packets".into(),
            cause: std::io::Error::other(error),
        };
        let options = bpf::bpf_map_create_opts {
            sz: size_of::<bpf::bpf_map_create_opts>() as _,
            ..Default::default()
        };
        let name = Some("tp_tapped");
        let map = MapHandle::create(MapType::RingBuf, name, 0, 0, RING_BYTES, &options);
        let map = map.map_err(failed)?;
        let (sender, from_ring) = mpsc::channel();
        let receive = move |record: &[u8]| {
            let (head, bytes) = record.split_at(size_of::<tp_tap_head>());
            let head: tp_tap_head = bytemuck::pod_read_unaligned(head);
            // The receiver lives as long as the ring.
            let _ = sender.send(Tapped {
                time_ns: head.time_ns,
                port: head.port,
                engine: Engine::Kernel,
                fate: Fate::of(head.fate.into()),
                length: head.length,
                bytes: bytes.to_vec(),
            });
            0
        };
        let mut builder = RingBufferBuilder::new();
        builder.add(&map, receive).map_err(failed)?;
        let ring = builder.build().map_err(failed)?;
        let cpus = dataplane.cpu_slots_of(Engine::Kernel).len();
        let (sender, queue) = mpsc::sync_channel(QUEUE_PACKETS);
        let tap = Self {
            ring: Arc::new(map),
            cpu_slots: dataplane.array::<tp_tap_cpu_slot>(cpus)?.share(),
            queue: sender,
            lost: Arc::default(),
        };
        let reader = Reader {
            ring,
            from_ring,
            queue,
            tap: tap.clone(),
        };
        Ok((tap, reader))
    }

    /// Loads a program that runs the chain that `chain` leads to, and taps it.
    pub(crate) fn program(
        &self,
        dataplane: &Dataplane,
        port: PortOptions,
        chain: &Jump,
    ) -> Result<Program> {
        let object = include_bytes!(concat!(env!("OUT_DIR"), "/tap.bpf.o"));
        let stage = dataplane.stage(port, false);
        let constants = [(".rodata.stage", bytemuck::bytes_of(&stage))];
        let maps: [(_, BorrowedFd<'_>); 4] = [
            ("tp_chain", chain.as_fd()),
            ("tp_tapped", self.ring.as_fd()),
            ("tp_tap_slots", self.cpu_slots.fd()),
            ("tp_cpu_slots", dataplane.cpu_slots.fd()),
        ];
        Program::load("tap", object, "tp_tap", &constants, &maps)
    }

    /// Copies a worker's frames before its chain changes them.
    ///
    /// # Safety
    /// Their bytes are the caller's alone.
    #[cold]
    pub(crate) unsafe fn copy(
        frames: &[tp_frame],
        port: u16,
        notes: Option<&Resumes>,
    ) -> Vec<Tapped> {
        let copy = |frame: &tp_frame| {
            let length = frame.end.addr() - frame.start.addr();
            // SAFETY: as the caller promises.
            let bytes = unsafe { std::slice::from_raw_parts(frame.start, length) };
            let bytes = notes.map_or(bytes, |notes| notes.without_note(bytes));
            Tapped {
                time_ns: monotonic_ns(),
                port,
                engine: Engine::User,
                fate: Fate::Dropped,
                length: bytes.len() as u32,
                bytes: bytes[..bytes.len().min(SNAP_LENGTH as usize)].to_vec(),
            }
        };
        frames.iter().map(copy).collect()
    }

    /// Sends those copies on, once the frames have their verdicts.
    #[cold]
    pub(crate) fn send(&self, copies: Vec<Tapped>, frames: &[tp_frame]) {
        for (copy, frame) in copies.into_iter().zip(frames) {
            // SAFETY: it only reads the struct.
            let fate = Fate::of(unsafe { entry::tp_fate_of(frame) });
            if self.queue.try_send(Tapped { fate, ..copy }).is_err() {
                self.lost.fetch_add(1, Relaxed);
            }
        }
    }
}

impl Reader {
    /// Up to `most` of the oldest from each engine, by their time.
    pub fn take(&mut self, most: usize) -> Vec<Tapped> {
        self.ring.consume_raw_n(most);
        let queued = self.queue.try_iter().take(most);
        let mut packets: Vec<_> = self.from_ring.try_iter().chain(queued).collect();
        packets.sort_by_key(|packet| packet.time_ns);
        packets
    }

    /// The packets for which there was no room.
    pub fn lost(&self) -> u64 {
        let cpu_slots = &self.tap.cpu_slots;
        let cpu_slots =
            (0..cpu_slots.count()).map(|cpu_slot| cpu_slots.read::<tp_tap_cpu_slot>(cpu_slot).lost);
        cpu_slots.sum::<u64>() + self.tap.lost.load(Relaxed)
    }
}
