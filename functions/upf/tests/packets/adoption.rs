//! Tables that one plane takes over from another.

use std::mem::offset_of;
use std::sync::atomic::Ordering;

use twinpath_datapath::layout::tp_punt_ring;
use twinpath_upf::n4::{Claim, Lasting, Seid, Unfit, UserPlane};
use twinpath_upf::plane::{PinnedTables, Plane};
use twinpath_upf::rules::Rules;

use crate::buffering::idle;
use crate::build::*;
use crate::meters::count;
use crate::rig::{Fate::*, *};

/// What a journal would have of a session.
struct Known(Seid, Rules, Vec<u32>);

fn install(rig: &mut Rig, seid: Seid, rules: Rules) -> Known {
    rig.install_as(seid, &rules);
    Known(seid, rules, rig.plane.places(seid))
}

/// Has a new plane take over, with new chains.
fn adopt(rig: &mut Rig, known: &[&Known]) -> Result<(), Unfit> {
    adopt_from(rig, &rig.plane.pinned(), known)
}

fn adopt_from(rig: &mut Rig, pinned: &PinnedTables, known: &[&Known]) -> Result<(), Unfit> {
    let mut plane = Plane::adopt(&rig.dataplane, &settings(), SLOW_WORKER, pinned).unwrap();
    let claims = known.iter().map(|Known(seid, rules, places)| Claim {
        seid: *seid,
        rules,
        places,
    });
    plane.reclaim(&claims.collect::<Vec<_>>(), &[])?;
    rig.plane = plane;
    rig.chains.clear();
    Ok(())
}

fn packet(number: u32) -> Vec<u8> {
    numbered(SERVER, UE, 1000, number)
}

#[test]
fn requests_that_were_never_answered_are_taken_back() {
    both(|rig| {
        let known = install(rig, SEID, session());
        let delivered = Tunnel(downlink(&packet(0)));
        let (other, stray) = (ip("198.18.9.9"), Seid(2));
        let mut changed = session();
        changed.fars[DOWNLINK].tunnel = Some(tunnel(ip("192.0.2.77"), 9));
        changed.urrs[0].id = 2;
        for round in 1..=3 {
            assert_eq!(rig.down(&packet(0)), delivered);
            match round {
                1 => rig.install_as(stray, &session_of(&[other], TEID + 1)),
                2 => rig.install(&changed),
                _ => rig.plane.remove(SEID),
            }
            adopt(rig, &[&known]).unwrap();
            assert_eq!(rig.down(&packet(0)), delivered);
            assert_eq!(rig.down(&data(SERVER, other)), Dropped("no_session"));
            assert_eq!(rig.plane.usage(SEID, 1).downlink, count(2 * round, 1000));
            assert_eq!(
                (rig.plane.stats().sessions, rig.plane.stats().peers),
                (1, 1)
            );
        }

        // New sessions get other cells, and the guards hold.
        let added = install(rig, stray, session_of(&[other], TEID + 1));
        assert!(added.2[0] != known.2[0] && added.2[2] != known.2[2]);
        assert_eq!(rig.up(&data(UE, N4)), Dropped("forbidden_destination"));
        let twin = Known(stray, added.1, known.2.clone());
        assert_eq!(adopt(rig, &[&known, &twin]).err(), Some(Unfit::Mismatch));
    });
}

#[test]
fn what_was_punted_meanwhile_is_delivered_and_nothing_waits_for_the_dead() {
    both(|rig| {
        rig.install(&idle(session()));
        assert_eq!(rig.down(&packet(0)), Punted);
        rig.poll();
        // The process dies with that in its buffer, and while a worker has a slot of the ring.
        let known = install(rig, SEID, session());
        let ring = &rig.plane.pinned().arrays["tp_punt_ring"];
        ring.words()[offset_of!(tp_punt_ring, reserved) / 8].fetch_add(1, Ordering::SeqCst);
        assert_eq!(rig.down(&packet(1)), Punted);

        adopt(rig, &[&known]).unwrap();
        assert_eq!(rig.poll(), [Tunnel(downlink(&packet(1)))]);
        assert_eq!(rig.down(&packet(2)), Tunnel(downlink(&packet(2))));
        assert_eq!(rig.plane.usage(SEID, 1).downlink, count(2, 1000));
    });
}

#[test]
fn counts_of_drops_are_kept_and_tables_without_them_open() {
    both(|rig| {
        let mut rules = session();
        (rules.urrs[0].before_qos, rules.qers[0].downlink_open) = (true, false);
        let known = install(rig, SEID, rules);
        rig.up(&numbered(UE, SERVER, 1000, 0));
        let mut without = rig.plane.pinned();
        without.arrays.remove("upf_drops").unwrap();
        adopt_from(rig, &without, &[&known]).unwrap();
        assert_eq!(rig.down(&packet(0)), Dropped("gate_closed"));
        adopt(rig, &[&known]).unwrap();
        assert_eq!(rig.plane.usage(SEID, 1).uplink, count(1, 1000));
        assert_eq!(rig.plane.dropped(SEID, 1).downlink, count(1, 1000));
    });
}
