//! Malformed GTP-U, by hand and by seeded mutation.

use fastrand::Rng;
use twinpath_datapath::Verdict;
use twinpath_upf::n4::{Seid, Usage, UserPlane};
use twinpath_upf::plane::Settings;
use twinpath_upf::rules::{Filter, Pdr};

use crate::buffering::idle;
use crate::build::*;
use crate::rig::{Fate::*, *};
use crate::tunnels::relay;

#[test]
fn a_malformed_pdu_is_a_counted_drop_that_touches_no_session() {
    let sound = Gtpu::pdu(TEID, &[uplink_container(QFI)], &data(UE, SERVER)).bytes();
    let with_byte = |at: usize, value: u8| [&sound[..at], &[value], &sound[at + 1..]].concat();
    let endless = Gtpu::pdu(TEID, &vec![(0x40, vec![0, 0]); 9], &data(UE, SERVER));
    let cases = [
        (vec![], "malformed_gtpu"),
        (sound[..7].to_vec(), "malformed_gtpu"),
        (with_byte(0, 0x54), "malformed_gtpu"),
        (with_byte(0, 0x24), "malformed_gtpu"),
        (with_byte(3, sound[3] + 1), "malformed_gtpu"),
        (with_byte(3, 3), "malformed_gtpu"),
        (with_byte(3, 7), "malformed_gtpu"),
        (with_byte(12, 0), "malformed_gtpu"),
        (with_byte(12, 255), "malformed_gtpu"),
        (endless.bytes(), "malformed_gtpu"),
        (
            Gtpu::pdu(TEID, &[(0xc0, vec![0; 6])], &[]).bytes(),
            "malformed_gtpu",
        ),
        (with_byte(3, 8), "bad_inner_packet"),
        (with_byte(3, sound[3] - 1), "bad_inner_packet"),
        (with_byte(16, 0x55), "bad_inner_packet"),
        (with_byte(16, 0x44), "bad_inner_packet"),
        (with_byte(26, !sound[26]), "bad_inner_packet"),
    ];
    both(|rig| {
        rig.install(&session());
        for (bytes, reason) in &cases {
            // What follows the datagram must not be taken for a part of it.
            let frame = [datagram(GNB, bytes), sound.clone()].concat();
            assert_eq!(rig.send(&frame), Dropped(reason), "{bytes:02x?}");
            assert_eq!(rig.receive((GNB, 2152), bytes), []);
        }
        assert_eq!(
            (rig.plane.usage(SEID, 1), rig.events()),
            (Usage::default(), vec![])
        );
    });
}

#[test]
fn malformed_signalling_is_counted_and_not_answered() {
    both(|rig| {
        rig.install(&session());
        let address = [133, 0, 4, 192, 0, 2, 10];
        let mut empty_extension = Gtpu {
            extensions: vec![(0x40, vec![0, 0])],
            ..Gtpu::signal(1, 1, &[])
        }
        .bytes();
        empty_extension[12] = 0;
        let cases = [
            Gtpu::signal(1, 1, &[]).bytes()[..11].to_vec(),
            empty_extension,
            Gtpu::signal(26, 0, &address).bytes(),
            Gtpu::signal(26, 0, &[16, 0, 0, 0, 1, 133, 0, 5, 192, 0, 2, 10]).bytes(),
            Gtpu::signal(26, 0, &[16, 0, 0, 0, 1, 133, 0, 3, 192, 0, 2]).bytes(),
        ];
        for bytes in &cases {
            assert_eq!(rig.receive((GNB, 2152), bytes), []);
        }
        assert_eq!(
            (rig.plane.stats().malformed, rig.events()),
            (cases.len() as u64, vec![])
        );
    });
}

fn mutate(rng: &mut Rng, bytes: &mut Vec<u8>) {
    for _ in 0..rng.usize(1..4) {
        let at = rng.usize(..bytes.len().min(80));
        match rng.u8(..8) {
            0 => bytes.truncate(at + 1),
            1 => bytes.insert(at, rng.u8(..)),
            2 | 3 => bytes[at] ^= 1 << rng.u8(..8),
            4 | 5 => bytes[at] = rng.choice([0, 1, 2, 0x2c, 0x40, 0x85, 0xc0, 0xff]).unwrap(),
            _ => bytes[at] = rng.u8(..),
        }
    }
}

fn samples() -> Vec<Gtpu> {
    let chains = [
        vec![],
        vec![uplink_container(QFI)],
        vec![
            (0x40, vec![0, 0]),
            (0xc0, vec![0, 1]),
            (0x85, vec![0x10, QFI, 0, 0, 0, 0]),
        ],
        vec![(0x82, vec![0; 6])],
    ];
    let syn = syn(UE_V6, SERVER_V6, &[1, 3, 3, 7, 2, 4, 0xff, 0xff]);
    let [first, later] = fragments(&data(UE, SERVER), 1);
    let payloads = [data(UE, SERVER), data(UE_V6, SERVER_V6), syn, first, later];
    let mut samples = vec![
        Gtpu::signal(1, 1, &[]),
        Gtpu::signal(26, 0, &[16, 0, 0, 0x20, 2, 133, 0, 4, 192, 0, 2, 10]),
    ];
    for teid in [TEID, TEID + 1, 2] {
        for chain in &chains {
            samples.extend(
                payloads
                    .iter()
                    .map(|payload| Gtpu::pdu(teid, chain, payload)),
            );
        }
    }
    samples
}

#[test]
fn mutated_packets_fare_alike_in_both_engines_and_none_goes_uncounted() {
    let (samples, rounds) = (samples(), sized(40_000) / 50);
    with(
        &Settings {
            clamp_mtu: Some(1400),
            ..settings()
        },
        |rig| {
            let mut rules = session_of(&[UE, UE_V6], 2);
            let filters = [Filter {
                spi: Some(1),
                ..Filter::default()
            }];
            let filtered = Pdr {
                filters: Some(filters.into()),
                ..rules.pdrs[UPLINK].clone()
            };
            rules.pdrs = [&[filtered], &rules.pdrs[..]].concat().into();
            rig.install_as(Seid(2), &rules);
            let mut rules = relay(GNB_V6);
            rules.pdrs[UPLINK].remove_container = true;
            rig.install(&idle(rules));

            let rng = &mut Rng::with_seed(3);
            let (mut dropped, mut sent) = (0, 0);
            for _ in 0..rounds {
                let frames = (0..50).map(|_| {
                    let mut bytes = rng.choice(&samples).unwrap().bytes();
                    mutate(rng, &mut bytes);
                    datagram(rng.choice([GNB, GNB_V6]).unwrap(), &bytes)
                });
                for (verdict, out) in rig.run(&frames.collect::<Vec<_>>()) {
                    dropped += u64::from(verdict == Verdict::Drop);
                    if verdict == Verdict::Bounce {
                        sent += 1;
                        let (ipv4, ipv6) = (frame(&data(UE, UE)), frame(&data(UE_V6, UE_V6)));
                        // Whatever is unwrapped has the subscriber's source.
                        if out[26..30] != ipv4[26..30] && out[22..30] != ipv6[22..30] {
                            assert_eq!(Tunnelled::parse(&out).gtpu.teid, 0x3003);
                        }
                    }
                }
                rig.poll();
            }
            assert_eq!(rig.counters().values().sum::<u64>(), dropped);
            assert!(sent > rounds && rig.counters()["malformed_gtpu"] > rounds as u64);
        },
    );
}

#[test]
fn mutated_datagrams_at_the_socket_draw_only_sound_replies() {
    let mut rig = Rig::new(&[twinpath_datapath::Engine::User], &settings(), true);
    rig.install(&relay(GNB));
    let (samples, rng) = (samples(), &mut Rng::with_seed(4));
    let mut kinds = std::collections::BTreeSet::new();
    for round in 0..sized(40_000) {
        // The first two are signalling.
        let among = if round % 2 == 0 {
            &samples[..2]
        } else {
            &samples
        };
        let mut bytes = rng.choice(among).unwrap().bytes();
        mutate(rng, &mut bytes);
        rig.now_ns += MS;
        for fate in rig.receive((GNB, 2152), &bytes) {
            let Tunnel(sent) = fate else {
                panic!("{fate:?} for {bytes:02x?}")
            };
            kinds.insert(sent.gtpu.kind);
        }
    }
    kinds.remove(&254);
    assert_eq!(kinds, [2, 26, 31, 255].into());
}
