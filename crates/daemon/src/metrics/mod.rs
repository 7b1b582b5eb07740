//! The HTTP port of `[metrics]`: `/metrics`, `/healthz` and `/readyz`.

mod figures;
mod http;
mod names;

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, anyhow};
use hyper::body::Bytes;
use nix::sys::socket::{setsockopt, sockopt};
use socket2::{Domain, Socket, Type};
use tracing::{info, warn};
use twinpath_core::config::Metrics;
use twinpath_core::metrics::Page;

use crate::control::Inbox;

/// How long a scrape waits for the control thread, before it goes without the figures.
const PATIENCE: Duration = Duration::from_secs(2);
/// Scrapes share a page for this long, which bounds what they can ask of the control thread.
const PAGE_LIFE: Duration = Duration::from_millis(100);

/// The control thread's last sign of life.
struct Beat {
    at: Instant,
    /// Why the instance should get no traffic.
    faults: Vec<String>,
}

/// Answers from threads of its own, and so even while the control thread is stuck.
pub(crate) struct Monitor {
    name: String,
    started: SystemTime,
    max_stall: Duration,
    beat: Mutex<Beat>,
    inbox: OnceLock<Arc<Inbox>>,
    page: Arc<tokio::sync::Mutex<Option<(Instant, Bytes)>>>,
}

/// Each value is replaced whole, so a panic leaves none half done.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// At boot the address comes after the instance.
fn listen_at(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    if let Err(error) = socket.bind(&address.into()) {
        if error.kind() != io::ErrorKind::AddrNotAvailable {
            return Err(error);
        }
        setsockopt(&socket, sockopt::IpFreebind, &true)?;
        socket.bind(&address.into())?;
        warn!("metrics are served at {address} once this host has that address");
    }
    socket.listen(libc::SOMAXCONN)?;
    Ok(socket.into())
}

impl Monitor {
    /// The instance `name` counts as starting until the first [`Self::beat`].
    pub fn start(name: &str, Metrics { listen, max_stall }: Metrics) -> Result<Arc<Self>> {
        let listener = listen_at(listen).map_err(|error| {
            anyhow!(
                "cannot listen for metrics at {listen}: {error}\n\
                 help: set `listen` of `[metrics]` to an address of this host, with a free port"
            )
        })?;
        let monitor = Arc::new(Self {
            name: name.into(),
            started: SystemTime::now(),
            max_stall,
            beat: Mutex::new(Beat {
                at: Instant::now(),
                faults: vec!["the instance is starting".into()],
            }),
            inbox: OnceLock::new(),
            page: Arc::default(),
        });
        http::start(listener, monitor.clone())?;
        info!("metrics are at http://{listen}/metrics");
        Ok(monitor)
    }

    /// Gives it the way to the control thread.
    pub fn connect(&self, inbox: Arc<Inbox>) {
        self.inbox.get_or_init(|| inbox);
    }

    /// The control thread is at work. The instance is ready if there are no `faults`.
    pub fn beat(&self, faults: Vec<String>) {
        let at = Instant::now();
        *lock(&self.beat) = Beat { at, faults };
    }

    fn stall(&self) -> Duration {
        lock(&self.beat).at.elapsed()
    }

    fn why_unhealthy(&self) -> Vec<String> {
        let stall = Some(self.stall()).filter(|stall| *stall > self.max_stall);
        let why = stall.map(|it| format!("the control thread has been held up for {it:.0?}"));
        why.into_iter().collect()
    }

    fn why_unready(&self) -> Vec<String> {
        let mut faults = self.why_unhealthy();
        faults.extend_from_slice(&lock(&self.beat).faults);
        faults
    }

    /// One page is made at a time, on another thread, so that probes are answered meanwhile.
    async fn page(self: Arc<Self>) -> Result<Bytes> {
        let mut last = self.page.clone().lock_owned().await;
        if let Some((_, page)) = last.as_ref().filter(|it| it.0.elapsed() < PAGE_LIFE) {
            return Ok(page.clone());
        }
        let make = move || {
            let page = Bytes::from(self.make_page().into_text()?);
            *last = Some((Instant::now(), page.clone()));
            Ok(page)
        };
        tokio::task::spawn_blocking(make).await?
    }

    fn make_page(&self) -> Page {
        let mut page = Page::default();
        // Requests must not pile up before a thread that is stuck.
        let inbox = self.inbox.get().filter(|_| self.stall() < PATIENCE);
        if let Some((inbox, Ok(snapshot))) = inbox.map(|it| (it, it.snapshot(PATIENCE))) {
            figures::add(&mut page, &snapshot, &inbox.table_stats);
        }
        let version = env!("CARGO_PKG_VERSION");
        page.add(&names::INFO, [&self.name, &version], 1);
        let started = self.started.duration_since(SystemTime::UNIX_EPOCH);
        page.add(&names::START_TIME, [], started.unwrap_or_default());
        page.add(&names::HEALTHY, [], self.why_unhealthy().is_empty());
        page.add(&names::READY, [], self.why_unready().is_empty());
        page.add(&names::CONTROL_STALL, [], self.stall());
        page.add(&names::OMITTED, [], page.omitted());
        page
    }
}
