//! Traffic for the host itself: what it pays for a data plane that it does not need.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::{Mode, Options};
use crate::harness::cpu;
use crate::results::{Better, Parameter};
use crate::wire::clients::Clients;
use crate::wire::contender::{Application, MEMCACHED};
use crate::wire::measure::percentiles;
use crate::wire::network::{DEVICE, TESTER};
use crate::wire::{
    Contender, Experiment, Fate, Layout, Measure, Method, Offer, Point, Reading, Rig, Setup,
    Spread, Steering, Stream, Workload,
};

const LINUX: &str = "Linux";
const MODES: [Mode; 4] = [Mode::Xdp, Mode::AfXdpPoll, Mode::AfXdpSysc, Mode::Split];
const MOST_CLIENT_CPUS: usize = 8;
/// The pace at which an instance gives flows their rules.
const STEERED_FLOWS_PER_SECOND: u32 = 32;

pub fn stack(options: &Options) -> Result<Experiment> {
    let (application, layout) = (Application::Discard, Layout::default());
    let modes = [&MODES[..1], &[Mode::XdpSk], &MODES[1..]].concat();
    let mut contenders = vec![linux(application, layout)];
    contenders.extend(hosts(options, application, &modes, Steering::Off, layout));
    let point = Point {
        at: None,
        streams: streams(Fate::Local),
        contenders,
    };
    Ok(options.throughput(vec![point], Some(LINUX)))
}

pub fn memcached(options: &Options) -> Result<Experiment> {
    let application = Application::Memcached;
    let point = |&cores: &usize| {
        let mut contenders = Vec::new();
        let spreads = [Spread::Rss, Spread::Rps, Spread::Rfs];
        for &spread in &spreads[..if cores == 1 { 1 } else { 3 }] {
            let layout = Layout {
                spread,
                ..on(cores)
            };
            contenders.push(linux(application, layout));
            contenders.extend(hosts(options, application, &MODES, Steering::Off, layout));
        }
        if cores > 1 {
            let (split, flows) = (&[Mode::Split], Steering::Flows);
            contenders.extend(hosts(options, application, split, flows, on(cores)));
        }
        Point {
            at: Some(cores as f64),
            streams: Vec::new(),
            contenders,
        }
    };
    let cores: &[usize] = options.either(&[1, 2, 4], &[1]);
    Ok(Experiment {
        parameter: parameter("cores", ""),
        measures: vec![Measure::custom(|rig, method| serve(rig, method, None))],
        ..options.throughput(cores.iter().map(point).collect(), Some(LINUX))
    })
}

pub fn mixed(options: &Options) -> Result<Experiment> {
    let (cores, loads): (_, &[f64]) = match (options.named_ports, options.quick) {
        (false, false) => (1, &[0.0, 0.05, 0.1, 0.2, 0.4]),
        (false, true) => (1, &[0.1]),
        (true, false) => (2, &[0.0, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0]),
        (true, true) => (2, &[1.0]),
    };
    let hosts =
        |modes, steering| hosts(options, Application::Memcached, modes, steering, on(cores));
    let contenders = [
        hosts(&MODES, Steering::Off),
        hosts(&[Mode::Split], Steering::Queues),
    ];
    let point = |&load| Point {
        at: Some(load),
        streams: streams(Fate::Pass),
        contenders: contenders.concat(),
    };
    let measure = |rig: &mut Rig, method: &Method| serve(rig, method, rig.at.map(|it| it * 1e6));
    Ok(Experiment {
        parameter: parameter("pass-through", "Mpps"),
        measures: vec![Measure::custom(measure)],
        ..options.throughput(loads.iter().map(point).collect(), None)
    })
}

fn on(cores: usize) -> Layout {
    Layout {
        cores,
        queues: cores as u32,
        ..Layout::default()
    }
}

fn parameter(name: &str, unit: &str) -> Option<Parameter> {
    Some(Parameter {
        name: name.into(),
        unit: unit.into(),
        logarithmic: false,
    })
}

fn streams(fate: Fate) -> Vec<Stream> {
    let all = Workload::Local(Steering::Off).streams().into_iter();
    all.filter(|stream| stream.fate == fate).collect()
}

fn named(name: &str, steering: Steering, spread: Spread) -> String {
    let suffix = match (steering, spread) {
        (Steering::Queues, _) => " by queue",
        (Steering::Flows, _) => " by flow",
        (Steering::Off, Spread::Rss) => "",
        (Steering::Off, Spread::Rps) => " RPS",
        (Steering::Off, Spread::Rfs) => " RFS",
    };
    format!("{name}{suffix}")
}

fn linux(application: Application, layout: Layout) -> Contender {
    Contender {
        name: named(LINUX, Steering::Off, layout.spread),
        setup: Setup::Host(application, None),
        layout,
    }
}

/// `application` behind an instance, in each of the `modes` that is wanted.
fn hosts(
    options: &Options,
    application: Application,
    modes: &[Mode],
    steering: Steering,
    layout: Layout,
) -> Vec<Contender> {
    let host = |&mode: &Mode| {
        let instance = (options.instances(Workload::Local(steering), &[mode], layout)).pop()?;
        Some(Contender {
            name: named(&instance.name, steering, layout.spread),
            setup: Setup::Host(application, Some((mode, steering))),
            ..instance
        })
    };
    modes.iter().filter_map(host).collect()
}

/// Has clients keep memcached busy, beside so many packets a second from the generator.
fn serve(rig: &mut Rig, method: &Method, load: Option<f64>) -> Result<Vec<Reading>> {
    let port = rig.ports()[0].clone();
    port.add_address(&format!("{}/24", TESTER[0]))?;
    port.add_neighbour(&DEVICE[0].to_string(), rig.peers()[0])?;
    let all = cpu::available()?;
    let spare = all.iter().copied().skip(1 + rig.contender.layout.cores);
    let mut cpus: Vec<_> = spare.take(MOST_CLIENT_CPUS).collect();
    if cpus.is_empty() {
        cpus.push(all[0]);
        rig.share_core();
    }
    let clients = (port.namespace()).run(|| Clients::connect(MEMCACHED, &cpus))?;
    let warm_up = match rig.contender.setup {
        Setup::Host(_, Some((_, Steering::Flows))) => {
            Duration::from_secs(2 + u64::from(clients.count() / STEERED_FLOWS_PER_SECOND))
        }
        _ => method.trial / 4,
    };
    let offer = Offer {
        rate: load.or(Some(0.0)),
        time: method.trial,
    };
    let (trial, served) = clients.run(|counting| {
        rig.interrupt().sleep_until(Instant::now() + warm_up)?;
        rig.trial_between(offer, |running| counting.store(running, Relaxed))
    })?;

    let seconds = trial.usage.seconds;
    let rate = served.delays.len() as f64 / seconds;
    let waiting = served.waited.as_secs_f64() / seconds / cpus.len() as f64;
    let mut readings = vec![Reading {
        generator_limited: rate > 0.0 && waiting < 0.05,
        ..Reading::new("requests", "thousand/s", Better::Higher, rate / 1e3)
    }];
    readings.extend(trial.usage.readings("requests", "request", rate));
    readings.extend(percentiles("requests", &served.delays));
    if let Some(load) = load.filter(|&load| load > 0.0) {
        readings.extend([
            Reading {
                generator_limited: trial.offered() < 0.9 * load,
                ..Reading::new("passed", "Mpps", Better::Higher, trial.rate() / 1e6)
            },
            Reading::new("passed.loss", "%", Better::Neither, 100.0 * trial.loss()),
        ]);
    }
    Ok(readings)
}
