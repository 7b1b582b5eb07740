//! TCP's sequence numbers, in every function that tracks connections.

mod action_lines;
mod direct_return;

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::Relaxed;

use fastrand::Rng;
use twinpath_balancer::service::Mode;
use twinpath_datapath::layout::{
    SESSION_ASSURED, SESSION_CLOSED, SESSION_ESTABLISHED, SESSION_FORWARD_DONE,
};
use twinpath_datapath::{Flow, Inserted, PinnedState, Verdict, seconds};
use twinpath_nat::tables::{Nat, Tables};

use crate::frames::*;
use crate::modes::services_in;
use crate::network::Version::V4;
use crate::network::{BACKENDS, CLIENTS, VERSIONS, Version};
use crate::twin::{Plan, Side, Stage, TIMEOUTS, Twin, sized};

const CLIENT: usize = 0;
const SERVER: usize = 1;
const BLOCK: u32 = 1 << 16;
const MODES: [Mode; 3] = [Mode::Dnat, Mode::Snat, Mode::Dsr];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Tracker {
    Balancer(Mode),
    Firewall,
    Nat,
}

impl Tracker {
    fn start(self) -> Twin {
        self.start_with_lines(0)
    }

    fn start_with_lines(self, action_lines: usize) -> Twin {
        let start = |chain: Vec<Stage>| {
            Plan {
                action_lines,
                ..Plan::of(chain)
            }
            .start()
        };
        match self {
            Self::Balancer(mode) => start(vec![Stage::Balancer(services_in(mode, &[1]))]),
            Self::Firewall => {
                let clients = VERSIONS.map(|v| format!("allow from {}", v.network(CLIENTS)));
                let lines = ["allow established", &clients[0], &clients[1], "drop"];
                start(vec![Stage::Firewall(
                    lines.map(|it| it.parse().unwrap()).into(),
                )])
            }
            Self::Nat => {
                let mut twin = start(Vec::new());
                twin.set_chain(|side| {
                    let mut tables = Tables::new(&side.dataplane, 4096).unwrap();
                    tables.sessions = side.sessions.clone();
                    let nat = Nat::compile(&side.dataplane, crate::nat::settings(), &[], tables);
                    let nat = nat.unwrap();
                    nat.set_host(&BTreeSet::new(), &BTreeSet::new());
                    vec![nat.instance().clone()]
                });
                twin
            }
        }
    }

    fn request(self, v: Version, port: u16) -> Flow {
        match self {
            Self::Nat => flow(TCP, (V4.host(BACKENDS, 1), port), (V4.host(CLIENTS, 1), 80)),
            _ => v.request(TCP, port),
        }
    }
}

/// Both ends of a connection through a tracker.
struct Connection<'a> {
    twin: &'a mut Twin,
    request: Flow,
    /// The server's segments pass the tracker.
    two_way: bool,
    /// The next number of each end.
    next: [u32; 2],
}

impl Connection<'_> {
    /// Checks too that it is forwarded.
    #[track_caller]
    fn inject(&mut self, side: usize, flags: u8, numbers: [u32; 2], length: usize) {
        let flow = match side {
            CLIENT => self.request,
            _ if self.two_way => self.seen().reverse(),
            _ => return,
        };
        let packet = numbered(flow, flags, numbers, &vec![7; length]);
        assert_ne!(self.twin.send_frame(packet.frame()).0, Verdict::Drop);
    }

    #[track_caller]
    fn send(&mut self, side: usize, flags: u8, length: usize) {
        self.inject(side, flags, [self.next[side], self.next[1 - side]], length);
        self.skip(side, length as u32 + u32::from(flags & (SYN | FIN) != 0));
    }

    /// As if the tracker did not see so many bytes.
    fn skip(&mut self, side: usize, bytes: u32) {
        self.next[side] = self.next[side].wrapping_add(bytes);
    }

    /// Of these, it sends only the segments that reach into another block: no other is checked.
    fn transfer(&mut self, side: usize, blocks: u32) {
        for _ in 0..blocks {
            self.skip(side, (BLOCK - 100).wrapping_sub(self.next[side]) % BLOCK);
            self.send(side, ACK, 1000);
        }
        self.skip(side, (BLOCK - self.next[side] % BLOCK) * 3 / 4);
        self.send(1 - side, ACK, 0);
    }

    /// A handshake, a request and its answer.
    fn open(&mut self, first: [u32; 2]) {
        self.next = first;
        self.send(CLIENT, SYN, 0);
        self.send(SERVER, SYN | ACK, 0);
        self.send(CLIENT, ACK, 100);
        self.send(SERVER, ACK, 100);
        self.send(CLIENT, ACK, 0);
        assert_eq!(self.state(), SESSION_ESTABLISHED);
    }

    fn sides(&self) -> std::ops::RangeInclusive<usize> {
        CLIENT..=usize::from(self.two_way)
    }

    #[track_caller]
    fn seen(&self) -> Flow {
        self.twin.session(self.request).expect("a session")
    }

    /// Its state, and the seconds that it has left.
    fn look(&self) -> Option<(u32, u32)> {
        let now = seconds(self.twin.now_ns);
        let entry = |side: &Side| side.sessions.get(&self.request.into(), now);
        (self.twin).agreed(|side| entry(side).map(|it| (it.state(), it.expiry() - now - 1)))
    }

    #[track_caller]
    fn state(&self) -> u32 {
        self.look().expect("a session").0
    }

    #[track_caller]
    fn left(&self) -> u32 {
        self.look().expect("a session").1
    }

    #[track_caller]
    fn assert_closed(&self) {
        assert_eq!(
            self.state() & (SESSION_CLOSED | SESSION_ASSURED),
            SESSION_CLOSED
        );
    }
}

/// Runs `test` on connections from ports of their own, which begin at random numbers or just before
/// those wrap.
fn with(trackers: &[Tracker], rounds: u16, test: impl Fn(&mut Connection<'_>, &mut Rng)) {
    for &tracker in trackers {
        let (mut twin, mut rng) = (tracker.start(), Rng::with_seed(1));
        for round in 0..rounds {
            println!("{tracker:?}, round {round}");
            let mut connection = Connection {
                twin: &mut twin,
                request: tracker.request(VERSIONS[usize::from(round % 2)], 1000 + round),
                two_way: tracker != Tracker::Balancer(Mode::Dsr),
                next: match round {
                    2 | 3 => [u32::MAX - 50; 2],
                    _ => [rng.u32(..), rng.u32(..)],
                },
            };
            test(&mut connection, &mut rng);
        }
    }
}

fn everywhere(test: impl Fn(&mut Connection<'_>, &mut Rng)) {
    with(&MODES.map(Tracker::Balancer), 4, &test);
    with(&[Tracker::Firewall, Tracker::Nat], 4, &test);
}

#[test]
fn blind_segments_neither_end_a_session_nor_renew_it() {
    everywhere(|c, rng| {
        c.open(c.next);
        let (seen, life) = (c.seen(), c.left());
        for blocks in [0, 3] {
            c.transfer(CLIENT, blocks);
            c.transfer(SERVER, blocks);
            c.twin.wait(200);
            for side in c.sides() {
                for flags in [RST, RST | ACK, FIN | ACK, SYN, SYN | ACK, ACK] {
                    for _ in 0..sized(20) {
                        c.inject(side, flags, [rng.u32(..), rng.u32(..)], 0);
                    }
                }
                for miss in [100_000, 100_000u32.wrapping_neg()] {
                    let numbers = [c.next[side].wrapping_add(miss), c.next[1 - side]];
                    c.inject(side, RST, numbers, 0);
                    c.inject(side, SYN, numbers, 0);
                    c.inject(side, FIN | ACK, numbers, 0);
                }
            }
            assert_eq!(c.look(), Some((SESSION_ESTABLISHED, life - 200)));
            c.send(CLIENT, ACK, 0);
            assert_eq!((c.seen(), c.left()), (seen, life));
        }
    });
}

#[test]
fn a_stale_reset_does_not_end_a_connection_at_rest() {
    everywhere(|c, _| {
        for side in c.sides() {
            c.open([10_000, 20_000]);
            for _ in 0..8 {
                c.send(side, ACK, 500);
                c.send(side, ACK | PSH, 500);
                c.send(1 - side, ACK, 0);
            }
            // A stray from another block moves nothing.
            c.inject(side, ACK | PSH, [c.next[side] + BLOCK, 0], 10);
            for behind in [1, 500, 5000, 8000, 8100] {
                c.inject(side, RST, [c.next[side] - behind, 0], 0);
                assert_eq!(c.state(), SESSION_ESTABLISHED);
            }
            c.send(side, RST, 0);
            c.assert_closed();
        }
    });
}

#[test]
fn the_answer_to_a_stray_does_not_make_it_true() {
    everywhere(|c, _| {
        c.open(c.next);
        for (flags, miss) in [
            (ACK, 1 << 24),
            (SYN, 0u32.wrapping_sub(10)),
            (FIN | ACK, 1 << 20),
        ] {
            let stray = c.next[CLIENT].wrapping_add(miss);
            c.inject(CLIENT, flags, [stray, 12345], 0);
            c.send(SERVER, ACK, 0);
            c.inject(CLIENT, RST, [stray, 0], 0);
            assert_eq!(c.state(), SESSION_ESTABLISHED);
        }
    });
}

#[test]
fn blind_segments_neither_complete_a_handshake_nor_end_it() {
    everywhere(|c, rng| {
        c.send(CLIENT, SYN, 0);
        for flags in [RST, RST | ACK, SYN | ACK, ACK] {
            c.inject(SERVER, flags, [0, rng.u32(..)], 0);
        }
        assert_eq!(c.state(), 0);
        c.send(SERVER, SYN | ACK, 0);
        // Whoever forged the SYN knows its number.
        let guess = rng.u32(..);
        for _ in 0..sized(50) {
            let guess = if c.two_way { rng.u32(..) } else { guess };
            c.inject(CLIENT, ACK, [c.next[CLIENT], guess], 0);
            c.inject(CLIENT, RST, [rng.u32(..), 0], 0);
        }
        assert_eq!(c.state() & (SESSION_ASSURED | SESSION_CLOSED), 0);
        assert!(c.left() <= 240);
        c.send(CLIENT, ACK, 0);
        c.transfer(SERVER, 1);
        assert_eq!(c.state(), SESSION_ESTABLISHED);
    });
}

#[test]
fn true_segments_close_a_session_after_any_transfer() {
    everywhere(|c, rng| {
        for blocks in [0, 1, sized(600) as u32] {
            for side in c.sides() {
                c.open([rng.u32(..), rng.u32(..)]);
                c.transfer(rng.usize(..2), blocks);
                if !c.two_way {
                    c.send(CLIENT, ACK | PSH, 10);
                }
                c.send(side, RST, 0);
                c.assert_closed();
            }
            c.open([rng.u32(..), rng.u32(..)]);
            c.transfer(CLIENT, blocks);
            c.transfer(SERVER, blocks);
            c.send(CLIENT, FIN | ACK, 10);
            assert_eq!(c.state() & SESSION_CLOSED, SESSION_FORWARD_DONE);
            if c.two_way {
                c.inject(CLIENT, SYN, [rng.u32(..), 0], 0);
                c.transfer(SERVER, 2);
                c.send(SERVER, FIN | ACK, 0);
                c.send(CLIENT, ACK, 0);
                c.assert_closed();
            }
        }
    });
}

#[test]
fn a_refusal_closes_a_session() {
    with(&[Tracker::Balancer(Mode::Dnat), Tracker::Nat], 4, |c, _| {
        c.send(CLIENT, SYN, 0);
        c.inject(SERVER, RST | ACK, [0, c.next[CLIENT]], 0);
        c.assert_closed();
    });
}

#[test]
fn a_reset_that_its_receiver_challenges_is_undone() {
    everywhere(|c, _| {
        c.open([1000, 2000]);
        let life = c.left();
        for goes_on in c.sides() {
            c.inject(CLIENT, RST, [c.next[CLIENT] + 500, 0], 0);
            // Under direct return no challenge would be seen.
            assert_eq!(c.state() == SESSION_ESTABLISHED, !c.two_way);
            c.send(goes_on, ACK, 0);
            assert_eq!(c.look(), Some((SESSION_ESTABLISHED, life)));
        }
        // What was on its way when a true one was sent is no challenge.
        c.send(CLIENT, ACK | PSH, 10);
        c.send(CLIENT, RST, 0);
        c.send(SERVER, ACK, 100);
        c.assert_closed();
    });
}

#[test]
fn a_connection_is_followed_across_what_passed_elsewhere() {
    let trackers = [
        Tracker::Balancer(Mode::Dnat),
        Tracker::Firewall,
        Tracker::Nat,
    ];
    with(&trackers, 4, |c, rng| {
        c.open(c.next);
        let life = c.left();
        for first in [CLIENT, SERVER] {
            c.twin.wait(200);
            c.skip(CLIENT, rng.u32(1 << 28..1 << 31));
            c.skip(SERVER, rng.u32(1 << 28..1 << 31));
            c.send(first, ACK, 100);
            assert_eq!(c.left(), life - 200);
            c.send(1 - first, ACK, 0);
            assert_eq!(c.left(), life);
        }
        // This FIN overtakes a block of data.
        c.skip(CLIENT, BLOCK);
        c.send(CLIENT, FIN | ACK, 0);
        assert_eq!(c.state(), SESSION_ESTABLISHED);
        c.send(SERVER, ACK, 0);
        c.send(SERVER, FIN | ACK, 0);
        c.assert_closed();

        // Both ends forget a connection, and begin another.
        c.open([rng.u32(..), rng.u32(..)]);
        c.open([rng.u32(..), rng.u32(..)]);
        c.send(SERVER, RST, 0);
        c.assert_closed();
    });
}

#[test]
fn a_handshake_that_comes_again_changes_nothing() {
    everywhere(|c, _| {
        let first = c.next;
        c.open(first);
        c.inject(CLIENT, SYN, first, 0);
        c.inject(SERVER, SYN | ACK, [first[1], first[0].wrapping_add(1)], 0);
        assert_eq!(c.state(), SESSION_ESTABLISHED);
    });
}

#[test]
fn the_usual_segment_leaves_the_numbers_alone() {
    everywhere(|c, _| {
        c.open([1000, 2000]);
        let numbers = |c: &Connection<'_>| {
            c.twin.agreed(|side| {
                let mut pinned = PinnedState::default();
                pinned.put_table("t", &side.sessions);
                let words = pinned.array("t/tcp").unwrap().words();
                Vec::from_iter(words.iter().map(|it| it.load(Relaxed)))
            })
        };
        let before = numbers(c);
        for side in [CLIENT, SERVER].repeat(60) {
            c.send(side, ACK, 1000);
        }
        assert!(numbers(c) == before);
        (0..5).for_each(|_| c.send(CLIENT, ACK, 1000));
        assert!(numbers(c) != before);
    });
}

/// Its record is as a release without sequence numbers leaves it.
#[test]
fn a_session_without_numbers_goes_on_and_learns_them() {
    everywhere(|c, rng| {
        c.open([rng.u32(..), rng.u32(..)]);
        let (now, life) = (seconds(c.twin.now_ns), c.left());
        c.twin.agreed(|side| {
            let old = side.sessions.get(&c.request.into(), now).unwrap();
            assert!(side.sessions.remove(&old));
            let keys = [old.key(), old.reverse_key()];
            let inserted = side.sessions.insert(keys, old.state(), old.expiry(), now);
            assert_eq!(inserted, Inserted::Yes);
        });
        c.skip(CLIENT, rng.u32(..));
        c.skip(SERVER, rng.u32(..));
        c.twin.wait(200);
        for flags in [RST, SYN] {
            c.inject(CLIENT, flags, [rng.u32(..), 0], 0);
        }
        assert_eq!(c.look(), Some((SESSION_ESTABLISHED, life - 200)));
        c.send(CLIENT, ACK, 10);
        assert_eq!(c.left(), life);
        c.send(CLIENT, RST, 0);
        c.assert_closed();
    });
}

#[test]
fn a_table_of_another_size_gets_the_numbers_too() {
    with(&[Tracker::Balancer(Mode::Dnat)], 1, |c, _| {
        c.open(c.next);
        for side in &mut c.twin.sides {
            let new = side.dataplane.session_table(100).unwrap();
            new.arrays_with_tcp("").unwrap();
            assert_eq!(new.catch_up_with(&side.sessions, 0), 0);
            side.sessions = new;
        }
        c.twin.reload(services_in(Mode::Dnat, &[1]));
        c.send(SERVER, RST, 0);
        c.assert_closed();
    });
}

#[test]
fn a_syn_that_a_removed_backend_does_not_answer_goes_to_another() {
    for mode in MODES {
        with(&[Tracker::Balancer(mode)], 2, |c, rng| {
            c.twin.reload(services_in(mode, &[1]));
            c.open(c.next);
            let (old, syn) = (c.seen().dst, [rng.u32(..), 0]);
            let ask = |c: &mut Connection<'_>| {
                c.inject(CLIENT, SYN, syn, 0);
                c.inject(CLIENT, SYN, syn, 0);
                c.twin.wait(1);
                c.seen().dst
            };
            // While it is a backend, and then while the connection shows life, it keeps the session.
            c.twin.reload(services_in(mode, &[1, 2]));
            assert_eq!([ask(c), ask(c)], [old; 2]);
            c.twin.reload(services_in(mode, &[2]));
            for _ in 0..3 {
                c.send(*c.sides().end(), ACK, 0);
                assert_eq!(ask(c), old);
            }
            assert_ne!(ask(c), old);
            c.open([syn[0], rng.u32(..)]);
        });
    }
}
