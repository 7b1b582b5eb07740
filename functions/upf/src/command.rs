//! `upf sessions`. It prints each page as it comes, so that a million sessions need no memory.

use std::fmt::Display;
use std::io::{self, BufWriter, Write};
use std::net::IpAddr;

use anyhow::Result;
use clap::Subcommand;
use twinpath_cli::table::{Table, grouped};
use twinpath_cli::{InstanceName, identifier, json_items};
use twinpath_core::control::Client;

use crate::requests::Request;
use crate::running::{FarRule, ListedSession, Page, PdrRule, Pick, QerRule, Traffic};

/// Look into the user plane function of a running instance
#[derive(clap::Parser)]
#[command(name = "upf")]
pub struct Args {
    #[command(flatten)]
    instance: InstanceName,
    #[command(subcommand)]
    command: UpfCommand,
}

#[derive(Subcommand)]
enum UpfCommand {
    /// List sessions with their rules and counters, or delete one
    #[command(args_conflicts_with_subcommands = true)]
    Sessions {
        #[command(subcommand)]
        command: Option<UpfSessionsCommand>,
        #[command(flatten)]
        which: WhichSession,
        /// List up to this many; 0 for all
        #[arg(long, value_name = "COUNT", default_value_t = 20)]
        limit: usize,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
}

#[derive(Subcommand)]
enum UpfSessionsCommand {
    /// End a session that its SMF has forgotten
    #[command(mut_group("WhichSession", |group| group.required(true)))]
    Delete(WhichSession),
}

#[derive(clap::Args)]
#[group(multiple = false)]
struct WhichSession {
    /// Only that of the subscriber with this address
    #[arg(long, value_name = "ADDRESS")]
    ue: Option<IpAddr>,
    /// Only the one with this local TEID
    #[arg(long, value_parser = identifier::<u32>)]
    teid: Option<u32>,
    /// Only the one with this local SEID
    #[arg(long, value_parser = identifier::<u64>)]
    seid: Option<u64>,
}

impl From<WhichSession> for Pick {
    fn from(WhichSession { ue, teid, seid }: WhichSession) -> Self {
        let one = (ue.map(Self::Ue).or(teid.map(Self::Teid))).or(seid.map(Self::Seid));
        one.unwrap_or(Self::All)
    }
}

pub fn run(out: &mut dyn Write, Args { instance, command }: Args) -> Result<()> {
    let UpfCommand::Sessions {
        command,
        which,
        limit,
        json,
    } = command;
    let client = Client::new(&instance.name);
    match command {
        Some(UpfSessionsCommand::Delete(which)) => delete(out, &client, which.into()),
        None => list(out, &client, which.into(), limit, json),
    }
}

fn list(out: impl Write, client: &Client, pick: Pick, limit: usize, json: bool) -> Result<()> {
    let out = &mut BufWriter::new(out);
    let limit = if limit == 0 { usize::MAX } else { limit };
    let ask = |from, limit| client.ask::<Page>(&Request::UpfSessions { pick, from, limit });
    let mut page = ask(0, limit)?;
    let (total, mut listed) = (page.total, 0);
    if json {
        write!(out, "{{\"total\": {total}, \"sessions\": [")?;
    }
    loop {
        match json {
            true => json_items(out, listed, &page.sessions)?,
            false => page.sessions.iter().try_for_each(|it| show(out, it))?,
        }
        listed += page.sessions.len();
        match page.next.filter(|_| listed < limit) {
            Some(next) => page = ask(next, limit - listed)?,
            None => break,
        }
    }
    if json {
        writeln!(out, "\n]}}")?;
    } else {
        let [listed, total] = [listed, total].map(|count| grouped(count as u64));
        let hint = page
            .next
            .map(|_| "; `--limit` lists more, and `--ue`, `--teid` or `--seid` one");
        writeln!(
            out,
            "sessions listed: {listed} of {total}{}",
            hint.unwrap_or("")
        )?;
    }
    Ok(out.flush()?)
}

fn delete(mut out: impl Write, client: &Client, pick: Pick) -> Result<()> {
    for session in client
        .ask::<Page>(&Request::DeleteUpfSession { pick })?
        .sessions
    {
        show(&mut out, &session)?;
        writeln!(out, "session {} is deleted", session.seid)?;
    }
    Ok(())
}

fn joined(items: &[impl ToString], separator: &str) -> String {
    let texts: Vec<_> = items.iter().map(ToString::to_string).collect();
    texts.join(separator)
}

fn labelled(label: &str, value: Option<impl Display>) -> Option<String> {
    value.map(|value| format!("{label} {value}"))
}

fn listed(label: &str, items: &[impl ToString]) -> Option<String> {
    (!items.is_empty()).then(|| format!("{label} {}", joined(items, " ")))
}

fn clauses<const N: usize>(parts: [Option<String>; N]) -> String {
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

fn traffic(Traffic { packets, bytes }: Traffic) -> String {
    format!("packets {}, bytes {}", grouped(packets), grouped(bytes))
}

fn show(out: &mut dyn Write, session: &ListedSession) -> io::Result<()> {
    let held = session.buffered;
    let title = clauses([
        listed("UE", &session.ue),
        labelled("network", session.network.as_ref()),
        labelled("SMF", session.smf).or(Some("static".into())),
        labelled("its SEID", session.smf_seid),
        (held.packets > 0).then(|| format!("buffered {}", traffic(held))),
    ]);
    let mut table = Table::new(["  rule", ">id", ""]);
    for rule in &session.pdrs {
        table.row([&"  PDR", &rule.id, &pdr(rule)]);
        for filter in rule.filters.iter().flatten() {
            table.row([&"", &"", &format_args!("  {filter}")]);
        }
    }
    for rule in &session.fars {
        table.row([&"  FAR", &rule.id, &far(rule)]);
    }
    for rule in &session.qers {
        table.row([&"  QER", &rule.id, &qer(rule)]);
    }
    for rule in &session.urrs {
        let (up, down) = (traffic(rule.uplink), traffic(rule.downlink));
        let when = if rule.before_qos { "; before QoS" } else { "" };
        table.row([
            &"  URR",
            &rule.id,
            &format_args!("up: {up}; down: {down}{when}"),
        ]);
    }
    writeln!(out, "session {}: {title}\n{table}", session.seid)
}

fn pdr(rule: &PdrRule) -> String {
    let matches = clauses([
        labelled("precedence", Some(rule.precedence)),
        labelled("from", Some(&rule.from)),
        labelled("TEID", rule.teid.map(|teid| format!("{teid:#x}"))),
        listed("QFI", &rule.qfis),
        (rule.filters.as_ref()).and_then(|all| all.is_empty().then(|| "no packet".into())),
    ]);
    let applies = clauses([
        labelled("FAR", Some(rule.far)),
        listed("QER", &rule.qers),
        listed("URR", &rule.urrs),
    ]);
    format!("{matches}: {applies}")
}

fn far(rule: &FarRule) -> String {
    let forwards = rule.action == "forward";
    let tunnel = rule.peer.zip(rule.peer_teid).filter(|_| forwards);
    clauses([
        Some(rule.action.clone()),
        rule.notify.then(|| "notify".into()),
        labelled("to", forwards.then_some(&rule.to)),
        tunnel.map(|(peer, teid)| format!("{peer} TEID {teid:#x}")),
        labelled("DSCP", rule.dscp),
    ])
}

fn qer(rule: &QerRule) -> String {
    let way = |open, kbps: Option<u64>| match (open, kbps) {
        (false, _) => "closed".into(),
        (true, None) => "open".into(),
        (true, Some(kbps)) => format!("{} kbit/s", grouped(kbps)),
    };
    clauses([
        labelled("QFI", rule.qfi),
        labelled("up", Some(way(rule.uplink_open, rule.uplink_kbps))),
        labelled("down", Some(way(rule.downlink_open, rule.downlink_kbps))),
    ])
}
