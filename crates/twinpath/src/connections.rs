//! `twinpath sessions`. It prints each page as it comes, so that a million need no memory.

use std::io::{BufWriter, Write};

use anyhow::Result;
use clap::ValueEnum;
use twinpath_bench::table::{Table, grouped};
use twinpath_runtime::control::Client;
use twinpath_runtime::sessions::{self, Filter, Session, State};

use crate::args::Instance;

#[derive(clap::Args)]
pub struct Args {
    /// Only those of this balancer, NAT or firewall
    #[arg(long, value_name = "NAME")]
    function: Option<String>,
    /// Only those of tcp, udp, sctp, icmp, icmpv6 or a protocol's number
    #[arg(long, value_parser = crate::explain::protocol)]
    protocol: Option<u8>,
    /// Only those with an end at this address or in this prefix, before or after translation
    #[arg(long, value_parser = |text: &str| sessions::prefix(text).map(|it| it.to_string()))]
    address: Option<String>,
    /// Likewise, at this port
    #[arg(long)]
    port: Option<u16>,
    /// Only those in this state
    #[arg(long, value_enum)]
    state: Option<StateName>,
    /// List up to this many; 0 for all
    #[arg(long, value_name = "COUNT", default_value_t = 100)]
    limit: usize,
    #[command(flatten)]
    instance: Instance,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum StateName {
    Opening,
    Established,
    Closing,
    Closed,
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
    let limit = if args.limit == 0 {
        usize::MAX
    } else {
        args.limit
    };
    let (mut page, mut listed) = (client.sessions(filter.clone(), 0, limit)?, 0);
    if args.json {
        write!(out, "{{\"sessions\": [")?;
    }
    loop {
        if args.json {
            for (nth, session) in (listed..).zip(&page.sessions) {
                let comma = if nth == 0 { "" } else { "," };
                write!(out, "{comma}\n{}", serde_json::to_string(session)?)?;
            }
        } else if !page.sessions.is_empty() {
            write!(out, "{}", table(&page.sessions))?;
        }
        listed += page.sessions.len();
        match page.next.filter(|_| listed < limit) {
            Some(next) => page = client.sessions(filter.clone(), next, limit - listed)?,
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

fn table(sessions: &[Session]) -> String {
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
            &format!("{:?}", it.state).to_lowercase(),
            &format!("{}s", it.expires_seconds),
            &becomes.join(" "),
        ]);
    }
    table.to_string()
}
