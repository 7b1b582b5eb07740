//! The TUN device, and the routes that the UPF keeps on the host.
//!
//! Each pool leads to the device, as does each subscriber outside the pools: the UPF may step aside
//! at any moment. Behind that route stands a blackhole, which outlives the process, so that a
//! subscriber's packet never takes the default route. Linux forwards the slow path's uplink, and so
//! a rule leads each network's to its gateway.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use anyhow::{Context, Result};
use ipnet::IpNet;
use tracing::{debug, info, warn};
use twinpath_host::undo_log::{Change, UndoEntry};
use twinpath_host::{Family, Links, Mark, OwnRoute, Target, Tun, everywhere, pool_error, sysctl};

use crate::config;
use crate::rules::NetworkIndex;

/// The subscribers that are in no pool, with their networks.
pub(super) type Strays = BTreeMap<IpNet, NetworkIndex>;

pub(super) struct Routes {
    pub tun: Tun,
    /// The device's, as the rules have it.
    name: String,
    mark: Mark,
    undo_entry: Option<UndoEntry>,
    /// As in [`Sides`](super::Sides).
    pub sources: Vec<IpAddr>,
    networks: Vec<config::Network>,
    strays: Strays,
    /// What could not be mended.
    pub failure: Option<String>,
}

/// Removes what a predecessor with a UPF has left, for an instance that has none.
pub(super) fn clear_inherited(instance: &str) -> Result<()> {
    let mark = Mark::of(instance);
    match UndoEntry::inherited(&Change::Routes(mark)) {
        Some(_note) => mark.retain(|_| false),
        None => Ok(()),
    }
}

impl Routes {
    /// Makes the device, which nothing leads to yet.
    pub fn new(instance: &str) -> Result<Self> {
        let (tun, mark) = (Tun::new("twinupf")?, Mark::of(instance));
        let change = Change::Routes(mark);
        Ok(Self {
            name: tun.name()?.unwrap_or_default(),
            undo_entry: Some(
                UndoEntry::inherited(&change).unwrap_or_else(|| UndoEntry::new(change)),
            ),
            tun,
            mark,
            sources: Vec::new(),
            networks: Vec::new(),
            strays: Strays::new(),
            failure: None,
        })
    }

    /// What goes with the route to a pool, or to a subscriber outside them.
    fn beside(&self, prefix: IpNet, network: NetworkIndex) -> Vec<OwnRoute> {
        let ipv4 = prefix.addr().is_ipv4();
        let settings = self.networks.get(usize::from(network));
        let mut gateways = settings.iter().flat_map(|it| &it.gateways);
        let mut routes = vec![OwnRoute::Blackhole(prefix, None)];
        if let Some(&gateway) = gateways.find(|it| it.is_ipv4() == ipv4) {
            routes.extend([
                OwnRoute::Blackhole(everywhere(ipv4), Some(network)),
                OwnRoute::Gateway(gateway, network),
                OwnRoute::Rule(prefix, self.name.clone(), network),
            ]);
        }
        routes
    }

    fn pools(&self) -> impl Iterator<Item = (IpNet, NetworkIndex)> {
        let networks = (0..).zip(&self.networks);
        networks.flat_map(|(at, it)| it.ue_pools.iter().map(move |&pool| (pool, at)))
    }

    /// True if any was missing.
    fn add_beside(&self, prefix: IpNet, network: NetworkIndex) -> Result<bool> {
        let mut added = false;
        for route in self.beside(prefix, network) {
            match (self.mark.install(&route), route) {
                (Ok(_), OwnRoute::Gateway(..)) => {}
                // Its link may be down. The blackhole stands in, and a warning tells.
                (Err(error), OwnRoute::Gateway(gateway, _)) => {
                    debug!("cannot route to the gateway {gateway}: {error}")
                }
                (new, _) => added |= new.with_context(|| format!("cannot route {prefix}"))?,
            }
        }
        Ok(added)
    }

    fn add_stray(&self, prefix: IpNet, network: NetworkIndex) -> Result<()> {
        self.tun.add_route(prefix).map_err(pool_error)?;
        self.add_beside(prefix, network).map(drop)
    }

    fn route_pools(&mut self, networks: &[config::Network], sources: &[IpAddr]) -> Result<()> {
        let pools = networks.iter().flat_map(|it| &it.ue_pools);
        self.tun
            .set_routes(&Vec::from_iter(pools.copied()), sources)
    }

    /// Leaves exactly the routes that these settings need.
    pub fn set(
        &mut self,
        networks: &[config::Network],
        sources: &[IpAddr],
        strays: &Strays,
    ) -> Result<()> {
        self.route_pools(networks, sources)?;
        (self.networks, self.sources) = (networks.into(), sources.into());
        let old = std::mem::replace(&mut self.strays, strays.clone());
        for &prefix in old.keys().filter(|it| !self.strays.contains_key(it)) {
            self.tun.remove_route(prefix)?;
        }
        let all = self.pools().chain(self.strays.clone());
        let wanted: BTreeSet<_> = all.flat_map(|it| self.beside(it.0, it.1)).collect();
        // A gateway's route keeps that to its successor out.
        self.mark.retain(|it| wanted.contains(it))?;
        self.pools()
            .try_for_each(|it| self.add_beside(it.0, it.1).map(drop))?;
        (self.strays.iter()).try_for_each(|(&prefix, &network)| self.add_stray(prefix, network))
    }

    /// `network` is `None` for a subscriber that has gone.
    pub fn follow_stray(&mut self, prefix: IpNet, network: Option<NetworkIndex>) -> Result<()> {
        if let Some(old) = self.strays.remove(&prefix) {
            let own =
                |it: &&OwnRoute| matches!(it, OwnRoute::Blackhole(_, None) | OwnRoute::Rule(..));
            let routes = self.beside(prefix, old);
            (routes.iter().filter(own)).try_for_each(|it| self.mark.remove(it))?;
            self.tun.remove_route(prefix)?;
        }
        let Some(network) = network else {
            return Ok(());
        };
        self.strays.insert(prefix, network);
        self.add_stray(prefix, network)
    }

    /// Says whether Linux forwards the IPv4 that comes from the device. A write to `ip_forward`
    /// undoes this. IPv6 has one switch for all devices.
    pub fn set_forwarding(&self, on: bool) {
        let (key, value) = (sysctl::key(Family::V4, &self.name, "forwarding"), on.into());
        if sysctl::read(&key).is_ok_and(|it| it != value) {
            if let Err(error) = sysctl::write(&key, value) {
                warn!("cannot set {key} to {value}, for the UPF's slow path: {error}");
            }
        }
    }

    /// Notes that the routes are not as they should be, until [`Self::mend`] succeeds.
    pub fn fail(&mut self, cause: &anyhow::Error) {
        let why = format!("{cause:#}");
        if self.failure.as_ref() != Some(&why) {
            warn!("the UPF's routes are not whole: {why}");
        }
        self.failure = Some(why);
    }

    /// Puts back what has been taken away. `host` is the mirror's view, which may be behind.
    pub fn mend(&mut self, host: Option<(&Links, &twinpath_host::Routes)>) {
        match self.try_mend(host) {
            Err(cause) => self.fail(&cause),
            Ok(()) if self.failure.take().is_some() => info!("the UPF's routes are whole again"),
            Ok(()) => {}
        }
    }

    fn try_mend(&mut self, host: Option<(&Links, &twinpath_host::Routes)>) -> Result<()> {
        let link = host.and_then(|(links, _)| links.get(self.tun.ifindex()));
        let mut name = self.tun.name()?;
        let harm = if name.is_none() {
            self.tun.renew()?;
            name = self.tun.name()?;
            Some("was deleted")
        } else if link.is_some_and(|it| !it.up) {
            self.tun.bring_up()?;
            Some("was set down")
        } else {
            None
        };
        let mut missing = self.tun.mend_routes().map_err(pool_error)?;
        let old = std::mem::replace(&mut self.name, name.unwrap_or_default());
        if missing || harm.is_some() || old != self.name || self.failure.is_some() {
            let (networks, strays) = (self.networks.clone(), self.strays.clone());
            self.set(&networks, &self.sources.clone(), &strays)?;
        }
        for (pool, network) in self.pools() {
            missing |= self.add_beside(pool, network)?;
        }
        if let Some((_, routes)) = host {
            for (&prefix, &network) in &self.strays {
                let route = routes.route_to(prefix).filter(|it| it.prefix == prefix);
                if !route.is_some_and(|it| matches!(it.target, Target::Via(_))) {
                    self.add_stray(prefix, network)?;
                }
            }
        }
        if let Some(harm) = harm.or(missing.then_some("has lost routes")) {
            warn!(
                "the UPF's device {} {harm}, and is mended",
                old.escape_debug()
            );
        }
        Ok(())
    }
}

impl Drop for Routes {
    fn drop(&mut self) {
        if let Some(undo_entry) = self.undo_entry.take() {
            self.mark.settle(undo_entry);
        }
    }
}
