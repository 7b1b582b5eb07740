//! Affinity, and backends that fail or drain.

use std::collections::BTreeSet;
use std::ops::Range;

use twinpath_balancer::service::{Affinity, Mode};
use twinpath_balancer::tables::BackendState;
use twinpath_datapath::Flow;

use super::*;
use crate::frames::*;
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
