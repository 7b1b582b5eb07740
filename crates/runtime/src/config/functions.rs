//! The sections that configure functions, and the chains that name them.

use std::collections::BTreeMap;
use std::ops::Range;

use twinpath_datapath::Demand;
use twinpath_rules::diagnostic::{quote, suggest};
use twinpath_rules::load::Loader;
use twinpath_rules::rule::Action;

use super::balancer::{self, Totals};
use super::choice::Choices;
use super::files::Disk;
use super::walk::{Item, Table, Walker};
use super::{Firewall, Function, MAX_CHAIN_LEN, Macswap, MacswapAction, UPF, check_name};
use super::{nat, rust};

const IDLE_KEYS: [&str; 2] = ["tcp_idle_seconds", "udp_idle_seconds"];
const NAT: &str = "nat";
/// A `type` that has no instance of its own name.
const SYNTHETIC: &str = "synthetic";

#[derive(Clone, Copy)]
enum Kind {
    Firewall,
    Balancer,
    Nat,
    Router,
    Macswap,
    Upf,
}

/// Each of these words is a `type`, and also the name of one instance of that type.
const KINDS: Choices<Kind> = Choices {
    what: "a type of function",
    words: &[
        ("firewall", Kind::Firewall),
        ("balancer", Kind::Balancer),
        (NAT, Kind::Nat),
        ("router", Kind::Router),
        ("macswap", Kind::Macswap),
        (UPF, Kind::Upf),
    ],
    unavailable: &[],
};

const ACTIONS: Choices<Action> = Choices {
    what: "a firewall's default",
    words: &[("allow", Action::Allow), ("drop", Action::Drop)],
    unavailable: &[],
};

/// Whether a `[function.NAME]` cannot have this name.
pub fn is_built_in(name: &str) -> bool {
    KINDS.words.iter().any(|(word, _)| *word == name)
}

struct Instance {
    /// `None` after an error, so that a chain that names it draws no second one.
    function: Option<Function>,
    /// The name in its section header, if it has a section.
    section: Option<Range<usize>>,
    used: bool,
}

/// Every instance that a chain may name.
#[derive(Default)]
pub(super) struct Functions {
    instances: BTreeMap<String, Instance>,
    totals: Totals,
    /// What the firewalls have said of each of [`IDLE_KEYS`].
    idle_seconds: [Option<u32>; 2],
}

impl Functions {
    pub fn read(walker: &mut Walker, root: &Table) -> Self {
        let mut functions = Self::default();
        for &(name, kind) in KINDS.words {
            let section = root.get(name);
            let table = section.and_then(|item| walker.open_table(item));
            // NAT has keys that are required.
            let table = table.or((name != NAT).then(Table::default));
            let function = table.map(|table| functions.function(walker, kind, &table));
            functions.insert(name, function, section);
        }
        let named = root
            .get("function")
            .and_then(|item| walker.open_table(item));
        for section in named.unwrap_or_default().entries {
            let name = section.key;
            if let Err(error) = check_name(name) {
                let error = walker.document.locate(section.key_span(), error);
                walker.report.add(error);
            } else if functions.instances.contains_key(name) {
                walker.error(
                    section.key_span(),
                    format!("`{name}` is the name of a built-in function"),
                    format!("choose another name; `[{name}]` configures the built-in one"),
                );
            }
            let function = functions.named(walker, section);
            functions.insert(name, function, Some(section));
        }
        functions
    }

    fn insert(&mut self, name: &str, function: Option<Function>, section: Option<Item>) {
        let instance = Instance {
            function,
            section: section.map(|item| item.key_span()),
            used: false,
        };
        self.instances.insert(name.to_owned(), instance);
    }

    /// A `[function.NAME]`.
    fn named(&mut self, walker: &mut Walker, section: Item) -> Option<Function> {
        let mut table = walker.open_table(section)?;
        // Such a type may have a setting of its own that is called `path`.
        let word = table
            .get("type")
            .and_then(|it| it.value().get_ref().as_str());
        if let Some(registered) = rust::types().iter().find(|it| Some(&*it.name) == word) {
            table.entries.retain(|item| item.key != "type");
            return rust::read(walker, registered, section, &table).map(Function::Rust);
        }
        if let Some(path) = table.get("path") {
            return super::plugin::read(walker, path, &table).map(Function::Plugin);
        }
        let item = walker.required(&table, "type", "firewall")?;
        table.entries.retain(|item| item.key != "type");
        let word = walker.string(item)?;
        if word == SYNTHETIC {
            return Some(Function::Synthetic(demand(walker, &table)));
        }
        let built_in = KINDS.words.iter().map(|(word, _)| *word).chain([SYNTHETIC]);
        let unknown = |error: super::UnknownChoice| {
            walker.error(item.span(), error.message, rust::type_help(word, built_in));
        };
        let kind = KINDS.parse(word).map_err(unknown).ok()?;
        if matches!(kind, Kind::Upf) {
            let help = "configure it in `[upf]`; `[[upf.network]]` adds data networks to it";
            walker.error(item.span(), "an instance has only one UPF", help);
            return None;
        }
        Some(self.function(walker, kind, &table))
    }

    fn function(&mut self, walker: &mut Walker, kind: Kind, table: &Table) -> Function {
        match kind {
            Kind::Firewall => Function::Firewall(firewall(walker, table, &mut self.idle_seconds)),
            Kind::Balancer => Function::Balancer(balancer::read(walker, table, &mut self.totals)),
            Kind::Nat => Function::Nat(nat::read(walker, table)),
            Kind::Router => {
                walker.check_keys(table, &[]);
                Function::Router
            }
            Kind::Macswap => {
                walker.check_keys(table, &["action"]);
                let action = walker.choice(table.get("action"), &MacswapAction::CHOICES);
                let action = action.unwrap_or(MacswapAction::Tx);
                Function::Macswap(Macswap { action })
            }
            // Its section refers to the interfaces, and so is read after them.
            Kind::Upf => Function::Upf,
        }
    }

    pub fn chain(&mut self, walker: &mut Walker, list: Option<Item>) -> Vec<String> {
        let mut chain = Vec::new();
        for (count, item) in (1..).zip(walker.list(list)) {
            if !walker.within(item, count, MAX_CHAIN_LEN, "functions in a chain") {
                break;
            }
            let Some(name) = walker.string(item) else {
                continue;
            };
            if chain.iter().any(|earlier| earlier == name) {
                let message = format!("{} is in this chain twice", quote(name));
                let help = "remove one; a `[function.NAME]` makes a second instance";
                walker.error(item.span(), message, help);
            } else if let Some(instance) = self.instances.get_mut(name) {
                if name == UPF && instance.section.is_none() && !instance.used {
                    let help = "add one, with at least `n3 = \"192.0.2.1\"`";
                    walker.error(item.span(), "`upf` needs a section `[upf]`", help);
                }
                if name == NAT && instance.section.is_none() && !instance.used {
                    let help = "add one, with at least `inside` and `addresses`";
                    walker.error(item.span(), "`nat` needs a section `[nat]`", help);
                }
                instance.used = true;
                chain.push(name.to_owned());
            } else {
                self.unknown(walker, item, name);
            }
        }
        chain
    }

    fn unknown(&self, walker: &mut Walker, item: Item, name: &str) {
        let known: Vec<_> = self.instances.keys().map(String::as_str).collect();
        let help = suggest(name, &known);
        let message = format!("there is no function {}", quote(name));
        let help = format!("{help}; a `[function.NAME]` section defines another");
        walker.error(item.span(), message, help);
    }

    pub fn into_used(self, walker: &mut Walker) -> BTreeMap<String, Function> {
        let mut used = BTreeMap::new();
        for (name, instance) in self.instances {
            if instance.used {
                used.extend(instance.function.map(|function| (name, function)));
            } else if let Some(section) = instance.section {
                walker.warn(
                    section,
                    format!("no chain names {}, so it has no effect", quote(&name)),
                    format!("add it to an `[[interface]]`: `chain = [\"{name}\"]`"),
                );
            }
        }
        used
    }
}

fn firewall(walker: &mut Walker, table: &Table, idle_seconds: &mut [Option<u32>; 2]) -> Firewall {
    walker.check_keys(table, &[["default", "rules"], IDLE_KEYS].concat());
    let [tcp_idle_seconds, udp_idle_seconds] = [0, 1].map(|at| {
        let item = table.get(IDLE_KEYS[at])?;
        let seconds = walker.integer(item, 1..=balancer::MAX_IDLE_SECONDS)?;
        let first = *idle_seconds[at].get_or_insert(seconds);
        if first != seconds {
            let message = format!("another firewall has `{} = {first}`", item.key);
            let help = "all firewalls share their connections, so set it in one of them";
            walker.error(item.span(), message, help);
        }
        Some(seconds)
    });
    let default = walker.choice(table.get("default"), &ACTIONS);
    let items = walker.list(table.get("rules")).into_iter();
    let lines: Vec<_> = items
        .filter_map(|item| Some((item.span(), walker.string(item)?)))
        .collect();

    let mut loader = Loader::new(&Disk, walker.report);
    for (span, line) in lines {
        loader.add(walker.document, span, line);
    }
    Firewall {
        default: default.unwrap_or(Action::Allow),
        rules: loader.finish(),
        tcp_idle_seconds,
        udp_idle_seconds,
    }
}

fn demand(walker: &mut Walker, table: &Table) -> Demand {
    walker.check_keys(table, &["checksums", "memory_kib"]);
    let mut number = |key, most| walker.integer(table.get(key)?, 0..=most);
    Demand {
        checksums: number("checksums", Demand::MAX.checksums).unwrap_or(0),
        memory_kib: number("memory_kib", Demand::MAX.memory_kib).unwrap_or(0),
    }
}
