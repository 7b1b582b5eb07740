//! The 4G and 5G user plane function. `docs/upf.md` is its manual.
//!
//! [`n4`] speaks PFCP. It turns each session into [`rules::Rules`], and hands those to a
//! [`n4::UserPlane`], which [`plane`] is. Those have no I/O; `running` has their sockets and thread.

#![forbid(unsafe_code)]

mod command;
pub mod config;
mod function;
pub mod n4;
pub mod plane;
mod requests;
pub mod rules;
mod running;
pub mod smf;
pub mod status;

use std::io::Write;

use anyhow::Result;
use clap::{ArgMatches, CommandFactory, FromArgMatches};
use twinpath_core::config::Config;
use twinpath_core::config::walk::Walker;
use twinpath_core::function::{Functions, Section};
use twinpath_core::kind::{Kind, Naming, Parse};
use twinpath_core::manager::{Manager, Start};
use twinpath_core::request::Requests;
use twinpath_core::stats::Stats;
use twinpath_core::status::Parts;
use twinpath_host::store::Store;

use self::config::UPF;

pub struct UpfKind;

impl Kind for UpfKind {
    fn name(&self) -> &str {
        UPF
    }

    fn naming(&self) -> Naming {
        Naming::NeedsSection("`n3 = \"192.0.2.1\"`")
    }

    fn parse(&self, walker: &mut Walker, section: &Parse) -> Option<Box<dyn Section>> {
        if let Some(item) = section.item?.child("type").filter(|_| section.name != UPF) {
            let help = "configure it in `[upf]`; `[[upf.network]]` adds data networks to it";
            walker.error(item.span(), "an instance has only one UPF", help);
            return None;
        }
        Some(Box::new(config::read(
            walker,
            section.table,
            section.interfaces,
        )))
    }

    fn needs_restart(&self, old: &Config, new: &Config) -> Vec<&'static str> {
        match (config::of(old), config::of(new)) {
            (Some(was), Some(is)) => was.needs_restart(is).collect(),
            (Some(_), None) => vec!["upf (removed from every chain)"],
            (None, Some(_)) => vec!["upf (added)"],
            (None, None) => Vec::new(),
        }
    }

    fn needs_cpu_slot(&self, config: &Config) -> bool {
        config::of(config).is_some()
    }

    fn start(&self, start: &Start) -> Result<Option<Box<dyn Manager>>> {
        Ok(running::Upf::start(start)?.map(|it| Box::new(it) as _))
    }

    fn forget(&self, store: &Store) {
        running::forget(store);
    }

    fn stats(&self, functions: &Functions, stats: &mut Stats) {
        let offline = functions
            .of::<running::Offline>()
            .next()
            .map(|(_, it)| it.status());
        if let Some(status) = stats.live().or(offline.as_ref()) {
            status::report(status, stats);
        }
    }

    fn show_status(&self, parts: &Parts, out: &mut dyn Write) -> Result<()> {
        status::show(parts, out)
    }

    fn requests(&self) -> Option<Requests> {
        Some(Requests::of::<requests::Request>())
    }

    fn commands(&self) -> Vec<clap::Command> {
        vec![command::Args::command()]
    }

    fn run(&self, _: &str, args: &ArgMatches, out: &mut dyn Write) -> Result<()> {
        command::run(out, command::Args::from_arg_matches(args)?)
    }
}
