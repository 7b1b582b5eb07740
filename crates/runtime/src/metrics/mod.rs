//! The HTTP port of `[metrics]`: `/metrics`, `/healthz` and `/readyz`.

mod figures;
mod http;
mod names;
mod page;

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, anyhow};
use nix::sys::socket::{setsockopt, sockopt};
use socket2::{Domain, Socket, Type};
use tracing::{info, warn};

use self::http::Response;
use self::page::Page;
use crate::config::Metrics;
use crate::control::Inbox;
use crate::door::{self, Guest};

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
    page: Mutex<Option<(Instant, Arc<str>)>>,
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
            page: Mutex::new(None),
        });
        let its = monitor.clone();
        let serve = move |guest: &Guest| http::serve(guest, |path| its.answer(path));
        door::open("metrics", listener.into(), serve, http::refuse)?;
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

    fn answer(&self, path: &str) -> Response {
        let verdict = |faults: Vec<String>| match faults.is_empty() {
            true => Response::text(http::OK, "ok"),
            false => Response::text(http::UNAVAILABLE, &faults.join("\n")),
        };
        match path {
            "/metrics" => Response::metrics(self.page()),
            "/healthz" => verdict(self.why_unhealthy()),
            "/readyz" => verdict(self.why_unready()),
            _ => Response::text(http::NOT_FOUND, "there are /metrics, /healthz and /readyz"),
        }
    }

    fn page(&self) -> Arc<str> {
        let mut last = lock(&self.page);
        last.take_if(|(made, _)| made.elapsed() > PAGE_LIFE);
        let (_, page) = last.get_or_insert_with(|| {
            let page = self.make_page().to_string().into();
            (Instant::now(), page)
        });
        page.clone()
    }

    fn make_page(&self) -> Page {
        let mut page = Page::default();
        // Requests must not pile up before a thread that is stuck.
        let inbox = self.inbox.get().filter(|_| self.stall() < PATIENCE);
        if let Some((inbox, Ok(mut survey))) = inbox.map(|it| (it, it.survey(PATIENCE))) {
            inbox.census.complete(&mut survey);
            figures::add(&mut page, &survey);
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
