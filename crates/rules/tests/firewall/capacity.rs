//! Rule sets at the sizes that are promised, and beyond the limits.

use fastrand::Rng;
use twinpath_datapath::{Dataplane, Engine, Offline};
use twinpath_rules::firewall::{self, Error, Limit};
use twinpath_rules::rule::{Action, Rule};

use crate::generate::{self, RANGE_SHAPES};
use crate::harness::{Case, cases, check, sized};
use crate::model;

#[test]
fn five_million_exact_rules() {
    let mut rng = Rng::with_seed(10);
    let rules = generate::rules(&mut rng, generate::exact, sized(5_000_000), 30);
    // Random 5-tuples are too far apart for a packet near one to match another.
    let cases = (0..sized(100_000)).map(|_| {
        let index = rng.usize(..rules.len());
        let packet = generate::packet_near(&mut rng, &rules[index], 10);
        let first_match = model::first_match(&rules[index..=index], &packet).map(|_| index);
        Case {
            frame: packet.frame(0),
            packet: Some(packet),
            first_match,
        }
    });
    let firewall = check("exact", Action::Allow, &rules, &cases.collect::<Vec<_>>());
    assert_eq!(firewall.counts().exact, rules.len());
}

#[test]
fn an_exact_ipv6_rule_takes_under_80_bytes() {
    let rules = generate::rules(&mut Rng::with_seed(11), generate::exact, 50_000, 100);
    let dataplane = Dataplane::offline(Engine::User).unwrap();
    let firewall = firewall::compile(&dataplane, Action::Allow, &rules).unwrap();
    assert!(
        firewall.bytes() < 80 * rules.len(),
        "{} bytes",
        firewall.bytes()
    );
}

#[test]
fn a_million_prefixes() {
    let mut rng = Rng::with_seed(12);
    let rules = generate::rules(&mut rng, generate::block_list, sized(1_000_000), 40);
    let packets = generate::packets(&mut rng, &rules, 500);
    let firewall = check("block list", Action::Drop, &rules, &cases(&rules, &packets));
    assert_eq!(firewall.counts().prefixes, rules.len());
    assert!(
        firewall.bytes() < 100 * rules.len(),
        "{} bytes",
        firewall.bytes()
    );
}

#[test]
fn ten_thousand_range_rules_of_every_shape() {
    let mut rng = Rng::with_seed(13);
    for (name, shape) in RANGE_SHAPES {
        for ipv6_percent in [0, 100] {
            let rules = generate::rules(&mut rng, shape, sized(10_000), ipv6_percent);
            let packets = generate::packets(&mut rng, &rules, sized(3000));
            let firewall = check(name, Action::Drop, &rules, &cases(&rules, &packets));
            assert!(
                firewall.bytes() < 100 << 20,
                "{name}: {} bytes",
                firewall.bytes()
            );
        }
    }
}

#[test]
fn a_hundred_thousand_rules_of_an_access_list() {
    let mut rng = Rng::with_seed(14);
    let rules = generate::rules(&mut rng, generate::access_list, sized(100_000), 30);
    let packets = generate::packets(&mut rng, &rules, sized(3000));
    check(
        "access list",
        Action::Drop,
        &rules,
        &cases(&rules, &packets),
    );
}

#[test]
fn the_first_rule_beyond_a_limit_is_named() {
    let mut rng = Rng::with_seed(15);
    let dataplane = Dataplane::offline(Engine::User).unwrap();
    let exact = generate::exact(&mut rng, false);
    let limits = [
        (
            generate::block_list(&mut rng, false),
            firewall::MAX_PREFIX_RULES,
            Limit::Prefixes,
        ),
        (crate::DROP_ALL, firewall::MAX_RANGE_RULES, Limit::Ranges),
    ];
    for (rule, room, expected) in limits {
        let mut rules: Vec<Rule> = vec![rule; room + 3];
        rules[0] = exact;
        let Err(Error::DoesNotFit { index, limit }) =
            firewall::compile(&dataplane, Action::Allow, &rules)
        else {
            panic!("{expected:?} was not refused");
        };
        assert_eq!((index, limit), (room + 1, expected));
    }
}

#[test]
fn every_structure_at_once_takes_under_half_of_the_verifiers_budget() {
    twinpath_lab::require_root!();
    let rules = generate::rules(&mut Rng::with_seed(16), generate::anything, 2000, 50);
    let dataplane = Dataplane::offline(Engine::Kernel).unwrap();
    let firewall = firewall::compile(&dataplane, Action::Drop, &rules).unwrap();
    let chain = [firewall.instance().clone(), firewall.instance().clone()];
    let offline =
        Offline::new(&dataplane, Engine::Kernel, &chain).unwrap_or_else(|e| panic!("{e}"));
    for program in offline.programs() {
        let instructions = program.verified_instructions().unwrap();
        println!(
            "{instructions} instructions verified, {:?}",
            firewall.counts()
        );
        assert!(instructions < 500_000);
    }
}
