//! The load balancer. `docs/balancer.md` is its manual.

#![forbid(unsafe_code)]

mod backends;
mod command;
mod config;
mod edits;
mod function;
pub mod health;
pub mod maglev;
mod manager;
mod replies;
mod requests;
pub mod service;
mod sources;
mod stand_ins;
pub mod status;
pub mod tables;
mod top;

use std::io::Write;

use anyhow::Result;
use clap::{ArgMatches, CommandFactory, FromArgMatches};
use twinpath_core::config::walk::{Table, Walker};
use twinpath_core::config::{Config, Diagnostic};
use twinpath_core::function::{Functions, Section};
use twinpath_core::kind::{Kind, Meter, Parse, Remarks};
use twinpath_core::manager::{Manager, Start};
use twinpath_core::request::Requests;
use twinpath_core::stats::Stats;
use twinpath_core::status::Parts;

pub use self::config::Settings;

pub struct BalancerKind;

impl Kind for BalancerKind {
    fn name(&self) -> &str {
        "balancer"
    }

    fn parse(&self, walker: &mut Walker, section: &Parse) -> Option<Box<dyn Section>> {
        Some(Box::new(config::read(walker, section)))
    }

    fn fit(&self, walker: &mut Walker, root: &Table, config: &mut Config) {
        config::lint::source_interfaces(walker, root, config);
    }

    fn lint(&self, config: &Config) -> Vec<Diagnostic> {
        config::lint::warnings(config)
    }

    fn start(&self, start: &Start) -> Result<Option<Box<dyn Manager>>> {
        Ok(Some(Box::new(manager::Balancers::start(
            start.store,
            &start.config.name,
        )?)))
    }

    fn replaced(&self, functions: &Functions, now: u32, remarks: &mut Remarks) {
        let moved: usize = function::balancers(functions)
            .map(|it| it.move_flows(now))
            .sum();
        (remarks.log).extend(
            (moved > 0).then(|| format!("flows that lost their backend or source: {moved}")),
        );
    }

    fn stats(&self, functions: &Functions, stats: &mut Stats) {
        status::report(functions, stats);
    }

    fn show_status(&self, parts: &Parts, out: &mut dyn Write) -> Result<()> {
        status::show(parts, out)
    }

    fn meter(&self, functions: &Functions) -> Option<Meter> {
        Some(top::meter(functions))
    }

    fn show_activity(&self, parts: &Parts) -> Option<String> {
        top::show(parts)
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
