//! Puts a question about a packet to the running chains.

use anyhow::Result;

use super::Instance;
use crate::explain::{Explanation, Probe, Scene};

impl Instance {
    pub(super) fn explain(&self, probe: &Probe) -> Result<Explanation> {
        let links = (self.ports.iter()).map(|port| self.routing.links().get(port.ifindex));
        let scene = Scene {
            dataplane: &self.dataplane,
            config: &self.config,
            functions: &self.functions,
            egress: &self.routing.instance,
            macs: Some(links.map(|link| link.map_or([0; 6], |it| it.mac)).collect()),
        };
        let mut way = scene.explain(probe)?;
        way.host_filters = self.filters_on_the_way(&way);
        Ok(way)
    }
}
