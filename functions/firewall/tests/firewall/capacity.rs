//! Rule sets at the sizes that are promised, and beyond the limits.

use std::cmp::Reverse;

use fastrand::Rng;
use twinpath_datapath::built_in::FIREWALL;
use twinpath_datapath::layout::{self, fw_cell, fw_exact_table, fw_settings, fw_tree};
use twinpath_datapath::{Array, Dataplane, Engine, FunctionInstance, Offline};
use twinpath_firewall::tables::{self as firewall, Error, Limit};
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
    println!("{} bytes a prefix", firewall.bytes() / rules.len());
    assert!(
        firewall.bytes() < 120 * rules.len(),
        "{} bytes",
        firewall.bytes()
    );
}

#[test]
fn ten_thousand_range_rules_of_every_shape() {
    let mut rng = Rng::with_seed(13);
    for (name, shape) in RANGE_SHAPES {
        for (ipv6_percent, narrowest_first) in [(0, false), (100, false), (30, true)] {
            let mut rules = generate::rules(&mut rng, shape, sized(10_000), ipv6_percent);
            if narrowest_first {
                rules.sort_by_key(|rule| Reverse(generate::bits_fixed(rule)));
            }
            let packets = generate::packets(&mut rng, &rules, sized(3000));
            let firewall = check(name, Action::Drop, &rules, &cases(&rules, &packets));
            assert!(
                firewall.counts().trees <= 12,
                "{name}: {:?}",
                firewall.counts()
            );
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
    let mut rules = generate::rules(&mut rng, generate::access_list, sized(100_000), 30);
    rules.sort_by_key(|rule| Reverse(generate::bits_fixed(rule)));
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

/// The verifier sees the settings and not the arrays, so no rule set takes more than these do.
#[test]
fn the_worst_settings_take_under_half_of_the_verifiers_budget() {
    twinpath_lab::require_root!();
    [0, 1].into_iter().for_each(load_the_worst_settings);
}

fn load_the_worst_settings(has_lines: u16) {
    let table = fw_exact_table {
        pilots: 1 << 20,
        slots: 5 << 20,
    };
    let trees = std::array::from_fn(|nth| {
        let root = fw_cell {
            first: 256 * nth as u32,
            mask: 255,
            word: 0,
            shift: 56,
        };
        fw_tree {
            root,
            best: 10 + 4 * nth as u32,
            unused: 0,
        }
    });
    let dataplane = Dataplane::offline(Engine::Kernel).unwrap();
    let connections = dataplane.session_table(100_000).unwrap();
    let settings = fw_settings {
        seed: dataplane.seed(),
        exact4: table,
        exact6: table,
        best_ranked: 2,
        best_source: 2,
        best_destination: 6,
        best_tree: 10,
        hits_per_cpu: 1024,
        exact_hits_per_cpu: 1024,
        default_drops: 1,
        drops_unreadable: 1,
        drops_any: 1,
        tracking: layout::FW_OPENS,
        established: 402,
        is_prefilter: 0,
        cache_sets: 8192,
        has_long_lists: 1,
        has_lines,
        hashed: [layout::fw_hashed {
            first: 2,
            pairs: 1000 * u32::from(has_lines),
            mask: !0xffff,
        }; 2],
        direct: [layout::fw_direct {
            first: 8,
            bits: 20 * u32::from(has_lines),
        }; 2],
        timeouts: connections
            .fit(layout::session_timeouts::new(7440, 120))
            .unwrap(),
        trees4: trees,
        trees6: trees,
    };
    fn array<T: bytemuck::Pod>(dataplane: &Dataplane) -> Array {
        dataplane.array::<T>(1000).unwrap().share()
    }
    let arrays = [
        ("fw_pilots4", array::<u64>(&dataplane)),
        ("fw_pilots6", array::<u64>(&dataplane)),
        ("fw_exact4", array::<layout::fw_exact4>(&dataplane)),
        ("fw_exact6", array::<layout::fw_exact6>(&dataplane)),
        ("fw_sources", array::<layout::tp_trie_slot>(&dataplane)),
        ("fw_destinations", array::<layout::tp_trie_slot>(&dataplane)),
        ("fw_lines", array::<layout::fw_line>(&dataplane)),
        ("fw_cells", array::<fw_cell>(&dataplane)),
        ("fw_boxes4", array::<layout::fw_box4>(&dataplane)),
        ("fw_boxes6", array::<layout::fw_box6>(&dataplane)),
        ("fw_cache", array::<layout::fw_cache_set>(&dataplane)),
        ("fw_cache_loads", array::<layout::fw_cache_load>(&dataplane)),
        ("fw_hits", array::<u64>(&dataplane)),
        ("fw_exact_hits", array::<u64>(&dataplane)),
        ("fw_noticed", array::<u64>(&dataplane)),
    ];
    let own = arrays.into_iter().map(|(name, array)| (name.into(), array));
    let added = twinpath_firewall::tables::added::Added::new(&dataplane).unwrap();
    let connections = connections.arrays_with_tcp("fw_connections");
    let arrays = own.chain(connections.unwrap()).chain(added.arrays());
    let arrays = arrays.chain(dataplane.fragment_arrays());
    let instance = FunctionInstance::new(&dataplane, &FIREWALL, &settings, arrays).unwrap();
    let chain = [instance.clone(), instance];
    let offline =
        Offline::new(&dataplane, Engine::Kernel, &chain).unwrap_or_else(|e| panic!("{e}"));
    for program in offline.programs() {
        let instructions = program.verified_instructions().unwrap();
        println!("{instructions} instructions verified");
        assert!(instructions < 500_000);
    }
}
