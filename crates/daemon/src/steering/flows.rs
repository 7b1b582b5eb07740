//! Decides from samples which local flows get a rule of their own, and to which queue.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use twinpath_linux::ethtool::steering::Match;

/// The most flows with a rule, on one NIC.
const MOST_FLOWS: usize = 256;
/// The most changes in one second. Each holds the kernel's RTNL lock, and may wait for firmware.
const MOST_CHANGES: usize = 32;
/// A flow with fewer samples in a second is not worth a rule.
const LEAST_SAMPLES: usize = 2;
/// A rule goes after this long without a sample.
const IDLE_SECONDS: u32 = 10;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Change {
    Steer(Match, u32),
    Forget(Match),
}

struct Steered {
    queue: u32,
    idle_seconds: u32,
}

#[derive(Default)]
pub(super) struct Flows(BTreeMap<Match, Steered>);

impl Flows {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Takes one second's samples: a flow as it arrives, and the queue of the CPU that answered it.
    pub fn follow(&mut self, samples: impl IntoIterator<Item = (Match, u32)>) -> Vec<Change> {
        let mut votes: BTreeMap<Match, BTreeMap<u32, usize>> = BTreeMap::new();
        for (flow, queue) in samples {
            *votes.entry(flow).or_default().entry(queue).or_default() += 1;
        }
        let mut changes = Vec::new();
        self.0.retain(|flow, steered| {
            let seen = votes.contains_key(flow);
            steered.idle_seconds = if seen { 0 } else { steered.idle_seconds + 1 };
            let goes = steered.idle_seconds >= IDLE_SECONDS && changes.len() < MOST_CHANGES;
            changes.extend(goes.then_some(Change::Forget(*flow)));
            !goes
        });

        // Two thirds, so that a flow whose thread wanders is left where it is.
        let mut winners: Vec<_> = (votes.iter())
            .filter_map(|(&flow, queues)| {
                let (&queue, &count) = queues.iter().max_by_key(|(_, count)| **count)?;
                let clear = count * 3 >= queues.values().sum::<usize>() * 2;
                (clear && count >= LEAST_SAMPLES).then_some((Reverse(count), flow, queue))
            })
            .collect();
        winners.sort_unstable();
        for (_, flow, queue) in winners {
            let wanted = match self.0.get(&flow) {
                Some(steered) => steered.queue != queue,
                None => self.0.len() < MOST_FLOWS,
            };
            if wanted && changes.len() < MOST_CHANGES {
                let idle_seconds = 0;
                self.0.insert(
                    flow,
                    Steered {
                        queue,
                        idle_seconds,
                    },
                );
                changes.push(Change::Steer(flow, queue));
            }
        }
        changes
    }

    /// For a flow whose rule the NIC had no room for.
    pub fn forget(&mut self, flow: &Match) {
        self.0.remove(flow);
    }
}

#[cfg(test)]
mod tests {
    use std::net::SocketAddr;

    use super::*;

    fn flow(port: u16) -> Match {
        Match {
            tcp: true,
            src: SocketAddr::from(([192, 0, 2, 2], port)).into(),
            dst: SocketAddr::from(([192, 0, 2, 1], 11211)).into(),
        }
    }

    #[test]
    fn a_flow_follows_a_clear_majority_and_ages_out() {
        let mut flows = Flows::default();
        let mut second = |queues: &[u32]| flows.follow(queues.iter().map(|&q| (flow(1), q)));
        assert_eq!(second(&[3]), []);
        assert_eq!(second(&[3, 3]), [Change::Steer(flow(1), 3)]);
        assert_eq!(second(&[3, 3]), []);
        assert_eq!(second(&[3, 3, 0, 0, 0]), []);
        assert_eq!(second(&[3, 0, 0]), [Change::Steer(flow(1), 0)]);
        for _ in 1..IDLE_SECONDS {
            assert_eq!(second(&[]), []);
        }
        assert_eq!(second(&[]), [Change::Forget(flow(1))]);
        assert_eq!(flows.len(), 0);
    }

    #[test]
    fn rules_are_bounded_in_number_and_rate_and_the_busiest_come_first() {
        let mut flows = Flows::default();
        let many = || {
            (0..1000)
                .chain(0..1000)
                .chain([999])
                .map(|port| (flow(port), 0))
        };
        assert_eq!(flows.follow(many())[0], Change::Steer(flow(999), 0));
        for _ in 0..20 {
            assert!(flows.follow(many()).len() <= MOST_CHANGES);
        }
        assert_eq!(flows.len(), MOST_FLOWS);
        for _ in 0..20 {
            assert!(flows.follow([]).len() <= MOST_CHANGES);
        }
        assert_eq!(flows.len(), 0);
    }
}
