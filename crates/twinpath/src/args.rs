//! The commands and their flags.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::str::FromStr;

use clap::builder::{PossibleValue, RangedU64ValueParser, TypedValueParser};
use clap::{CommandFactory, Parser, Subcommand, ValueEnum};
use twinpath_cli::{InstanceName, bench};
use twinpath_core::config::Placement;
use twinpath_core::kind::kinds;
use twinpath_daemon::{MAX_CONFIRM_SECONDS, replay};

/// Network functions that run in XDP or over AF_XDP, and move between the two under traffic.
#[derive(Parser)]
#[command(version, after_help = "New here? Try `sudo twinpath demo`.")]
pub struct Args {
    #[command(subcommand)]
    pub command: Command,
}

/// With the functions' commands, which the help lists before `bench`.
pub fn command() -> clap::Command {
    let own = Args::command();
    let first = own
        .get_subcommands()
        .position(|it| it.get_name() == "bench")
        .unwrap_or_default();
    let theirs = Vec::from_iter(kinds().flat_map(|it| it.commands()));
    let later = |it: clap::Command| match it.get_display_order() {
        order if order >= first => it.display_order(order + theirs.len()),
        _ => it,
    };
    let own = own.mut_subcommands(later);
    own.subcommands(
        (first..)
            .zip(theirs)
            .map(|(order, it)| it.display_order(order)),
    )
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
        instance: InstanceName,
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
        instance: InstanceName,
        /// Go back to what runs now, unless `twinpath confirm` comes within this time
        #[arg(long, value_name = "SECONDS", value_parser = time_to_confirm())]
        confirm: Option<u32>,
    },
    /// Keep the configuration of a `run` or a `reload` with `--confirm`
    Confirm {
        #[command(flatten)]
        instance: InstanceName,
    },
    /// List the connections that balancers, NATs and firewalls track, or end them
    Sessions(crate::sessions::Args),
    /// Show or change which engine runs the chains
    Placement {
        #[command(flatten)]
        instance: InstanceName,
        #[command(subcommand)]
        command: Option<PlacementCommand>,
    },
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

#[derive(clap::Args)]
pub struct File {
    /// The configuration file
    #[arg(short, long, value_name = "FILE")]
    pub config: PathBuf,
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
