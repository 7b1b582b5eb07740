//! Keeps the backends of the previous configuration up to date, while a reload waits to be
//! confirmed. If the process dies, XDP goes back to those tables as they are.

use std::collections::{HashMap, HashSet};

use twinpath_core::function::Functions;
use twinpath_core::manager::Previous;

use crate::Settings;
use crate::edits::Edits;
use crate::function::balancers;
use crate::service::{Backend, Service};
use crate::tables::{BackendState, Balancer, Member};

#[derive(Default)]
pub(crate) struct Fallback {
    /// By name. Each has the tables of the previous configuration's.
    balancers: HashMap<String, Balancer>,
    /// As each was when a running balancer last had it.
    states: HashMap<Member, BackendState>,
    /// Those that commands have left in. A balancer that could not be changed has more.
    listed: HashSet<Member>,
}

impl Fallback {
    /// For after a change of the configuration, of its wait, or of `edits`.
    pub fn follow(&mut self, previous: Option<Previous>, edits: &Edits, running: &Functions) {
        let Some(Previous { config, functions }) = previous else {
            return *self = Self::default();
        };
        let mut known = std::mem::take(&mut self.balancers);
        self.listed = edits.members(&config.functions);
        for (name, first) in functions.of::<Balancer>() {
            let last = known.remove(name);
            let last = last.filter(|it| it.instance().is_same(first.instance()));
            let last = last.unwrap_or_else(|| {
                self.states.extend(first.member_states());
                first.twin()
            });
            let file = config.functions.get::<Settings>(name).into_iter();
            let edited = |(file, service): (&Service, &Service)| Service {
                backends: edits.edited(file).0.backends,
                ..service.clone()
            };
            let services = file.flat_map(|it| &it.services).zip(last.services());
            let services = Vec::from_iter(services.map(edited));
            let edited = last.with_backends(&services);
            self.balancers.insert(name.clone(), edited.unwrap_or(last));
        }
        self.steer(running);
    }

    /// For after the `running` balancers have been steered.
    pub fn steer(&mut self, running: &Functions) {
        if self.balancers.is_empty() {
            return;
        }
        (self.states).extend(balancers(running).flat_map(Balancer::member_states));
        let state = |service: &Service, backend: &Backend| {
            let member = service.member(backend);
            let mut state = self.states.get(&member).copied().unwrap_or_default();
            state.drained |= !self.listed.contains(&member);
            state
        };
        self.balancers.values().for_each(|it| _ = it.steer(state));
    }
}
