//! The firewall. `docs/firewall.md` is its manual, and `README.md` tells how it searches its rules.

#![forbid(unsafe_code)]

mod added;
mod command;
mod config;
mod established;
mod function;
mod input;
mod lockout;
mod requests;
pub mod status;
pub mod tables;
mod top;

use std::io::Write;

use anyhow::Result;
use clap::{ArgMatches, CommandFactory, FromArgMatches};
use twinpath_core::config::Config;
use twinpath_core::config::walk::Walker;
use twinpath_core::function::{Functions, Section};
use twinpath_core::kind::{Kind, Meter, Parse};
use twinpath_core::manager::{Manager, Start};
use twinpath_core::request::Requests;
use twinpath_core::stats::Stats;
use twinpath_core::status::Parts;
use twinpath_datapath::{Dataplane, FunctionInstance};
use twinpath_rules::rule::{Action, Rule};

pub use self::config::Settings;

/// What `status`, `top` and `explain` give as the origin of an added rule. Its number is 0.
const ADDED: &str = "`rule add`";
/// Of the kind, and of the table of connections that all firewalls share.
const NAME: &str = "firewall";

pub struct FirewallKind;

impl Kind for FirewallKind {
    fn name(&self) -> &str {
        NAME
    }

    fn parse(&self, walker: &mut Walker, section: &Parse) -> Option<Box<dyn Section>> {
        Some(Box::new(config::read(walker, section)))
    }

    fn review(&self, walker: &mut Walker, config: &Config) {
        established::check(walker, config);
    }

    fn start(&self, start: &Start) -> Result<Option<Box<dyn Manager>>> {
        Ok(Some(Box::new(requests::Firewalls::load(start.store))))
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

    fn matcher(&self, dataplane: &Dataplane, rule: Rule) -> Option<Result<FunctionInstance>> {
        let compiled = tables::compile(dataplane, Action::Allow, &[rule]);
        Some(compiled.map(|it| it.instance().clone()).map_err(Into::into))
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
