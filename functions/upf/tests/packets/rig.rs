//! A plane with a chain in each engine, and a wire that keeps what the slow path sends.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use twinpath_datapath::{
    Dataplane, Engine, FunctionInstance, Offline, Packet, PortOptions, Verdict, egress,
};
use twinpath_testkit::engines::{dataplane, run};
pub use twinpath_testkit::engines::{engines, sized};
use twinpath_upf::n4::{Buffered, Event, Seid, UserPlane};
use twinpath_upf::plane::{Network, Plane, Settings, Wire};
use twinpath_upf::rules::{NetworkIndex, Rules, StaticSession, Subscriber, Tunnel};

use crate::build::*;

pub const SEID: Seid = Seid(1);
pub const UPLINK: usize = 0;
pub const DOWNLINK: usize = 1;
pub const MS: u64 = 1_000_000;

pub fn settings() -> Settings {
    let pools = ["198.18.0.0/16", "2001:db8:0:100::/56"];
    Settings {
        n3: vec![N3, N3_V6],
        n4: vec![N4],
        networks: vec![Network {
            pools: pools.map(|pool| pool.parse().unwrap()).into(),
            gateways: Vec::new(),
        }],
        max_sessions: 100,
        echo_interval: None,
        ..Settings::default()
    }
}

pub fn subscriber(addresses: &[IpAddr]) -> Subscriber {
    let mut subscriber = Subscriber::default();
    for address in addresses {
        match *address {
            IpAddr::V4(address) => subscriber.ipv4 = Some(address),
            IpAddr::V6(address) => subscriber.ipv6 = Some(address),
        }
    }
    subscriber
}

pub fn tunnel(address: IpAddr, teid: u32) -> Tunnel {
    Tunnel { address, teid }
}

/// Its PDRs and FARs are at [`UPLINK`] and [`DOWNLINK`].
pub fn session_of(addresses: &[IpAddr], teid: u32) -> Rules {
    Rules::from(StaticSession {
        subscriber: subscriber(addresses),
        network: 0,
        local_teid: teid,
        remote: tunnel(GNB, GNB_TEID),
        qfi: Some(QFI),
        uplink_kbps: 0,
        downlink_kbps: 0,
    })
}

pub fn session() -> Rules {
    session_of(&[UE, UE_V6], TEID)
}

/// What became of a packet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fate {
    /// By the name of its counter.
    Dropped(&'static str),
    Punted,
    /// Given to Linux as it came.
    Untouched,
    Plain(Vec<u8>),
    Tunnel(Tunnelled),
    /// Only from the slow path.
    Via(NetworkIndex, IpAddr, Vec<u8>),
}

#[derive(Default)]
pub struct Sent {
    pub all: Vec<Fate>,
    pub host_addresses: Vec<IpAddr>,
}

impl Wire for Sent {
    fn send_tunnel(&mut self, local: IpAddr, peer: SocketAddr, tos: u8, payload: &[u8]) {
        let gtpu = Gtpu::parse(payload);
        self.all.push(Fate::Tunnel(Tunnelled {
            local,
            peer,
            tos,
            gtpu,
        }));
    }

    fn send_plain(&mut self, network: NetworkIndex, gateway: Option<IpAddr>, packet: &[u8]) {
        self.all.push(match gateway {
            None => Fate::Plain(packet.to_vec()),
            Some(gateway) => Fate::Via(network, gateway, packet.to_vec()),
        });
    }

    fn is_local(&mut self, address: IpAddr) -> bool {
        self.host_addresses.contains(&address)
    }
}

pub struct Rig {
    pub dataplane: Dataplane,
    pub plane: Plane,
    pub wire: Sent,
    pub now_ns: u64,
    pub port: PortOptions,
    pub egress: FunctionInstance,
    pub followers: Vec<FunctionInstance>,
    /// The engines that take packets, in turns.
    engines: Vec<Engine>,
    /// Loaded at the next packet, if there are none.
    pub chains: Vec<Offline>,
    turn: usize,
    transcript: Vec<(Verdict, Vec<u8>)>,
}

/// Two CPU slots for tests' own threads come after the first worker's.
pub const SLOW_WORKER: usize = 3;

impl Rig {
    pub fn new(engines: &[Engine], settings: &Settings, slow_path: bool) -> Self {
        let dataplane = dataplane(engines, 3, SLOW_WORKER + 1);
        Self {
            plane: Plane::new(&dataplane, settings, slow_path.then_some(SLOW_WORKER)).unwrap(),
            egress: egress::offline(&dataplane).unwrap(),
            dataplane,
            wire: Sent::default(),
            now_ns: 1000 * MS,
            port: PortOptions::default(),
            followers: Vec::new(),
            engines: engines.to_vec(),
            chains: Vec::new(),
            turn: 0,
            transcript: Vec::new(),
        }
    }

    pub fn chain(&self, engine: Engine) -> Offline {
        let functions = [std::slice::from_ref(self.plane.instance()), &self.followers].concat();
        Offline::with_egress(&self.dataplane, engine, self.port, &functions, &self.egress)
            .unwrap_or_else(|error| panic!("{error}"))
    }

    pub fn install_as(&mut self, seid: Seid, rules: &Rules) {
        self.plane.install(seid, rules, Buffered::Keep).unwrap();
        self.plane.settle(seid);
    }

    pub fn install(&mut self, rules: &Rules) {
        self.install_as(SEID, rules);
    }

    /// Runs frames as one batch of the engine whose turn it is.
    pub fn run(&mut self, frames: &[Vec<u8>]) -> Vec<(Verdict, Vec<u8>)> {
        if self.chains.is_empty() {
            self.chains = self
                .engines
                .iter()
                .map(|&engine| self.chain(engine))
                .collect();
        }
        let packet = |frame: &Vec<u8>| Packet {
            now_ns: self.now_ns,
            ..frame.clone().into()
        };
        let packets = frames.iter().map(packet).collect();
        self.turn = (self.turn + 1) % self.chains.len();
        let results = run(&mut self.chains[self.turn], packets);
        self.transcript.extend(results.iter().cloned());
        results
    }

    pub fn counters(&self) -> BTreeMap<&'static str, u64> {
        let upf = self.plane.instance().counters(self.port.index).into_iter();
        let others = self.followers.iter().chain([&self.egress]);
        let others = others.flat_map(|other| other.counters(self.port.index));
        let all = upf.chain(others.filter(|counter| counter.drops));
        all.map(|counter| (counter.name, counter.value)).collect()
    }

    pub fn send(&mut self, frame: &[u8]) -> Fate {
        let before = self.counters();
        let (verdict, out) = self.run(&[frame.to_vec()]).remove(0);
        let after = self.counters();
        let counted: Vec<_> = after
            .keys()
            .filter(|&name| after[name] != before[name])
            .collect();
        match (verdict, &counted[..]) {
            (Verdict::Drop, &[&"to_slow_path"]) => Fate::Punted,
            (Verdict::Drop, [reason]) => Fate::Dropped(reason),
            (Verdict::Linux, []) if out == frame => Fate::Untouched,
            (Verdict::Bounce, []) => {
                assert_eq!(
                    out[..14],
                    [&frame[..12], &self::frame(&out[14..])[12..14]].concat()
                );
                match frame.ends_with(&out[14..]) || !is_from_n3(&out) {
                    true => Fate::Plain(out[14..].to_vec()),
                    false => Fate::Tunnel(Tunnelled::parse(&out)),
                }
            }
            other => panic!("{other:?} for {frame:02x?}"),
        }
    }

    /// A subscriber's packet, in the usual tunnel.
    pub fn up(&mut self, packet: &[u8]) -> Fate {
        self.send(&uplink(packet))
    }

    /// A packet from the data network.
    pub fn down(&mut self, packet: &[u8]) -> Fate {
        self.send(&frame(packet))
    }

    /// Lets the slow path finish, and gives all that it has sent since the last call.
    pub fn poll(&mut self) -> Vec<Fate> {
        while self
            .plane
            .poll(self.now_ns, &mut self.wire)
            .is_some_and(|wait| wait.is_zero())
        {}
        std::mem::take(&mut self.wire.all)
    }

    /// A datagram at the socket on our IPv4 address.
    pub fn receive(&mut self, peer: (IpAddr, u16), payload: &[u8]) -> Vec<Fate> {
        self.plane.receive(
            self.now_ns,
            (N3, None),
            peer.into(),
            payload,
            &mut self.wire,
        );
        self.poll()
    }

    pub fn events(&mut self) -> Vec<Event> {
        self.poll();
        std::iter::from_fn(|| self.plane.next_event()).collect()
    }
}

fn is_from_n3(frame: &[u8]) -> bool {
    let ours = |address: IpAddr| {
        let sample = self::frame(&data(address, address));
        let source = if address.is_ipv4() { 26..30 } else { 22..38 };
        frame[12..14] == sample[12..14] && frame[source.clone()] == sample[source]
    };
    ours(N3) || ours(N3_V6)
}

/// Plays a scenario in each engine, then with the engines in turns on one set of tables. All must
/// give the same verdicts, bytes and counts.
pub fn with(settings: &Settings, scenario: impl Fn(&mut Rig)) {
    let casts = engines().chunks(1).chain([engines()]);
    let plays = casts.map(|engines| {
        let mut rig = Rig::new(engines, settings, true);
        scenario(&mut rig);
        (rig.counters(), rig.plane.stats(), rig.transcript)
    });
    let plays: Vec<_> = plays.collect();
    for play in &plays[1..] {
        assert_eq!((&play.0, &play.1), (&plays[0].0, &plays[0].1));
        assert!(play.2 == plays[0].2, "the engines' packets differ");
    }
}

pub fn both(scenario: impl Fn(&mut Rig)) {
    with(&settings(), scenario);
}
