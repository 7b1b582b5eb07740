//! The sessions of a balancer, by the backends that they are with.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use twinpath_datapath::layout::{self, tp_addr};
use twinpath_datapath::{Entry, Flow};
use twinpath_rules::rule::TCP;

use super::{Balancer, Member, Roll, choices};
use crate::service::{Mode, Service};

/// What a record says of its flow. `balancer_dsr.h` describes those of direct return.
struct BalancedFlow {
    member: Member,
    mode: Mode,
    /// What the backend takes for the client.
    source: IpAddr,
    /// It is no service's, as `balancer_visit.h` describes.
    is_visit: bool,
}

impl BalancedFlow {
    fn of(entry: &Entry) -> Self {
        let (forward, reverse) = (Flow::from(entry.key()), Flow::from(entry.reverse_key()));
        let (mode, backend) = if reverse.src.port() == 0 {
            let host = either_version(entry.reverse_key().src);
            (Mode::Dsr, SocketAddr::new(host, forward.dst.port()))
        } else if reverse.dst.ip() == forward.src.ip() {
            (Mode::Dnat, reverse.src)
        } else {
            (Mode::Snat, reverse.src)
        };
        Self {
            member: (forward.protocol, forward.dst, backend),
            mode,
            source: reverse.dst.ip(),
            is_visit: mode == Mode::Dnat && backend == forward.dst && reverse.dst != forward.src,
        }
    }

    fn fits(&self, service: &Service) -> bool {
        self.mode == service.mode
            && (self.mode != Mode::Snat || service.sources.contains(&self.source))
    }
}

fn either_version(raw: tp_addr) -> IpAddr {
    match bytemuck::cast::<_, [u32; 4]>(raw) {
        [ipv4, 0, 0, 0] => Ipv4Addr::from(ipv4.to_ne_bytes()).into(),
        _ => Ipv6Addr::from(bytemuck::cast::<_, [u8; 16]>(raw)).into(),
    }
}

/// Tells a session from those that had its record before. It is never zero.
fn fingerprint(entry: &Entry) -> u64 {
    let words: [u64; 5] = bytemuck::cast(entry.key());
    let mix = |sum: u64, word| u64::wrapping_mul(sum.rotate_left(29) ^ word, 0x9e37_79b9_7f4a_7c15);
    words.into_iter().fold(0, mix)
}

impl Balancer {
    /// The backend of one of its sessions, and whether packets reach it wrapped.
    pub fn backend_of(entry: &Entry) -> (SocketAddr, bool) {
        let session = BalancedFlow::of(entry);
        (session.member.2, session.mode == Mode::Dsr)
    }

    /// The sessions of its services.
    fn served(&self, now: u32) -> impl Iterator<Item = Entry> {
        (self.sessions.entries(now)).filter(|entry| !BalancedFlow::of(entry).is_visit)
    }

    /// How many sessions each backend has at the second `now`, removed backends included.
    pub fn load(&self, now: u32) -> HashMap<Member, u64> {
        let mut load = HashMap::new();
        for entry in self.served(now) {
            *load.entry(BalancedFlow::of(&entry).member).or_default() += 1;
        }
        load
    }

    /// Notes which sessions there are, for [`Self::opened_since`].
    pub fn roll(&self, now: u32) -> Roll {
        let sessions = self.sessions.entries(now);
        Roll::of(sessions.map(|it| (it.place(), fingerprint(&it))))
    }

    /// How many of each backend's sessions are not on the `roll`.
    pub fn opened_since(&self, roll: &Roll, now: u32) -> HashMap<Member, u64> {
        let mut opened = HashMap::new();
        for entry in self.served(now) {
            let weight = roll.weight_if_new(entry.place(), fingerprint(&entry));
            if let Some(weight) = weight {
                *opened.entry(BalancedFlow::of(&entry).member).or_default() += weight;
            }
        }
        opened
    }

    /// Ends the sessions whose source is translated to one of `gone`, and gives their number.
    pub fn end_sources(&self, gone: &[IpAddr], now: u32) -> usize {
        let stale = self.sessions.entries(now).filter(|entry| {
            let session = BalancedFlow::of(entry);
            session.mode == Mode::Snat && gone.contains(&session.source)
        });
        stale.filter(|entry| self.sessions.remove(entry)).count()
    }

    /// Has the flows that should not stay with a removed or failed backend choose again at their
    /// next packet: UDP flows, and TCP connections that it never answered. The others drain, or give
    /// way to a SYN that it does not answer. What the backend still sends is translated. Call it
    /// once no engine runs an earlier instance. Gives the number of flows.
    /// It also counts that instance's sessions against the caps.
    pub fn move_flows(&self, now: u32) -> usize {
        self.count_sessions(now);
        let mut keepers = HashMap::new();
        for (service, states) in self.services.iter().zip(self.states().iter()) {
            let backends = service.backends.iter();
            let backends = backends.zip(choices::keepers(service, states));
            let backends = backends.filter(|(_, keeps)| *keeps);
            keepers.extend(backends.map(|(backend, _)| (service.member(backend), service)));
        }
        let moves = |entry: &Entry| {
            let session = BalancedFlow::of(entry);
            let is_direct = session.mode == Mode::Dsr;
            let answered = match is_direct {
                true => layout::SESSION_ESTABLISHED | layout::SESSION_FORWARD_DONE,
                false => layout::SESSION_REPLIED,
            };
            let drains = session.member.0 == TCP && entry.state() & answered != 0;
            if (keepers.get(&session.member)).is_some_and(|it| session.fits(it)) {
                false
            } else if drains {
                self.sessions.orphan(entry);
                false
            } else if is_direct {
                self.sessions.remove(entry)
            } else {
                self.sessions.release_key(entry)
            }
        };
        self.served(now).filter(moves).count()
    }
}
