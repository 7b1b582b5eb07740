//! Services, compiled into the balancer's arrays.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use bytemuck::Zeroable;
use twinpath_datapath::layout::{
    self, balancer_backend, balancer_choices, balancer_service, balancer_settings,
    session_timeouts, tp_flow, tp_seed,
};
use twinpath_datapath::{Array, BALANCER, Dataplane, Flow, Instance, Result, Table, raw_addr};

use crate::maglev;
use crate::rule::TCP;
use crate::service::Service;

/// Hashes a flow onto the Maglev table. Changing it would move every flow at an upgrade, and
/// split a cluster of old and new versions. These are the first digits of pi after the point.
const MAGLEV_SEED: tp_seed = tp_seed {
    key: [
        0x243f_6a88_85a3_08d3,
        0x1319_8a2e_0370_7344,
        0xa409_3822_299f_31d0,
        0x082e_fa98_ec4e_6c89,
        0x4528_21e6_38d0_1377,
        0xbe54_66cf_34e9_0c6c,
        0xc0ac_29b7_c97c_50dd,
        0x3f84_d5b5_b547_0917,
        0x9216_d5d9_8979_fb1b,
        0xd131_0ba6_98df_b5ac,
    ],
};

const _: () = assert!(maglev::TABLE_SIZE == layout::BALANCER_MAGLEV_SIZE as usize);

/// How long a session may be silent, in seconds.
#[derive(Clone, Copy, Debug)]
pub struct Timeouts {
    /// An established TCP connection.
    pub tcp: u32,
    /// A UDP flow that has had a reply.
    pub udp: u32,
}

/// A backend of a service: the protocol, the service's address and the backend's.
pub type Member = (u8, SocketAddr, SocketAddr);

/// A balancer, ready for either engine.
pub struct Balancer {
    instance: Instance,
    sessions: Table,
    services: Vec<Service>,
}

impl Balancer {
    /// Compiles `services`. `sessions` may be in use: its sessions carry on.
    pub fn compile(
        dataplane: &Dataplane,
        services: &[Service],
        timeouts: Timeouts,
        sessions: Table,
    ) -> Result<Self> {
        let mut choices: Vec<u16> = Vec::new();
        let mut backends = Vec::new();
        let mut entries = Vec::new();
        for service in services {
            let table = maglev::table(&service.backends);
            entries.push(balancer_service {
                key: service_key(service),
                maglev: match table.is_empty() {
                    true => layout::BALANCER_NO_BACKENDS,
                    false => choices.len() as u32,
                },
                first_backend: backends.len() as u32,
            });
            choices.extend(table);
            backends.extend(service.backends.iter().map(|backend| balancer_backend {
                address: raw_addr(backend.address.ip()),
                port_be: backend.address.port().to_be().into(),
            }));
        }
        choices.resize(choices.len().next_multiple_of(4), 0);
        let choices: &[balancer_choices] = match choices.is_empty() {
            true => &[],
            false => bytemuck::cast_slice(&choices),
        };

        let (service_seed, service_slots, slots) = place_services(dataplane, &entries);
        let settings = balancer_settings {
            service_seed,
            service_slots,
            maglev_seed: MAGLEV_SEED,
            timeouts: session_timeouts::new(timeouts.tcp, timeouts.udp),
        };
        let mut arrays: Vec<(String, Array)> = sessions.arrays("sessions").collect();
        arrays.push(("services".into(), dataplane.array_of(&slots)?));
        arrays.push(("maglev".into(), dataplane.array_of(choices)?));
        arrays.push(("backends".into(), dataplane.array_of(&backends)?));
        let instance = Instance::new(dataplane, &BALANCER, &settings, arrays)?;
        Ok(Self {
            instance,
            sessions,
            services: services.to_vec(),
        })
    }

    /// For a chain.
    pub fn instance(&self) -> &Instance {
        &self.instance
    }

    /// Its sessions.
    pub fn sessions(&self) -> &Table {
        &self.sessions
    }

    /// What it was compiled from.
    pub fn services(&self) -> &[Service] {
        &self.services
    }

    /// How many sessions each backend has at the second `now`, removed backends included.
    pub fn load(&self, now: u32) -> HashMap<Member, u64> {
        let mut load = HashMap::new();
        for session in self.sessions.entries(now) {
            *load
                .entry(member(session.key(), session.reverse_key()))
                .or_default() += 1;
        }
        load
    }

    /// Has the flows that should not stay with a removed backend choose again at their next
    /// packet: UDP flows, and TCP connections that it never answered. The others drain. What the
    /// backend still sends is translated. Call it once no engine runs an earlier instance. Gives
    /// the number of flows.
    pub fn move_flows(&self, now: u32) -> usize {
        let members = self.services.iter().flat_map(|service| {
            let backends = service.backends.iter();
            backends.map(|backend| (service.protocol.number(), service.address, backend.address))
        });
        let members: HashSet<Member> = members.collect();
        let moving = self.sessions.entries(now).filter(|session| {
            let member = member(session.key(), session.reverse_key());
            let drains = member.0 == TCP && session.state() & layout::SESSION_REPLIED != 0;
            !drains && !members.contains(&member)
        });
        moving
            .filter(|session| self.sessions.release_key(session))
            .count()
    }
}

fn member(forward: tp_flow, reverse: tp_flow) -> Member {
    let (forward, reverse) = (Flow::from(forward), Flow::from(reverse));
    (forward.protocol, forward.dst, reverse.src)
}

fn service_key(service: &Service) -> tp_flow {
    let nobody: IpAddr = match service.address {
        SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    let src = SocketAddr::new(nobody, 0);
    Flow {
        protocol: service.protocol.number(),
        src,
        dst: service.address,
    }
    .into()
}

/// Tries seeds, in ever more room, until no service is further from its slot than the C looks.
/// Gives the seed, the number of slots that a hash can point at, and the slots.
fn place_services(
    dataplane: &Dataplane,
    services: &[balancer_service],
) -> (tp_seed, u64, Vec<balancer_service>) {
    let probes = layout::BALANCER_SERVICE_PROBES as usize;
    let attempt = |room: usize| {
        let seed = dataplane.seed();
        let mut slots = vec![None; room + probes];
        for service in services {
            let first = ((service.key.hash(&seed) >> 32) as usize * room) >> 32;
            *slots[first..][..probes]
                .iter_mut()
                .find(|slot| slot.is_none())? = Some(*service);
        }
        let slots = slots
            .into_iter()
            .map(|slot| slot.unwrap_or_else(Zeroable::zeroed));
        Some((seed, room as u64, slots.collect()))
    };
    (4..)
        .find_map(|factor| attempt(services.len() * factor + 16))
        .expect("the range has no end")
}
