//! Functions that were built outside: their instances, and the commands on their tables.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use serde::{Deserialize, Serialize};
use twinpath_datapath::outside::{FunctionFile, Outside, Setup, Store};
pub use twinpath_datapath::outside::{Mistake, Row, compile};
use twinpath_datapath::{Dataplane, now_ns, seconds};
use twinpath_rules::diagnostic::{quote, suggest};

use crate::config::{self, Config};
use crate::functions::{Function, Functions, Kind};

/// The most entries in one listing.
pub const MAX_LISTED: usize = 1_000_000;

/// A command on the table or array `FUNCTION.NAME`. Words are as the command line has them.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum Action {
    List {
        limit: usize,
    },
    Get {
        words: Vec<String>,
    },
    Set {
        words: Vec<String>,
        seconds: Option<u32>,
    },
    Delete {
        words: Vec<String>,
    },
}

/// A table or an array.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TableStatus {
    /// `table` or `array`.
    pub kind: String,
    /// Live ones.
    pub entries: usize,
    /// The room for them.
    pub max_entries: usize,
    /// The names of the key's fields, in their order.
    pub key: Vec<String>,
    /// Those of the value's.
    pub value: Vec<String>,
}

/// What a command on a table gives.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Listing {
    /// The table. Counting its entries takes a walk, so only a list has their true number.
    #[serde(flatten)]
    pub table: TableStatus,
    /// The entries that the command was about.
    pub rows: Vec<Row>,
}

impl TableStatus {
    fn of(store: &Store, entries: usize) -> Self {
        let [key, value] =
            (store.shapes()).map(|it| it.fields.iter().map(|f| f.name.clone()).collect());
        Self {
            kind: if store.is_table() { "table" } else { "array" }.into(),
            entries,
            max_entries: store.capacity(),
            key,
            value,
        }
    }
}

pub(crate) fn instantiate(
    dataplane: &Dataplane,
    name: &str,
    setup: &Setup,
    old: Option<&Kind>,
) -> Result<Function> {
    let outside = match old {
        Some(Kind::Outside(old)) => Outside::new(dataplane, setup, Some(old))?,
        _ => Outside::after(
            dataplane,
            setup,
            &Store::inherited(dataplane.inherited(), name),
        )?,
    };
    Ok(Function {
        instance: outside.instance().clone(),
        kind: Kind::Outside(outside),
    })
}

fn instances(functions: &Functions) -> impl Iterator<Item = (&String, &Outside)> {
    functions
        .iter()
        .filter_map(|(name, function)| match &function.kind {
            Kind::Outside(outside) => Some((name, outside)),
            _ => None,
        })
}

fn stores(functions: &Functions) -> impl Iterator<Item = (String, &Store)> {
    instances(functions).flat_map(|(function, outside)| {
        (outside.stores().iter()).map(move |store| (format!("{function}.{}", store.name()), store))
    })
}

pub(crate) fn tables(functions: &Functions, now: u32) -> BTreeMap<String, TableStatus> {
    stores(functions)
        .map(|(name, store)| (name, TableStatus::of(store, store.count(now))))
        .collect()
}

/// What a reload has lost.
pub(crate) fn warnings(functions: &Functions) -> impl Iterator<Item = String> {
    let emptied = instances(functions).flat_map(|(function, outside)| {
        let emptied = outside.emptied().iter();
        emptied
            .map(move |name| format!("{function}.{name} has other fields now, and so begins empty"))
    });
    let shrunk = stores(functions).filter(|(_, store)| store.lost() > 0);
    emptied.chain(shrunk.map(|(name, store)| {
        let (room, lost) = (store.capacity(), store.lost());
        format!("{name} has room for {room} now, and has lost {lost} of its entries")
    }))
}

fn store<'a>(functions: &'a Functions, table: &str) -> Result<&'a Store> {
    let found = stores(functions).find(|(name, _)| name == table);
    found.map(|(_, store)| store).ok_or_else(|| {
        let names: Vec<_> = stores(functions).map(|(name, _)| name).collect();
        let help = match &names.iter().map(String::as_str).collect::<Vec<_>>()[..] {
            [] => "only functions that were built outside have such tables".into(),
            names => suggest(table, names),
        };
        anyhow!("the instance has no table {}\nhelp: {help}", quote(table))
    })
}

/// Sets an entry for each line of a file, which has a table's name and the words of `table set`.
pub(crate) fn preload(functions: &Functions, path: &Path, now: u32) -> Result<()> {
    let name = path.display();
    let text = fs::read_to_string(path).with_context(|| format!("cannot read {name}"))?;
    for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').lines()) {
        let words = line
            .split_whitespace()
            .take_while(|it| !it.starts_with('#'));
        if let [table, words @ ..] = &words.map(String::from).collect::<Vec<_>>()[..] {
            store(functions, table)
                .and_then(|store| Ok(store.set(words, None, now)?))
                .with_context(|| format!("{name}:{number}"))?;
        }
    }
    Ok(())
}

pub(crate) fn act(functions: &Functions, table: &str, action: &Action) -> Result<Listing> {
    let store = store(functions, table)?;
    let now = seconds(now_ns());
    let rows = match action {
        Action::List { limit } => store.rows(now, MAX_LISTED.min(*limit)),
        Action::Get { words } => vec![store.get(words, now)?],
        Action::Set { words, seconds } => vec![store.set(words, *seconds, now)?],
        Action::Delete { words } => vec![store.delete(words, now)?],
    };
    let entries = match action {
        Action::List { .. } => store.count(now),
        _ => rows.len(),
    };
    Ok(Listing {
        table: TableStatus::of(store, entries),
        rows,
    })
}

fn setups(config: &Config) -> impl Iterator<Item = (&String, &Setup)> {
    config
        .functions
        .iter()
        .filter_map(|(name, function)| match function {
            config::Function::Outside(setup) => Some((name, setup)),
            _ => None,
        })
}

/// Takes them out of `config`, so that none of their code is loaded, and describes each in a line.
pub(crate) fn describe(config: &mut Config) -> Vec<String> {
    let lines = setups(config).map(|(name, setup)| {
        let manifest = setup.file.manifest();
        let settings = manifest.settings.fields.iter();
        let settings = settings.map(|it| format!(", {} = {}", it.name, it.show(&setup.settings)));
        format!("{name}: built outside{}", settings.collect::<String>())
    });
    let lines = lines.collect();
    (config.functions).retain(|_, function| !matches!(function, config::Function::Outside(_)));
    lines
}

/// Has the kernel verify those of `config`, each with its settings, and says so in a line.
pub fn verify(config: &Config) -> Result<Vec<String>> {
    let lines = setups(config).map(|(name, setup)| match verified(setup) {
        Err(error) if error.errno() == Some(libc::EPERM) => Err(anyhow!(
            "the verifier needs privileges\nhelp: run this with sudo, or without `--verify`"
        )),
        verified => Ok(format!("{name}: {}", verified?)),
    });
    lines.collect()
}

/// Likewise, with the defaults. `None` if that needs more privileges.
pub fn verify_file(file: &FunctionFile) -> Result<Option<String>> {
    match verified(&Setup::new(file.clone())) {
        Err(error) if error.errno() == Some(libc::EPERM) => Ok(None),
        verified => Ok(Some(verified?)),
    }
}

fn verified(setup: &Setup) -> twinpath_datapath::Result<String> {
    let percent = setup.verify()?.div_ceil(10_000);
    Ok(format!(
        "the verifier accepts it, with {percent}% of its budget"
    ))
}
