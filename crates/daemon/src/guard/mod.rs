//! Holds an interface shut for as long as it lacks its chain.
//!
//! A program can be attached only to a device that exists, and nftables can drop by name. So an
//! instance has tables of its own, `twinpath-NAME`, which like its pins need no process.

mod messages;
mod tables;
mod untranslated;

use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use ipnet::Ipv4Net;
use tracing::{info, warn};
use twinpath_host::netlink::Subscription;

use self::tables::{Family, Fingerprint, Tables};

const RETRY: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Rules {
    /// At prerouting, what arrives at a device with one of these names,
    pub names: BTreeSet<String>,
    /// unless its name and its index are here.
    pub chained: BTreeSet<(String, u32)>,
    /// At ingress, and so also for the devices above them, all that arrives at these,
    pub shut: BTreeSet<String>,
    /// and at these once they exist, if the kernel hooks a device that is yet to come.
    pub awaited: BTreeSet<String>,
    /// At postrouting, what is forwarded from these of NAT's sources,
    pub inside: Vec<Ipv4Net>,
    /// unless it goes to them or to these.
    pub except: Vec<Ipv4Net>,
    /// Likewise what comes from a backend whose replies are translated,
    pub replying: BTreeSet<IpAddr>,
    /// and what goes to one whose requests get another source or a tunnel.
    pub asked: BTreeSet<IpAddr>,
    /// Or all that is forwarded, as a plugin may have chosen any packet.
    pub forwarded: bool,
    /// None of that is dropped if it leaves by a device with one of these indexes.
    pub translating: BTreeSet<u32>,
}

impl Rules {
    /// Whether some packets are to be translated as they leave.
    pub fn translates(&self) -> bool {
        self.forwarded
            || !(self.inside.is_empty() && self.replying.is_empty() && self.asked.is_empty())
    }
}

pub(crate) struct Guard {
    name: String,
    /// `None` if the kernel has no nftables.
    sockets: Option<(Tables, Subscription)>,
    /// `None` until a start is complete: a predecessor's tables stay through one that fails.
    rules: Option<Rules>,
    /// By family, its table as it was written.
    written: [Option<Fingerprint>; Family::ALL.len()],
    /// Why they are not as the rules say, and when to try again.
    failure: Option<(String, Instant)>,
    /// They are to outlive the process.
    pub stays: bool,
}

impl Guard {
    /// For the instance `name`. It changes nothing yet.
    pub fn new(name: &str) -> Self {
        Self {
            name: name.into(),
            sockets: None,
            rules: None,
            written: Default::default(),
            failure: None,
            stays: false,
        }
    }

    /// Readable when [`Self::tend`] may have work.
    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.sockets.as_ref().map(|(_, events)| events.as_fd())
    }

    /// Puts `rules` in the place of the last, each table in one step.
    pub fn set(&mut self, rules: Rules) {
        if self.rules.as_ref() != Some(&rules) {
            self.rules = Some(rules);
            self.write();
        }
    }

    /// Writes the tables again if something else has changed them, or the last attempt failed.
    pub fn tend(&mut self) {
        let mut heard = false;
        if let Some((_, events)) = &mut self.sockets {
            let lost = events.drain(|_, _| heard = true);
            heard |= lost.unwrap_or(true);
        }
        if let Some((_, retry_at)) = self.failure {
            if retry_at <= Instant::now() {
                return self.write();
            }
        }
        let Some((tables, _)) = self.sockets.as_ref().filter(|_| heard) else {
            return;
        };
        // Linux takes a device that goes out of its ingress chain, which is no news.
        let differs = |(family, written): (Family, &Option<Fingerprint>)| {
            let differs = written.is_some() && tables.fingerprint(family) != *written;
            differs.then_some(family != Family::Netdev)
        };
        let all = Family::ALL.into_iter().zip(&self.written);
        if let Some(is_news) = all.filter_map(differs).max() {
            self.write();
            if is_news {
                let table = tables::name(&self.name);
                info!("the nftables table {table} was removed or changed, and is put back");
            }
        }
    }

    /// Why a device that comes later would not be held shut.
    pub fn failure(&self) -> Option<&str> {
        self.failure.as_ref().map(|(why, _)| &**why)
    }

    fn write(&mut self) {
        let failure = self.try_write().err().map(|error| {
            format!(
                "an interface that appears is unfiltered until it has its chain, as the nftables \
                 table {} cannot be written: {error}",
                tables::name(&self.name)
            )
        });
        if let Some(why) = failure.as_deref().filter(|&it| Some(it) != self.failure()) {
            warn!("{why}");
        }
        self.failure = failure.map(|why| (why, Instant::now() + RETRY));
    }

    fn try_write(&mut self) -> io::Result<()> {
        let Some(rules) = &self.rules else {
            return Ok(());
        };
        let (tables, _) = match &mut self.sockets {
            Some(sockets) => sockets,
            none => none.insert((Tables::open(&self.name)?, tables::subscribe()?)),
        };
        let mut result = Ok(());
        for (family, written) in Family::ALL.into_iter().zip(&mut self.written) {
            let done = tables.write(family, rules);
            *written = done.as_ref().ok().and_then(|()| tables.fingerprint(family));
            result = result.and(done);
        }
        result
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        if self.sockets.is_some() && !self.stays {
            remove(&self.name);
        }
    }
}

/// Removes the tables of the instance `name` from this network namespace.
pub(crate) fn remove(name: &str) {
    let Ok(tables) = Tables::open(name) else {
        return;
    };
    for family in Family::ALL {
        if tables.fingerprint(family).is_some() {
            if let Err(error) = tables.write(family, &Rules::default()) {
                let table = tables::name(name);
                warn!("cannot remove the nftables table {table}: {error}");
            }
        }
    }
}
