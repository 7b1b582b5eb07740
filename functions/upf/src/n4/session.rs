//! Session establishment, modification and deletion (6.3), and static sessions.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::time::Instant;

use twinpath_pfcp::ie::{self, FailedRule, UsageReportTrigger as Reason};
use twinpath_pfcp::{Builder, Cause, Error, Group, IeType};

use super::draft::{Catalog, Draft, Names};
use super::edit::{Editor, Effects};
use super::meter::{Meter, Reading, Report};
use super::peer::PeerId;
use super::store::{Conflict, Session};
use super::{Buffered, NoResources, Node, Request, Seid, UserPlane};
use crate::rules::{Interface, Rules, Tunnel};

#[derive(Clone, Copy, Debug, serde::Serialize)]
pub struct SessionInfo<'a> {
    pub seid: Seid,
    /// Its SMF; `None` for a static session.
    pub smf: Option<SocketAddr>,
    /// The SMF's name for it.
    pub smf_seid: Option<u64>,
    #[serde(flatten)]
    pub rules: &'a Rules,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum StaticError {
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

    /// Ends a session of an SMF's, which is sent the last of its usage. False if there is none.
    pub fn remove(&mut self, seid: Seid, now: Instant) -> bool {
        self.clock.advance(now);
        let found = self.store.get(seid).is_some_and(|it| it.peer.is_some());
        self.abandon(seid);
        self.work_off_backlogs();
        found
    }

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
        let is_senders = |&(_, peer, session): &(_, PeerId, &Session)| {
            self.peers[peer].is_at(request.from)
                || session.smf_address.as_deref() == Some(&request.from.ip())
        };
        match owned.filter(is_senders) {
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
        let mut draft = Draft::default();
        let flags: ie::EstablishmentFlags = ies.require().unwrap_or_default();
        draft.restored = flags.has(ie::EstablishmentFlags::RESTI);
        let (rules, names, effects) = self.edit(draft, peer, ies)?;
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
        self.take_f_seid(seid, peer, smf);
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
        let smf = ies.get::<ie::FSeid>()?;
        let draft = Draft::of(&session.rules, session.names.as_deref());
        let (rules, names, effects) = self.edit(draft, peer, ies)?;
        self.make_way(seid, peer, &rules)?;
        self.plane.install(seid, &rules, effects.buffered())?;

        if let Some(session) = self.store.get_mut(seid) {
            session.doubtful = false;
        }
        if let Some(smf) = smf {
            self.take_f_seid(seid, peer, smf);
        }
        reply.put(Cause::ACCEPTED);
        self.commit(seid, rules, names, effects, reply);
        Ok(())
    }

    /// An address that could not be the SMF's, or may not speak PFCP, is passed over.
    fn take_f_seid(&mut self, seid: Seid, peer: PeerId, smf: ie::FSeid) {
        let source = self.peers[peer].address.ip();
        let address = smf.addresses.iter().find(|&it| {
            (it.is_ipv4(), it.is_loopback()) == (source.is_ipv4(), source.is_loopback())
                && !(it == source || it.is_unspecified() || it.is_multicast())
                && self.settings.allows(it)
        });
        self.store.rename(seid, smf.seid);
        if let Some(session) = self.store.get_mut(seid) {
            session.smf_address = address.map(Box::new);
        }
    }

    pub(super) fn delete(&mut self, request: &Request, reply: &mut Builder) -> Result<(), Error> {
        let (seid, ..) = self.addressed(request)?;
        request.message.ies()?;
        reply.put(Cause::ACCEPTED);
        self.repeat_usage(seid);
        for report in self.end_session(seid) {
            report.write(reply, IeType::USAGE_IN_DELETION, self.clock.epoch, None);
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
        self.notices.remove(&seid);
        self.plane.remove(seid);
        let meters = session.rules.urrs.iter().zip(&mut session.meters);
        let reports = meters.filter_map(|(urr, meter)| {
            let reading = Reading::take(&mut self.plane, seid, urr.id);
            let report = meter.report(urr.id, Reason::TERMR, &reading, self.clock.second());
            // free5GC leaves more URRs behind than its largest datagram has room for.
            (session.rules.uses_urr(urr.id) || !report.is_empty()).then_some(report)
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

    /// Ends the sessions that new rules show to be forgotten, and refuses rules that want any other
    /// session's TEID or address.
    ///
    /// An SMF gives an address to one session. After its AMF has restarted, Open5GS forgets the old
    /// one without a word. A TEID shows the same only once the SMF has associated again: when the
    /// path to a UPF fails, Open5GS keeps its sessions and free5GC forgets them.
    fn make_way(&mut self, seid: Seid, peer: PeerId, rules: &Rules) -> Result<(), Error> {
        let conflicts = Vec::from_iter(self.store.conflicts(seid, rules, &self.settings));
        let is_forgotten = |conflict: &&Conflict| {
            (self.store.get(conflict.owner))
                .is_some_and(|it| it.peer == Some(peer) && (it.doubtful || conflict.teid.is_none()))
        };
        let forgotten = conflicts.iter().filter(is_forgotten).map(|it| it.owner);
        let forgotten = BTreeSet::from_iter(forgotten);
        if let Some(&Conflict { teid, .. }) =
            conflicts.iter().find(|it| !forgotten.contains(&it.owner))
        {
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
            tracing::debug!("session {seid} gives way to another of its SMF's");
            self.counters.sessions_replaced += 1;
            self.abandon(seid);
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
        for (tunnel, qfi) in end_markers(&old, &effects.switched) {
            self.plane.end_marker(tunnel, qfi);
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
            let queried = effects.queries(urr.id) && !removed;
            // 5.2.2.3.1: it has lost its last PDR. Or it had none, and has given way.
            let is_gone = !session.rules.urrs.iter().any(|it| it.id == urr.id);
            let ended = is_gone || (old.uses_urr(urr.id) && !session.rules.uses_urr(urr.id));
            if removed || queried || ended {
                let reading = Reading::take(&mut self.plane, seid, urr.id);
                if removed || queried || meter.has_usage(&reading, now) {
                    let reason = if queried {
                        Reason::IMMER
                    } else {
                        Reason::TERMR
                    };
                    let reference = effects.query_reference.filter(|_| queried);
                    let report = meter.report(urr.id, reason, &reading, now);
                    let kind = IeType::USAGE_IN_MODIFICATION;
                    report.write(reply, kind, self.clock.epoch, reference);
                }
                // To the data path, a URR that is created again under its id never left.
                if removed {
                    meter = Meter::new(&reading, now);
                }
            }
            kept.push((urr.id, meter));
        }
        self.plane.settle(seid);
        let meters = session.rules.urrs.iter().map(|urr| {
            let mut meter = match kept.iter().position(|&(id, _)| id == urr.id) {
                Some(at) => kept.swap_remove(at).1,
                None => Meter::new(&Reading::default(), now),
            };
            for (_, provision) in effects.provisions.iter().filter(|(id, _)| *id == urr.id) {
                meter.provide(provision, &self.plane.usage(seid, urr.id), now);
            }
            meter
        });
        session.meters = meters.collect();
        self.review_notices(seid, &old, &effects.idle);
        self.review_usage(seid, false);
    }
}

/// One for each QoS flow that the `switched` FARs sent into each of their old tunnels.
fn end_markers(old: &Rules, switched: &[u32]) -> Vec<(Tunnel, Option<u8>)> {
    let mut markers = Vec::new();
    for pdr in &old.pdrs {
        let far = old.far(pdr);
        let marking = old
            .marking(pdr)
            .filter(|_| far.destination == Interface::Access);
        let marker = far.tunnel.map(|tunnel| (tunnel, marking.map(|it| it.qfi)));
        if switched.contains(&far.id) && pdr.source != Interface::ControlPlane {
            markers.extend(marker.filter(|it| !markers.contains(it)));
        }
    }
    markers
}
