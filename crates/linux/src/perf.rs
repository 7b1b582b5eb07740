//! The CPUs' performance counters.

use std::fs::File;
use std::io::Read;
use std::os::fd::FromRawFd;

/// `type` and `config` of `perf_event_attr`.
pub type Event = (u32, u64);
pub const CYCLES: Event = (0, 0);
pub const CACHE_MISSES: Event = (0, 3);

/// One event, counted on each of some CPUs.
pub struct Counter(Vec<File>);

impl Counter {
    /// `None` if the machine has no such counter.
    pub fn open((kind, config): Event, cpus: &[usize]) -> Option<Self> {
        const CLOEXEC: libc::c_ulong = 8;
        /// `perf_event_attr` as it first was.
        #[repr(C)]
        struct Attributes {
            kind: u32,
            size: u32,
            config: u64,
            defaults: [u64; 6],
        }
        let attributes = Attributes {
            kind,
            size: size_of::<Attributes>() as u32,
            config,
            defaults: [0; 6],
        };
        let open = |&cpu: &usize| {
            let (call, any, cpu) = (libc::SYS_perf_event_open, -1, cpu as i32);
            // SAFETY: the kernel reads `size` bytes of the attributes.
            let fd = unsafe { libc::syscall(call, &raw const attributes, any, cpu, any, CLOEXEC) };
            // SAFETY: the descriptor is new.
            (fd >= 0).then(|| unsafe { File::from_raw_fd(fd as i32) })
        };
        cpus.iter().map(open).collect::<Option<_>>().map(Self)
    }

    /// The sum over the CPUs.
    pub fn read(&self) -> Option<u64> {
        let read = |mut file: &File| {
            let mut count = [0; 8];
            file.read_exact(&mut count).ok()?;
            Some(u64::from_ne_bytes(count))
        };
        self.0.iter().map(read).sum()
    }
}

#[cfg(test)]
mod tests {
    use anyhow::{Context, Result};
    use twinpath_lab::require_root;

    use super::*;
    use crate::cpus::{allowed, pin};

    #[test]
    fn a_counter_counts_on_its_cpu() -> Result<()> {
        require_root!();
        const PAGE_FAULTS: Event = (1, 2);
        let cpus = &allowed()?[..1];
        let counter = Counter::open(PAGE_FAULTS, cpus).context("no software events")?;
        pin(cpus[0])?;
        let before = counter.read().context("no count")?;
        // Even in huge pages, these are 32 faults.
        std::hint::black_box(vec![1u8; 64 << 20]);
        assert!(counter.read() >= Some(before + 32));
        assert!(Counter::open((1, u64::MAX), cpus).is_none());
        Ok(())
    }
}
