//! The instance's end. Each client has a thread, so that a slow one holds nobody else up.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::fs::{self, Permissions};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use nix::unistd::Uid;
use strum::VariantNames;
use twinpath_core::control::Claim;
use twinpath_core::function::Functions;
use twinpath_core::kind::kinds;

use super::listener::{self, Connection};
use super::{Call, Reply, Request};
use crate::activity::{Baseline, MILLISECONDS};
use crate::snapshot::{Snapshot, TableStats};

const MAX_REQUEST_BYTES: u64 = 64 << 10;
const FORM: &str = "a request is one line of JSON, of up to 64 KiB";
/// Of a firewall's rules by their hits. A ranking cannot come in pages, so it has a limit.
const MAX_RANKED: usize = 100_000;

/// With when it was made.
type Waiting = (Call, Instant, mpsc::Sender<Reply>);

/// The way from the clients' threads to the control thread.
pub(crate) struct Inbox {
    calls: mpsc::Sender<Waiting>,
    doorbell: EventFd,
    pub table_stats: TableStats,
}

pub(crate) struct Server {
    calls: mpsc::Receiver<Waiting>,
    /// Those that have been received, and have yet to be answered.
    waiting: RefCell<VecDeque<Waiting>>,
    inbox: Arc<Inbox>,
}

impl Server {
    pub fn start(claim: &Claim) -> Result<Self> {
        let path = &claim.socket;
        // What is there is a killed instance's.
        let _ = fs::remove_file(path);
        let socket = UnixListener::bind(path)
            .and_then(|listener| {
                fs::set_permissions(path, Permissions::from_mode(0o600)).map(|()| listener)
            })
            .with_context(|| format!("cannot listen at {}", path.display()))?;
        let (sender, calls) = mpsc::channel();
        let inbox = Arc::new(Inbox {
            calls: sender,
            doorbell: EventFd::from_flags(EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC)?,
            table_stats: TableStats::default(),
        });
        // If a client cannot be answered, there is nobody to tell.
        let its = inbox.clone();
        let serve = move |connection: &Connection| drop(attend(connection, &its));
        let full = "the instance has too many clients; try again";
        let refuse = move |connection: &Connection| drop(send(connection, &refusal(full)));
        listener::start(socket, serve, refuse)?;
        Ok(Self {
            calls,
            waiting: RefCell::default(),
            inbox,
        })
    }

    pub fn inbox(&self) -> Arc<Inbox> {
        self.inbox.clone()
    }

    /// Readable when [`Self::serve`] has work.
    pub fn fd(&self) -> BorrowedFd<'_> {
        self.inbox.doorbell.as_fd()
    }

    /// Answers the requests that wait now and are `due` after so long, in their order. `answer` may
    /// call this too.
    pub fn serve(
        &self,
        due: impl Fn(&Call, Duration) -> bool,
        mut answer: impl FnMut(Call) -> Reply,
    ) {
        // It fails if nothing is new.
        let _ = self.inbox.doorbell.read();
        self.waiting.borrow_mut().extend(self.calls.try_iter());
        let next = || {
            let mut waiting = self.waiting.borrow_mut();
            let at = waiting
                .iter()
                .position(|(call, made, _)| due(call, made.elapsed()))?;
            waiting.remove(at)
        };
        let count = self.waiting.borrow().len();
        for (request, _, caller) in std::iter::from_fn(next).take(count) {
            // The caller may have given up.
            let _ = caller.send(answer(request));
        }
    }
}

impl Inbox {
    /// Has the control thread answer.
    fn call(&self, request: Call, patience: Duration) -> Reply {
        let (caller, reply) = mpsc::channel();
        let delivered = self.calls.send((request, Instant::now(), caller)).is_ok()
            && self.doorbell.write(1).is_ok();
        let reply = delivered
            .then(|| reply.recv_timeout(patience).ok())
            .flatten();
        reply.unwrap_or_else(|| refusal("the instance is stopping"))
    }

    /// Fails if the instance is stopping, or has not answered in time.
    pub fn snapshot(&self, patience: Duration) -> Result<Box<Snapshot>, Reply> {
        match self.call(Call::Snapshot, patience) {
            Reply::Snapshot(snapshot) => Ok(snapshot),
            refusal => Err(refusal),
        }
    }

    fn functions(&self) -> Result<Functions, Reply> {
        match self.call(Call::Functions, Duration::MAX) {
            Reply::Functions(functions) => Ok(functions),
            refusal => Err(refusal),
        }
    }

    /// Does on the client's thread what need not hold up the control thread.
    fn answer(&self, call: Call) -> Result<Reply, Reply> {
        let request = match call {
            Call::Own(request) => request,
            Call::Function(request) if request.only_reads() => {
                return Ok(Reply::Function(request.read(&self.functions()?)?));
            }
            call => return Ok(self.call(call, Duration::MAX)),
        };
        Ok(match request {
            Request::Status { rules } => {
                let status = self
                    .snapshot(Duration::MAX)?
                    .into_status(Some(rules.min(MAX_RANKED)));
                Reply::Status(Box::new(status))
            }
            Request::Counters => {
                Reply::Status(Box::new(self.snapshot(Duration::MAX)?.into_status(None)))
            }
            Request::Activity {
                milliseconds,
                limit,
            } => {
                if !MILLISECONDS.contains(&milliseconds) {
                    return Err(refusal("`milliseconds` is from 100 to 10000"));
                }
                let baseline = Baseline::new(*self.snapshot(Duration::MAX)?);
                thread::sleep(Duration::from_millis(milliseconds));
                let end = *self.snapshot(Duration::MAX)?;
                let activity = baseline.until(end, &self.table_stats, limit.min(MAX_RANKED));
                Reply::Activity(Box::new(activity))
            }
            Request::Sessions {
                filter,
                from,
                limit,
            } => {
                let functions = self.functions()?;
                let page = crate::sessions::page(&functions, &filter, from, limit);
                Reply::Sessions(page?)
            }
            Request::FlushSessions { filter } => {
                let functions = self.functions()?;
                let flushed = crate::sessions::flush(&functions, &filter);
                Reply::Flushed { sessions: flushed? }
            }
            request => self.call(Call::Own(request), Duration::MAX),
        })
    }
}

fn refusal(why: &str) -> Reply {
    Reply::Error {
        message: format!("error: {why}"),
    }
}

fn attend(connection: &Connection, inbox: &Inbox) -> Result<()> {
    let reply = converse(connection, inbox);
    send(connection, &reply)?;
    match reply {
        Reply::Capturing { feed } => feed.pour(connection.stay()?),
        _ => Ok(()),
    }
}

fn parse(line: &str) -> Result<Call> {
    #[derive(serde::Deserialize)]
    #[serde(expecting = "an object with a `command`")]
    struct Head {
        command: String,
    }
    let Head { command } = serde_json::from_str(line).context(FORM)?;
    let of_kinds = || kinds().filter_map(|kind| kind.requests());
    let call = if Request::VARIANTS.contains(&&*command) {
        serde_json::from_str(line).map(Call::Own)
    } else if let Some(requests) = of_kinds().find(|it| it.commands.contains(&&*command)) {
        (requests.parse)(line).map(Call::Function)
    } else {
        let all = (Request::VARIANTS.iter()).chain(of_kinds().flat_map(|it| it.commands));
        let all = Vec::from_iter(all.map(|it| format!("`{it}`"))).join(", ");
        bail!("unknown command {command:?}, expected one of {all}");
    };
    call.with_context(|| format!("cannot read the request `{command}`"))
}

fn converse(connection: &Connection, inbox: &Inbox) -> Reply {
    // The socket's mode says the same, but only from a moment after it is bound.
    let caller =
        getsockopt(&connection.socket, PeerCredentials).map(|peer| Uid::from_raw(peer.uid()));
    if !caller.is_ok_and(|uid| uid.is_root() || uid == Uid::effective()) {
        return refusal("only root and the instance's owner may control it");
    }
    let mut line = String::new();
    let read = BufReader::new(connection.take(MAX_REQUEST_BYTES)).read_line(&mut line);
    let request = match read.context(FORM).and_then(|_| parse(&line)) {
        Ok(request) => request,
        Err(cause) => return refusal(&format!("{cause:#}")),
    };
    connection.has_asked();
    inbox.answer(request).unwrap_or_else(|refusal| refusal)
}

fn send(mut connection: &Connection, reply: &Reply) -> io::Result<()> {
    let mut line = serde_json::to_vec(reply)?;
    line.push(b'\n');
    connection.write_all(&line)
}
