//! The sessions, who owns which TEID and address, and whose timer is next.

use std::cell::Cell;
use std::collections::{BTreeSet, HashMap, VecDeque};
use std::hash::{BuildHasher, Hash, RandomState};
use std::net::IpAddr;

use super::draft::Names;
use super::meter::{Meter, NEVER, Second};
use super::peer::PeerId;
use super::stored::Changed;
use super::stored::codec::stored;
use super::{Seid, Settings};
use crate::rules::{NetworkIndex, Rules, Tunnel};

pub(super) struct Session {
    /// Changed by [`Store::set_rules`] alone.
    pub rules: Rules,
    pub names: Option<Box<Names>>,
    /// One for each URR, in their order. A static session has none.
    pub meters: Box<[Meter]>,
    /// `None` for a static session.
    pub peer: Option<PeerId>,
    /// Changed by [`Store::rename`] alone.
    pub smf_seid: u64,
    /// That of the SMF's F-SEID, if its association came from another.
    pub smf_address: Option<Box<IpAddr>>,
    /// It waits in its peer's backlog.
    pub queued: bool,
    /// The SMF has set up its association again since it last named the session.
    pub doubtful: bool,
    /// Higher for a session whose rules were set later.
    pub revision: u64,
    deadline: Second,
}

stored! {
    Session {
        rules, names, meters, peer, smf_seid, smf_address, doubtful;
        queued: false, revision: 0, deadline: NEVER
    }
}

impl Session {
    /// One that has no rules yet.
    pub fn new(peer: Option<PeerId>, smf_seid: u64) -> Self {
        Self {
            rules: Rules::default(),
            names: None,
            meters: Box::default(),
            peer,
            smf_seid,
            smf_address: None,
            queued: false,
            doubtful: false,
            revision: 0,
            deadline: NEVER,
        }
    }
}

struct Slot {
    generation: u32,
    session: Option<Box<Session>>,
}

/// An IPv4 address or a /64, and the network on which it must be unique.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Claim {
    network: NetworkIndex,
    ipv6: bool,
    prefix: [u8; 8],
}

/// Two sessions can have the same address only if the pools of both their networks hold it.
fn claims(rules: &Rules, settings: &Settings) -> impl Iterator<Item = Claim> {
    let addresses = rules.subscriber.addresses();
    addresses.map(|address| claim(address, rules.network, settings))
}

fn claim(address: IpAddr, network: NetworkIndex, settings: &Settings) -> Claim {
    Claim {
        network: settings.network_holding(address, network).unwrap_or(0),
        ipv6: address.is_ipv6(),
        prefix: match address {
            IpAddr::V4(address) => u64::from(address.to_bits()).to_be_bytes(),
            IpAddr::V6(address) => ((address.to_bits() >> 64) as u64).to_be_bytes(),
        },
    }
}

/// Something that new rules want, and another session has.
pub(super) struct Conflict {
    pub owner: Seid,
    /// `None` if it is a subscriber's address.
    pub teid: Option<u32>,
}

/// The indices hold slots, which are half the size of SEIDs.
#[derive(Default)]
pub(super) struct Store {
    slots: Vec<Slot>,
    free: VecDeque<u32>,
    teids: HashMap<u32, u32>,
    addresses: HashMap<Claim, u32>,
    /// By a hash of the remote tunnel, which several sessions may send into.
    tunnels: BTreeSet<(u32, u32)>,
    /// By a hash of the SMF's SEID.
    smf_seids: BTreeSet<(u32, u32)>,
    deadlines: BTreeSet<(Second, u32)>,
    revision: u64,
    secret: RandomState,
    teids_drawn: Cell<u64>,
    /// Every slot that was reached for writing.
    pub changed: Changed<u32>,
}

impl Store {
    pub fn len(&self) -> usize {
        self.slots.len() - self.free.len()
    }

    /// Those that are in use, or have been.
    pub fn slot_count(&self) -> usize {
        self.slots.len()
    }

    /// That of the slot's session, or of its next.
    pub fn seid(&self, slot: u32) -> Seid {
        let generation = self
            .slots
            .get(slot as usize)
            .map_or(0, |slot| slot.generation);
        Seid((u64::from(generation) << 32) | u64::from(slot + 1))
    }

    pub fn get(&self, seid: Seid) -> Option<&Session> {
        let slot = self.slots.get(seid.slot())?;
        slot.session
            .as_deref()
            .filter(|_| u64::from(slot.generation) == seid.0 >> 32)
    }

    pub fn get_mut(&mut self, seid: Seid) -> Option<&mut Session> {
        self.get(seid)?;
        self.changed.note(seid.slot() as u32);
        self.slots[seid.slot()].session.as_deref_mut()
    }

    pub fn iter(&self) -> impl Iterator<Item = (Seid, &Session)> {
        self.iter_from(0)
    }

    pub fn iter_from(&self, first: usize) -> impl Iterator<Item = (Seid, &Session)> {
        let slots = self.slots.iter().enumerate().skip(first);
        slots.filter_map(|(at, slot)| Some((self.seid(at as u32), slot.session.as_deref()?)))
    }

    pub fn by_teid(&self, teid: u32) -> Option<Seid> {
        Some(self.seid(*self.teids.get(&teid)?))
    }

    pub fn by_address(&self, address: IpAddr, settings: &Settings) -> Option<Seid> {
        Some(self.seid(*self.addresses.get(&claim(address, 0, settings))?))
    }

    /// For when the pools change, and with them the networks that addresses are claimed on.
    pub fn index_addresses(&mut self, settings: &Settings) {
        let claimed = self.iter().flat_map(|(seid, session)| {
            claims(&session.rules, settings).map(move |claim| (claim, seid.slot() as u32))
        });
        self.addresses = claimed.collect();
    }

    /// What the next `insert` will return.
    pub fn next_seid(&self) -> Seid {
        self.seid(
            self.free
                .front()
                .copied()
                .unwrap_or(self.slots.len() as u32),
        )
    }

    /// Adds a session that has no rules yet.
    pub fn insert(&mut self, peer: Option<PeerId>, smf_seid: u64) -> Seid {
        let seid = self.next_seid();
        if self.free.pop_front().is_none() {
            self.slots.push(Slot {
                generation: 0,
                session: None,
            });
        }
        self.slots[seid.slot()].session = Some(Box::new(Session::new(peer, smf_seid)));
        self.rename(seid, smf_seid);
        seid
    }

    /// Sets the SMF's name for a session.
    pub fn rename(&mut self, seid: Seid, smf_seid: u64) {
        let Some(session) = self.get_mut(seid).filter(|it| it.peer.is_some()) else {
            return;
        };
        let old = std::mem::replace(&mut session.smf_seid, smf_seid);
        let key = |name| (short_hash(&self.secret, name), seid.slot() as u32);
        self.smf_seids.remove(&key(old));
        self.smf_seids.insert(key(smf_seid));
    }

    /// Whether an SMF has a session by this name.
    pub fn has_smf_seid(&self, peer: PeerId, smf_seid: u64) -> bool {
        let found = self.with_hash(&self.smf_seids, smf_seid);
        (found.filter_map(|seid| self.get(seid)))
            .any(|it| (it.peer, it.smf_seid) == (Some(peer), smf_seid))
    }

    fn with_hash<'a>(
        &'a self,
        index: &'a BTreeSet<(u32, u32)>,
        key: impl Hash,
    ) -> impl Iterator<Item = Seid> {
        let hash = short_hash(&self.secret, key);
        let found = index.range((hash, 0)..=(hash, u32::MAX));
        found.map(|&(_, slot)| self.seid(slot))
    }

    /// Adds a slot as an earlier process had it.
    pub fn append(
        &mut self,
        generation: u32,
        mut session: Option<Box<Session>>,
        settings: &Settings,
    ) {
        let slot = self.slots.len() as u32;
        let rules = (session.as_mut()).map(|it| (std::mem::take(&mut it.rules), it.smf_seid));
        self.slots.push(Slot {
            generation,
            session,
        });
        match rules {
            Some((rules, smf_seid)) => {
                self.set_rules(self.seid(slot), rules, settings);
                self.rename(self.seid(slot), smf_seid);
            }
            None => self.free.push_back(slot),
        }
    }

    pub fn remove(&mut self, seid: Seid, settings: &Settings) -> Option<Box<Session>> {
        let rules = self.set_rules(seid, Rules::default(), settings)?;
        self.schedule(seid, NEVER);
        self.free.push_back(seid.slot() as u32);
        let slot = &mut self.slots[seid.slot()];
        slot.generation = slot.generation.wrapping_add(1);
        let mut session = slot.session.take()?;
        session.rules = rules;
        let name = short_hash(&self.secret, session.smf_seid);
        self.smf_seids.remove(&(name, seid.slot() as u32));
        Some(session)
    }

    pub fn conflicts<'a>(
        &'a self,
        seid: Seid,
        rules: &'a Rules,
        settings: &'a Settings,
    ) -> impl Iterator<Item = Conflict> {
        let teids = rules
            .teids()
            .map(|teid| (self.teids.get(&teid), Some(teid)));
        let addresses = claims(rules, settings).map(|claim| (self.addresses.get(&claim), None));
        teids.chain(addresses).filter_map(move |(slot, teid)| {
            let owner = self.seid(*slot?);
            (owner != seid).then_some(Conflict { owner, teid })
        })
    }

    /// For rules without conflicts. Returns those that they replace.
    pub fn set_rules(&mut self, seid: Seid, rules: Rules, settings: &Settings) -> Option<Rules> {
        let old = std::mem::replace(&mut self.get_mut(seid)?.rules, rules);
        let slot = seid.slot() as u32;
        let session = self.slots[seid.slot()].session.as_deref_mut()?;
        self.revision += 1;
        session.revision = self.revision;
        let (new, secret) = (&session.rules, &self.secret);
        for teid in old.teids() {
            self.teids.remove(&teid);
        }
        self.teids.extend(new.teids().map(|teid| (teid, slot)));
        for claim in claims(&old, settings) {
            self.addresses.remove(&claim);
        }
        self.addresses
            .extend(claims(new, settings).map(|claim| (claim, slot)));
        // A static session has nobody to report an error indication to.
        if session.peer.is_some() {
            let key = |tunnel| (short_hash(secret, tunnel), slot);
            for tunnel in old.fars.iter().filter_map(|far| far.tunnel) {
                self.tunnels.remove(&key(tunnel));
            }
            self.tunnels
                .extend(new.fars.iter().filter_map(|far| far.tunnel).map(key));
        }
        Some(old)
    }

    /// A TEID that nobody has. It cannot be guessed, and it is in the upper half, as SMFs that
    /// choose their own count up from 1.
    pub fn free_teid(&self, also_taken: impl Fn(u32) -> bool) -> u32 {
        loop {
            let draw = self.teids_drawn.replace(self.teids_drawn.get() + 1);
            let teid = self.secret.hash_one(draw) as u32 | (1 << 31);
            if !self.teids.contains_key(&teid) && !also_taken(teid) {
                return teid;
            }
        }
    }

    /// The sessions that have a FAR with the tunnel, and rarely one that does not.
    pub fn by_tunnel(&self, tunnel: Tunnel) -> Vec<Seid> {
        self.with_hash(&self.tunnels, tunnel).collect()
    }

    pub fn schedule(&mut self, seid: Seid, deadline: Second) {
        let Some(session) = self.get_mut(seid).filter(|it| it.deadline != deadline) else {
            return;
        };
        let old = std::mem::replace(&mut session.deadline, deadline);
        self.deadlines.remove(&(old, seid.slot() as u32));
        if deadline != NEVER {
            self.deadlines.insert((deadline, seid.slot() as u32));
        }
    }

    pub fn earliest(&self) -> Option<(Second, Seid)> {
        let &(deadline, slot) = self.deadlines.first()?;
        Some((deadline, self.seid(slot)))
    }
}

fn short_hash(secret: &RandomState, key: impl Hash) -> u32 {
    secret.hash_one(key) as u32
}
