//! Session reports (6.3.5), and the order in which they wait for their SMF.

use std::time::Instant;

use twinpath_pfcp::ie::{self, ReportType, UsageReportTrigger};
use twinpath_pfcp::{Builder, Cause, Group, IeType, MessageType};

use super::meter::{NEVER, Reading, Report};
use super::peer::PeerId;
use super::{Buffered, Event, Node, Seid, UserPlane};

/// Open5GS reads no more from one message.
const USAGE_REPORTS_PER_MESSAGE: usize = 8;
/// Ended sessions add no report for an SMF that has this many held for it.
const MAX_HELD: usize = 1 << 16;

/// Each part fits a message.
fn by_message(mut reports: &[Report]) -> impl Iterator<Item = &[Report]> {
    std::iter::from_fn(move || {
        let mut total = 0;
        let fitting = reports.iter().take_while(|report| {
            total += report.ie_count();
            total <= USAGE_REPORTS_PER_MESSAGE
        });
        let part;
        (part, reports) = reports.split_at(fitting.count());
        (!part.is_empty()).then_some(part)
    })
}

fn put_usage(out: &mut Builder, reports: &[Report], epoch: u32) {
    for report in reports {
        report.write(out, IeType::USAGE_IN_REPORT, epoch, None);
    }
}

impl<P: UserPlane> Node<P> {
    /// Takes news from the data path.
    pub fn event(&mut self, event: Event, now: Instant) {
        self.clock.advance(now);
        match event {
            Event::DownlinkData { seid, pdr, qfi } => self.downlink_data(seid, pdr, qfi),
            Event::Usage(seid) => self.review_usage(seid, false),
            Event::ErrorIndication(tunnel) => self.error_indication(tunnel),
        }
        self.work_off_backlogs();
    }

    /// Looks at a session's URRs, and sets its watches and its timer anew.
    ///
    /// Reports that are owed go out if `send` is set. Otherwise the session joins its peer's
    /// backlog, and its usage goes on adding up.
    pub(super) fn review_usage(&mut self, seid: Seid, send: bool) {
        let Some(session) = self.store.get_mut(seid) else {
            return;
        };
        let Some(peer) = session.peer.map(|peer| &mut self.peers[peer]) else {
            return;
        };
        let now = self.clock.second();
        let (mut reports, mut deadline) = (Vec::new(), NEVER);
        for (urr, meter) in session.rules.urrs.iter().zip(&mut session.meters) {
            let reading = Reading::take(&mut self.plane, seid, urr.id);
            meter.check(&reading.usage, now);
            if meter.owes_report() && send {
                reports.push(meter.report(urr.id, UsageReportTrigger::default(), &reading, now));
            } else if meter.owes_report() && !session.queued {
                session.queued = true;
                peer.backlog.push_back(seid);
            }
            self.plane.watch(seid, urr.id, meter.watch());
            deadline = deadline.min(meter.deadline());
        }
        self.store.schedule(seid, deadline);
        let epoch = self.clock.epoch;
        for reports in by_message(&reports) {
            self.report(seid, ReportType::USAR, |out| put_usage(out, reports, epoch));
        }
    }

    /// Sends what waits for a peer, as far as its window allows: paging first, then old usage.
    pub(super) fn work_off_backlog(&mut self, id: PeerId) {
        while self.peers[id].has_room() {
            let peer = &mut self.peers[id];
            if let Some(seid) = peer.urgent.pop_front() {
                self.send_notice(seid);
            } else if let Some(&(_, sequence)) = peer.held.first() {
                self.transmit(sequence);
            } else if let Some(seid) = peer.backlog.pop_front() {
                if let Some(session) = self.store.get_mut(seid) {
                    session.queued = false;
                    self.review_usage(seid, true);
                }
            } else {
                return;
            }
        }
    }

    fn start_report(&mut self, smf_seid: u64, kind: ReportType) -> Builder {
        let mut request =
            (self.requests).start(MessageType::SESSION_REPORT_REQUEST, Some(smf_seid));
        request.put(kind);
        request
    }

    /// Gives the sequence number, if the session has an SMF.
    pub(super) fn report(
        &mut self,
        seid: Seid,
        kind: ReportType,
        fill: impl FnOnce(&mut Builder),
    ) -> Option<u32> {
        let session = self.store.get(seid)?;
        let peer = session.peer?;
        let mut request = self.start_report(session.smf_seid, kind);
        fill(&mut request);
        Some(self.request(peer, Some(seid), request))
    }

    /// Ends a session that its SMF has not asked to end, and reports what is left of its usage.
    pub(super) fn abandon(&mut self, seid: Seid) -> Option<()> {
        let session = self.store.get(seid)?;
        let (peer, smf_seid) = (session.peer?, session.smf_seid);
        let smf_address = session.smf_address.as_deref().copied();
        let subscriber = session.rules.subscriber;
        let mut reports = self.end_session(seid);
        reports.retain(|report| !report.is_empty());
        // An SMF that has given the SEID to another session would charge that one.
        if self.store.has_smf_seid(peer, smf_seid) || self.peers[peer].held.len() >= MAX_HELD {
            self.counters.reports_withheld += reports.len() as u64;
            let addresses = Vec::from_iter(subscriber.addresses());
            for report in reports {
                tracing::warn!(
                    "no SMF can take the last usage of session {seid}, of {addresses:?}: {report}"
                );
            }
            return None;
        }
        for reports in by_message(&reports) {
            let mut request = self.start_report(smf_seid, ReportType::USAR);
            put_usage(&mut request, reports, self.clock.epoch);
            self.hold_request(peer, Some(seid), smf_address, request);
        }
        Some(())
    }

    /// A refusal ends no session: Open5GS says "no such session" for a QFI that it does not know.
    pub(super) fn report_answered(&mut self, seid: Seid, sequence: u32, ies: Group) {
        self.notice_answered(seid, sequence);
        if ies.require() == Ok(Cause::ACCEPTED) {
            self.change_buffering(seid, ies);
        } else {
            self.counters.reports_refused += 1;
        }
    }

    /// 5.2.4.1. If the data path has no room even for the same rules, all stays as it is.
    fn change_buffering(&mut self, seid: Seid, response: Group) -> Option<()> {
        let session = self.store.get(seid)?;
        let count = || {
            let bar = response.group(IeType::UPDATE_BAR_IN_RESPONSE).ok()??;
            let ie::BarId(id) = bar.require().ok()?;
            session.names.as_ref()?.bar.filter(|&own| own == id)?;
            let ie::SuggestedBufferingPackets(count) = bar.require().ok()?;
            Some(u16::from(count))
        };
        let flags: ie::ReportResponseFlags = response.require().unwrap_or_default();
        let (buffered, count) = match (flags.has(ie::ReportResponseFlags::DROBU), count()) {
            (true, count) => (Buffered::Discard, count),
            (false, count) => (Buffered::Keep, Some(count?)),
        };
        let mut rules = session.rules.clone();
        rules.buffer_packets = count.or(rules.buffer_packets);
        self.plane.install(seid, &rules, buffered).ok()?;
        self.plane.settle(seid);
        self.store.set_rules(seid, rules, &self.settings).map(drop)
    }
}
