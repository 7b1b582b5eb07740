//! NAT's settings, compiled into its arrays.

mod flush;
mod pinned;
mod usage;

pub use self::usage::Usage;
use std::collections::{BTreeSet, HashSet};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV4};
use std::ops::RangeInclusive;

use ipnet::{IpNet, Ipv4Net};
use twinpath_datapath::built_in::NAT;
use twinpath_datapath::layout::{self, nat_address, nat_settings, session_timeouts};
use twinpath_datapath::{
    Array, Dataplane, Entry, Flow, FunctionInstance, Inserted, Result, Table, raw_addr, trie,
};

/// Fragmented packets that have an id at once. Beyond that the oldest give way.
const FRAGMENTED_PACKETS: u32 = 65_536;
/// The most addresses of the host that NAT knows.
pub const HOST_ADDRESSES: u32 = 16_384;
const STRIDES: [u32; layout::NAT_STRIDES as usize] = [
    65_537, 70_001, 74_611, 81_749, 90_001, 99_991, 104_729, 131_071,
];
const NOBODY: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, 0);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    /// The sources that are translated.
    pub inside: Vec<Ipv4Net>,
    /// The pool, sorted, with no address twice. While it is empty, new flows are dropped.
    pub addresses: Vec<Ipv4Addr>,
    /// The interfaces whose addresses the runtime adds to the pool.
    pub interfaces: Vec<String>,
    /// Destinations that are not translated, beside the inside and the host.
    pub except: Vec<Ipv4Net>,
    /// The ports of mappings, if the user has chosen them.
    pub ports: Option<RangeInclusive<u16>>,
    /// The most mappings of one inside address.
    pub max_ports_per_host: Option<u16>,
    /// Only an address and port that a mapping has sent to may send to it.
    pub filters: bool,
    pub timeouts: Timeouts,
    /// No endpoint of either side appears twice in one protocol.
    pub forwards: Vec<Forward>,
    /// The runtime adds these to those, with the address that the interface has.
    pub interface_forwards: Vec<(String, Forward)>,
    /// The interfaces at which an inside source is a forgery.
    pub outside_interfaces: Vec<String>,
}

/// In seconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timeouts {
    /// TCP that is established, until both ends have closed it.
    pub tcp: u32,
    /// TCP before and after that.
    pub tcp_transitory: u32,
    pub udp: u32,
    pub icmp: u32,
}

/// A mapping that is always there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Forward {
    /// TCP's number, or UDP's.
    pub protocol: u8,
    /// In the pool.
    pub outside: SocketAddrV4,
    pub inside: SocketAddrV4,
}

impl Default for Timeouts {
    /// RFC 5382, REQ-5; RFC 4787, REQ-5; RFC 5508, REQ-2.
    fn default() -> Self {
        Self {
            tcp: 7440,
            tcp_transitory: 240,
            udp: 300,
            icmp: 60,
        }
    }
}

impl Settings {
    pub fn new(inside: Vec<Ipv4Net>, addresses: Vec<Ipv4Addr>) -> Self {
        Self {
            inside,
            addresses,
            interfaces: Vec::new(),
            interface_forwards: Vec::new(),
            except: Vec::new(),
            ports: None,
            max_ports_per_host: None,
            filters: false,
            timeouts: Timeouts::default(),
            forwards: Vec::new(),
            outside_interfaces: Vec::new(),
        }
    }

    /// The ports of mappings.
    pub fn port_range(&self) -> RangeInclusive<u16> {
        self.ports.clone().unwrap_or(1024..=u16::MAX)
    }

    /// Those of them that it asks for on an address that the host has too. By default that leaves
    /// the host the ports that servers are mostly given, Kubernetes' node ports, and Linux's usual
    /// ephemeral ones.
    pub fn shared_ports(&self) -> BTreeSet<u16> {
        match &self.ports {
            Some(ports) => ports.clone().collect(),
            None => (16_384..30_000).chain(61_000..=u16::MAX).collect(),
        }
    }

    /// Whether packets from `address` are translated.
    pub fn is_inside(&self, address: Ipv4Addr) -> bool {
        self.inside.iter().any(|net| net.contains(&address))
    }
}

/// What outlives a reload.
#[derive(Clone)]
pub struct Tables {
    /// One for each flow.
    pub sessions: Table,
    /// One for each inside address, protocol and port.
    pub mappings: Table,
    /// One for each mapping, once there has been a cap.
    tickets: Option<Table>,
    fragments: Table,
}

impl Tables {
    /// For up to `max_sessions` flows.
    pub fn new(dataplane: &Dataplane, max_sessions: u32) -> Result<Self> {
        Ok(Self {
            sessions: dataplane.session_table(max_sessions)?,
            mappings: dataplane.session_table(max_sessions)?,
            tickets: None,
            fragments: dataplane.session_table(FRAGMENTED_PACKETS)?,
        })
    }
}

pub struct Nat {
    instance: FunctionInstance,
    settings: Settings,
    tables: Tables,
    host: Table,
    spare_ports: Array,
}

impl Nat {
    /// `tables` may be in use: their flows carry on. `interfaces` are in the order of the ports.
    /// Until [`Self::set_host`], the whole pool is taken to be the host's.
    pub fn compile(
        dataplane: &Dataplane,
        settings: Settings,
        interfaces: &[&str],
        mut tables: Tables,
    ) -> Result<Self> {
        if settings.max_ports_per_host.is_some() && tables.tickets.is_none() {
            tables.tickets = Some(dataplane.session_table(tables.mappings.capacity() as u32)?);
        }
        let tickets = match &tables.tickets {
            Some(tickets) => tickets.clone(),
            None => dataplane.session_table(1)?,
        };
        let forwards = forwards(dataplane, &settings.forwards)?;
        let host = dataplane.plain_table(HOST_ADDRESSES)?;
        let spare_ports = dataplane.array::<u64>(1 << 10)?.share();

        let all = |nets: &[Ipv4Net], value| -> Vec<_> {
            nets.iter().map(|&net| (IpNet::V4(net), value)).collect()
        };
        let pool: Vec<Ipv4Net> = settings.addresses.iter().map(|&ip| ip.into()).collect();
        // What is inside or in the pool stays so.
        let mut except = settings.except.clone();
        except.retain(|net| {
            !settings
                .inside
                .iter()
                .chain(&pool)
                .any(|it| it.contains(net))
        });
        let realms = [
            all(&settings.inside, layout::NAT_INSIDE),
            all(&except, layout::NAT_EXCEPTED),
            all(&pool, layout::NAT_POOL),
        ];
        let realms = trie::longest_prefix(realms.concat());
        let pool = paired(&settings).iter().map(|&address| nat_address {
            address_be: raw_addr(address.into()).word[0],
        });

        let named = [
            ("mappings", &tables.mappings),
            ("fragments", &tables.fragments),
            ("tickets", &tickets),
            ("forwards", &forwards),
            ("host", &host),
        ];
        let mut arrays: Vec<_> = named.iter().flat_map(|(name, t)| t.arrays(name)).collect();
        arrays.extend(tables.sessions.arrays_with_tcp("sessions")?);
        arrays.extend([
            ("spare_ports".into(), spare_ports.clone()),
            ("realms".into(), dataplane.array_of(&realms)?),
            ("pool".into(), dataplane.array_of(&Vec::from_iter(pool))?),
        ]);
        let mut raw = raw_settings(dataplane, &settings, interfaces);
        raw.timeouts = tables.sessions.fit(raw.timeouts)?;
        let nat = Self {
            instance: FunctionInstance::new(dataplane, &NAT, &raw, arrays)?,
            settings,
            tables,
            host,
            spare_ports,
        };
        let pool = nat.settings.addresses.iter().copied().collect();
        nat.set_host(&pool, &nat.settings.shared_ports());
        Ok(nat)
    }

    pub fn instance(&self) -> &FunctionInstance {
        &self.instance
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    pub fn tables(&self) -> &Tables {
        &self.tables
    }

    /// Tells it the host's addresses, and the ports that it may take on those in the pool. It
    /// holds at once, in both engines.
    pub fn set_host(&self, addresses: &BTreeSet<Ipv4Addr>, spare_ports: &BTreeSet<u16>) {
        let is_empty = self.settings.addresses.is_empty();
        let mut bits = vec![0u64; self.spare_ports.count()];
        for &port in spare_ports.iter().filter(|_| !is_empty) {
            bits[usize::from(port / 64)] |= 1 << (port % 64);
        }
        for (at, word) in bits.iter().enumerate() {
            self.spare_ports.write(at, word);
        }
        let mut missing = addresses.clone();
        missing.extend(is_empty.then_some(Ipv4Addr::UNSPECIFIED));
        for entry in self.host.entries(0) {
            if !missing.remove(v4(Flow::from(entry.key()).dst).ip()) {
                self.host.remove(&entry);
            }
        }
        for address in missing {
            let key = flow(0, NOBODY, SocketAddrV4::new(address, 0)).into();
            self.host
                .insert([key; 2], layout::TP_ASSURED, layout::TP_FOREVER, 0);
        }
    }

    /// Whether `address` is the host's, as far as it knows.
    pub fn shares(&self, address: Ipv4Addr) -> bool {
        let key = flow(0, NOBODY, SocketAddrV4::new(address, 0));
        self.host.get(&key.into(), 0).is_some()
    }

    /// How many ports of each protocol it may take on an address of the pool.
    pub fn ports_on(&self, address: Ipv4Addr) -> u32 {
        if !self.shares(address) {
            return self.settings.port_range().len() as u32;
        }
        let words = (0..self.spare_ports.count()).map(|at| self.spare_ports.read::<u64>(at));
        words.map(u64::count_ones).sum()
    }

    /// Ends the mappings, and their sessions, that these settings rule out: of an address that has
    /// left the pool or the inside, or with an end that a forward now has. Call it once no engine
    /// runs an earlier instance. Gives the number of sessions.
    pub fn end_stale(&self, now: u32) -> usize {
        let pool: HashSet<_> = self.settings.addresses.iter().collect();
        let forwards = self.settings.forwards.iter();
        let forwarded: HashSet<_> = forwards
            .flat_map(|f| [(f.protocol, f.inside), (f.protocol, f.outside)])
            .collect();
        let end_in = |table: &Table| {
            let stale = table.entries(now).filter(|entry| {
                let (protocol, inside, outside) = ends(entry);
                !pool.contains(outside.ip())
                    || !self.settings.is_inside(*inside.ip())
                    || forwarded.contains(&(protocol, inside))
                    || forwarded.contains(&(protocol, outside))
            });
            stale.filter(|entry| table.remove(entry)).count()
        };
        if end_in(&self.tables.mappings) > 0 {
            self.return_tickets(now);
        }
        end_in(&self.tables.sessions)
    }
}

/// What inside hosts are paired with. For an empty pool that is an address with no free port.
fn paired(settings: &Settings) -> &[Ipv4Addr] {
    match &settings.addresses[..] {
        [] => &[Ipv4Addr::UNSPECIFIED],
        pool => pool,
    }
}

fn flow(protocol: u8, src: SocketAddrV4, dst: SocketAddrV4) -> Flow {
    let (src, dst) = (src.into(), dst.into());
    Flow { protocol, src, dst }
}

fn v4(address: SocketAddr) -> SocketAddrV4 {
    match address.ip() {
        IpAddr::V4(ip) => SocketAddrV4::new(ip, address.port()),
        IpAddr::V6(_) => unreachable!("NAT's tables hold IPv4"),
    }
}

/// The protocol of a session or mapping, its inside end, and the end that the outside sees.
fn ends(entry: &Entry) -> (u8, SocketAddrV4, SocketAddrV4) {
    let (out, back) = (Flow::from(entry.key()), Flow::from(entry.reverse_key()));
    (out.protocol, v4(out.src), v4(back.dst))
}

fn forwards(dataplane: &Dataplane, forwards: &[Forward]) -> Result<Table> {
    // At half full, no bucket overflows.
    let table = dataplane.session_table(2 * forwards.len() as u32 + 16)?;
    for forward in forwards {
        let keys = [
            flow(forward.protocol, forward.inside, NOBODY).into(),
            flow(forward.protocol, NOBODY, forward.outside).into(),
        ];
        let inserted = table.insert(keys, layout::TP_ASSURED, layout::TP_FOREVER, 0);
        assert_eq!(inserted, Inserted::Yes, "forwards share no end");
    }
    Ok(table)
}

fn raw_settings(dataplane: &Dataplane, settings: &Settings, interfaces: &[&str]) -> nat_settings {
    let Timeouts {
        tcp,
        tcp_transitory,
        udp,
        icmp,
    } = settings.timeouts;
    let mut outside_ports = [0; 4];
    for (port, interface) in interfaces.iter().enumerate() {
        let is_outside = settings.outside_interfaces.iter().any(|o| o == interface);
        outside_ports[port / 64] |= u64::from(is_outside) << (port % 64);
    }
    // A mapping outlives its sessions by less than this.
    let slack = (tcp.min(tcp_transitory).min(udp).min(icmp) / 3).clamp(1, 16);
    nat_settings {
        seed: dataplane.seed(),
        timeouts: session_timeouts {
            tcp_opening: tcp_transitory,
            udp_opening: udp,
            tcp_half_closed: tcp,
            tcp_closed: tcp_transitory,
            icmp,
            ..session_timeouts::new(tcp, udp)
        },
        outside_ports,
        strides: STRIDES,
        addresses: paired(settings).len() as u32,
        first_port: (*settings.port_range().start()).into(),
        ports: settings.port_range().len() as u32,
        cap: settings.max_ports_per_host.unwrap_or(0).into(),
        lease_mask: (1 << slack.ilog2()) - 1,
        filters: settings.filters.into(),
        has_forwards: (!settings.forwards.is_empty()).into(),
    }
}
