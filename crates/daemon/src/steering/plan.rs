//! The rules that tell local from pass-through traffic, and the CPUs that take the queues.

use std::net::IpAddr;

use anyhow::{Result, ensure};
use twinpath_linux::ethtool::steering::{End, Match};
use twinpath_rules::rule::{TCP, UDP};

use crate::classes::Classes;

/// More would take seconds to install, at each change of the queues.
const MOST_RULES: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Class {
    Local,
    PassThrough,
}

pub(super) type Rule = (Match, Class);

/// The rules for `classes`, weakest first. What none of them takes passes through.
///
/// Some NICs make all rules of a protocol look at the same fields. For them, without `udp_ports`,
/// an address that passes some UDP through has no UDP rules: what is left there, such as PFCP
/// beside GTP-U, is little.
pub(super) fn rules(classes: &Classes, udp_ports: bool) -> Result<Vec<Rule>> {
    // Only neighbour discovery and routing protocols go there, and some NICs have no IPv6 rules.
    let link_local = |address| matches!(address, IpAddr::V6(v6) if v6.is_unicast_link_local());
    let (mut whole, mut excepted) = (Vec::new(), Vec::new());
    for (address, through) in &classes.local {
        if link_local(*address) || address.is_loopback() || address.is_multicast() {
            continue;
        }
        for protocol in [TCP, UDP] {
            let to = |port| Match {
                tcp: protocol == TCP,
                src: End::default(),
                dst: End {
                    address: Some(*address),
                    port,
                },
            };
            let through = through.iter().filter(|it| it.protocol == protocol);
            if udp_ports || protocol == TCP || through.clone().next().is_none() {
                whole.push((to(None), Class::Local));
                let ports = through.flat_map(|it| it.ports.clone()).take(MOST_RULES);
                excepted.extend(ports.map(|port| (to(Some(port)), Class::PassThrough)));
            }
        }
    }
    whole.append(&mut excepted);
    ensure!(
        whole.len() <= MOST_RULES,
        "the local addresses and their ports need over {MOST_RULES} rules"
    );
    Ok(whole)
}

/// The CPU for each queue's interrupt, given those of the queues' workers. The queues from `first`
/// on get their workers', and the local ones keep off those: `None` if `allowed` has no other.
pub(crate) fn interrupt_cpus(
    workers: &[usize],
    first: u32,
    allowed: &[usize],
) -> Vec<Option<usize>> {
    let (local, passing) = workers.split_at(workers.len().min(first as usize));
    let mut spare: Vec<_> = allowed
        .iter()
        .filter(|cpu| !passing.contains(cpu))
        .collect();
    // In the order of the workers, so that a queue keeps its CPU while the others change.
    spare.sort_by_key(|cpu| {
        local
            .iter()
            .position(|ours| ours == *cpu)
            .unwrap_or(usize::MAX)
    });
    let spare = spare.into_iter().copied().cycle().map(Some);
    let local = spare.chain(std::iter::repeat(None)).take(local.len());
    local.chain(passing.iter().copied().map(Some)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn local_queues_keep_off_the_pass_through_cores() {
        let cpus = |workers, first, allowed| -> Option<Vec<_>> {
            interrupt_cpus(workers, first, allowed)
                .into_iter()
                .collect()
        };
        let all = [0, 1, 2, 3];
        assert_eq!(cpus(&[1, 2, 3, 0], 3, &all).unwrap(), [1, 2, 3, 0]);
        assert_eq!(cpus(&[2, 3, 2, 3], 2, &all).unwrap(), [0, 1, 2, 3]);
        assert_eq!(cpus(&[1, 0, 1, 0], 3, &[0, 1]).unwrap(), [1, 1, 1, 0]);
        assert_eq!(interrupt_cpus(&[0, 0], 1, &[0]), [None, Some(0)]);
    }

    fn passing(protocol: u8, ports: std::ops::RangeInclusive<u16>) -> Classes {
        let through = vec![crate::classes::Through { protocol, ports }];
        Classes {
            local: [([192, 0, 2, 1].into(), through)].into(),
            forwards: true,
        }
    }

    #[test]
    fn a_port_that_passes_through_wins_over_its_address() {
        let outline = |udp_ports| -> Vec<_> {
            let rules = rules(&passing(UDP, 2152..=2152), udp_ports).unwrap();
            let outline = |(packets, class): Rule| (packets.tcp, packets.dst.port, class);
            rules.into_iter().map(outline).collect()
        };
        let (tcp, udp) = ((true, None, Class::Local), (false, None, Class::Local));
        assert_eq!(
            outline(true),
            [tcp, udp, (false, Some(2152), Class::PassThrough)]
        );
        assert_eq!(outline(false), [tcp]);
    }

    #[test]
    fn a_range_of_ports_is_too_much() {
        assert!(rules(&passing(TCP, 1024..=65535), true).is_err());
    }
}
