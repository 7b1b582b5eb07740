//! The commands' end.

use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};

use super::{Refusal, Reply, Request, paths};
use crate::activity::Activity;
use crate::backends::Which;
use crate::capture::{Blocks, Wish};
use crate::config::Placement;
use crate::explain::{Explanation, Probe};
use crate::plugin::{Action, Listing};
use crate::status::Status;
use crate::upf::{Page, Pick};

/// Far more than a reload of the most rules takes, which any request may have to wait for.
const TIMEOUT: Duration = Duration::from_secs(120);

/// Speaks to one running instance.
#[derive(Clone, Debug)]
pub struct Client {
    name: String,
}

impl Client {
    /// `name` must have passed [`check_name`](crate::config::check_name).
    pub fn new(name: &str) -> Self {
        Self { name: name.into() }
    }

    /// One for each running instance that this user can reach.
    pub fn all() -> Vec<Self> {
        paths::running().iter().map(|it| Self::new(it)).collect()
    }

    /// Its status, with up to `rules` rules of each firewall.
    pub fn status(&self, rules: usize) -> Result<Status> {
        self.ask_status(&Request::Status { rules })
    }

    /// Its status without what takes a walk over the tables, and so as quick for any size.
    pub fn counters(&self) -> Result<Status> {
        self.ask_status(&Request::Counters)
    }

    fn ask_status(&self, request: &Request) -> Result<Status> {
        match self.call(request)? {
            Reply::Status(status) => Ok(*status),
            _ => bail!("the instance did not answer with its status"),
        }
    }

    /// What it does in the `interval` from now, with up to `limit` rules and as many backends.
    pub fn activity(&self, interval: Duration, limit: usize) -> Result<Activity> {
        let milliseconds = interval.as_millis().try_into()?;
        match self.call(&Request::Activity {
            milliseconds,
            limit,
        })? {
            Reply::Activity(activity) => Ok(*activity),
            _ => bail!("the instance did not answer with its rates"),
        }
    }

    /// Returns when `placement` holds on `interface`, or on all.
    pub fn set_placement(&self, placement: Placement, interface: Option<&str>) -> Result<()> {
        let interface = interface.map(str::to_owned);
        self.call(&Request::SetPlacement {
            placement,
            interface,
        })
        .map(drop)
    }

    /// Returns when `backend` takes no new flows, or if not `on`, when it may again. Gives warnings.
    pub fn drain(&self, backend: Which, on: bool) -> Result<Vec<String>> {
        match self.call(&Request::Drain { backend, on })? {
            Reply::Done { warnings } => Ok(warnings),
            _ => bail!("the instance did not say whether the backend drains"),
        }
    }

    /// Up to `limit` of the UPF's sessions, from 0 or from where an earlier page said.
    pub fn upf_sessions(&self, pick: Pick, from: usize, limit: usize) -> Result<Page> {
        self.upf_page(&Request::UpfSessions { pick, from, limit })
    }

    /// Ends one of the UPF's sessions, and gives a page with it as it was.
    pub fn delete_upf_session(&self, pick: Pick) -> Result<Page> {
        self.upf_page(&Request::DeleteUpfSession { pick })
    }

    fn upf_page(&self, request: &Request) -> Result<Page> {
        match self.call(request)? {
            Reply::UpfSessions(page) => Ok(page),
            _ => bail!("the instance did not answer with its sessions"),
        }
    }

    /// Reads or writes a table of a plugin.
    pub fn table(&self, table: &str, action: Action) -> Result<Listing> {
        let table = table.to_owned();
        match self.call(&Request::Table { table, action })? {
            Reply::Table(listing) => Ok(listing),
            _ => bail!("the instance did not answer with the table"),
        }
    }

    /// What its chains would do with a packet.
    pub fn explain(&self, probe: Probe) -> Result<Explanation> {
        match self.call(&Request::Explain(probe))? {
            Reply::Explanation(explanation) => Ok(*explanation),
            _ => bail!("the instance did not answer with an explanation"),
        }
    }

    /// Returns once packets are captured, which they are until the result is dropped.
    pub fn capture(&self, wish: Wish) -> Result<Blocks> {
        let (reply, stream) = self.open(&Request::Capture(wish))?;
        let begun = matches!(reply, Reply::Capturing { .. });
        anyhow::ensure!(begun, "the instance did not begin a capture");
        stream.get_ref().set_read_timeout(None)?;
        Ok(Blocks(stream))
    }

    /// Whether a process listens under its name.
    pub(crate) fn is_answered(&self) -> bool {
        self.connect().is_ok()
    }

    fn connect(&self) -> Result<UnixStream> {
        let name = &self.name;
        let mut failure = None;
        for path in paths::candidates(name) {
            match UnixStream::connect(&path) {
                Ok(stream) => return Ok(stream),
                Err(e)
                    if matches!(e.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) => {}
                Err(e) if e.kind() == ErrorKind::PermissionDenied => {
                    failure = Some(anyhow!(
                        "permission denied: only root and its owner may control the instance `{name}`\n\
                         help: run this with sudo"
                    ));
                }
                Err(e) => failure = Some(anyhow!("cannot connect to {}: {e}", path.display())),
            }
        }
        Err(failure.unwrap_or_else(|| {
            if let Some(remains) = crate::pinned::remains(name) {
                return anyhow!(
                    "no instance named `{name}` is running, but {remains}\n\
                     help: `twinpath run -c FILE` adopts them, \
                     and `twinpath detach --name {name}` removes them"
                );
            }
            let others = match paths::running().join(", ") {
                names if names.is_empty() => names,
                names => format!(" (running: {names})"),
            };
            anyhow!(
                "no instance named `{name}` is running\n\
                 help: start it with `twinpath run -c FILE`, or name another with `--name`{others}"
            )
        }))
    }

    pub(super) fn call(&self, request: &Request) -> Result<Reply> {
        self.open(request).map(|(reply, _)| reply)
    }

    /// Gives the reply, and what follows it.
    fn open(&self, request: &Request) -> Result<(Reply, BufReader<UnixStream>)> {
        let mut stream = self.connect()?;
        // An instance that refuses us does so without reading, and its reply says why.
        let _ = writeln!(stream, "{}", serde_json::to_string(request)?);
        let mut line = String::new();
        let mut stream = BufReader::with_capacity(1 << 16, stream);
        super::waiting::remark_on_delay(&self.name, request, &mut stream);
        stream.get_ref().set_read_timeout(Some(TIMEOUT))?;
        match stream.read_line(&mut line) {
            Err(e) if e.kind() == ErrorKind::WouldBlock => {
                bail!(
                    "the instance `{}` has not answered in {TIMEOUT:?}",
                    self.name
                )
            }
            Ok(0) | Err(_) => bail!("the instance `{}` stopped before it answered", self.name),
            Ok(_) => {}
        }
        let foreign = |cause| {
            anyhow!(
                "cannot understand the instance's answer: {cause}\n\
                 help: if twinpath has been upgraded, restart the instance"
            )
        };
        match serde_json::from_str(&line).map_err(foreign)? {
            Reply::Error { message } => Err(Refusal(message).into()),
            reply => Ok((reply, stream)),
        }
    }
}
