//! Starts the functions' managers, and shows them the instance.

use anyhow::Result;
use twinpath_core::addresses::Resolved;
use twinpath_core::config::Config;
use twinpath_core::function::Functions;
use twinpath_core::host::{self, Host};
use twinpath_core::kind::{Remarks, kinds};
use twinpath_core::manager::{Manager, Managers, Next, Running, Start};
use twinpath_core::request::{Daemon, Request};
use twinpath_datapath::{kernel, now_ns, seconds};

use super::Instance;
use crate::ports::Port;
use crate::workers::Workers;

/// An instance as a [`Running`]. Unlike a method, it leaves the other fields free to change.
macro_rules! running {
    ($instance:ident) => {
        twinpath_core::manager::Running {
            dataplane: &$instance.dataplane,
            config: &$instance.config,
            functions: &$instance.functions,
            host: twinpath_core::host::Host {
                links: $instance.routing.links(),
                routes: $instance.routing.routes(),
                gateways: $instance.routing.gateways(),
                filters: &$instance.host_filters,
                ports: super::managers::ports(&$instance.ports, &$instance.config),
            },
            previous: $instance.confirmed_commit.previous(),
        }
    };
}
pub(super) use running;

pub(super) fn ports<'a>(ports: &[Port], config: &'a Config) -> Vec<host::Port<'a>> {
    let both = ports.iter().zip(&config.interfaces);
    let each = both.map(|(port, it)| host::Port {
        name: &it.name,
        chain: &it.chain,
        ifindex: port.ifindex,
        stacked: port.options.stacked,
    });
    each.collect()
}

/// How many the managers need.
pub(super) fn cpu_slots(config: &Config) -> usize {
    kinds().filter(|it| it.needs_cpu_slot(config)).count()
}

/// Their CPU slots begin at that of `start`.
pub(super) fn start(mut start: Start) -> Result<Managers> {
    let mut all = Vec::new();
    for kind in kinds() {
        all.extend(kind.start(&start)?);
        start.cpu_slot += usize::from(kind.needs_cpu_slot(start.config));
    }
    Ok(Managers(all))
}

/// Fits `config` to the host, and to what commands have changed. The functions of `stay` need not be
/// built, unless the host's addresses are no longer `known`.
pub(super) fn prepare(
    managers: &mut Managers,
    now: &Running,
    mut config: Config,
    (stay, known): (Functions, &Resolved),
) -> Result<(Next, Resolved)> {
    let addresses = config.functions.resolve(now.host.links);
    let mut next = Next {
        config,
        built: Some(stay)
            .filter(|_| addresses.answers == known.answers)
            .unwrap_or_default(),
        warnings: Vec::new(),
    };
    (managers.iter_mut()).try_for_each(|it| it.prepare(now, &mut next))?;
    Ok((next, addresses))
}

impl Instance {
    /// With the chains of `config`.
    pub(super) fn host<'a>(&'a self, config: &'a Config) -> Host<'a> {
        Host {
            ports: ports(&self.ports, config),
            ..running!(self).host
        }
    }

    pub(super) fn each_manager<T>(
        &mut self,
        mut call: impl FnMut(&mut dyn Manager, &Running) -> T,
    ) -> Vec<T> {
        let now = running!(self);
        self.managers.iter_mut().map(|it| call(it, &now)).collect()
    }

    /// For when no packet meets an earlier configuration. It logs `done`, and gives warnings.
    pub(super) fn tidy_tables(&mut self, done: &str) -> Vec<String> {
        let mut remarks = Remarks {
            log: vec![done.into()],
            ..Remarks::default()
        };
        let functions = self.functions.clone();
        let walked = self.in_background(|| {
            kinds().for_each(|it| it.replaced(&functions, seconds(now_ns()), &mut remarks));
            Ok(())
        });
        (remarks.warnings).extend(
            walked
                .err()
                .map(|cause| format!("cannot tidy the tables: {cause:#}")),
        );
        tracing::info!("{}", remarks.log.join("; "));
        remarks.warnings
    }
}

impl Daemon for Instance {
    fn running(&mut self) -> (&mut Managers, Running<'_>) {
        (&mut self.managers, running!(self))
    }

    fn running_with_wait(&mut self) -> (&mut Managers, Running<'_>, Box<dyn Fn() + '_>) {
        let wait = || {
            if let Err(cause) = kernel::wait_for_programs() {
                tracing::error!("{cause}");
            }
            self.workers.iter().for_each(Workers::settle);
        };
        (&mut self.managers, running!(self), Box::new(wait))
    }

    fn apply_again(&mut self, names: &[String], done: &str) -> Result<Vec<String>> {
        let stay = self.functions.clone().without(names);
        let applied = self.apply_generation(self.generation(), stay, done);
        self.confirmed_commit.arm(false);
        applied
    }

    fn is_busy(&self) -> bool {
        self.background.is_busy
    }

    fn afterwards(&mut self, request: Box<dyn Request>) {
        self.background.deferred.push(request);
    }

    fn pin_state(&mut self) {
        self.pin_state();
    }
}
