//! Both engines allocate from one pool at once.

use std::collections::BTreeMap;
use std::sync::Barrier;
use std::thread;

use fastrand::Rng;
use twinpath_datapath::user::{self, BATCH, CpuSlot};
use twinpath_datapath::{Dataplane, Engine, Offline, Packet, PortOptions, egress};
use twinpath_lab::require_root;

use super::*;
use crate::stress::run_in_cpu_slot;
use crate::twin::{SECOND_NS, sized};

const CAP: usize = 60;

/// Sends flows from more endpoints than the caps allow. Gives each translation that it saw.
fn send(
    mut rng: Rng,
    now_ns: u64,
    mut run: impl FnMut(&mut [Packet]) -> Vec<Verdict>,
) -> Vec<(SocketAddr, SocketAddr)> {
    let mut seen = Vec::new();
    for _ in 0..20 {
        let sources = [(); BATCH].map(|()| inside(rng.u8(1..=8), rng.u16(..100)));
        let mut packets = sources.map(|from| Packet {
            bytes: data(flow(UDP, from, remote(rng.u8(1..4), 80))).frame(),
            missing: 0,
            now_ns,
        });
        let verdicts = run(&mut packets);
        for ((from, packet), verdict) in sources.into_iter().zip(&packets).zip(verdicts) {
            assert_ne!(verdict, Verdict::Linux, "a packet left untranslated");
            if verdict == Verdict::Bounce {
                seen.push((from, source_of(&packet.bytes)));
            }
        }
    }
    seen
}

#[test]
fn racing_engines_never_give_a_port_twice_nor_pass_the_cap() {
    require_root!();
    race(1000, |seen| {
        let mappings: BTreeMap<_, _> = seen.iter().copied().collect();
        let ports: BTreeSet<_> = mappings.values().collect();
        assert_eq!(mappings.len(), seen.len(), "an endpoint has two ports");
        assert_eq!(ports.len(), seen.len(), "a port has two endpoints");
        assert!(seen.len() > 4 * CAP, "{}", seen.len());
    });
}

#[test]
fn nor_do_they_pass_it_while_they_take_ports_from_each_other() {
    require_root!();
    race(400, |seen| assert!(seen.len() > 400, "{}", seen.len()));
}

/// Gives `check` the translations of each round.
fn race(ports: u16, check: fn(&BTreeSet<(SocketAddr, SocketAddr)>)) {
    // More threads than CPUs, so that some are stopped in the middle of an allocation.
    let workers = (thread::available_parallelism().unwrap().get() + 2).min(16);
    let dataplane = Dataplane::new(1, workers).unwrap();
    let settings = Settings {
        ports: Some(2000..=1999 + ports),
        max_ports_per_host: Some(CAP as u16),
        ..settings()
    };
    let tables = Tables::new(&dataplane, 4096).unwrap();
    let nat = Nat::compile(&dataplane, settings, &[], tables).unwrap();
    let functions = [nat.instance().clone()];
    let mut xdp = Offline::new(&dataplane, Engine::Kernel, &functions).unwrap();
    let egress = egress::offline(&dataplane).unwrap();
    let chain = &user::Chain::new(&dataplane, PortOptions::default(), &functions, &egress).unwrap();
    let mut cpu_slots: Vec<_> = (0..workers)
        .map(|nth| CpuSlot::new(&dataplane, nth))
        .collect();

    let mut seeds = Rng::with_seed(1);
    // Each round finds the mappings of the one before expired, and reuses their records.
    for round in 1..=sized(20) as u64 {
        let (now_ns, start) = (round * 400 * SECOND_NS, &Barrier::new(workers + 1));
        let seen: BTreeSet<_> = thread::scope(|scope| {
            let threads = cpu_slots.iter_mut().map(|cpu_slot| {
                let rng = seeds.fork();
                scope.spawn(move || {
                    start.wait();
                    send(rng, now_ns, |packets| {
                        run_in_cpu_slot(cpu_slot, chain, packets)
                    })
                })
            });
            let threads: Vec<_> = threads.collect();
            start.wait();
            let in_xdp = send(seeds.fork(), now_ns, |packets| xdp.run(packets).unwrap());
            let in_workers = threads.into_iter().flat_map(|t| t.join().unwrap());
            in_workers.chain(in_xdp).collect()
        });
        check(&seen);
        let most = nat
            .usage(seconds(now_ns))
            .hosts
            .into_iter()
            .map(|it| it.1[0])
            .max();
        assert!(most <= Some(CAP as u64), "{most:?}");
    }
}
