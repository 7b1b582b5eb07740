//! `twinpath table`.

use std::collections::BTreeMap;
use std::io::{self, Write};

use anyhow::Result;
use clap::builder::RangedU64ValueParser;
use serde_json::Value;
use twinpath_bench::table::{Table, grouped};
use twinpath_runtime::control::Client;
use twinpath_runtime::outside::{Action, Listing, MAX_LISTED, TableStatus};

use crate::args::Instance;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    instance: Instance,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List a table's entries, or without a name the tables
    List {
        /// FUNCTION.TABLE
        table: Option<String>,
        /// List up to this many entries
        #[arg(long, value_name = "COUNT", default_value_t = 100)]
        #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(..=MAX_LISTED as u64))]
        limit: usize,
    },
    /// Show one entry
    Get(Entry),
    /// Add an entry, or change some of its fields
    Set {
        #[command(flatten)]
        entry: Entry,
        /// Let it expire after so many seconds, or `never` [default: as before; for a new entry, never]
        #[arg(long, value_name = "SECONDS", value_parser = lifetime)]
        expires: Option<u32>,
    },
    /// Remove an entry
    Delete(Entry),
}

#[derive(clap::Args)]
struct Entry {
    /// FUNCTION.TABLE
    table: String,
    /// The key's fields, which need no `FIELD=` if they are in order; for `set`, the value's too
    #[arg(value_name = "FIELD=VALUE")]
    words: Vec<String>,
}

fn lifetime(word: &str) -> Result<u32, &'static str> {
    match word {
        "never" => Ok(u32::MAX),
        _ => word
            .parse()
            .or(Err("write a number of seconds, or `never`")),
    }
}

pub fn run(out: &mut impl Write, args: Args) -> Result<()> {
    let client = Client::new(&args.instance.name);
    let (table, action) = match args.command {
        Command::List { table: None, .. } => {
            let all = client.status(0)?.details.tables;
            return match args.json {
                true => crate::print_json(out, &all),
                false if all.is_empty() => Ok(writeln!(out, "the instance has no tables")?),
                false => Ok(write!(out, "{}", summary(&all))?),
            };
        }
        Command::List {
            table: Some(table),
            limit,
        } => (table, Action::List { limit }),
        Command::Get(Entry { table, words }) => (table, Action::Get { words }),
        Command::Delete(Entry { table, words }) => (table, Action::Delete { words }),
        Command::Set {
            entry: Entry { table, words },
            expires: seconds,
        } => (table, Action::Set { words, seconds }),
    };
    let listing = client.table(&table, action.clone())?;
    match (action, args.json) {
        (Action::List { .. }, true) => crate::print_json(out, &listing)?,
        (_, true) => crate::print_json(out, &listing.rows.first())?,
        (Action::Delete { .. }, false) => writeln!(out, "deleted")?,
        (Action::List { .. }, false) if listing.rows.len() < listing.table.entries => {
            rows(out, &listing)?;
            let [shown, all] =
                [listing.rows.len(), listing.table.entries].map(|n| grouped(n as u64));
            writeln!(out, "{shown} of {all} entries; `--limit` lists more")?;
        }
        (_, false) => rows(out, &listing)?,
    }
    Ok(())
}

/// A line for each table.
pub fn summary(tables: &BTreeMap<String, TableStatus>) -> Table<5> {
    let mut lines = Table::new(["table", ">entries", ">of", "key", "value"]);
    for (name, table) in tables {
        let [entries, most] = [table.entries, table.max_entries].map(|n| grouped(n as u64));
        lines.row([
            name,
            &entries,
            &most,
            &table.key.join(" "),
            &table.value.join(" "),
        ]);
    }
    lines
}

/// Columns as many as the table has fields.
fn rows(out: &mut impl Write, Listing { table, rows }: &Listing) -> io::Result<()> {
    let cell = |value: Option<&Value>| match value {
        Some(Value::String(text)) => text.escape_debug().to_string(),
        other => other.map(Value::to_string).unwrap_or_default(),
    };
    let expires = (table.kind == "table").then(|| "expires".to_owned());
    let titles = table.key.iter().chain(&table.value).chain(&expires);
    let mut lines: Vec<Vec<String>> = vec![titles.cloned().collect()];
    for row in rows {
        let key = table.key.iter().map(|name| cell(row.key.get(name)));
        let value = table.value.iter().map(|name| cell(row.value.get(name)));
        let left = row
            .expires_seconds
            .map_or("never".into(), |s| format!("in {s} s"));
        lines.push(
            key.chain(value)
                .chain(expires.as_ref().and(Some(left)))
                .collect(),
        );
    }
    let widest = |at: usize| {
        lines
            .iter()
            .map(|line| line[at].chars().count())
            .max()
            .unwrap_or(0)
    };
    let widths: Vec<_> = (0..lines[0].len()).map(widest).collect();
    lines.iter().try_for_each(|line| {
        let cells = line
            .iter()
            .zip(&widths)
            .map(|(cell, &width)| format!("{cell:width$}  "));
        writeln!(out, "{}", cells.collect::<String>().trim_end())
    })
}
