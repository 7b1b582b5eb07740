//! The life of a session: how it ages, what a reload does to it, and a table without room.

use twinpath_balancer::tables::Balancer;
use twinpath_datapath::{Dataplane, Engine, Flow, Offline, Packet, Verdict};
use twinpath_lab::require_root;

use crate::frames::*;
use crate::network::Version::V4;
use crate::network::{VERSIONS, kinds, services};
use crate::twin::{Plan, TIMEOUTS, Twin, balancing};

/// A packet with these TCP flags, from one end.
#[derive(Clone, Copy, Debug)]
enum Sent {
    Client(u8),
    Backend(u8),
}
use Sent::{Backend, Client};

const HANDSHAKE: &[Sent] = &[Client(SYN), Backend(SYN | ACK), Client(ACK)];

/// Checks that `packets` go between the client and the backend `host`.
#[track_caller]
fn exchange(twin: &mut Twin, outside: Flow, host: u8, packets: &[Sent]) {
    let v = VERSIONS[usize::from(outside.src.is_ipv6())];
    let inside = v.to_backend(outside, host);
    for &packet in packets {
        let (from, to, flags) = match packet {
            Client(flags) => (outside, inside, flags),
            Backend(flags) => (inside.reverse(), outside.reverse(), flags),
        };
        twin.translates(&segment(from, flags, b""), &segment(to, flags, b""));
    }
}

#[test]
fn a_session_ages_by_its_state() {
    let open = |then: &[Sent]| [HANDSHAKE, then].concat();
    let lives = [
        (TCP, vec![Client(SYN)], 30),
        (TCP, vec![Client(SYN), Backend(SYN | ACK), Client(SYN)], 30),
        (TCP, vec![Client(SYN), Client(ACK), Client(ACK)], 30),
        (TCP, vec![Client(SYN), Backend(RST | ACK)], 10),
        (TCP, open(&[]), TIMEOUTS.tcp),
        // Taken over in the middle, from another balancer.
        (
            TCP,
            vec![Client(ACK), Backend(ACK), Client(ACK)],
            TIMEOUTS.tcp,
        ),
        (TCP, open(&[Client(SYN), Backend(ACK)]), TIMEOUTS.tcp),
        (TCP, open(&[Client(FIN | ACK), Backend(ACK)]), 240),
        (TCP, open(&[Backend(FIN | ACK), Client(ACK)]), 240),
        (
            TCP,
            open(&[Client(FIN | ACK), Backend(FIN | ACK), Client(ACK)]),
            10,
        ),
        (TCP, open(&[Client(RST)]), 10),
        (TCP, open(&[Backend(RST)]), 10),
        (UDP, vec![Client(0), Client(0)], 30),
        (UDP, vec![Client(0), Backend(0), Client(0)], TIMEOUTS.udp),
    ];
    let mut twin = balancing(&[1]).start();
    for v in VERSIONS {
        for (protocol, packets, life) in &lives {
            let request = v.request(*protocol, 1000);
            exchange(&mut twin, request, 1, packets);
            twin.wait(*life);
            assert!(twin.session(request).is_some(), "{packets:?}");
            twin.wait(1);
            twin.passes(&data(v.to_backend(request, 1).reverse()));
            assert_eq!(twin.session_count(), 0, "{packets:?}");
        }
    }
}

#[test]
fn packets_from_either_end_keep_a_session_alive() {
    let mut twin = balancing(&[1]).start();
    for (v, protocol) in kinds() {
        let request = v.request(protocol, 1000);
        exchange(&mut twin, request, 1, HANDSHAKE);
        for packet in [Backend(ACK), Client(ACK), Backend(ACK), Backend(ACK)] {
            twin.wait(if protocol == TCP {
                TIMEOUTS.tcp
            } else {
                TIMEOUTS.udp
            });
            exchange(&mut twin, request, 1, &[packet]);
        }
    }
    assert_eq!(twin.count("sessions_opened"), 4);
}

#[test]
fn on_reload_tcp_drains_and_udp_moves() {
    let mut twin = balancing(&[1]).start();
    let (answered, unanswered, closed, new) = (1000, 1001, 1002, 1003);
    for (v, protocol) in kinds() {
        exchange(&mut twin, v.request(protocol, answered), 1, HANDSHAKE);
        exchange(
            &mut twin,
            v.request(protocol, unanswered),
            1,
            &[Client(SYN)],
        );
    }
    for v in VERSIONS {
        exchange(&mut twin, v.request(TCP, closed), 1, HANDSHAKE);
    }
    assert_eq!(twin.reload(services(&[2, 1])), 0);
    for (v, protocol) in kinds() {
        exchange(
            &mut twin,
            v.request(protocol, answered),
            1,
            &[Client(ACK), Backend(ACK)],
        );
    }

    assert_eq!(twin.reload(services(&[2])), 6);
    assert_eq!(twin.reload(services(&[2])), 0);
    for v in VERSIONS {
        // Not even a stray SYN moves a connection that is open.
        exchange(
            &mut twin,
            v.request(TCP, answered),
            1,
            &[Client(ACK), Client(SYN), Backend(ACK)],
        );
        for (protocol, port) in [
            (UDP, answered),
            (UDP, unanswered),
            (TCP, unanswered),
            (TCP, new),
        ] {
            exchange(&mut twin, v.request(protocol, port), 2, HANDSHAKE);
        }
        // A late reply of the removed backend does not show the client its address.
        let moved = v.request(UDP, answered);
        twin.translates(
            &data(v.to_backend(moved, 1).reverse()),
            &data(moved.reverse()),
        );
        exchange(&mut twin, moved, 2, &[Client(ACK)]);

        // A port that is used again begins a connection of its own, with a whole life.
        let reused = v.request(TCP, closed);
        exchange(
            &mut twin,
            reused,
            1,
            &[Client(FIN | ACK), Backend(FIN | ACK), Client(ACK)],
        );
        exchange(&mut twin, reused, 2, HANDSHAKE);
        twin.passes(&data(v.to_backend(reused, 1).reverse()));
    }
    twin.wait(TIMEOUTS.tcp);
    for v in VERSIONS {
        exchange(&mut twin, v.request(TCP, closed), 2, &[Backend(ACK)]);
    }
}

const CAPACITY: u16 = 50;

fn small_table() -> Twin {
    Plan {
        max_sessions: CAPACITY.into(),
        ..balancing(&[1])
    }
    .start()
}

fn evicted(twin: &Twin) -> u64 {
    twin.agreed(|side| side.sessions.evicted())
}

#[test]
fn a_table_holds_its_capacity_then_refuses_until_sessions_expire() {
    let mut twin = small_table();
    for (round, (v, protocol)) in (1..).zip(kinds()) {
        let request = |nth| v.request(protocol, 1000 * round + nth);
        for nth in 0..CAPACITY {
            exchange(&mut twin, request(nth), 1, HANDSHAKE);
        }
        for nth in CAPACITY..2 * CAPACITY {
            twin.drops(&segment(request(nth), SYN, b""), "table_full");
        }
        for nth in 0..CAPACITY {
            exchange(&mut twin, request(nth), 1, &[Backend(ACK)]);
        }
        assert_eq!(twin.session_count(), usize::from(CAPACITY));
        twin.wait(TIMEOUTS.tcp + 1);
    }
    assert_eq!(evicted(&twin), 0);
}

#[test]
fn a_flood_displaces_only_sessions_that_are_not_established() {
    let mut twin = small_table();
    let established = CAPACITY - 5;
    for port in 0..established {
        exchange(&mut twin, V4.request(TCP, port), 1, HANDSHAKE);
    }
    for port in 1000..1500 {
        exchange(
            &mut twin,
            V4.request(TCP, port),
            1,
            &[Client(SYN), Backend(SYN | ACK)],
        );
        twin.wait((port % 100 == 0).into());
    }
    assert_eq!(
        (evicted(&twin), twin.session_count()),
        (495, CAPACITY.into())
    );
    // Real clients still get in, until they have all of the room.
    for port in established..CAPACITY {
        exchange(&mut twin, V4.request(TCP, port), 1, HANDSHAKE);
    }
    twin.drops(&segment(V4.request(TCP, 2000), SYN, b""), "table_full");
    for port in 0..CAPACITY {
        exchange(&mut twin, V4.request(TCP, port), 1, &[Backend(ACK)]);
    }
    // A closed connection gives way too.
    exchange(&mut twin, V4.request(TCP, 0), 1, &[Client(RST)]);
    exchange(&mut twin, V4.request(TCP, 2000), 1, HANDSHAKE);
    assert_eq!(twin.session(V4.request(TCP, 0)), None);
}

#[test]
fn sessions_and_fragments_begun_in_one_engine_go_on_in_the_other() {
    require_root!();
    let dataplane = Dataplane::offline(Engine::Kernel).unwrap();
    let sessions = dataplane.session_table(100).unwrap();
    // Each engine would choose a backend of its own, so only the session can make them agree.
    let mut engines = [(Engine::Kernel, 1), (Engine::User, 2)].map(|(engine, host)| {
        let balancer =
            Balancer::compile(&dataplane, &services(&[host]), TIMEOUTS, sessions.clone());
        Offline::new(&dataplane, engine, &[balancer.unwrap().instance().clone()]).unwrap()
    });
    for first in [0, 1] {
        for (v, protocol) in kinds() {
            let outside = v.request(protocol, 1000 + first as u16);
            let inside = v.to_backend(outside, 1 + first as u8);
            let packets = |forth: Flow, back: Flow| {
                let mut packets = vec![data(forth), data(back.reverse()), data(back.reverse())];
                packets.extend(of_length(forth, 300).fragments(7, 96));
                packets
            };
            let pairs = packets(outside, inside)
                .into_iter()
                .zip(packets(inside, outside));
            for (turn, (input, output)) in (first..).zip(pairs) {
                let mut packet = [Packet::from(input.frame())];
                assert_eq!(
                    engines[turn % 2].run(&mut packet).unwrap(),
                    [Verdict::Bounce]
                );
                assert_eq!(packet[0].bytes, output.frame());
            }
        }
    }
    assert_eq!(sessions.entries(0).count(), 8);
}
