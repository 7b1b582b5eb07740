//! Keeps the host's conntrack from cutting the connections whose segments it has missed.
//!
//! Conntrack does not see what takes the fast path. If it knew a TCP connection before, it finds
//! every later segment outside the window, and a rule `ct state invalid drop` then drops them all.
//! So such connections are loosened when the fast path begins to carry them, which holds even if the
//! process dies. They are again when it ends, as a few packets go through Linux all along.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::net::IpAddr;
use std::sync::mpsc;
use std::thread;

use anyhow::{Context, Result};
use tracing::warn;
use twinpath_linux::conntrack::{self, Strict};
use twinpath_linux::{Family, Lookup, Way};

/// The interfaces and IP versions of the packets that the fast path forwards.
pub(crate) type Ingresses = BTreeSet<(u32, Family)>;

struct Job {
    /// Where the fast path has begun or ended.
    changed: Ingresses,
    /// All the interfaces that it may send by.
    devices: BTreeSet<u32>,
}

/// It has a thread of its own, as a large table takes seconds.
pub(crate) struct ConntrackFixup {
    fast: Ingresses,
    jobs: mpsc::Sender<Job>,
}

impl ConntrackFixup {
    pub fn start() -> Result<Self> {
        let (jobs, waiting) = mpsc::channel::<Job>();
        let work = move || {
            while let Ok(mut job) = waiting.recv() {
                for next in waiting.try_iter() {
                    job.changed.extend(next.changed);
                    job.devices.extend(next.devices);
                }
                if let Err(error) = job.run() {
                    warn!(
                        "cannot update the host's conntrack table: {error}; if connections hang, run `conntrack -F`"
                    );
                }
            }
        };
        let thread = thread::Builder::new().name("conntrack".into()).spawn(work);
        thread.context("cannot start the thread for the host's conntrack")?;
        Ok(Self {
            fast: Ingresses::new(),
            jobs,
        })
    }

    pub fn follow(&mut self, fast: Ingresses, devices: BTreeSet<u32>) {
        let changed = &fast ^ &self.fast;
        self.fast = fast;
        if !changed.is_empty() {
            // The thread ends only with this sender.
            let _ = self.jobs.send(Job { changed, devices });
        }
    }
}

impl Job {
    fn run(&self) -> io::Result<()> {
        let (lookup, mut known) = (Lookup::new()?, HashMap::new());
        let mut device = |address: IpAddr| {
            *(known.entry(address)).or_insert_with(|| match lookup.way_to(address) {
                Ok(Way::Neighbour(it) | Way::Far(it)) if self.devices.contains(&it) => Some(it),
                _ => None,
            })
        };
        let is_carried = |it: &Strict| {
            let [Some(one), Some(other)] = it.ends.map(&mut device) else {
                return false;
            };
            let has_changed = |ifindex| self.changed.contains(&(ifindex, Family::of(it.ends[0])));
            has_changed(one) || has_changed(other)
        };
        conntrack::loosen(Strict::all()?.into_iter().filter(is_carried))
    }
}
