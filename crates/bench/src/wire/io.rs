//! `bench io`: what it costs to get packets in and out, with no function in the way.

use anyhow::Result;

use super::contender::{Dpdk, Sockets, Task, Waiting};
use super::{Contender, Experiment, Fate, Layout, Measure, Point, Setup, Stream};

/// Low enough for every contender on every link.
const LATENCY_RATE: f64 = 50_000.0;

/// What `bench io` is asked for.
#[derive(Clone, Debug)]
pub struct Options {
    pub tasks: Vec<Task>,
    pub waits: Vec<Waiting>,
    /// For ours, and for testpmd as far as it can be told.
    pub sockets: Sockets,
    /// Whether the worker has another core than the driver.
    pub driver_apart: bool,
    /// The generator's frames.
    pub size: usize,
    /// The generator's flows.
    pub flows: u32,
    /// Whether other programs are measured too.
    pub peers: bool,
    /// Whether the ports are the user's, and so may be a NIC's.
    pub named_ports: bool,
    /// Whether to leave out the search for zero loss.
    pub quick: bool,
}

/// One for each task.
pub fn experiments(options: &Options) -> Result<Vec<Experiment>> {
    options.sockets.check()?;
    let tasks = [Task::Rxdrop, Task::Txpush, Task::L2fwd].into_iter();
    let chosen = tasks.filter(|task| options.tasks.contains(task));
    chosen.map(|task| experiment(task, options)).collect()
}

fn experiment(task: Task, options: &Options) -> Result<Experiment> {
    let Options { size, flows, .. } = *options;
    let (name, title, fate) = match task {
        Task::Rxdrop => ("rxdrop", "receive and drop", Some(Fate::Drop)),
        Task::Txpush => ("txpush", "send", None),
        Task::L2fwd => ("l2fwd", "receive and send back", Some(Fate::Pass)),
    };
    let stream = fate.map(|fate| Stream {
        size,
        flows,
        ..Stream::new(fate)
    });
    stream.iter().try_for_each(|stream| stream.check(1))?;
    let measures = [
        (Measure::Rfc2544, fate.is_some()),
        (Measure::FlatOut, true),
        (Measure::ZeroLoss, fate.is_some() && !options.quick),
        (Measure::Latency(LATENCY_RATE), fate == Some(Fate::Pass)),
    ];
    let measures = measures.into_iter().filter(|(_, applies)| *applies);
    // On one core of a NIC, DPDK's guide advises busy polling.
    let baseline = match options.named_ports && !options.driver_apart {
        true => "testpmd busy-poll",
        false => "testpmd spin",
    };
    Ok(Experiment {
        name: name.into(),
        title: format!("{title} frames of {} bytes", fate.map_or(64, |_| size)),
        baseline: options.peers.then(|| baseline.into()),
        measures: measures.map(|(measure, _)| measure).collect(),
        points: vec![Point {
            at: None,
            streams: stream.into_iter().collect(),
            contenders: contenders(task, options),
        }],
        ..Experiment::default()
    })
}

fn contenders(task: Task, options: &Options) -> Vec<Contender> {
    let sockets = options.sockets;
    let mut contenders = Vec::new();
    let mut add = |name: &str, setup, busy_poll| {
        let layout = Layout {
            queues: sockets.tx_queues,
            driver_apart: options.driver_apart,
            busy_poll,
            ..Layout::default()
        };
        contenders.push(Contender {
            name: name.into(),
            setup,
            layout,
        });
    };
    let waits = [Waiting::Poll, Waiting::Spin, Waiting::BusyPoll].into_iter();
    for wait in waits.filter(|wait| options.waits.contains(wait)) {
        let name = format!("twinpath {}", twinpath_xsk::Wait::from(wait));
        let setup = Setup::Xsk(task, wait, sockets);
        add(&name, setup, wait == Waiting::BusyPoll);
    }
    let testpmd = |dpdk| Setup::Testpmd(task, dpdk, sockets);
    if options.peers {
        add("testpmd spin", testpmd(Dpdk::Spin), false);
    }
    if options.peers && options.named_ports {
        add("testpmd busy-poll", testpmd(Dpdk::BusyPoll), true);
        add("testpmd native", testpmd(Dpdk::Native), false);
    }
    if options.peers && task != Task::Txpush {
        add("xdp-bench", Setup::XdpBench(task), false);
        add("bare XDP", Setup::BareXdp(task), false);
    }
    contenders
}
