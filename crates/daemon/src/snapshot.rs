//! A look at a running instance. The control thread only copies counters into it. Its tables are
//! walked by the thread that asked, as a walk over millions of sessions would hold up a move.

use std::any::Any;
use std::fmt;
use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use twinpath_core::function::Functions;
use twinpath_core::kind::gather;
use twinpath_core::stats::{Stats, Walks};
use twinpath_core::status::{Details, Parts, Status, tally};
use twinpath_datapath::kernel::Takeovers;
use twinpath_datapath::{Counter, Dataplane, Engine, FunctionInstance, now_ns, seconds};
use twinpath_host::process::own_cpu_time;
use twinpath_xsk::Statistics;

/// After a count of the tables, the next waits for this many times the CPU time that it took.
const REST: u32 = 20;

pub(crate) struct Snapshot {
    /// Without the functions' parts.
    pub status: Status,
    /// They stay mapped for as long as this lives, even past a reload.
    pub functions: Functions,
    pub egress: FunctionInstance,
    /// Those of the managers.
    pub snapshots: Vec<Box<dyn Any + Send>>,
    /// In the order of the status's interfaces.
    pub ports: Vec<PortSnapshot>,
    /// The devices beneath bonds and VLANs, which have their queues.
    pub lowers: Vec<PortSnapshot>,
    /// Each worker's CPU, and the seconds that it has run.
    pub workers: Vec<(usize, f64)>,
}

/// What a status does not say of a port.
pub(crate) struct PortSnapshot {
    /// Its number in the counters.
    pub index: u16,
    /// What Linux calls it now.
    pub name: String,
    pub carrier: bool,
    pub moves: u64,
    /// The drops that no function is behind, in each engine.
    pub faults: Vec<(&'static str, u64)>,
    /// By queue: the packets that XDP has sent to its socket, and the watchdog's work.
    pub queues: Vec<(u64, Takeovers)>,
    /// By queue, while they are open.
    pub sockets: Vec<(u32, Statistics)>,
}

impl fmt::Debug for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.status.fmt(f)
    }
}

impl Snapshot {
    pub fn stats<'a>(&'a self, walks: &'a mut Walks) -> Stats<'a> {
        Stats {
            now: seconds(now_ns()),
            snapshots: &self.snapshots,
            walks: Some(walks),
            ..Stats::default()
        }
    }

    /// With the tables as they are now, and up to so many `rules` of each function. Without that
    /// number, it has only what takes no walk.
    pub fn into_status(mut self, rules: Option<usize>) -> Status {
        let (mut parts, mut walks) = (Parts::default(), Walks::default());
        let mut stats = self.stats(&mut walks);
        stats.walks = stats.walks.filter(|_| rules.is_some());
        (stats.parts, stats.rules) = (Some(&mut parts), rules.unwrap_or(0));
        gather(stats, &self.functions);
        self.status.details.functions = parts;
        self.status
    }
}

/// The last walks over the tables, for those who ask again and again. However many they are,
/// walking takes a twentieth of a CPU at most.
#[derive(Default)]
pub(crate) struct TableStats(Mutex<Option<(Instant, Walks)>>);

impl TableStats {
    pub fn with<T>(&self, work: impl FnOnce(&mut Walks) -> T) -> T {
        let mut last = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let (due, walks) = last.take().filter(|(due, _)| *due > Instant::now()).unzip();
        let (start, mut walks) = (own_cpu_time(), walks.unwrap_or_default());
        let result = work(&mut walks);
        let cost = own_cpu_time().saturating_sub(start);
        *last = Some((due.unwrap_or(Instant::now() + cost * REST), walks));
        result
    }
}

/// The counters of all ports, which are quick to read.
pub(crate) fn counted(
    dataplane: &Dataplane,
    functions: &Functions,
    egress: Option<&FunctionInstance>,
) -> Details {
    let mut details = Details::default();
    for port in 0..dataplane.port_count() as u16 {
        for engine in [Engine::Kernel, Engine::User] {
            for (fault, value) in dataplane.totals(port, engine).faults {
                tally(&mut details.drops, "ingress", fault, value);
            }
        }
        let instances = functions
            .iter()
            .map(|(name, f)| (name.as_str(), &f.instance));
        for (source, instance) in instances.chain(egress.map(|egress| ("egress", egress))) {
            for Counter { name, drops, value } in instance.counters(port) {
                let counts = if drops {
                    &mut details.drops
                } else {
                    &mut details.events
                };
                tally(counts, source, name, value);
            }
        }
    }
    for (name, it) in functions.iter() {
        for (counter, drops, value) in it.function.counters() {
            let counts = if drops {
                &mut details.drops
            } else {
                &mut details.events
            };
            tally(counts, name, counter, value);
        }
    }
    details
}
