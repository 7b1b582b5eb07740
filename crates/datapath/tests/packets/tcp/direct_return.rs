//! Forged segments under direct return, where no reply tells them from true ones.

use super::*;

#[test]
fn a_table_full_of_forged_connections_keeps_nobody_from_direct_return() {
    let mut twin = Plan {
        max_sessions: 20,
        ..Plan::of([Stage::Balancer(services_in(Mode::Dsr, &[1]))])
    }
    .start();
    for port in 0..30 {
        for (flags, numbers) in [(SYN, [0, 0]), (ACK, [1, 1]), (ACK, [1, 2])] {
            let packet = numbered(V4.request(TCP, port), flags, numbers, b"");
            let (verdict, frame) = twin.send_frame(packet.frame());
            assert_eq!(verdict, Verdict::Bounce);
            assert_eq!(frame.len(), packet.frame().len() + 20);
        }
    }
    assert_eq!(twin.count("wrapped_without_session"), 30);
}

/// The last byte of the backend's address, for which direct return wraps a segment of the client's.
fn wrapped_for(c: &mut Connection<'_>, flags: u8, numbers: [u32; 2]) -> u8 {
    let packet = numbered(c.request, flags, numbers, b"");
    let (verdict, frame) = c.twin.send_frame(packet.frame());
    assert_eq!(verdict, Verdict::Bounce);
    frame[L3 + frame.len() - packet.frame().len() - 1]
}

#[test]
fn forged_syns_take_no_connection_from_its_backend_under_direct_return() {
    let backends = |hosts| services_in(Mode::Dsr, hosts);
    with(&[Tracker::Balancer(Mode::Dsr)], 4, |c, rng| {
        for half_closed in [false, true] {
            c.twin.wait(TIMEOUTS.tcp + 1);
            c.twin.reload(backends(&[1]));
            c.open(c.next);
            if half_closed {
                c.send(CLIENT, FIN | ACK, 0);
            }
            c.twin.reload(backends(&[2]));
            let forged = rng.u32(..);
            wrapped_for(c, SYN, [forged, 0]);
            c.twin.wait(1);
            assert_eq!(wrapped_for(c, SYN, [forged, 0]), 2);
            c.twin.reload(backends(&[2, 3]));
            for ack in 1..4 {
                assert_eq!(wrapped_for(c, ACK, [forged.wrapping_add(1), ack]), 2);
                assert_eq!(wrapped_for(c, ACK, c.next), 1);
                c.skip(CLIENT, BLOCK);
            }
            assert_eq!(c.state(), SESSION_ESTABLISHED);
            c.twin.wait(TIMEOUTS.tcp + 1);
            assert_eq!(wrapped_for(c, ACK, c.next), 1);
            c.next = [rng.u32(..), rng.u32(..)];
        }
    });
}

#[test]
fn a_true_successor_keeps_its_backend_as_it_passes_the_old_numbers() {
    with(&[Tracker::Balancer(Mode::Dsr)], 2, |c, rng| {
        c.twin.reload(services_in(Mode::Dsr, &[1]));
        c.open(c.next);
        c.send(CLIENT, FIN | ACK, 0);
        c.twin.reload(services_in(Mode::Dsr, &[2]));
        c.open([c.next[CLIENT].wrapping_sub(5 * BLOCK), rng.u32(..)]);
        for _ in 0..10 {
            c.transfer(CLIENT, 1);
            assert_eq!(wrapped_for(c, ACK, c.next), 2);
        }
    });
}

#[test]
fn a_forged_exchange_makes_no_session_permanent_under_direct_return() {
    for cap in [None, Some(10)] {
        let mut services = services_in(Mode::Dsr, &[1]);
        services[0].max_sessions = cap;
        let plan = Plan::of([Stage::Balancer(services)]);
        let mut twin = Plan {
            max_sessions: 20,
            ..plan
        }
        .start();
        let connect = |twin: &mut Twin, ports: std::ops::Range<u16>| {
            for port in ports.clone() {
                for (flags, numbers) in [(SYN, [0, 0]), (ACK, [1, 1]), (ACK, [1, 2])] {
                    twin.send_frame(numbered(V4.request(TCP, port), flags, numbers, b"").frame());
                }
            }
            let has_session = |&port: &u16| twin.session(V4.request(TCP, port)).is_some();
            ports.filter(has_session).count()
        };
        let room = connect(&mut twin, 0..30);
        assert_eq!(room, cap.unwrap_or(20) as usize);
        twin.wait(230);
        assert_eq!(connect(&mut twin, 100..110), 0);
        twin.wait(20);
        assert_eq!(connect(&mut twin, 200..230), room);
    }
}
