//! `bench io`.

use std::io::Write;

use anyhow::Result;
use twinpath_cli::bench::{Core, Io, Task, Wait};

use super::common;
use crate::wire::Method;
use crate::wire::contender::{self, Sockets, Waiting};
use crate::wire::io::{Options, experiments};

pub fn run(out: &mut impl Write, args: Io) -> Result<()> {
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
        named_ports: !args.common.cables.generator.is_empty(),
        quick: args.common.quick,
    })?;
    let usual = match args.common.quick {
        true => Method::QUICK,
        false => Method::FULL,
    };
    common::verdict(&common::run(out, &args.common, usual, "io", &experiments)?)
}
