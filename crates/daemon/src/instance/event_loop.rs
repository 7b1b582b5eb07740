//! The control thread: signals, commands, netlink, and the work that is due by the clock.

use std::os::fd::AsFd;
use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tracing::{error, info, warn};
use twinpath_core::config::{Config, Watcher};
use twinpath_core::control::Claim;
use twinpath_linux::Signal::{SIGHUP, SIGINT, SIGTERM, SIGUSR2};
use twinpath_linux::Signals;

use super::Instance;
use crate::control::{Call, Request, Server};
use crate::last_good::{self, LastGood};
use crate::metrics::Monitor;
use crate::systemd;

const TICK: Duration = Duration::from_secs(1);
/// How often the placement follows the traffic.
const PULSE: Duration = Duration::from_millis(100);
const TOO_LATE: &str = "nothing was reloaded, as the time to confirm ran out before this reload \
    had its turn\nhelp: `twinpath reload --confirm SECONDS` loads the files again";

/// Runs the instance that `config`, loaded from `path`, describes, until SIGTERM or SIGINT, or
/// until SIGUSR2, which leaves the kernel engine forwarding whatever `on_stop` says.
/// SIGHUP reloads it, and so does `watcher`. With `confirm`, it detaches unless it is confirmed
/// within so many seconds. Call it before starting any thread, as it blocks those signals.
pub fn run(
    config: Config,
    path: &Path,
    mut watcher: Option<Watcher>,
    confirm: Option<u32>,
) -> Result<()> {
    let signals = Signals::catch(&[SIGTERM, SIGINT, SIGHUP, SIGUSR2])?;
    // Every queue and every table is a descriptor, and the usual soft limit is 1024.
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;

    watcher.iter_mut().for_each(Watcher::start);
    let claim = Claim::take(&config.name)?;
    let config = match watcher {
        Some(_) => last_good::to_start_with(config),
        None => config,
    };
    let config = crate::confirmed_commit::to_start_with(config, confirm);
    let monitor = config.metrics.map(|it| Monitor::start(&config.name, it));
    let monitor = monitor.transpose()?;
    let (name, pin_dir) = (config.name.clone(), config.dataplane.pin_dir.clone());
    let started = Instance::start(config, std::path::absolute(path)?, confirm);
    let mut instance =
        started.inspect_err(|_| twinpath_core::pinned::tell_of_remains(&name, &pin_dir))?;
    let mut last_good = watcher.as_ref().map(|_| LastGood::new(&instance.store));
    match &mut last_good {
        Some(last_good) => last_good.follow(&instance.config.sources),
        None => last_good::forget(&instance.store),
    }
    let server = Rc::new(Server::start(&claim)?);
    instance.server = Rc::downgrade(&server);
    if let Some(monitor) = &monitor {
        monitor.connect(server.inbox());
        monitor.beat(instance.faults());
    }
    let interfaces = instance.status().interfaces.into_iter();
    for interface in interfaces.filter(|it| it.no_chain.is_none()) {
        let (name, placed) = (interface.name, interface.placed);
        info!(
            "{name}: [{}] in the {} placement, {} XDP",
            interface.chain.join(", "),
            placed.active,
            interface.xdp
        );
    }
    info!("instance `{}` is running", instance.config.name);
    let mut service = systemd::Running::announce();

    let mut next_tick = Instant::now() + TICK;
    let mut next_pulse = Instant::now() + PULSE;
    let (mut host_stale, mut last_failure) = (false, None);
    // None if the start was not confirmed.
    let signal = loop {
        let fds = [
            signals.as_fd(),
            server.fd(),
            instance.routing.fd(),
            instance.host_filters.fd(),
        ];
        let fds = fds.into_iter().chain(instance.guard.fd());
        let fds = fds.chain(instance.managers.iter().filter_map(|it| it.fd()));
        let mut fds = Vec::from_iter(fds.map(|fd| PollFd::new(fd, PollFlags::POLLIN)));
        let mut rest = next_pulse.saturating_duration_since(Instant::now());
        if let Some(nap) = instance.routing.nap() {
            fds[2].set_events(PollFlags::empty());
            rest = rest.min(nap);
        }
        match poll(
            &mut fds,
            PollTimeout::try_from(rest + Duration::from_millis(1))?,
        ) {
            Ok(_) | Err(Errno::EINTR) => {}
            Err(cause) => return Err(cause).context("cannot wait for events"),
        }
        let host_changed = fds[2].any() == Some(true);
        let filters_changed = fds[3].any() == Some(true);
        instance.following.is_unsettled |= filters_changed && instance.host_filters.follow();
        // A reload may settle it, but leaves the rest of following the host.
        host_stale |= instance.following.is_unsettled;

        instance.guard.tend();
        match signals.take()? {
            Some(SIGHUP) => drop(instance.reload_for(None, None)),
            Some(signal) => break Some(signal),
            None => {}
        }
        if let Some(watcher) = &mut watcher {
            watcher.tend(|expected| instance.reload_watched(expected));
        }
        (instance.managers.iter_mut()).for_each(|it| it.wake(&instance.functions));
        if host_changed {
            instance.update_mirror().unwrap_or_else(|cause| {
                error!("cannot follow the host's changes: {cause:#}");
                // The descriptor may well stay readable.
                std::thread::sleep(TICK / 10);
            });
        }
        if Instant::now() >= next_pulse {
            next_pulse = Instant::now() + PULSE;
            let failure = instance.pulse().err().map(|cause| format!("{cause:#}"));
            if let Some(cause) = failure.as_ref().filter(|_| failure != last_failure) {
                error!("the placement cannot follow the traffic: {cause}");
            }
            last_failure = failure;
            service.feed_watchdog();
            monitor.iter().for_each(|it| it.beat(instance.faults()));
        }
        let ticked = Instant::now() >= next_tick;
        if ticked {
            next_tick = Instant::now() + TICK;
            instance.rates.sample(&instance.dataplane);
            if let Err(cause) = instance.tend_capture() {
                error!("cannot end the capture: {cause:#}");
            }
            (instance.pressure).tick(&instance.dataplane, &instance.functions);
            instance.retry_config();
            instance.tend_nics();
            instance.mend_taps();
            instance.report_hidden_tags();
            let mut needs_a_look = false;
            for wants_a_look in instance.each_manager(|it, now| it.tick(now)) {
                needs_a_look |= wants_a_look?;
            }
            instance.store.retry();
            instance.pin_state();
            instance.undo_log.tend();
            needs_a_look |= instance.routing.tick(&instance.ports);
            instance.following.is_unsettled |= needs_a_look || instance.devices_need_a_look();
        }
        if instance.routing.look_at_routes() {
            let began = Instant::now();
            let followed = instance.unsettled_if(true, Instance::follow_routes);
            instance.routing.rest(began.elapsed());
            instance.following.is_unsettled |= followed.unwrap_or(true);
        }
        instance.following.is_unsettled |= instance.routing.is_behind();
        if host_stale || instance.following.is_unsettled {
            host_stale = instance
                .follow_host()
                .inspect_err(|cause| error!("{cause:#}"))
                .is_err();
        }
        if filters_changed || ticked {
            instance.follow_host_filters();
        }
        server.serve(|_, _| true, |request| instance.answer(request));
        instance.answer_deferred();
        (last_good.iter_mut()).for_each(|it| it.follow(&instance.config.sources));
        if instance.confirmed_commit.is_due() {
            // A reload that is still to come would bring the same files back, and for good.
            watcher.iter_mut().for_each(Watcher::pass_over);
            server.serve(
                |call, _| {
                    matches!(
                        call,
                        Call::Own(Request::Reload {
                            confirm_seconds: None,
                            ..
                        })
                    )
                },
                |_| anyhow!(TOO_LATE).into(),
            );
            match signals.take()? {
                Some(SIGHUP) => warn!("{TOO_LATE}"),
                Some(signal) => break Some(signal),
                None => {}
            }
            if instance.must_abandon(false) {
                break None;
            }
        }
    };
    drop(service);
    if let Some(monitor) = &monitor {
        monitor.beat(vec!["the instance is stopping".into()]);
    }
    drop(server);
    if instance.must_abandon(true) {
        return instance.abandon(signal.is_some());
    }
    instance.stop(signal == Some(SIGUSR2))?;
    info!("stopped");
    Ok(())
}

impl Instance {
    fn pulse(&mut self) -> Result<()> {
        let mut held = false;
        for port in &mut self.ports {
            port.mix.sample(&self.dataplane, port.options.index);
        }
        for port in self.ports.iter_mut().chain(&mut self.lowers.ports) {
            held |= port.watch.look(&port.name, &port.maps, port.queues);
        }
        // After a redirect that failed, a worker may sleep while XDP thinks that it is behind.
        if let Some(workers) = self.workers.as_ref().filter(|_| held) {
            workers.wake();
        }
        let stepped = self.step_auto();
        self.reconcile()?;
        self.close_idle_sockets();
        self.tend_prefilters()?;
        self.reconcile().and(stepped)
    }

    /// For once a second, after the rates have been sampled.
    fn tend_nics(&mut self) {
        self.tend_steering();
        self.tend_waiting();
        // XDP must hear at once of a change of the pass-through queues.
        if let Err(cause) = self.reconcile() {
            error!("the placement cannot follow the NIC's queues: {cause:#}");
        }
    }
}
