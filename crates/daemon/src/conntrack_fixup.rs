//! Makes up for what the host's conntrack misses on the fast path, for when forward rules come.
//!
//! - It would find the later segments of a connection that it knows outside the window. So those
//!   entries are loosened when the fast path begins, which holds even if the process dies. They are
//!   again when it ends, as a few packets go through Linux all along.
//! - It would keep their entries after they have closed. So their FIN and RST go through Linux.
//! - It would take a connection that began on the fast path for a new one. So it gets the
//!   functions' sessions when rules end the fast path.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use tracing::warn;
use twinpath_core::function::Functions;
use twinpath_datapath::HostConntrack;
use twinpath_linux::conntrack::{self, TcpEntry};
use twinpath_linux::{Family, Lookup, Way};

use crate::sessions;

/// How often it looks whether the connections that conntrack knows have closed.
const REVIEW: Duration = Duration::from_secs(30);

/// Interfaces at which packets arrive, each with an IP version.
pub(crate) type Ingresses = BTreeSet<(u32, Family)>;

/// What the fast path forwards.
#[derive(Clone, Default)]
pub(crate) struct FastPath {
    pub ingresses: Ingresses,
    /// All the interfaces that it may send by.
    pub devices: BTreeSet<u32>,
    /// With `host_filters = "ignore"`: no packet may meet the rules, and no session has passed them.
    pub ignores_rules: bool,
}

#[derive(Default)]
struct Job {
    now: FastPath,
    /// Where the fast path has begun or ended.
    changed: Ingresses,
    /// Where conntrack is to get sessions, and whose.
    ended: Option<(Ingresses, Functions)>,
    /// As it was when the job was made.
    widenings: u64,
}

/// It has a thread of its own, as a large table takes seconds.
pub(crate) struct ConntrackFixup {
    last: FastPath,
    /// Where rules have ended the fast path, but conntrack does not seem to run.
    ended: Ingresses,
    closing: HostConntrack,
    /// The calls of [`Self::widen`] that had an effect, and how many the last job knew of.
    widenings: (Arc<AtomicU64>, u64),
    jobs: mpsc::Sender<Job>,
}

impl ConntrackFixup {
    pub fn start(closing: &HostConntrack) -> Result<Self> {
        let (jobs, waiting) = mpsc::channel();
        let widenings = Arc::<AtomicU64>::default();
        let shared = (closing.clone(), widenings.clone());
        let thread = thread::Builder::new().name("conntrack".into());
        let thread = thread.spawn(move || work(&waiting, &shared.0, &shared.1));
        thread.context("cannot start the thread for the host's conntrack")?;
        Ok(Self {
            last: FastPath::default(),
            ended: Ingresses::new(),
            closing: closing.clone(),
            widenings: (widenings, 0),
            jobs,
        })
    }

    /// For before the fast path may forward more. Until conntrack's table has been read, any
    /// connection may be in it.
    pub fn widen(&self, ignores_rules: bool) {
        if !ignores_rules && conntrack::count() > 0 {
            self.widenings.0.fetch_add(1, SeqCst);
            self.closing.set_all();
        }
    }

    /// Likewise, where it is known to become `next`.
    pub fn widen_to(&self, next: &FastPath) {
        if !next.ingresses.is_subset(&self.last.ingresses) {
            self.widen(next.ignores_rules);
        }
    }

    /// For after that, and once a second.
    pub fn follow(&mut self, now: FastPath, functions: &Functions) {
        let last = std::mem::replace(&mut self.last, now.clone());
        if !last.ignores_rules {
            self.ended.extend(&last.ingresses);
        }
        (self.ended).retain(|it| !now.ingresses.contains(it) && now.devices.contains(&it.0));
        // Entries that no hook keeps up to date would go stale.
        let is_due = !self.ended.is_empty() && conntrack::count() > 0;
        let job = Job {
            changed: &now.ingresses ^ &last.ingresses,
            ended: is_due.then(|| (std::mem::take(&mut self.ended), functions.clone())),
            widenings: self.widenings.0.load(SeqCst),
            now,
        };
        if is_due
            || !job.changed.is_empty()
            || (job.widenings, job.now.ignores_rules) != (self.widenings.1, last.ignores_rules)
        {
            self.widenings.1 = job.widenings;
            // The thread ends only with this sender.
            let _ = self.jobs.send(job);
        }
    }
}

fn work(jobs: &mpsc::Receiver<Job>, closing: &HostConntrack, widenings: &AtomicU64) {
    let (mut job, mut rest) = (Job::default(), Duration::MAX);
    loop {
        match jobs.recv_timeout(rest) {
            Ok(first) => job = jobs.try_iter().fold(first, Job::then),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
        let open = job.run().unwrap_or_else(|error| {
            warn!(
                "cannot update the host's conntrack table: {error}; if connections hang, run `conntrack -F`"
            );
            Vec::new()
        });
        let has_any = job.widenings == widenings.load(SeqCst) && closing.set(open);
        rest = if has_any { REVIEW } else { Duration::MAX };
    }
}

impl Job {
    /// One that does the work of both.
    fn then(self, mut next: Self) -> Self {
        next.changed.extend(self.changed);
        if let Some((ended, functions)) = self.ended {
            let (all, _) = next.ended.get_or_insert((Ingresses::new(), functions));
            all.extend(&ended - &next.now.ingresses);
        }
        next
    }

    /// Gives the ends of the connections whose close conntrack must see. Another run only does that.
    fn run(&mut self) -> io::Result<Vec<[IpAddr; 2]>> {
        let (changed, ended) = (std::mem::take(&mut self.changed), self.ended.take());
        let (lookup, mut known) = (Lookup::new()?, HashMap::new());
        let mut crosses = |ends: [IpAddr; 2], ingresses: &Ingresses| {
            let devices = ends.map(|end| {
                *(known.entry(end)).or_insert_with(|| match lookup.way_to(end) {
                    Ok(Way::Neighbour(it) | Way::Far(it)) => Some(it),
                    _ => None,
                })
            });
            let devices = devices.into_iter().flatten();
            let mut ours = devices.filter(|it| self.now.devices.contains(it));
            ours.clone().count() == 2
                && ours.any(|it| ingresses.contains(&(it, Family::of(ends[0]))))
        };
        let entries = TcpEntry::all()?;
        conntrack::loosen(entries.iter().filter(|it| crosses(it.ends, &changed)))?;
        if let Some((ended, functions)) = ended {
            let sessions = sessions::established(&functions);
            conntrack::insert(sessions.filter(|it| crosses(it.ends.map(|it| it.ip()), &ended)))?;
        }
        let open = entries
            .iter()
            .filter(|it| it.is_open && !self.now.ignores_rules);
        let open = open.filter(|it| crosses(it.ends, &self.now.ingresses));
        Ok(open.map(|it| it.ends).collect())
    }
}
