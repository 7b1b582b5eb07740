//! What the host has that would judge, shape or protect a forwarded packet.
//!
//! Each source has a file that reads it. [`reader`] follows them all on a thread of its own, so
//! that no rule set is large or busy enough to hold up the control thread. [`following`] hands
//! over its [`Facts`]. They hold whatever `host_filters` says.

mod facts;
mod following;
pub mod guard;
mod ipsec;
mod ipvs;
mod legacy;
mod netconf;
mod nftables;
mod reader;
mod report;
mod tc;
mod tcx;
#[cfg(test)]
mod tests;

use std::cell::Cell;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};

pub use self::facts::{Answers, FAMILIES, Facts};
use self::following::Following;
pub use self::following::{Listener, Publisher};
pub use self::ipsec::{Direction, IpsecPolicy};
pub use self::netconf::RpFilter;
pub use self::report::{Crossing, Listing};
pub use self::report::{HostFilter, Kind, Summary};
use crate::Family;

/// The host's filters, as last read. An interface that is too new to have been read has them all.
pub struct HostFilters {
    facts: Arc<Facts>,
    following: Following,
    /// An answer was given for an interface that `facts` lacks.
    guessed: Cell<bool>,
}

impl HostFilters {
    /// Reads them, and begins to follow them. Programs that are pinned in twinpath's folder of
    /// `pin_dir` are not the host's.
    pub fn start(pin_dir: &Path) -> Result<Self> {
        let (facts, following) =
            Following::start(pin_dir).context("cannot follow the host's filters")?;
        Ok(Self {
            facts,
            following,
            guessed: Cell::new(false),
        })
    }

    /// Readable when [`Self::follow`] has work.
    pub fn fd(&self) -> BorrowedFd<'_> {
        self.following.as_fd()
    }

    /// Takes in what has changed. True if an answer that was given may no longer hold.
    pub fn follow(&mut self) -> bool {
        let Some(facts) = self.following.take() else {
            return false;
        };
        let old = std::mem::replace(&mut self.facts, facts);
        self.guessed.take() | self.facts.contradicts(&old)
    }

    pub fn facts(&self) -> &Arc<Facts> {
        &self.facts
    }

    pub fn publisher(&self) -> Publisher {
        self.following.publisher()
    }

    pub fn answers(&self, ifindex: u32) -> Answers {
        self.facts.answers(ifindex).unwrap_or_else(|| {
            self.guessed.set(true);
            Answers::CLOSED
        })
    }

    /// Whether something would judge a packet that arrives at this interface and is forwarded.
    pub fn arriving(&self, ifindex: u32, family: Family) -> bool {
        self.answers(ifindex).arriving[family as usize]
    }

    /// Whether something would shape or judge a packet on its way out of this interface.
    pub fn leaving(&self, ifindex: u32, family: Family) -> bool {
        self.answers(ifindex).leaving[family as usize]
    }

    /// Whether Linux's sysctls let it forward what arrives at this interface.
    pub fn forwards(&self, ifindex: u32, family: Family) -> bool {
        self.answers(ifindex).settings.forwards[family as usize]
    }

    /// The reverse-path filter in force on this interface, for IPv4.
    pub fn rp_filter(&self, ifindex: u32) -> RpFilter {
        self.answers(ifindex).settings.rp_filter
    }

    /// The IPsec policies, in the order in which Linux tries those of one direction.
    pub fn policies(&self) -> &[IpsecPolicy] {
        &self.facts.policies
    }
}
