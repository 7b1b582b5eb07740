//! The kernel engine goes by action lines, and the user engine by the records. They must agree.

use twinpath_datapath::{Engine, Offline, Packet};
use twinpath_lab::require_root;
use twinpath_testkit::engines;

use super::*;

fn trackers() -> impl Iterator<Item = Tracker> {
    (MODES.map(Tracker::Balancer).into_iter()).chain([Tracker::Firewall, Tracker::Nat])
}

/// The two ends of a flow, as far as their next sequence numbers.
struct Ends {
    request: Flow,
    next: [u32; 2],
}

impl Ends {
    fn packet(&mut self, twin: &Twin, side: usize, flags: u8, length: usize) -> Vec<u8> {
        let reply = twin.session(self.request).unwrap_or(self.request).reverse();
        let (flow, data) = ([self.request, reply][side], vec![7; length]);
        let packet = match flow.protocol {
            TCP => numbered(flow, flags, [self.next[side], self.next[1 - side]], &data),
            _ => segment(flow, 0, &data),
        };
        let taken = length as u32 + u32::from(flags & (SYN | FIN) != 0);
        self.next[side] = self.next[side].wrapping_add(taken);
        packet.frame()
    }

    fn send(
        &mut self,
        twin: &mut Twin,
        side: usize,
        flags: u8,
        length: usize,
    ) -> (Verdict, Vec<u8>) {
        let frame = self.packet(twin, side, flags, length);
        twin.send_frame(frame)
    }

    fn open(&mut self, twin: &mut Twin) {
        for (side, flags) in [(CLIENT, SYN), (SERVER, SYN | ACK), (CLIENT, ACK)] {
            self.send(twin, side, flags, 0);
        }
    }
}

fn ends(tracker: Tracker, protocol: u8, port: u16) -> Ends {
    let request = Flow {
        protocol,
        ..tracker.request(V4, port)
    };
    Ends {
        request,
        next: [1000, 5000],
    }
}

/// With its keys, state and expiry, and TCP's numbers.
fn sessions(twin: &Twin) -> impl PartialEq + std::fmt::Debug + use<> {
    twin.agreed(|side| {
        let entries = side.sessions.entries(seconds(twin.now_ns));
        let entries = entries.map(|it| {
            (
                Flow::from(it.key()),
                Flow::from(it.reverse_key()),
                it.state(),
                it.expiry(),
            )
        });
        let (_, numbers) = &side.sessions.arrays_with_tcp("").unwrap()[3];
        let numbers = numbers.words().iter().map(|it| it.load(Relaxed));
        (
            Vec::from_iter(entries),
            Vec::from_iter(numbers.filter(|&it| it != 0)),
        )
    })
}

#[test]
fn random_traffic_changes_and_clock_jumps_leave_both_engines_alike() {
    require_root!();
    let mut rng = Rng::with_seed(1);
    // Two lines are too few for the flows, and 64 are plenty.
    for (tracker, lines) in trackers().flat_map(|it| [(it, 2), (it, 64)]) {
        let mut twin = tracker.start_with_lines(lines);
        let flows = (0..4).flat_map(|port| [TCP, UDP].map(|it| ends(tracker, it, port * 1000)));
        let mut flows = Vec::from_iter(flows);
        for _ in 0..sized(6000) {
            let (at, side) = (rng.usize(..flows.len()), rng.usize(..2));
            let (flow, now) = (&mut flows[at], seconds(twin.now_ns));
            let entry = |side: &Side| side.sessions.get(&flow.request.into(), now);
            match rng.u16(..1000) {
                0..40 => flow.open(&mut twin),
                40..50 => drop(flow.send(&mut twin, side, RST, 0)),
                50..60 => drop(flow.send(&mut twin, side, FIN | ACK, 0)),
                60..65 => flow.next[side] = rng.u32(..),
                65..70 => _ = twin.agreed(|it| entry(it).map(|entry| it.sessions.remove(&entry))),
                70..75 => {
                    _ = twin.agreed(|it| entry(it).map(|entry| it.sessions.release_key(&entry)))
                }
                75..77 => {
                    if let Tracker::Balancer(mode) = tracker {
                        twin.reload(services_in(mode, &[rng.u8(1..3)]));
                    }
                }
                77..78 => twin.wait([60, 130, 320, 7500][rng.usize(..4)]),
                78..100 => twin.wait(1),
                // A worker, on the kernel engine's own tables.
                100..110 => {
                    let bytes = flow.packet(&twin, side, [RST, FIN | ACK][rng.usize(..2)], 0);
                    let packet = Packet {
                        bytes,
                        missing: 0,
                        now_ns: twin.now_ns,
                    };
                    twin.agreed(|it| {
                        let worker = Offline::new(&it.dataplane, Engine::User, &it.functions);
                        engines::run(&mut worker.unwrap(), vec![packet.clone()])
                    });
                }
                _ => drop(flow.send(
                    &mut twin,
                    side,
                    [ACK, ACK | PSH][rng.usize(..2)],
                    rng.usize(..1400),
                )),
            }
            sessions(&twin);
        }
        twin.agreed(Side::counters);
    }
}

#[test]
fn a_line_serves_without_the_index_until_its_grain_is_over() {
    require_root!();
    for (tracker, protocol) in trackers().flat_map(|it| [(it, TCP), (it, UDP)]) {
        let mut twin = tracker.start_with_lines(64);
        let mut flow = ends(tracker, protocol, 1000);
        flow.open(&mut twin);
        // Direct return establishes a session by what its client goes on to send.
        for _ in 0..3 {
            flow.next[SERVER] += 100;
            flow.next[CLIENT] += BLOCK - 50;
            flow.send(&mut twin, CLIENT, ACK, 1400);
            twin.wait(1);
        }
        flow.send(&mut twin, CLIENT, ACK, 10);
        let bytes = flow.packet(&twin, CLIENT, ACK, 10);
        let expected = twin.send_frame(bytes.clone());

        let (now_ns, kernel) = (twin.now_ns, &mut twin.sides[0]);
        let (_, index) = kernel.sessions.arrays("").nth(1).unwrap();
        let mut is_looked_up = |now_ns| {
            index.words().iter().for_each(|it| it.store(0, Relaxed));
            let packet = Packet {
                bytes: bytes.clone(),
                missing: 0,
                now_ns,
            };
            let before = kernel.counters();
            let output = engines::run(&mut kernel.offline, vec![packet]).remove(0);
            output != expected || kernel.counters() != before
        };
        assert!(!is_looked_up(now_ns), "{tracker:?} {protocol}");
        assert!(
            is_looked_up(now_ns + 16 * crate::twin::SECOND_NS),
            "{tracker:?} {protocol}"
        );
    }
}

#[test]
fn a_session_lasts_its_timeout_and_at_most_a_grain_more() {
    let tracker = Tracker::Balancer(Mode::Dnat);
    let mut twin = tracker.start_with_lines(64);
    for offset in 0..16 {
        let mut flow = ends(tracker, UDP, 1000 + offset);
        flow.open(&mut twin);
        twin.wait(offset.into());
        flow.send(&mut twin, CLIENT, ACK, 10);
        twin.wait(120);
        assert!(twin.session(flow.request).is_some());
        twin.wait(16);
        assert!(twin.session(flow.request).is_none());
        twin.wait(1);
    }
}

#[test]
fn a_cpu_whose_clock_is_behind_shortens_no_session_for_long() {
    let tracker = Tracker::Balancer(Mode::Dnat);
    let mut twin = tracker.start_with_lines(64);
    for port in 1000..1016 {
        let mut flow = ends(tracker, UDP, port);
        flow.open(&mut twin);
        twin.now_ns -= crate::twin::SECOND_NS;
        flow.send(&mut twin, SERVER, ACK, 10);
        twin.wait(1);
        flow.send(&mut twin, CLIENT, ACK, 10);
        twin.wait(120);
        assert!(twin.session(flow.request).is_some());
        twin.wait(1);
    }
}
