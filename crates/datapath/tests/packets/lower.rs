//! A device beneath a bond and its VLANs: which chain a frame meets, and with which tag it leaves.

use twinpath_basic::MacswapAction;
use twinpath_datapath::lower::{Arrival, LowerTables, Member, Tag};
use twinpath_datapath::{
    Dataplane, Engine, Flow, FunctionInstance, Memory, Offline, Packet, Verdict,
};
use twinpath_firewall::tables as firewall;
use twinpath_rules::rule::Action;

use crate::frames::*;
use crate::network::Version::V4;
use crate::network::*;

/// Port 0, with a firewall and `router`.
const FRONT: Tag = Tag {
    id: 7,
    service: false,
};
/// Port 1, with `macswap`.
const BACK: Tag = Tag {
    id: 4094,
    service: true,
};
/// Port 2 is the device without a tag, and drops all IP.
const UNTAGGED: u16 = 2;
const BLOCKED: u16 = 9;

struct Rig {
    engine: Engine,
    dataplane: Dataplane,
    offline: Offline,
    egress: FunctionInstance,
}

/// Frames arrive at lower device 0.
fn member(lower: u16) -> Member {
    Member {
        lower,
        ifindex: 200 + u32::from(lower),
        takes_xdp_frames: true,
    }
}

impl Rig {
    fn new(engine: Engine) -> Self {
        let mut dataplane = Dataplane::repeatable(Memory::Shared, PORTS.into(), 1).unwrap();
        dataplane.add_lowers().unwrap();
        let dropping = |rule: &str| {
            let rules = [rule.parse().unwrap()];
            let firewall = firewall::compile_with(&dataplane, Action::Allow, &rules, None);
            firewall.unwrap().instance().clone()
        };
        let chains = [
            vec![
                dropping(&format!("drop udp to any port {BLOCKED}")),
                twinpath_basic::router(&dataplane).unwrap(),
            ],
            vec![twinpath_basic::macswap(&dataplane, MacswapAction::Tx).unwrap()],
            vec![dropping("drop")],
        ];
        let (egress, _) = routed(&dataplane, |port| port.has_vlans = true, |_| ());
        let rig = Self {
            offline: Offline::on_lower(&dataplane, engine, &chains, &egress).unwrap(),
            engine,
            dataplane,
            egress,
        };
        rig.arrive(false, false);
        rig.lowers().set_exit(0, Some(FRONT), true, &[member(0)]);
        rig.lowers().set_exit(1, Some(BACK), true, &[member(1)]);
        rig
    }

    fn lowers(&self) -> &LowerTables {
        self.dataplane.lowers().unwrap()
    }

    fn arrive(&self, with_untagged: bool, standby: bool) {
        let all = [(0, Some(FRONT)), (1, Some(BACK)), (UNTAGGED, None)];
        let all = all.map(|(interface, tag)| Arrival {
            interface,
            tag,
            standby,
        });
        let count = 2 + usize::from(with_untagged);
        self.lowers().set_arrivals(0, &all[..count]);
    }

    fn run(&mut self, frames: &[Vec<u8>]) -> Vec<(Verdict, Vec<u8>)> {
        let mut packets: Vec<_> = frames.iter().cloned().map(Packet::from).collect();
        let verdicts = self.offline.run(&mut packets).unwrap();
        let frames = packets.into_iter().map(|packet| packet.bytes);
        verdicts.into_iter().zip(frames).collect()
    }

    #[track_caller]
    fn expect(&mut self, frame: &[u8], verdict: Verdict, becomes: &[u8]) {
        let (given, bytes) = self.run(&[frame.to_vec()]).remove(0);
        assert_eq!(given, verdict, "{:?}", self.engine);
        if verdict != Verdict::Drop {
            assert_eq!(bytes, becomes, "{:?}", self.engine);
        }
    }

    /// The packets that each interface has counted.
    fn counted(&self) -> [u64; 3] {
        let totals = [0, 1, 2].map(|port| self.dataplane.totals(port, self.engine));
        totals.map(|it| it.dropped + it.passed + it.forwarded)
    }

    fn slow(&self, reason: &str) -> u64 {
        let counters = self.egress.counters(0);
        counters.iter().find(|it| it.name == reason).unwrap().value
    }
}

fn in_both_engines(test: impl Fn(Rig)) {
    if twinpath_lab::skip::have_root() {
        test(Rig::new(Engine::Kernel));
        test(Rig::new(Engine::User));
    }
}

fn with(tag: [u8; 4], frame: &[u8]) -> Vec<u8> {
    [&frame[..12], &tag, &frame[12..]].concat()
}

fn tagged(tag: Tag, ip: &Ip) -> Vec<u8> {
    with(tag.bytes(), &ip.frame())
}

fn toward(v: Version, network: u8, port: u16) -> Flow {
    flow(UDP, (v.host(CLIENTS, 1), 1000), (v.host(network, 5), port))
}

fn sent(ip: &Ip, port: u16, network: u8) -> Ip {
    ip.with(|ip| (ip.macs, ip.ttl) = ([mac(network, 5), port_mac(port)], ip.ttl - 1))
}

fn swapped(frame: &[u8]) -> Vec<u8> {
    [&frame[6..12], &frame[..6], &frame[12..]].concat()
}

#[test]
fn a_batch_of_many_vlans_meets_each_one_s_chain_and_leaves_with_the_right_tags() {
    assert_eq!(BACK.bytes(), [0x88, 0xa8, 0x0f, 0xfe]);
    in_both_engines(|mut rig| {
        let mut cases = Vec::new();
        for v in VERSIONS {
            let [across, back, blocked, unrouted] = [
                toward(v, BACKENDS, 53),
                toward(v, CLIENTS, 53),
                toward(v, BACKENDS, BLOCKED),
                toward(v, NO_ROUTE, 53),
            ]
            .map(data);
            // With a priority, which stays.
            let urgent = with([0x81, 0, 0xa0, 7], &unrouted.frame());
            let others = [[0x81, 0, 0, 8], [0x88, 0xa8, 0, 7], [0x81, 0, 0, 0]];
            let others = others.map(|tag| with(tag, &blocked.frame()));
            cases.extend([
                (
                    tagged(FRONT, &across),
                    Verdict::Redirect,
                    tagged(BACK, &sent(&across, 1, BACKENDS)),
                ),
                (
                    tagged(BACK, &blocked),
                    Verdict::Bounce,
                    swapped(&tagged(BACK, &blocked)),
                ),
                (
                    tagged(FRONT, &back),
                    Verdict::Bounce,
                    tagged(FRONT, &sent(&back, 0, CLIENTS)),
                ),
                (blocked.frame(), Verdict::Linux, blocked.frame()),
                (tagged(FRONT, &blocked), Verdict::Drop, Vec::new()),
                (urgent.clone(), Verdict::Linux, urgent),
            ]);
            cases.extend(others.map(|frame| (frame.clone(), Verdict::Linux, frame)));
        }
        // Several full batches, in which no frame has its neighbour's interface.
        let cases: Vec<_> = cases.iter().cycle().take(10 * cases.len()).collect();
        let frames: Vec<_> = cases.iter().map(|case| case.0.clone()).collect();
        for ((verdict, bytes), case) in rig.run(&frames).into_iter().zip(cases) {
            assert_eq!(verdict, case.1, "{:?}: {:x?}", rig.engine, case.0);
            assert!(verdict == Verdict::Drop || bytes == case.2, "{bytes:x?}");
        }
        assert_eq!(rig.counted(), [80, 20, 0]);
    });
}

#[test]
fn an_icmp_error_goes_back_in_its_vlan_and_a_plain_port_gets_no_tag() {
    in_both_engines(|mut rig| {
        let last = data(toward(V4, BACKENDS, 53)).with(|ip| ip.ttl = 1);
        let answer = error(Problem::TimeExceeded, V4.host(CLIENTS, OWN), &last, 548)
            .with(|ip| (ip.macs, ip.traffic_class) = ([last.macs[1], last.macs[0]], 0xc0));
        let (last, answer) = (tagged(FRONT, &last), tagged(FRONT, &answer));
        rig.expect(&last, Verdict::Bounce, &answer);

        // The tag does not count against the MTU.
        let full = of_length(toward(V4, BACKENDS, 53), 1500);
        let out = sent(&full, 1, BACKENDS);
        let full = tagged(FRONT, &full);
        rig.expect(&full, Verdict::Redirect, &tagged(BACK, &out));
        rig.lowers().set_exit(1, None, true, &[member(1)]);
        rig.expect(&full, Verdict::Redirect, &out.frame());
    });
}

#[test]
fn the_untagged_device_has_all_other_frames_but_those_that_run_the_link() {
    in_both_engines(|mut rig| {
        rig.arrive(true, false);
        let ip = data(toward(V4, NO_ROUTE, 53));
        let (front, frame) = (tagged(FRONT, &ip), ip.frame());
        rig.expect(&front, Verdict::Linux, &front);
        rig.expect(&frame, Verdict::Drop, &[]);
        rig.expect(&with([0x81, 0, 0, 8], &frame), Verdict::Drop, &[]);
        assert_eq!(rig.counted(), [1, 0, 2]);

        // LACP, LLDP, 802.1X, and spanning tree with a length for its type.
        let group = |last, rest: &[u8]| [&[1, 0x80, 0xc2, 0, 0, last], &rest[6..]].concat();
        for (last, kind) in [(2, 0x8809u16), (14, 0x88cc), (3, 0x888e), (0, 38)] {
            let control = group(
                last,
                &[&frame[..12], &kind.to_be_bytes(), &[1; 110]].concat(),
            );
            rig.expect(&control, Verdict::Linux, &control);
        }
        assert_eq!(rig.counted(), [1, 0, 2]);
        rig.expect(&group(2, &frame), Verdict::Drop, &[]);
    });
}

#[test]
fn a_tag_of_vlan_0_hides_no_other() {
    in_both_engines(|mut rig| {
        let blocked = tagged(FRONT, &data(toward(V4, BACKENDS, BLOCKED)));
        for zero in [[0x81, 0, 0x20, 0], [0x88, 0xa8, 0, 0]] {
            rig.expect(&with(zero, &blocked), Verdict::Drop, &[]);
        }
        let faults = rig.dataplane.totals(1, rig.engine).faults;
        assert!(faults.contains(&("too_many_vlan_tags", 2)), "{faults:?}");
    });
}

#[test]
fn an_inactive_member_filters_and_sends_nothing() {
    in_both_engines(|mut rig| {
        rig.arrive(false, true);
        let through = data(toward(V4, BACKENDS, 53));
        for ip in [through.with(|ip| ip.ttl = 1), through.clone()] {
            rig.expect(&tagged(FRONT, &ip), Verdict::Linux, &tagged(FRONT, &ip));
        }
        assert_eq!(rig.slow("slow_inactive_member"), 2);
        let blocked = data(toward(V4, BACKENDS, BLOCKED));
        rig.expect(&tagged(FRONT, &blocked), Verdict::Drop, &[]);
        rig.expect(&tagged(BACK, &through), Verdict::Drop, &[]);
    });
}

#[test]
fn flows_spread_over_the_members_and_follow_their_changes() {
    let chosen = std::cell::RefCell::new(Vec::new());
    in_both_engines(|mut rig| {
        let flows = (1000..1300).map(|port| tagged(FRONT, &data(toward(V4, BACKENDS, port))));
        let flows: Vec<_> = flows.collect();
        // Those that leave by lower device 0 go back out of it.
        let by_first = |rig: &mut Rig, members: &[u16]| {
            let members: Vec<_> = members.iter().copied().map(member).collect();
            rig.lowers().set_exit(1, Some(BACK), true, &members);
            let all = rig.run(&flows).into_iter();
            all.map(|it| it.0 == Verdict::Bounce).collect::<Vec<_>>()
        };
        let count = |each: &[bool]| each.iter().filter(|it| **it).count();
        assert_eq!(count(&by_first(&mut rig, &[0])), 300);
        assert_eq!(count(&by_first(&mut rig, &[1, 2])), 0);
        for members in [[0, 1, 2], [1, 2, 0]] {
            let each = by_first(&mut rig, &members);
            assert!((70..130).contains(&count(&each)), "{}", count(&each));
            chosen.borrow_mut().push(each);
        }

        rig.lowers().set_exit(1, Some(BACK), true, &[]);
        rig.expect(&flows[0], Verdict::Linux, &flows[0]);
        assert_eq!(rig.slow("slow_no_port"), 1);
    });
    let chosen = chosen.into_inner();
    assert_eq!(chosen[..chosen.len() / 2], chosen[chosen.len() / 2..]);
}
