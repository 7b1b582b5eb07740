//! The server behind the metrics port: one request a connection, and all connections on one thread.
//!
//! A new connection never waits for a place. If there are too many, the oldest is closed. Scrapes
//! are counted apart, so that silent clients cannot push out one that waits for its page.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{io, net, thread};

use http_body_util::Full;
use hyper::body::{Bytes, Incoming};
use hyper::header::{ALLOW, CONTENT_TYPE, HeaderValue, X_CONTENT_TYPE_OPTIONS};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{self, AbortHandle};
use tokio::time::{sleep, timeout};

use super::{Monitor, lock};

/// Each may hold a page of its own.
const MAX_SCRAPES: usize = 32;
const MAX_OTHERS: usize = 256;
const MAX_REQUEST_BYTES: usize = 16 << 10;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
/// Prometheus gives up after 10 seconds by default.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(30);

const TEXT: &str = "text/plain; charset=utf-8";
const METRICS: &str = "text/plain; version=0.0.4; charset=utf-8";

struct Server {
    monitor: Arc<Monitor>,
    scrapes: Pool<MAX_SCRAPES>,
    others: Pool<MAX_OTHERS>,
}

/// The tasks of up to `N` connections, oldest first.
#[derive(Default)]
struct Pool<const N: usize>(Mutex<VecDeque<AbortHandle>>);

impl<const N: usize> Pool<N> {
    fn add(&self, task: AbortHandle) {
        let mut tasks = lock(&self.0);
        tasks.retain(|it| !it.is_finished());
        if tasks.len() == N {
            tasks.pop_front().inspect(AbortHandle::abort);
        }
        tasks.push_back(task);
    }

    fn remove(&self, id: task::Id) -> Option<AbortHandle> {
        let mut tasks = lock(&self.0);
        let at = tasks.iter().position(|it| it.id() == id)?;
        tasks.remove(at)
    }
}

/// Starts a thread that serves for as long as the process lives.
pub(super) fn start(listener: net::TcpListener, monitor: Arc<Monitor>) -> io::Result<()> {
    let runtime = (tokio::runtime::Builder::new_current_thread().enable_all())
        .thread_name("metrics-page")
        .build()?;
    listener.set_nonblocking(true)?;
    let listener = runtime.block_on(async { TcpListener::from_std(listener) })?;
    let server = Arc::new(Server {
        monitor,
        scrapes: Pool::default(),
        others: Pool::default(),
    });
    let thread = thread::Builder::new().name("metrics".into());
    thread.spawn(move || runtime.block_on(server.accept(listener)))?;
    Ok(())
}

impl Server {
    async fn accept(self: Arc<Self>, listener: TcpListener) {
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                // Out of descriptors, most likely.
                sleep(Duration::from_millis(100)).await;
                continue;
            };
            let task = tokio::spawn(timeout(CONNECTION_TIMEOUT, self.clone().serve(stream)));
            self.others.add(task.abort_handle());
            // A request that has come is answered before a burst of connections can push it out.
            task::yield_now().await;
        }
    }

    async fn serve(self: Arc<Self>, mut stream: TcpStream) -> io::Result<u64> {
        let service = service_fn(|request| self.answer(request));
        // Hyper has replied to a bad request itself.
        let _ = (http1::Builder::new().keep_alive(false).half_close(true))
            .title_case_headers(true)
            .max_buf_size(MAX_REQUEST_BYTES)
            .timer(TokioTimer::new())
            .header_read_timeout(REQUEST_TIMEOUT)
            .serve_connection(TokioIo::new(&mut stream), service)
            .await;
        // To close with bytes unread is a reset, which can cost the client its reply.
        stream.shutdown().await?;
        tokio::io::copy(&mut stream, &mut tokio::io::sink()).await
    }

    async fn answer(&self, request: Request<Incoming>) -> Result<Reply, Infallible> {
        let verdict = |faults: Vec<String>| match faults.is_empty() {
            true => text(StatusCode::OK, "ok"),
            false => text(StatusCode::SERVICE_UNAVAILABLE, &faults.join("\n")),
        };
        if ![Method::GET, Method::HEAD].contains(request.method()) {
            return Ok(text(StatusCode::METHOD_NOT_ALLOWED, "use GET"));
        }
        Ok(match request.uri().path() {
            "/metrics" => self.scrape().await,
            "/healthz" => verdict(self.monitor.why_unhealthy()),
            "/readyz" => verdict(self.monitor.why_unready()),
            _ => text(
                StatusCode::NOT_FOUND,
                "there are /metrics, /healthz and /readyz",
            ),
        })
    }

    async fn scrape(&self) -> Reply {
        if let Some(task) = self.others.remove(task::id()) {
            self.scrapes.add(task);
        }
        match self.monitor.clone().page().await {
            Ok(page) => reply(StatusCode::OK, METRICS, page),
            Err(cause) => text(StatusCode::INTERNAL_SERVER_ERROR, &cause.to_string()),
        }
    }
}

type Reply = Response<Full<Bytes>>;

fn text(status: StatusCode, text: &str) -> Reply {
    reply(status, TEXT, format!("{text}\n").into())
}

fn reply(status: StatusCode, content_type: &'static str, body: Bytes) -> Reply {
    let mut reply = Response::new(body.into());
    *reply.status_mut() = status;
    let headers = [
        (CONTENT_TYPE, content_type),
        (ALLOW, "GET, HEAD"),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    (reply.headers_mut()).extend(headers.map(|(name, it)| (name, HeaderValue::from_static(it))));
    reply
}
