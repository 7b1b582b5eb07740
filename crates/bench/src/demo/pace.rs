//! Threads that make traffic at a modest, even rate.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::Result;
use twinpath_lab::Namespace;

/// Every source takes this many steps a second, or fewer.
pub const STEPS_PER_SECOND: u64 = 100;
const STEP: Duration = Duration::from_micros(1_000_000 / STEPS_PER_SECOND);

/// A source of traffic. What the network loses it counts; its errors are its own.
pub trait Source: Send + 'static {
    /// Sends a little.
    fn step(&mut self) -> Result<()>;

    /// Once sending is over: takes in late answers, and tells whether none is awaited any more.
    fn settle(&mut self) -> Result<bool> {
        Ok(true)
    }
}

/// Sources at work. Dropping it tells them to stop.
#[derive(Default)]
pub struct Traffic {
    stop: Arc<AtomicBool>,
    threads: Vec<JoinHandle<Result<()>>>,
}

impl Traffic {
    /// Gives `source` a thread in `namespace`.
    pub fn add(&mut self, namespace: &Namespace, mut source: impl Source) {
        let stop = self.stop.clone();
        self.threads.push(namespace.spawn(move || {
            let mut due = Instant::now();
            while !stop.load(Relaxed) {
                source.step()?;
                // Time lost in a stall is not made up for: the burst could overflow a ring.
                due = (due + STEP).max(Instant::now());
                thread::sleep(due.saturating_duration_since(Instant::now()));
            }
            while !source.settle()? {
                thread::sleep(STEP);
            }
            Ok(())
        }));
    }

    /// Stops sending, and waits for what is under way.
    pub fn finish(mut self) -> Result<()> {
        self.stop.store(true, Relaxed);
        let mut threads = self.threads.drain(..);
        threads.try_for_each(|thread| thread.join().expect("a source does not panic"))
    }
}

impl Drop for Traffic {
    fn drop(&mut self) {
        self.stop.store(true, Relaxed);
    }
}
