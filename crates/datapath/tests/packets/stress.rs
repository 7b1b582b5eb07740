//! XDP, workers and the control code in one small table at once; and a writer that is killed.

use std::collections::HashSet;
use std::sync::Barrier;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::waitpid;
use nix::unistd::{ForkResult, fork};
use twinpath_balancer::tables::{Balancer, Timeouts};
use twinpath_datapath::layout::{
    SESSION_ESTABLISHED, SESSION_REPLIED, TP_FOREVER, TP_OWNER_KERNEL, tp_bucket, tp_flow,
};
use twinpath_datapath::user::{self, BATCH, Buffer, CpuSlot};
use twinpath_datapath::{
    Dataplane, Engine, Entry, Flow, Inserted, Offline, Packet, PortOptions, Table, Verdict, egress,
    seconds,
};
use twinpath_lab::{require_root, wait_until};

use crate::frames::{TCP, UDP, data, flow};
use crate::network::Version::V6;
use crate::network::{CLIENTS, SERVICES, service};
use crate::twin::{SECOND_NS, sized};

const CAPACITY: u32 = 32;
const STABLE: usize = 8;
const SESSIONS: usize = 56;
/// What each thread does in a round. The table is audited between rounds, when all is still.
const BATCHES_IN_XDP: usize = 60;
const BATCHES_IN_A_WORKER: usize = 300;
const CONTROL_STEPS: usize = 10_000;

/// A session, and a packet of each direction before and after its translation.
struct Translation {
    outside: Flow,
    inside: Flow,
    frames: [[Vec<u8>; 2]; 2],
}

impl Translation {
    /// No two share a word of an address, and all have the same ports. So a copy that is torn
    /// after its key still matches that key, and translates to the wrong backend.
    fn new(nth: usize) -> Self {
        let (host, protocol) = (1 + nth as u8, if nth < STABLE { TCP } else { UDP });
        let outside = flow(
            protocol,
            (V6.host(CLIENTS, host), 1000),
            (V6.host(SERVICES, host), 80),
        );
        let inside = V6.to_backend(outside, host);
        let pairs = [[outside, inside], [inside.reverse(), outside.reverse()]];
        Self {
            outside,
            inside,
            frames: pairs.map(|pair| pair.map(|flow| data(flow).frame())),
        }
    }

    fn keys(&self) -> [tp_flow; 2] {
        [self.outside.into(), self.inside.reverse().into()]
    }

    fn is_stable(&self) -> bool {
        self.outside.protocol == TCP
    }

    fn is(&self, entry: &Entry) -> bool {
        [entry.key(), entry.reverse_key()].map(Flow::from) == [self.outside, self.inside.reverse()]
    }
}

struct Shared {
    table: Table,
    sessions: Vec<Translation>,
    clock_ns: AtomicU64,
}

impl Shared {
    fn new(dataplane: &Dataplane) -> Self {
        let table = dataplane.session_table(CAPACITY).unwrap();
        let sessions: Vec<_> = (0..SESSIONS).map(Translation::new).collect();
        for session in &sessions[..STABLE] {
            let state = SESSION_ESTABLISHED | SESSION_REPLIED;
            assert_eq!(
                table.insert(session.keys(), state, TP_FOREVER, 0),
                Inserted::Yes
            );
        }
        Self {
            table,
            sessions,
            clock_ns: SECOND_NS.into(),
        }
    }

    /// Sends batches of packets, of any session and direction, through `run`.
    fn send(
        &self,
        rng: &mut Rng,
        batches: usize,
        mut run: impl FnMut(&mut [Packet]) -> Vec<Verdict>,
    ) {
        let mut packets = vec![Packet::default(); BATCH];
        for _ in 0..batches {
            let now_ns = self.clock_ns.fetch_add(SECOND_NS / 2, Ordering::Relaxed);
            let picks: [_; BATCH] =
                std::array::from_fn(|_| (&self.sessions[rng.usize(..SESSIONS)], rng.u8(..4) == 0));
            for (packet, (session, is_reply)) in packets.iter_mut().zip(picks) {
                packet
                    .bytes
                    .clone_from(&session.frames[usize::from(is_reply)][0]);
                packet.now_ns = now_ns;
            }
            let verdicts = run(&mut packets);
            for ((packet, verdict), (session, is_reply)) in packets.iter().zip(verdicts).zip(picks)
            {
                let [before, after] = &session.frames[usize::from(is_reply)];
                if verdict == Verdict::Bounce {
                    assert_eq!(&packet.bytes, after, "a torn translation");
                } else {
                    assert!(!session.is_stable(), "a stable session was missed");
                    let otherwise = if is_reply {
                        Verdict::Linux
                    } else {
                        Verdict::Drop
                    };
                    assert_eq!((verdict, &packet.bytes), (otherwise, before));
                }
            }
        }
    }

    /// Reads, inserts and removes. It allocates nothing.
    fn control(&self, rng: &mut Rng, steps: usize) {
        for step in 0..steps {
            let now = seconds(self.clock_ns.load(Ordering::Relaxed));
            let session = &self.sessions[rng.usize(..SESSIONS)];
            match self.table.get(&session.keys()[rng.usize(..2)], now) {
                Some(entry) => {
                    assert!(session.is(&entry), "a torn lookup");
                    if !session.is_stable() && rng.bool() {
                        self.table.remove(&entry);
                    }
                }
                None => {
                    assert!(!session.is_stable(), "a stable session was missed");
                    self.table
                        .insert(session.keys(), 0, now + rng.u32(1..4), now);
                }
            }
            if step % 16 == 0 {
                let owners = self.table.entries(0).map(|entry| self.owner(&entry));
                assert_eq!(owners.filter(|&nth| nth < STABLE).count(), STABLE);
            }
        }
    }

    fn owner(&self, entry: &Entry) -> usize {
        let nth = (entry.key().src.word[1] >> 56) as usize - 1;
        assert!(self.sessions[nth].is(entry), "a torn record");
        nth
    }

    /// With no writer at work: keys are unique, the index has them and no more, and nothing is held.
    fn audit(&self) {
        let mut seen = HashSet::new();
        for entry in self.table.entries(0) {
            let nth = self.owner(&entry);
            assert!(seen.insert(nth), "a key is there twice");
            for key in self.sessions[nth].keys() {
                assert_eq!(
                    self.table.get(&key, 0).map(|found| self.owner(&found)),
                    Some(nth)
                );
            }
        }
        assert!((0..STABLE).all(|nth| seen.contains(&nth)));
        let (_, index) = self
            .table
            .arrays("")
            .find(|(name, _)| name == "_index")
            .unwrap();
        let buckets: Vec<tp_bucket> = (0..index.count()).map(|at| index.read(at)).collect();
        let slots = buckets
            .iter()
            .flat_map(|bucket| bucket.slot)
            .filter(|&slot| slot != 0);
        assert_eq!(slots.count(), 2 * seen.len(), "slots in use");
        assert!(buckets.iter().all(|bucket| bucket.lock == 0));
        for writer in [std::process::id(), TP_OWNER_KERNEL] {
            assert_eq!(self.table.repair(writer), 0);
        }
    }
}

pub fn run_in_cpu_slot(
    cpu_slot: &mut CpuSlot,
    chain: &user::Chain,
    packets: &mut [Packet],
) -> Vec<Verdict> {
    let buffers = packets.iter_mut().map(|packet| Buffer {
        frame: 0..packet.bytes.len(),
        memory: &mut packet.bytes,
        missing: 0,
        now_ns: packet.now_ns,
    });
    cpu_slot
        .run(chain, buffers)
        .map(|outcome| outcome.verdict)
        .collect()
}

#[test]
fn no_reader_sees_a_torn_or_missing_session() {
    require_root!();
    // More threads than CPUs, so that some are stopped in the middle of a read or a write.
    let workers = (thread::available_parallelism().unwrap().get() + 2).min(16);
    let dataplane = Dataplane::new(1, workers).unwrap();
    let shared = &Shared::new(&dataplane);
    // A stable session that was missed and opened anew would go to another backend.
    let services = shared.sessions.iter().map(|session| {
        let backend = if session.is_stable() {
            V6.backend(255)
        } else {
            session.inside.dst
        };
        service(session.outside, [backend])
    });
    let services: Vec<_> = services.collect();
    let timeouts = Timeouts {
        tcp: 1_000_000,
        udp: 1,
    };
    let balancer =
        Balancer::compile(&dataplane, &services, timeouts, shared.table.clone()).unwrap();
    let functions = [balancer.instance().clone()];
    let mut xdp = Offline::new(&dataplane, Engine::Kernel, &functions).unwrap();
    let egress = egress::offline(&dataplane).unwrap();
    let chain = &user::Chain::new(&dataplane, PortOptions::default(), &functions, &egress).unwrap();
    let mut cpu_slots: Vec<_> = (0..workers)
        .map(|nth| CpuSlot::new(&dataplane, nth))
        .collect();

    let mut seeds = Rng::with_seed(1);
    for _ in 0..sized(100) {
        let start = &Barrier::new(workers + 2);
        thread::scope(|scope| {
            for cpu_slot in &mut cpu_slots {
                let mut rng = seeds.fork();
                scope.spawn(move || {
                    start.wait();
                    shared.send(&mut rng, BATCHES_IN_A_WORKER, |packets| {
                        run_in_cpu_slot(cpu_slot, chain, packets)
                    });
                });
            }
            let (mut rng, xdp) = (seeds.fork(), &mut xdp);
            scope.spawn(move || {
                start.wait();
                shared.send(&mut rng, BATCHES_IN_XDP, |packets| {
                    xdp.run(packets).unwrap()
                });
            });
            start.wait();
            shared.control(&mut seeds, CONTROL_STEPS);
        });
        shared.audit();
    }
    assert!(shared.table.evicted() > 1000);
}

#[test]
#[expect(unsafe_code, reason = "only a fork has the table and can be killed")]
fn a_table_is_repaired_after_its_writer_is_killed() {
    require_root!();
    let shared = Shared::new(&Dataplane::new(1, 0).unwrap());
    let mut rng = Rng::with_seed(1);
    let (mut kills, mut repairs) = (0, 0);
    while repairs < sized(40) {
        kills += 1;
        assert!(
            kills < 2000,
            "the writer is never killed in the middle of a write"
        );
        let evicted = shared.table.evicted();
        // SAFETY: the child neither allocates nor takes a lock of this process, and never returns.
        let writer = match unsafe { fork() }.unwrap() {
            ForkResult::Parent { child } => child,
            ForkResult::Child => {
                for _ in 0..10_000_000 {
                    let session = &shared.sessions[rng.usize(STABLE..SESSIONS)];
                    shared.table.insert(session.keys(), 0, rng.u32(10..20), 1);
                }
                // SAFETY: it only ends the child.
                unsafe { nix::libc::_exit(0) }
            }
        };
        let began = wait_until(Duration::from_secs(10), || shared.table.evicted() > evicted);
        kill(writer, Signal::SIGKILL).unwrap();
        waitpid(writer, None).unwrap();
        assert!(began);

        assert_eq!(
            shared.table.repair(std::process::id()),
            0,
            "another's locks are left alone"
        );
        let repaired = match kills % 2 {
            0 => shared.table.repair(writer.as_raw() as u32),
            _ => shared.table.repair_all(),
        };
        assert_eq!(shared.table.repair(writer.as_raw() as u32), 0);
        repairs += usize::from(repaired > 0);
        shared.audit();
    }

    // No record was lost.
    for entry in shared.table.entries(0) {
        assert!(shared.table.remove(&entry));
    }
    for session in &shared.sessions[..CAPACITY as usize] {
        let inserted = shared
            .table
            .insert(session.keys(), SESSION_ESTABLISHED, TP_FOREVER, 1);
        assert_eq!(inserted, Inserted::Yes);
    }
}
