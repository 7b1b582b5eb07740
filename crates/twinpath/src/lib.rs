//! The `twinpath` program as a library, to which you can add network functions in Rust.
//!
//! Implement [`Function`], register it with a [`Program`], and call [`Program::main`]. The result
//! has the whole command line, and a `[function.NAME]` section can name the new type.
//!
//! ```no_run
//! use twinpath::{Batch, Error, Function, Program, Reason, Setup};
//!
//! #[derive(serde::Deserialize)]
//! struct Settings {
//!     bytes: usize,
//! }
//!
//! #[derive(Clone)]
//! struct Limit {
//!     bytes: usize,
//!     too_long: Reason,
//! }
//!
//! impl Function for Limit {
//!     type Settings = Settings;
//!
//!     fn new(Settings { bytes }: Settings, setup: &mut Setup) -> Result<Self, Error> {
//!         let too_long = setup.reason("too_long");
//!         Ok(Self { bytes, too_long })
//!     }
//!
//!     fn run(&mut self, batch: &mut Batch) {
//!         for packet in batch.packets() {
//!             if packet.payload().len() > self.bytes {
//!                 packet.drop(self.too_long);
//!             }
//!         }
//!     }
//! }
//!
//! fn main() -> std::process::ExitCode {
//!     Program::new().function::<Limit>("limit").main()
//! }
//! ```
//!
//! Such a function runs in the user engine only. What comes before it in a chain can still run in
//! XDP. `docs/plugins.md` is the manual.

#![forbid(unsafe_code)]

mod args;
mod bench;
mod built_in;
mod capture;
mod detach;
mod doctor;
mod explain;
mod function;
mod log;
mod manual;
mod sessions;
mod show;
mod top;

use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use clap::FromArgMatches;
use twinpath_cli::{complain, print_json};
use twinpath_core::config::{self, Config};
use twinpath_core::control::{Client, Ssh};
use twinpath_core::kind::kinds;
use twinpath_core::loading;
use twinpath_daemon::control::Request;
use twinpath_daemon::replay;

use crate::args::{Args, Command, PlacementCommand};

#[doc(hidden)]
pub use crate::built_in::BUILT_IN;
pub use crate::function::{Batch, Counter, Error, Flow, Function, Packet, Program, Reason, Setup};

/// Runs the command that the process's arguments name, with the built-in functions.
pub fn main() -> ExitCode {
    Program::new().main()
}

fn command_line() -> ExitCode {
    let matches = args::command().get_matches();
    let theirs = matches.subcommand().and_then(|(name, args)| {
        let kind = kinds().find(|kind| kind.commands().iter().any(|it| it.get_name() == name))?;
        Some(kind.run(name, args, &mut io::stdout()))
    });
    twinpath_cli::exit_code(
        theirs.unwrap_or_else(|| execute(Args::from_arg_matches(&matches)?.command)),
    )
}

fn load(path: &Path) -> Result<Config> {
    let loaded = loading::load(path)?;
    loaded.warnings.iter().for_each(complain);
    Ok(loaded.config)
}

fn execute(command: Command) -> Result<()> {
    let out = &mut io::stdout();
    match command {
        Command::Bench(_) | Command::Demo(_) => match bench::exec()? {},
        Command::Run {
            file,
            watch,
            confirm,
        } => {
            let (config, watcher) = config::Watcher::of(watch, || load(&file.config));
            let _log = log::start()?;
            let config = match config {
                Err(fault) if watch => twinpath_daemon::despite_bad_lists(&file.config, fault)?,
                loaded => loaded?,
            };
            twinpath_daemon::run(config, &file.config, watcher, confirm)?;
        }
        Command::Capture(args) => capture::run(args)?,
        Command::Completions { shell } => manual::completions(out, shell)?,
        Command::Manual { folder } => manual::write(&folder)?,
        Command::Detach(args) => detach::run(out, args)?,
        Command::Doctor(args) => doctor::run(out, &args)?,
        Command::Explain(args) => explain::run(out, args)?,
        Command::Check { file, verify } => {
            let config = load(&file.config)?;
            let verified = verify.then(|| twinpath_plugin::verify(&config));

            loading::lint(&config).iter().for_each(complain);
            let mut functions = twinpath_daemon::check(config)?;
            functions.extend(verified.transpose()?.unwrap_or_default());
            writeln!(out, "{} is valid", file.config.display())?;
            functions
                .iter()
                .try_for_each(|line| writeln!(out, "  {line}"))?;
        }
        Command::Replay {
            file,
            input,
            output,
            engine,
            tables,
            interface,
            figures,
        } => {
            let options = replay::Options {
                input: &input,
                output: output.as_deref(),
                engine: engine.into(),
                interface: interface.as_deref(),
                rules: figures.rules,
            };
            let report = replay::replay(load(&file.config)?, options, |functions, now| {
                (tables.iter())
                    .try_for_each(|it| twinpath_plugin::tables::preload(functions, it, now))
            })?;
            if let Some(cut) = &report.cut_off {
                complain(format!("warning: {}: {cut}", input.display()));
            }
            match figures.json {
                true => print_json(out, &report)?,
                false => show::replay(out, &report)?,
            }
        }
        Command::Status { instance, figures } => {
            let status = Client::new(&instance.name).status(figures.rules)?;
            match figures.json {
                true => print_json(out, &status)?,
                false => show::status(out, &status)?,
            }
        }
        Command::Top(args) => top::run(out, args)?,
        Command::Reload { instance, confirm } => {
            let client = Client::new(&instance.name);
            // An instance whose replies cannot be read may ignore that field, and never roll back.
            confirm.map(|_| client.counters()).transpose()?;
            let warnings = client.order(&Request::Reload {
                confirm_seconds: confirm,
                ssh: Ssh::of_caller(),
            })?;
            warnings.iter().for_each(complain);
            writeln!(out, "reloaded")?;
        }
        Command::Confirm { instance } => {
            let warnings = Client::new(&instance.name).order(&Request::Confirm)?;
            warnings.iter().for_each(complain);
            writeln!(out, "confirmed")?;
        }
        Command::Sessions(args) => sessions::run(out, args)?,
        Command::Placement { instance, command } => {
            let client = Client::new(&instance.name);
            if let Some(PlacementCommand::Set { mode, interface }) = command {
                client.set_placement(mode, interface.as_deref())?;
            }
            show::placement(out, &client.status(0)?.placed)?;
        }
    }
    Ok(())
}
