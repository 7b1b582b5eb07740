//! Reports of downlink data (5.2.3.1) and of error indications: when one is due, and when again.
//!
//! None of this is stored. A new process has no buffered packets, and the next one reports anew.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use twinpath_pfcp::IeType;
use twinpath_pfcp::ie::{self, ReportType};

use super::{Node, Seid, UserPlane};
use crate::rules::{Action, Rules, Tunnel};

/// After this long, packets that still come show that the paging has failed.
const PAGING_HOLD_OFF: Duration = Duration::from_secs(10);
/// Every packet in flight to a dead tunnel draws an error indication.
const ERROR_HOLD_OFF: Duration = Duration::from_secs(3);

pub(super) type Notices = HashMap<Seid, Vec<Notice>>;

pub(super) struct Notice {
    subject: Subject,
    /// When the data path last told of it.
    seen: Instant,
    state: State,
}

#[derive(Clone, Copy, PartialEq)]
enum Subject {
    /// A QoS flow of a FAR, or in 4G the FAR.
    Flow {
        far: u32,
        qfi: Option<u8>,
    },
    Tunnel(Tunnel),
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    /// For its peer's window.
    Waiting {
        pdr: u16,
    },
    Sent {
        pdr: u16,
        sequence: u32,
    },
    HeldOff {
        until: Instant,
    },
}

fn names(rules: &Rules, tunnel: Tunnel) -> bool {
    rules.fars.iter().any(|far| far.tunnel == Some(tunnel))
}

fn sends_into(rules: &Rules, tunnel: Tunnel) -> bool {
    let mut forwarding = rules.fars.iter().filter(|it| it.action == Action::Forward);
    forwarding.any(|far| far.tunnel == Some(tunnel))
}

impl<P: UserPlane> Node<P> {
    pub(super) fn downlink_data(&mut self, seid: Seid, id: u16, qfi: Option<u8>) {
        let far = self.store.get(seid).and_then(|session| {
            let pdr = session.rules.pdrs.iter().find(|pdr| pdr.id == id)?;
            Some(session.rules.far(pdr)).filter(|far| far.notify)
        });
        if let Some(far) = far.map(|far| far.id) {
            self.notice(seid, Subject::Flow { far, qfi }, id);
        }
    }

    /// A base station gives the TEID of an idle session to others, so only its last holder counts.
    pub(super) fn error_indication(&mut self, tunnel: Tunnel) {
        let found = self.store.by_tunnel(tunnel).into_iter();
        let holders = found.filter_map(|seid| Some((seid, self.store.get(seid)?)));
        let (active, idle): (Vec<_>, Vec<_>) = holders
            .filter(|(_, it)| names(&it.rules, tunnel))
            .partition(|(_, it)| sends_into(&it.rules, tunnel));
        let last = idle.into_iter().max_by_key(|(_, it)| it.revision);
        let last = last.filter(|_| active.is_empty());
        for seid in Vec::from_iter(active.into_iter().chain(last).map(|(seid, _)| seid)) {
            self.notice(seid, Subject::Tunnel(tunnel), 0);
        }
    }

    fn notice(&mut self, seid: Seid, subject: Subject, pdr: u16) {
        let now = self.clock.now;
        let notices = self.notices.entry(seid).or_default();
        let is_over = |it: &Notice| matches!(it.state, State::HeldOff { until } if until <= now);
        notices.retain(|it| !is_over(it));
        if let Some(known) = notices.iter_mut().find(|it| it.subject == subject) {
            known.seen = now;
            return;
        }
        notices.reserve_exact(1);
        notices.push(Notice {
            subject,
            seen: now,
            state: State::Waiting { pdr },
        });
        self.queue_notice(seid);
    }

    fn queue_notice(&mut self, seid: Seid) {
        if let Some(peer) = self.store.get(seid).and_then(|it| it.peer) {
            self.peers[peer].urgent.push_back(seid);
        }
    }

    /// Sends the first of a session's that waits, unless the packets that it is about have expired.
    pub(super) fn send_notice(&mut self, seid: Seid) -> Option<()> {
        let notices = self.notices.get_mut(&seid)?;
        let (at, pdr) = (notices.iter().enumerate()).find_map(|(at, it)| match it.state {
            State::Waiting { pdr } => Some((at, pdr)),
            _ => None,
        })?;
        if self.clock.now - notices[at].seen > self.settings.buffer_time.max(PAGING_HOLD_OFF) {
            notices.remove(at);
            return None;
        }
        let sequence = match notices[at].subject {
            Subject::Flow { qfi, .. } => self.report(seid, ReportType::DLDR, |out| {
                out.group(IeType::DOWNLINK_DATA_REPORT, |out| {
                    let service = qfi.map(|_| ie::DownlinkDataService { ppi: None, qfi });
                    out.put(ie::PdrId(pdr)).put_all(service);
                });
            }),
            Subject::Tunnel(tunnel) => self.report(seid, ReportType::ERIR, |out| {
                out.group(IeType::ERROR_INDICATION_REPORT, |out| {
                    out.put(ie::FTeid::Given {
                        teid: tunnel.teid,
                        addresses: tunnel.address.into(),
                    });
                });
            }),
        }?;
        self.notices.get_mut(&seid)?[at].state = State::Sent { pdr, sequence };
        Some(())
    }

    /// The notice that a report was for, and its PDR.
    fn notice_sent_as(&mut self, seid: Seid, wanted: u32) -> Option<(&mut Notice, u16)> {
        let mut notices = self.notices.get_mut(&seid)?.iter_mut();
        notices.find_map(|it| match it.state {
            State::Sent { pdr, sequence } if sequence == wanted => Some((it, pdr)),
            _ => None,
        })
    }

    pub(super) fn notice_answered(&mut self, seid: Seid, sequence: u32) {
        let now = self.clock.now;
        if let Some((notice, _)) = self.notice_sent_as(seid, sequence) {
            let until = match notice.subject {
                Subject::Flow { .. } => now + PAGING_HOLD_OFF,
                Subject::Tunnel(_) => now + ERROR_HOLD_OFF,
            };
            notice.state = State::HeldOff { until };
        }
    }

    pub(super) fn notice_unanswered(&mut self, seid: Seid, sequence: u32) {
        if let Some((notice, pdr)) = self.notice_sent_as(seid, sequence) {
            notice.state = State::Waiting { pdr };
            self.queue_notice(seid);
        }
    }

    /// Forgets those that new rules have dealt with. The FARs in `idle` were told to notify.
    pub(super) fn review_notices(&mut self, seid: Seid, old: &Rules, idle: &[u32]) {
        let Some((notices, session)) = self.notices.get_mut(&seid).zip(self.store.get(seid)) else {
            return;
        };
        let new = &session.rules;
        notices.retain(|notice| match notice.subject {
            Subject::Flow { far, .. } => {
                let notifies = new.fars.iter().any(|it| it.id == far && it.notify);
                notifies && !idle.contains(&far)
            }
            // A new tunnel may well have the TEID of the old.
            Subject::Tunnel(tunnel) => {
                names(new, tunnel) && (sends_into(old, tunnel) || !sends_into(new, tunnel))
            }
        });
        if notices.is_empty() {
            self.notices.remove(&seid);
        }
    }
}
