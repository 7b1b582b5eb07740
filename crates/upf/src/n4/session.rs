//! Session establishment, modification and deletion (6.3), and static sessions.

use std::net::{IpAddr, SocketAddr};

use twinpath_pfcp::ie::{self, FailedRule, UsageReportTrigger as Reason};
use twinpath_pfcp::{Builder, Cause, Error, Group, IeType};

use super::draft::{Catalog, Draft, Names};
use super::edit::{Editor, Effects};
use super::meter::{Meter, Report};
use super::peer::PeerId;
use super::store::{Conflict, Session};
use super::{Buffered, NoResources, Node, Request, Seid, Usage, UserPlane};
use crate::rules::Rules;

/// A session, for listing.
#[derive(Clone, Copy, Debug, serde::Serialize)]
pub struct SessionInfo<'a> {
    /// Our name for it.
    pub seid: Seid,
    /// Its SMF; `None` for a static session.
    pub smf: Option<SocketAddr>,
    /// The SMF's name for it.
    pub smf_seid: Option<u64>,
    /// Its rules.
    #[serde(flatten)]
    pub rules: &'a Rules,
}

/// Why a static session was not added.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum StaticError {
    /// TEID 0.
    #[error("TEID 0 is kept for signalling; use 1 or more")]
    ZeroTeid,
    /// Another session has this TEID.
    #[error("TEID {0} belongs to another session")]
    TeidTaken(u32),
    /// Another session has one of the subscriber's addresses.
    #[error("the subscriber's address belongs to another session")]
    AddressTaken,
    /// There are as many sessions as the settings allow, which is this many.
    #[error("the limit of {0} sessions is reached")]
    TooMany(u32),
    /// The data path refused it.
    #[error(transparent)]
    NoResources(#[from] NoResources),
}

impl From<NoResources> for Error {
    fn from(_: NoResources) -> Self {
        Self::new(Cause::NO_RESOURCES, "the data path's tables are full")
    }
}

const NO_SESSION: &str = "this SMF has no session with that SEID";

impl<P: UserPlane> Node<P> {
    /// Adds a session that no SMF can change, with rules as a
    /// [`StaticSession`](crate::rules::StaticSession) makes them.
    pub fn add_static(&mut self, rules: Rules) -> Result<Seid, StaticError> {
        let seid = self.store.next_seid();
        if self.is_full() {
            return Err(StaticError::TooMany(self.settings.max_sessions));
        }
        if rules.teids().any(|teid| teid == 0) {
            return Err(StaticError::ZeroTeid);
        }
        if let Some(conflict) = self.store.conflicts(seid, &rules, &self.settings).next() {
            return Err(conflict
                .teid
                .map_or(StaticError::AddressTaken, StaticError::TeidTaken));
        }
        self.plane.install(seid, &rules, Buffered::Keep)?;
        self.plane.settle(seid);
        self.store.insert(None, 0);
        self.store.set_rules(seid, rules, &self.settings);
        Ok(seid)
    }

    /// Ends a session that `add_static` made, and no other.
    pub fn remove_static(&mut self, seid: Seid) {
        if self.store.get(seid).is_some_and(|it| it.peer.is_none()) {
            self.end_session(seid);
        }
    }

    /// How many sessions there are.
    pub fn session_count(&self) -> usize {
        self.store.len()
    }

    /// Every session, in the order of their slots.
    pub fn sessions(&self) -> impl Iterator<Item = SessionInfo<'_>> {
        self.sessions_from(0)
    }

    /// Those in `slot` and after it, for listing many in several steps.
    pub fn sessions_from(&self, slot: usize) -> impl Iterator<Item = SessionInfo<'_>> {
        let sessions = self.store.iter_from(slot);
        sessions.map(|(seid, session)| self.info(seid, session))
    }

    /// The session that has this local TEID.
    pub fn session_with_teid(&self, teid: u32) -> Option<SessionInfo<'_>> {
        self.session(self.store.by_teid(teid)?)
    }

    /// The session whose subscriber has this address, in the first network whose pools hold it.
    pub fn session_with_address(&self, address: IpAddr) -> Option<SessionInfo<'_>> {
        self.session(self.store.by_address(address, &self.settings)?)
    }

    /// One session.
    pub fn session(&self, seid: Seid) -> Option<SessionInfo<'_>> {
        Some(self.info(seid, self.store.get(seid)?))
    }

    fn info<'a>(&self, seid: Seid, session: &'a Session) -> SessionInfo<'a> {
        SessionInfo {
            seid,
            smf: session.peer.map(|peer| self.peers[peer].address),
            smf_seid: session.peer.map(|_| session.smf_seid),
            rules: &session.rules,
        }
    }

    fn is_full(&self) -> bool {
        self.store.len() >= self.settings.max_sessions as usize
    }

    /// The session that a header names, if it is the sender's.
    pub(super) fn addressed(&self, request: &Request) -> Result<(Seid, PeerId, &Session), Error> {
        let seid = Seid(request.message.seid.unwrap_or(0));
        let owned = self
            .store
            .get(seid)
            .and_then(|session| Some((seid, session.peer?, session)));
        match owned.filter(|&(_, peer, _)| self.peers[peer].is_at(request.from)) {
            Some(found) => Ok(found),
            None if self.peers.knows(request.from) => {
                Err(Error::new(Cause::NO_SUCH_SESSION, NO_SESSION))
            }
            None => Err(super::peer::no_association()),
        }
    }

    pub(super) fn establish(
        &mut self,
        request: &Request,
        reply: &mut Builder,
    ) -> Result<(), Error> {
        let ies = request.message.ies()?;
        let peer = self.peers.named(&ies.require()?, request.from)?;
        let smf: ie::FSeid = ies.require()?;
        for kind in [IeType::CREATE_PDR, IeType::CREATE_FAR] {
            if !ies.has(kind) {
                return Err(Error::missing(kind));
            }
        }
        if let Some(ie::PdnType(4 | 5)) = ies.get()? {
            let why = "only IP sessions are supported";
            return Err(Error::in_ie(Cause::NOT_SUPPORTED, IeType::PDN_TYPE, why));
        }
        let (rules, names, effects) = self.edit(Draft::default(), peer, ies)?;
        self.make_way(self.store.next_seid(), peer, &rules)?;
        if self.is_full() {
            return Err(Error::new(
                Cause::NO_RESOURCES,
                "the limit on sessions is reached",
            ));
        }
        self.plane
            .install(self.store.next_seid(), &rules, Buffered::Keep)?;

        let seid = self.store.insert(Some(peer), smf.seid);
        self.peers[peer].sessions += 1;
        reply.put(Cause::ACCEPTED).put(ie::FSeid {
            seid: seid.0,
            addresses: self.settings.identity(request.local).into(),
        });
        self.commit(seid, rules, names, effects, reply);
        Ok(())
    }

    pub(super) fn modify(&mut self, request: &Request, reply: &mut Builder) -> Result<(), Error> {
        let (seid, peer, session) = self.addressed(request)?;
        let ies = request.message.ies()?;
        let smf_seid = ies
            .get::<ie::FSeid>()?
            .map_or(session.smf_seid, |smf| smf.seid);
        let draft = Draft::of(&session.rules, session.names.as_deref());
        let (rules, names, effects) = self.edit(draft, peer, ies)?;
        self.make_way(seid, peer, &rules)?;
        self.plane.install(seid, &rules, effects.buffered())?;

        if let Some(session) = self.store.get_mut(seid) {
            (session.smf_seid, session.doubtful) = (smf_seid, false);
        }
        reply.put(Cause::ACCEPTED);
        self.commit(seid, rules, names, effects, reply);
        Ok(())
    }

    pub(super) fn delete(&mut self, request: &Request, reply: &mut Builder) -> Result<(), Error> {
        let (seid, ..) = self.addressed(request)?;
        request.message.ies()?;
        reply.put(Cause::ACCEPTED);
        for report in self.end_session(seid) {
            reply.group(IeType::USAGE_IN_DELETION, |out| {
                report.write(out, self.clock.epoch)
            });
        }
        Ok(())
    }

    /// Returns the last reports.
    pub(super) fn end_session(&mut self, seid: Seid) -> Vec<Report> {
        let Some(mut session) = self.store.remove(seid, &self.settings) else {
            return Vec::new();
        };
        if let Some(peer) = session.peer {
            self.peers[peer].sessions -= 1;
        }
        self.plane.remove(seid);
        let meters = session.rules.urrs.iter().zip(&mut session.meters);
        let reports = meters.map(|(urr, meter)| {
            let usage = self.plane.usage(seid, urr.id);
            meter.report(urr.id, Reason::TERMR, &usage, self.clock.second())
        });
        let reports = reports.collect();
        self.plane.settle(seid);
        reports
    }

    fn edit(
        &self,
        draft: Draft,
        peer: PeerId,
        ies: Group,
    ) -> Result<(Rules, Names, Effects), Error> {
        let catalog = Catalog([&self.peers[peer].applications, &self.applications]);
        let mut editor = Editor {
            settings: &self.settings,
            store: &self.store,
            catalog,
            draft,
            effects: Effects::default(),
        };
        editor.apply(ies)?;
        let (rules, names) = editor.draft.compile(&self.settings, catalog)?;
        Ok((rules, names, editor.effects))
    }

    /// Refuses rules that want another session's TEID or address.
    ///
    /// When the path to a UPF fails, Open5GS keeps its sessions and free5GC forgets them. Both
    /// then associate again with the same time stamp. So those sessions stay, until their own
    /// SMF shows that it has forgotten one by giving its TEID or address to another.
    fn make_way(&mut self, seid: Seid, peer: PeerId, rules: &Rules) -> Result<(), Error> {
        let mut forgotten = Vec::new();
        for Conflict { owner, teid } in self.store.conflicts(seid, rules, &self.settings) {
            if self
                .store
                .get(owner)
                .is_some_and(|it| it.doubtful && it.peer == Some(peer))
            {
                forgotten.push(owner);
                continue;
            }
            let mut pdrs = rules.pdrs.iter();
            let (pdr, why) = match teid {
                Some(_) => (
                    pdrs.find(|pdr| pdr.teid == teid),
                    "its TEID belongs to another session",
                ),
                None => (
                    pdrs.find(|pdr| pdr.ipv4 || pdr.ipv6),
                    "its subscriber's address belongs to another session",
                ),
            };
            return Err(Error::in_rule(
                FailedRule::Pdr(pdr.map_or(0, |pdr| pdr.id)),
                why,
            ));
        }
        for seid in forgotten {
            self.end_session(seid);
        }
        Ok(())
    }

    /// All that follows once the data path has taken the rules. Nothing here can fail.
    fn commit(
        &mut self,
        seid: Seid,
        rules: Rules,
        names: Names,
        effects: Effects,
        reply: &mut Builder,
    ) {
        let old = self.store.set_rules(seid, rules, &self.settings);
        let Some((old, session)) = old.zip(self.store.get_mut(seid)) else {
            return;
        };
        session.names = (!names.is_empty()).then(|| Box::new(names));
        session.notified &= !effects.idle;
        for &tunnel in &effects.end_markers {
            self.plane.end_marker(tunnel);
        }
        for &(pdr, f_teid) in &effects.created {
            reply.group(IeType::CREATED_PDR, |out| {
                out.put(ie::PdrId(pdr)).put(f_teid);
            });
        }

        // Reports come first: a quota in the same request is for the traffic after them.
        let now = self.clock.second();
        let mut kept = Vec::new();
        for (urr, mut meter) in old.urrs.iter().zip(std::mem::take(&mut session.meters)) {
            let removed = effects.removed_urrs.contains(&urr.id);
            if removed || effects.queries(urr.id) {
                let usage = self.plane.usage(seid, urr.id);
                let reason = if removed {
                    Reason::TERMR
                } else {
                    Reason::IMMER
                };
                let report = meter.report(urr.id, reason, &usage, now);
                reply.group(IeType::USAGE_IN_MODIFICATION, |out| {
                    report.write(out, self.clock.epoch);
                    out.put_all(effects.query_reference.filter(|_| !removed));
                });
                // To the data path, a URR that is created again under its id never left.
                if removed {
                    meter = Meter::new(usage, now);
                }
            }
            kept.push((urr.id, meter));
        }
        self.plane.settle(seid);
        let meters = session.rules.urrs.iter().map(|urr| {
            let mut meter = match kept.iter().position(|&(id, _)| id == urr.id) {
                Some(at) => kept.swap_remove(at).1,
                None => Meter::new(Usage::default(), now),
            };
            for (_, provision) in effects.provisions.iter().filter(|(id, _)| *id == urr.id) {
                meter.provide(provision, &self.plane.usage(seid, urr.id), now);
            }
            meter
        });
        session.meters = meters.collect();
        self.review_usage(seid, false);
    }
}
