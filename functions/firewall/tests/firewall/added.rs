//! Added rules, in both engines, against a scan of them and then of the firewall's own.

use std::sync::Arc;

use fastrand::Rng;
use twinpath_datapath::{Dataplane, Engine, FunctionInstance, Offline, Verdict};
use twinpath_firewall::tables::added::{Added, MAX_ADDED, MAX_ALIKE, MAX_SHAPES, NEVER, Refusal};
use twinpath_firewall::tables::{self as firewall, Firewall, HotRules};
use twinpath_rules::rule::{Action, Rule};
use twinpath_testkit::engines::engines;

use crate::harness::sized;
use crate::model::{self, Header, Packet, UDP};
use crate::{generate, packet};

struct Rig {
    dataplane: Dataplane,
    engines: &'static [Engine],
    added: Added,
    firewall: Arc<Firewall>,
}

impl Rig {
    fn new(room: usize, own: &[Rule]) -> Self {
        let engines = engines();
        let dataplane = Dataplane::offline(engines[0]).unwrap();
        let added = Added::with_room(&dataplane, room).unwrap();
        let firewall = firewall::compile_behind(&dataplane, Action::Allow, own, None, &added);
        Self {
            firewall: Arc::new(firewall.unwrap()),
            dataplane,
            engines,
            added,
        }
    }

    fn load(&self, instance: &FunctionInstance) -> Vec<Offline> {
        let load = |&engine| Offline::new(&self.dataplane, engine, std::slice::from_ref(instance));
        let loaded = self.engines.iter().map(load);
        loaded
            .map(|it| it.unwrap_or_else(|e| panic!("{e}")))
            .collect()
    }

    fn add(&self, lines: &[impl AsRef<str>], expiry_ns: u64) -> Result<usize, Refusal> {
        let rules = lines.iter().map(|it| (rule(it.as_ref()), expiry_ns));
        self.added.add(&Vec::from_iter(rules), || ())
    }
}

fn rule(line: &str) -> Rule {
    line.parse().unwrap()
}

/// Whether each is dropped at that time, on which the engines must agree.
fn drops(engines: &mut [Offline], packets: &[Packet], now_ns: u64) -> Vec<bool> {
    let run = |engine: &mut Offline| {
        let frame = |packet: &Packet| {
            let mut frame = twinpath_datapath::Packet::from(packet.frame(0));
            frame.now_ns = now_ns;
            frame
        };
        let verdicts = engine.run(&mut Vec::from_iter(packets.iter().map(frame)));
        Vec::from_iter(verdicts.unwrap().into_iter().map(|it| it == Verdict::Drop))
    };
    let mut all = Vec::from_iter(engines.iter_mut().map(run));
    all.dedup();
    assert_eq!(all.len(), 1, "the engines differ");
    all.remove(0)
}

#[test]
fn they_agree_with_the_model_as_they_come_and_go() {
    let mut rng = Rng::with_seed(1);
    let own = generate::rules(&mut rng, generate::anything, 50, 40);
    let rig = Rig::new(MAX_ADDED, &own);
    let mut engines = rig.load(rig.firewall.instance());
    let shapes = [
        generate::anything,
        generate::exact,
        generate::nested_lists,
        generate::access_list,
        generate::block_list,
    ];
    let (mut added, mut decided) = (Vec::new(), 0);
    for shape in shapes.repeat(3) {
        added.retain(|rule| rng.u8(..4) == 0 || !rig.added.remove(rule));
        for rule in generate::rules(&mut rng, shape, 80, 40) {
            if rig.added.add(&[(rule, NEVER)], || ()) == Ok(1) {
                added.push(rule);
            }
        }
        let all = [&added[..], &own].concat();
        let packets = generate::packets(&mut rng, &all, sized(2000));
        let hits = || Vec::from_iter(rig.added.list_from(0).map(|it| (it.rule, it.packets)));
        let mut due = hits();
        for (packet, dropped) in packets.iter().zip(drops(&mut engines, &packets, 1)) {
            let first = model::first_match(&all, packet);
            let action = first.map_or(Action::Allow, |at| all[at].action);
            assert_eq!(dropped, action == Action::Drop, "{packet:?}, {first:?}");
            if let Some((_, hits)) = first.and_then(|at| due.get_mut(at)) {
                *hits += engines.len() as u64;
                decided += 1;
            }
        }
        assert_eq!(hits(), due);
    }
    assert!(decided > sized(10_000), "{decided}");
}

#[test]
fn lifetimes_and_the_opening_need_no_process() {
    let rig = Rig::new(10, &[rule("drop udp")]);
    let mut engines = rig.load(rig.firewall.instance());
    let mut dropped = |now| {
        drops(
            &mut engines,
            &[packet(false, UDP, Header::Ports(1, 2))],
            now,
        )[0]
    };
    assert_eq!(rig.add(&["192.0.2.1"], 100), Ok(1));
    assert_eq!(rig.add(&["allow udp"], 200), Ok(1));
    assert_eq!(
        [99, 100, 199, 200].map(&mut dropped),
        [true, false, false, true]
    );
    assert_eq!(rig.add(&["drop from 192.0.2.1"], 150), Ok(0));
    assert_eq!([149, 150].map(&mut dropped), [true, false]);
    rig.added.sweep(150);
    assert_eq!(rig.added.count(), 1);
    rig.added.sweep(200);
    assert!(dropped(300));
}

#[test]
fn a_prefilter_obeys_them() {
    let rig = Rig::new(10, &[rule("drop udp to any port 2")]);
    let [flood, other] = [2, 3].map(|port| packet(false, UDP, Header::Ports(1, port)));
    let mut large = rig.load(rig.firewall.instance());
    drops(&mut large, &[flood; 64], 1);
    let mut hot_rules = HotRules::new(rig.firewall.clone());
    assert!(hot_rules.look());
    let small = hot_rules.offload(&rig.dataplane).unwrap();
    let mut prefilter = rig.load(small.instance());
    assert_eq!(drops(&mut prefilter, &[flood, other], 1), [true, false]);

    rig.add(&["allow to any port 2", "192.0.2.0/24"], NEVER)
        .unwrap();
    assert_eq!(drops(&mut prefilter, &[flood, other], 1), [false, true]);
    let hits = Vec::from_iter(rig.added.list_from(0).map(|it| it.packets));
    assert_eq!(
        hits,
        [0, prefilter.len() as u64],
        "the allowed go on to be counted"
    );
}

#[test]
fn limits_refuse_the_whole_batch() {
    let rig = Rig::new(MAX_ADDED, &[]);
    let alike = Vec::from_iter((0..=MAX_ALIKE).map(|n| format!("drop udp from any port {n}")));
    let last = rule(&alike[MAX_ALIKE]);
    assert_eq!(rig.add(&alike, NEVER), Err(Refusal::Alike(last)));
    let shapes = (0..=MAX_SHAPES).map(|n| {
        let (from, to) = (16 + n / 64, 16 + n % 64);
        format!("drop from {:x}::/{from} to 3000::/{to}", 0x2000 + n)
    });
    let refusal = rig.add(&Vec::from_iter(shapes), NEVER);
    assert!(matches!(refusal, Err(Refusal::Shapes(_))), "{refusal:?}");
    assert_eq!(
        rig.add(&["allow established"], NEVER),
        Err(Refusal::Established)
    );
    assert_eq!(rig.added.count(), 0);

    let host = |n: usize| std::net::Ipv4Addr::from(0xc612_0000 + n as u32);
    let hosts = Vec::from_iter((0..MAX_ADDED).map(|n| host(n).to_string()));
    assert_eq!(rig.add(&hosts, NEVER), Ok(MAX_ADDED));
    assert_eq!(rig.add(&["192.0.2.1"], NEVER), Err(Refusal::Full));
    // Places are reused, each after a wait.
    let mut waits = 0;
    for (n, old) in hosts[..10_000].iter().enumerate() {
        assert!(rig.added.remove(&rule(old)));
        let new = rule(&host(MAX_ADDED + n).to_string());
        assert_eq!(rig.added.add(&[(new, NEVER)], || waits += 1), Ok(1));
    }
    assert!((1..=3).contains(&waits), "{waits}");
    let numbers = (0..MAX_ADDED + 20_000).step_by(97);
    let from = |n| Packet {
        source: host(n).into(),
        ..packet(false, UDP, Header::Ports(1, 2))
    };
    let packets = Vec::from_iter(numbers.clone().map(from));
    let due = Vec::from_iter(numbers.map(|n| (10_000..MAX_ADDED + 10_000).contains(&n)));
    assert_eq!(
        drops(&mut rig.load(rig.firewall.instance()), &packets, 1),
        due
    );
}
