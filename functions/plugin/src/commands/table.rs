//! `twinpath table`.

use std::collections::BTreeMap;
use std::io::{self, BufWriter, Write};

use anyhow::Result;
use serde_json::Value;
use twinpath_cli::table::{Table, grouped};
use twinpath_cli::{InstanceName, json_items};
use twinpath_core::control::Client;

use crate::tables::{Action, Listing, Request, TableStatus};

/// Read and write the tables of plugins
#[derive(clap::Parser)]
#[command(name = "table")]
pub struct Args {
    #[command(flatten)]
    instance: InstanceName,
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

pub fn run(out: &mut dyn Write, args: Args) -> Result<()> {
    let client = Client::new(&args.instance.name);
    let (table, action) = match args.command {
        Command::List { table: None, .. } => {
            let all = client.status(0)?.details.functions.each::<TableStatus>()?;
            return match args.json {
                true => twinpath_cli::print_json(out, &all),
                false if all.is_empty() => Ok(writeln!(out, "the instance has no tables")?),
                false => Ok(write!(out, "{}", summary(&all))?),
            };
        }
        Command::List {
            table: Some(table),
            limit,
        } => return list(out, &client, &table, limit, args.json),
        Command::Get(Entry { table, words }) => (table, Action::Get { words }),
        Command::Delete(Entry { table, words }) => (table, Action::Delete { words }),
        Command::Set {
            entry: Entry { table, words },
            expires: seconds,
        } => (table, Action::Set { words, seconds }),
    };
    let listing = client.ask::<Listing>(&Request::Table {
        table,
        action: action.clone(),
    })?;
    match (action, args.json) {
        (_, true) => twinpath_cli::print_json(out, &listing.rows.first())?,
        (Action::Delete { .. }, false) => writeln!(out, "deleted")?,
        (_, false) => rows(out, &listing, &mut Vec::new())?,
    }
    Ok(())
}

fn list(out: impl Write, client: &Client, name: &str, limit: usize, json: bool) -> Result<()> {
    let out = &mut BufWriter::new(out);
    let ask = |from, limit| {
        client.ask::<Listing>(&Request::Table {
            table: name.into(),
            action: Action::List { limit, from },
        })
    };
    let mut page = ask(Some(0), limit)?;
    let (entries, mut listed, mut widths) = (page.table.entries, 0, Vec::new());
    if json {
        let table = serde_json::to_string(&page.table)?;
        write!(out, "{},\"rows\":[", table.trim_end_matches('}'))?;
    }
    loop {
        match json {
            true => json_items(out, listed, &page.rows)?,
            false => rows(out, &page, &mut widths)?,
        }
        listed += page.rows.len();
        match page.next.filter(|_| listed < limit) {
            None => break,
            next => page = ask(next, limit - listed)?,
        }
    }
    if json {
        writeln!(out, "\n]}}")?;
    } else if page.next.is_some() {
        let [shown, all] = [listed, entries].map(|n| grouped(n as u64));
        writeln!(out, "{shown} of {all} entries; `--limit` lists more")?;
    }
    Ok(out.flush()?)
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

/// A column for each field. `widths` are those of the pages before; the first page has the titles.
fn rows(out: &mut dyn Write, page: &Listing, widths: &mut Vec<usize>) -> io::Result<()> {
    let Listing { table, rows, .. } = page;
    let cell = |value: Option<&Value>| match value {
        Some(Value::String(text)) => text.escape_debug().to_string(),
        other => other.map(Value::to_string).unwrap_or_default(),
    };
    let expires = (table.kind == "table").then(|| "expires".to_owned());
    let titles = table.key.iter().chain(&table.value).chain(&expires);
    let mut lines: Vec<Vec<String>> = Vec::new();
    if widths.is_empty() {
        lines.push(titles.cloned().collect());
        widths.resize(lines[0].len(), 0);
    }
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
    for (at, cell) in lines.iter().flat_map(|line| line.iter().enumerate()) {
        widths[at] = widths[at].max(cell.chars().count());
    }
    lines.iter().try_for_each(|line| {
        let cells = line
            .iter()
            .zip(&*widths)
            .map(|(cell, &width)| format!("{cell:width$}  "));
        writeln!(out, "{}", cells.collect::<String>().trim_end())
    })
}
