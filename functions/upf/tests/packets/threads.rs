//! Both engines and the control code at once.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread;

use twinpath_datapath::user::{BATCH, Buffer, Chain, CpuSlot};
use twinpath_datapath::{Engine, Offline, Packet, Verdict};
use twinpath_upf::n4::{Seid, UserPlane};
use twinpath_upf::rules::{Indices, Qer};

use crate::buffering::idle;
use crate::build::*;
use crate::meters::{count, with_urrs};
use crate::rig::*;
use crate::tables::nth_ue;

/// The clock stands still.
const NOW_NS: u64 = 1000 * MS;

fn worker(rig: &Rig, nth: usize) -> (Chain, CpuSlot) {
    let functions = [rig.plane.instance().clone()];
    let chain = Chain::new(&rig.dataplane, rig.port, &functions, &rig.egress).unwrap();
    (chain, CpuSlot::new(&rig.dataplane, nth))
}

enum Sender {
    Kernel(Offline),
    Worker(Chain, CpuSlot),
}

impl Sender {
    /// Two workers, and the kernel engine if it may run.
    fn all(rig: &Rig) -> Vec<Self> {
        let workers = [1, 2]
            .map(|nth| worker(rig, nth))
            .map(|(chain, cpu_slot)| Self::Worker(chain, cpu_slot));
        let kernel = engines()
            .contains(&Engine::Kernel)
            .then(|| rig.chain(Engine::Kernel));
        workers
            .into_iter()
            .chain(kernel.map(Self::Kernel))
            .collect()
    }

    /// Sends a batch of copies, and gives those that leave.
    fn send(&mut self, frame: &[u8], copies: usize) -> Vec<Vec<u8>> {
        match self {
            Self::Kernel(chain) => {
                let mut packets = vec![
                    Packet {
                        now_ns: NOW_NS,
                        ..frame.to_vec().into()
                    };
                    copies
                ];
                let verdicts = chain.run(&mut packets).unwrap().into_iter();
                verdicts
                    .zip(packets)
                    .filter(|(v, _)| *v == Verdict::Bounce)
                    .map(|(_, p)| p.bytes)
                    .collect()
            }
            Self::Worker(chain, cpu_slot) => {
                let mut memories = vec![[&[0; 128], frame].concat(); copies];
                let buffers = memories.iter_mut().map(|memory| Buffer {
                    frame: 128..memory.len(),
                    memory,
                    missing: 0,
                    now_ns: NOW_NS,
                });
                let outcomes = cpu_slot.run(chain, buffers).zip(&memories);
                let left = outcomes.filter(|(outcome, _)| outcome.verdict == Verdict::Bounce);
                left.map(|(outcome, memory)| memory[outcome.frame].to_vec())
                    .collect()
            }
        }
    }
}

/// Runs `send` over and over on a thread for each sender, for as long as `control` takes.
fn during(
    rig: &mut Rig,
    send: impl Fn(usize, &mut Sender) + Sync,
    control: impl FnOnce(&mut Rig, &dyn Fn()),
) {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let (senders, stop, rounds) = (Sender::all(rig), AtomicBool::new(false), AtomicU64::new(0));
    thread::scope(|scope| {
        let (stop, rounds, send) = (&stop, &rounds, &send);
        let spawn = |(nth, mut sender)| {
            scope.spawn(move || {
                let _stop = Stop(stop);
                loop {
                    send(nth, &mut sender);
                    rounds.fetch_add(1, Ordering::Relaxed);
                    if stop.load(Ordering::Relaxed) {
                        break;
                    }
                }
            });
        };
        senders.into_iter().enumerate().for_each(spawn);
        let _stop = Stop(stop);
        let let_some_pass = || {
            let seen = rounds.load(Ordering::Relaxed);
            while rounds.load(Ordering::Relaxed) < seen + 4 {
                assert!(!stop.load(Ordering::Relaxed), "a sender has failed");
                thread::sleep(std::time::Duration::from_micros(50));
            }
        };
        control(rig, &let_some_pass);
    });
}

#[test]
fn a_bit_rate_is_exact_among_threads() {
    for qers in [&[0][..], &[1, 0]] {
        // A packet of 125 bytes takes a microsecond, and the burst is 50 ms.
        let (mut rig, mut rules) = (Rig::new(engines(), &settings(), true), session());
        let qer = |id, uplink_kbps| Qer {
            id,
            uplink_kbps,
            ..rules.qers[0]
        };
        rules.qers = [qer(1, 1_000_000), qer(2, 2_000_000)].into();
        rules.pdrs[UPLINK].qers = Indices::new(qers).unwrap();
        rig.install(&rules);
        let (frame, passed) = (uplink(&numbered(UE, SERVER, 125, 0)), AtomicU64::new(0));
        let send = |_, sender: &mut Sender| {
            passed.fetch_add(sender.send(&frame, BATCH).len() as u64, Ordering::Relaxed);
        };
        during(&mut rig, send, |rig, let_some_pass| {
            while rig.counters()["rate_exceeded"] < 1000 {
                let_some_pass();
            }
        });
        assert_eq!(passed.into_inner(), 50_001);
        assert_eq!(rig.plane.usage(SEID, 1).uplink, count(50_001, 125));
    }
}

#[test]
fn last_reports_add_up_to_what_was_sent_while_cells_are_reused() {
    let mut rig = Rig::new(engines(), &settings(), true);
    let (packet, passed) = (numbered(SERVER, UE, 100, 0), AtomicU64::new(0));
    let send = |_, sender: &mut Sender| {
        for out in sender.send(&frame(&packet), BATCH) {
            assert_eq!(Tunnelled::parse(&out), downlink(&packet));
            passed.fetch_add(1, Ordering::Relaxed);
        }
    };
    let mut reported = 0;
    during(&mut rig, send, |rig, let_some_pass| {
        for round in 0..sized(400) as u32 {
            rig.install(&session());
            let_some_pass();
            // Another session takes whatever cells are free, with rules that would show.
            let mut other = with_urrs(session_of(&[nth_ue(round)], 2), 8);
            other.fars[DOWNLINK].tunnel = Some(tunnel(OTHER_GNB, 1));
            for _ in 0..50 {
                rig.install(&session());
                rig.install_as(Seid(2), &other);
            }
            rig.plane.remove(SEID);
            let usage = rig.plane.usage(SEID, 1).downlink;
            assert_eq!(usage.bytes, usage.packets * 100);
            reported += usage.packets;
            rig.plane.settle(SEID);
        }
    });
    assert_eq!(passed.into_inner(), reported);
    assert!(reported > 0);
}

#[test]
fn each_senders_packets_are_buffered_in_its_order() {
    let mut rig = Rig::new(engines(), &settings(), true);
    rig.install(&idle(session()));
    let next = [const { AtomicU64::new(0) }; 3];
    let send = |nth: usize, sender: &mut Sender| {
        let number = next[nth].fetch_add(1, Ordering::Relaxed).min(150) as u32;
        if number < 150 {
            assert!(
                sender
                    .send(&frame(&numbered(SERVER, UE, 100 + nth, number)), 1)
                    .is_empty()
            );
        }
        thread::yield_now();
    };
    let senders = engines().len() + 1;
    during(&mut rig, send, |rig, _| {
        while next[..senders]
            .iter()
            .any(|next| next.load(Ordering::Relaxed) <= 150)
        {
            rig.poll();
        }
    });
    rig.install(&session());
    let mut numbers = vec![Vec::new(); senders];
    for fate in rig.poll() {
        let Fate::Tunnel(sent) = fate else {
            panic!("{fate:?}")
        };
        numbers[sent.gtpu.payload.len() - 100].push(number_of(&sent.gtpu.payload));
    }
    assert_eq!(numbers, vec![Vec::from_iter(0..150); senders]);
}

/// A usage word has 40 bits for bytes and 23 for packets.
#[test]
fn usage_stays_exact_beyond_the_width_of_its_word() {
    if sized(20) < 20 {
        twinpath_lab::skip!("twenty million packets take too long on a slow machine");
    }
    let mut rig = Rig::new(&[Engine::User], &settings(), false);
    rig.install(&session());
    let (chain, mut cpu_slot) = worker(&rig, 0);
    let head = &frame(&numbered(SERVER, UE, 65_000, 0))[..64];
    let (mut memories, batches) = ([[0; 192]; BATCH], 300_000);
    for _ in 0..batches {
        cpu_slot.run(
            &chain,
            memories.iter_mut().map(|memory| {
                memory[128..].copy_from_slice(head);
                Buffer {
                    memory,
                    frame: 128..192,
                    missing: 65_000,
                    now_ns: NOW_NS,
                }
            }),
        );
    }
    assert_eq!(
        rig.plane.usage(SEID, 1).downlink,
        count(batches * BATCH as u64, 65_000)
    );
}
