//! PFD management (6.2.5). Each SMF has its own application ids.

use twinpath_pfcp::ie::{ApplicationId, PfdContents};
use twinpath_pfcp::{Builder, Cause, Error, Group, IeType};

use super::draft::{Catalog, Draft};
use super::flows::{self, Applications, Flows};
use super::peer::{PeerId, no_association};
use super::{Buffered, Node, Request, Seid, UserPlane};
use crate::rules::Rules;

impl<P: UserPlane> Node<P> {
    pub(super) fn manage_pfds(
        &mut self,
        request: &Request,
        reply: &mut Builder,
    ) -> Result<(), Error> {
        let ies = request.message.ies()?;
        // The Node ID came into this message with release 16.
        let peer = match ies.get()? {
            Some(node_id) => self.peers.named(&node_id, request.from)?,
            None => {
                let exact = self.peers.find(|peer| peer.address == request.from);
                let same_host = || self.peers.find(|peer| peer.is_at(request.from));
                exact.or_else(same_host).ok_or_else(no_association)?
            }
        };
        let old = &self.peers[peer].applications;
        let new = changed(old, ies, self.settings.max_applications)?;
        let differs = |(_, flows): &(u16, Flows)| matches!(flows, Flows::Application(id) if old.get(id) != new.get(id));
        let mut affected = self.sessions_of(peer);
        affected.retain(|&seid| {
            let names = self
                .store
                .get(seid)
                .and_then(|session| session.names.as_ref());
            names.is_some_and(|names| names.flows.iter().any(differs))
        });

        // Compiled twice, so as not to hold a second copy of every session.
        for &seid in &affected {
            self.recompile(seid, &new)?;
        }
        let old = std::mem::replace(&mut self.peers[peer].applications, new);
        for (done, &seid) in affected.iter().enumerate() {
            if let Err(error) = self.refresh(seid, peer) {
                self.peers[peer].applications = old;
                for &seid in affected[..done].iter().rev() {
                    if self.refresh(seid, peer).is_err() {
                        tracing::warn!("session {seid} keeps PFDs that were refused");
                    }
                }
                return Err(error);
            }
        }
        self.peers_changed = true;
        reply.put(Cause::ACCEPTED);
        Ok(())
    }

    fn recompile(&self, seid: Seid, applications: &Applications) -> Result<Rules, Error> {
        let session = self
            .store
            .get(seid)
            .expect("no session ends during the request");
        let draft = Draft::of(&session.rules, session.names.as_deref());
        let compiled = draft.compile(&self.settings, Catalog([applications, &self.applications]));
        // The response has no place for a rule.
        compiled
            .map(|(rules, _)| rules)
            .map_err(|error| Error::new(Cause::NO_RESOURCES, error.why))
    }

    fn refresh(&mut self, seid: Seid, peer: PeerId) -> Result<(), Error> {
        let rules = self.recompile(seid, &self.peers[peer].applications)?;
        self.plane.install(seid, &rules, Buffered::Keep)?;
        self.plane.settle(seid);
        self.store.set_rules(seid, rules, &self.settings);
        Ok(())
    }
}

/// An application without PFDs is deleted, and a request without applications deletes them all.
fn changed(old: &Applications, request: Group, limit: usize) -> Result<Applications, Error> {
    if !request.has(IeType::APPLICATION_PFDS) {
        return Ok(Applications::new());
    }
    let mut new = old.clone();
    for application in request.groups(IeType::APPLICATION_PFDS) {
        let application = application?;
        let ApplicationId(id) = application.require()?;
        let mut flows = Vec::new();
        for context in application.groups(IeType::PFD_CONTEXT) {
            for contents in context?.all() {
                let contents: PfdContents = contents?;
                if contents.inspects_payload {
                    let why = "only flow descriptions are supported, not URLs or domain names";
                    return Err(Error::in_ie(
                        Cause::NOT_SUPPORTED,
                        IeType::PFD_CONTENTS,
                        why,
                    ));
                }
                flows.extend(contents.flows);
            }
        }
        match flows::expand(&flows).ok_or(Error::new(Cause::NO_RESOURCES, flows::TOO_MANY))? {
            none if none.is_empty() => new.remove(id),
            filters => new.insert(id.into(), filters),
        };
    }
    if new.len() > limit {
        return Err(Error::new(
            Cause::NO_RESOURCES,
            "the limit on applications is reached",
        ));
    }
    Ok(new)
}
