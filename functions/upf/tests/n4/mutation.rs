//! Damaged messages never panic, and unless they are accepted they touch no session.

use std::collections::BTreeSet;

use fastrand::Rng;
use twinpath_pfcp::ie::{self, ReportingTriggers, interface};
use twinpath_pfcp::{Cause, IeType, MessageType};
use twinpath_upf::smf::{Shape, Smf, SmfSession};

use crate::group;
use crate::rig::*;

const SHAPES: [Shape; 4] = [
    Shape::Open5gs,
    Shape::Open5gs4g,
    Shape::Free5gc,
    Shape::Plain,
];

fn request(random: &mut Rng, smf: &mut Smf, ue: &mut SmfSession) -> Vec<u8> {
    let flow = "permit out 17 from 203.0.113.0/24 53,80-89 to assigned"
        .parse()
        .ok();
    let volume = ie::Volume {
        total: Some(100),
        uplink: Some(50),
        downlink: None,
    };
    match random.u8(..9) {
        0 | 1 => smf.establish(&session(random.choice(SHAPES).unwrap(), random.u32(2..5))),
        2 => smf.hand_over(ue, gnb(random.u32(..))),
        3 => smf.idle(ue),
        4 => smf.define("web", &vec![flow.unwrap(); 2]),
        5 => smf.modify(ue, |out| {
            for (id, flow) in [(8, flow), (9, None)] {
                put_pdr(out, IeType::CREATE_PDR, id, interface::CORE, |out| {
                    out.put(ie::SdfFilter {
                        flow,
                        id: Some(1),
                        ..Default::default()
                    });
                });
            }
        }),
        6 => smf.modify(ue, |out| {
            let triggers = ReportingTriggers(random.u32(..1 << 16));
            let (period, time) = (ie::MeasurementPeriod(1), ie::TimeThreshold(1));
            group!(
                out,
                UPDATE_URR,
                ie::UrrId(1),
                triggers,
                period,
                time,
                ie::TimeQuota(2),
                ie::VolumeQuota(volume)
            );
        }),
        7 => smf.modify(ue, |out| {
            group!(out, REMOVE_PDR, ie::PdrId(2));
            group!(out, REMOVE_URR, ie::UrrId(1));
        }),
        _ => smf.query_usage(ue),
    }
}

fn damage(random: &mut Rng, bytes: &mut Vec<u8>) {
    // The sequence number is spared, so that no request passes for an earlier one.
    let first = if bytes[0] & 1 == 0 { 8 } else { 16 };
    for _ in 0..random.usize(1..4) {
        if bytes.len() <= first {
            break;
        }
        let at = random.usize(first..bytes.len());
        match random.u8(..12) {
            0 => bytes.truncate(at),
            1 => bytes.extend_from_within(at..),
            2 => bytes[at] = random.u8(..),
            3..6 => bytes[at] = random.choice([0, 1, 2, 0xff]).unwrap(),
            _ => bytes[at] ^= 1 << random.u8(..8),
        }
    }
    let length = (bytes.len() as u16 - 4).to_be_bytes();
    bytes[2..4].copy_from_slice(&length);
    if random.u8(..10) == 0 {
        bytes[random.usize(..4)] ^= 1 << random.u8(..8);
    }
}

#[test]
fn damaged_requests() {
    let mut random = Rng::with_seed(29_244);
    let mut causes = BTreeSet::new();
    // No report goes to the address of a damaged F-SEID.
    let mut rig = Rig::with(|settings| settings.peers = vec!["192.0.2.2/32".parse().unwrap()]);
    for life in 1..=400 {
        rig.become_smf(2, life);
        rig.accept(Smf::associate);
        assert!(rig.node.plane().sessions.is_empty());
        let mut ue = rig.establish(session(random.choice(SHAPES).unwrap(), 1));
        for round in 0..40 {
            let mut bytes = request(&mut random, &mut rig.smf, &mut ue);
            damage(&mut random, &mut bytes);
            let before = rig.node.plane().clone();
            let mut sent = rig.send(&bytes);
            let cause = sent.first().and_then(|response| response.cause);
            if cause != Some(Cause::ACCEPTED) {
                assert_eq!(*rig.node.plane(), before, "{bytes:02x?}");
            }
            rig.check_listing();
            causes.insert(cause.map_or(0, |cause| cause.0));
            sent.retain(|message| message.kind == MessageType::SESSION_REPORT_REQUEST);
            rig.answer(sent);
            if round % 8 == 0 {
                rig.wait(1);
                if rig.node.plane().urrs.contains_key(&(ue.upf_seid, 1)) && !rig.is_stopped(&ue, 1)
                {
                    rig.traffic(&ue, 1, 30, 30);
                }
            }
        }
    }
    assert!(
        causes.is_superset(&[0, 1, 66, 67, 68, 69, 72, 73].into()),
        "{causes:?}"
    );
}
