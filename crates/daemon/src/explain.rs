//! What a chain would do with a packet. The functions themselves answer, on copies of their state.
//!
//! The field names are those of the JSON, and are kept.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use twinpath_core::config::Config;
use twinpath_core::function::{Compiled, Functions, RuleRef};
pub use twinpath_core::probe::{Probe, Tuple};
use twinpath_datapath::trial::{self, Act, Copies};
use twinpath_datapath::{Dataplane, Engine, FunctionInstance, egress, now_ns};
use twinpath_host::Mac;
use twinpath_host::filters::HostFilter;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Explanation {
    pub interface: String,
    /// As it arrives.
    pub packet: Tuple,
    /// The functions that see it, in order; then `egress`, if it is to be routed.
    pub steps: Vec<Step>,
    pub outcome: Outcome,
    /// If it is sent: where.
    pub out_interface: Option<String>,
    /// And to which Ethernet address, if the routes chose one.
    pub next_hop: Option<String>,
    /// What of the host's keeps it from the fast path, or is bypassed.
    pub host_filters: Vec<HostFilter>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Step {
    pub function: String,
    /// What it does with the packet.
    pub verdict: Verdict,
    /// For a drop: the counter that `status` would show it in.
    pub reason: Option<String>,
    /// For a firewall, unless its default decides.
    pub rule: Option<RuleRef>,
    /// The other counters that it would raise.
    pub events: Vec<String>,
    /// If it changes the 5-tuple: to what.
    pub becomes: Option<Tuple>,
}

/// What a function does with a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// Lets it go on.
    Next,
    Drop,
    Send,
    /// Keeps it for its slow path.
    Keep,
    /// It is in Rust, and its live state cannot be copied.
    NotRun,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Dropped,
    /// Linux gets it, to deliver or to forward.
    Linux,
    /// Out of an interface.
    Sent,
    /// By the routes, which only a running instance has.
    Routed,
    /// In a function's slow path.
    Kept,
    /// A function was not run.
    Unknown,
}

/// The chains that a packet may meet.
pub(crate) struct Scene<'a> {
    pub dataplane: &'a Dataplane,
    /// With the interfaces in the order of the ports.
    pub config: &'a Config,
    pub functions: &'a Functions,
    pub egress: &'a FunctionInstance,
    /// Of each port. There are none unless an instance runs.
    pub macs: Option<Vec<Mac>>,
}

fn port_of(config: &Config, probe: &Probe) -> Result<usize> {
    let first = config.interfaces.iter().position(|it| !it.is_vacant());
    (probe.interface.as_ref()).map_or(Ok(first.unwrap_or(0)), |name| config.port_of(name))
}

/// As an instance would answer that had just started, and had no routes. It needs no privilege.
pub fn by_config(mut config: Config, probe: &Probe) -> Result<Explanation> {
    // There is one port, and some functions go by the interface.
    let port = port_of(&config, probe)?;
    config.interfaces.swap(0, port);
    let chain = &config.interfaces[0].chain;
    config.functions.retain(|name, _| chain.contains(name));
    let dataplane = Dataplane::offline(Engine::User)?;
    let functions = config.compile_offline(&dataplane)?;
    let scene = Scene {
        dataplane: &dataplane,
        config: &config,
        functions: &functions,
        egress: &egress::offline(&dataplane)?,
        macs: None,
    };
    scene.explain(probe)
}

impl Scene<'_> {
    /// Changes no table and no counter.
    pub fn explain(&self, probe: &Probe) -> Result<Explanation> {
        let port = port_of(self.config, probe)?;
        let interface = &self.config.interfaces[port];
        let (port, live) = (port as u16, self.macs.is_some());
        let mac = (self.macs.as_ref()).map_or([2; 6], |macs| macs[usize::from(port)]);
        let n3 = self
            .functions
            .tunnels()
            .and_then(|it| it.ends.first().copied());
        let (mut frame, packet) = probe.frame(mac, n3)?;

        let chain = interface.chain.iter().map(|name| self.functions.get(name));
        let chain: Vec<_> = (chain.take_while(|it| !(live && it.instance.is_rust()))).collect();
        let not_run = interface.chain.get(chain.len());
        let mut copies = Copies::default();
        let mut stages = Vec::new();
        for function in &chain {
            let copy = copies.of(&function.instance)?;
            function.function.clear_hits_in(&copy);
            stages.push(copy);
        }
        let egress = copies.of(self.egress)?;
        let seen = trial::run(self.dataplane, port, &stages, &egress, &mut frame, now_ns())?;

        let mut all = Explanation {
            interface: interface.name.clone(),
            packet,
            steps: Vec::new(),
            outcome: Outcome::Linux,
            out_interface: None,
            next_hop: None,
            host_filters: Vec::new(),
        };
        let mut tuple = packet;
        for seen in seen {
            let function = chain.get(seen.stage);
            let mut step = match function {
                Some(function) => {
                    let (name, copy) = (&interface.chain[seen.stage], &stages[seen.stage]);
                    Step::counted(name, copy, port).refined(function, copy)
                }
                // It has either been sent back already, or would first meet the rest of the chain.
                None if all.outcome != Outcome::Linux || not_run.is_some() => break,
                None if !live => {
                    all.outcome = Outcome::Routed;
                    break;
                }
                None => Step::counted("egress", &egress, port),
            };
            (step.verdict, all.outcome) = match seen.act {
                Act::Next => (Verdict::Next, Outcome::Linux),
                Act::Drop => (Verdict::Drop, Outcome::Dropped),
                Act::Punt => (Verdict::Keep, Outcome::Kept),
                Act::Send(out) => {
                    let lowers = self.dataplane.lowers();
                    let out = lowers.and_then(|it| it.sender(out, &frame)).unwrap_or(out);
                    all.out_interface =
                        (self.config.interfaces.get(usize::from(out))).map(|it| it.name.clone());
                    let mac = frame[..6].iter().map(|byte| format!("{byte:02x}"));
                    all.next_hop = (function.is_none()).then(|| mac.collect::<Vec<_>>().join(":"));
                    (Verdict::Send, Outcome::Sent)
                }
            };
            let before = std::mem::replace(&mut tuple, seen.flow.into());
            step.becomes = (tuple != before && seen.act != Act::Drop).then_some(tuple);
            all.steps.push(step);
        }
        if let Some(name) = not_run.filter(|_| all.outcome == Outcome::Linux) {
            all.steps.push(Step::new(name, Verdict::NotRun));
            all.outcome = Outcome::Unknown;
        }
        Ok(all)
    }
}

impl Step {
    fn new(function: &str, verdict: Verdict) -> Self {
        Self {
            function: function.to_owned(),
            verdict,
            reason: None,
            rule: None,
            events: Vec::new(),
            becomes: None,
        }
    }

    /// With what `copy` has counted.
    fn counted(function: &str, copy: &FunctionInstance, port: u16) -> Self {
        let mut step = Self::new(function, Verdict::Next);
        for counter in copy.counters(port).iter().filter(|it| it.value > 0) {
            match counter.drops {
                true => step.reason = Some(counter.name.to_owned()),
                false => step.events.push(counter.name.to_owned()),
            }
        }
        step
    }

    /// With what only some kinds of function can tell.
    fn refined(mut self, Compiled { function, .. }: &Compiled, copy: &FunctionInstance) -> Self {
        self.rule = function.hit_in(copy);
        // One that counts outside its instance is run only afresh, and has seen no other packet.
        for (name, drops, _) in function.counters().into_iter().filter(|it| it.2 > 0) {
            match drops {
                true => self.reason = Some(name.into()),
                false => self.events.push(name.into()),
            }
        }
        self
    }
}
