//! `ttl`, a whole built-in function in small: a key, a counter, a metric, a request and a command.
//! It drops IPv4 packets with a low TTL. Only the tests list it; `functions/README.md` explains it.

#![forbid(unsafe_code)]

use std::io::Write;

use anyhow::{Context, Result};
use clap::{ArgMatches, CommandFactory, FromArgMatches};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use twinpath_core::claims::Claims;
use twinpath_core::config::walk::Walker;
use twinpath_core::control::{self, Client};
use twinpath_core::function::{Build, Function, Functions, Section};
use twinpath_core::kind::{Kind, Parse};
use twinpath_core::request::{self, Daemon, Requests};
use twinpath_core::stats::Stats;
use twinpath_core::status::Part;
use twinpath_datapath::layout::ttl_settings;
use twinpath_datapath::{FunctionInstance, built_in};

twinpath_core::metrics! {
    LEAST = "ttl_least" [function] "The least TTL that passes.";
}

pub struct TtlKind;

impl Kind for TtlKind {
    fn name(&self) -> &str {
        "ttl"
    }

    fn parse(&self, walker: &mut Walker, section: &Parse) -> Option<Box<dyn Section>> {
        walker.check_keys(section.table, &["least"]);
        let least = section
            .table
            .get("least")
            .and_then(|it| walker.integer(it, 1..=255));
        Some(Box::new(Settings {
            least: least.unwrap_or(255).into(),
        }))
    }

    fn stats(&self, functions: &Functions, stats: &mut Stats) {
        let all = functions
            .of::<Ttl>()
            .map(|(name, it)| (name.clone(), it.settings));
        let all = std::collections::BTreeMap::from_iter(all);
        all.iter()
            .for_each(|(name, it)| stats.metric(&LEAST, [name], it.least));
        stats.part(&all);
    }

    fn requests(&self) -> Option<Requests> {
        Some(Requests::of::<Request>())
    }

    fn commands(&self) -> Vec<clap::Command> {
        vec![Args::command()]
    }

    fn run(&self, _: &str, args: &ArgMatches, out: &mut dyn Write) -> Result<()> {
        let Args { function, instance } = Args::from_arg_matches(args)?;
        let Settings { least } =
            Client::new(&instance.name).ask(&Request::LeastTtl { function })?;
        Ok(writeln!(out, "{least}")?)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    pub least: u64,
}

impl Part for Settings {
    const KEY: &str = "ttls";
}

impl Section for Settings {
    fn claims(&self) -> Claims {
        Claims::Nothing
    }

    fn build(&self, build: &Build) -> Result<Box<dyn Function>> {
        let raw = ttl_settings { least: self.least };
        let instance = FunctionInstance::without_arrays(build.dataplane, &built_in::TTL, &raw)?;
        Ok(Box::new(Ttl {
            instance,
            settings: *self,
        }))
    }
}

struct Ttl {
    instance: FunctionInstance,
    settings: Settings,
}

impl Function for Ttl {
    fn instance(&self) -> &FunctionInstance {
        &self.instance
    }
}

#[derive(Debug, Serialize, Deserialize, strum::VariantNames)]
#[serde(tag = "command", rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
enum Request {
    LeastTtl { function: String },
}

impl request::Request for Request {
    fn answer(self: Box<Self>, daemon: &mut dyn Daemon) -> Result<Value> {
        let Self::LeastTtl { function } = *self;
        let ttl = daemon
            .running()
            .1
            .functions
            .find(&function)
            .and_then(|it| it.downcast::<Ttl>());
        control::reply(
            "least_ttl",
            ttl.context("the instance has no such `ttl`")?.settings,
        )
    }
}

/// Print the least TTL that passes
#[derive(clap::Parser)]
#[command(name = "ttl")]
struct Args {
    #[arg(default_value = "ttl")]
    function: String,
    #[command(flatten)]
    instance: twinpath_cli::InstanceName,
}
