//! Routes that change in a running egress stage.

use std::collections::BTreeMap;
use std::iter::successors;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use fastrand::Rng;
use ipnet::IpNet;
use twinpath_datapath::egress::{Device, EgressPort, Fib, Hop, Host, RpFilter, Target};
use twinpath_datapath::{Packet, Verdict};

use crate::frames::*;
use crate::network::Version::{V4, V6};
use crate::network::*;
use crate::twin::{Plan, Stage, Twin};

/// A router in both engines, and the routes that it should have.
struct Router {
    twin: Twin,
    fibs: Vec<Fib>,
    routes: BTreeMap<IpNet, Target>,
}

fn via(gateway: u8) -> Target {
    Target::Via(vec![Hop {
        ifindex: ifindex(1),
        port: Some(1),
        gateway: Some(V6.host(BACKENDS, gateway)),
        mtu: 1500,
        weight: 1,
    }])
}

fn net(text: &str) -> IpNet {
    text.parse().unwrap()
}

impl Router {
    fn new(routes: impl IntoIterator<Item = (IpNet, Target)>, rp_filter: RpFilter) -> Self {
        let routes = BTreeMap::from_iter(routes);
        let port = |port| EgressPort {
            device: Device {
                mac: port_mac(port),
                ifindex: ifindex(port),
                rp_filter,
                ..Device::default()
            },
            ifindex: ifindex(port),
            takes_xdp_frames: true,
            ..EgressPort::default()
        };
        let (ports, host) = ([port(0), port(1)], Host::default());
        let mut twin = Plan::of([Stage::Router]).routed().start();
        let fibs = twin.sides.iter_mut().map(|side| {
            let (neighbours, all) = (
                side.neighbours.as_ref().unwrap(),
                routes.clone().into_iter(),
            );
            let fib =
                Fib::new(&side.dataplane, neighbours, (&ports, &host), &[], Some(all)).unwrap();
            side.egress = fib.instance().clone();
            fib
        });
        let fibs = fibs.collect();
        twin.set_chain(|side| side.functions.clone());
        Self { twin, fibs, routes }
    }

    fn set(&mut self, prefix: IpNet, target: Option<Target>) {
        match target {
            Some(target) => self.routes.insert(prefix, target),
            None => self.routes.remove(&prefix),
        };
        let routes = &self.routes;
        for fib in &mut self.fibs {
            fib.change(prefix, |region| {
                let holders = successors(region.supernet(), IpNet::supernet);
                let holders = holders.filter_map(|it| routes.get_key_value(&it));
                let within = routes
                    .range(region..)
                    .take_while(move |it| region.contains(it.0));
                holders
                    .chain(within)
                    .map(|(net, target)| (*net, target.clone()))
            });
            fib.show(true);
        }
    }

    /// The gateway of each, or `None` if Linux gets the packet.
    fn gateways(&mut self, addresses: &[IpAddr]) -> Vec<Option<Target>> {
        let packets = addresses.iter().map(|&to| {
            let from = if to.is_ipv4() { V4 } else { V6 }.host(CLIENTS, 1);
            Packet::from(data(flow(UDP, (from, 1000), (to, 53))).frame())
        });
        let sent = self.twin.run(&Vec::from_iter(packets)).into_iter();
        (sent.map(|(verdict, frame)| (verdict == Verdict::Redirect).then(|| via(frame[5]))))
            .collect()
    }

    fn expected(&self, address: IpAddr) -> Option<Target> {
        let mut prefixes = successors(Some(IpNet::from(address)), IpNet::supernet);
        let longest = prefixes.find_map(|it| self.routes.get(&it));
        longest.filter(|it| **it != Target::Linux).cloned()
    }
}

/// Within 32.0.0.0/3 or 2000::/3. Few bits vary, so that prefixes nest and part at every depth.
fn random_prefix(rng: &mut Rng, varying: u128) -> IpNet {
    let bits = 1 << 125 | rng.u128(..) & varying >> 3;
    let address: IpAddr = match rng.bool() {
        true => Ipv4Addr::from_bits((bits >> 96) as u32).into(),
        false => Ipv6Addr::from_bits(bits).into(),
    };
    let longest = IpNet::from(address).prefix_len();
    let length = rng.u8(3..=longest).max(rng.u8(3..=longest));
    IpNet::new(address, length).unwrap().trunc()
}

#[test]
fn each_change_acts_on_the_next_packet() {
    for (seed, size) in [(1, 0), (2, 3), (3, 40), (4, 3000)] {
        let mut rng = Rng::with_seed(seed);
        let varying = (0..seed).fold(0, |all, _| all | rng.u128(..) & rng.u128(..) & rng.u128(..));
        let target = |rng: &mut Rng| match rng.u8(..=NEIGHBOURS) {
            0 => Target::Linux,
            gateway => via(gateway),
        };
        let routes = (0..size).map(|_| (random_prefix(&mut rng, varying), target(&mut rng)));
        let mut router = Router::new(routes, RpFilter::Off);
        let mut remade = 0;
        for _ in 0..600 {
            let known = router.routes.keys().nth(rng.usize(..=router.routes.len()));
            let prefix = known.copied().filter(|_| rng.bool());
            let prefix = prefix.unwrap_or_else(|| random_prefix(&mut rng, varying));
            router.set(prefix, (rng.u8(..3) > 0).then(|| target(&mut rng)));
            if router.fibs[0].is_worn() || !router.fibs[0].is_whole() {
                router = Router::new(router.routes, RpFilter::Off);
                remade += 1;
            }
            let others = Vec::from_iter((0..6).map(|_| random_prefix(&mut rng, varying)));
            let near = [
                prefix,
                prefix
                    .supernet()
                    .filter(|it| it.prefix_len() >= 3)
                    .unwrap_or(prefix),
            ];
            let ends = (near.iter().chain(&others)).flat_map(|it| [it.network(), it.broadcast()]);
            let addresses = Vec::from_iter(ends);
            let expected = Vec::from_iter(addresses.iter().map(|&it| router.expected(it)));
            assert_eq!(
                router.gateways(&addresses),
                expected,
                "seed {seed}, after {prefix}: {addresses:?}"
            );
        }
        assert!(remade < 30, "seed {seed}: made anew {remade} times");
    }
}

#[test]
fn without_room_linux_routes_and_no_old_route_is_used() {
    let (far, address) = (net("32.0.0.0/8"), "32.0.0.1".parse().unwrap());
    let hosts = (256..4096).map(|n| (IpAddr::from(Ipv4Addr::from(32 << 24 | n)).into(), via(9)));
    let mut router = Router::new(hosts, RpFilter::Off);
    let mut has_warned = false;
    for gateway in (1..9).cycle().take(1000) {
        router.set(far, Some(via(gateway)));
        let is_whole = router.fibs[0].is_whole();
        assert_eq!(
            router.gateways(&[address]),
            [is_whole.then(|| via(gateway))]
        );
        has_warned |= is_whole && router.fibs[0].is_worn();
    }
    assert!(has_warned && !router.fibs[0].is_whole());
}

#[test]
fn the_essential_routes_stand_in_and_no_source_counts_as_forged() {
    let routes = [(net("32.0.0.0/8"), via(1)), (V4.network(CLIENTS), via(2))];
    let mut router = Router::new(routes, RpFilter::Loose);
    let addresses = ["32.0.0.1", "32.0.0.2"].map(|it| it.parse::<IpAddr>().unwrap());
    for fib in &mut router.fibs {
        fib.set_essential(&[(addresses[1].into(), via(3))]);
        fib.show(false);
    }
    assert_eq!(router.gateways(&addresses), [None, Some(via(3))]);
    assert_eq!(router.twin.count("slow_no_route"), 1);
    router.fibs.iter().for_each(|it| it.show(true));
    assert_eq!(router.gateways(&addresses), [Some(via(1)), Some(via(1))]);
}

#[test]
fn a_loose_filter_stops_a_source_as_soon_as_that_has_no_route() {
    let (default, address) = (net("0.0.0.0/0"), ["32.0.0.1".parse().unwrap()]);
    for (prefix, target) in [(V4.network(CLIENTS), Some(Target::Linux)), (default, None)] {
        let routes = [(default, via(1)), (net("32.0.0.0/8"), via(2))];
        let mut router = Router::new(routes, RpFilter::Loose);
        assert_eq!(router.gateways(&address), [Some(via(2))]);
        router.set(prefix, target);
        assert_eq!(router.gateways(&address), [None]);
        assert_eq!(router.twin.count("slow_rp_filter"), 1);
    }
}
