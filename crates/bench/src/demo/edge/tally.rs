//! What the hosts around the edge have seen. None of it comes from the instance.

use std::sync::{Arc, Mutex};

#[derive(Clone, Debug, Default)]
pub struct Tally {
    /// HTTP requests on connections of their own, by the backend that answered.
    pub served: [u64; 2],
    /// Bytes that came back unchanged on the long-lived connections.
    pub verified_bytes: u64,
    /// Connections of either kind that failed, hung or gave wrong data.
    pub broken: u64,
    /// What befell the first of them.
    pub first_break: Option<String>,
    pub datagrams_sent: u64,
    pub datagrams_echoed: u64,
    /// Those that are no longer waited for.
    pub datagrams_lost: u64,
    pub flood_sent: u64,
    pub flood_at_backends: u64,
}

impl Tally {
    pub fn requests(&self) -> u64 {
        self.served.iter().sum()
    }

    pub fn lost(&self) -> u64 {
        self.broken + self.datagrams_lost
    }

    pub fn count_break(&mut self, cause: &anyhow::Error) {
        self.broken += 1;
        self.first_break.get_or_insert_with(|| format!("{cause:#}"));
    }
}

/// One tally for all threads.
#[derive(Clone, Default)]
pub struct SharedTally(Arc<Mutex<Tally>>);

impl SharedTally {
    pub fn update(&self, change: impl FnOnce(&mut Tally)) {
        change(&mut self.0.lock().expect("counting does not panic"));
    }

    pub fn read(&self) -> Tally {
        self.0.lock().expect("counting does not panic").clone()
    }
}
