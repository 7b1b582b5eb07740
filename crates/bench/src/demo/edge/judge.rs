//! Holds the instance's counters and the hosts' own against what the demo claims.

use twinpath_cli::table::grouped;
use twinpath_core::status::{Engines, Status};
use twinpath_firewall::status::FirewallStatus;

use super::tally::Tally;
use crate::demo::screen::Check;

/// All counts since the start.
#[derive(Clone, Debug, Default)]
pub struct Sample {
    pub engines: Engines,
    pub firewall_hits: u64,
    pub hosts: Tally,
}

impl Sample {
    pub fn new(status: &Status, hosts: Tally) -> Self {
        let firewalls = status
            .details
            .functions
            .each::<FirewallStatus>()
            .unwrap_or_default();
        let firewalls = firewalls.values();
        let hits = firewalls.flat_map(|firewall| &firewall.hits);
        Self {
            engines: status.engines,
            firewall_hits: hits.map(|rule| rule.packets).sum(),
            hosts,
        }
    }

    /// For a sample taken once nothing is in flight. No check holds for want of traffic.
    pub fn checks(&self) -> [Check; 6] {
        let hosts = &self.hosts;
        let [a, b] = hosts.served;
        let (sent, echoed) = (hosts.datagrams_sent, hosts.datagrams_echoed);
        let (flood, hits) = (hosts.flood_sent, self.firewall_hits);
        let (leaked, kib) = (hosts.flood_at_backends, hosts.verified_bytes / 1024);
        [
            Check::both_engines(&self.engines),
            Check {
                claim: "both backends served",
                holds: a > 0 && b > 0,
                evidence: format!("requests: a {}, b {}", grouped(a), grouped(b)),
            },
            Check {
                claim: "no connection broke",
                holds: hosts.broken == 0 && kib > 0,
                evidence: match &hosts.first_break {
                    Some(cause) => format!("{} did; the first: {cause}", grouped(hosts.broken)),
                    None => format!("{} KiB came back unchanged", grouped(kib)),
                },
            },
            Check {
                claim: "no datagram was lost",
                holds: echoed == sent && sent > 0,
                evidence: format!("{} sent, {} echoed", grouped(sent), grouped(echoed)),
            },
            Check {
                claim: "the firewall counted the flood",
                holds: hits == flood && flood > 0,
                evidence: format!("{} sent, {} hits", grouped(flood), grouped(hits)),
            },
            Check {
                claim: "no flood reached a backend",
                holds: leaked == 0 && flood > 0,
                evidence: format!("{} sent, {} arrived", grouped(flood), grouped(leaked)),
            },
        ]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The claims that fail once a good run is changed by `spoil`.
    fn failures(spoil: impl FnOnce(&mut Sample)) -> Vec<&'static str> {
        let mut sample = Sample {
            engines: Engines::default(),
            firewall_hits: 1000,
            hosts: Tally {
                served: [40, 60],
                verified_bytes: 4096,
                datagrams_sent: 800,
                datagrams_echoed: 800,
                flood_sent: 1000,
                ..Tally::default()
            },
        };
        sample.engines.kernel.verdicts.forwarded = 1;
        sample.engines.user.verdicts.forwarded = 1;
        spoil(&mut sample);
        let failed = sample.checks().into_iter().filter(|check| !check.holds);
        failed.map(|check| check.claim).collect()
    }

    #[test]
    fn each_fault_fails_its_own_check() {
        assert_eq!(failures(|_| {}), [""; 0]);
        let fails = |claim, spoil: fn(&mut Sample)| assert_eq!(failures(spoil), [claim]);
        fails("both engines carried traffic", |s| {
            s.engines.kernel.verdicts.forwarded = 0
        });
        fails("both engines carried traffic", |s| {
            s.engines.user.verdicts.forwarded = 0
        });
        fails("both backends served", |s| s.hosts.served[0] = 0);
        fails("both backends served", |s| s.hosts.served[1] = 0);
        fails("no connection broke", |s| {
            s.hosts.count_break(&anyhow::anyhow!("reset"))
        });
        fails("no datagram was lost", |s| s.hosts.datagrams_echoed -= 1);
        fails("the firewall counted the flood", |s| s.firewall_hits -= 1);
        fails("the firewall counted the flood", |s| s.firewall_hits += 1);
        fails("no flood reached a backend", |s| {
            s.hosts.flood_at_backends = 1
        });
    }

    #[test]
    fn a_run_without_traffic_passes_nothing() {
        assert!(Sample::default().checks().iter().all(|check| !check.holds));
    }
}
