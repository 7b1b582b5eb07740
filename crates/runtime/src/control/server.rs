//! The instance's end. Each client has a thread, so that a slow one holds nobody else up.

use std::fs::{self, Permissions};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use nix::unistd::Uid;

use super::{Claim, Reply, Request};

const MAX_CLIENTS: usize = 64;
const MAX_REQUEST_BYTES: u64 = 64 << 10;
/// How long a client may be silent, or leave its reply unread.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(5);

type Call = (Request, mpsc::Sender<Reply>);

/// The way from the clients' threads to the control thread.
struct Inbox {
    calls: mpsc::Sender<Call>,
    bell: Arc<EventFd>,
}

pub(crate) struct Server {
    calls: mpsc::Receiver<Call>,
    bell: Arc<EventFd>,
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
        let bell = Arc::new(EventFd::from_flags(
            EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC,
        )?);
        let (sender, calls) = mpsc::channel();
        let inbox = Arc::new(Inbox {
            calls: sender,
            bell: bell.clone(),
        });
        thread::Builder::new()
            .name("control".into())
            .spawn(move || accept(&listener, &inbox))?;
        Ok(Self { calls, bell })
    }

    /// Readable when [`Self::serve`] has work.
    pub fn fd(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }

    /// Answers the requests that wait now.
    pub fn serve(&self, mut answer: impl FnMut(Request) -> Reply) {
        let waiting = self.bell.read().unwrap_or(0);
        for (request, caller) in self.calls.try_iter().take(waiting as usize) {
            // The caller may have given up.
            let _ = caller.send(answer(request));
        }
    }
}

fn accept(listener: &UnixListener, inbox: &Arc<Inbox>) {
    for stream in listener.incoming() {
        let Ok(stream) = stream else {
            // Out of descriptors, most likely.
            thread::sleep(Duration::from_millis(100));
            continue;
        };
        // If a client cannot be answered, there is nobody to tell.
        if Arc::strong_count(inbox) > MAX_CLIENTS {
            let _ = send(
                &stream,
                &refusal("the instance has too many clients; try again"),
            );
        } else {
            let inbox = inbox.clone();
            let _ = thread::Builder::new().spawn(move || send(&stream, &converse(&stream, &inbox)));
        }
    }
}

fn refusal(why: &str) -> Reply {
    Reply::Error {
        message: format!("error: {why}"),
    }
}

fn converse(stream: &UnixStream, inbox: &Inbox) -> Reply {
    // The socket's mode says the same, but only from a moment after it is bound.
    let caller = getsockopt(stream, PeerCredentials).map(|peer| Uid::from_raw(peer.uid()));
    if !caller.is_ok_and(|uid| uid.is_root() || uid == Uid::effective()) {
        return refusal("only root and the instance's owner may control it");
    }
    let mut line = String::new();
    let read = (stream.set_read_timeout(Some(CLIENT_TIMEOUT)))
        .and_then(|()| BufReader::new(stream.take(MAX_REQUEST_BYTES)).read_line(&mut line));
    let request = match read.and_then(|_| Ok(serde_json::from_str(&line)?)) {
        Ok(request) => request,
        Err(cause) => {
            return refusal(&format!(
                "a request is one line of JSON, of up to 64 KiB: {cause}"
            ));
        }
    };
    let (caller, reply) = mpsc::channel();
    let delivered = inbox.calls.send((request, caller)).is_ok() && inbox.bell.write(1).is_ok();
    let reply = delivered.then(|| reply.recv().ok()).flatten();
    reply.unwrap_or_else(|| refusal("the instance is stopping"))
}

fn send(mut stream: &UnixStream, reply: &Reply) -> io::Result<()> {
    stream.set_write_timeout(Some(CLIENT_TIMEOUT))?;
    let mut line = serde_json::to_vec(reply)?;
    line.push(b'\n');
    stream.write_all(&line)
}
