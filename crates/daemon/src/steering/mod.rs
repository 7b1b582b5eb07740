//! Has a NIC keep local and pass-through traffic on queues of their own.
//!
//! Pass-through traffic is all that is not local, so it cannot be listed. The main RSS table
//! spreads it over the last queues, and ntuple rules take local traffic to the first ones. Both
//! engines give the same verdicts, so a packet on the wrong queue costs only time.

mod flows;
mod plan;
mod share;

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use tracing::{info, warn};
use twinpath_datapath::Flow;
use twinpath_host::undo_log::nic::Change;
use twinpath_host::undo_log::{self, UndoEntry};
use twinpath_linux::ethtool::steering::{Match, Nic, Stored, Target};

use self::flows::{Change as Step, Flows};
pub(crate) use self::plan::interrupt_cpus;
use self::plan::{Class, Rule};
pub(crate) use self::share::Load;
use self::share::Share;
use crate::classes::Classes;

/// Says why an interface cannot steer, as far as that shows without changing it. Else whether it
/// has ntuple-filters on already.
pub(crate) fn probe(ifindex: u32) -> Result<bool> {
    let nic = Nic::new(ifindex)?;
    nic.rule_count().ok().context("it has no ntuple rules")?;
    let table = nic.table().unwrap_or_default();
    ensure!(!table.is_empty(), "it has no RSS table");
    ensure!(nic.queues()? > 1, "it has only one queue");
    let on = nic.ntuple()?;
    ensure!(
        on || nic.ntuple_can_change()?,
        "its ntuple-filters is fixed at off"
    );
    Ok(on)
}

/// A change that is yet to be undone.
struct Made(Change, UndoEntry);

struct Installed {
    target: Target,
    location: u32,
    made: Made,
}

/// A NIC that steers. Dropping it puts the NIC back as it was.
pub(crate) struct Steering {
    nic: Nic,
    ifindex: u32,
    queues: u32,
    share: Share,
    /// The first pass-through queue, if the operator has split the classes. Only flows are steered.
    given: Option<u32>,
    classes: Classes,
    turned_ntuple_on: Option<Made>,
    table_found: Vec<u32>,
    table_set: Option<Made>,
    /// Further RSS tables, where the NIC has them. A class without one gets a queue for each rule.
    contexts: Vec<(Class, u32, Made)>,
    plan: Vec<Rule>,
    /// In the order of `plan`, unless the split is `given`.
    rules: Vec<Installed>,
    flows: Flows,
    flow_rules: BTreeMap<Match, Installed>,
}

impl Steering {
    /// Pass-through traffic gets no more queues than `cores`. On an error the NIC is as it was.
    pub fn start(ifindex: u32, classes: &Classes, cores: u32, given: Option<u32>) -> Result<Self> {
        let ntuple = probe(ifindex)?;
        let nic = Nic::new(ifindex)?;
        let (name, queues) = (nic.name()?, nic.queues()?);
        let mut steering = Self {
            queues,
            share: Share::new(cores.clamp(1, queues - 1)),
            given,
            classes: classes.clone(),
            turned_ntuple_on: None,
            table_found: nic.table()?,
            table_set: None,
            contexts: Vec::new(),
            plan: Vec::new(),
            rules: Vec::new(),
            flows: Flows::default(),
            flow_rules: BTreeMap::new(),
            nic,
            ifindex,
        };
        // What cannot be planned is refused before the feature changes, which resets some NICs.
        plan::rules(classes, true)?;
        if !ntuple {
            let made = steering.record(Change::NtupleOn);
            let changed = steering.nic.set_ntuple(true);
            changed.context("ntuple-filters cannot be turned on")?;
            steering.turned_ntuple_on = Some(made);
            info!("changed ntuple-filters of {name} from off to on");
        }
        steering.install()?;
        if given.is_none() {
            steering.set_main_table()?;
        }
        Ok(steering)
    }

    /// The first of the pass-through queues, which go on to the last.
    pub fn first_queue(&self) -> u32 {
        self.given.unwrap_or(self.queues - self.share.queues)
    }

    /// How many local flows have a rule of their own.
    pub fn flow_count(&self) -> usize {
        self.flows.len()
    }

    /// Follows a change of the local addresses. After an error, drop it.
    pub fn set_classes(&mut self, classes: &Classes) -> Result<()> {
        if self.classes != *classes {
            let before = std::mem::replace(&mut self.classes, classes.clone());
            // Each container that comes or goes brings a link-local address, which needs no rule.
            if plan::rules(&before, true)? != plan::rules(classes, true)? {
                self.install()?;
            }
        }
        Ok(())
    }

    /// For once a second: fits the number of pass-through queues. After an error, drop it.
    pub fn follow_load(&mut self, load: Load) -> Result<()> {
        let before = self.share.queues;
        self.share = self.share.after(load);
        if self.share.queues != before && self.given.is_none() {
            self.move_classes()?;
        }
        Ok(())
    }

    /// For once a second, with flows as they left and the queue of the CPU that sent each. After
    /// an error the NIC still splits, but will not take rules for flows.
    pub fn follow_flows(&mut self, samples: impl Iterator<Item = (Flow, u32)>) -> Result<()> {
        let is_local = |flow: &Match| {
            let strongest = self.plan.iter().rfind(|(packets, _)| packets.covers(flow));
            strongest.is_some_and(|(_, class)| *class == Class::Local)
        };
        let replies = |flow: Flow| Match {
            tcp: i32::from(flow.protocol) == libc::IPPROTO_TCP,
            src: flow.dst.into(),
            dst: flow.src.into(),
        };
        let samples = samples.map(|(flow, queue)| (replies(flow), queue));
        let changes = self
            .flows
            .follow(samples.filter(|(flow, _)| is_local(flow)));
        for change in changes {
            let (Step::Steer(flow, _) | Step::Forget(flow)) = change;
            if let Some(rule) = self.flow_rules.remove(&flow) {
                self.undo(rule.made);
            }
            let Step::Steer(_, queue) = change else {
                continue;
            };
            match self.add(flow, Target::Queue(queue), self.rules.last()) {
                Ok(rule) => drop(self.flow_rules.insert(flow, rule)),
                Err(error) if error.raw_os_error() == Some(libc::ENOSPC) => {
                    self.flows.forget(&flow)
                }
                Err(error) => {
                    self.clear_flows();
                    return Err(error).context("the NIC refuses a rule for one flow");
                }
            }
        }
        Ok(())
    }

    /// Takes away the rules of single flows.
    pub fn clear_flows(&mut self) {
        self.flows = Flows::default();
        for rule in std::mem::take(&mut self.flow_rules).into_values() {
            self.undo(rule.made);
        }
    }

    fn queues_of(&self, class: Class) -> Range<u32> {
        match class {
            Class::Local => 0..self.first_queue(),
            Class::PassThrough => self.first_queue()..self.queues,
        }
    }

    fn table_for(&self, class: Class) -> Vec<u32> {
        let queues = self.queues_of(class).cycle();
        queues.take(self.table_found.len()).collect()
    }

    fn target_of(&self, rule: usize) -> Target {
        let (_, class) = self.plan[rule];
        let queues = self.queues_of(class);
        match self.contexts.iter().find(|(of, ..)| *of == class) {
            Some(&(_, context, _)) => Target::Context(context),
            None => Target::Queue(queues.start + (rule % queues.len()) as u32),
        }
    }

    /// Installs the best plan that the NIC takes. No driver says which that is, but by refusing.
    fn install(&mut self) -> Result<()> {
        let mut plans = vec![
            plan::rules(&self.classes, true)?,
            plan::rules(&self.classes, false)?,
        ];
        if self.given.is_some() {
            self.plan = plans.swap_remove(0);
            return Ok(());
        }
        plans.dedup();
        let mut outcome = Ok(());
        for (plan, contexts) in plans.iter().flat_map(|plan| [(plan, true), (plan, false)]) {
            self.clear();
            self.plan.clone_from(plan);
            outcome = self.try_install(contexts);
            if outcome.is_ok() {
                let (name, count) = (self.nic.name()?, self.rules.len());
                info!("added ntuple rules to {name} for its local traffic: {count}");
                break;
            }
        }
        outcome.context("it refuses an ntuple rule")
    }

    fn try_install(&mut self, contexts: bool) -> io::Result<()> {
        for class in [Class::Local, Class::PassThrough] {
            if contexts && self.plan.iter().any(|(_, of)| *of == class) {
                let context = self.nic.new_context(&self.table_for(class))?;
                let made = self.record(Change::Context(context));
                self.contexts.push((class, context, made));
            }
        }
        self.add_rules()
    }

    fn add_rules(&mut self) -> io::Result<()> {
        for at in self.rules.len()..self.plan.len() {
            let rule = self.add(self.plan[at].0, self.target_of(at), self.rules.last())?;
            self.rules.push(rule);
        }
        Ok(())
    }

    fn set_main_table(&mut self) -> Result<()> {
        let table = self.table_for(Class::PassThrough);
        let (found, ours) = (self.table_found.clone(), table.clone());
        let made = self.record(Change::Table { found, ours });
        let set = self.nic.set_table(0, &table);
        set.context("it refuses an RSS table")?;
        self.table_set = Some(made);
        let (name, count) = (self.nic.name()?, self.share.queues);
        info!(
            "changed the RSS table of {name}: pass-through traffic has the last {count} of {} queues",
            self.queues
        );
        Ok(())
    }

    /// Points the tables and the rules at the queues that their classes now have.
    fn move_classes(&mut self) -> Result<()> {
        self.set_main_table()?;
        self.clear_flows();
        for &(class, context, _) in &self.contexts {
            self.nic.set_table(context, &self.table_for(class))?;
        }
        let stale = (0..self.rules.len()).find(|&at| self.rules[at].target != self.target_of(at));
        self.remove_rules(stale.unwrap_or(self.rules.len()));
        self.add_rules().context("it refuses an ntuple rule")
    }

    /// Adds a rule at the weakest free location that wins over `weaker`.
    fn add(
        &self,
        packets: Match,
        target: Target,
        weaker: Option<&Installed>,
    ) -> io::Result<Installed> {
        let locations = self.nic.locations()?;
        let free = |size| {
            let mut candidates = (0..weaker.map_or(size, |rule| rule.location)).rev();
            let found = candidates.find(|location| !locations.used.contains(location));
            found.ok_or(io::Error::from_raw_os_error(libc::ENOSPC))
        };
        let location = locations.size.map(free).transpose()?;
        let _meanwhile = self.record(Change::NewRule {
            location,
            packets: Stored::of(packets),
        });
        let location = self.nic.insert(packets, target, location)?;
        let stored = self.nic.rule(location).ok();
        Ok(Installed {
            target,
            location,
            made: self.record(Change::Rule { location, stored }),
        })
    }

    fn record(&self, change: Change) -> Made {
        let entry = UndoEntry::new(undo_log::Change::Nic(self.ifindex, change.clone()));
        Made(change, entry)
    }

    fn undo(&self, Made(change, entry): Made) {
        entry.settle(|| (change.undo_on(&self.nic)).unwrap_or_else(|error| warn!("{error:#}")));
    }

    fn remove_rules(&mut self, from: usize) {
        for rule in self.rules.split_off(from).into_iter().rev() {
            self.undo(rule.made);
        }
    }

    fn clear(&mut self) {
        self.clear_flows();
        self.remove_rules(0);
        while let Some((.., made)) = self.contexts.pop() {
            self.undo(made);
        }
    }
}

impl Drop for Steering {
    fn drop(&mut self) {
        if let Some(made) = self.table_set.take() {
            self.undo(made);
        }
        if let Some(name) = self.nic.name().ok().filter(|_| !self.rules.is_empty()) {
            info!("removing twinpath's ntuple rules from {name}");
        }
        self.clear();
        if let Some(made) = self.turned_ntuple_on.take() {
            self.undo(made);
        }
    }
}
