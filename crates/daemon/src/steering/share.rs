//! How many of a NIC's queues pass-through traffic gets.

/// What one core is taken to handle until it overflows: the published rate of a balancer with a
/// million sessions, the dearest work that was measured.
const CORE_PPS: u64 = 2_400_000;
/// An overflow at a lower rate is a stall, which more queues would not cure.
const LEAST_CORE_PPS: u64 = 100_000;
/// Queues are added above this percentage of their capacity.
const GROW_AT: u64 = 75;
/// One is taken away if the others would then be below this one.
const SHRINK_AT: u64 = 50;
/// For this many seconds in a row.
const CALM_SECONDS: u32 = 5;

/// One second of pass-through traffic.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Load {
    /// What the workers handled.
    pub packets: u64,
    /// Whether they left some to be lost.
    pub overflowed: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Share {
    pub queues: u32,
    most: u32,
    core_pps: u64,
    calm_seconds: u32,
}

impl Share {
    /// It starts with just over half of `most`, as `split` is chosen under load.
    pub fn new(most: u32) -> Self {
        Self {
            queues: most / 2 + 1,
            most,
            core_pps: CORE_PPS,
            calm_seconds: 0,
        }
    }

    /// The share a second later. It rises at once and falls slowly, as each change moves flows
    /// between queues, which reorders their packets.
    pub fn after(mut self, load: Load) -> Self {
        let per_queue = load.packets / u64::from(self.queues);
        if load.overflowed && per_queue >= LEAST_CORE_PPS {
            self.core_pps = self.core_pps.min(per_queue);
        }
        let needed = |percent| {
            (load.packets * 100)
                .div_ceil(self.core_pps * percent)
                .max(1)
        };
        let calm = needed(SHRINK_AT) < self.queues.into();
        self.calm_seconds = if calm { self.calm_seconds + 1 } else { 0 };
        if self.calm_seconds == CALM_SECONDS {
            (self.queues, self.calm_seconds) = (self.queues - 1, 0);
        }
        self.queues = needed(GROW_AT).clamp(self.queues.into(), self.most.into()) as u32;
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The queues after each second, with cores that handle `core_pps`.
    fn run(most: u32, core_pps: u64, offered: impl IntoIterator<Item = u64>) -> Vec<u32> {
        let seconds = offered.into_iter().scan(Share::new(most), |share, pps| {
            let capacity = core_pps * u64::from(share.queues);
            *share = share.after(Load {
                packets: pps.min(capacity),
                overflowed: pps > capacity,
            });
            Some(share.queues)
        });
        seconds.collect()
    }

    #[test]
    fn it_rises_at_once_and_falls_slowly() {
        let offered = [vec![0; 10], vec![7_000_000; 2], vec![0; 20]].concat();
        let queues = run(5, 10_000_000, offered);
        assert_eq!(queues[..12], [3, 3, 3, 3, 2, 2, 2, 2, 2, 1, 4, 4]);
        assert_eq!((queues[15], queues[16], queues[31]), (4, 3, 1));
    }

    #[test]
    fn it_leaves_the_other_queues_to_local_traffic() {
        assert_eq!(run(3, 10_000_000, [50_000_000; 3]), [3, 3, 3]);
    }

    #[test]
    fn it_settles_at_any_rate_that_wavers_by_a_tenth() {
        for core_pps in [300_000, 2_400_000, 10_000_000] {
            for pps in (100_000..12_000_000).step_by(50_000) {
                let waves = (0..200).map(|second| pps + pps / 10 * (second / 7 % 2));
                let queues = run(8, core_pps, waves);
                let last = queues[199];
                assert!(
                    queues[100..].iter().all(|&n| n == last),
                    "{pps}: {queues:?}"
                );
                assert!(last == 8 || u64::from(last) * core_pps >= pps + pps / 10);
            }
        }
    }

    #[test]
    fn a_stall_under_light_load_adds_no_queue() {
        let stall = Load {
            packets: 5000,
            overflowed: true,
        };
        assert_eq!(Share::new(4).after(stall).queues, Share::new(4).queues);
    }
}
