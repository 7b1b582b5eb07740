//! Sessions, tunnel peers and guarded addresses, in the arrays that packets read.

mod adopt;

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;

use bytemuck::Zeroable;
use ipnet::IpNet;
use twinpath_datapath::layout::{self, upf_filter, upf_session};
use twinpath_datapath::{Array, raw_addr};

use super::arenas::{Arenas, Kind, Needs};
use super::compile::{self, Compiler, Rule};
use super::gtpu::Container;
use super::index::{Index, Key};
use super::paths::Marker;
use super::pinned::Source;
use super::settings::{MAX_SESSIONS, Settings};
use super::suspects::Suspects;
use super::words::{self, Counters, Queue};
use crate::n4::{NoResources, Seid, Usage, Watch};
use crate::rules::{Interface, NetworkIndex, Pdr, Rules, Tunnel};

/// Peers that have gone stay suspects, until there are this many of them.
const MAX_STALE_SUSPECTS: u32 = 256;

pub(super) struct SessionCells {
    pub seid: Seid,
    cell: u32,
    keys: Box<[Key]>,
    /// Ids and cells. A QER without a bit rate has cell 0.
    qers: Box<[(u32, u32)]>,
    urrs: Box<[(u32, u32)]>,
    queued: [bool; 2],
    pub buffer_packets: Option<u16>,
    /// How many PDRs, the SMF's own apart, have a FAR that buffers and wants the SMF told.
    pub notifying: u8,
}

/// The far end of some tunnels.
pub(super) struct Peer {
    rules: u32,
    /// Echo requests since its last response.
    pub unanswered: u32,
}

pub(super) struct Tables {
    arenas: Arenas,
    pub index: Index,
    /// By slot, as far as any was used.
    sessions: Vec<Option<SessionCells>>,
    max_sessions: usize,
    pub live: u64,
    pub peers: HashMap<IpAddr, Peer>,
    /// Whether each is on offer.
    guards: BTreeMap<IpAddr, bool>,
    /// The networks that subscribers may not reach.
    closed: Vec<IpNet>,
    pub suspects: Suspects,
    stale_suspects: u32,
    /// The subscribers that are in no pool.
    pub strays: BTreeMap<IpNet, NetworkIndex>,
    /// Those that have come or gone.
    pub changed_strays: BTreeSet<IpNet>,
    /// The last readings of the URRs that the latest change took away.
    gone: Vec<(Seid, u32, [Usage; 2])>,
    watches: u64,
}

fn cell_of(cells: &[(u32, u32)], id: u32) -> Option<u32> {
    let found = cells
        .iter()
        .find(|&&(other, cell)| other == id && cell != 0);
    found.map(|&(_, cell)| cell)
}

impl Tables {
    pub fn new(source: Source, max_sessions: u32) -> twinpath_datapath::Result<Self> {
        assert!(max_sessions <= MAX_SESSIONS);
        let arenas = Arenas::new(source, max_sessions as usize)?;
        let index = Index::new(source, max_sessions, arenas.array(Kind::Rule).clone())?;
        Ok(Self {
            suspects: Suspects::new(source.dataplane, index.seed[0])?,
            stale_suspects: 0,
            closed: Vec::new(),
            strays: BTreeMap::new(),
            changed_strays: BTreeSet::new(),
            index,
            arenas,
            sessions: Vec::new(),
            max_sessions: max_sessions as usize,
            live: 0,
            peers: HashMap::new(),
            guards: BTreeMap::new(),
            gone: Vec::new(),
            watches: 0,
        })
    }

    /// By the names that the C gives them.
    pub fn arrays(&self) -> [(&'static str, Array); 9] {
        let arena = |kind| self.arenas.array(kind).clone();
        [
            ("upf_index", self.index.heads.clone()),
            ("upf_rules", arena(Kind::Rule)),
            ("upf_rule_rests", self.arenas.rule_rests.clone()),
            ("upf_usage_rests", self.arenas.usage_rests.clone()),
            ("upf_drops", self.arenas.drops.clone()),
            ("upf_filters", arena(Kind::Filter)),
            ("upf_sessions", arena(Kind::Session)),
            ("upf_buckets", arena(Kind::Qer)),
            ("upf_usages", arena(Kind::Usage)),
        ]
    }

    pub fn session(&self, seid: Seid) -> Option<&SessionCells> {
        let session = self.sessions.get(seid.slot())?.as_ref();
        session.filter(|session| session.seid == seid)
    }

    /// The uplink's and the downlink's.
    pub fn queues(&self, seid: Seid) -> Option<[Queue<'_>; 2]> {
        let cell = self.session(seid)?.cell;
        Some([0, 1].map(|direction| Queue::at(&self.arenas, cell, direction)))
    }

    /// Checks that the rules can be installed, and makes room for them.
    pub fn admit(&mut self, seid: Seid, rules: &Rules) -> Result<Box<[Key]>, NoResources> {
        let old = self.session(seid);
        let slot_taken = matches!(self.sessions.get(seid.slot()), Some(Some(_)));
        if seid.slot() >= self.max_sessions || (slot_taken && old.is_none()) {
            return Err(NoResources);
        }
        let keys = compile::keys(rules);
        let mut needs = Needs::default();
        for &key in &keys {
            let ours = old.is_some_and(|old| old.keys.contains(&key));
            if !ours && (self.index.get(key) != 0 || !self.index.has_room(key)) {
                return Err(NoResources);
            }
            for pdr in compile::pdrs_of(rules, key) {
                // Its peer may be new, and take a rule too.
                needs[Kind::Rule as usize] += 2;
                needs[Kind::Filter as usize] += pdr.filters.as_ref().map_or(0, |f| f.len());
            }
        }
        needs[Kind::Session as usize] = old.is_none().into();
        needs[Kind::Qer as usize] = rules.qers.len();
        needs[Kind::Usage as usize] = rules.urrs.len();
        self.arenas.reserve(needs).map(|()| keys)
    }

    /// Follows `admit`, which gives the keys.
    pub fn install(&mut self, settings: &Settings, seid: Seid, rules: &Rules, keys: Box<[Key]>) {
        if self.sessions.len() <= seid.slot() {
            self.sessions.resize_with(seid.slot() + 1, || None);
        }
        let old = self.sessions[seid.slot()].take();
        let old = old.unwrap_or_else(|| self.open(seid));
        let mut queued = old.queued;
        for pdr in rules.pdrs.iter().filter(|pdr| rules.far(pdr).buffers()) {
            queued[compile::direction(pdr)] = true;
        }
        let notifies = |pdr: &&Pdr| {
            let is_own = pdr.source == Interface::ControlPlane;
            rules.far(pdr).notify && !is_own && !rules.is_passed_over(pdr)
        };
        let new = SessionCells {
            seid,
            cell: old.cell,
            keys,
            qers: self.carry_qers(&old, rules),
            urrs: self.carry_urrs(&old, rules),
            queued,
            buffer_packets: rules.buffer_packets,
            notifying: rules.pdrs.iter().filter(notifies).count() as u8,
        };
        if let Some(ipv6) = rules.subscriber.ipv6 {
            words::set_ipv6(&self.arenas, new.cell, raw_addr(ipv6.into()));
        }
        let compiler = Compiler {
            settings,
            rules,
            session: new.cell,
            qers: &new.qers,
            urrs: &new.urrs,
            queued,
        };
        for &key in &new.keys {
            let pdrs = compile::pdrs_of(rules, key).rev();
            let first = pdrs.fold(0, |next, pdr| {
                self.write(compiler.rule(key, pdr), pdr, next)
            });
            self.replace(key, first);
            let stray = key.as_subscriber().filter(|it| !settings.pools_hold(it.1));
            if let Some((network, prefix)) = stray {
                if self.strays.insert(prefix, network) != Some(network) {
                    self.changed_strays.insert(prefix);
                }
            }
        }
        for &key in old.keys.iter().filter(|key| !new.keys.contains(key)) {
            self.replace(key, 0);
        }
        for qer in old
            .qers
            .iter()
            .filter(|q| q.1 != 0 && !new.qers.contains(q))
        {
            self.arenas.retire(Kind::Qer, qer.1);
        }
        for &(id, cell) in old.urrs.iter().filter(|urr| !new.urrs.contains(urr)) {
            let counters = Counters::at(&self.arenas, cell);
            self.gone
                .push((seid, id, [counters.read(), counters.dropped()]));
            self.arenas.retire(Kind::Usage, cell);
        }
        self.sessions[seid.slot()] = Some(new);
    }

    /// A session without rules.
    fn open(&mut self, seid: Seid) -> SessionCells {
        let cell = self.arenas.take(Kind::Session);
        let raw = upf_session {
            seid: seid.0,
            ..Zeroable::zeroed()
        };
        self.arenas.array(Kind::Session).write(cell as usize, &raw);
        self.live += 1;
        SessionCells {
            seid,
            cell,
            keys: Box::default(),
            qers: Box::default(),
            urrs: Box::default(),
            queued: [false; 2],
            buffer_packets: None,
            notifying: 0,
        }
    }

    fn carry_qers(&mut self, old: &SessionCells, rules: &Rules) -> Box<[(u32, u32)]> {
        let carried = rules.qers.iter().map(|qer| {
            if compile::rates(qer) == [0, 0] {
                return (qer.id, 0);
            }
            let kept = cell_of(&old.qers, qer.id);
            let cell = kept.unwrap_or_else(|| self.arenas.take(Kind::Qer));
            words::set_rates(&self.arenas, cell, qer, kept.is_none());
            (qer.id, cell)
        });
        carried.collect()
    }

    fn carry_urrs(&mut self, old: &SessionCells, rules: &Rules) -> Box<[(u32, u32)]> {
        let carried = rules.urrs.iter().map(|urr| {
            let cell = cell_of(&old.urrs, urr.id).unwrap_or_else(|| {
                let cell = self.arenas.take(Kind::Usage);
                Counters::at(&self.arenas, cell).reset();
                cell
            });
            (urr.id, cell)
        });
        carried.collect()
    }

    /// Writes a rule that nothing leads to yet, and gives its cell.
    fn write(&mut self, mut rule: Rule, pdr: &Pdr, next: u32) -> u32 {
        for mut filter in pdr.filters.iter().flatten().filter_map(compile::filter) {
            filter.next = rule.rest.filter;
            rule.rest.filter = self.arenas.take(Kind::Filter);
            let filters = self.arenas.array(Kind::Filter);
            filters.write(rule.rest.filter as usize, &filter);
        }
        if let Some(Tunnel { address, .. }) = rule.tunnel() {
            let new = Peer {
                rules: 0,
                unanswered: 0,
            };
            let peer = self.peers.entry(address).or_insert(new);
            peer.rules += 1;
            if peer.rules == 1 {
                self.suspects.add(address);
                self.set_address(layout::UPF_PEER, address, Some(layout::UPF_DROP));
            }
        }
        rule.raw.next = next;
        self.arenas.add_rule(&rule)
    }

    /// Leads a key to other rules, or with 0 to none, and retires those that it had.
    fn replace(&mut self, key: Key, first: u32) {
        if let Some((network, prefix)) = key.as_subscriber().filter(|_| first == 0) {
            if self.strays.get(&prefix) == Some(&network) {
                self.strays.remove(&prefix);
                self.changed_strays.insert(prefix);
            }
        }
        let mut cell = self.index.set(key, first);
        while cell != 0 {
            let rule = self.arenas.rule(cell);
            self.arenas.retire(Kind::Rule, cell);
            let mut filter = rule.rest.filter;
            while filter != 0 {
                self.arenas.retire(Kind::Filter, filter);
                let filters = self.arenas.array(Kind::Filter);
                filter = filters.read::<upf_filter>(filter as usize).next;
            }
            if let Some(Tunnel { address, .. }) = rule.tunnel() {
                self.release_peer(address);
            }
            cell = rule.raw.next;
        }
    }

    fn release_peer(&mut self, address: IpAddr) {
        if let Entry::Occupied(mut peer) = self.peers.entry(address) {
            peer.get_mut().rules -= 1;
            if peer.get().rules == 0 {
                peer.remove();
                self.stale_suspects += 1;
                self.set_address(layout::UPF_PEER, address, None);
            }
        }
    }

    /// With an action, a rule must have been reserved.
    fn set_address(&mut self, space: layout::upf_space, address: IpAddr, action: Option<u32>) {
        let key = self.index.address_key(space, address);
        let first = action.map_or(0, |action| {
            let mut rule = Rule::new(key);
            rule.raw.action = action as u8;
            self.arenas.add_rule(&rule)
        });
        self.replace(key, first);
    }

    /// Replaces the addresses that subscribers may not reach, or with `true` may, and the networks.
    pub fn set_guards(&mut self, wanted: &BTreeMap<IpAddr, bool>, closed: &[IpNet]) {
        let old = std::mem::take(&mut self.guards);
        for (&address, &on_offer) in wanted {
            if old.get(&address) != Some(&on_offer) {
                // Sessions leave room for thousands. One beyond is tried again at the next call.
                if self.arenas.reserve_guard().is_err() {
                    self.guards.extend(old.get_key_value(&address));
                    continue;
                }
                let action = [layout::UPF_DROP, layout::UPF_ALLOW][usize::from(on_offer)];
                self.set_address(layout::UPF_GUARD, address, Some(action));
            }
            self.guards.insert(address, on_offer);
        }
        for &address in old.keys().filter(|address| !wanted.contains_key(address)) {
            self.set_address(layout::UPF_GUARD, address, None);
        }
        self.closed = closed.into();
        self.renew_suspects();
    }

    fn renew_suspects(&mut self) {
        let hosts = self.guards.keys().chain(self.peers.keys());
        let hosts = hosts.map(|&address| IpNet::from(address));
        self.suspects.set(hosts.chain(self.closed.iter().copied()));
        self.stale_suspects = 0;
    }

    pub fn remove(&mut self, seid: Seid) {
        let slot = self.sessions.get_mut(seid.slot());
        let Some(session) = slot.and_then(|slot| slot.take_if(|s| s.seid == seid)) else {
            return;
        };
        for &key in &session.keys {
            self.replace(key, 0);
        }
        for &(id, cell) in &session.urrs {
            let counters = Counters::at(&self.arenas, cell);
            self.gone
                .push((seid, id, [counters.seal(), counters.dropped()]));
            self.arenas.retire(Kind::Usage, cell);
        }
        for &(_, cell) in session.qers.iter().filter(|qer| qer.1 != 0) {
            self.arenas.retire(Kind::Qer, cell);
        }
        self.arenas.retire(Kind::Session, session.cell);
        self.live -= 1;
    }

    fn counters(&self, seid: Seid, urr: u32) -> Option<Counters<'_>> {
        let cell = cell_of(&self.session(seid)?.urrs, urr)?;
        Some(Counters::at(&self.arenas, cell))
    }

    /// What has passed, and what QERs have dropped.
    pub fn usage(&self, seid: Seid, urr: u32) -> [Usage; 2] {
        let gone = || {
            self.gone
                .iter()
                .find(|gone| (gone.0, gone.1) == (seid, urr))
        };
        let live = self.counters(seid, urr).map(|it| [it.read(), it.dropped()]);
        live.or_else(|| Some(gone()?.2)).unwrap_or_default()
    }

    pub fn watch(&mut self, seid: Seid, urr: u32, watch: Watch) {
        self.watches += 1;
        if let Some(counters) = self.counters(seid, urr) {
            counters.watch(watch, self.watches);
        }
    }

    pub fn settle(&mut self) {
        self.gone.clear();
        self.arenas.tidy();
        if self.stale_suspects >= MAX_STALE_SUSPECTS {
            self.renew_suspects();
        }
    }

    /// What an end marker in a local tunnel becomes in those that its flow is relayed into, apart
    /// from the SMF's.
    pub fn relays(&self, teid: u32, container: Option<Container>) -> Vec<Marker> {
        let rules = self.arenas.rules(self.index.get(Key::teid(teid)));
        let relaying = rules.filter(|rule| {
            let to_smf =
                rule.has(layout::UPF_SOCKET_PATH) && rule.has(layout::UPF_REMOVES_CONTAINER);
            let qfis = rule.raw.qfis;
            let matches = qfis == 0 || container.is_none_or(|it| (qfis >> it.qfi) & 1 == 1);
            u32::from(rule.raw.action) == layout::UPF_WRAP && !to_smf && matches
        });
        let markers = relaying.filter_map(|rule| {
            let own = rule.has(layout::UPF_MARKS).then_some(Container {
                uplink: rule.has(layout::UPF_TO_CORE),
                qfi: rule.raw.qfi & 0x3f,
            });
            let kept = container.filter(|_| !rule.has(layout::UPF_REMOVES_CONTAINER));
            Some((rule.tunnel()?, kept.or(own)))
        });
        BTreeSet::from_iter(markers).into_iter().collect()
    }
}
