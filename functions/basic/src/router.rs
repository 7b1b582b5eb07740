//! Forwards by Linux's routes.

use anyhow::Result;
use twinpath_core::claims::Claims;
use twinpath_core::config::walk::Walker;
use twinpath_core::function::{Build, Function, Section};
use twinpath_core::kind::{Kind, Parse};
use twinpath_datapath::{self as datapath, Dataplane, FunctionInstance, built_in};

pub fn router(dataplane: &Dataplane) -> datapath::Result<FunctionInstance> {
    FunctionInstance::without_arrays(dataplane, &built_in::ROUTER, &())
}

pub struct RouterKind;

impl Kind for RouterKind {
    fn name(&self) -> &str {
        "router"
    }

    fn parse(&self, walker: &mut Walker, section: &Parse) -> Option<Box<dyn Section>> {
        walker.check_keys(section.table, &[]);
        Some(Box::new(Router))
    }
}

#[derive(Clone, Debug, PartialEq)]
struct Router;

impl Section for Router {
    fn claims(&self) -> Claims {
        Claims::Routes
    }

    fn build(&self, build: &Build) -> Result<Box<dyn Function>> {
        Ok(Box::new(router(build.dataplane)?))
    }
}
