//! For how long the kernel engine trusts the mirror of Linux's routes. See `core/fib.h`.

use std::mem::offset_of;
use std::sync::atomic::Ordering::Relaxed;

use crate::layout::{self, fib_lease};
use crate::{Array, Dataplane, Result};

/// What Linux is asked once the lease has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// The way of every packet.
    AllTables,
    /// Likewise, whatever the policy rules say.
    MainTable,
    /// Likewise, but only where the mirror has a hop.
    Mirrored,
}

/// It has no end until it is given one. A clone is the same lease.
#[derive(Clone)]
pub struct Lease(pub(crate) Array);

impl Lease {
    pub(crate) fn new(dataplane: &Dataplane) -> Result<Self> {
        let mut lease = dataplane.array::<fib_lease>(1)?;
        lease[0].end_ns = u64::MAX;
        Ok(Self(lease.share()))
    }

    fn store(&self, offset: usize, word: u64) {
        self.0.words()[offset / 8].store(word, Relaxed);
    }

    /// By the clock of [`now_ns`](crate::now_ns).
    pub fn end_at(&self, ns: u64) {
        self.store(offset_of!(fib_lease, end_ns), ns);
    }

    /// Tells what a lookup needs. `ifindexes` is by port.
    pub fn describe(&self, scope: Scope, ifindexes: &[u32]) {
        let scope = match scope {
            Scope::AllTables => layout::FIB_ALL_TABLES,
            Scope::MainTable => layout::FIB_MAIN_TABLE,
            Scope::Mirrored => layout::FIB_MIRRORED,
        };
        self.store(offset_of!(fib_lease, scope), scope.into());
        for (at, pair) in ifindexes.chunks(2).enumerate() {
            let pair = [pair[0], pair.get(1).copied().unwrap_or(0)];
            self.store(
                offset_of!(fib_lease, ifindex) + at * 8,
                bytemuck::cast(pair),
            );
        }
    }
}
