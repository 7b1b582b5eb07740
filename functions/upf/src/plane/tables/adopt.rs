//! Takes over tables that packets are using, and whose writer may have been killed at any point.
//!
//! Every change to them is one store, so all that the index leads to is whole. It may be ahead of
//! the journal by a request that was never answered, which is taken back.

use std::collections::HashSet;

use twinpath_datapath::layout::{self, upf_filter, upf_session};

use super::{Peer, SessionCells, Tables};
use crate::n4::{Claim, Seid, Unfit};
use crate::plane::arenas::Kind;
use crate::plane::compile;
use crate::plane::index::Key;
use crate::plane::settings::Settings;
use crate::plane::words::Counters;

impl Tables {
    /// The cell of the session, then those of its QERs and its URRs.
    pub fn places(&self, seid: Seid) -> Vec<u32> {
        let places = self.session(seid).into_iter().flat_map(|session| {
            let meters = session.qers.iter().chain(&session.urrs);
            [session.cell].into_iter().chain(meters.map(|it| it.1))
        });
        places.collect()
    }

    /// Finds the rules and filters that are in use, and the tunnels' peers. It comes first.
    pub fn scan_cells(&mut self) {
        let [mut rules, mut filters] =
            [Kind::Rule, Kind::Filter].map(|it| self.arenas.blank_marks(it));
        for mut cell in self.index.firsts() {
            while cell != 0 {
                let rule = self.arenas.rule(cell);
                rules[cell as usize] = true;
                let mut filter = rule.rest.filter as usize;
                while filter != 0 {
                    filters[filter] = true;
                    let read: upf_filter = self.arenas.array(Kind::Filter).read(filter);
                    filter = read.next as usize;
                }
                if let Some(tunnel) = rule.tunnel() {
                    let new = Peer {
                        rules: 0,
                        unanswered: 0,
                    };
                    self.peers.entry(tunnel.address).or_insert(new).rules += 1;
                }
                cell = rule.raw.next;
            }
        }
        self.arenas.occupy(Kind::Rule, &rules);
        self.arenas.occupy(Kind::Filter, &filters);
        // Serial numbers must differ from those that the counters have.
        self.watches = twinpath_datapath::now_ns();
    }

    /// Follows `scan_cells`, and the setting of the guards.
    pub fn reclaim(&mut self, settings: &Settings, claims: &[Claim]) -> Result<(), Unfit> {
        let kinds = [Kind::Session, Kind::Qer, Kind::Usage];
        let mut used = kinds.map(|kind| self.arenas.blank_marks(kind));
        for claim in claims {
            let session = self.claimed(claim, &mut used).ok_or(Unfit::Mismatch)?;
            let slot = claim.seid.slot();
            (self.sessions).resize_with(self.sessions.len().max(slot + 1), || None);
            self.sessions[slot] = Some(session);
            self.live += 1;
        }
        for (kind, used) in kinds.into_iter().zip(&used) {
            self.arenas.occupy(kind, used);
        }
        for key in self.unclaimed_keys() {
            self.replace(key, 0);
        }
        for &Claim { seid, rules, .. } in claims {
            for &(_, cell) in self.session(seid).into_iter().flat_map(|it| &it.urrs) {
                Counters::at(&self.arenas, cell).unseal();
            }
            let keys = self.admit(seid, rules).map_err(|_| Unfit::Mismatch)?;
            self.install(settings, seid, rules, keys);
            self.settle();
        }
        // The buffers have gone with their process, and nothing is to wait for them. The grace
        // period is also that of the cells that only unclaimed rules led to.
        let queues = || claims.iter().flat_map(|it| self.queues(it.seid)).flatten();
        queues().for_each(|queue| queue.clear());
        loop {
            self.arenas.wait().map_err(|_| Unfit::Mismatch)?;
            let spoilt = queues().filter(|queue| queue.has_wrapped());
            if spoilt.inspect(|queue| queue.clear()).count() == 0 {
                return Ok(());
            }
        }
    }

    /// `None` unless its cells exist, and are no other session's.
    fn claimed(&self, claim: &Claim, used: &mut [Vec<bool>; 3]) -> Option<SessionCells> {
        let Claim { seid, rules, .. } = *claim;
        let (&cell, meters) = claim.places.split_first()?;
        let (qers, urrs) = meters.split_at_checked(rules.qers.len())?;
        for (used, cells) in used.iter_mut().zip([&[cell][..], qers, urrs]) {
            for &cell in cells.iter().filter(|&&cell| cell != 0) {
                if std::mem::replace(used.get_mut(cell as usize)?, true) {
                    return None;
                }
            }
        }
        let fits = self.seid_at(cell) == seid && urrs.len() == rules.urrs.len();
        let qer_ids = rules.qers.iter().map(|qer| qer.id);
        let urr_ids = rules.urrs.iter().map(|urr| urr.id);
        fits.then(|| SessionCells {
            seid,
            cell,
            keys: compile::keys(rules),
            qers: qer_ids.zip(qers.iter().copied()).collect(),
            urrs: urr_ids.zip(urrs.iter().copied()).collect(),
            queued: [false; 2],
            buffer_packets: None,
            notifying: 0,
        })
    }

    fn seid_at(&self, cell: u32) -> Seid {
        let raw: upf_session = self.arenas.array(Kind::Session).read(cell as usize);
        Seid(raw.seid)
    }

    fn unclaimed_keys(&self) -> Vec<Key> {
        let guards = self.guards.keys().map(|it| (layout::UPF_GUARD, it));
        let peers = self.peers.keys().map(|it| (layout::UPF_PEER, it));
        let addresses = guards.chain(peers);
        let addresses: HashSet<_> = addresses
            .map(|(space, &address)| self.index.address_key(space, address))
            .collect();
        let unclaimed = self.index.firsts().filter_map(|cell| {
            let rule = self.arenas.rule(cell).raw;
            let (space, value) = (rule.space, rule.key);
            let key = Key { space, value };
            let owner = self.session(self.seid_at(rule.session));
            let owned = owner.is_some_and(|it| it.keys.contains(&key));
            (!owned && !addresses.contains(&key)).then_some(key)
        });
        unclaimed.collect()
    }
}
