//! The flags of `bench io` and `bench suite`.

use std::net::SocketAddr;
use std::path::PathBuf;

use clap::ValueEnum;
use clap::builder::{PossibleValuesParser, TypedValueParser};

use super::Mode;

#[derive(clap::Args)]
pub struct Io {
    /// Run only these experiments
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    #[arg(default_value = "rxdrop,txpush,l2fwd")]
    pub only: Vec<Task>,
    /// The ways in which the worker waits; each is a contender
    #[arg(long, value_name = "MODE", value_delimiter = ',')]
    #[arg(default_value = "poll,spin,busy-poll")]
    pub wait: Vec<Wait>,
    /// The most packets that are handled at once, 1 to 512
    #[arg(long, value_name = "COUNT", default_value_t = 64)]
    pub batch: u16,
    /// The size of each ring: a power of two, 64 to 32768
    #[arg(long, value_name = "COUNT", default_value_t = 2048)]
    pub ring: u32,
    /// Send on this many queues in turn, 1 to 16
    #[arg(long, value_name = "COUNT", default_value_t = 1)]
    pub tx_queues: u32,
    /// Bind without XDP_USE_NEED_WAKEUP
    #[arg(long)]
    pub no_need_wakeup: bool,
    /// Keep packet memory on normal pages
    #[arg(long)]
    pub no_huge_pages: bool,
    /// Whether the worker runs on the core of the port's interrupts
    #[arg(long, value_name = "WHICH", default_value = "same")]
    pub core: Core,
    /// The length of the generator's frames, with their FCS: 64 to 1518
    #[arg(long, value_name = "BYTES", default_value_t = 64)]
    pub size: usize,
    /// How many flows the generator sends
    #[arg(long, value_name = "COUNT", default_value_t = 1)]
    pub flows: u32,
    /// Measure only twinpath
    #[arg(long)]
    pub no_peers: bool,
    #[command(flatten)]
    pub common: Common,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Task {
    Rxdrop,
    Txpush,
    L2fwd,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Wait {
    Poll,
    Spin,
    BusyPoll,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Core {
    Same,
    Other,
}

#[derive(clap::Args)]
pub struct Suite {
    /// Name the experiments, and run none
    #[arg(long, exclusive = true)]
    pub list: bool,
    /// Run only these experiments
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    pub only: Vec<String>,
    /// Run twinpath only in these modes [default: all that apply, or fewer with --quick]
    #[arg(long, value_name = "MODE", value_delimiter = ',', value_parser = modes())]
    pub mode: Vec<Mode>,
    /// The numbers of rules, sources and sessions to sweep [default: each experiment's own]
    #[arg(long, value_name = "COUNT", value_delimiter = ',')]
    pub entries: Vec<u32>,
    /// Measure only twinpath
    #[arg(long)]
    pub no_peers: bool,
    #[command(flatten)]
    pub common: Common,
}

fn modes() -> impl TypedValueParser<Value = Mode> {
    PossibleValuesParser::new(Mode::ALL.map(Mode::word)).try_map(|word| {
        let mut modes = Mode::ALL.into_iter();
        modes.find(|mode| mode.word() == word).ok_or("no such mode")
    })
}

#[derive(clap::Args)]
pub struct Common {
    /// Take a first look, in under two minutes
    #[arg(long)]
    pub quick: bool,
    /// Measure each contender this often [default: 5, or 2 with --quick; in the suite 3 and 1]
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u32).range(1..=100))]
    pub repeats: Option<u32>,
    /// The length of a trial, 0.02 to 60 [default: 1, or 0.2 with --quick; in the suite 0.2 and 0.1]
    #[arg(long, value_name = "N", value_parser = |text: &str| super::within(text, 0.02, 60.0))]
    pub seconds: Option<f64>,
    /// Print JSON, and no tables
    #[arg(long)]
    pub json: bool,
    /// Write the JSON to this file too
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// Write a report with plots to this file, as one HTML page
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,
    #[command(flatten)]
    pub cables: Cables,
}

#[derive(clap::Args)]
pub struct Cables {
    /// Send from this port, or these two [default: veths in namespaces of its own]
    #[arg(long, value_name = "NAME", value_delimiter = ',', requires = "far")]
    pub generator: Vec<String>,
    /// The ports under test, which are cabled to those in the same order
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    #[arg(group = "far", requires = "generator")]
    pub port: Vec<String>,
    /// A spare device for DPDK's own driver, cabled to the generator's last port
    #[arg(
        long,
        value_name = "PCI_ADDRESS",
        requires = "port",
        conflicts_with = "server"
    )]
    pub dpdk_device: Option<String>,
    /// Or the machine under test, which runs `bench serve` there
    #[arg(long, value_name = "ADDRESS:PORT")]
    #[arg(group = "far", requires_all = ["generator", "secret_file"])]
    pub server: Option<SocketAddr>,
    /// A file with the secret that both machines have
    #[arg(
        long,
        value_name = "FILE",
        requires = "server",
        conflicts_with = "port"
    )]
    pub secret_file: Option<PathBuf>,
    /// Use even a port that carries the default route
    #[arg(long, requires = "generator")]
    pub force: bool,
}
