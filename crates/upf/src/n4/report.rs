//! Session reports (6.3.5).

use std::time::Instant;

use twinpath_pfcp::ie::{self, ReportType, UsageReportTrigger};
use twinpath_pfcp::{Builder, Cause, Group, IeType, MessageType};

use super::meter::{NEVER, Second};
use super::peer::PeerId;
use super::{Buffered, Event, Node, Seid, UserPlane};
use crate::rules::{Action, Far, Tunnel};

/// Open5GS reads no more from one message.
const USAGE_REPORTS_PER_MESSAGE: usize = 8;
/// Usage reports wait while an SMF has this many requests to answer. Many periods may end in
/// the same second, and a burst would overrun its socket.
const WINDOW: usize = 128;
/// Every packet in flight to a dead tunnel draws an error indication.
const ERROR_HOLD_OFF: Second = 3;

impl<P: UserPlane> Node<P> {
    /// Takes news from the data path.
    pub fn event(&mut self, event: Event, now: Instant) {
        self.clock.advance(now);
        match event {
            Event::DownlinkData { seid, pdr, qfi } => self.downlink_data(seid, pdr, qfi),
            Event::Usage(seid) => self.review_usage(seid, true),
            Event::ErrorIndication(tunnel) => {
                for seid in self.store.by_tunnel(tunnel) {
                    self.error_indication(seid, tunnel);
                }
            }
        }
    }

    fn downlink_data(&mut self, seid: Seid, id: u16, qfi: Option<u8>) {
        let Some(session) = self.store.get_mut(seid).filter(|it| !it.notified) else {
            return;
        };
        let pdr = session.rules.pdrs.iter().find(|pdr| pdr.id == id);
        if !pdr.is_some_and(|pdr| session.rules.far(pdr).notify) {
            return;
        }
        session.notified = true;
        self.report(seid, ReportType::DLDR, |out| {
            out.group(IeType::DOWNLINK_DATA_REPORT, |out| {
                let service = qfi.map(|_| ie::DownlinkDataService { ppi: None, qfi });
                out.put(ie::PdrId(id)).put_all(service);
            });
        });
    }

    fn error_indication(&mut self, seid: Seid, tunnel: Tunnel) {
        let now = self.clock.second();
        let sends = |far: &Far| far.action == Action::Forward && far.tunnel == Some(tunnel);
        let session = self.store.get_mut(seid);
        let Some(session) =
            session.filter(|it| now >= it.quiet_until && it.rules.fars.iter().any(sends))
        else {
            return;
        };
        session.quiet_until = now + ERROR_HOLD_OFF;
        self.report(seid, ReportType::ERIR, |out| {
            out.group(IeType::ERROR_INDICATION_REPORT, |out| {
                out.put(ie::FTeid::Given {
                    teid: tunnel.teid,
                    addresses: tunnel.address.into(),
                });
            });
        });
    }

    /// Looks at a session's URRs, and sets its watches and its timer anew.
    ///
    /// Reports that are owed go out if `send` is set and the window is open. Otherwise the
    /// session joins its peer's backlog, and its usage goes on adding up.
    pub(super) fn review_usage(&mut self, seid: Seid, send: bool) {
        let Some(session) = self.store.get_mut(seid) else {
            return;
        };
        let Some(peer) = session.peer.map(|peer| &mut self.peers[peer]) else {
            return;
        };
        let send = send && peer.outstanding < WINDOW;
        let now = self.clock.second();
        let (mut reports, mut deadline) = (Vec::new(), NEVER);
        for (urr, meter) in session.rules.urrs.iter().zip(&mut session.meters) {
            let usage = self.plane.usage(seid, urr.id);
            meter.check(&usage, now);
            if meter.owes_report() && send {
                reports.push(meter.report(urr.id, UsageReportTrigger::default(), &usage, now));
            } else if meter.owes_report() && !session.queued {
                session.queued = true;
                peer.backlog.push_back(seid);
            }
            self.plane.watch(seid, urr.id, meter.watch());
            deadline = deadline.min(meter.deadline());
        }
        self.store.schedule(seid, deadline);
        let epoch = self.clock.epoch;
        for reports in reports.chunks(USAGE_REPORTS_PER_MESSAGE) {
            self.report(seid, ReportType::USAR, |out| {
                for report in reports {
                    out.group(IeType::USAGE_IN_REPORT, |out| report.write(out, epoch));
                }
            });
        }
    }

    /// Sends what waits for a peer, as far as the window allows.
    pub(super) fn work_off_backlog(&mut self, peer: PeerId) {
        while self.peers[peer].outstanding < WINDOW {
            let Some(seid) = self.peers[peer].backlog.pop_front() else {
                return;
            };
            if let Some(session) = self.store.get_mut(seid) {
                session.queued = false;
                self.review_usage(seid, true);
            }
        }
    }

    fn report(&mut self, seid: Seid, kind: ReportType, fill: impl FnOnce(&mut Builder)) {
        let Some((peer, smf_seid)) = self
            .store
            .get(seid)
            .and_then(|it| Some((it.peer?, it.smf_seid)))
        else {
            return;
        };
        let mut request = self
            .requests
            .start(MessageType::SESSION_REPORT_REQUEST, Some(smf_seid));
        fill(request.put(kind));
        self.request(peer, Some(seid), request);
    }

    /// A refusal ends no session: Open5GS says "no such session" for a QFI that it does not know.
    pub(super) fn report_answered(&mut self, seid: Seid, ies: Group) {
        if ies.require() != Ok(Cause::ACCEPTED) {
            self.counters.reports_refused += 1;
            return;
        }
        let flags: ie::ReportResponseFlags = ies.require().unwrap_or_default();
        let session = self
            .store
            .get(seid)
            .filter(|_| flags.has(ie::ReportResponseFlags::DROBU));
        // If there is no room even for the same rules, the packets stay where they are.
        if session.is_some_and(|it| {
            self.plane
                .install(seid, &it.rules, Buffered::Discard)
                .is_ok()
        }) {
            self.plane.settle(seid);
        }
    }
}
