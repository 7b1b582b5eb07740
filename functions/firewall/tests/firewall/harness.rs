//! Runs frames through a compiled firewall, and holds it to the model.

use std::collections::BTreeMap;

use twinpath_datapath::{Dataplane, Offline, Verdict};
use twinpath_firewall::tables::{self as firewall, Firewall};
use twinpath_rules::rule::{Action, Rule};
use twinpath_testkit::engines::engines;
pub use twinpath_testkit::engines::sized;

use crate::model::{self, Packet};

/// A frame, and what the firewall should make of it.
pub struct Case {
    pub frame: Vec<u8>,
    /// `None` for a frame that is not IP.
    pub packet: Option<Packet>,
    pub first_match: Option<usize>,
}

impl Case {
    pub fn new(rules: &[Rule], packet: Packet, frame: Vec<u8>) -> Self {
        Self {
            frame,
            packet: Some(packet),
            first_match: model::first_match(rules, &packet),
        }
    }
}

/// With no, one and two VLAN tags in turn.
pub fn cases(rules: &[Rule], packets: &[Packet]) -> Vec<Case> {
    let case = |(nth, packet): (usize, &Packet)| Case::new(rules, *packet, packet.frame(nth % 3));
    packets.iter().enumerate().map(case).collect()
}

/// Checks verdicts, hits and reasons for drops. Both engines use one set of tables; without the
/// privilege for that, the test says so and checks the user engine alone.
pub fn check(name: &str, default: Action, rules: &[Rule], cases: &[Case]) -> Firewall {
    let engines = engines();
    let dataplane = Dataplane::offline(engines[0]).unwrap();
    let firewall = firewall::compile(&dataplane, default, rules)
        .unwrap_or_else(|error| panic!("{name}: {error:?}"));
    assert_eq!(firewall.len(), rules.len());

    let mut hits = BTreeMap::new();
    let mut drops = BTreeMap::from([("default", 0), ("rule", 0), ("unreadable", 0)]);
    for &engine in engines {
        let chain = [firewall.instance().clone()];
        let mut offline =
            Offline::new(&dataplane, engine, &chain).unwrap_or_else(|e| panic!("{e}"));
        let mut frames: Vec<_> = cases.iter().map(|case| case.frame.clone().into()).collect();
        let verdicts = offline.run(&mut frames).unwrap();

        for ((case, verdict), frame) in cases.iter().zip(verdicts).zip(frames) {
            let (action, reason) = match (case.first_match, &case.packet) {
                (Some(index), _) => {
                    hits.entry(index).or_insert((rules[index], 0)).1 += 1;
                    (rules[index].action, "rule")
                }
                (None, Some(_)) => (default, "default"),
                (None, None) => (Action::Allow, "default"),
            };
            *drops.get_mut(reason).unwrap() += u64::from(action == Action::Drop);
            let expected = if action == Action::Drop {
                Verdict::Drop
            } else {
                Verdict::Linux
            };
            let rule = case
                .first_match
                .map(|index| (index, rules[index].to_string()));
            assert_eq!(
                verdict, expected,
                "{name}, {engine:?}: {:?}, {rule:?}",
                case.packet
            );
            assert_eq!(frame.bytes, case.frame);
        }

        let mut counted: Vec<_> = firewall.hits().collect();
        counted.sort_by_key(|hit| hit.index);
        assert_eq!(counted.len(), hits.len(), "{name}, {engine:?}: rules hit");
        for (hit, (&index, &(rule, packets))) in counted.iter().zip(&hits) {
            assert_eq!(
                (hit.index, hit.rule, hit.packets),
                (index, rule, packets),
                "{name}"
            );
        }
        let counters = firewall.instance().counters(0);
        let (of_drops, events): (Vec<_>, Vec<_>) = counters.into_iter().partition(|c| c.drops);
        assert!(events.iter().all(|event| event.value == 0), "{events:?}");
        let counted: BTreeMap<_, _> = of_drops.iter().map(|c| (c.name, c.value)).collect();
        assert_eq!(counted, drops, "{name}, {engine:?}");
    }
    firewall
}
