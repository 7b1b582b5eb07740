//! The commands' end.

use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Refusal, paths};
use crate::config::Placement;
use crate::status::Status;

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
        self.ask(&json!({"command": "status", "rules": rules}))
    }

    /// Its status without what takes a walk over the tables, and so as quick for any size.
    pub fn counters(&self) -> Result<Status> {
        self.ask(&json!({"command": "counters"}))
    }

    /// Returns when `placement` holds on `interface`, or on all.
    pub fn set_placement(&self, placement: Placement, interface: Option<&str>) -> Result<()> {
        let request =
            json!({"command": "set_placement", "placement": placement, "interface": interface});
        self.order(&request).map(drop)
    }

    /// Gives the fields of the reply.
    pub fn ask<T: DeserializeOwned>(&self, request: &impl Serialize) -> Result<T> {
        self.open(request).map(|(reply, _)| reply)
    }

    /// Returns when the instance has done it, with any warnings.
    pub fn order(&self, request: &impl Serialize) -> Result<Vec<String>> {
        #[derive(Deserialize)]
        struct Done {
            warnings: Vec<String>,
        }
        self.ask(request).map(|Done { warnings }| warnings)
    }

    /// Whether a process listens under its name.
    pub fn is_answered(&self) -> bool {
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

    /// Gives the reply, and what follows it.
    pub fn open<T: DeserializeOwned>(
        &self,
        request: &impl Serialize,
    ) -> Result<(T, BufReader<UnixStream>)> {
        let request = serde_json::to_value(request)?;
        let mut stream = self.connect()?;
        // An instance that refuses us does so without reading, and its reply says why.
        let _ = stream.write_all(format!("{request}\n").as_bytes());
        let mut line = String::new();
        let mut stream = BufReader::with_capacity(1 << 16, stream);
        super::waiting::remark_on_delay(&self.name, &request["command"], &mut stream);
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
        let head: Head = serde_json::from_str(&line).map_err(foreign)?;
        if head.reply == "error" {
            return Err(Refusal(head.message).into());
        }
        let reply: Reply<T> = serde_json::from_str(&line).map_err(foreign)?;
        Ok((reply.body, stream))
    }
}

#[derive(Deserialize)]
struct Head {
    reply: String,
    #[serde(default)]
    message: String,
}

#[derive(Deserialize)]
struct Reply<T> {
    #[serde(rename = "reply")]
    _name: IgnoredAny,
    #[serde(flatten)]
    body: T,
}
