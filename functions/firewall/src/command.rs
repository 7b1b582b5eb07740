//! `twinpath rule`: adds rules to a running firewall, removes them, and lists them.

use std::io::{self, BufWriter, Read, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use clap::Subcommand;
use twinpath_cli::table::{Table, grouped};
use twinpath_cli::{InstanceName, json_items};
use twinpath_core::control::{Client, Ssh};

use crate::added::{Changed, MAX_LIFETIME_SECONDS, RulesPage};
use crate::input::read_rules;
use crate::requests::Request;

/// So many of the longest rules fit into a request.
const BATCH: usize = 400;
const MAX_INPUT_BYTES: u64 = 64 << 20;
const UNITS: [(char, u64); 4] = [('d', 86_400), ('h', 3600), ('m', 60), ('s', 1)];

/// Add firewall rules to a running instance, remove them, or list them
#[derive(clap::Parser)]
#[command(
    name = "rule",
    after_help = "Example: twinpath rule add drop from 192.0.2.7 --for 10m"
)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
    /// The firewall, where there are several
    #[arg(long, global = true, value_name = "NAME")]
    function: Option<String>,
    #[command(flatten)]
    instance: InstanceName,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Add a rule before those of the file; it outlasts reloads and restarts
    Add {
        /// A rule, an address to drop, or `-` for one on each line of standard input
        #[arg(required = true)]
        rule: Vec<String>,
        /// Remove it after this long, as in 600, 90s, 10m, 1h30m, 7d or 2w
        #[arg(long = "for", value_name = "DURATION", value_parser = duration)]
        lifetime: Option<u64>,
    },
    /// Remove a rule that was added
    Remove {
        /// As for `add`
        #[arg(required_unless_present = "all")]
        rule: Vec<String>,
        /// Remove all that were added
        #[arg(long, conflicts_with = "rule")]
        all: bool,
    },
    /// List the added rules in their order, with their hits and lifetimes
    List {
        /// List up to this many [default: all]
        #[arg(long, value_name = "COUNT")]
        limit: Option<usize>,
    },
}

fn duration(text: &str) -> Result<u64, &'static str> {
    let whole = humantime::parse_duration(text).ok();
    let whole = whole.filter(|it| it.subsec_nanos() == 0);
    let seconds = text.parse().ok().or(whole.map(|it| it.as_secs()));
    (seconds.filter(|it| (1..=MAX_LIFETIME_SECONDS).contains(it)))
        .ok_or("write it as 600, 90s, 10m, 1h30m, 7d or 2w, from 1 second to 10 years")
}

/// In its two largest units.
fn spell(seconds: u64) -> String {
    let mut left = seconds;
    let parts = UNITS.iter().map(|&(letter, unit)| {
        let count = left / unit;
        left %= unit;
        (count, letter)
    });
    let parts = parts.skip_while(|(count, _)| *count == 0).take(2);
    let parts = parts.filter(|(count, _)| *count > 0);
    String::from_iter(parts.map(|(count, letter)| format!("{count}{letter}")))
}

/// The rules that the words stand for. A mistake in any is found before one is sent.
fn read(words: &[String]) -> Result<Vec<String>> {
    if words != ["-"] {
        return read_rules(None, words.join(" ").as_bytes());
    }
    let (mut input, mut bytes) = (io::stdin().take(MAX_INPUT_BYTES + 1), Vec::new());
    (input.read_to_end(&mut bytes)).context("cannot read the standard input")?;
    ensure!(
        bytes.len() as u64 <= MAX_INPUT_BYTES,
        "the input is larger than 64 MiB\nhelp: `include` such a list in the configuration"
    );
    read_rules(Some(Path::new("stdin")), &bytes)
}

/// Sends `rules` in as many requests as it takes, and at least one.
fn send(rules: &[String], request: impl Fn(Vec<String>) -> Result<Changed>) -> Result<Changed> {
    let mut all = Changed::default();
    for done in (0..rules.len().max(1)).step_by(BATCH) {
        let batch = rules.iter().skip(done).take(BATCH);
        let mut one = request(batch.cloned().collect()).inspect_err(|_| {
            if done > 0 {
                twinpath_cli::complain(format!("warning: only the first {done} rules were taken"));
            }
        })?;
        one.warnings.retain(|it| !all.warnings.contains(it));
        one.warnings.iter().for_each(twinpath_cli::complain);
        all = Changed {
            changed: all.changed + one.changed,
            warnings: [all.warnings, one.warnings].concat(),
            ..one
        };
    }
    Ok(all)
}

pub fn run(out: &mut dyn Write, args: Args) -> Result<()> {
    let (client, function) = (Client::new(&args.instance.name), args.function);
    let (verb, changed) = match args.command {
        Command::Add { rule, lifetime } => {
            let add = |rules| {
                client.ask(&Request::AddRules {
                    function: function.clone(),
                    rules,
                    seconds: lifetime,
                    ssh: Ssh::of_caller(),
                })
            };
            ("added", send(&read(&rule)?, add)?)
        }
        Command::Remove { rule, all } => {
            let rules = if all { Vec::new() } else { read(&rule)? };
            let remove = |rules| {
                client.ask(&Request::RemoveRules {
                    function: function.clone(),
                    rules,
                    all,
                    ssh: Ssh::of_caller(),
                })
            };
            ("removed", send(&rules, remove)?)
        }
        Command::List { limit } => return list(out, &client, function, limit, args.json),
    };
    if args.json {
        return twinpath_cli::print_json(out, &changed);
    }
    let [count, total] = [changed.changed, changed.total].map(|it| grouped(it as u64));
    let name = changed.function;
    Ok(writeln!(
        out,
        "{name}: {verb} {count}; added rules now: {total}"
    )?)
}

fn list(
    out: &mut dyn Write,
    client: &Client,
    function: Option<String>,
    limit: Option<usize>,
    json: bool,
) -> Result<()> {
    let (out, limit) = (&mut BufWriter::new(out), limit.unwrap_or(usize::MAX));
    let ask = |from, limit| {
        client.ask::<RulesPage>(&Request::ListRules {
            function: function.clone(),
            from,
            limit,
        })
    };
    let (mut page, mut listed) = (ask(None, limit)?, 0);
    let total = page.total;
    if json {
        write!(out, "{{\"total\": {total}, \"rules\": [")?;
    }
    loop {
        if json {
            json_items(out, listed, &page.rules)?;
        } else if !page.rules.is_empty() {
            let mut table = Table::new([">hits", ">ends in", "of", "rule"]);
            for it in &page.rules {
                let left = it.expires_seconds.map_or("never".into(), spell);
                table.row([&grouped(it.packets), &left, &it.function, &it.rule]);
            }
            // Only the first page has the titles.
            let lines = table.to_string();
            let mut lines = lines.lines().skip(usize::from(listed > 0));
            lines.try_for_each(|line| writeln!(out, "{line}"))?;
        }
        listed += page.rules.len();
        match page.next.filter(|_| listed < limit) {
            None => break,
            next => page = ask(next, limit - listed)?,
        }
    }
    let [listed, total] = [listed, total].map(|it| grouped(it as u64));
    match json {
        true => writeln!(out, "\n]}}")?,
        false => writeln!(out, "added rules listed: {listed} of {total}")?,
    }
    Ok(out.flush()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_are_read_and_spelled() {
        let good = ["600", "90s", "1h30m", "2w", "1d1s", "1.5h", "10 min"]
            .map(|it| duration(it).map(spell));
        assert_eq!(
            good,
            ["10m", "1m30s", "1h30m", "14d", "1d", "1h30m", "10m"].map(|it| Ok(it.into()))
        );
        for bad in ["", "0", "h", "1h30", "1500ms", "5é", "9999w", "-1"] {
            assert!(duration(bad).is_err(), "{bad}");
        }
    }
}
