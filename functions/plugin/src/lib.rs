//! Functions that users bring: plugins in C, and types in Rust that a program registers.
//! `docs/plugins.md` is their manual.

#![forbid(unsafe_code)]

mod commands;
mod config;
mod function;
pub mod rust;
pub mod tables;

use std::io::Write;

use anyhow::Result;
use clap::{ArgMatches, CommandFactory, FromArgMatches};
use twinpath_core::config::walk::Walker;
use twinpath_core::function::{Functions, Section};
use twinpath_core::kind::{Kind, Naming, Parse, Remarks};
use twinpath_core::request::Requests;
use twinpath_core::stats::Stats;
use twinpath_core::status::Parts;

use self::commands::{project, table};
pub use self::function::verify;

pub struct PluginKind;

impl Kind for PluginKind {
    fn name(&self) -> &str {
        "plugin"
    }

    fn naming(&self) -> Naming {
        Naming::ByKey("path")
    }

    fn parse(&self, walker: &mut Walker, section: &Parse) -> Option<Box<dyn Section>> {
        let setup = config::read(walker, section.table.get("path")?, section.table)?;
        Some(Box::new(function::Settings(setup)))
    }

    fn replaced(&self, functions: &Functions, _: u32, remarks: &mut Remarks) {
        remarks.warnings.extend(tables::warnings(functions));
    }

    fn stats(&self, functions: &Functions, stats: &mut Stats) {
        tables::report(functions, stats);
    }

    fn show_status(&self, parts: &Parts, out: &mut dyn Write) -> Result<()> {
        if let Some(tables) = parts.get()? {
            write!(out, "\n{}", table::summary(&tables))?;
        }
        Ok(())
    }

    fn requests(&self) -> Option<Requests> {
        Some(Requests::of::<tables::Request>())
    }

    fn commands(&self) -> Vec<clap::Command> {
        vec![
            table::Args::command(),
            project::New::command(),
            project::Build::command(),
        ]
    }

    fn run(&self, command: &str, args: &ArgMatches, out: &mut dyn Write) -> Result<()> {
        match command {
            "new" => project::new(out, &project::New::from_arg_matches(args)?),
            "build" => project::build(out, project::Build::from_arg_matches(args)?),
            _ => table::run(out, table::Args::from_arg_matches(args)?),
        }
    }
}
