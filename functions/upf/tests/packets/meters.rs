//! Gates, bit rates and usage.

use twinpath_datapath::Verdict;
use twinpath_upf::n4::{Buffered, Count, Event, Marks, Usage, UserPlane, Watch};
use twinpath_upf::rules::{Indices, MAX_URRS_PER_PDR, Qer, Rules, Urr};

use crate::build::*;
use crate::rig::{Fate::*, *};

/// At this rate a packet of 1000 bytes takes a millisecond, so the default burst is 51 of them.
pub const KBPS: u64 = 8000;
pub const BURST: usize = 51;

pub fn count(packets: u64, each: u64) -> Count {
    Count {
        bytes: packets * each,
        packets,
    }
}

fn up() -> Vec<u8> {
    uplink(&numbered(UE, SERVER, 1000, 0))
}

fn down() -> Vec<u8> {
    frame(&numbered(SERVER, UE, 1000, 0))
}

/// How many pass. They go in threes, so that the engines take turns.
fn offer(rig: &mut Rig, frame: &[u8], packets: usize) -> usize {
    let frames = vec![frame.to_vec(); packets];
    let results = frames.chunks(3).flat_map(|batch| rig.run(batch));
    results
        .filter(|(verdict, _)| *verdict == Verdict::Bounce)
        .count()
}

pub fn with_urrs(mut rules: Rules, urrs: u8) -> Rules {
    rules.urrs = (1..=urrs.into())
        .map(|id| Urr {
            id,
            ..rules.urrs[0]
        })
        .collect();
    let all: Vec<u8> = (0..urrs).collect();
    rules
        .pdrs
        .iter_mut()
        .for_each(|pdr| pdr.urrs = Indices::new(&all).unwrap());
    rules
}

#[test]
fn a_gate_closes_one_direction() {
    both(|rig| {
        for uplink_open in [true, false] {
            let mut rules = session();
            (rules.qers[0].uplink_open, rules.qers[0].downlink_open) = (uplink_open, !uplink_open);
            rig.install(&rules);
            let closed = [up(), down()].map(|frame| rig.send(&frame) == Dropped("gate_closed"));
            assert_eq!(closed, [!uplink_open, uplink_open]);
        }
        assert_eq!(
            rig.plane.usage(SEID, 1),
            Usage {
                uplink: count(1, 1000),
                downlink: count(1, 1000)
            }
        );
    });
}

#[test]
fn a_bit_rate_holds_to_the_packet_and_outlasts_a_modification() {
    both(|rig| {
        let mut rules = session();
        (rules.qers[0].uplink_kbps, rules.qers[0].downlink_kbps) = (KBPS, 2 * KBPS);
        rig.install(&rules);
        assert_eq!(
            [offer(rig, &up(), 200), offer(rig, &down(), 200)],
            [BURST, 101]
        );
        assert_eq!(rig.send(&up()), Dropped("rate_exceeded"));
        for _ in 0..10 {
            rig.now_ns += 4 * MS;
            rig.install(&rules);
            assert_eq!([offer(rig, &up(), 20), offer(rig, &down(), 20)], [4, 8]);
        }
        // Idle time earns no more than the burst.
        rig.now_ns += 60_000 * MS;
        assert_eq!(offer(rig, &up(), 200), BURST);
        let expected = Usage {
            uplink: count(142, 1000),
            downlink: count(181, 1000),
        };
        assert_eq!(rig.plane.usage(SEID, 1), expected);

        rules.qers[0].uplink_kbps = 0;
        rig.install(&rules);
        assert_eq!(offer(rig, &up(), 200), 200);
    });
}

#[test]
fn every_qer_applies_and_a_packet_that_one_refuses_costs_no_other() {
    both(|rig| {
        // The session's rate is shared by a limited flow and the default one.
        let mut rules = session();
        let qer = |id, uplink_kbps| Qer {
            id,
            uplink_kbps,
            ..rules.qers[0]
        };
        rules.qers = [
            qer(1, KBPS),
            qer(2, 0),
            qer(3, 100 * KBPS),
            qer(4, KBPS / 5),
        ]
        .into();
        let mut flow = rules.pdrs[UPLINK].clone();
        (flow.qfis, flow.qers) = (1 << 2, Indices::new(&[0, 1, 2, 3]).unwrap());
        rules.pdrs = [&[flow], &rules.pdrs[..]].concat().into();
        rig.install(&rules);
        let limited = Gtpu::pdu(TEID, &[uplink_container(2)], &numbered(UE, SERVER, 1000, 0));
        assert_eq!(offer(rig, &limited.from(GNB), 100), 11);
        assert_eq!(offer(rig, &up(), 100), BURST - 11);
    });
}

#[test]
fn urrs_count_before_or_after_qos_or_not_for_now() {
    both(|rig| {
        for urrs in [2, MAX_URRS_PER_PDR as u8] {
            let mut rules = with_urrs(session(), urrs);
            rules.urrs[0].before_qos = true;
            (rules.qers[0].uplink_kbps, rules.qers[0].downlink_open) = (KBPS, false);
            rig.install(&rules);
            assert_eq!([offer(rig, &up(), 60), offer(rig, &down(), 5)], [BURST, 0]);
            rules.urrs[1].inactive = true;
            rig.install(&rules);
            rig.now_ns += MS;
            assert_eq!(offer(rig, &up(), 1), 1);

            rig.plane.remove(SEID);
            let usage = |up, down| Usage {
                uplink: count(up, 1000),
                downlink: count(down, 1000),
            };
            assert_eq!(rig.plane.usage(SEID, 1), usage(52, 0));
            let dropped = [1, 2].map(|urr| rig.plane.dropped(SEID, urr));
            assert_eq!(dropped, [usage(9, 5), usage(0, 0)]);
            assert_eq!(rig.plane.usage(SEID, 2), usage(51, 0));
            for urr in 3..=urrs {
                assert_eq!(rig.plane.usage(SEID, urr.into()), usage(52, 0));
            }
            rig.plane.settle(SEID);
        }
    });
}

#[test]
fn a_removed_urr_is_readable_until_settled_and_starts_afresh() {
    both(|rig| {
        rig.install(&with_urrs(session(), 2));
        offer(rig, &up(), 3);
        rig.plane.install(SEID, &session(), Buffered::Keep).unwrap();
        offer(rig, &up(), 1);
        assert_eq!(rig.plane.usage(SEID, 2).uplink, count(3, 1000));
        rig.plane.settle(SEID);
        rig.install(&with_urrs(session(), 2));
        offer(rig, &up(), 1);
        assert_eq!(
            [1, 2].map(|urr| rig.plane.usage(SEID, urr).uplink.packets),
            [5, 1]
        );
    });
}

#[test]
fn a_watch_raises_one_event_with_the_packet_that_reaches_it() {
    let never = Marks::NEVER;
    both(|rig| {
        for urrs in [1, 2, 3] {
            for (report, ups, downs) in [
                (
                    Marks {
                        total: 5000,
                        ..never
                    },
                    2,
                    3,
                ),
                (
                    Marks {
                        downlink: 2001,
                        ..never
                    },
                    9,
                    3,
                ),
                (Marks { uplink: 0, ..never }, 0, 1),
            ] {
                rig.install(&with_urrs(session(), urrs));
                rig.plane.watch(
                    SEID,
                    urrs.into(),
                    Watch {
                        report,
                        ..Watch::NONE
                    },
                );
                offer(rig, &up(), ups);
                offer(rig, &down(), downs - 1);
                assert_eq!(rig.events(), []);
                assert_eq!(offer(rig, &down(), 1), 1);
                assert_eq!(rig.events(), [Event::Usage(SEID)]);
                assert_eq!((offer(rig, &down(), 5), rig.events()), (5, vec![]));
                rig.plane.remove(SEID);
                rig.plane.settle(SEID);
            }
        }
    });
}

#[test]
fn a_quota_stops_traffic_until_it_is_raised() {
    both(|rig| {
        rig.install(&with_urrs(session(), 2));
        let quota = |total| {
            let marks = Marks {
                total,
                ..Marks::NEVER
            };
            Watch {
                report: marks,
                stop: marks,
            }
        };
        rig.plane.watch(SEID, 2, quota(0));
        assert_eq!(rig.send(&down()), Dropped("quota_exhausted"));
        assert_eq!(rig.events(), [Event::Usage(SEID)]);
        rig.plane.watch(SEID, 2, quota(4500));
        assert_eq!(
            [
                offer(rig, &up(), 2),
                offer(rig, &down(), 9),
                offer(rig, &up(), 1)
            ],
            [2, 3, 0]
        );
        assert_eq!(rig.events(), [Event::Usage(SEID)]);
        assert_eq!(
            rig.plane.usage(SEID, 1),
            Usage {
                uplink: count(2, 1000),
                downlink: count(3, 1000)
            }
        );
        rig.plane.watch(SEID, 2, Watch::NONE);
        assert_eq!(offer(rig, &up(), 9), 9);
    });
}
