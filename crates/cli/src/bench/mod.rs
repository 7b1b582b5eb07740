//! The commands `bench` and `demo`, and their flags. The crate `twinpath-bench` carries them out.

mod experiments;
mod generate;
mod mode;

use std::net::SocketAddr;
use std::path::PathBuf;

use clap::Subcommand;
use clap::builder::RangedU64ValueParser;

pub use self::experiments::{Cables, Common, Core, Io, Suite, Task, Wait};
pub use self::generate::Generate;
pub use self::mode::Mode;

/// The workloads' names. A prefix of a name selects it.
pub const WORKLOADS: [&str; 29] = [
    "firewall-exact",
    "firewall-prefixes",
    "firewall-ranges",
    "firewall-tracked",
    "firewall-added",
    "firewall-load",
    "balancer",
    "balancer-snat",
    "balancer-dsr",
    "nat",
    "router",
    "ipv6-prefixes",
    "ipv6-balancer",
    "tcp-balancer",
    "tcp-dsr",
    "tcp-nat",
    "vlan-balancer",
    "new-sessions",
    "chain-nat",
    "chain-upf",
    "upf-uplink",
    "upf-downlink",
    "upf-setup",
    "outside",
    "block-list",
    "cores-firewall",
    "cores-balancer",
    "cores-nat",
    "cores-upf",
];

/// The largest table that can be asked for.
pub const MAX_ENTRIES: usize = 8_000_000;

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Demo {
    #[command(subcommand)]
    pub other: Option<OtherDemo>,
    /// For how long traffic flows, 4 to 120
    #[arg(long, value_name = "N", default_value_t = 18)]
    #[arg(value_parser = clap::value_parser!(u64).range(4..=120))]
    pub seconds: u64,
}

#[derive(Subcommand)]
pub enum OtherDemo {
    /// Watch the UPF take a subscriber through attach, paging, handover and a usage report
    Upf,
}

#[derive(Subcommand)]
pub enum Command {
    /// Measure receiving, sending and forwarding over AF_XDP, beside DPDK and XDP
    Io(Io),
    /// Repeat the published experiments in every mode, beside other data planes
    Suite(Suite),
    /// Send traffic, and count the loss, reordering and latency of what comes back
    Generate(Generate),
    /// Be the machine under test, for a benchmark that another machine drives
    Serve(Serve),
    /// Show result files as tables, as one HTML page, or as plots; needs no root
    Report(Report),
    /// Set two result files side by side; needs no root
    Compare(Compare),
    /// Time the functions in both engines, beside plain XDP programs on BPF hash maps
    Functions(Functions),
}

#[derive(clap::Args)]
pub struct Serve {
    /// Where the generator's machine reaches this one; not by a port under test
    #[arg(long, value_name = "ADDRESS:PORT")]
    pub listen: SocketAddr,
    /// A file with the secret that both machines have
    #[arg(long, value_name = "FILE")]
    pub secret_file: PathBuf,
    /// The port under test, or two
    #[arg(long, value_name = "NAME", value_delimiter = ',', required = true)]
    pub port: Vec<String>,
    /// A spare device for DPDK's own driver, cabled to the generator's last port
    #[arg(long, value_name = "PCI_ADDRESS")]
    pub dpdk_device: Option<String>,
    /// Use even a port that carries the default route
    #[arg(long)]
    pub force: bool,
}

#[derive(clap::Args)]
pub struct Report {
    /// What `bench io`, `bench suite` or `bench functions` gave as JSON; up to 32 files
    #[arg(value_name = "RESULT", required = true, num_args = 1..=32)]
    pub files: Vec<PathBuf>,
    /// Write one page with plots and tables, and print nothing
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,
    /// Write a plot of each experiment into this folder, as NAME.svg
    #[arg(long, value_name = "DIR")]
    pub plots: Option<PathBuf>,
    /// What those plots show, in the experiments that have it [default: the first metric]
    #[arg(long, value_name = "NAME", requires = "plots")]
    pub metric: Option<String>,
}

#[derive(clap::Args)]
pub struct Compare {
    /// What `bench io`, `bench suite` or `bench functions` gave as JSON
    pub a: PathBuf,
    /// Another such file, which is judged against the first
    pub b: PathBuf,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(clap::Args)]
pub struct Functions {
    /// Run only the workloads whose names begin like this
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = workload)]
    pub only: Vec<String>,
    /// Table sizes to try [default: 1 to 5000000; for upf 1, 8000 and 1000000]
    #[arg(long, value_name = "COUNT", value_delimiter = ',')]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=MAX_ENTRIES as u64))]
    pub entries: Vec<usize>,
    /// Time this file of `twinpath build`, and without `--only` nothing else
    #[arg(long, value_name = "FILE")]
    pub function: Option<PathBuf>,
    /// Measure each figure this often, on the same tables
    #[arg(long, value_name = "COUNT", default_value_t = 1)]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=100))]
    pub repeats: usize,
    /// Use small tables and few rounds: seconds, not minutes
    #[arg(long)]
    pub quick: bool,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

/// A number within `least..=most`, which may have a fraction.
fn within(text: &str, least: f64, most: f64) -> Result<f64, String> {
    let number = text.parse().ok().filter(|it| (least..=most).contains(it));
    number.ok_or_else(|| format!("write a number from {least} to {most}"))
}

fn workload(start: &str) -> Result<String, String> {
    let known = WORKLOADS.iter().any(|name| name.starts_with(start));
    known
        .then(|| start.to_owned())
        .ok_or_else(|| format!("use one of {}", WORKLOADS.join(", ")))
}
