//! Source NAT for IPv4. `docs/nat.md` is its manual.

#![forbid(unsafe_code)]

mod config;
mod function;
mod manager;
mod sharing;
pub mod status;
pub mod tables;

use std::io::Write;

use anyhow::Result;
use twinpath_core::config::Config;
use twinpath_core::config::walk::{Table, Walker};
use twinpath_core::function::{Functions, Section};
use twinpath_core::kind::{Kind, Naming, Parse, Remarks};
use twinpath_core::manager::{Manager, Start};
use twinpath_core::stats::Stats;
use twinpath_core::status::Parts;

pub struct NatKind;

impl Kind for NatKind {
    fn name(&self) -> &str {
        "nat"
    }

    fn naming(&self) -> Naming {
        Naming::NeedsSection("`inside` and `addresses`")
    }

    fn parse(&self, walker: &mut Walker, section: &Parse) -> Option<Box<dyn Section>> {
        Some(Box::new(config::read(walker, section.table)))
    }

    fn fit(&self, walker: &mut Walker, root: &Table, config: &mut Config) {
        config::check(walker, root, config);
    }

    fn start(&self, _: &Start) -> Result<Option<Box<dyn Manager>>> {
        Ok(Some(Box::new(sharing::Sharing::inherited())))
    }

    fn replaced(&self, functions: &Functions, now: u32, remarks: &mut Remarks) {
        let ended: usize = function::nats(functions)
            .map(|nat| nat.end_stale(now))
            .sum();
        let remark = || format!("flows whose mapping NAT's new settings rule out: {ended}");
        remarks.log.extend((ended > 0).then(remark));
    }

    fn stats(&self, functions: &Functions, stats: &mut Stats) {
        status::report(functions, stats);
    }

    fn show_status(&self, parts: &Parts, out: &mut dyn Write) -> Result<()> {
        status::show(parts, out)
    }
}
