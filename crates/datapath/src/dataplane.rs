//! What all chains of one running twinpath share.

mod pinned;

use std::mem::offset_of;
use std::sync::Arc;

use bytemuck::Pod;

use crate::allocator::Allocator;
use crate::bpf::headroom::Headroom;
use crate::bpf::release::veth_loses_tx;
use crate::doorbell::Writer;
use crate::layout::{self, tp_cpu_slot, tp_seed, tp_stage, tp_totals};
use crate::lower::LowerTables;
use crate::pins::Pins;
use crate::{Array, ArrayMut, Error, HostConntrack, Memory, PinnedState, Result, Table, entry};

/// Fragmented packets whose ports are remembered at once. Beyond that the oldest give way.
const FRAGMENTED_PACKETS: u32 = 65_536;
/// Flows on the slow path whose translation is remembered at once, likewise. A record is needed
/// only while Linux has its packet.
const DEFERRED_FLOWS: u32 = 131_072;
/// For chains that have no Linux behind them.
const DEFERRED_FLOWS_OFFLINE: u32 = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Engine {
    Kernel,
    User,
}

/// What a chain must know of the port that it runs on.
#[derive(Clone, Copy, Debug, Default)]
pub struct PortOptions {
    /// The port's place among all ports, from 0.
    pub index: u16,
    /// XDP is attached in generic mode.
    pub generic: bool,
    /// It is a veth, whose peer may leave checksums undone.
    pub veth: bool,
    /// The longest frame that its sockets can take.
    pub socket_frame_max: u32,
    /// Packets come from a capture, with their own time.
    pub replay: bool,
    /// It is a bond or a VLAN, whose frames come from its lower devices.
    pub stacked: bool,
}

/// The packets whose verdict an engine gave.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    /// Dropped, for any reason.
    pub dropped: u64,
    /// Given to Linux untouched.
    pub passed: u64,
    /// Rewritten or routed.
    pub forwarded: u64,
    /// The part of `forwarded` that went to Linux.
    pub delivered: u64,
    /// Those that came to a worker with XDP's parse of them.
    pub preparsed: u64,
    /// The part of `dropped` that no function is behind, by reason.
    pub faults: Vec<(&'static str, u64)>,
}

const FAULTS: [(layout::tp_fault, &str); layout::TP_FAULTS as usize - 1] = [
    (layout::TP_BAD_VLANS, "too_many_vlan_tags"),
    (layout::TP_BAD_TRUNCATED, "truncated"),
    (layout::TP_BAD_VERSION, "bad_ip_version"),
    (layout::TP_BAD_HEADER_LENGTH, "bad_ip_header_length"),
    (layout::TP_BAD_TOTAL_LENGTH, "bad_ip_total_length"),
    (layout::TP_BAD_CHECKSUM, "bad_ip_checksum"),
    (layout::TP_BAD_EXTENSIONS, "bad_extension_headers"),
    (layout::TP_BAD_FRAGMENT, "bad_fragment"),
    (layout::TP_BAD_TRANSPORT, "bad_transport_header"),
];

/// The CPU slots, the table of fragments, and the source of seeds.
///
/// A CPU slot is a CPU in the kernel engine or a worker in the user engine. The CPUs come first.
/// A clone has the same arrays.
#[derive(Clone)]
pub struct Dataplane {
    allocator: Arc<Allocator>,
    ports: usize,
    cpus: usize,
    reinject_mark: u64,
    pub(crate) cpu_slots: Array,
    pub(crate) fragments: Table,
    pub(crate) deferred: Table,
    host_conntrack: HostConntrack,
    pub(crate) early: Option<Arc<Writer>>,
    pub(crate) headroom: Option<Arc<Headroom>>,
    pins: Option<Arc<Pins>>,
    restored: PinnedState,
    lowers: Option<Arc<LowerTables>>,
}

impl Dataplane {
    /// For live traffic on `ports` ports, with up to `workers` workers.
    pub fn new(ports: usize, workers: usize) -> Result<Self> {
        Self::with(Allocator::secret(), ports, workers)
    }

    /// With the same seeds every time, so that even a full table evicts the same entries.
    pub fn repeatable(memory: Memory, ports: usize, workers: usize) -> Result<Self> {
        Self::with(Allocator::repeatable(memory), ports, workers)
    }

    /// A repeatable one with what [`Offline`](crate::Offline) needs for `engine`, and no more.
    pub fn offline(engine: Engine) -> Result<Self> {
        match engine {
            Engine::Kernel => Self::repeatable(Memory::Shared, 1, 1),
            Engine::User => Self::repeatable(Memory::Private, 1, 1),
        }
    }

    fn with(allocator: Allocator, ports: usize, workers: usize) -> Result<Self> {
        assert!((1..=layout::TP_MAX_PORTS as usize).contains(&ports));
        let cpus = match allocator.memory {
            Memory::Shared => libbpf_rs::num_possible_cpus()
                .map_err(|_| Error::last("read /sys/devices/system/cpu/possible"))?,
            // These CPU slots stay idle, but tables are then as large as the kernel engine has them.
            Memory::Private => libbpf_rs::num_possible_cpus().unwrap_or(0),
        };
        let mut cpu_slots = ArrayMut::<tp_cpu_slot>::new(allocator.memory, cpus + workers)?;
        for (number, cpu_slot) in (0..).zip(cpu_slots.iter_mut()) {
            cpu_slot.number = number;
        }
        let deferred = match allocator.is_repeatable() {
            false => Table::allocate(&allocator, DEFERRED_FLOWS, false)?,
            // With seeds of its own, so that replays do not depend on it.
            true => {
                let apart = Allocator::repeatable(allocator.memory);
                Table::allocate(&apart, DEFERRED_FLOWS_OFFLINE, false)?
            }
        };
        Ok(Self {
            deferred,
            host_conntrack: HostConntrack::new(allocator.memory)?,
            fragments: Table::allocate(&allocator, FRAGMENTED_PACKETS, false)?,
            reinject_mark: allocator.seed().key[0],
            cpu_slots: cpu_slots.share(),
            early: None,
            headroom: None,
            pins: None,
            restored: PinnedState::default(),
            lowers: None,
            allocator: allocator.into(),
            ports,
            cpus,
        })
    }

    /// Has the kernel engine see to it that frames leave these interfaces with room before them,
    /// which virtio-net needs and a queue with a zero-copy socket does not give. It holds for the
    /// programs that are loaded from now on.
    pub fn set_headroom_on(&mut self, ifindexes: &[u32]) -> Result<()> {
        if !ifindexes.is_empty() {
            self.headroom = Some(Headroom::new(ifindexes)?.into());
        }
        Ok(())
    }

    /// Makes room for bonds and VLANs, unless it has that. Only what is made from now on knows of it.
    pub fn add_lowers(&mut self) -> Result<()> {
        if self.lowers.is_none() {
            self.lowers = Some(LowerTables::new(self.memory(), self.ports, self.pins())?.into());
        }
        Ok(())
    }

    /// That room.
    pub fn lowers(&self) -> Option<&LowerTables> {
        self.lowers.as_deref()
    }

    /// Allocates `len` elements of zeroes; one if `len` is 0.
    pub fn array<T: Pod>(&self, len: usize) -> Result<ArrayMut<T>> {
        ArrayMut::new(self.allocator.memory, len)
    }

    /// Allocates an array with these elements.
    pub fn array_of<T: Pod>(&self, elements: &[T]) -> Result<Array> {
        let mut array = self.array(elements.len())?;
        array[..elements.len()].copy_from_slice(elements);
        Ok(array.share())
    }

    /// A new seed for a hash.
    pub fn seed(&self) -> tp_seed {
        self.allocator.seed()
    }

    /// A table of up to `capacity` translated connections.
    pub fn session_table(&self, capacity: u32) -> Result<Table> {
        Table::allocate(&self.allocator, capacity, true)
    }

    /// A table of up to `capacity` records with one key.
    pub fn plain_table(&self, capacity: u32) -> Result<Table> {
        Table::allocate(&self.allocator, capacity, false)
    }

    /// Likewise, with values of so many `bytes`.
    pub(crate) fn table_of_values(&self, capacity: u32, bytes: usize) -> Result<Table> {
        Table::of_values(&self.allocator, capacity, bytes)
    }

    /// The table of fragments, for a function that includes the parser of whole frames.
    pub fn fragment_arrays(&self) -> impl Iterator<Item = (String, Array)> + use<> {
        self.fragments.arrays("tp_fragments")
    }

    pub(crate) fn memory(&self) -> Memory {
        self.allocator.memory
    }

    /// The number of CPU slots. `tp_lane()` is below it.
    pub fn cpu_slot_count(&self) -> usize {
        self.cpu_slots.count()
    }

    /// The number of ports that it has room for.
    pub fn host_conntrack(&self) -> &HostConntrack {
        &self.host_conntrack
    }

    pub fn port_count(&self) -> usize {
        self.ports
    }

    pub(crate) fn cpu_slots_of(&self, engine: Engine) -> std::ops::Range<usize> {
        match engine {
            Engine::Kernel => 0..self.cpus,
            Engine::User => self.cpus..self.cpu_slot_count(),
        }
    }

    /// What a frame must end with when it is re-injected into a port under generic XDP.
    pub fn reinject_mark(&self) -> [u8; 8] {
        self.reinject_mark.to_ne_bytes()
    }

    pub(crate) fn stage(&self, port: PortOptions, last: bool) -> tp_stage {
        assert!(usize::from(port.index) < self.ports);
        let flags = [
            (last, layout::TP_STAGE_LAST),
            (port.replay, layout::TP_STAGE_REPLAY),
            (port.generic, layout::TP_STAGE_GENERIC),
            (port.stacked, layout::TP_STAGE_STACKED),
            (port.veth, layout::TP_STAGE_VETH),
            (veth_loses_tx(), layout::TP_STAGE_VETH_LOSES_TX),
            (self.early.is_some(), layout::TP_STAGE_HOLDS),
            (self.headroom.is_some(), layout::TP_STAGE_HEADROOM),
        ];
        tp_stage {
            flags: flags
                .iter()
                .filter(|(on, _)| *on)
                .map(|(_, flag)| flag)
                .sum(),
            port: port.index.into(),
            ports: self.ports as u32,
            // A lower device puts the tag back on.
            socket_frame_max: (port.socket_frame_max).saturating_sub(4 * u32::from(port.stacked)),
            reinject_mark: self.reinject_mark,
        }
    }

    /// What one engine has done with the packets of one port.
    pub fn totals(&self, port: u16, engine: Engine) -> Totals {
        let within = offset_of!(tp_cpu_slot, totals) + usize::from(port) * size_of::<tp_totals>();
        let cpu_slots: Vec<tp_totals> = self
            .cpu_slots_of(engine)
            .map(|cpu_slot| {
                self.cpu_slots
                    .read_at(cpu_slot * size_of::<tp_cpu_slot>() + within)
            })
            .collect();
        let sum = |field: &dyn Fn(&tp_totals) -> u64| cpu_slots.iter().map(field).sum();
        let malformed = FAULTS.map(|(fault, name)| (name, sum(&|t| t.malformed[fault as usize])));
        let gone = ("chain_unloaded", sum(&|t| t.chain_gone));
        Totals {
            dropped: sum(&|t| t.dropped),
            passed: sum(&|t| t.passed),
            forwarded: sum(&|t| t.forwarded),
            delivered: sum(&|t| t.delivered),
            preparsed: sum(&|t| t.preparsed),
            faults: malformed.into_iter().chain([gone]).collect(),
        }
    }
}

/// A time as the tables count it.
pub fn seconds(ns: u64) -> u32 {
    // SAFETY: it is arithmetic on its argument.
    unsafe { entry::tp_control_seconds(ns) }
}
