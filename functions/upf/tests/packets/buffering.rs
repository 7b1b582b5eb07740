//! Packets that wait for an idle subscriber.

use std::ops::Range;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use twinpath_datapath::layout::{UPF_MAX_FOLLOWERS, UPF_MAX_IN_TRANSIT};
use twinpath_datapath::{Engine, Verdict};
use twinpath_upf::n4::{Buffered, Event, Seid, UserPlane};
use twinpath_upf::plane::Settings;
use twinpath_upf::rules::{Action, Far, Filter, Indices, Pdr, Qer, Rules};

use crate::build::*;
use crate::meters::{BURST, KBPS, count};
use crate::rig::{Fate::*, *};
use crate::tunnels::relay;

const PAGING: Event = Event::DownlinkData {
    seid: SEID,
    pdr: 2,
    qfi: Some(QFI),
};

pub fn idle(mut rules: Rules) -> Rules {
    (rules.fars[DOWNLINK].action, rules.fars[DOWNLINK].notify) = (Action::Buffer, true);
    rules
}

fn packet(number: u32) -> Vec<u8> {
    numbered(SERVER, UE, 1000, number)
}

fn send(rig: &mut Rig, numbers: Range<u32>) {
    let frames: Vec<_> = numbers.map(|number| frame(&packet(number))).collect();
    for batch in frames.chunks(7) {
        assert!(
            rig.run(batch)
                .iter()
                .all(|(verdict, _)| *verdict == Verdict::Drop)
        );
    }
}

fn delivered(numbers: Range<u32>) -> Vec<Fate> {
    numbers
        .map(|number| Tunnel(downlink(&packet(number))))
        .collect()
}

fn buffering(buffer_packets: u16) -> Settings {
    Settings {
        buffer_packets,
        ..settings()
    }
}

#[test]
fn each_idle_period_has_one_event_and_ends_in_order() {
    both(|rig| {
        for period in 1..=3 {
            rig.install(&idle(session()));
            send(rig, 0..20);
            assert_eq!(rig.events(), [PAGING]);
            send(rig, 20..30);
            assert_eq!(rig.events(), []);
            assert_eq!(rig.plane.buffered(SEID), count(30, 1000));
            // These are still in the ring when the FAR changes, and the next come after that.
            send(rig, 30..40);
            rig.install(&session());
            send(rig, 40..50);
            assert_eq!(rig.poll(), delivered(0..50));
            assert_eq!(rig.down(&packet(50)), delivered(50..51)[0]);
            assert_eq!(rig.plane.usage(SEID, 1).downlink, count(period * 51, 1000));
        }
        assert_eq!(rig.plane.stats().buffered_bytes, 0);
        let totals = [Engine::Kernel, Engine::User].map(|engine| rig.dataplane.totals(0, engine));
        assert_eq!(
            totals
                .iter()
                .map(|t| (t.forwarded, t.dropped))
                .reduce(|a, b| (a.0 + b.0, a.1 + b.1)),
            Some((153, 0))
        );
    });
}

#[test]
fn the_doorbell_rings_for_a_punt_and_polling_silences_it() {
    both(|rig| {
        let rings = |rig: &Rig, timeout: u16| {
            let mut doorbell = [PollFd::new(
                rig.plane.doorbell().unwrap(),
                PollFlags::POLLIN,
            )];
            poll(&mut doorbell, PollTimeout::from(timeout)).unwrap() == 1
        };
        rig.install(&idle(session()));
        for number in 0..4 {
            assert!(!rings(rig, 0));
            send(rig, number..number + 1);
            assert!(rings(rig, 10_000));
            rig.poll();
        }
    });
}

#[test]
fn packets_wait_for_a_tunnel_and_take_the_new_one() {
    both(|rig| {
        let mut rules = session();
        rules.fars[DOWNLINK].tunnel = None;
        rig.install(&rules);
        send(rig, 0..1);
        rig.plane
            .receive_plain(rig.now_ns, None, &packet(1), &mut rig.wire);
        assert_eq!(
            (rig.events(), rig.plane.buffered(SEID).packets),
            (vec![], 2)
        );
        assert_eq!(rig.up(&data(UE, SERVER)), Plain(data(UE, SERVER)));
        rules.fars[DOWNLINK].tunnel = Some(tunnel(GNB_V6, GNB_TEID));
        rig.install(&rules);
        let sent = rig.poll();
        let expected = |n| Tunnel(Tunnelled::to(GNB_V6, downlink(&packet(n)).gtpu));
        assert!(sent.len() == 2 && (0..2).all(|n| sent.contains(&expected(n))));
    });
}

#[test]
fn a_relay_buffers_the_whole_tunnel_packet() {
    both(|rig| {
        rig.install(&idle(relay(OTHER_GNB)));
        let pdu = Gtpu::pdu(TEID + 1, &[downlink_container(QFI)], &packet(0));
        assert_eq!(rig.send(&pdu.from(OTHER_GNB)), Punted);
        assert_eq!(rig.events(), [PAGING]);
        rig.install(&relay(OTHER_GNB));
        assert_eq!(rig.poll(), delivered(0..1));
    });
}

#[test]
fn a_full_buffer_keeps_the_oldest_and_spares_the_slow_path() {
    with(
        &Settings {
            buffer_packets: 10,
            ..settings()
        },
        |rig| {
            for (suggested, kept) in [(None, 10), (Some(4), 4), (Some(1000), 10)] {
                rig.install(&Rules {
                    buffer_packets: suggested,
                    ..idle(session())
                });
                send(rig, 0..15);
                assert_eq!(rig.events(), [PAGING]);
                assert_eq!(rig.down(&packet(15)), Dropped("buffer_full"));
                rig.install(&session());
                assert_eq!(rig.poll(), delivered(0..kept));
            }
            assert_eq!(
                (rig.plane.stats().released, rig.plane.stats().buffer_drops),
                (24, 21)
            );
        },
    );
}

#[test]
fn all_buffers_share_a_bound_and_old_packets_give_way() {
    let buffer_time = Duration::from_secs(5);
    with(
        &Settings {
            buffer_bytes: 5500,
            buffer_time,
            ..settings()
        },
        |rig| {
            let (other, other_ue) = (Seid(2), ip("198.18.0.2"));
            rig.install_as(other, &idle(session_of(&[other_ue], 2)));
            rig.install(&idle(session()));
            for _ in 0..9 {
                rig.down(&numbered(SERVER, other_ue, 1000, 0));
            }
            send(rig, 0..1);
            assert_eq!(rig.events().last(), Some(&PAGING));
            assert_eq!(
                [other, SEID].map(|seid| rig.plane.buffered(seid).packets),
                [5, 0]
            );
            rig.now_ns += 6000 * MS;
            rig.poll();
            send(rig, 1..3);
            rig.poll();
            rig.install(&session());
            assert_eq!(
                (rig.poll(), rig.plane.stats().buffered_bytes),
                (delivered(1..3), 0)
            );
        },
    );
}

#[test]
fn discarded_packets_and_those_of_an_ended_session_go_nowhere() {
    both(|rig| {
        rig.install(&idle(session()));
        send(rig, 0..3);
        rig.poll();
        rig.plane
            .install(SEID, &session(), Buffered::Discard)
            .unwrap();
        assert_eq!(rig.poll(), []);

        rig.install(&idle(session()));
        send(rig, 0..3);
        rig.poll();
        send(rig, 3..6);
        rig.plane.remove(SEID);
        // The next subscriber gets the same slot and the same address.
        rig.install_as(Seid(SEID.0 + (1 << 32)), &session());
        assert_eq!((rig.poll(), rig.plane.stats().buffer_drops), (vec![], 9));
        assert_eq!(rig.down(&packet(0)), delivered(0..1)[0]);
    });
}

#[test]
fn a_packet_pays_its_bit_rate_once_as_it_arrives() {
    both(|rig| {
        let mut rules = session();
        rules.qers[0].downlink_kbps = KBPS;
        rig.install(&idle(rules.clone()));
        send(rig, 0..BURST as u32);
        assert_eq!(rig.down(&packet(0)), Dropped("rate_exceeded"));
        rig.now_ns += 1000 * MS;
        send(rig, BURST as u32..100);
        rig.poll();
        rig.install(&rules);
        assert_eq!(rig.poll(), delivered(0..100));
    });
}

#[test]
fn traffic_that_outruns_the_slow_path_returns_to_the_fast_path_in_order() {
    both(|rig| {
        rig.install(&idle(session()));
        send(rig, 0..1);
        rig.install(&session());
        // Each round brings more than one poll takes.
        let mut numbers = Vec::new();
        let fast = (1..).step_by(300).take(100).find(|&first| {
            let frames: Vec<_> = (first..first + 300)
                .map(|n| frame(&numbered(SERVER, UE, 32, n)))
                .collect();
            let results = rig.run(&frames);
            rig.plane.poll(rig.now_ns, &mut rig.wire);
            for fate in rig.wire.all.drain(..) {
                let Tunnel(sent) = fate else {
                    panic!("{fate:?}")
                };
                numbers.push(number_of(&sent.gtpu.payload));
            }
            results[0].0 == Verdict::Bounce
        });
        assert!(fast.unwrap() < UPF_MAX_FOLLOWERS + 2 * UPF_MAX_IN_TRANSIT);
        assert_eq!(
            (numbers, rig.poll()),
            ((0..=UPF_MAX_FOLLOWERS).collect(), vec![])
        );
    });
}

#[test]
fn a_full_ring_refuses_and_leaves_no_session_stuck() {
    both(|rig| {
        let ues = [1, 2, 3].map(|host| v4(198, 18, 0, host));
        for (seid, ue) in (1..).zip(ues) {
            rig.install_as(Seid(seid.into()), &idle(session_of(&[ue], seid)));
            rig.run(&vec![frame(&numbered(SERVER, ue, 32, 0)); 2100]);
        }
        let counters = rig.counters();
        assert_eq!(
            (counters["to_slow_path"], counters["no_room"]),
            (4096, 6300 - 4096)
        );
        for (seid, ue) in (1..).zip(ues) {
            rig.install_as(Seid(seid.into()), &session_of(&[ue], seid));
        }
        assert_eq!(rig.poll().len(), 4096);
        for packet in ues.map(|ue| data(SERVER, ue)) {
            assert_eq!(rig.down(&packet), Tunnel(downlink(&packet)));
        }
    });
}

#[test]
fn without_a_slow_path_a_packet_that_should_wait_is_a_counted_drop() {
    for engine in engines().chunks(1) {
        let mut rig = Rig::new(engine, &settings(), false);
        rig.install(&idle(session()));
        assert_eq!(rig.down(&packet(0)), Dropped("buffer_full"));
        assert_eq!(
            rig.send(&Gtpu::pdu(9, &[], &packet(0)).from(GNB)),
            Dropped("unknown_teid")
        );
        rig.install(&session());
        assert_eq!(rig.down(&packet(1)), delivered(1..2)[0]);
        assert_eq!((rig.poll(), rig.plane.doorbell().is_none()), (vec![], true));
    }
}

#[test]
fn packets_that_still_come_raise_the_event_again_though_the_buffer_is_full() {
    with(&buffering(2), |rig| {
        rig.install(&idle(session()));
        for _ in 0..3 {
            send(rig, 0..5);
            assert_eq!(rig.events(), [PAGING]);
            assert_eq!(rig.down(&packet(0)), Dropped("buffer_full"));
            rig.now_ns += 1000 * MS;
            assert_eq!(rig.events(), []);
        }
    });
}

const VOICE_QFI: u8 = 2;

/// Adds PDR 5 for DSCP 46, on a flow of its own, with a FAR that buffers and has no tunnel yet.
fn with_voice(mut rules: Rules) -> Rules {
    let tos = Some(twinpath_upf::rules::Tos {
        value: 46 << 2,
        mask: 0xfc,
    });
    let pdr = Pdr {
        id: 5,
        precedence: 1,
        filters: Some(
            [Filter {
                tos,
                ..Filter::default()
            }]
            .into(),
        ),
        far: 2,
        qers: Indices::new(&[1]).unwrap(),
        ..rules.pdrs[DOWNLINK].clone()
    };
    let far = Far {
        id: 4,
        tunnel: None,
        ..idle(session()).fars[DOWNLINK]
    };
    let qer = Qer {
        id: 2,
        qfi: Some(VOICE_QFI),
        ..rules.qers[0]
    };
    rules.pdrs = [&[pdr][..], &rules.pdrs].concat().into();
    rules.fars = [&rules.fars[..], &[far]].concat().into();
    rules.qers = [&rules.qers[..], &[qer]].concat().into();
    rules
}

fn voice() -> Vec<u8> {
    edit(&packet(0), |ip| ip.dscp = 46.try_into().unwrap())
}

#[test]
fn a_flow_that_the_base_station_has_not_accepted_takes_the_default_one() {
    both(|rig| {
        let qfi = |rig: &mut Rig, rules: &Rules| {
            rig.install(rules);
            match rig.down(&voice()) {
                Tunnel(sent) => Ok(sent.gtpu.extensions[0].1[1]),
                other => Err(other),
            }
        };
        let mut rules = with_voice(session());
        assert_eq!(qfi(rig, &rules), Ok(QFI));
        rules.qers[1].downlink_open = false;
        assert_eq!(qfi(rig, &rules), Err(Dropped("gate_closed")));
        rules.qers[1].downlink_open = true;
        rules.fars[2] = Far {
            id: 4,
            ..rules.fars[DOWNLINK]
        };
        assert_eq!(qfi(rig, &rules), Ok(VOICE_QFI));

        assert_eq!(qfi(rig, &with_voice(idle(session()))), Err(Punted));
        assert_eq!(rig.events(), [PAGING]);
        rig.install(&with_voice(session()));
        assert_eq!(rig.poll().len(), 1);
    });
}

#[test]
fn a_buffer_that_one_flow_has_filled_hides_no_other() {
    with(&buffering(2), |rig| {
        let mut rules = with_voice(idle(session()));
        rules.fars[2].tunnel = rules.fars[DOWNLINK].tunnel;
        rig.install(&rules);
        send(rig, 0..20);
        assert_eq!(rig.events(), [PAGING]);
        assert_eq!(rig.down(&voice()), Punted);
        let (seid, qfi) = (SEID, Some(VOICE_QFI));
        assert_eq!(rig.events(), [Event::DownlinkData { seid, pdr: 5, qfi }]);
        assert_eq!(rig.down(&packet(0)), Dropped("buffer_full"));

        // A flood is still kept from the slow path.
        rig.install(&rules);
        send(rig, 0..300);
        rig.poll();
        assert_eq!(rig.down(&packet(0)), Dropped("buffer_full"));
    });
}
