//! What a UPF's packets cost in CPU time, beside the same UPF on Linux's sockets.

mod cost;
mod probe;

use anyhow::Result;

use super::{Mode, Options};
use crate::harness::cpu;
use crate::results::{Note, Parameter};
use crate::wire::contender::{Behind, Task};
use crate::wire::{Contender, Directions, Experiment, Layout, Measure, Point, Setup, Workload};

/// What the link costs by itself.
const FLOOR: &str = "bare XDP";
/// The first is the fastest, and the baseline.
const SOCKETS: [(&str, Behind); 4] = [
    ("sockets", Behind::Nothing),
    ("sockets, bridge", Behind::Bridge),
    ("sockets, macvlan", Behind::Macvlan),
    ("sockets, ipvlan", Behind::Ipvlan),
];

pub fn uplink(options: &Options) -> Result<Experiment> {
    Ok(one_way(options, Directions::Uplink))
}

pub fn downlink(options: &Options) -> Result<Experiment> {
    Ok(one_way(options, Directions::Downlink))
}

pub fn both(options: &Options) -> Result<Experiment> {
    // Named ports may be another machine's, which will say if it has too few.
    let has_cores = options.named_ports || cpu::available()?.len() > 2;
    let cores = (1..=2).take(1 + usize::from(has_cores && !options.quick));
    let points = cores.map(|cores| Point {
        at: Some(cores as f64),
        ..point(options, Directions::Both, cores)
    });
    let mut experiment = experiment(options, Directions::Both, points.collect());
    experiment.parameter = Some(Parameter {
        name: "cores".into(),
        unit: String::new(),
        logarithmic: false,
    });
    if !has_cores {
        let text = "a core for each direction takes a third CPU, for the generator";
        experiment.notes.push(Note::remark(text));
    }
    Ok(experiment)
}

/// A quick run leaves it out, unless it is named.
fn one_way(options: &Options, directions: Directions) -> Experiment {
    match options.quick && options.only.is_empty() {
        true => Experiment::default(),
        false => experiment(options, directions, vec![point(options, directions, 1)]),
    }
}

fn point(options: &Options, directions: Directions, cores: usize) -> Point {
    let layout = Layout {
        cables: directions.cables(),
        cores,
        ..Layout::default()
    };
    let contender = |name: &str, setup| Contender {
        name: name.into(),
        setup,
        layout,
    };
    let mut contenders = options.instances(Workload::Upf(directions), Mode::PUBLISHED, layout);
    let wanted = match (options.peers, options.quick && options.only.is_empty()) {
        (false, _) => &[][..],
        (true, true) => &SOCKETS[..1],
        (true, false) => &SOCKETS,
    };
    for &(name, behind) in wanted {
        contenders.push(contender(name, Setup::UpfSockets(directions, behind)));
    }
    contenders.push(contender(FLOOR, Setup::BareXdp(Task::L2fwd)));
    Point {
        at: None,
        streams: directions.streams(),
        contenders,
    }
}

fn experiment(options: &Options, directions: Directions, points: Vec<Point>) -> Experiment {
    let peak = Measure::custom(move |rig, method| {
        if !matches!(rig.setup, Setup::BareXdp(_)) {
            probe::verify(rig, directions)?;
        }
        cost::at_peak(rig, method)
    });
    let mut experiment = options.throughput(points, Some(SOCKETS[0].0));
    experiment.measures = options.either(vec![peak.clone(), Measure::Rfc2544], vec![peak]);
    experiment.conclude = Some(|outcome| cost::add_net(outcome, FLOOR));
    if options.peers && !options.named_ports {
        let text = "a veth has no virtual functions; name some as the ports to measure on them";
        experiment.notes.push(Note::remark(text));
    }
    experiment
}
