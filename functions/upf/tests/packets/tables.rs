//! Many sessions, full tables, and reloads.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr};

use fastrand::Rng;
use twinpath_datapath::{Engine, Verdict};
use twinpath_upf::n4::{Buffered, NoResources, Seid, UserPlane};
use twinpath_upf::plane::Settings;
use twinpath_upf::rules::{Filter, MAX_FILTERS, Rules};

use crate::build::*;
use crate::rig::{Fate::*, *};

pub fn nth_ue(nth: u32) -> IpAddr {
    Ipv4Addr::from_bits(0x0a00_0000 + nth).into()
}

fn heavy(nth: u32) -> Rules {
    let mut rules = session_of(&[nth_ue(nth)], nth);
    rules.pdrs[UPLINK].filters = Some(vec![Filter::default(); MAX_FILTERS].into());
    rules
}

#[test]
fn sessions_come_change_and_go_as_in_a_map() {
    let sessions = sized(40_000) as u32;
    with(
        &Settings {
            max_sessions: sessions,
            ..settings()
        },
        |rig| {
            let (rng, mut teids) = (&mut Rng::with_seed(5), HashMap::new());
            let mut ended = Vec::new();
            for step in 1..=4 * sessions {
                // Scattered, and never the same twice.
                let (nth, teid) = (rng.u32(1..=sessions), step.wrapping_mul(0x9e37_79b1));
                if rng.u8(..4) == 0 {
                    rig.plane.remove(Seid(nth.into()));
                    rig.plane.settle(Seid(nth.into()));
                    ended.extend(teids.remove(&nth).map(|teid| (nth, teid)));
                } else {
                    rig.install_as(Seid(nth.into()), &session_of(&[nth_ue(nth)], teid));
                    ended.extend(teids.insert(nth, teid).map(|teid| (nth, teid)));
                }
            }
            assert_eq!(rig.plane.stats().sessions, teids.len() as u64);
            let up =
                |nth, teid| Gtpu::pdu(teid, &[], &numbered(nth_ue(nth), SERVER, 32, 0)).from(GNB);
            for (nth, &(old, old_teid)) in (1..=sessions).zip(&ended) {
                let mut frames = vec![
                    up(old, old_teid),
                    frame(&numbered(SERVER, nth_ue(nth), 32, 0)),
                ];
                frames.extend(teids.get(&nth).map(|&teid| up(nth, teid)));
                let verdicts: Vec<_> = rig
                    .run(&frames)
                    .into_iter()
                    .map(|(verdict, _)| verdict)
                    .collect();
                match teids.contains_key(&nth) {
                    true => assert_eq!(verdicts, [Verdict::Drop, Verdict::Bounce, Verdict::Bounce]),
                    false => assert_eq!(verdicts, [Verdict::Drop, Verdict::Linux]),
                }
            }
        },
    );
}

#[test]
fn a_million_sessions_fit_in_little_more_than_a_kibibyte_each() {
    let sessions = sized(1_000_000) as u32;
    let mut rig = Rig::new(
        &[Engine::User],
        &Settings {
            max_sessions: 1_000_000,
            ..settings()
        },
        false,
    );
    for nth in 1..=sessions {
        let mut rules = session_of(&[nth_ue(nth)], nth);
        rules.qers[0].downlink_kbps = 1000;
        rig.install_as(Seid(nth.into()), &rules);
    }
    assert!(rig.plane.stats().table_bytes < 1200 * 1_000_000);
    for packet in [1, sessions / 2, sessions].map(|nth| data(SERVER, nth_ue(nth))) {
        assert_eq!(rig.down(&packet), Tunnel(downlink(&packet)));
    }
}

#[test]
fn a_refusal_changes_nothing_and_freed_room_is_used_again() {
    both(|rig| {
        let install = |rig: &mut Rig, seid: u64, rules: &Rules| {
            rig.plane.install(Seid(seid), rules, Buffered::Keep)
        };
        rig.install(&session());
        assert_eq!(
            install(rig, 2, &session_of(&[nth_ue(2)], TEID)),
            Err(NoResources)
        );
        assert_eq!(install(rig, 2, &session_of(&[UE], 2)), Err(NoResources));
        assert_eq!(
            install(rig, 101, &session_of(&[nth_ue(2)], 2)),
            Err(NoResources)
        );
        let refused = (2..100).find(|&nth| install(rig, nth.into(), &heavy(nth)).is_err());
        assert_eq!(install(rig, SEID.0, &heavy(1)), Err(NoResources));
        assert_eq!(rig.up(&data(UE, SERVER)), Plain(data(UE, SERVER)));
        assert_eq!(rig.down(&data(SERVER, nth_ue(refused.unwrap()))), Untouched);

        for _ in 0..3 {
            rig.plane.remove(Seid(2));
            rig.plane.settle(Seid(2));
            assert_eq!(install(rig, 2, &heavy(2)), Ok(()));
        }
    });
}

#[test]
fn a_reload_keeps_sessions_buffers_and_counters() {
    both(|rig| {
        rig.install(&crate::buffering::idle(session()));
        let (waiting, guarded) = (data(SERVER, UE), data(UE, SERVER));
        assert_eq!(
            [rig.down(&waiting), rig.up(&guarded)],
            [Punted, Plain(guarded.clone())]
        );
        let new = Settings {
            guarded: vec![SERVER],
            ..settings()
        };
        let prepared = rig.plane.prepare(&rig.dataplane, &new).unwrap();
        assert_eq!(rig.up(&guarded), Plain(guarded.clone()));
        rig.plane.commit(prepared);
        rig.chains.clear();
        assert_eq!(rig.up(&guarded), Dropped("forbidden_destination"));
        rig.install(&session());
        assert_eq!(rig.poll(), [Tunnel(downlink(&waiting))]);
        assert_eq!(
            (
                rig.counters()["to_slow_path"],
                rig.plane.usage(SEID, 1).uplink.packets
            ),
            (1, 2)
        );
    });
}
