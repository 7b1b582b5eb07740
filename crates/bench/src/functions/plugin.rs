//! Plugins: a given one, and the rate limiter beside its built-in twin.

use std::fmt::{self, Display};
use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use fastrand::Rng;
use serde::{Deserialize, Serialize};
use twinpath_cli::table::grouped;
use twinpath_datapath::bench::{self, Driver};
use twinpath_datapath::plugin::{self, FunctionFile, Plugin, Setup};
use twinpath_datapath::user::CpuSlot;
use twinpath_datapath::{Engine, FunctionInstance, Verdict};

use super::Bench;
use super::contest::UserDriver;
use super::traffic::{self, Flow};

const LIMITER: &str = include_str!("../../../../examples/rate-limiter/limiter.c");

/// Nanoseconds a packet. The field names are those of the JSON, and are kept.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Timing {
    pub function: String,
    pub flows: usize,
    pub kernel_ns: f64,
    pub user_ns: f64,
    pub built_in_kernel_ns: Option<f64>,
    pub built_in_user_ns: Option<f64>,
    dropped_percent: f64,
}

impl Display for Timing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (function, flows) = (self.function.escape_debug(), grouped(self.flows as u64));
        write!(
            f,
            "{function}, built outside, {flows} flows, {:.0}% dropped",
            self.dropped_percent
        )?;
        for (engine, ns, built_in) in [
            ("kernel", self.kernel_ns, self.built_in_kernel_ns),
            ("user", self.user_ns, self.built_in_user_ns),
        ] {
            write!(f, "\n  {engine:6} {ns:6.1} ns")?;
            if let Some(built_in) = built_in {
                write!(
                    f,
                    ", {:.2} times the {built_in:.1} ns of it built in",
                    ns / built_in
                )?;
            }
        }
        Ok(())
    }
}

/// With its default settings and sizes.
pub(super) fn given(bench: &mut Bench<'_>, path: &Path, flows: &[usize]) -> Result<()> {
    let setup = Setup::new(FunctionFile::read(path)?);
    flows.iter().try_for_each(|&flows| {
        let function = Plugin::new(&bench.dataplane, &setup, None)?;
        time(bench, &setup, flows, function.instance(), None)
    })
}

/// Each build has a table of its own, with every source in it, and a limit that none reaches.
pub(super) fn limiter(bench: &mut Bench<'_>, flows: &[usize]) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let source = folder.path().join("limiter.c");
    fs::write(&source, LIMITER)?;
    let mut setup = match plugin::compile(&source) {
        Ok((file, _)) => Setup::new(file),
        Err(mistake) if mistake.message.starts_with("cannot run clang") => {
            return Ok(writeln!(
                bench.progress,
                "\noutside: left out, as it needs clang"
            )?);
        }
        Err(mistake) => return Err(mistake.into()),
    };
    setup.settings = bytemuck::bytes_of(&[10_000_000u32; 2]).into();
    for &flows in flows {
        setup.sizes.insert("sources".into(), flows as u32 * 2);
        let function = Plugin::new(&bench.dataplane, &setup, None)?;
        let twin = plugin::built_in_limiter(&bench.dataplane, &setup)?;
        let others = bench.others(Verdict::Linux);
        time(bench, &setup, flows, function.instance(), Some(&twin))?;
        ensure!(
            bench.others(Verdict::Linux) == others,
            "an engine gave a wrong verdict"
        );
    }
    Ok(())
}

fn time(
    bench: &mut Bench<'_>,
    setup: &Setup,
    flows: usize,
    function: &FunctionInstance,
    twin: Option<&FunctionInstance>,
) -> Result<()> {
    let rng = &mut Rng::with_seed(7);
    let all: Vec<_> = (0..flows).map(|_| Flow::random(rng)).collect();
    let (frame, sequence) = (traffic::frame(), traffic::sequence(&all, rng));
    let shared = bench.dataplane.array_of(&sequence)?;
    let (ours, theirs) = (
        bench.chains(function)?,
        twin.map(|it| bench.chains(it)).transpose()?,
    );
    let empty = bench::empty()?;
    let rival = theirs.as_ref().map_or(&empty, |chains| chains.program());
    let drive = |program| Driver::new(&bench.dataplane, program, &frame, &shared);
    let drivers = [drive(&empty)?, drive(ours.program())?, drive(rival)?];
    let mut native = UserDriver::new(CpuSlot::new(&bench.dataplane, 0), &frame, &sequence);

    let totals = || [Engine::Kernel, Engine::User].map(|engine| bench.dataplane.totals(0, engine));
    let counts = || {
        totals().iter().fold((0, 0), |(dropped, all), t| {
            (
                dropped + t.dropped,
                all + t.dropped + t.passed + t.forwarded,
            )
        })
    };
    let before = counts();
    // Every flow once, which fills the tables.
    for driver in &drivers[1..] {
        driver.run(sequence.len() as u32)?;
    }
    let repeats = bench.medians(|laps| {
        let mut in_user = |chain| (0..laps).map(|_| native.lap(chain)).collect();
        Ok([
            drivers[0].time(laps)?,
            drivers[1].time(laps)?,
            drivers[2].time(laps)?,
            in_user(None),
            in_user(Some(&ours.user)),
            in_user(theirs.as_ref().map(|chains| &chains.user)),
        ])
    })?;
    let after = counts();
    for [empty, kernel, twin_kernel, writing, user, twin_user] in repeats {
        let timing = Timing {
            function: setup.file.manifest().name.clone(),
            flows,
            kernel_ns: kernel - empty,
            user_ns: user - writing,
            built_in_kernel_ns: twin.map(|_| twin_kernel - empty),
            built_in_user_ns: twin.map(|_| twin_user - writing),
            dropped_percent: 100.0 * (after.0 - before.0) as f64 / (after.1 - before.1) as f64,
        };
        writeln!(bench.progress, "\n{timing}")?;
        bench.report.outside.push(timing);
    }
    Ok(())
}
