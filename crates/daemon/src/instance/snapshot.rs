//! What the control thread gives to those who watch the instance.

use twinpath_datapath::Engine;
use twinpath_datapath::kernel::MAX_QUEUES;

use super::Instance;
use crate::ports::Port;
use crate::snapshot::{PortSnapshot, Snapshot};
use crate::workers::Workers;

impl Instance {
    /// It walks no table.
    pub(super) fn snapshot(&mut self) -> Snapshot {
        self.prefilters.credit();
        let lowers = self.lowers.ports.iter().filter(|it| !it.is_gone());
        Snapshot {
            status: self.status(),
            functions: self.functions.clone(),
            egress: self.routing.instance.clone(),
            snapshots: self
                .managers
                .iter()
                .filter_map(|it| it.snapshot())
                .collect(),
            ports: (self.interfaces().map(|(it, _)| self.snapshot_port(it))).collect(),
            lowers: lowers.map(|it| self.snapshot_port(it)).collect(),
            workers: self.workers.iter().flat_map(Workers::cpu_seconds).collect(),
        }
    }

    fn snapshot_port(&self, port: &Port) -> PortSnapshot {
        let index = port.options.index;
        let faults = |engine| match usize::from(index) < self.ports.len() {
            true => self.dataplane.totals(index, engine).faults,
            false => Vec::new(),
        };
        let queues = if port.options.stacked {
            0
        } else {
            port.queues.min(MAX_QUEUES)
        };
        let queue = |queue| (port.maps.offered(queue), port.maps.takeovers(queue));
        let sockets = self.workers.iter().flat_map(|it| it.statistics(index));
        PortSnapshot {
            index,
            name: port.name.clone(),
            carrier: self.trouble(port).is_none(),
            moves: port.moves,
            faults: [Engine::Kernel, Engine::User].map(faults).concat(),
            queues: (0..queues).map(queue).collect(),
            sockets: sockets.collect(),
        }
    }

    fn trouble(&self, port: &Port) -> Option<String> {
        match self.routing.links().get(port.ifindex) {
            None => self.absence(port).or(Some("has gone".into())),
            Some(_) if self.functions.any_in_rust() && self.socket_failure().is_some() => {
                Some("has no sockets for its functions in Rust".into())
            }
            Some(link) => link.trouble().map(str::to_owned),
        }
    }

    /// Why the instance should get no traffic.
    pub(super) fn faults(&self) -> Vec<String> {
        let fault = |port: &Port| Some(format!("{} {}", port.name, self.trouble(port)?));
        let theirs = self.managers.iter().flat_map(|it| it.faults());
        let ports = self.interfaces().filter_map(|(it, _)| fault(it));
        let behind = self
            .behind
            .failure
            .iter()
            .filter_map(|it| it.lines().next());
        let own = self.address_faults().chain(behind.map(str::to_owned));
        ports.chain(theirs).chain(own).collect()
    }
}
