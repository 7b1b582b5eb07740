//! `bench io`.

use std::io::Write;

use anyhow::Result;
use clap::ValueEnum;
use twinpath_bench::wire::contender::{self, Sockets, Waiting};
use twinpath_bench::wire::io::{Options, experiments};

use super::common;

#[derive(clap::Args)]
pub struct Args {
    /// Run only these experiments
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    #[arg(default_value = "rxdrop,txpush,l2fwd")]
    only: Vec<Task>,
    /// The ways in which the worker waits; each is a contender
    #[arg(long, value_name = "MODE", value_delimiter = ',')]
    #[arg(default_value = "poll,spin,busy-poll")]
    wait: Vec<Wait>,
    /// The most packets that are handled at once, 1 to 512
    #[arg(long, value_name = "COUNT", default_value_t = 64)]
    batch: u16,
    /// The size of each ring: a power of two, 64 to 32768
    #[arg(long, value_name = "COUNT", default_value_t = 2048)]
    ring: u32,
    /// Send on this many queues in turn, 1 to 16
    #[arg(long, value_name = "COUNT", default_value_t = 1)]
    tx_queues: u32,
    /// Bind without XDP_USE_NEED_WAKEUP
    #[arg(long)]
    no_need_wakeup: bool,
    /// Keep packet memory on normal pages
    #[arg(long)]
    no_huge_pages: bool,
    /// Whether the worker runs on the core of the port's interrupts
    #[arg(long, value_name = "WHICH", default_value = "same")]
    core: Core,
    /// The length of the generator's frames, with their FCS: 64 to 1518
    #[arg(long, value_name = "BYTES", default_value_t = 64)]
    size: usize,
    /// How many flows the generator sends
    #[arg(long, value_name = "COUNT", default_value_t = 1)]
    flows: u32,
    /// Measure only twinpath
    #[arg(long)]
    no_peers: bool,
    #[command(flatten)]
    common: common::Args,
}

#[derive(Clone, Copy, ValueEnum)]
enum Task {
    Rxdrop,
    Txpush,
    L2fwd,
}

#[derive(Clone, Copy, ValueEnum)]
enum Wait {
    Poll,
    Spin,
    BusyPoll,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Core {
    Same,
    Other,
}

pub fn run(out: &mut impl Write, args: Args) -> Result<()> {
    let tasks = args.only.iter().map(|task| match task {
        Task::Rxdrop => contender::Task::Rxdrop,
        Task::Txpush => contender::Task::Txpush,
        Task::L2fwd => contender::Task::L2fwd,
    });
    let waits = args.wait.iter().map(|wait| match wait {
        Wait::Poll => Waiting::Poll,
        Wait::Spin => Waiting::Spin,
        Wait::BusyPoll => Waiting::BusyPoll,
    });
    let experiments = experiments(&Options {
        tasks: tasks.collect(),
        waits: waits.collect(),
        sockets: Sockets {
            batch: args.batch,
            ring: args.ring,
            tx_queues: args.tx_queues,
            need_wakeup: !args.no_need_wakeup,
            huge_pages: !args.no_huge_pages,
        },
        driver_apart: args.core == Core::Other,
        size: args.size,
        flows: args.flows,
        peers: !args.no_peers,
        named_ports: args.common.names_ports(),
        quick: args.common.quick,
    })?;
    common::verdict(&args.common.run(out, "io", &experiments)?)
}
