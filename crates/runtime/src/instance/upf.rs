//! Keeps the UPF in step with the host.

use anyhow::{Context, Result};

use super::Instance;
use crate::upf::{Host, Upf};

impl Instance {
    /// For a request that needs it.
    pub(super) fn upf(&self) -> Result<&Upf> {
        (self.upf.as_ref()).context("the instance has no UPF\nhelp: name another with `--name`")
    }

    pub(super) fn host_for_upf(&self) -> Host<'_> {
        let both = self.config.interfaces.iter().zip(&self.ports);
        Host {
            links: self.routing.links(),
            routes: self.routing.routes(),
            filters: &self.host_filters,
            ports: both.map(|(it, port)| (&*it.name, port.ifindex)).collect(),
        }
    }

    /// True if the chains must be loaded again.
    pub(super) fn fit_upf(&mut self) -> Result<bool> {
        let Some(upf) = &self.upf else {
            return Ok(false);
        };
        let renewed = upf.follow_host(&self.dataplane, &self.config, &self.host_for_upf())?;
        Ok(renewed.map(|it| self.functions.set_upf(it)).is_some())
    }
}
