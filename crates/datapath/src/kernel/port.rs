//! What a port keeps through reloads: which engine gets its packets, and its sockets.

use std::mem::offset_of;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use libbpf_rs::libbpf_sys as bpf;

use super::{Jump, load};
use crate::bpf::syscall::{MapShape, create_map, set_fd};
use crate::layout::{self, tp_port_state, tp_queue, tp_split};
use crate::{Array, Dataplane, FunctionInstance, PortOptions, Result};

/// The most receive queues of one port that can have a socket.
pub const MAX_QUEUES: u32 = 1024;
/// The frames that the watchdog expects each socket to have.
pub const QUEUE_FRAMES: u32 = layout::TP_QUEUE_FRAMES;
/// How long packets wait for a worker that takes none. Up to two timer ticks are added.
const PATIENCE: Duration = Duration::from_millis(20);

/// Which of a port's packets go to the user engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dispatch {
    /// None.
    Kernel,
    /// None, but for fragments whose first may still wait in a ring.
    Draining,
    /// Those that the firewall at the head of the chain allows. The workers must skip it.
    AfterFirst,
    /// These, for the whole chain.
    User {
        select: Selector,
        /// They meet the rules of [`PortMaps::set_prefilter`] first.
        prefiltered: bool,
    },
}

/// How XDP tells the packets for the user engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Selector {
    /// It takes all.
    All,
    /// By their queue: this one and those after it.
    FromQueue(u16),
    /// By their destination: see [`PortMaps::set_local`].
    PassThrough,
}

/// What the watchdog has done with one queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Takeovers {
    /// The kernel engine has the queue now.
    pub holds: bool,
    /// How often it has taken it.
    pub count: u64,
    /// The packets that it has handled for that reason.
    pub packets: u64,
}

pub struct PortMaps {
    state: Array,
    queues: Array,
    split: Array,
    sockets: OwnedFd,
    /// Its first place in `queues` and `sockets`, which lower devices share.
    first_queue: u32,
    hot: Jump,
}

impl PortMaps {
    /// A port whose packets stay in the kernel.
    pub fn new(dataplane: &Dataplane) -> Result<Self> {
        let shape = MapShape {
            kind: bpf::BPF_MAP_TYPE_XSKMAP,
            entries: MAX_QUEUES,
            ..MapShape::default()
        };
        let mut state = dataplane.array::<tp_port_state>(1)?;
        state[0].patience_jiffies = PATIENCE.as_nanos().div_ceil(jiffy().as_nanos()) as u64;
        Ok(Self {
            state: state.share(),
            queues: dataplane.array::<tp_queue>(MAX_QUEUES as usize)?.share(),
            split: dataplane.array::<tp_split>(1)?.share(),
            sockets: create_map(c"tp_sockets", &shape, || "create a socket map".into())?,
            first_queue: 0,
            hot: Jump::new()?,
        })
    }

    /// Of the `number`th lower device, which has sockets and no dispatch of its own.
    pub fn of_lower(dataplane: &Dataplane, number: u16) -> Result<Self> {
        const { assert!(MAX_QUEUES == layout::TP_LOWER_QUEUES) };
        let lowers = dataplane.lowers().expect("a dataplane with lower devices");
        let sockets = lowers.sockets.try_clone();
        Ok(Self {
            queues: lowers.queues.clone(),
            sockets: sockets.map_err(|_| crate::Error::last("share a socket map"))?,
            first_queue: u32::from(number) * MAX_QUEUES,
            ..Self::new(dataplane)?
        })
    }

    /// By the names that `dispatch.h` gives them.
    pub(super) fn maps(&self) -> [(&'static str, BorrowedFd<'_>); 5] {
        [
            (".data.port", self.state.fd()),
            ("tp_queues", self.queues.fd()),
            ("tp_split", self.split.fd()),
            ("tp_sockets", self.sockets.as_fd()),
            ("tp_hot", self.hot.as_fd()),
        ]
    }

    fn state(&self, offset: usize) -> &AtomicU64 {
        &self.state.words()[offset / 8]
    }

    /// Changes where the packets go, with one store. Those of a queue without a socket, or whose
    /// worker has stalled, stay in the kernel engine.
    pub fn dispatch(&self, dispatch: Dispatch) {
        let word = match dispatch {
            Dispatch::Kernel => 0,
            Dispatch::Draining => layout::TP_DRAINING,
            Dispatch::AfterFirst => layout::TP_AFTER_FIRST,
            Dispatch::User {
                select,
                prefiltered,
            } => {
                let select = match select {
                    Selector::All => 0,
                    Selector::FromQueue(first) => u32::from(first) << layout::TP_QUEUE_SHIFT,
                    Selector::PassThrough => layout::TP_BY_ADDRESS,
                };
                layout::TP_TO_USER
                    | select
                    | if prefiltered {
                        layout::TP_PREFILTERED
                    } else {
                        0
                    }
            }
        };
        self.state(offset_of!(tp_port_state, dispatch))
            .store(word.into(), Ordering::Release);
    }

    /// Under generic XDP, frames that are too long for `mtu` stay in the kernel engine.
    pub fn set_mtu(&self, mtu: u32) {
        const HEADER_AND_TWO_TAGS: u64 = 22;
        self.state(offset_of!(tp_port_state, wire_frame_max))
            .store(u64::from(mtu) + HEADER_AND_TWO_TAGS, Ordering::Relaxed);
    }

    /// Loads the firewall that prefiltered packets meet, in the place of the last.
    pub fn set_prefilter(
        &self,
        dataplane: &Dataplane,
        options: PortOptions,
        firewall: &FunctionInstance,
    ) -> Result<()> {
        // It sends nothing, and so need not look at checksums.
        let options = PortOptions {
            veth: false,
            ..options
        };
        let stage = dataplane.stage(options, true);
        let program = load::stage(dataplane, firewall, "tp_prefilter", &stage, &self.maps())?;
        self.hot.point_to(&program)
    }

    /// Names the local addresses, each with the TCP and UDP ports at which it passes traffic
    /// through. All other addresses do at every port.
    pub fn set_local<P: IntoIterator<Item = RangeInclusive<u16>>>(
        &self,
        addresses: impl IntoIterator<Item = (IpAddr, P)>,
    ) {
        let mut split: Box<tp_split> = Box::new(bytemuck::Zeroable::zeroed());
        // The first set stays empty, and the last is shared by all that find no other.
        let mut sets = 1;
        for (address, ports) in addresses {
            let entry = &mut split.local[split_slot(address)];
            *entry = (*entry).max(1);
            for port in ports.into_iter().flatten().map(usize::from) {
                if *entry == 1 {
                    sets = (sets + 1).min(layout::TP_SPLIT_PORT_SETS as u8);
                    *entry = sets;
                }
                split.ports[usize::from(*entry) - 1][port / 64] |= 1 << (port % 64);
            }
        }
        self.split.write(0, &*split);
    }

    /// Gives a queue a socket, until that is closed. It must be bound, and have frames to fill.
    pub fn set_socket(&self, queue: u32, socket: BorrowedFd<'_>) -> Result<Progress> {
        let (what, queue) = ("give a queue its socket", self.first_queue + queue);
        set_fd(self.sockets.as_fd(), queue, socket, what)?;
        let mut progress = Progress {
            queues: self.queues.clone(),
            first_word: queue as usize * size_of::<tp_queue>() / 8,
            taken: 0,
        };
        progress.level(|| true);
        Ok(progress)
    }

    fn queue(&self, queue: u32) -> tp_queue {
        self.queues.read((self.first_queue + queue) as usize)
    }

    /// The packets that XDP has sent to a queue's socket.
    pub fn offered(&self, queue: u32) -> u64 {
        self.queue(queue).offered
    }

    /// What the watchdog has done with a queue.
    pub fn takeovers(&self, queue: u32) -> Takeovers {
        let queue = self.queue(queue);
        Takeovers {
            // XDP clears its flag only with the next packet.
            holds: queue.taken_over != 0 && queue.offered > queue.taken,
            count: queue.takeovers,
            packets: queue.kept,
        }
    }

    /// Describes the next packet of a capture.
    pub(crate) fn set_replayed(&self, missing: u32, now_ns: u64) {
        self.state(offset_of!(tp_port_state, replay_missing))
            .store(missing.into(), Ordering::Relaxed);
        self.state(offset_of!(tp_port_state, replay_now_ns))
            .store(now_ns, Ordering::Relaxed);
    }
}

/// How a worker tells the watchdog that it serves a queue.
pub struct Progress {
    queues: Array,
    first_word: usize,
    taken: u64,
}

impl Progress {
    fn word(&self, offset: usize) -> &AtomicU64 {
        &self.queues.words()[self.first_word + offset / 8]
    }

    #[inline]
    fn set(&mut self, taken: u64) {
        self.taken = taken;
        self.word(offset_of!(tp_queue, taken))
            .store(taken, Ordering::Relaxed);
    }

    /// It has received so many packets.
    #[inline]
    pub fn took(&mut self, packets: usize) {
        self.set(self.taken + packets as u64);
    }

    /// Makes the two counts agree if the ring is empty: XDP also counts redirects that then fail.
    #[inline]
    pub fn level(&mut self, ring_is_empty: impl FnOnce() -> bool) {
        let offered = self.word(offset_of!(tp_queue, offered));
        let offered = offered.load(Ordering::Acquire);
        if offered != self.taken && ring_is_empty() {
            self.set(offered);
        }
    }
}

/// As `tp_passes_through` finds it.
fn split_slot(address: IpAddr) -> usize {
    let [a, b] = crate::raw_addr(address).word;
    let folded = ((a ^ b) ^ (a ^ b) >> 32) as u32;
    (folded.wrapping_mul(layout::TP_SPLIT_MIXER) >> (32 - layout::TP_SPLIT_BITS)) as usize
}

/// The kernel's timer tick, which is the resolution of its coarse clocks.
fn jiffy() -> Duration {
    let tick = nix::time::ClockId::CLOCK_MONOTONIC_COARSE.res();
    Duration::from(tick.expect("this clock always exists")).max(Duration::from_millis(1))
}
