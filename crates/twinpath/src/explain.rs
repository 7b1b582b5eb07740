//! `twinpath explain`.

use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use anyhow::Result;
use clap::error::ErrorKind;
use twinpath_cli::table::Table;
use twinpath_cli::{InstanceName, identifier};
use twinpath_core::control::Client;
use twinpath_daemon::explain::{self, Explanation, Outcome, Probe, Step, Tuple, Verdict};

const ICMP: u8 = 1;
const ICMPV6: u8 = 58;
/// Those with ports.
const TRANSPORTS: [(&str, u8); 3] = [("tcp", 6), ("udp", 17), ("sctp", 132)];
/// The first of the dynamic ports.
const SOURCE_PORT: u16 = 49152;

#[derive(clap::Args)]
#[command(after_help = "Example: twinpath explain tcp 192.0.2.7 203.0.113.10:80")]
pub struct Args {
    /// tcp, udp, sctp, icmp or a number
    #[arg(value_parser = protocol)]
    protocol: u8,
    /// ADDRESS or ADDRESS:PORT [default port: 49152]
    #[arg(value_parser = end)]
    source: End,
    /// ADDRESS:PORT; for icmp, the port is the echo's identifier, and optional
    #[arg(value_parser = end)]
    destination: End,
    /// Where it arrives [default: the first interface]
    #[arg(long, value_name = "NAME")]
    interface: Option<String>,
    /// A TCP ACK instead of a SYN, or an echo reply instead of a request
    #[arg(long)]
    reply: bool,
    /// It comes to the UPF from a subscriber, in the tunnel of this TEID
    #[arg(long, value_parser = identifier::<u32>)]
    teid: Option<u32>,
    /// And in this QoS flow
    #[arg(long, requires = "teid", value_parser = clap::value_parser!(u8).range(..64))]
    qfi: Option<u8>,
    /// Ask this configuration instead of a running instance; needs no privileges
    #[arg(short, long, value_name = "FILE", conflicts_with = "name")]
    config: Option<PathBuf>,
    #[command(flatten)]
    instance: InstanceName,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy)]
struct End(IpAddr, Option<u16>);

fn end(text: &str) -> Result<End, &'static str> {
    let with_port = |it: SocketAddr| End(it.ip(), Some(it.port()));
    (text.parse().map(with_port))
        .or_else(|_| text.parse().map(|address| End(address, None)))
        .map_err(|_| "write it as 192.0.2.7, 192.0.2.7:80 or [2001:db8::7]:80")
}

pub fn protocol(text: &str) -> Result<u8, &'static str> {
    let mut names = TRANSPORTS
        .iter()
        .chain(&[("icmp", ICMP), ("icmpv6", ICMPV6)]);
    let named = names.find(|(name, _)| name.eq_ignore_ascii_case(text));
    (named.map(|it| it.1).or_else(|| text.parse().ok()))
        .ok_or("use tcp, udp, sctp, icmp or a number up to 255")
}

pub fn protocol_name(protocol: u8) -> String {
    match (transport(protocol), protocol) {
        (Some(name), _) => name.into(),
        (_, ICMP) => "icmp".into(),
        (_, ICMPV6) => "icmpv6".into(),
        (_, number) => number.to_string(),
    }
}

fn transport(protocol: u8) -> Option<&'static str> {
    let found = TRANSPORTS.iter().find(|(_, number)| *number == protocol);
    found.map(|(name, _)| *name)
}

impl Args {
    fn tuple(&self) -> Result<Tuple, &'static str> {
        let (End(from, from_port), End(to, to_port)) = (self.source, self.destination);
        if from.is_ipv4() != to.is_ipv4() {
            return Err("the addresses are of different IP versions");
        }
        let protocol = match self.protocol {
            ICMP if to.is_ipv6() => ICMPV6,
            other => other,
        };
        let ports = match (transport(protocol), from_port, to_port) {
            (Some(_), from, Some(to)) => (from.unwrap_or(SOURCE_PORT), to),
            (Some(_), _, None) => {
                return Err("the destination needs a port, as in 192.0.2.7:80 or [2001:db8::7]:80");
            }
            (None, None, None) => (0, 0),
            (None, None, Some(id)) if matches!(protocol, ICMP | ICMPV6) => (0, id),
            (None, ..) => return Err("that protocol has no ports; give the addresses alone"),
        };
        Ok(Tuple {
            protocol,
            source: (from, ports.0).into(),
            destination: (to, ports.1).into(),
        })
    }
}

pub fn run(out: &mut impl Write, args: Args) -> Result<()> {
    let wrong_call = |why| clap::Error::raw(ErrorKind::ValueValidation, format!("{why}\n"));
    let probe = Probe {
        packet: args.tuple().unwrap_or_else(|why| wrong_call(why).exit()),
        interface: args.interface,
        reply: args.reply,
        teid: args.teid,
        qfi: args.qfi,
    };
    let explanation = match &args.config {
        Some(path) => explain::by_config(crate::load(path)?, &probe)?,
        None => Client::new(&args.instance.name)
            .ask(&twinpath_daemon::control::Request::Explain(probe))?,
    };
    match args.json {
        true => crate::print_json(out, &explanation),
        false => Ok(show(out, &explanation)?),
    }
}

fn words(tuple: &Tuple) -> String {
    let (from, to) = (tuple.source, tuple.destination);
    match (transport(tuple.protocol), tuple.protocol) {
        (Some(name), _) => format!("{name} {from} > {to}"),
        (_, ICMP | ICMPV6) => format!("icmp {} > {}, identifier {}", from.ip(), to.ip(), to.port()),
        (_, number) => format!("protocol {number} {} > {}", from.ip(), to.ip()),
    }
}

fn details(step: &Step) -> String {
    let rule = (step.rule.as_ref()).map(|it| match it.number {
        0 => format!("`{}` from {}", it.rule, it.origin),
        _ => format!("`{}` at {}", it.rule, it.origin),
    });
    let reason = step.reason.as_ref().map(|it| format!("reason: {it}"));
    let becomes = step.becomes.map(|it| format!("now {}", words(&it)));
    let all = rule.or(reason).into_iter().chain(becomes);
    all.chain(step.events.clone())
        .collect::<Vec<_>>()
        .join("; ")
}

fn show(out: &mut impl Write, it: &Explanation) -> io::Result<()> {
    let arrival = it.interface.escape_debug();
    writeln!(out, "{} arrives at {arrival}\n", words(&it.packet))?;
    let mut table = Table::new(["function", "verdict", ""]);
    for step in &it.steps {
        let verdict = match step.verdict {
            Verdict::Next => "next",
            Verdict::Drop => "drop",
            Verdict::Send => "send",
            Verdict::Keep => "keep",
            Verdict::NotRun => "not run",
        };
        table.row([&step.function, &verdict, &details(step)]);
    }
    if !it.steps.is_empty() {
        writeln!(out, "{table}")?;
    }
    let mut events = it.steps.iter().flat_map(|step| &step.events);
    let end = match it.outcome {
        Outcome::Dropped => "It is dropped.".into(),
        Outcome::Linux if events.any(|event| event.starts_with("slow_")) => {
            "The fast path cannot send it, and leaves that to Linux.".into()
        }
        Outcome::Linux => "It goes to Linux.".into(),
        Outcome::Sent => {
            let way = it.out_interface.as_deref().unwrap_or_default();
            let hop = it.next_hop.as_ref().map(|mac| format!(", to {mac}"));
            format!(
                "It leaves by {}{}.",
                way.escape_debug(),
                hop.unwrap_or_default()
            )
        }
        Outcome::Routed => {
            "It leaves by the routes; ask a running instance where they lead.".into()
        }
        Outcome::Kept => {
            "The function keeps it, to buffer it or to send it by its slow path.".into()
        }
        Outcome::Unknown => {
            "That function is in Rust, and its state cannot be copied; `-c FILE` runs it afresh."
                .to_owned()
        }
    };
    writeln!(out, "{end}")?;
    crate::show::host_filters(out, &it.host_filters)
}
