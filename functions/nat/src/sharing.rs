//! Divides the ports of an address that is both in a pool and the host's.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, SocketAddrV4};
use std::ops::RangeInclusive;

use anyhow::Result;
use tracing::{info, warn};
use twinpath_core::function::Functions;
use twinpath_host::ports::{self, Ports, RESERVED, between, ends, flat, give_back};
use twinpath_host::undo_log::{Change, UndoEntry};
use twinpath_host::{Links, Routes};
use twinpath_rules::rule::TCP;

use crate::function::nats;
use crate::tables::{Forward, HOST_ADDRESSES, Nat};

/// NAT reserves no ephemeral ports if that would leave the host fewer than this.
const LEFT_TO_THE_HOST: usize = 1024;

/// What the division follows from, beside the settings.
#[derive(Default, PartialEq)]
struct Host {
    addresses: BTreeSet<Ipv4Addr>,
    ephemeral: Vec<RangeInclusive<u16>>,
    reserved: Vec<RangeInclusive<u16>>,
}

/// Keeps every NAT off the host's ports, and the host off NAT's. Dropping it gives them back.
#[derive(Default)]
pub(crate) struct Sharing {
    host: Host,
    /// Ports that NAT wants, on which a socket has been seen. Its server may only be restarting,
    /// so they stay the host's.
    bound: Ports,
    wanted: Ports,
    /// What this has added to the reserved ports.
    added: Ports,
    undo_entry: Option<UndoEntry>,
    /// The forwards that take packets from a server of the host.
    usurpers: Vec<Forward>,
    warnings: Vec<String>,
}

fn addresses(nats: &[&Nat], links: &Links, routes: &Routes) -> BTreeSet<Ipv4Addr> {
    let own = links.iter().flat_map(|link| &link.addresses);
    let own = own.filter_map(|own| match own.net.addr() {
        IpAddr::V4(address) => Some(address),
        IpAddr::V6(_) => None,
    });
    let own: BTreeSet<_> = own.collect();
    // A route of the type `local` gives the host a whole prefix.
    let local = Vec::from_iter(routes.local().filter(|it| it.prefix_len() < 32));
    let is_local = |ip: Ipv4Addr| local.iter().any(|it| it.contains(&IpAddr::V4(ip)));
    let pool = nats.iter().flat_map(|nat| &nat.settings().addresses);
    let shared = pool.filter(|&&ip| own.contains(&ip) || is_local(ip));
    let all = shared.chain(&own).take(HOST_ADDRESSES as usize / 2);
    all.copied().collect()
}

fn usurpers(nats: &[&Nat], addresses: &BTreeSet<Ipv4Addr>) -> Result<Vec<Forward>> {
    let forwards = nats.iter().flat_map(|nat| &nat.settings().forwards);
    let shared = forwards.filter(|it| addresses.contains(it.outside.ip()));
    let mut usurpers: Vec<_> = shared.copied().collect();
    if !usurpers.is_empty() {
        let listeners = ports::listeners()?;
        usurpers.retain(|it| {
            let anywhere = SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, it.outside.port());
            listeners.contains(&(it.protocol, it.outside))
                || listeners.contains(&(it.protocol, anywhere))
        });
    }
    Ok(usurpers)
}

fn undo_entry(added: &Ports) -> Option<UndoEntry> {
    (!added.is_empty()).then(|| UndoEntry::new(Change::ReservedPorts(ends(added))))
}

impl Sharing {
    /// With the ports that earlier processes have left reserved.
    pub fn inherited() -> Self {
        let inherited = UndoEntry::of_inherited_ports();
        let mut sharing = Self::default();
        sharing.added = inherited.iter().flat_map(|(_, it)| between(it)).collect();
        sharing.undo_entry = undo_entry(&sharing.added);
        sharing
    }

    /// Tells NATs that have just been compiled about the host, before they see a packet.
    pub fn start(&mut self, functions: &Functions, links: &Links, routes: &Routes) -> Result<()> {
        let nats: Vec<_> = nats(functions).collect();
        self.divide(&nats, addresses(&nats, links, routes))
    }

    /// Follows the host's changes. For once a second.
    pub fn follow(&mut self, functions: &Functions, links: &Links, routes: &Routes) -> Result<()> {
        let nats: Vec<_> = nats(functions).collect();
        if nats.is_empty() && self.added.is_empty() {
            return Ok(());
        }
        let addresses = addresses(&nats, links, routes);
        let mut changed =
            addresses != self.host.addresses || usurpers(&nats, &addresses)? != self.usurpers;
        if !self.wanted.is_empty() {
            let bound = &ports::bound(false)? & &self.wanted;
            changed |= !bound.is_subset(&self.bound)
                || ports::ephemeral()? != self.host.ephemeral
                || ports::reserved()? != self.host.reserved;
        }
        if changed {
            let known = self.warnings.clone();
            self.divide(&nats, addresses)?;
            let new = self.warnings.iter().filter(|it| !known.contains(it));
            new.for_each(|warning| warn!("{warning}"));
        }
        Ok(())
    }

    /// What keeps a NAT from ports that it is meant to have, or the host from its own.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    fn divide(&mut self, nats: &[&Nat], addresses: BTreeSet<Ipv4Addr>) -> Result<()> {
        self.warnings.clear();
        self.usurpers = usurpers(nats, &addresses)?;
        self.warnings.extend(self.usurpers.iter().map(|it| {
            let protocol = if it.protocol == TCP { "TCP" } else { "UDP" };
            format!(
                "this host listens on {protocol} {}, but the forward sends those packets to {}, \
                 even of open connections; to reach the host there, forward another port",
                it.outside, it.inside
            )
        }));
        let (mut wanted, mut forwarded) = (Ports::new(), Ports::new());
        for settings in nats.iter().map(|nat| nat.settings()) {
            if settings.addresses.iter().any(|ip| addresses.contains(ip)) {
                wanted.extend(settings.shared_ports());
            }
            let forwards = settings.forwards.iter().map(|forward| forward.outside);
            let forwards = forwards.filter(|outside| addresses.contains(outside.ip()));
            forwarded.extend(forwards.map(|outside| outside.port()));
        }
        let mut withheld = Ports::new();
        if !wanted.is_empty() || !self.added.is_empty() {
            let before = self.added.clone();
            withheld = self.reserve(&(&wanted | &forwarded))?;
            // Only now does Linux choose no more of them.
            let bound = ports::bound(self.added != before || wanted != self.wanted)?;
            self.bound.extend(&bound & &wanted);
            withheld.extend(&self.bound);
        }
        for nat in nats {
            let spare = &nat.settings().shared_ports() - &withheld;
            let mut pool = nat.settings().addresses.iter();
            if let Some(address) = pool.find(|ip| spare.is_empty() && addresses.contains(ip)) {
                self.warnings.push(format!(
                    "the host leaves NAT no port of {address}, so new flows are dropped; \
                     set `ports` to a range that the host neither uses nor has reserved"
                ));
            }
            nat.set_host(&addresses, &spare);
        }
        (self.host.addresses, self.wanted) = (addresses, wanted);
        Ok(())
    }

    /// Keeps Linux from choosing any of `wanted`. Gives the ports that stay the host's.
    fn reserve(&mut self, wanted: &Ports) -> Result<Ports> {
        self.host.ephemeral = ports::ephemeral()?;
        let ephemeral = flat(&self.host.ephemeral);
        let reserved = flat(&ports::reserved()?);
        let theirs = &reserved - &self.added;
        let contested = wanted & &ephemeral;
        let mut adding = &contested - &theirs;
        // If all are reserved, that was done for NAT: by hand, or by an instance with no undo log.
        let mut withheld = match adding.is_empty() {
            true => &theirs - &contested,
            false => theirs.clone(),
        };
        let left = (&(&ephemeral - &theirs) - &adding).len();
        let mut refusal = (left < LEFT_TO_THE_HOST && !adding.is_empty()).then(|| {
            adding.clear();
            format!("without them the host would have {left} left; narrow `ports`")
        });
        let all = &theirs | &adding;
        if all != reserved {
            let (old, new) = (ports::list(&reserved), ports::list(&all));
            self.undo_entry = undo_entry(&(&self.added | &adding));
            match ports::set_reserved(&all) {
                Ok(()) => info!("changed {RESERVED} from `{old}` to `{new}`"),
                Err(error) => {
                    adding = &self.added & &reserved;
                    refusal = Some(format!("{error}; run `sysctl -w {RESERVED}={new}`"));
                }
            }
        }
        self.undo_entry = undo_entry(&adding);
        self.added = adding;
        if let Some(refusal) = refusal {
            withheld.extend(&contested - &self.added);
            self.warnings.push(format!(
                "NAT does not take the ephemeral ports {}, as it cannot reserve them: {refusal}",
                ports::list(&(&contested - &self.added))
            ));
        }
        self.host.reserved = ports::reserved()?;
        Ok(withheld)
    }
}

impl Drop for Sharing {
    fn drop(&mut self) {
        if let Some(undo_entry) = self.undo_entry.take() {
            undo_entry
                .settle(|| give_back(&ends(&self.added)).unwrap_or_else(|it| warn!("{it:#}")));
        }
    }
}
