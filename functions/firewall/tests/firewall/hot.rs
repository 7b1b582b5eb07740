//! The hot rules of a firewall drop nothing that the firewall would allow.

use std::sync::Arc;

use fastrand::Rng;
use twinpath_datapath::{Dataplane, Engine, FunctionInstance, Offline, Verdict, WorkingSet};
use twinpath_firewall::tables::{self as firewall, Firewall, HotRules, MAX_HOT_RULES};
use twinpath_rules::rule::{Action, Rule};

use crate::generate;
use crate::harness::sized;
use crate::model::Packet;

/// Whether each is dropped.
fn run(
    dataplane: &Dataplane,
    engine: Engine,
    firewall: &FunctionInstance,
    packets: &[Packet],
) -> Vec<bool> {
    let mut chain = Offline::new(dataplane, engine, std::slice::from_ref(firewall)).unwrap();
    let mut frames: Vec<_> = packets
        .iter()
        .map(|packet| packet.frame(0).into())
        .collect();
    let verdicts = chain.run(&mut frames).unwrap();
    verdicts.into_iter().map(|v| v == Verdict::Drop).collect()
}

fn hits(firewall: &Firewall) -> u64 {
    firewall.hits().map(|hit| hit.packets).sum()
}

#[test]
fn they_drop_the_flood_and_nothing_that_is_allowed() {
    let engine = twinpath_testkit::engines::engines()[0];
    let shapes = [
        generate::anything,
        generate::nested_lists,
        generate::access_list,
    ];
    for (seed, shape) in (0..).zip(shapes) {
        let mut rng = Rng::with_seed(seed);
        let rules = generate::rules(&mut rng, shape, 300, 30);
        let dataplane = Dataplane::offline(engine).unwrap();
        let large = Arc::new(firewall::compile(&dataplane, Action::Allow, &rules).unwrap());
        let in_large =
            |packets: &[Packet]| run(&dataplane, Engine::User, large.instance(), packets);

        let flood = generate::packets(&mut rng, &rules, 200);
        let mut hot_rules = HotRules::new(large.clone());
        assert!(!hot_rules.look(), "nothing has been hit");
        in_large(&flood.repeat(32));
        assert!(hot_rules.look());
        let mut small = hot_rules.offload(&dataplane).unwrap();
        assert!(!hot_rules.look(), "the same rules are hot");

        let in_small = |packets: &[Packet]| run(&dataplane, engine, small.instance(), packets);
        assert_eq!(in_small(&flood), in_large(&flood), "seed {seed}");
        let others = generate::packets(&mut rng, &rules, sized(10_000));
        let verdicts = in_small(&others).into_iter().zip(in_large(&others));
        let mut dropped = 0;
        for (packet, (early, at_all)) in others.iter().zip(verdicts) {
            assert!(at_all || !early, "seed {seed}: {packet:?}");
            dropped += u64::from(early);
        }
        dropped += in_large(&flood).iter().filter(|&&is| is).count() as u64;

        let before = hits(&large);
        small.credit();
        drop(small);
        assert_eq!(hits(&large) - before, dropped, "each is credited once");
    }
}

#[test]
fn the_busiest_are_chosen_and_the_working_set_is_seen() {
    let mut rng = Rng::with_seed(1);
    let drop = |rule| Rule {
        action: Action::Drop,
        ..rule
    };
    let rules = generate::rules(&mut rng, generate::exact, 40_000, 0);
    let rules: Vec<_> = rules.into_iter().map(drop).collect();
    let packets = rules
        .iter()
        .map(|rule| generate::packet_near(&mut rng, rule, 0));
    let packets: Vec<_> = packets.collect();
    let dataplane = Dataplane::offline(Engine::User).unwrap();
    let large = Arc::new(firewall::compile(&dataplane, Action::Allow, &rules).unwrap());
    let send = |packets: &[Packet]| run(&dataplane, Engine::User, large.instance(), packets);

    let mut in_use = WorkingSet::of(large.instance());
    send(&packets[..100]);
    assert!(in_use.look(0.1) < 50_000);
    send(&packets);
    // Two entries share a line, and nearly all lines have one.
    assert!((1_100_000..1_600_000).contains(&in_use.look(0.1)));
    assert_eq!(in_use.look(2.0), 0);

    let (warm, busy) = (&packets[..6000], &packets[5900..6000]);
    let mut hot_rules = HotRules::new(large.clone());
    for _ in 0..2 {
        send(&[warm.repeat(32), busy.repeat(100)].concat());
        hot_rules.look();
    }
    let small = hot_rules.offload(&dataplane).unwrap();
    assert_eq!(hot_rules.offloaded(), MAX_HOT_RULES);
    let caught = run(&dataplane, Engine::User, small.instance(), busy);
    assert!(caught.iter().filter(|&&is| is).count() >= 95);
}
