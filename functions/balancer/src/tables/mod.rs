//! Services, compiled into the balancer's arrays.

mod caps;
mod choices;
mod flows;
mod pinned;
mod roll;
mod rows;
mod shared;

use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard};

use bytemuck::Zeroable;
pub use twinpath_datapath::Timeouts;
use twinpath_datapath::built_in::BALANCER;
use twinpath_datapath::layout::{
    self, balancer_ids, balancer_service, balancer_settings, balancer_source, session_timeouts,
    tp_address_filter, tp_flow, tp_seed,
};
use twinpath_datapath::{Array, Dataplane, Error, Flow, FunctionInstance, Result, Table, raw_addr};

pub use self::choices::BackendState;
use self::choices::Recipe;
pub use self::pinned::Past;
use self::pinned::Visits;
pub use self::roll::Roll;
use self::rows::{Layout, Rows};
use crate::maglev;
pub use crate::service::Member;
use crate::service::{Affinity, Backend, Mode, Service};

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

/// Above those that servers are mostly given, and below Kubernetes' node ports and those that Linux
/// gives to its own connections by default.
pub const SOURCE_PORTS: RangeInclusive<u16> = 16_384..=29_999;

pub struct Balancer {
    instance: FunctionInstance,
    sessions: Table,
    services: Vec<Service>,
    source_ports: RangeInclusive<u16>,
    settings: balancer_settings,
    rows: Arc<Rows>,
    /// The rows of each service's backends.
    seats: Vec<Vec<u16>>,
    backend_filters: Array,
    cap_slots: Array,
    visits: Visits,
    displaced: Array,
    /// Of each service's backends.
    states: Mutex<Vec<Vec<BackendState>>>,
}

/// What [`Balancer::steer`] found.
#[derive(Default)]
pub struct Steered<'a> {
    /// A backend has lost its flows, so [`Balancer::move_flows`] has work.
    pub must_move: bool,
    /// The services whose last backend has just failed.
    pub all_down: Vec<&'a Service>,
}

impl Balancer {
    /// Compiles `services`, with [`SOURCE_PORTS`]. `sessions` may be in use by a balancer with the
    /// same modes: its sessions carry on.
    pub fn compile(
        dataplane: &Dataplane,
        services: &[Service],
        timeouts: Timeouts,
        sessions: Table,
    ) -> Result<Self> {
        Self::compile_after(dataplane, services, timeouts, SOURCE_PORTS, sessions, None)
    }

    /// `sessions` may be those of `old`, which carry on in the modes that they began in.
    pub fn compile_after(
        dataplane: &Dataplane,
        services: &[Service],
        timeouts: Timeouts,
        source_ports: RangeInclusive<u16>,
        sessions: Table,
        old: Option<&Self>,
    ) -> Result<Self> {
        let past = old.map(Self::past).unwrap_or_default();
        Self::compile_with(dataplane, services, timeouts, source_ports, sessions, past)
    }

    /// Likewise, where the sessions may be another process's.
    pub fn compile_with(
        dataplane: &Dataplane,
        services: &[Service],
        timeouts: Timeouts,
        source_ports: RangeInclusive<u16>,
        sessions: Table,
        past: Past,
    ) -> Result<Self> {
        let visits = (past.visits.clone()).map_or_else(|| Visits::new(dataplane), Ok)?;
        let displaced = match past.displaced.clone() {
            Some(displaced) => displaced,
            None => (dataplane
                .array::<layout::balancer_displaced>(layout::BALANCER_DISPLACED as usize)?)
            .share(),
        };
        let mut settings = balancer_settings {
            maglev_seed: MAGLEV_SEED,
            pool_seed: dataplane.seed(),
            visit_seed: visits.seed,
            timeouts: sessions.fit(session_timeouts::new(timeouts.tcp, timeouts.udp))?,
            first_port: (*source_ports.start()).into(),
            ports: source_ports.len() as u32,
            flags: past.flags,
            tunnel_sources: past.tunnel_sources(),
            ..Zeroable::zeroed()
        };
        let (mut entries, mut rows, mut sources) = (Vec::new(), Layout::default(), Vec::new());
        let states = healthy(services);
        let in_order = |service: &Service| Vec::from_iter(0..service.backends.len() as u16);
        let seats = Vec::from_iter(services.iter().map(in_order));
        let mut cap_slots = 0;
        for (service, (states, seats)) in services.iter().zip(states.iter().zip(&seats)) {
            let cap = caps::slots(service, &sessions);
            settings.flags |= flags(service);
            entries.push(balancer_service {
                key: service_key(service),
                first_source: sources.len() as u32,
                sources: service.sources.len() as u8,
                flags: flags(service) as u16,
                first_slot: cap_slots,
                cap,
                ..rows.add(service, Recipe::new(service, states, seats))
            });
            cap_slots += cap;
            for &address in &service.sources {
                if service.mode == Mode::Dsr {
                    settings.tunnel_sources[usize::from(address.is_ipv6())] = raw_addr(address);
                } else {
                    sources.push(source(&sessions, address)?);
                }
            }
        }
        let addresses = BTreeSet::from_iter(services.iter().map(|service| service.address.ip()));
        settings.addresses = tp_address_filter::of(addresses.iter().map(|&it| it.into()));
        let backend_filters = match past.backend_filters {
            Some(filters) => filters,
            None => dataplane.array::<tp_address_filter>(2)?.share(),
        };
        add_backends(&backend_filters, services);
        let any = layout::BALANCER_ANY_PROTOCOL as u8;
        entries.extend(addresses.iter().map(|&it| shared::entry(any, it, 0, 0)));
        if services.iter().any(|service| service.shared.is_some()) {
            settings.flags |= layout::BALANCER_SHARED;
            entries.extend(shared::entries(services, &mut rows.backends));
        }
        let rows = rows.build(dataplane, past.rows.as_deref())?;
        let ids = dataplane.array::<balancer_ids>(1 + dataplane.cpu_slot_count())?;
        let hands = match settings.flags & layout::BALANCER_SNAT {
            0 => 1,
            _ => layout::BALANCER_PORT_HANDS,
        };
        let hands = dataplane.array::<layout::balancer_hand>(hands as usize)?;
        settings.flags &= !layout::BALANCER_CAPPED;
        if cap_slots > 0 {
            settings.flags |= layout::BALANCER_CAPPED;
        }
        let cap_slots = dataplane.array::<u64>(cap_slots.max(1) as usize)?.share();

        let slots;
        (settings.service_seed, settings.service_slots, slots) =
            place_services(dataplane, &entries);
        let mut arrays = sessions.arrays_with_tcp("sessions")?;
        arrays.push(("services".into(), dataplane.array_of(&slots)?));
        arrays.push(("maglev".into(), rows.maglev.clone()));
        arrays.push(("backends".into(), rows.backends.clone()));
        arrays.push(("backend_filters".into(), backend_filters.clone()));
        arrays.push(("sources".into(), dataplane.array_of(&sources)?));
        arrays.push(("wrap_ids".into(), ids.share()));
        arrays.push(("port_hands".into(), hands.share()));
        arrays.push(("visits".into(), visits.marks.clone()));
        arrays.push(("displaced".into(), displaced.clone()));
        arrays.push(("cap_slots".into(), cap_slots.clone()));
        Ok(Self {
            instance: FunctionInstance::new(dataplane, &BALANCER, &settings, arrays)?,
            sessions,
            services: services.to_vec(),
            source_ports,
            settings,
            rows,
            seats,
            backend_filters,
            cap_slots,
            visits,
            displaced,
            states: Mutex::new(states),
        })
    }

    /// One with the same instance and other backends, which packets meet from its first
    /// [`Self::steer`]. `None` if more than backends differ, or they do not fit.
    pub fn with_backends(&self, services: &[Service]) -> Option<Self> {
        // The table of services has entries for the backends of those that are shared.
        if services.len() != self.services.len() || services.iter().any(|it| it.shared.is_some()) {
            return None;
        }
        let seat = |(nth, (old, new)): (usize, (&Service, &Service))| {
            if old == new {
                return Some(self.seats[nth].clone());
            }
            let backends = old.backends.clone();
            let is_alike = *old
                == Service {
                    backends,
                    ..new.clone()
                };
            is_alike.then(|| self.rows.seat(nth, new))?
        };
        let seats = self.services.iter().zip(services).enumerate().map(seat);
        let seats = seats.collect::<Option<_>>()?;
        add_backends(&self.backend_filters, services);
        Some(self.with(services, seats))
    }

    /// Another with the same instance and backends.
    pub(crate) fn twin(&self) -> Self {
        self.with(&self.services, self.seats.clone())
    }

    fn with(&self, services: &[Service], seats: Vec<Vec<u16>>) -> Self {
        Self {
            instance: self.instance.clone(),
            sessions: self.sessions.clone(),
            services: services.to_vec(),
            source_ports: self.source_ports.clone(),
            settings: self.settings,
            rows: self.rows.clone(),
            seats,
            backend_filters: self.backend_filters.clone(),
            cap_slots: self.cap_slots.clone(),
            visits: self.visits.clone(),
            displaced: self.displaced.clone(),
            states: Mutex::new(healthy(services)),
        }
    }

    pub fn instance(&self) -> &FunctionInstance {
        &self.instance
    }

    pub fn sessions(&self) -> &Table {
        &self.sessions
    }

    pub fn services(&self) -> &[Service] {
        &self.services
    }

    /// The ports that it gives to clients whose source it translates.
    pub fn source_ports(&self) -> RangeInclusive<u16> {
        self.source_ports.clone()
    }

    fn states(&self) -> MutexGuard<'_, Vec<Vec<BackendState>>> {
        self.states.lock().expect("no holder panics")
    }

    /// As it was last steered.
    pub(crate) fn member_states(&self) -> Vec<(Member, BackendState)> {
        let members =
            (self.services.iter()).flat_map(|it| it.backends.iter().map(|b| it.member(b)));
        members.zip(self.states().concat()).collect()
    }

    /// Gives new flows to the backends whose state allows it.
    pub fn steer(&self, state: impl Fn(&Service, &Backend) -> BackendState) -> Steered<'_> {
        let (mut steered, mut all) = (Steered::default(), self.states());
        let mut recipes = Vec::new();
        for ((service, old), seats) in self.services.iter().zip(all.iter_mut()).zip(&self.seats) {
            let backends = service.backends.iter();
            let new: Vec<_> = backends.map(|it| state(service, it)).collect();
            recipes.push(Recipe::new(service, &new, seats));
            let kept = choices::keepers(service, old).into_iter();
            let mut keepers = kept.zip(choices::keepers(service, &new));
            steered.must_move |= keepers.any(|(kept, keeps)| kept && !keeps);
            if choices::all_down(service, &new) && !choices::all_down(service, old) {
                steered.all_down.push(service);
            }
            *old = new;
        }
        self.rows.follow(recipes);
        steered
    }
}

fn healthy(services: &[Service]) -> Vec<Vec<BackendState>> {
    let states = |service: &Service| vec![BackendState::default(); service.backends.len()];
    services.iter().map(states).collect()
}

/// An instance that has `filters` too may be running, to which more addresses do no harm.
fn add_backends(filters: &Array, services: &[Service]) {
    // In the order of `enum balancer_filter`.
    let more = [true, false].map(|is_dnat| {
        let own = services
            .iter()
            .filter(|it| (it.mode == Mode::Dnat) == is_dnat);
        let backends = own.flat_map(|it| &it.backends);
        tp_address_filter::of(backends.map(|it| it.address.ip().into())).word
    });
    for (word, &more) in filters.words().iter().zip(more.as_flattened()) {
        word.fetch_or(more, Relaxed);
    }
}

fn flags(service: &Service) -> u32 {
    let mode = match service.mode {
        Mode::Dnat => layout::BALANCER_DNAT,
        Mode::Snat => layout::BALANCER_SNAT,
        Mode::Dsr => layout::BALANCER_DSR,
    };
    match service.affinity {
        Affinity::None => mode,
        Affinity::Client => mode | layout::BALANCER_AFFINITY,
    }
}

fn source(sessions: &Table, address: IpAddr) -> Result<balancer_source> {
    let value = sessions.source(address).ok_or_else(|| Error::System {
        what: format!("use the source {address}"),
        cause: io::Error::other(format!(
            "a balancer takes {} IPv6 sources between one start and the next",
            layout::TP_TABLE_ALIASES
        )),
    })?;
    Ok(balancer_source {
        value: value.into(),
    })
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
) -> (tp_seed, u32, Vec<balancer_service>) {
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
        Some((seed, room as u32, slots.collect()))
    };
    (4..)
        .find_map(|factor| attempt(services.len() * factor + 16))
        .expect("the range has no end")
}
