//! The one thread that runs all probes.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::resource::{Resource, getrlimit};
use tracing::warn;

use super::health::{Health, Target};
use super::probe::{self, Outcome, Probe};

/// Beyond so many probes at once, or half of the limit on descriptors, the next ones wait.
const MAX_PROBES: u64 = 8192;
/// New targets get their first probes this far apart, or closer if an interval would not hold all.
const STAGGER: Duration = Duration::from_millis(1);
/// So many probes start before the answers to earlier ones are looked at.
const BURST: usize = 64;
const ORDERS: u64 = u64::MAX;

pub(super) type Targets = HashMap<Target, Health>;

/// The control thread's end. Dropping it ends the thread.
pub(super) struct Checker {
    orders: Option<Sender<Targets>>,
    reports: Receiver<(Target, Health)>,
    doorbells: Arc<Doorbells>,
    thread: Option<JoinHandle<()>>,
}

struct Doorbells {
    orders: EventFd,
    reports: EventFd,
}

impl Checker {
    pub fn start() -> Result<Self> {
        let doorbell = || EventFd::from_flags(EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC);
        let doorbells = Arc::new(Doorbells {
            orders: doorbell()?,
            reports: doorbell()?,
        });
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        epoll.add(
            &doorbells.orders,
            EpollEvent::new(EpollFlags::EPOLLIN, ORDERS),
        )?;
        let ((orders, ordered), (report, reports)) = (mpsc::channel(), mpsc::channel());
        let prober = Prober {
            epoll,
            doorbells: doorbells.clone(),
            report,
            watches: HashMap::new(),
            next_id: 0,
            starts: BTreeSet::new(),
            deadlines: BTreeSet::new(),
            most: MAX_PROBES.min(getrlimit(Resource::RLIMIT_NOFILE)?.0 / 2) as usize,
            warned: false,
        };
        let thread = thread::Builder::new()
            .name("health".into())
            .spawn(move || prober.run(&ordered))
            .context("cannot start the thread for health checks")?;
        Ok(Self {
            orders: Some(orders),
            reports,
            doorbells,
            thread: Some(thread),
        })
    }

    /// Probes these from now on. Those that it probes already go on undisturbed.
    pub fn watch(&self, targets: Targets) {
        let _ = self.orders.as_ref().map(|orders| orders.send(targets));
        let _ = self.doorbells.orders.write(1);
    }

    /// Readable when there are reports.
    pub fn fd(&self) -> BorrowedFd<'_> {
        self.doorbells.reports.as_fd()
    }

    /// The changes since the last call.
    pub fn reports(&self) -> Vec<(Target, Health)> {
        let _ = self.doorbells.reports.read();
        self.reports.try_iter().collect()
    }
}

impl Drop for Checker {
    fn drop(&mut self) {
        self.orders = None;
        let _ = self.doorbells.orders.write(1);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

struct Watch {
    target: Target,
    health: Health,
    streak: u32,
    /// With its start.
    probe: Option<(Probe, Instant)>,
}

struct Prober {
    epoll: Epoll,
    doorbells: Arc<Doorbells>,
    report: Sender<(Target, Health)>,
    watches: HashMap<u64, Watch>,
    next_id: u64,
    /// Each watch is in one of these two.
    starts: BTreeSet<(Instant, u64)>,
    deadlines: BTreeSet<(Instant, u64)>,
    most: usize,
    warned: bool,
}

impl Prober {
    fn run(mut self, orders: &Receiver<Targets>) {
        let mut events = vec![EpollEvent::empty(); self.most + 1];
        loop {
            // Whatever had arrived by now is read before a probe is called late.
            let now = Instant::now();
            let count = self.epoll.wait(&mut events, self.rest(now)).unwrap_or(0);
            for event in &events[..count] {
                if event.data() != ORDERS {
                    self.advance(event.data());
                    continue;
                }
                let _ = self.doorbells.orders.read();
                loop {
                    match orders.try_recv() {
                        Ok(targets) => self.replace(targets),
                        Err(TryRecvError::Empty) => break,
                        Err(TryRecvError::Disconnected) => return,
                    }
                }
            }
            while let Some(&(_, id)) = self.deadlines.first().filter(|(at, _)| *at <= now) {
                self.finish(id, Probe::expire);
            }
            for _ in 0..BURST {
                if self.next_start().is_none_or(|at| at > Instant::now()) {
                    break;
                }
                let (_, id) = self.starts.pop_first().expect("there is a next one");
                self.begin(id);
            }
        }
    }

    fn next_start(&self) -> Option<Instant> {
        let has_room = self.deadlines.len() < self.most;
        self.starts.first().filter(|_| has_room).map(|next| next.0)
    }

    fn rest(&self, now: Instant) -> EpollTimeout {
        let deadline = self.deadlines.first().map(|next| next.0);
        let next = deadline.into_iter().chain(self.next_start()).min();
        next.map_or(EpollTimeout::NONE, |at| {
            let millis = at.saturating_duration_since(now).as_micros().div_ceil(1000);
            u16::try_from(millis).unwrap_or(u16::MAX).into()
        })
    }

    fn replace(&mut self, mut targets: Targets) {
        let watches = &mut self.watches;
        watches.retain(|_, watch| targets.remove(&watch.target).is_some());
        self.starts.retain(|(_, id)| watches.contains_key(id));
        self.deadlines.retain(|(_, id)| watches.contains_key(id));
        let (now, count) = (Instant::now(), targets.len() as u32);
        for (nth, (target, health)) in (0..).zip(targets) {
            let gap = STAGGER.min(target.check.interval / count);
            self.starts.insert((now + gap * nth, self.next_id));
            let watch = Watch {
                target,
                health,
                streak: 0,
                probe: None,
            };
            watches.insert(self.next_id, watch);
            self.next_id += 1;
        }
    }

    fn begin(&mut self, id: u64) {
        let watch = self.watches.get_mut(&id).expect("it was due");
        let (Target { address, check }, now) = (&watch.target, Instant::now());
        let flags = EpollFlags::EPOLLIN | EpollFlags::EPOLLOUT | EpollFlags::EPOLLET;
        let started = Probe::start(*address).and_then(|probe| {
            self.epoll.add(probe.fd(), EpollEvent::new(flags, id))?;
            io::Result::Ok(probe)
        });
        match started {
            Ok(probe) => {
                self.deadlines.insert((now + check.timeout, id));
                watch.probe = Some((probe, now));
            }
            Err(error) if probe::is_shortage(&error) => {
                if !std::mem::replace(&mut self.warned, true) {
                    warn!("some health checks are skipped, as this host cannot run them: {error}");
                }
                self.starts.insert((now + check.interval, id));
            }
            Err(error) => self.note(id, now, Err(probe::reason(&error))),
        }
    }

    fn advance(&mut self, id: u64) {
        let outcome = self.watches.get_mut(&id).and_then(|watch| {
            let Target { address, check } = &watch.target;
            let (probe, _) = watch.probe.as_mut()?;
            probe.advance(*address, check.http.as_ref())
        });
        if let Some(outcome) = outcome {
            self.finish(id, |_, _| outcome);
        }
    }

    fn finish(&mut self, id: u64, outcome: impl FnOnce(Probe, Duration) -> Outcome) {
        let watch = self.watches.get_mut(&id).expect("it has a probe");
        let (probe, started) = watch.probe.take().expect("it has a deadline");
        let timeout = watch.target.check.timeout;
        self.deadlines.remove(&(started + timeout, id));
        self.note(id, started, outcome(probe, timeout));
    }

    fn note(&mut self, id: u64, started: Instant, outcome: Outcome) {
        let watch = self.watches.get_mut(&id).expect("it was probed");
        let (before, check) = (watch.health.clone(), &watch.target.check);
        watch.health.note(outcome, &mut watch.streak, check);
        self.starts.insert((started + check.interval, id));
        if watch.health != before {
            let _ = (self.report).send((watch.target.clone(), watch.health.clone()));
            let _ = self.doorbells.reports.write(1);
        }
    }
}
