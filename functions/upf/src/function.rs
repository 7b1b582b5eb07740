//! The UPF's section as a function. In a running instance its manager builds it.

use anyhow::Result;
use twinpath_core::claims::Claims;
use twinpath_core::function::{Build, Function, Section, counted};

use crate::config::Upf;
use crate::running::Offline;

impl Section for Upf {
    fn claims(&self) -> Claims {
        Claims::Tunnels(self.tunnels())
    }

    fn build(&self, build: &Build) -> Result<Box<dyn Function>> {
        Ok(Box::new(Offline::new(build.dataplane, self)?))
    }

    fn is_rebuilt(&self) -> bool {
        true
    }

    fn describe(&self) -> Option<String> {
        let networks = counted(self.networks.len(), "network");
        Some(format!(
            "{networks}, {}",
            counted(self.static_sessions(), "static session")
        ))
    }

    fn is_built_by_check(&self) -> bool {
        false
    }
}
