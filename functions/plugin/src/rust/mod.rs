//! Functions in Rust, of the types that the program has registered.

mod config;

use std::sync::Arc;

use anyhow::{Result, anyhow};
use twinpath_core::claims::Claims;
use twinpath_core::config::walk::Walker;
use twinpath_core::function::{self, Build};
use twinpath_core::kind::{Kind, Naming, Parse};
use twinpath_datapath::FunctionInstance;
pub use twinpath_datapath::rust::expect_notes;
use twinpath_datapath::rust::{Stage, catch};

pub use self::config::*;

impl Kind for Type {
    fn name(&self) -> &str {
        &self.name
    }

    fn naming(&self) -> Naming {
        Naming::Registered
    }

    fn parse(&self, walker: &mut Walker, section: &Parse) -> Option<Box<dyn function::Section>> {
        Some(Box::new(read(walker, self, section.item?, section.table)?))
    }
}

impl function::Section for Function {
    fn claims(&self) -> Claims {
        Claims::Unknown { rewrites: false }
    }

    fn build(&self, build: &Build) -> Result<Box<dyn function::Function>> {
        let (name, configured, old) = (
            build.name,
            self.configured.clone(),
            build.previous::<Loaded>(),
        );
        if let Some(old) = old {
            catch(|| configured.inherit(Configured::as_any(&*old.configured)))
                .map_err(|panic| anyhow!("`{name}` {panic}"))?;
        }
        let (prototype, old) = (configured.clone().prototype(), old.map(|old| &*old.stage));
        let stage = Stage::new(build.dataplane, name, prototype, &self.counters, old)?;
        Ok(Box::new(Loaded {
            instance: stage.instance(build.dataplane)?,
            configured,
            stage,
        }))
    }

    fn describe(&self) -> Option<String> {
        Some("in Rust, and so in the user engine only".into())
    }

    fn runs_in_kernel(&self) -> bool {
        false
    }
}

struct Loaded {
    instance: FunctionInstance,
    configured: Arc<dyn Configured>,
    stage: Arc<Stage>,
}

impl function::Function for Loaded {
    fn instance(&self) -> &FunctionInstance {
        &self.instance
    }

    fn counters(&self) -> Vec<(&str, bool, u64)> {
        let tallies = self.stage.tallies();
        tallies
            .map(|it| (it.name.as_str(), it.drops, it.value()))
            .collect()
    }
}
