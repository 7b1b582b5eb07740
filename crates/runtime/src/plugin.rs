//! Plugins: their instances, and the commands on their tables.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};
pub use twinpath_datapath::plugin::{FunctionFile, Mistake, Row, compile};
use twinpath_datapath::plugin::{Plugin, Setup, Store};
use twinpath_datapath::{Dataplane, now_ns, seconds};
use twinpath_rules::diagnostic::{quote, suggest};
use twinpath_rules::text::{self, Lines, MAX_LINE_BYTES, MAX_LINES, MAX_TEXT_BYTES};

use crate::config::{self, Config};
use crate::functions::{Function, Functions, Kind};

/// The most entries in one reply.
const MAX_PAGE: usize = 4096;

/// A command on the table or array `FUNCTION.NAME`. Words are as the command line has them.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum Action {
    List {
        limit: usize,
        /// 0, or the `next` of the page before. Without it, one page must hold all that is wanted.
        from: Option<u32>,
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
    /// The table. Counting its entries takes a walk, so only a list's first page has their
    /// true number.
    #[serde(flatten)]
    pub table: TableStatus,
    /// The entries that the command was about.
    pub rows: Vec<Row>,
    /// Where a list goes on; none after its last page.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next: Option<u32>,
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
    let plugin = match old {
        Some(Kind::Plugin(old)) => Plugin::new(dataplane, setup, Some(old))?,
        _ => Plugin::after(
            dataplane,
            setup,
            &Store::restore(dataplane.restored(), name),
        )?,
    };
    Ok(Function {
        instance: plugin.instance().clone(),
        kind: Kind::Plugin(plugin),
    })
}

fn instances(functions: &Functions) -> impl Iterator<Item = (&String, &Plugin)> {
    functions
        .iter()
        .filter_map(|(name, function)| match &function.kind {
            Kind::Plugin(plugin) => Some((name, plugin)),
            _ => None,
        })
}

fn stores(functions: &Functions) -> impl Iterator<Item = (String, &Store)> {
    instances(functions).flat_map(|(function, plugin)| {
        (plugin.stores().iter()).map(move |store| (format!("{function}.{}", store.name()), store))
    })
}

pub(crate) fn tables(functions: &Functions, now: u32) -> BTreeMap<String, TableStatus> {
    stores(functions)
        .map(|(name, store)| (name, TableStatus::of(store, store.count(now))))
        .collect()
}

/// What a reload has lost.
pub(crate) fn warnings(functions: &Functions) -> impl Iterator<Item = String> {
    let emptied = instances(functions).flat_map(|(function, plugin)| {
        let emptied = plugin.emptied().iter();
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
            [] => "only plugins have such tables".into(),
            names => suggest(table, names),
        };
        anyhow!("the instance has no table {}\nhelp: {help}", quote(table))
    })
}

/// Sets an entry for each line of a file, which has a table's name and the words of `table set`.
pub(crate) fn preload(functions: &Functions, path: &Path, now: u32) -> Result<()> {
    let name = path.display();
    let reading = || format!("cannot read {name}");
    let mut lines = Lines::new(File::open(path).with_context(reading)?);
    let (mut number, mut bytes) = (0, 0);
    while let Some(line) = lines.next_line().with_context(reading)? {
        (number, bytes) = (number + 1, bytes + line.text.len());
        let set = || {
            let words = line.text.split_whitespace();
            let words = words.take_while(|it| !it.starts_with('#'));
            let words = Vec::from_iter(words.map(String::from));
            let is_text = |word: &String| !word.contains(['\0', text::BAD_BYTE]);
            ensure!(
                words.iter().all(is_text),
                "this line is not UTF-8 text\nhelp: {}",
                text::SAVE_AS
            );
            ensure!(
                !line.too_long,
                "this line is longer than the limit of {MAX_LINE_BYTES} bytes"
            );
            ensure!(
                number <= MAX_LINES && bytes <= MAX_TEXT_BYTES,
                "this line is beyond the limit of {MAX_LINES} lines and {} GiB of text",
                MAX_TEXT_BYTES >> 30
            );
            if let [table, words @ ..] = &words[..] {
                store(functions, table)?.set(words, None, now)?;
            }
            Ok(())
        };
        set().with_context(|| format!("{name}:{number}"))?;
    }
    Ok(())
}

pub(crate) fn act(functions: &Functions, table: &str, action: &Action) -> Result<Listing> {
    let store = store(functions, table)?;
    let now = seconds(now_ns());
    let row = match action {
        Action::List { limit, from } => return page(store, *from, *limit, now),
        Action::Get { words } => store.get(words, now)?,
        Action::Set { words, seconds } => store.set(words, *seconds, now)?,
        Action::Delete { words } => store.delete(words, now)?,
    };
    Ok(Listing {
        table: TableStatus::of(store, 1),
        rows: vec![row],
        next: None,
    })
}

fn page(store: &Store, from: Option<u32>, limit: usize, now: u32) -> Result<Listing> {
    let mut all = store.rows(from.unwrap_or(0), now).fuse();
    let rows = Vec::from_iter(all.by_ref().take(limit.min(MAX_PAGE)).map(|(_, row)| row));
    let next = all.next().map(|(place, _)| place);
    ensure!(
        from.is_some() || next.is_none() || rows.len() == limit,
        "a reply holds up to {MAX_PAGE} entries\n\
         help: begin with `from` at 0, and go on with each reply's `next`"
    );
    let entries = match from {
        None | Some(0) => store.count(now),
        Some(_) => rows.len(),
    };
    Ok(Listing {
        table: TableStatus::of(store, entries),
        rows,
        next,
    })
}

fn setups(config: &Config) -> impl Iterator<Item = (&String, &Setup)> {
    config
        .functions
        .iter()
        .filter_map(|(name, function)| match function {
            config::Function::Plugin(setup) => Some((name, setup)),
            _ => None,
        })
}

/// Takes them out of `config`, so that none of their code is loaded, and describes each in a line.
pub(crate) fn describe(config: &mut Config) -> Vec<String> {
    let lines = setups(config).map(|(name, setup)| {
        let manifest = setup.file.manifest();
        let settings = manifest.settings.fields.iter();
        let settings = settings.map(|it| format!(", {} = {}", it.name, it.show(&setup.settings)));
        format!("{name}: plugin{}", settings.collect::<String>())
    });
    let lines = lines.collect();
    (config.functions).retain(|_, function| !matches!(function, config::Function::Plugin(_)));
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
