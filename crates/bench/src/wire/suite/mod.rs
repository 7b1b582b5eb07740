//! `bench suite`: the published experiments, on an instance in each of its modes.
//!
//! An experiment has a file here, and a line in [`EXPERIMENTS`].

mod balancer;
mod cores;
mod cost;
mod demand;
mod firewall;
mod flood;
mod forwarding;
mod idle;
mod latency;
mod local;
mod upf;

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

pub use super::contender::Mode;
use super::{Contender, Experiment, Layout, Measure, Method, Point, Setup, Workload};
use crate::functions::Cost;
use crate::results::Parameter;

pub struct Entry {
    pub name: &'static str,
    /// What it does, in a line.
    pub title: &'static str,
    /// Gives all but the name and the title.
    build: fn(&Options) -> Result<Experiment>,
}

const fn entry(
    name: &'static str,
    title: &'static str,
    build: fn(&Options) -> Result<Experiment>,
) -> Entry {
    Entry { name, title, build }
}

/// In the order in which they run.
#[rustfmt::skip]
pub const EXPERIMENTS: &[Entry] = &[
    entry("cost-firewall", "function cost of exact rules, with a flow for each", |it| cost::of(Cost::Firewall, it)),
    entry("cost-block-list", "function cost of mixed IPv4 prefixes beside as many exact rules", |it| cost::of(Cost::BlockList, it)),
    entry("cost-balancer", "function cost of the balancer", |it| cost::of(Cost::Balancer, it)),
    entry("cost-nat", "function cost of NAT", |it| cost::of(Cost::Nat, it)),
    entry("cost-upf-uplink", "function cost of the UPF's uplink, at 512 bytes", |it| cost::of(Cost::Uplink, it)),
    entry("cost-upf-downlink", "function cost of the UPF's downlink, at 512 bytes", |it| cost::of(Cost::Downlink, it)),
    entry("cost-cores", "function cost of two cores with shared tables, against one", |it| cost::of(Cost::Cores, it)),
    entry("drop", "swap the Ethernet addresses, and drop", forwarding::drop),
    entry("macswap", "swap the Ethernet addresses, and send back", forwarding::macswap),
    entry("cpu", "work the UDP checksum out again and again, and send back", demand::cpu),
    entry("memory", "touch a random line of an array, and send back", demand::memory),
    entry("router", "forward by the routes", forwarding::router),
    entry("firewall", "drop each flow by a rule for its 5-tuple", firewall::firewall),
    entry("blocklist", "drop what comes from a list of addresses", firewall::blocklist),
    entry("balancer", "translate each session's destination to a backend", balancer::experiment),
    entry("flood", "drop a share by 1,000 rules, and balance 10,000 sessions", flood::experiment),
    entry("latency", "time the round trip at 10,000 packets a second, and at half load", latency::experiment),
    entry("cores", "balance 10,000 sessions on more and more cores", cores::experiment),
    entry("idle", "watch the CPU while no packet comes", idle::experiment),
    entry("upf-uplink", "take 8,000 flows of 512 bytes out of their tunnels", upf::uplink),
    entry("upf-downlink", "put 8,000 flows of 512 bytes into their tunnels", upf::downlink),
    entry("upf", "be a UPF for 8,000 flows of 512 bytes in each direction", upf::both),
    entry("local", "hand UDP to a socket of the host", local::stack),
    entry("memcached", "serve memcached's clients", local::memcached),
    entry("memcached-mixed", "serve them, and balance 10,000 sessions", local::mixed),
];

/// What `bench suite` is asked for.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The experiments' names; none for all.
    pub only: Vec<String>,
    /// The modes; none for each experiment's own choice.
    pub modes: Vec<Mode>,
    /// The sizes of tables; none for each experiment's own.
    pub entries: Vec<u32>,
    /// Whether other programs are measured too.
    pub peers: bool,
    /// Whether the ports are the user's, and so may be a NIC's.
    pub named_ports: bool,
    /// Whether to take fewer points, modes and measures.
    pub quick: bool,
}

/// Lighter than that of `bench io`, as the suite has ten times its turns.
pub fn method(quick: bool) -> Method {
    let (repeats, milliseconds, steps) = if quick { (1, 100, 4) } else { (3, 200, 7) };
    Method {
        repeats,
        trial: Duration::from_millis(milliseconds),
        steps,
    }
}

/// Those that `options` select.
pub fn experiments(options: &Options) -> Result<Vec<Experiment>> {
    let names: Vec<_> = EXPERIMENTS.iter().map(|entry| entry.name).collect();
    if let Some(name) = options.only.iter().find(|it| !names.contains(&&it[..])) {
        let names = names.join(", ");
        bail!("there is no experiment {name:?}\nhelp: choose from {names}");
    }
    let mut experiments = Vec::new();
    for entry in EXPERIMENTS.iter().filter(|it| options.selects(it.name)) {
        let experiment = (entry.build)(options).with_context(|| entry.name)?;
        if experiment.points.is_empty() {
            continue;
        }
        let is_ours =
            |it: &Contender| matches!(it.setup, Setup::Twinpath(..) | Setup::Host(_, Some(_)));
        let mut contenders = experiment.points.iter().flat_map(|it| &it.contenders);
        if options.modes.is_empty() || experiment.cost.is_some() || contenders.any(is_ours) {
            experiments.push(Experiment {
                name: entry.name.into(),
                title: entry.title.into(),
                ..experiment
            });
        } else {
            let name = entry.name;
            ensure!(options.only.is_empty(), "no such mode applies to {name}");
        }
    }
    Ok(experiments)
}

impl Options {
    /// Whether the experiment of this name is to run.
    pub fn selects(&self, name: &str) -> bool {
        self.only.is_empty() || self.only.iter().any(|it| it == name)
    }

    /// The sizes of a table to sweep.
    fn sizes(&self, full: &[u32], quick: &[u32]) -> Vec<u32> {
        let mut sizes = match self.entries[..] {
            [] => self.either(full, quick).to_vec(),
            _ => self.entries.clone(),
        };
        sizes.sort_unstable();
        sizes.dedup();
        sizes
    }

    fn either<T>(&self, full: T, quick: T) -> T {
        if self.quick { quick } else { full }
    }

    /// An instance for each of the modes that `apply` and are wanted.
    fn instances(&self, workload: Workload, apply: &[Mode], layout: Layout) -> Vec<Contender> {
        let user = match self.named_ports {
            true => Mode::AfXdpSysc,
            false => Mode::AfXdpPoll,
        };
        let is_wanted = |mode: &&Mode| match self.modes[..] {
            [] => !self.quick || [Mode::Xdp, user, Mode::Hybrid, Mode::Split].contains(mode),
            _ => self.modes.contains(mode),
        };
        let instance = |&mode: &Mode| Contender {
            name: mode.contender(),
            setup: Setup::Twinpath(workload, mode),
            layout,
        };
        apply.iter().filter(is_wanted).map(instance).collect()
    }

    /// `workload` on one core, in the published modes and on the `peers`, if those are wanted.
    fn point(&self, at: Option<u32>, workload: Workload, peers: Peers) -> Result<Point> {
        workload.check()?;
        let layout = Layout::default();
        let mut contenders = self.instances(workload, Mode::PUBLISHED, layout);
        let peers = peers.into_iter().filter(|_| self.peers);
        contenders.extend(peers.map(|(name, setup)| Contender {
            name: name.into(),
            setup,
            layout,
        }));
        Ok(Point {
            at: at.map(f64::from),
            streams: workload.streams(),
            contenders,
        })
    }

    /// An experiment on throughput. Its ratios refer to `baseline` if that takes part, and
    /// otherwise to the first contender.
    fn throughput(&self, points: Vec<Point>, baseline: Option<&str>) -> Experiment {
        let names = || {
            points
                .iter()
                .flat_map(|it| &it.contenders)
                .map(|it| &it.name)
        };
        let named = names().find(|name| Some(&name[..]) == baseline);
        Experiment {
            baseline: named.or(names().next()).cloned(),
            measures: vec![Measure::Rfc2544, Measure::FlatOut],
            points,
            ..Experiment::default()
        }
    }
}

/// Other programs that do the same job, by name.
type Peers = Vec<(&'static str, Setup)>;

/// A count that grows by factors.
fn count_of(name: &str) -> Option<Parameter> {
    Some(Parameter {
        name: name.into(),
        unit: String::new(),
        logarithmic: true,
    })
}
