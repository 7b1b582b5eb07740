//! `twinpath sessions`. It prints each page as it comes, so that a million need no memory.

use std::io::{BufWriter, Write};

use anyhow::{Result, ensure};
use clap::ValueEnum;
use twinpath_cli::table::{Table, grouped};
use twinpath_cli::{InstanceName, json_items};
use twinpath_core::control::Client;
use twinpath_daemon::control::Request;
use twinpath_daemon::sessions::{self, Connection, Filter, Page, State};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Option<Action>,
    /// Only those of this balancer, NAT or firewall
    #[arg(long, global = true, value_name = "NAME")]
    function: Option<String>,
    /// Only those of tcp, udp, sctp, icmp, icmpv6 or a protocol's number
    #[arg(long, global = true, value_parser = crate::explain::protocol)]
    protocol: Option<u8>,
    /// Only those with an end at this address or in this prefix, before or after translation
    #[arg(long, global = true, value_parser = |text: &str| sessions::prefix(text).map(|it| it.to_string()))]
    address: Option<String>,
    /// Likewise, at this port
    #[arg(long, global = true)]
    port: Option<u16>,
    /// Only those in this state
    #[arg(long, global = true, value_enum)]
    state: Option<StateName>,
    /// List up to this many; 0 for all [default: 100]
    #[arg(long, value_name = "COUNT")]
    limit: Option<usize>,
    #[command(flatten)]
    instance: InstanceName,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Action {
    /// End the connections that would be listed: all of them, unless flags select some
    Flush,
}

#[derive(Clone, Copy, ValueEnum)]
enum StateName {
    Opening,
    Established,
    Closing,
    Closed,
}

#[derive(serde::Deserialize)]
struct Flushed {
    sessions: usize,
}

pub fn run(out: impl Write, args: Args) -> Result<()> {
    let (out, client) = (&mut BufWriter::new(out), Client::new(&args.instance.name));
    let filter = Filter {
        function: args.function,
        protocol: args.protocol,
        address: args.address,
        port: args.port,
        state: args.state.map(|name| match name {
            StateName::Opening => State::Opening,
            StateName::Established => State::Established,
            StateName::Closing => State::Closing,
            StateName::Closed => State::Closed,
        }),
    };
    if let Some(Action::Flush) = args.action {
        ensure!(
            args.limit.is_none(),
            "`flush` takes no `--limit`\nhelp: select sessions with the other flags"
        );
        let Flushed { sessions: flushed } = client.ask(&Request::FlushSessions { filter })?;
        match args.json {
            true => writeln!(out, "{{\"flushed\": {flushed}}}")?,
            false => writeln!(out, "sessions flushed: {}", grouped(flushed as u64))?,
        }
        return Ok(out.flush()?);
    }
    let limit = match args.limit.unwrap_or(100) {
        0 => usize::MAX,
        limit => limit,
    };
    let ask = |from, limit| {
        client.ask::<Page>(&Request::Sessions {
            filter: filter.clone(),
            from,
            limit,
        })
    };
    let (mut page, mut listed) = (ask(0, limit)?, 0);
    if args.json {
        write!(out, "{{\"sessions\": [")?;
    }
    loop {
        if args.json {
            json_items(out, listed, &page.sessions)?;
        } else if !page.sessions.is_empty() {
            write!(out, "{}", table(&page.sessions))?;
        }
        listed += page.sessions.len();
        match page.next.filter(|_| listed < limit) {
            Some(next) => page = ask(next, limit - listed)?,
            None => break,
        }
    }
    let (more, listed) = (page.next.is_some(), grouped(listed as u64));
    match (args.json, more) {
        (true, _) => writeln!(out, "\n], \"more\": {more}}}")?,
        (false, true) => writeln!(out, "sessions listed: {listed}; `--limit 0` lists all")?,
        (false, false) => writeln!(out, "sessions listed: {listed}")?,
    }
    Ok(out.flush()?)
}

fn table(sessions: &[Connection]) -> String {
    let mut table = Table::new([
        "of",
        "protocol",
        "source",
        "destination",
        "state",
        ">ends in",
        "becomes",
    ]);
    for it in sessions {
        let source = it.translated_source.map(|to| format!("from {to}"));
        let destination = it.translated_destination.map(|to| format!("to {to}"));
        let becomes = Vec::from_iter(source.into_iter().chain(destination));
        table.row([
            &it.function,
            &crate::explain::protocol_name(it.packet.protocol),
            &it.packet.source,
            &it.packet.destination,
            &it.state,
            &format!("{}s", it.expires_seconds),
            &becomes.join(" "),
        ]);
    }
    table.to_string()
}
