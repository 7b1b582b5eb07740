//! Finds out whether a firewall drops what the host or its operator depends on, by running such
//! packets through a copy of it.

mod routers;
mod vitals;

use std::net::{IpAddr, SocketAddr};

use anyhow::Result;
use etherparse::{IpNumber, PacketBuilder};
use twinpath_core::probe::{Probe, Tuple};
use twinpath_datapath::trial::{self, Act, Copies};
use twinpath_datapath::{Dataplane, FunctionInstance, egress, now_ns};
use twinpath_rules::rule::Rule;
use twinpath_rules::set::Origins;

pub use self::vitals::Lockout;
use crate::ADDED;
use crate::tables::Firewall;

/// Each takes a trial.
const MAX_TRIED: usize = 256;
/// Finding the rule behind a drop reads every counter.
const MAX_TRACED: usize = 16;
const MAX_WARNINGS: usize = 8;
/// Without them a connection is judged as a new one, as the next login would be.
const MEMORIES: &[&str] = &[
    "fw_connections_index",
    "fw_connections_records",
    "fw_connections_tcp",
    "tp_fragments_index",
    "tp_fragments_records",
];
/// RFC 4861 4.4.
const NEIGHBOUR_ADVERTISEMENT: u8 = 136;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Who {
    Caller,
    Gateway,
    Backend,
    Vrrp,
    /// With whether the host began the session, and so would begin the next.
    Bgp {
        calls: bool,
    },
}

/// A packet that had better arrive.
#[derive(Clone)]
pub(crate) struct Vital {
    pub who: Who,
    pub packet: Tuple,
    /// Those that it would meet.
    pub firewalls: Vec<String>,
}

impl Vital {
    /// What a gateway sends to `host`.
    pub fn from_gateway(gateway: IpAddr, host: IpAddr) -> Tuple {
        let protocol = match gateway {
            IpAddr::V4(_) => IpNumber::ICMP.0,
            IpAddr::V6(_) => IpNumber::IPV6_ICMP.0,
        };
        Tuple {
            protocol,
            source: SocketAddr::new(gateway, 0),
            destination: SocketAddr::new(host, 0),
        }
    }

    fn frame(&self) -> Result<Vec<u8>> {
        let ends = (self.packet.source.ip(), self.packet.destination.ip());
        if let (Who::Gateway, (IpAddr::V6(from), IpAddr::V6(to))) = (self.who, ends) {
            let ip = PacketBuilder::ethernet2([2; 6], [2; 6]).ipv6(from.octets(), to.octets(), 255);
            let mut frame = Vec::new();
            let icmp = ip.icmpv6_raw(NEIGHBOUR_ADVERTISEMENT, 0, [0; 4]);
            icmp.write(&mut frame, &from.octets())?;
            return Ok(frame);
        }
        let probe = Probe {
            packet: self.packet,
            interface: None,
            reply: self.who == Who::Backend,
            teid: None,
            qfi: None,
        };
        Ok(probe.frame([2; 6], None)?.0)
    }

    /// Whether it is worth a warning that `rule` drops it. A firewall that drops whatever it does
    /// not know means no harm to a gateway, and `check` judges what it does to backends.
    fn minds(&self, rule: &Rule, after_established: bool) -> bool {
        match self.who {
            Who::Caller | Who::Vrrp => true,
            Who::Bgp { calls } => !(calls && after_established),
            Who::Gateway => rule.from.net.is_some() || self.packet.source.is_ipv6(),
            Who::Backend => rule.from.net.is_some() && !after_established,
        }
    }

    /// Likewise, that the default of `firewall` does.
    fn minds_default(&self, firewall: &Firewall) -> bool {
        match self.who {
            Who::Caller | Who::Vrrp => true,
            Who::Bgp { calls } => !(calls && firewall.allows_established()),
            Who::Gateway | Who::Backend => false,
        }
    }

    /// What follows the cause in a warning.
    fn cure(&self) -> String {
        let peer = self.packet.source.ip();
        match self.who {
            Who::Vrrp => {
                "; two routers would take the address, unless `allow 112` comes first".into()
            }
            Who::Bgp { calls } => {
                let end = if calls { "" } else { " to any" };
                format!(
                    "; the session ends, unless `allow tcp from {peer}{end} port 179` comes first"
                )
            }
            _ => String::new(),
        }
    }

    fn what(&self) -> String {
        let (from, to) = (self.packet.source, self.packet.destination);
        match self.who {
            Who::Caller => format!("ssh from {} to {to}, by which you are logged in", from.ip()),
            Who::Gateway => format!("what the gateway {} sends", from.ip()),
            Who::Backend => format!("the replies of the backend {from}"),
            Who::Vrrp => format!("VRRP to {}, which this host listens to", to.ip()),
            Who::Bgp { .. } => format!("BGP from the peer {}", from.ip()),
        }
    }
}

/// A warning for each of `vitals` that `firewall`, or a rule that was added to it, drops.
pub(crate) fn warnings(
    dataplane: &Dataplane,
    (name, firewall, origins): (&String, &Firewall, &Origins),
    vitals: &[Vital],
) -> Result<Vec<String>> {
    let vitals = vitals.iter().filter(|it| it.firewalls.contains(name));
    let mut vitals = vitals.take(MAX_TRIED).peekable();
    if vitals.peek().is_none() {
        return Ok(Vec::new());
    }
    let stages = [Copies::without(MEMORIES).of(firewall.instance())?];
    let (copy, egress) = (&stages[0], egress::offline(dataplane)?);
    let drops = |vital: &Vital| {
        let steps = trial::run(
            dataplane,
            0,
            &stages,
            &egress,
            &mut vital.frame()?,
            now_ns(),
        )?;
        anyhow::Ok(steps.first().is_some_and(|it| it.act == Act::Drop))
    };
    let (mut warnings, mut traced) = (Vec::new(), 0);
    for vital in vitals {
        let before = by_default(copy);
        if !drops(vital)? {
            continue;
        }
        let by = if by_default(copy) > before {
            vital
                .minds_default(firewall)
                .then(|| "its default".to_owned())
        } else {
            traced += 1;
            firewall.clear_hits_in(copy);
            drops(vital)?;
            culprit(firewall, origins, copy, vital)
        };
        warnings
            .extend(by.map(|by| format!("`{name}` drops {}: {by}{}", vital.what(), vital.cure())));
        if traced == MAX_TRACED || warnings.len() == MAX_WARNINGS {
            break;
        }
    }
    Ok(warnings)
}

fn by_default(copy: &FunctionInstance) -> u64 {
    let counters = copy.counters(0).into_iter();
    (counters
        .filter(|it| it.name == "default")
        .map(|it| it.value))
    .sum()
}

/// The rule that has just dropped `vital`, in words, if that matters.
fn culprit(
    firewall: &Firewall,
    origins: &Origins,
    copy: &FunctionInstance,
    vital: &Vital,
) -> Option<String> {
    if let Some(hit) = firewall.added().hit_in(copy) {
        return (vital.minds(&hit.rule, false)).then(|| format!("`{}` from {ADDED}", hit.rule));
    }
    let hit = firewall.hit_in(copy)?;
    let late = firewall.follows_established(hit.index);
    let origin = origins.get(hit.index)?;
    (vital.minds(&hit.rule, late)).then(|| format!("`{}` at {origin}", hit.rule))
}
