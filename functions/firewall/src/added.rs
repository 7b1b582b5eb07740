//! The added rules of every firewall, and the journal that takes them through a restart.

use std::collections::{BTreeMap, HashMap};
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};
use tracing::{info, warn};
use twinpath_core::function::Functions;
use twinpath_datapath::{Dataplane, Engine, now_ns};
use twinpath_host::store::{Format, Journal, Records, Store};
use twinpath_rules::diagnostic::{Errors, quote};
use twinpath_rules::rule::{Action, Rule};

use crate::function::Loaded;
use crate::tables::added::{Added, NEVER};

/// Ten years.
pub const MAX_LIFETIME_SECONDS: u64 = 3650 * 86_400;
const MAX_PAGE: usize = 1000;
const NS_PER_MS: u64 = 1_000_000;
const JOURNAL: Format = Format {
    file: "rules",
    version: 1,
};

/// What a request has done to the added rules.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Changed {
    pub function: String,
    /// The rules that came or went.
    pub changed: usize,
    /// The added rules that it has now.
    pub total: usize,
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ListedRule {
    pub function: String,
    pub rule: String,
    /// Those that it has decided, since it was added or the process began.
    pub packets: u64,
    /// What is left of its lifetime, if it has one.
    pub expires_seconds: Option<u64>,
}

/// Where a listing goes on.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Cursor(String, u64);

/// Some added rules, in their order.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RulesPage {
    /// Of the whole listing.
    pub total: usize,
    pub rules: Vec<ListedRule>,
    /// None after the last.
    pub next: Option<Cursor>,
}

/// Times are in milliseconds of the wall clock.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Record {
    Add {
        function: String,
        rules: Vec<String>,
        at: u64,
        until: Option<u64>,
    },
    Remove {
        function: String,
        rules: Vec<String>,
    },
}

impl Record {
    fn bytes(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("strings and numbers")
    }

    /// The next that can be understood. Any other counts as damage.
    fn next(records: &mut Records) -> Option<Self> {
        loop {
            match serde_json::from_slice(&records.next()?) {
                Ok(record) => return Some(record),
                Err(_) => records.reject(),
            }
        }
    }
}

/// One moment, on the packets' clock and on the one that outlasts a reboot.
#[derive(Clone, Copy)]
struct Now {
    ns: u64,
    wall_ms: u64,
}

impl Now {
    fn read() -> Self {
        let wall = SystemTime::now().duration_since(UNIX_EPOCH);
        Self {
            ns: now_ns(),
            wall_ms: wall.unwrap_or_default().as_millis() as u64,
        }
    }

    fn record(self, function: &str, rules: &[Rule], expiry_ns: u64) -> Record {
        let left = expiry_ns.saturating_sub(self.ns) / NS_PER_MS;
        Record::Add {
            function: function.into(),
            rules: texts(rules),
            at: self.wall_ms,
            until: (expiry_ns != NEVER).then_some(self.wall_ms + left),
        }
    }

    /// None if it has passed.
    fn expiry_ns(self, until: Option<u64>) -> Option<u64> {
        let Some(until) = until else {
            return Some(NEVER);
        };
        let left = until.checked_sub(self.wall_ms)?;
        Some(self.ns + left.min(MAX_LIFETIME_SECONDS * 1000) * NS_PER_MS)
    }
}

fn texts(rules: &[Rule]) -> Vec<String> {
    rules.iter().map(Rule::to_string).collect()
}

/// As the subject of a warning, with its verb.
fn some_of(rules: &[Rule]) -> Option<String> {
    rules.first().map(|rule| match rules.len() - 1 {
        0 => format!("`{rule}` is"),
        more => format!("`{rule}` and {more} more are"),
    })
}

pub(crate) fn parse(lines: &[String]) -> Result<Vec<Rule>> {
    let parse = |line: &String| line.parse().map_err(|it| anyhow!(Errors::from(it)));
    lines.iter().map(parse).collect()
}

/// What `records` come to at `now`: for each firewall its rules, in their order, with their expiry.
fn replay(records: impl Iterator<Item = Record>, now: Now) -> BTreeMap<String, Vec<(Rule, u64)>> {
    let mut all: BTreeMap<_, HashMap<Rule, (u64, Option<u64>)>> = BTreeMap::new();
    let mut serial = 0;
    for record in records {
        let (Record::Add {
            function, rules, ..
        }
        | Record::Remove { function, rules }) = &record;
        let known = all.entry(function.clone()).or_default();
        for rule in rules.iter().filter_map(|it| it.parse().ok()) {
            let old = known.remove(&rule);
            if let Record::Add { at, until, .. } = record {
                // One that was still alive has kept its place.
                let old = old.filter(|(_, until)| until.is_none_or(|until| until > at));
                serial += 1;
                known.insert(rule, (old.map_or(serial, |(serial, _)| serial), until));
            }
        }
    }
    let in_order = |known: HashMap<Rule, (u64, Option<u64>)>| {
        let mut rules = Vec::from_iter(known);
        rules.sort_unstable_by_key(|(_, (serial, _))| *serial);
        let alive = |(rule, (_, until))| Some((rule, now.expiry_ns(until)?));
        rules.into_iter().filter_map(alive).collect()
    };
    (all.into_iter().map(|(name, it)| (name, in_order(it)))).collect()
}

pub(crate) struct Rules {
    /// With those of firewalls that the configuration no longer has.
    firewalls: BTreeMap<String, Added>,
    journal: Journal,
    /// Whether the journal may hold rules.
    written: bool,
    unsynced: bool,
}

impl Rules {
    pub fn load(store: &Store) -> Self {
        let records = store.records(JOURNAL);
        let records = records.inspect_err(|it| warn!("{it:#}; no added rule is restored"));
        if matches!(records, Ok(None)) && store.has(JOURNAL) {
            let path = store.path(JOURNAL);
            warn!("{} is empty; no added rule is restored", path.display());
        }
        let mut records = records.ok().flatten();
        let read = std::iter::from_fn(|| Record::next(records.as_mut()?));
        let mut firewalls = BTreeMap::new();
        for (name, rules) in replay(read, Now::read()) {
            let hold = || {
                let added = Added::new(&Dataplane::offline(Engine::User)?)?;
                added.add(&rules, || ())?;
                anyhow::Ok(added)
            };
            match hold() {
                Ok(_) if rules.is_empty() => {}
                Ok(added) => {
                    info!("added rules of {} restored: {}", quote(&name), rules.len());
                    firewalls.insert(name, added);
                }
                Err(cause) => warn!("cannot restore the rules of {}: {cause:#}", quote(&name)),
            }
        }
        match &records {
            Some(records) if records.is_damaged() => {
                warn!("added rules may be missing, or removed ones back; see `twinpath rule list`");
            }
            Some(records) if !records.is_complete() => {
                let path = store.path(JOURNAL);
                warn!("{} lacks the last changes to the rules", path.display());
            }
            _ => {}
        }
        let mut rules = Self {
            firewalls,
            written: records.is_some(),
            journal: store.journal(JOURNAL, records),
            unsynced: false,
        };
        if !rules.journal.is_complete() {
            rules.rewrite(Now::read());
        }
        rules
    }

    /// Gives each firewall that no packet has met yet the rules that were added under its name.
    pub fn follow(&mut self, functions: &Functions) {
        for (name, firewall) in functions.of::<Loaded>() {
            let new = firewall.rules.added();
            let old = self.firewalls.insert(name.clone(), new.clone());
            if let Some(old) = old.filter(|old| !old.is(new)) {
                new.sweep(NEVER);
                let rules = old.list_from(0).map(|it| (it.rule, it.expiry_ns));
                if let Err(cause) = new.add(&Vec::from_iter(rules), || ()) {
                    warn!("cannot restore the rules of {}: {cause}", quote(name));
                }
            }
        }
    }

    /// About the rules that have no firewall.
    pub fn warnings(&self, functions: &Functions) -> Vec<String> {
        let running = firewall_names(functions);
        let idle =
            (self.firewalls.iter()).filter(|(name, it)| it.count() > 0 && !running.contains(name));
        let warning = |(name, added): (&String, &Added)| {
            format!(
                "{} is no firewall now, and its added rules ({}) wait for it; \
                 `twinpath rule remove --all --function {name}` forgets them",
                quote(name),
                added.count()
            )
        };
        idle.map(warning).collect()
    }

    /// The firewall that a request means. It may be `idle`, with rules and in no chain.
    pub fn choose(&self, functions: &Functions, name: Option<&str>, idle: bool) -> Result<String> {
        let running = firewall_names(functions);
        let known = || Vec::from_iter(running.iter().map(|it| quote(it))).join(", ");
        match (name, &running[..]) {
            (Some(name), _) if running.iter().any(|it| *it == name) => Ok(name.into()),
            (Some(name), _) if idle && self.firewalls.contains_key(name) => Ok(name.into()),
            (None, [only]) => Ok(only.to_string()),
            (_, []) => {
                bail!("the instance has no firewall\nhelp: put `firewall` into a chain, and reload")
            }
            (Some(name), _) => bail!(
                "the instance has no firewall {}\nhelp: it has {}",
                quote(name),
                known()
            ),
            (None, _) => bail!(
                "the instance has several firewalls: {}\nhelp: name one with `--function`",
                known()
            ),
        }
    }

    pub fn add(
        &mut self,
        function: String,
        rules: &[Rule],
        seconds: Option<u64>,
        wait_for_packets: impl FnMut(),
    ) -> Result<Changed> {
        ensure!(
            seconds.is_none_or(|it| (1..=MAX_LIFETIME_SECONDS).contains(&it)),
            "a lifetime is from 1 second to 10 years\nhelp: leave it out for a rule that stays"
        );
        let (added, now) = (&self.firewalls[&function], Now::read());
        let expiry_ns = seconds.map_or(NEVER, |it| now.ns + it * 1000 * NS_PER_MS);
        added.sweep(now.ns);
        let dated = Vec::from_iter(rules.iter().map(|&rule| (rule, expiry_ns)));
        let lasts = |rule: &&Rule| added.get(rule).is_some_and(|it| it.expiry_ns == NEVER);
        let cut_short = seconds.and_then(|seconds| {
            let rules = some_of(&Vec::from_iter(rules.iter().filter(lasts).copied()))?;
            Some(format!(
                "{rules} no longer for good, but for {seconds} s; \
                 add again without `--for` to undo that"
            ))
        });
        let changed = added.add(&dated, wait_for_packets)?;
        let hidden = |rule: &Rule| {
            let action = match rule.action {
                Action::Allow => Action::Drop,
                Action::Drop => Action::Allow,
            };
            let opposite = added.get(&Rule { action, ..*rule })?;
            (opposite.serial < added.get(rule)?.serial).then(|| {
                let earlier = opposite.rule;
                format!("`{earlier}` was added earlier, and comes first until it is removed")
            })
        };
        let warnings = rules.iter().filter_map(hidden).chain(cut_short).collect();
        let record = now.record(&function, rules, expiry_ns);
        Ok(self.note(function, &record, changed, warnings))
    }

    /// Removes `rules`, or with `all` every one.
    pub fn remove(&mut self, function: String, mut rules: Vec<Rule>, all: bool) -> Changed {
        let added = &self.firewalls[&function];
        added.sweep(now_ns());
        if all {
            rules = added.list_from(0).map(|it| it.rule).collect();
        }
        let (gone, absent): (Vec<_>, Vec<_>) = rules.into_iter().partition(|it| added.remove(it));
        let warnings = some_of(&absent).map(|rules| format!("{rules} not among the added rules"));
        let record = Record::Remove {
            function: function.clone(),
            rules: texts(&gone),
        };
        self.note(function, &record, gone.len(), Vec::from_iter(warnings))
    }

    fn note(
        &mut self,
        function: String,
        record: &Record,
        changed: usize,
        mut warnings: Vec<String>,
    ) -> Changed {
        let (Record::Add { rules, .. } | Record::Remove { rules, .. }) = record;
        if !rules.is_empty() {
            (self.written, self.unsynced) = (true, true);
            if !self.journal.append(&record.bytes()) {
                warnings.push(twinpath_core::control::NOT_STORED.into());
            }
        }
        Changed {
            total: self.firewalls[&function].count(),
            function,
            changed,
            warnings,
        }
    }

    /// Of one firewall, or of all.
    pub fn page(&self, only: Option<&str>, from: &Cursor, limit: usize) -> RulesPage {
        let now = now_ns();
        let firewalls = self.firewalls.iter();
        let firewalls = firewalls.filter(|(name, _)| only.is_none_or(|only| only == *name));
        firewalls.clone().for_each(|(_, added)| added.sweep(now));
        let total = firewalls.clone().map(|(_, added)| added.count()).sum();
        let rest = firewalls.filter(|(name, _)| **name >= from.0);
        let mut rest = rest.flat_map(|(name, added)| {
            let serial = if *name == from.0 { from.1 } else { 0 };
            added.list_from(serial).map(move |it| (name, it))
        });
        let page = rest.by_ref().take(limit.min(MAX_PAGE));
        let rules = page.map(|(name, it)| ListedRule {
            function: name.clone(),
            rule: it.rule.to_string(),
            packets: it.packets,
            expires_seconds: (it.expiry_ns != NEVER)
                .then(|| (it.expiry_ns - now).div_ceil(1000 * NS_PER_MS)),
        });
        RulesPage {
            total,
            rules: rules.collect(),
            next: rest
                .next()
                .map(|(name, it)| Cursor(name.clone(), it.serial)),
        }
    }

    /// For once a second.
    pub fn tick(&mut self) {
        let now = Now::read();
        self.firewalls.values().for_each(|it| it.sweep(now.ns));
        if self.firewalls.values().all(|it| it.count() == 0) {
            if std::mem::take(&mut self.written) {
                self.journal.clear();
            }
        } else if self.journal.wants_rewrite() {
            self.rewrite(now);
        } else if std::mem::take(&mut self.unsynced) {
            self.journal.sync();
        }
    }

    fn rewrite(&mut self, now: Now) {
        let records = self.firewalls.iter().flat_map(|(name, added)| {
            let rules = added.list_from(0);
            rules.map(move |it| now.record(name, &[it.rule], it.expiry_ns).bytes())
        });
        self.journal.rewrite(records);
    }
}

fn firewall_names(functions: &Functions) -> Vec<&String> {
    functions.of::<Loaded>().map(|(name, _)| name).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// These records are of version 1, and must be understood for ever.
    #[test]
    fn lifetimes_go_by_the_wall_clock_and_the_order_holds() {
        let records = [
            r#"{"add":{"function":"wan","rules":["drop from 192.0.2.1","drop from 192.0.2.2"],"at":1000,"until":2000}}"#,
            r#"{"add":{"function":"wan","rules":["allow tcp","allow udp"],"at":1100,"until":null}}"#,
            r#"{"add":{"function":"wan","rules":["drop from 192.0.2.3"],"at":1200,"until":4000}}"#,
            r#"{"add":{"function":"wan","rules":["drop from 192.0.2.2"],"at":1500,"until":9000}}"#,
            r#"{"add":{"function":"wan","rules":["drop from 192.0.2.1"],"at":2500,"until":8000}}"#,
            r#"{"remove":{"function":"wan","rules":["allow udp"]}}"#,
        ];
        let now = Now {
            ns: 7,
            wall_ms: 5000,
        };
        let replayed = replay(
            records.iter().map(|it| serde_json::from_str(it).unwrap()),
            now,
        );
        let due = [
            ("drop from 192.0.2.2", 4_000_000_007),
            ("allow tcp", NEVER),
            ("drop from 192.0.2.1", 3_000_000_007),
        ];
        let due = due.map(|(rule, expiry)| (rule.parse().unwrap(), expiry));
        assert_eq!(replayed["wan"], due);
    }
}
