//! Reports the watchdog's work. The watchdog itself is in XDP, and needs no process.

use std::time::{Duration, Instant};

use tracing::{info, warn};
use twinpath_datapath::kernel::{self, MAX_QUEUES};

/// An overloaded worker loses its queue many times a second.
const BETWEEN_WARNINGS: Duration = Duration::from_secs(10);

/// Of one port, as of the last look.
#[derive(Default)]
pub(crate) struct Watch {
    /// The queues that the kernel engine has taken over.
    held: Vec<u32>,
    reported: u64,
    warned: Option<Instant>,
    /// The log has said that a queue is held.
    owes_relief: bool,
}

/// How often the kernel engine has taken a queue over, and the packets that it has handled so.
pub(crate) fn takeovers(maps: &kernel::PortMaps, queues: u32) -> (u64, u64) {
    let each = (0..queues.min(MAX_QUEUES)).map(|queue| maps.takeovers(queue));
    each.fold((0, 0), |sum, one| (sum.0 + one.count, sum.1 + one.packets))
}

impl Watch {
    /// Logs what is new. True if a queue is held.
    pub fn look(&mut self, name: &str, maps: &kernel::PortMaps, queues: u32) -> bool {
        let held = (0..queues.min(MAX_QUEUES)).filter(|&queue| maps.takeovers(queue).holds);
        self.held = held.collect();
        let (count, _) = takeovers(maps, queues);
        let quiet = self.warned.is_none_or(|at| at.elapsed() > BETWEEN_WARNINGS);
        if count > self.reported && quiet {
            let times = match count - self.reported {
                1 => String::new(),
                times => format!(" {times} times"),
            };
            warn!("{name}: a worker fell behind, and the kernel engine took its queue over{times}");
            (self.reported, self.warned, self.owes_relief) = (count, Some(Instant::now()), true);
        }
        if self.held.is_empty() && std::mem::take(&mut self.owes_relief) {
            info!("{name}: the workers have their queues back");
        }
        !self.held.is_empty()
    }

    /// For `status`.
    pub fn remark(&self) -> Option<String> {
        let queues: Vec<_> = self.held.iter().map(u32::to_string).collect();
        let queues = queues.join(", ");
        (!queues.is_empty()).then(|| format!("a worker is behind, so XDP has queue {queues}"))
    }
}
