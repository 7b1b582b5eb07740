//! A look at a running instance. The control thread only copies counters into it. Its tables are
//! walked by the thread that asked, as a walk over millions of sessions would hold up a move.

use std::fmt;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use nix::time::ClockId;
use serde::{Deserialize, Serialize};
use twinpath_datapath::kernel::Takeovers;
use twinpath_datapath::{Instance, now_ns, seconds};
use twinpath_xsk::Statistics;

use crate::backends::BackendStates;
use crate::config::UPF;
use crate::functions::Functions;
use crate::status::{Details, Status};

/// After a count of the tables, the next waits for this many times the CPU time that it took.
const REST: u32 = 20;

pub(crate) struct Snapshot {
    /// Without the tables.
    pub status: Status,
    /// They stay mapped for as long as this lives, even past a reload.
    pub functions: Functions,
    pub egress: Instance,
    pub backend_states: BackendStates,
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
    /// With the tables as they are now, and up to `rules` rules of each firewall.
    pub fn into_status(mut self, rules: usize) -> Status {
        let details = &mut self.status.details;
        details.add_tables(&self.functions, rules, seconds(now_ns()));
        (self.backend_states).annotate(&self.functions, &mut details.balancers);
        self.status
    }
}

/// The last count of the tables, for those who ask again and again. However many they are,
/// counting takes a twentieth of a CPU at most.
#[derive(Default)]
pub(crate) struct TableStats(Mutex<Option<(Instant, Details)>>);

impl TableStats {
    /// Adds the tables to the snapshot's status.
    pub fn complete(&self, snapshot: &mut Snapshot) {
        let mut last = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        last.take_if(|(due, _)| *due <= Instant::now());
        let (_, counted) = last.get_or_insert_with(|| {
            let (start, mut counted) = (cpu_time(), Details::default());
            counted.add_tables(&snapshot.functions, 0, seconds(now_ns()));
            let cost = cpu_time().saturating_sub(start);
            (Instant::now() + cost * REST, counted)
        });
        let (counted, details) = (counted.clone(), &mut snapshot.status.details);
        details.firewalls = counted.firewalls;
        details.connections = counted.connections;
        details.balancers = counted.balancers;
        details.nats = counted.nats;
        details.tables = counted.tables;
        (snapshot.backend_states).annotate(&snapshot.functions, &mut details.balancers);
    }
}

/// Of the calling thread.
pub(crate) fn cpu_time() -> Duration {
    let now = ClockId::CLOCK_THREAD_CPUTIME_ID.now();
    now.map(Duration::from).unwrap_or_default()
}

/// How full a table is.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fill {
    /// Whose it is. The firewalls share theirs, under `firewall`.
    pub function: String,
    /// `sessions`, `mappings`, `connections`, or what a plugin calls it.
    pub table: String,
    /// Live ones.
    pub entries: u64,
    /// The room for them.
    pub max_entries: u64,
    /// Those that gave way to new ones, if the table counts that.
    pub evicted: Option<u64>,
}

impl Fill {
    /// Of every table that can run full.
    pub(crate) fn all(details: &Details) -> Vec<Self> {
        let mut all = Vec::new();
        let mut add = |function: &str, table: &str, entries, room: usize, evicted| {
            all.push(Self {
                function: function.into(),
                table: table.into(),
                entries,
                max_entries: room as u64,
                evicted,
            });
        };
        if let Some(it) = &details.connections {
            let evicted = Some(it.evicted);
            add(
                "firewall",
                "connections",
                it.sessions,
                it.max_sessions,
                evicted,
            );
        }
        for (name, it) in &details.balancers {
            add(
                name,
                "sessions",
                it.sessions,
                it.max_sessions,
                Some(it.evicted),
            );
        }
        for (name, it) in &details.nats {
            add(
                name,
                "sessions",
                it.sessions,
                it.max_sessions,
                Some(it.evicted),
            );
            add(name, "mappings", it.mappings, it.max_sessions, None);
        }
        if let Some(it) = &details.upf {
            let room = it.max_sessions as usize;
            add(UPF, "sessions", it.sessions as u64, room, None);
        }
        for (name, it) in details.tables.iter().filter(|(_, it)| it.kind == "table") {
            // A function's name may have dots, and a table's is a name in C.
            let (function, table) = name.rsplit_once('.').unwrap_or_default();
            add(function, table, it.entries as u64, it.max_entries, None);
        }
        all
    }
}
