//! The commands and their flags.

use std::ffi::OsStr;
use std::net::IpAddr;
use std::path::PathBuf;
use std::str::FromStr;

use clap::builder::{PossibleValue, RangedU64ValueParser, TypedValueParser};
use clap::{Parser, Subcommand, ValueEnum};
use twinpath_cli::{bench, identifier};
use twinpath_runtime::changes::MAX_CONFIRM_SECONDS;
use twinpath_runtime::config::{self, Placement};
use twinpath_runtime::replay;
use twinpath_runtime::upf::Pick;

use crate::plugin::{project, table};

/// Network functions that run in XDP or over AF_XDP, and move between the two under traffic.
#[derive(Parser)]
#[command(version, after_help = "New here? Try `sudo twinpath demo`.")]
pub struct Args {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Watch a firewall and a load balancer change engines under traffic; needs root
    Demo(bench::Demo),
    /// Run an instance in the foreground, until SIGTERM or Ctrl-C
    Run {
        #[command(flatten)]
        file: File,
        /// Reload whenever the file changes, or one that it includes
        #[arg(long)]
        watch: bool,
        /// Detach and end, unless `twinpath confirm` comes within this time
        #[arg(long, value_name = "SECONDS", value_parser = time_to_confirm())]
        confirm: Option<u32>,
    },
    /// Remove what a stopped or killed instance has left: programs, tables and host settings
    Detach(crate::detach::Args),
    /// Validate a configuration; needs no privileges and no interfaces
    Check {
        #[command(flatten)]
        file: File,
        /// Have the kernel verify the plugins; needs privileges
        #[arg(long)]
        verify: bool,
    },
    /// Run a capture through a chain; needs no interfaces
    Replay {
        #[command(flatten)]
        file: File,
        /// A pcap or pcapng file
        #[arg(value_name = "IN")]
        input: PathBuf,
        /// Write the packets that were not dropped to this pcap file
        #[arg(short, long, value_name = "OUT")]
        output: Option<PathBuf>,
        /// Which build of the functions to run; `kernel` needs privileges
        #[arg(long, value_enum, default_value = "user")]
        engine: Engine,
        /// Fill functions' tables first; each line is `FUNCTION.TABLE FIELD=VALUE...`
        #[arg(long, value_name = "FILE")]
        tables: Option<PathBuf>,
        /// Whose chain to run [default: the first interface's]
        #[arg(long, value_name = "NAME")]
        interface: Option<String>,
        #[command(flatten)]
        figures: Figures,
    },
    /// Show placement, rates, drops and tables of a running instance
    Status {
        #[command(flatten)]
        instance: Instance,
        #[command(flatten)]
        figures: Figures,
    },
    /// Find what stands in an instance's way on this host, with the cures; changes nothing
    Doctor(crate::doctor::Args),
    /// Show what each function would do with a packet, and where it would leave
    Explain(crate::explain::Args),
    /// Write the packets of both engines, dropped ones too, as pcapng with their verdicts
    Capture(crate::capture::Args),
    /// Watch rates, placement, tables, and the busiest rules and backends
    Top(crate::top::Args),
    /// Have a running instance read its configuration again; on an error nothing changes
    Reload {
        #[command(flatten)]
        instance: Instance,
        /// Go back to what runs now, unless `twinpath confirm` comes within this time
        #[arg(long, value_name = "SECONDS", value_parser = time_to_confirm())]
        confirm: Option<u32>,
    },
    /// Keep the configuration of a `run` or a `reload` with `--confirm`
    Confirm {
        #[command(flatten)]
        instance: Instance,
    },
    /// Add firewall rules to a running instance, remove them, or list them
    Rule(crate::rule::Args),
    /// List the connections that balancers, NATs and firewalls track, or end them
    Sessions(crate::connections::Args),
    /// Show or change which engine runs the chains
    Placement {
        #[command(flatten)]
        instance: Instance,
        #[command(subcommand)]
        command: Option<PlacementCommand>,
    },
    /// Add, remove, list, drain or resume a balancer's backends
    Backend {
        #[command(flatten)]
        instance: Instance,
        #[command(subcommand)]
        command: crate::backend::Command,
    },
    /// Look into the user plane function of a running instance
    Upf {
        #[command(flatten)]
        instance: Instance,
        #[command(subcommand)]
        command: UpfCommand,
    },
    /// Read and write the tables of plugins
    Table(table::Args),
    /// Write a project for a function of your own, in C
    New(project::New),
    /// Build such a function for both engines, into one file; needs clang
    Build(project::Build),
    /// Measure this machine; needs root, and touches no interface that is not named
    #[command(subcommand)]
    Bench(Box<bench::Command>),
    /// Print the script with which a shell completes these commands
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    /// Write the manual pages of these commands
    Manual {
        /// Where to, such as /usr/local/share/man/man8
        folder: PathBuf,
    },
}

#[derive(Subcommand)]
pub enum PlacementCommand {
    /// Move the chains under live traffic; returns when the placement holds
    Set {
        /// Where the chains are to run
        #[arg(value_parser = Placements)]
        mode: Placement,
        /// Move only this interface's chain
        #[arg(long, value_name = "NAME")]
        interface: Option<String>,
    },
}

/// Reads a placement as the file does, and names the choices for help and completion.
#[derive(Clone)]
struct Placements;

impl TypedValueParser for Placements {
    type Value = Placement;

    fn parse_ref(
        &self,
        command: &clap::Command,
        arg: Option<&clap::Arg>,
        value: &OsStr,
    ) -> Result<Placement, clap::Error> {
        TypedValueParser::parse_ref(&Placement::from_str, command, arg, value)
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        Some(Box::new(Placement::words().map(PossibleValue::new)))
    }
}

#[derive(Subcommand)]
pub enum UpfCommand {
    /// List sessions with their rules and counters, or delete one
    #[command(args_conflicts_with_subcommands = true)]
    Sessions {
        #[command(subcommand)]
        command: Option<UpfSessionsCommand>,
        #[command(flatten)]
        which: WhichSession,
        /// List up to this many
        #[arg(long, value_name = "COUNT", default_value_t = 20)]
        limit: usize,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
}

#[derive(Subcommand)]
pub enum UpfSessionsCommand {
    /// End a session that its SMF has forgotten
    #[command(mut_group("WhichSession", |group| group.required(true)))]
    Delete(WhichSession),
}

#[derive(clap::Args)]
#[group(multiple = false)]
pub struct WhichSession {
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

#[derive(clap::Args)]
pub struct File {
    /// The configuration file
    #[arg(short, long, value_name = "FILE")]
    pub config: PathBuf,
}

#[derive(clap::Args)]
pub struct Instance {
    /// The instance, as its configuration names it
    #[arg(long, global = true, default_value = "default", value_parser = instance_name)]
    pub name: String,
}

#[derive(clap::Args)]
pub struct Figures {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    /// List up to this many of each firewall's rules, by their hits
    #[arg(long, value_name = "COUNT", default_value_t = 20)]
    pub rules: usize,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Engine {
    User,
    Kernel,
}

impl From<Engine> for replay::Engine {
    fn from(engine: Engine) -> Self {
        match engine {
            Engine::User => Self::User,
            Engine::Kernel => Self::Kernel,
        }
    }
}

fn time_to_confirm() -> RangedU64ValueParser<u32> {
    RangedU64ValueParser::new().range(1..=u64::from(MAX_CONFIRM_SECONDS))
}

pub fn instance_name(name: &str) -> Result<String, String> {
    config::check_name(name)
        .map(|()| name.to_owned())
        .map_err(|why| why.to_string())
}
