//! A flood of SYNs, in every mode.

use twinpath_balancer::service::Mode;
use twinpath_datapath::{Flow, Verdict};

use super::*;
use crate::frames::*;
use crate::twin::{Twin, sized};

const ROOM: u16 = 50;

/// The backend answers, as it does any SYN. Gives the flow as the session has it.
#[track_caller]
fn syn(twin: &mut Twin, mode: Mode, request: Flow) -> Flow {
    let sent = twin.send_frame(segment(request, SYN, b"").frame());
    assert_eq!(sent.0, Verdict::Bounce, "{:?}", twin.drops_by_reason());
    let inside = twin.session(request).unwrap();
    if mode != Mode::Dsr {
        let [back, out] = [inside, request].map(|flow| segment(flow.reverse(), SYN | ACK, b""));
        twin.translates(&back, &out);
    }
    inside
}

/// Real clients come one by one during the flood, until they have nine tenths of the room.
fn withstand(plan: Plan, mode: Mode, v: Version) -> Twin {
    let (mut twin, mut real) = (plan.start(), Vec::new());
    let burst = sized(20) as u16 + 2;
    for nth in 0..ROOM * 9 / 10 {
        let request = v.request(TCP, 1000 + nth);
        real.push((request, syn(&mut twin, mode, request)));
        twin.send_frame(data(request).frame());
        if mode == Mode::Dsr {
            twin.send_frame(numbered(request, ACK, [NEXT, NEXT + 100], b"").frame());
        }
        for port in nth * burst..(nth + 1) * burst {
            syn(
                &mut twin,
                mode,
                flow(TCP, (v.host(FAR, 1), port), request.dst),
            );
        }
        twin.wait((nth % 8 == 0).into());
    }
    for (request, inside) in real {
        assert_eq!(twin.session(request), Some(inside));
    }
    twin
}

#[test]
fn a_flood_that_fills_the_table_evicts_no_connection_and_keeps_none_out() {
    for mode in [Mode::Dnat, Mode::Snat, Mode::Dsr] {
        for v in VERSIONS {
            let plan = Plan {
                max_sessions: ROOM.into(),
                ..plan(services_in(mode, &[1, 2]))
            };
            let twin = withstand(plan, mode, v);
            assert!(twin.agreed(|side| side.sessions.evicted()) > u64::from(ROOM));
        }
    }
}

#[test]
fn nor_does_one_that_takes_all_ports() {
    for v in VERSIONS {
        let plan = Plan {
            source_ports: 2000..=2059,
            ..plan(services_in(Mode::Snat, &[1]))
        };
        let twin = withstand(plan, Mode::Snat, v);
        assert!(twin.count("source_ports_reclaimed") > u64::from(ROOM));
    }
}

/// All in one second, so that no session is older than another by the clock.
#[test]
fn a_handshake_keeps_its_port_until_a_flood_has_taken_all_others() {
    for v in VERSIONS {
        let mut twin = Plan {
            source_ports: 2000..=2199,
            ..plan(services_in(Mode::Snat, &[1]))
        }
        .start();
        let mut ports = 0..;
        let mut flood = |twin: &mut Twin, count| {
            for port in ports.by_ref().take(count) {
                let to = v.request(TCP, 0).dst;
                syn(twin, Mode::Snat, flow(TCP, (v.host(FAR, 1), port), to));
            }
        };
        flood(&mut twin, 600);
        for request in (1000..1005).map(|port| v.request(TCP, port)) {
            let inside = syn(&mut twin, Mode::Snat, request);
            flood(&mut twin, 180);
            twin.translates(&data(request), &data(inside));
        }
    }
}

#[test]
fn no_client_or_service_takes_the_last_ports_to_a_backend() {
    let v = Version::V4;
    let mut services = services_in(Mode::Snat, &[1]);
    let mut second = services[0].clone();
    second.address.set_port(81);
    services.push(second.clone());
    let first = v.request(TCP, 0).dst;
    // One client, and then all of a service's.
    for (hogs, client, service) in [
        (1, v.host(CLIENTS, 1), first),
        (200, v.host(FAR, 1), second.address),
    ] {
        let mut twin = Plan {
            max_sessions: 8192,
            source_ports: 2000..=4047,
            ..plan(services.clone())
        }
        .start();
        for port in 0..2600 {
            let hog = v.host(FAR, 1 + (port % hogs) as u8);
            crate::fairness::try_connect(&mut twin, flow(TCP, (hog, port), first));
        }
        assert!(twin.count("no_free_port") > 500 && twin.session_count() > 1900);
        super::snat::connect(&mut twin, flow(TCP, (client, 9999), service));
    }
}

#[test]
fn ports_at_which_the_backend_is_silent_are_passed_over() {
    let mut twin = Plan {
        source_ports: 2000..=2099,
        ..plan(services_in(Mode::Snat, &[1]))
    }
    .start();
    let mut unanswered = 0;
    for request in (0..1000).map(|port| Version::V4.request(TCP, port)) {
        twin.send_frame(segment(request, SYN, b"").frame());
        let inside = twin.session(request).unwrap();
        if inside.src.port() % 5 < 2 {
            unanswered += u32::from(request.src.port() >= 300);
        } else {
            twin.send_frame(segment(inside.reverse(), SYN | ACK, b"").frame());
        }
    }
    assert_eq!(unanswered, 0);
}

/// As after a flood has filled the backend's SYN queue, from ports in a row.
#[test]
fn ports_at_which_the_backend_holds_a_handshake_are_passed_over_until_it_gives_up() {
    let mut twin = Plan {
        source_ports: 2000..=2099,
        ..plan(services_in(Mode::Snat, &[1]))
    }
    .start();
    let mut requests = (0..).map(|port| Version::V4.request(TCP, port));
    let mut flood = |twin: &mut Twin| {
        let insides = (requests.by_ref().take(300)).map(|it| syn(twin, Mode::Snat, it));
        Vec::from_iter(insides.filter(|inside| inside.src.port() < 2030))
    };
    let held = flood(&mut twin);
    // It sends a SYN-ACK again at one half of them, and at the other an ACK for the first SYN.
    twin.wait(1);
    for inside in held {
        let answer = match inside.src.port() % 2 {
            0 => segment(inside.reverse(), SYN | ACK, b""),
            _ => numbered(inside.reverse(), ACK, [1 << 30, 1 << 30], b""),
        };
        twin.send_frame(answer.frame());
    }
    twin.wait(5);
    assert_eq!(flood(&mut twin), []);
    twin.wait(2);
    assert!(flood(&mut twin).len() > 60);
}
