//! A client at a backend's own address, from a port that has a session through the service.

use twinpath_balancer::tables::Timeouts;
use twinpath_datapath::Flow;

use super::*;
use crate::frames::*;
use crate::twin::{Twin, balancing};

/// Checks a handshake of `outside`, which the backend sees as `inside`.
#[track_caller]
fn shake_hands(twin: &mut Twin, outside: Flow, inside: Flow) {
    for (from, to, flags) in [
        (outside, inside, SYN),
        (inside.reverse(), outside.reverse(), SYN | ACK),
        (outside, inside, ACK),
    ] {
        twin.translates(&segment(from, flags, b""), &segment(to, flags, b""));
    }
}

#[test]
fn each_flow_is_answered_from_the_address_that_it_went_to() {
    let mut twin = balancing(&[1]).start();
    for (v, protocol) in kinds() {
        let request = v.request(protocol, 1000);
        let visit = v.to_backend(request, 1);
        shake_hands(&mut twin, request, visit);
        twin.passes(&segment(
            v.to_backend(v.request(protocol, 1001), 1),
            SYN,
            b"",
        ));

        twin.send_frame(segment(visit, SYN, b"").frame());
        let shown = twin.session(visit).unwrap();
        assert_eq!((shown.src.ip(), shown.dst), (visit.src.ip(), visit.dst));
        assert_ne!(shown.src.port(), visit.src.port());
        shake_hands(&mut twin, visit, shown);
        twin.translates(&data(visit.reverse()), &data(request.reverse()));

        // It is no flow of a removed backend.
        assert_eq!(twin.reload(services(&[1])), 0);
        twin.translates(&data(visit), &data(shown));
    }
}

#[test]
fn a_visit_that_came_first_keeps_its_port_and_its_replies() {
    let mut twin = balancing(&[1]).start();
    for (v, protocol) in kinds() {
        let [request, later] = [1000, 1001].map(|port| v.request(protocol, port));
        let [visit, ended] = [request, later].map(|it| v.to_backend(it, 1));
        twin.passes(&data(ended));
        twin.wait(Timeouts::default().tcp + 2);
        twin.passes(&data(visit));
        twin.reload(services(&[1]));
        twin.wait(100);

        twin.send_frame(segment(request, SYN, b"").frame());
        let shown = twin.session(request).unwrap();
        assert_ne!(shown.src.port(), visit.src.port());
        shake_hands(&mut twin, request, shown);
        twin.passes(&data(visit));
        twin.passes(&data(visit.reverse()));
        shake_hands(&mut twin, later, ended);
    }
}

#[test]
fn so_it_is_at_a_backend_that_has_been_removed() {
    let mut twin = balancing(&[1]).start();
    let request = Version::V4.request(UDP, 1000);
    let visit = Version::V4.to_backend(request, 1);
    shake_hands(&mut twin, request, visit);
    twin.reload(services(&[2]));
    twin.send_frame(data(visit).frame());
    let shown = twin.session(visit).unwrap();
    twin.translates(&data(shown.reverse()), &data(visit.reverse()));
}
