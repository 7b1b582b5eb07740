//! What the control thread gives to those who watch the instance.

use twinpath_datapath::Engine;
use twinpath_datapath::kernel::MAX_QUEUES;

use super::Instance;
use crate::ports::Port;
use crate::survey::{PortSurvey, Survey};
use crate::workers::Workers;

impl Instance {
    /// It walks no table.
    pub(super) fn survey(&mut self) -> Survey {
        self.sieves.credit();
        let trunks = self.trunks.ports.iter().filter(|it| !it.is_gone());
        Survey {
            status: self.status(),
            functions: self.functions.clone(),
            egress: self.routing.instance.clone(),
            standings: self.backends.standings(),
            ports: (self.interfaces().map(|(it, _)| self.survey_port(it))).collect(),
            trunks: trunks.map(|it| self.survey_port(it)).collect(),
            workers: self.workers.iter().flat_map(Workers::cpu_seconds).collect(),
        }
    }

    fn survey_port(&self, port: &Port) -> PortSurvey {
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
        PortSurvey {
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
        let upf = self.upf.iter().flat_map(|it| it.faults());
        let ports = self.interfaces().filter_map(|(it, _)| fault(it));
        ports.chain(upf).chain(self.address_faults()).collect()
    }
}
