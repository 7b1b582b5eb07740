//! The plugins' tables, as requests and reports see them.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use twinpath_core::control::reply;
use twinpath_core::function::Functions;
use twinpath_core::request::{self, Daemon};
use twinpath_core::stats::Stats;
use twinpath_core::status::Part;
use twinpath_datapath::plugin::{Row, Store};
use twinpath_datapath::{now_ns, seconds};
use twinpath_rules::diagnostic::{quote, suggest};
use twinpath_rules::text::{self, Lines, MAX_LINE_BYTES, MAX_LINES, MAX_TEXT_BYTES};

use crate::function::Loaded;

/// The most entries in one reply.
const MAX_PAGE: usize = 4096;

/// A command on the table or array `FUNCTION.NAME`. Words are as the command line has them.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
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

#[derive(Debug, Serialize, Deserialize, strum::VariantNames)]
#[serde(tag = "command", rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Request {
    Table { table: String, action: Action },
}

impl request::Request for Request {
    fn only_reads(&self) -> bool {
        matches!(
            self,
            Self::Table {
                action: Action::List { .. },
                ..
            }
        )
    }

    fn read(&self, functions: &Functions) -> Result<Value> {
        let Self::Table { table, action } = self;
        reply("table", act(functions, table, action)?)
    }

    fn answer(self: Box<Self>, daemon: &mut dyn Daemon) -> Result<Value> {
        self.read(daemon.running().1.functions)
    }
}

impl Part for TableStatus {
    const KEY: &str = "tables";
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TableStatus {
    /// `table` or `array`.
    pub kind: String,
    /// Live ones.
    pub entries: usize,
    pub max_entries: usize,
    /// The names of the key's fields, in their order.
    pub key: Vec<String>,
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

fn stores(functions: &Functions) -> impl Iterator<Item = (String, &Store)> {
    functions.of().flat_map(|(function, Loaded(plugin))| {
        (plugin.stores().iter()).map(move |store| (format!("{function}.{}", store.name()), store))
    })
}

pub(crate) fn report(functions: &Functions, stats: &mut Stats) {
    let mut all = BTreeMap::new();
    for (name, store) in stores(functions) {
        let Some(entries) = stats.walk(&name, |now| store.count(now)) else {
            continue;
        };
        if store.is_table() {
            // A function's name may have dots, and a table's is a name in C.
            let (function, table) = name.rsplit_once('.').unwrap_or_default();
            stats.table(function, table, entries as u64, store.capacity(), None);
        }
        all.insert(name, TableStatus::of(store, entries));
    }
    if !all.is_empty() {
        stats.part(&all);
    }
}

/// What a reload has lost.
pub(crate) fn warnings(functions: &Functions) -> impl Iterator<Item = String> {
    let emptied = functions.of().flat_map(|(function, Loaded(plugin))| {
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
pub fn preload(functions: &Functions, path: &Path, now: u32) -> Result<()> {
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

fn act(functions: &Functions, table: &str, action: &Action) -> Result<Listing> {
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
