//! Affinity, and backends that fail or drain.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::ops::Range;
use std::time::{Duration, Instant};

use twinpath_balancer::service::{Affinity, Mode};
use twinpath_balancer::tables::BackendState;
use twinpath_datapath::Flow;

use super::*;
use crate::frames::*;
use crate::network::Version::V4;
use crate::twin::Twin;

const DOWN: BackendState = BackendState {
    down: true,
    drained: false,
};
const DRAINED: BackendState = BackendState {
    down: false,
    drained: true,
};

fn number(address: IpAddr) -> u8 {
    match address {
        IpAddr::V4(address) => address.octets()[3],
        IpAddr::V6(address) => address.octets()[15],
    }
}

/// Sends a packet of `request`, and gives the host that it went to.
fn host_of(twin: &mut Twin, request: Flow) -> u8 {
    twin.send_frame(data(request).frame());
    number(twin.session(request).expect("a session").dst.ip())
}

fn hosts(twin: &mut Twin, (v, protocol): (Version, u8), ports: Range<u16>) -> BTreeSet<u8> {
    let hosts = ports.map(|port| host_of(twin, v.request(protocol, port)));
    hosts.collect()
}

/// Gives these hosts that state, and all others none. Gives the flows that moved.
fn steer(twin: &Twin, hosts: &[u8], state: BackendState) -> usize {
    twin.steer(
        |backend| match hosts.contains(&number(backend.address.ip())) {
            true => state,
            false => BackendState::default(),
        },
    )
}

#[test]
fn a_client_stays_with_one_host_over_ports_protocols_and_other_hosts_failures() {
    let mut services = services(&[1, 2, 3, 4]);
    for mut service in services.clone() {
        service.address.set_port(443);
        service.backends.reverse();
        let backends = service.backends.iter_mut();
        backends.for_each(|backend| backend.address.set_port(8443));
        services.push(service);
    }
    (services.iter_mut()).for_each(|service| service.affinity = Affinity::Client);
    let mut twin = plan(services).start();
    let mut port = 1000;
    let mut choices = |twin: &mut Twin| {
        let clients = VERSIONS.iter().flat_map(|&v| (1..=40).map(move |n| (v, n)));
        let choice = |(v, n): (Version, u8)| {
            let hosts = [(TCP, 80), (TCP, 443), (UDP, 80)].map(|(protocol, to)| {
                port += 1;
                let (client, service) = (v.host(CLIENTS, n), v.host(SERVICES, 1));
                host_of(twin, flow(protocol, (client, port), (service, to)))
            });
            assert_eq!(hosts, [hosts[0]; 3]);
            hosts[0]
        };
        clients.map(choice).collect::<Vec<_>>()
    };
    let before = choices(&mut twin);
    assert_eq!(BTreeSet::from_iter(before.clone()), [1, 2, 3, 4].into());
    steer(&twin, &[2], DOWN);
    for (&before, after) in before.iter().zip(choices(&mut twin)) {
        assert!(after != 2 && (after == before || before == 2));
    }
    steer(&twin, &[], DOWN);
    assert_eq!(choices(&mut twin), before);
}

#[test]
fn a_failed_backend_keeps_only_its_tcp_connections() {
    for mode in [Mode::Dnat, Mode::Snat, Mode::Dsr] {
        let mut twin = plan(services_in(mode, &[1, 2, 3])).start();
        let mut flows = Vec::new();
        for (v, protocol) in kinds() {
            for request in (1000..1020).map(|port| v.request(protocol, port)) {
                if mode == Mode::Dsr {
                    host_of(&mut twin, request);
                } else {
                    snat::connect(&mut twin, request);
                }
                flows.push((request, host_of(&mut twin, request)));
            }
        }
        let moves = |&&(request, host): &&(Flow, u8)| request.protocol == UDP && host == 2;
        assert_eq!(steer(&twin, &[2], DRAINED), 0);
        assert_eq!(steer(&twin, &[2], DOWN), flows.iter().filter(moves).count());
        for flow @ &(request, host) in &flows {
            assert_eq!(host_of(&mut twin, request) != host, moves(&flow));
        }
        for kind in kinds() {
            assert_eq!(hosts(&mut twin, kind, 2000..2030), [1, 3].into());
        }
    }
}

#[test]
fn when_all_are_down_all_are_used_but_never_one_that_drains() {
    let mut services = services(&[1, 2, 3]);
    (services.iter_mut()).for_each(|service| service.backends[2].drain = true);
    let mut twin = plan(services).start();
    for kind in kinds() {
        assert_eq!(hosts(&mut twin, kind, 1000..1030), [1, 2].into());
    }
    assert_eq!(steer(&twin, &[1, 2], DOWN), 0);
    for kind in kinds() {
        assert_eq!(hosts(&mut twin, kind, 2000..2030), [1, 2].into());
    }
    steer(&twin, &[1, 2], DRAINED);
    for kind @ (v, protocol) in kinds() {
        twin.drops(&data(v.request(protocol, 3000)), "no_backend");
        assert_eq!(hosts(&mut twin, kind, 1000..1030), [1, 2].into());
    }
}

/// Where each of some hundred new flows goes, without leaving a session.
fn choices(twin: &mut Twin, service: &Service) -> Vec<Option<SocketAddr>> {
    twin.wait(10_000);
    let client = V4.host(CLIENTS, 1);
    let choose = |port| {
        let request = flow(UDP, (client, port), service.address);
        twin.send_frame(data(request).frame());
        twin.session(request).map(|it| it.dst)
    };
    (1000..1200).map(choose).collect()
}

fn with_ports(service_port: u16, ports: impl IntoIterator<Item = u16>) -> Service {
    let backends = ports
        .into_iter()
        .map(|port| (V4.host(BACKENDS, 1), port).into());
    let mut service = service(V4.request(UDP, 0), backends);
    service.address.set_port(service_port);
    service
}

#[test]
fn backends_that_change_in_place_are_chosen_as_by_a_new_balancer() {
    let mut rng = fastrand::Rng::with_seed(1);
    // For each width of a slot.
    for size in [0, 12, 13, 204, 205] {
        let mut ports = Vec::from_iter(1..=size);
        let start = |ports: &[u16]| {
            Plan::of([Stage::Balancer(vec![with_ports(80, ports.to_vec())])]).start()
        };
        let mut twin = start(&ports);
        for new in [1000, 1001, 1000] {
            ports.retain(|&it| it != new && rng.u8(..4) > 0);
            ports.insert(rng.usize(..=ports.len()), new);
            let service = with_ports(80, ports.clone());
            assert!(twin.edit(std::slice::from_ref(&service)), "{size}");
            let expected = choices(&mut start(&ports), &service);
            assert!(
                expected
                    .iter()
                    .all(|it| ports.contains(&it.unwrap().port()))
            );
            assert_eq!(choices(&mut twin, &service), expected, "{size}");
        }
        assert!(!twin.edit(&[with_ports(80, 2000..2500)]));
        assert!(twin.edit(&[with_ports(80, [])]));
        assert_eq!(
            BTreeSet::from_iter(choices(&mut twin, &with_ports(80, []))),
            [None].into()
        );
    }
}

#[test]
fn a_backend_of_many_services_gets_no_more_flows_before_their_tables_are_made() {
    let services =
        |ports: &[u16]| Vec::from_iter((1..=24).map(|it| with_ports(it, ports.to_vec())));
    let (before, after) = (services(&[1, 2, 3]), services(&[1, 3]));
    let mut twin = Plan::of([Stage::Balancer(before)]).start();
    let last = after.last().unwrap();
    let expected = choices(
        &mut Plan::of([Stage::Balancer(vec![last.clone()])]).start(),
        last,
    );
    assert!(twin.edit(&after));
    // The engines have tables of their own, which are not made at the same moment.
    let deadline = Instant::now() + Duration::from_secs(120);
    for side in &mut twin.sides {
        for round in 0.. {
            let chosen = (1000..1200).map(|port| {
                let request = flow(UDP, (V4.host(CLIENTS, 1), port), last.address);
                let (_, frame) = side.send(&data(request));
                u16::from_be_bytes([frame[36], frame[37]])
            });
            let chosen = Vec::from_iter(chosen);
            assert!(chosen.iter().all(|it| [1, 3].contains(it)), "{chosen:?}");
            if chosen.iter().eq(&Vec::from_iter(
                expected.iter().map(|it| it.unwrap().port()),
            )) {
                break;
            }
            assert!(Instant::now() < deadline, "no table after {round} rounds");
            side.sessions
                .entries(0)
                .for_each(|it| _ = side.sessions.remove(&it));
        }
    }
}
