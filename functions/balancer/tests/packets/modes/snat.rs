//! Source translation.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use twinpath_balancer::service::Mode;
use twinpath_balancer::tables::SOURCE_PORTS;
use twinpath_datapath::{Flow, Verdict};

use super::*;
use crate::frames::*;
use crate::twin::Twin;

/// Establishes `outside`, and gives it as its backend sees it.
#[track_caller]
pub fn connect(twin: &mut Twin, outside: Flow) -> Flow {
    let sent = twin.send_frame(segment(outside, SYN, b"").frame());
    let inside = twin.session(outside).expect("a session");
    assert_eq!(sent, (Verdict::Bounce, segment(inside, SYN, b"").frame()));
    let [back, out] = [inside, outside].map(|flow| segment(flow.reverse(), SYN | ACK, b""));
    twin.translates(&back, &out);
    twin.translates(&data(outside), &data(inside));
    inside
}

#[test]
fn a_backend_sees_the_source_and_a_client_only_the_service() {
    let mut twin = plan(services_in(Mode::Snat, &[1])).start();
    for (v, protocol) in kinds() {
        let outside = v.request(protocol, 1000);
        let inside = connect(&mut twin, outside);
        assert_eq!((inside.src.ip(), inside.dst), (source(v), v.backend(1)));
        assert!(SOURCE_PORTS.contains(&inside.src.port()));
        // The host's own connection to that backend, and a reply that was not translated.
        twin.passes(&data(flow(protocol, inside.dst, (source(v), 40_000))));
        twin.passes(&data(v.to_backend(outside, 1).reverse()));

        for (from, to) in [(outside, inside), (inside.reverse(), outside.reverse())] {
            let [sent, got] = [from, to].map(|flow| of_length(flow, 300).fragments(7, 96));
            for (sent, got) in sent.iter().zip(&got) {
                twin.translates(sent, got);
            }
        }
    }
    assert_eq!(twin.count("client_ports_changed"), 0);
}

#[test]
fn errors_reach_the_sender_from_either_side() {
    let mut twin = plan(services_in(Mode::Snat, &[1])).start();
    for (v, protocol) in kinds() {
        let outside = v.request(protocol, 1000);
        let inside = connect(&mut twin, outside);
        let (router, problem) = (v.host(FAR, 9), Problem::TooBig(1300));
        twin.translates(
            &error(problem, router, &data(inside), 500),
            &error(problem, outside.dst.ip(), &data(outside), 500),
        );
        twin.translates(
            &error(problem, router, &data(outside.reverse()), 500),
            &error(problem, source(v), &data(inside.reverse()), 500),
        );
    }
}

#[test]
fn ports_never_collide_and_running_out_harms_no_flow() {
    for (v, protocol) in kinds() {
        let mut services = services_in(Mode::Snat, &[1]);
        for service in &mut services {
            let other = version(service.address.ip()).host(SERVICES, 9);
            service.sources.push(other);
        }
        let mut twin = Plan {
            source_ports: 2000..=2004,
            ..plan(services)
        }
        .start();
        let mut open = Vec::new();
        for outside in (1000..1060).map(|port| v.request(protocol, port)) {
            if twin.send_frame(segment(outside, SYN, b"").frame()).0 != Verdict::Drop {
                open.push((outside, connect(&mut twin, outside)));
            }
        }
        let taken: BTreeSet<SocketAddr> = open.iter().map(|(_, inside)| inside.src).collect();
        assert_eq!((open.len(), taken.len()), (10, 10));
        assert!(taken.iter().all(|it| (2000..=2004).contains(&it.port())));
        assert_eq!(twin.drops_by_reason(), [("no_free_port", 50)].into());
        for (outside, inside) in open {
            twin.translates(&data(inside.reverse()), &data(outside.reverse()));
        }
    }
}

#[test]
fn after_a_change_of_mode_tcp_ends_as_it_began_and_udp_moves() {
    let mut twin = plan(services_in(Mode::Snat, &[1])).start();
    let requests = kinds().map(|(v, protocol)| v.request(protocol, 1000));
    let flows: Vec<_> = requests.map(|it| (it, connect(&mut twin, it))).collect();
    assert_eq!(twin.reload(services(&[1])), 2);
    for (outside, inside) in flows {
        let now = match outside.protocol {
            TCP => inside,
            _ => version(outside.src.ip()).to_backend(outside, 1),
        };
        twin.translates(&data(outside), &data(now));
        twin.translates(&data(inside.reverse()), &data(outside.reverse()));
    }
}
