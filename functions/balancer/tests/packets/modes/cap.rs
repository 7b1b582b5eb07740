//! A service's cap on its sessions.

use twinpath_balancer::service::Mode;

use super::*;
use crate::fairness::try_connect;
use crate::frames::*;
use crate::network::Version::V4;
use crate::twin::{TIMEOUTS, Twin};

const CAP: u16 = 40;

/// Only the first service, which is for TCP over IPv4, has the cap.
fn capped(mode: Mode, cap: Option<u16>) -> Vec<Service> {
    let mut services = services_in(mode, &[1]);
    services[0].max_sessions = cap.map(Into::into);
    services
}

fn connect(twin: &mut Twin, protocol: u8, ports: std::ops::Range<u16>) -> u16 {
    let connects = |&port: &u16| try_connect(twin, V4.request(protocol, port));
    ports.filter(connects).count() as u16
}

#[test]
fn a_service_has_no_more_sessions_than_its_cap() {
    for mode in [Mode::Dnat, Mode::Snat, Mode::Dsr] {
        let mut twin = plan(capped(mode, Some(CAP))).start();
        assert_eq!(connect(&mut twin, TCP, 0..100), CAP);
        assert_eq!(twin.drops_by_reason(), [("service_at_cap", 60)].into());
        assert_eq!(twin.session_count(), usize::from(CAP));
        assert_eq!(connect(&mut twin, UDP, 0..100), 100);
        twin.wait(TIMEOUTS.tcp + 1);
        assert_eq!(connect(&mut twin, TCP, 100..200), CAP);
    }
}

#[test]
fn a_flood_at_the_cap_keeps_no_client_out() {
    let mut twin = plan(capped(Mode::Dnat, Some(CAP))).start();
    for nth in 0..CAP {
        for port in 1000 + nth * 50..1050 + nth * 50 {
            twin.send_frame(segment(V4.request(TCP, port), SYN, b"").frame());
        }
        assert_eq!(twin.session_count(), usize::from(CAP));
        assert_eq!(connect(&mut twin, TCP, nth..nth + 1), 1);
    }
    assert!((0..CAP).all(|port| twin.session(V4.request(TCP, port)).is_some()));
    assert_eq!(twin.count("evicted_at_cap"), u64::from(CAP) * 50);
}

#[test]
fn a_reload_counts_the_sessions_that_there_are() {
    let mut twin = plan(capped(Mode::Dnat, None)).start();
    assert_eq!(connect(&mut twin, TCP, 0..30), 30);
    twin.reload(capped(Mode::Dnat, Some(CAP)));
    assert_eq!(connect(&mut twin, TCP, 100..200), CAP - 30);
    twin.reload(capped(Mode::Dnat, Some(10)));
    assert_eq!(connect(&mut twin, TCP, 200..300), 0);
    assert_eq!(twin.session_count(), usize::from(CAP));
}
