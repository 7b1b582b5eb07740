//! The UPF's packet path, as the control code holds it: the tables that both engines read, and
//! the logic of the slow path. It has no sockets, and sends through a [`Wire`].
//!
//! `functions/upf/README.md` tells how order and counts are kept exact.

mod arenas;
mod buffers;
mod compile;
mod gtpu;
mod index;
mod paths;
mod pinned;
mod runner;
mod settings;
mod slow;
mod suspects;
mod tables;
mod words;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};

use bytemuck::Zeroable;
use ipnet::IpNet;
use serde::Serialize;
use twinpath_datapath::built_in::UPF;
use twinpath_datapath::layout::{tp_punt_ring, tp_punt_slot, upf_slow_request, upf_word};
use twinpath_datapath::user::CpuSlot;
use twinpath_datapath::{Array, Dataplane, FunctionInstance, Punts, Result};

pub(crate) use self::settings::strictest_port;
use crate::n4::{Buffered, Count, Event, NoResources, Seid, Usage, UserPlane, Watch};
use crate::rules::{NetworkIndex, Rules, Tunnel};
use pinned::Source;
pub use pinned::{PINNED_ARRAYS, PinnedTables};
use runner::{Chains, Runner};
pub use settings::{MAX_N3, MAX_NETWORKS, MAX_SESSIONS, Network, PortRole, Settings};
use tables::Tables;

/// Packets on their way to the slow path, at a page each.
const PUNT_SLOTS: u32 = 4096;

/// How the slow path sends. Order depends on each call having handed its packet to Linux when it
/// returns. None may block.
pub trait Wire {
    /// From `local`, port 2152, with this type of service. Linux may fragment it.
    fn send_tunnel(&mut self, local: IpAddr, peer: SocketAddr, tos: u8, payload: &[u8]);

    /// A subscriber's IP packet, into its network; by way of `gateway` if there is one.
    fn send_plain(&mut self, network: NetworkIndex, gateway: Option<IpAddr>, packet: &[u8]);

    /// Whether Linux would deliver a packet for this address to the host itself.
    fn is_local(&mut self, address: IpAddr) -> bool;
}

/// What the plane holds, and what its slow path has done. The C has counters of its own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Stats {
    /// Installed now.
    pub sessions: u64,
    /// The size of the sessions' tables, full or not.
    pub table_bytes: u64,
    /// The far ends of the tunnels.
    pub peers: u64,
    /// Those of them that have left three echo requests in a row unanswered.
    pub silent_peers: u64,
    /// Buffered now.
    pub buffered_packets: u64,
    /// Of those packets, as they came.
    pub buffered_bytes: u64,
    /// Buffered, and then sent.
    pub released: u64,
    /// Beyond a bound on buffers, discarded by the SMF, or left when their session ended.
    pub buffer_drops: u64,
    /// Echo responses sent.
    pub echoes_answered: u64,
    /// For unknown TEIDs.
    pub error_indications_sent: u64,
    /// Whether or not their tunnel is known.
    pub error_indications_received: u64,
    /// Our own, and those relayed.
    pub end_markers_sent: u64,
    /// Replies that were held back.
    pub replies_limited: u64,
    /// Datagrams that are no GTP-U.
    pub malformed: u64,
    /// Subscribers' packets for the host itself.
    pub forbidden: u64,
}

/// What every instance is made of.
struct Parts<'a> {
    tables: &'a Tables,
    punts: &'a Punts,
    lasting: &'a [(&'static str, Array)],
}

/// New settings, ready for [`Plane::commit`].
pub struct Prepared {
    settings: Settings,
    instance: FunctionInstance,
    chains: Option<Chains>,
}

impl Prepared {
    pub fn instance(&self) -> &FunctionInstance {
        &self.instance
    }

    /// `followers` is `None` without a slow path.
    fn new(
        dataplane: &Dataplane,
        settings: &Settings,
        parts: &Parts<'_>,
        old: Option<&FunctionInstance>,
        followers: Option<&[Vec<FunctionInstance>]>,
    ) -> Result<Self> {
        let own = [
            (
                "upf_networks",
                dataplane.array_of(&settings.raw_networks())?,
            ),
            ("upf_pools", dataplane.array_of(&settings.pools())?),
            ("upf_limits", dataplane.array_of(&settings.limits())?),
            ("upf_hints", parts.tables.index.hints.clone()),
            ("upf_suspects", parts.tables.suspects.words.clone()),
        ];
        let arrays = own.into_iter().chain(parts.tables.arrays());
        let arrays = arrays.chain(parts.lasting.iter().cloned());
        let arrays = arrays.map(|(name, array)| (name.to_owned(), array));
        let arrays: Vec<_> = arrays.chain(dataplane.fragment_arrays()).collect();
        let make = |ports: &[PortRole], is_slow_path: bool| {
            let mut raw = settings.raw(&parts.tables.index, ports);
            (raw.has_slow_path, raw.is_slow_path) =
                (followers.is_some().into(), is_slow_path.into());
            // Linux finds the gateway for the slow path.
            raw.has_gateways &= u8::from(!is_slow_path);
            parts
                .punts
                .ring()
                .instance(dataplane, &UPF, &raw, arrays.clone())
                .map(FunctionInstance::needing_grace)
        };
        let mut instance = make(&settings.ports, false)?;
        if let Some(old) = old {
            instance = instance.succeeding(old);
        }
        // What reaches the slow path has passed its port already.
        let chains = followers.map(|followers| {
            Chains::new(dataplane, make(&[], true)?.succeeding(&instance), followers)
        });
        Ok(Self {
            chains: chains.transpose()?,
            settings: settings.clone(),
            instance,
        })
    }
}

/// The `upf` function's tables and slow path. One thread has all of it.
pub struct Plane {
    settings: Settings,
    instance: FunctionInstance,
    tables: Tables,
    lasting: [(&'static str, Array); 5],
    aside: Array,
    smfs: BTreeSet<IpAddr>,
    punts: Punts,
    runner: Option<Runner>,
    slow: slow::Slow,
    paths: paths::Paths,
    events: VecDeque<Event>,
    stats: Stats,
}

impl Plane {
    /// `slow_worker` is a worker's CPU slot that nothing else runs in. Without one there is no slow
    /// path: a packet that should be buffered is dropped, and nothing is answered.
    ///
    /// # Panics
    /// If `settings` are beyond this module's limits.
    pub fn new(
        dataplane: &Dataplane,
        settings: &Settings,
        slow_worker: Option<usize>,
    ) -> Result<Self> {
        let pinned = None;
        Self::of(Source { dataplane, pinned }, settings, slow_worker)
    }

    fn of(source: Source, settings: &Settings, slow_worker: Option<usize>) -> Result<Self> {
        let dataplane = source.dataplane;
        let mut tables = Tables::new(source, settings.max_sessions)?;
        let punts = if source.pinned.is_some() {
            let ring = source.array::<tp_punt_ring>("tp_punt_ring", 1)?;
            let slots = source.array::<tp_punt_slot>("tp_punt_slots", PUNT_SLOTS as usize)?;
            tables.scan_cells();
            // It waits out the packets that may be reading cells which the scan found free.
            Punts::adopt(dataplane, ring, slots)?
        } else {
            Punts::new(dataplane, slow_worker.map_or(0, |_| PUNT_SLOTS))?
        };
        // The CPU slots' identifications start far apart.
        let ids = (0..dataplane.cpu_slot_count() as u64).map(|cpu_slot| upf_word {
            value: cpu_slot * 0x9e37,
            ..Zeroable::zeroed()
        });
        let request = dataplane.array::<upf_slow_request>(1)?.share();
        let aside = dataplane.array::<upf_word>(1)?.share();
        let lasting = [
            ("upf_aside", aside.clone()),
            dataplane.host_conntrack().array(),
            ("upf_ids", dataplane.array_of(&ids.collect::<Vec<_>>())?),
            ("upf_complaints", dataplane.array::<upf_word>(1)?.share()),
            ("upf_slow_request", request.clone()),
        ];
        let parts = Parts {
            tables: &tables,
            punts: &punts,
            lasting: &lasting,
        };
        let first = Prepared::new(
            dataplane,
            settings,
            &parts,
            None,
            slow_worker.map(|_| &[][..]),
        )?;
        let runner = first.chains.zip(slow_worker).map(|(chains, worker)| {
            CpuSlot::apart(dataplane, worker).map(|cpu_slot| Runner::new(chains, cpu_slot, request))
        });
        let mut plane = Self {
            settings: first.settings,
            instance: first.instance,
            runner: runner.transpose()?,
            tables,
            lasting,
            aside,
            punts,
            smfs: BTreeSet::new(),
            slow: slow::Slow::default(),
            paths: paths::Paths::default(),
            events: VecDeque::new(),
            stats: Stats::default(),
        };
        plane.guard();
        Ok(plane)
    }

    pub fn instance(&self) -> &FunctionInstance {
        &self.instance
    }

    /// While its first word is not zero, the fast path leaves all packets to Linux, which must bring
    /// them to the slow path.
    pub fn aside(&self) -> Array {
        self.aside.clone()
    }

    /// Makes an instance with other settings, on the same tables and counters. Nothing changes yet.
    ///
    /// # Panics
    /// As [`Self::new`], or if `n3` has changed, as the rules name its addresses by their place.
    pub fn prepare(&self, dataplane: &Dataplane, settings: &Settings) -> Result<Prepared> {
        assert_eq!(settings.n3, self.settings.n3);
        let parts = Parts {
            tables: &self.tables,
            punts: &self.punts,
            lasting: &self.lasting,
        };
        let followers = self
            .runner
            .as_ref()
            .map(|runner| &runner.chains.followers[..]);
        Prepared::new(dataplane, settings, &parts, Some(&self.instance), followers)
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// Changes [`Settings::host`], which takes no new instance. It holds for rules to come.
    pub fn set_host(&mut self, addresses: &[IpAddr]) {
        self.settings.host = addresses.into();
    }

    /// Takes the new settings on.
    pub fn commit(&mut self, prepared: Prepared) {
        (self.settings, self.instance) = (prepared.settings, prepared.instance);
        if let Some((runner, chains)) = self.runner.as_mut().zip(prepared.chains) {
            runner.chains = chains;
        }
        self.guard();
    }

    /// Names, by port, the functions that follow `upf` in its chain, for the slow path to run too.
    /// What Linux has routed to a subscriber is run with none.
    pub fn set_followers(
        &mut self,
        dataplane: &Dataplane,
        followers: &[Vec<FunctionInstance>],
    ) -> Result<()> {
        if let Some(runner) = &mut self.runner {
            runner.chains = runner.chains.with(dataplane, followers)?;
        }
        Ok(())
    }

    /// Names the associated SMFs, which subscribers may not reach.
    pub fn set_smfs(&mut self, smfs: impl IntoIterator<Item = IpAddr>) {
        let smfs = smfs.into_iter().collect();
        if self.smfs != smfs {
            self.smfs = smfs;
            self.guard();
        }
    }

    fn guard(&mut self) {
        let Settings {
            n3,
            n4,
            advertised,
            guarded,
            local,
            ..
        } = &self.settings;
        let closed = [n3, n4, advertised, guarded]
            .into_iter()
            .flatten()
            .chain(&self.smfs);
        let mut guards: BTreeMap<_, _> = closed.map(|&address| (address, false)).collect();
        guards.extend(local.iter().map(|&address| (address, true)));
        self.tables.set_guards(&guards, &self.settings.closed);
    }

    /// The subscribers whose addresses are in no pool, with their networks.
    pub fn strays(&self) -> &BTreeMap<IpNet, NetworkIndex> {
        &self.tables.strays
    }

    /// Those that have come or gone since the last call.
    pub fn take_changed_strays(&mut self) -> BTreeSet<IpNet> {
        std::mem::take(&mut self.tables.changed_strays)
    }

    /// Readable when [`Self::poll`] has work. `None` without a slow path.
    pub fn doorbell(&self) -> Option<BorrowedFd<'_>> {
        self.runner.as_ref().map(|_| self.punts.as_fd())
    }

    /// For the PFCP node. Polling and receiving raise them.
    pub fn next_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    /// What is in a session's buffer.
    pub fn buffered(&self, seid: Seid) -> Count {
        self.slow.buffers.count(seid)
    }

    pub fn stats(&self) -> Stats {
        let peers = self.tables.peers.values();
        Stats {
            sessions: self.tables.live,
            table_bytes: self
                .tables
                .arrays()
                .iter()
                .map(|(_, a)| a.bytes() as u64)
                .sum(),
            peers: peers.len() as u64,
            silent_peers: peers.filter(|p| p.unanswered > paths::SILENT_AFTER).count() as u64,
            buffered_packets: self.slow.buffers.total.packets,
            buffered_bytes: self.slow.buffers.total.bytes,
            ..self.stats
        }
    }
}

impl UserPlane for Plane {
    fn install(
        &mut self,
        seid: Seid,
        rules: &Rules,
        buffered: Buffered,
    ) -> std::result::Result<(), NoResources> {
        let keys = self.tables.admit(seid, rules)?;
        self.hold_buffer(seid, buffered);
        self.tables.install(&self.settings, seid, rules, keys);
        Ok(())
    }

    fn remove(&mut self, seid: Seid) {
        self.hold_buffer(seid, Buffered::Discard);
        self.tables.remove(seid);
    }

    fn usage(&mut self, seid: Seid, urr: u32) -> Usage {
        self.tables.usage(seid, urr)[0]
    }

    fn dropped(&mut self, seid: Seid, urr: u32) -> Usage {
        self.tables.usage(seid, urr)[1]
    }

    fn watch(&mut self, seid: Seid, urr: u32, watch: Watch) {
        self.tables.watch(seid, urr, watch);
    }

    fn settle(&mut self, _: Seid) {
        self.tables.settle();
    }

    fn end_marker(&mut self, tunnel: Tunnel, qfi: Option<u8>) {
        let container = qfi.map(|qfi| gtpu::Container { uplink: false, qfi });
        self.paths.new_markers.push((tunnel, container));
    }
}
