//! The instance's end. Each client has a thread, so that a slow one holds nobody else up.

use std::fs::{self, Permissions};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use nix::unistd::Uid;

use super::{Claim, Reply, Request};
use crate::activity::{Baseline, MILLISECONDS};
use crate::door::{self, Guest};
use crate::survey::{Census, Survey};

const MAX_REQUEST_BYTES: u64 = 64 << 10;

type Call = (Request, mpsc::Sender<Reply>);

/// The way from the clients' threads to the control thread.
pub(crate) struct Inbox {
    calls: mpsc::Sender<Call>,
    bell: EventFd,
    pub census: Census,
}

pub(crate) struct Server {
    calls: mpsc::Receiver<Call>,
    inbox: Arc<Inbox>,
}

impl Server {
    pub fn start(claim: &Claim) -> Result<Self> {
        let path = &claim.socket;
        // What is there is a killed instance's.
        let _ = fs::remove_file(path);
        let listener = UnixListener::bind(path)
            .and_then(|listener| {
                fs::set_permissions(path, Permissions::from_mode(0o600)).map(|()| listener)
            })
            .with_context(|| format!("cannot listen at {}", path.display()))?;
        let (sender, calls) = mpsc::channel();
        let inbox = Arc::new(Inbox {
            calls: sender,
            bell: EventFd::from_flags(EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC)?,
            census: Census::default(),
        });
        // If a client cannot be answered, there is nobody to tell.
        let its = inbox.clone();
        let serve = move |guest: &Guest| drop(attend(guest, &its));
        let full = "the instance has too many clients; try again";
        let refuse = move |guest: &Guest| drop(send(guest, &refusal(full)));
        door::open("control", listener.into(), serve, refuse)?;
        Ok(Self { calls, inbox })
    }

    pub fn inbox(&self) -> Arc<Inbox> {
        self.inbox.clone()
    }

    /// Readable when [`Self::serve`] has work.
    pub fn fd(&self) -> BorrowedFd<'_> {
        self.inbox.bell.as_fd()
    }

    /// Answers the requests that wait now.
    pub fn serve(&self, mut answer: impl FnMut(Request) -> Reply) {
        let waiting = self.inbox.bell.read().unwrap_or(0);
        for (request, caller) in self.calls.try_iter().take(waiting as usize) {
            // The caller may have given up.
            let _ = caller.send(answer(request));
        }
    }
}

impl Inbox {
    /// Has the control thread answer.
    fn call(&self, request: Request, patience: Duration) -> Reply {
        let (caller, reply) = mpsc::channel();
        let delivered = self.calls.send((request, caller)).is_ok() && self.bell.write(1).is_ok();
        let reply = delivered
            .then(|| reply.recv_timeout(patience).ok())
            .flatten();
        reply.unwrap_or_else(|| refusal("the instance is stopping"))
    }

    /// Fails if the instance is stopping, or has not answered in time.
    pub fn survey(&self, patience: Duration) -> Result<Box<Survey>, Reply> {
        match self.call(Request::Status { rules: 0 }, patience) {
            Reply::Survey(survey) => Ok(survey),
            refusal => Err(refusal),
        }
    }

    /// Does on the client's thread what need not hold up the control thread.
    fn answer(&self, request: Request) -> Result<Reply, Reply> {
        Ok(match request {
            Request::Status { rules } => {
                let status = self.survey(Duration::MAX)?.into_status(rules);
                Reply::Status(Box::new(status))
            }
            Request::Activity {
                milliseconds,
                limit,
            } => {
                if !MILLISECONDS.contains(&milliseconds) {
                    return Err(refusal("`milliseconds` is from 100 to 10000"));
                }
                let baseline = Baseline::new(*self.survey(Duration::MAX)?);
                thread::sleep(Duration::from_millis(milliseconds));
                let end = *self.survey(Duration::MAX)?;
                Reply::Activity(Box::new(baseline.until(end, &self.census, limit)))
            }
            Request::Sessions {
                filter,
                from,
                limit,
            } => {
                let functions = self.survey(Duration::MAX)?.functions;
                let page = crate::sessions::page(&functions, &filter, from, limit);
                Reply::Sessions(page.map_err(|cause| refusal(&cause.to_string()))?)
            }
            request => self.call(request, Duration::MAX),
        })
    }
}

fn refusal(why: &str) -> Reply {
    Reply::Error {
        message: format!("error: {why}"),
    }
}

fn attend(guest: &Guest, inbox: &Inbox) -> io::Result<()> {
    let reply = converse(guest, inbox);
    send(guest, &reply)?;
    match reply {
        Reply::Capturing { feed: Some(feed) } => feed.pour(guest.stay()?),
        _ => Ok(()),
    }
}

fn converse(guest: &Guest, inbox: &Inbox) -> Reply {
    // The socket's mode says the same, but only from a moment after it is bound.
    let caller = getsockopt(&guest.socket, PeerCredentials).map(|peer| Uid::from_raw(peer.uid()));
    if !caller.is_ok_and(|uid| uid.is_root() || uid == Uid::effective()) {
        return refusal("only root and the instance's owner may control it");
    }
    let mut line = String::new();
    let read = BufReader::new(guest.take(MAX_REQUEST_BYTES)).read_line(&mut line);
    let request = match read.and_then(|_| Ok(serde_json::from_str(&line)?)) {
        Ok(request) => request,
        Err(cause) => {
            return refusal(&format!(
                "a request is one line of JSON, of up to 64 KiB: {cause}"
            ));
        }
    };
    guest.has_asked();
    inbox.answer(request).unwrap_or_else(|refusal| refusal)
}

fn send(mut guest: &Guest, reply: &Reply) -> io::Result<()> {
    let mut line = serde_json::to_vec(reply)?;
    line.push(b'\n');
    guest.write_all(&line)
}
