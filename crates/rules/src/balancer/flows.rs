//! The sessions of a balancer, by the backends that they are with.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use twinpath_datapath::layout::{self, tp_addr};
use twinpath_datapath::{Entry, Flow};

use super::{Balancer, Member, choices};
use crate::rule::TCP;
use crate::service::{Mode, Service};

/// What a record says of its flow. `balancer_dsr.h` describes those of direct return.
struct Session {
    member: Member,
    mode: Mode,
    /// What the backend takes for the client.
    source: IpAddr,
}

impl Session {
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

impl Balancer {
    /// How many sessions each backend has at the second `now`, removed backends included.
    pub fn load(&self, now: u32) -> HashMap<Member, u64> {
        let mut load = HashMap::new();
        for entry in self.sessions.entries(now) {
            *load.entry(Session::of(&entry).member).or_default() += 1;
        }
        load
    }

    /// Has the flows that should not stay with a removed or failed backend choose again at their
    /// next packet: UDP flows, and TCP connections that it never answered. The others drain. What
    /// the backend still sends is translated. Call it once no engine runs an earlier instance.
    /// Gives the number of flows.
    pub fn move_flows(&self, now: u32) -> usize {
        let mut keepers = HashMap::new();
        for (service, standings) in self.services.iter().zip(self.standings().iter()) {
            let backends = service.backends.iter();
            let backends = backends.zip(choices::keepers(service, standings));
            let backends = backends.filter(|(_, keeps)| *keeps);
            keepers.extend(backends.map(|(backend, _)| (service.member(backend), service)));
        }
        let moves = |entry: &Entry| {
            let session = Session::of(entry);
            let is_direct = session.mode == Mode::Dsr;
            let answered = match is_direct {
                true => layout::SESSION_FIRM | layout::SESSION_FORWARD_DONE,
                false => layout::SESSION_REPLIED,
            };
            let drains = session.member.0 == TCP && entry.state() & answered != 0;
            if drains || (keepers.get(&session.member)).is_some_and(|it| session.fits(it)) {
                false
            } else if is_direct {
                self.sessions.remove(entry)
            } else {
                self.sessions.release_key(entry)
            }
        };
        self.sessions.entries(now).filter(moves).count()
    }
}
