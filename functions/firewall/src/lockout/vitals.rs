//! Works out which packets the host and its operator depend on, and which firewalls they meet.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use anyhow::Result;
use twinpath_core::claims::{Mode, Packets};
use twinpath_core::control::Ssh;
use twinpath_core::function::Functions;
use twinpath_core::host::Host;
use twinpath_core::manager::Running;
use twinpath_core::probe::Tuple;
use twinpath_host::{Family, Link, Target};
use twinpath_rules::rule::{Action, Rule, TCP};
use twinpath_rules::set::Origins;

use super::routers::{self, BGP_PORT, VRRP};
use super::{Vital, Who, warnings};
use crate::function::Loaded;
use crate::tables;

/// The first of the dynamic ports.
const CLIENT_PORT: u16 = 49152;

fn or_apology(warnings: Result<Vec<String>>) -> Vec<String> {
    let apology = |cause| {
        vec![format!(
            "cannot tell whether the rules lock anybody out: {cause:#}"
        )]
    };
    warnings.unwrap_or_else(apology)
}

fn ifindexes(target: Option<&&Target>) -> Vec<u32> {
    match target {
        Some(Target::Via(hops)) => hops.iter().map(|hop| hop.ifindex).collect(),
        _ => Vec::new(),
    }
}

struct Scene<'a> {
    host: &'a Host<'a>,
    functions: &'a Functions,
}

impl<'a> Scene<'a> {
    fn of(now: &'a Running) -> Self {
        Self {
            host: &now.host,
            functions: now.functions,
        }
    }

    /// The firewalls that see what arrives at these links: all, or those before any balancer.
    fn firewalls_at(&self, ifindexes: &[u32], all: bool) -> Vec<String> {
        let links = ifindexes.iter().filter_map(|&it| self.host.links.get(it));
        let chains = links.flat_map(|link| self.host.chains_at(link));
        let balances = |name: &String| !self.functions.get(name).claims.services().is_empty();
        let met = chains.flat_map(|chain| chain.iter().take_while(|it| all || !balances(it)));
        let firewalls = met.filter(|it| self.functions.get(it).downcast::<Loaded>().is_some());
        firewalls.cloned().collect()
    }

    fn link_with(&self, address: IpAddr) -> Option<&Link> {
        let mut links = self.host.links.iter();
        links.find(|link| link.addresses.iter().any(|it| it.net.addr() == address))
    }

    /// What `client` sends on a TCP connection to the host.
    fn connection(&self, who: Who, client: SocketAddr, server: SocketAddr) -> Option<Vital> {
        // The instance may be in another namespace than the login.
        let own = self.link_with(server.ip())?;
        let routed = self.host.targets(&BTreeSet::from([client.ip()]));
        let arrivals = match routed.get(&client.ip()) {
            Some(Target::Local) => return None,
            target @ Some(Target::Via(_)) => ifindexes(target),
            _ => vec![own.ifindex],
        };
        Some(Vital {
            who,
            packet: Tuple {
                protocol: TCP,
                source: client,
                destination: server,
            },
            firewalls: self.firewalls_at(&arrivals, true),
        })
    }

    /// An advertisement from another router of `link`. No socket names that one, so it is a
    /// neighbour that a rule lets in, or else any.
    fn advertisement(&self, link: &Link, to: IpAddr) -> Option<Vital> {
        let (firewalls, destination) = (self.firewalls_at(&[link.ifindex], true), (to, 0).into());
        let lower = link.lower.and_then(|it| self.host.links.get(it));
        let addresses = link
            .addresses
            .iter()
            .chain(lower.iter().flat_map(|it| &it.addresses));
        let nets = Vec::from_iter(addresses.map(|it| it.net).filter(|net| match net.addr() {
            IpAddr::V4(_) => to.is_ipv4(),
            IpAddr::V6(own) => to.is_ipv6() && (own.is_unicast_link_local() || !to.is_multicast()),
        }));
        let allowed = firewalls
            .iter()
            .map(|name| self.functions.get(name).claims.allow_set());
        let invited = allowed.map(|it| it.senders(Packets::to(VRRP, destination)));
        let any = nets.iter().filter_map(|net| net.hosts().next_back());
        let peer =
            (invited.flatten().chain(any)).find(|it| nets.iter().any(|net| net.contains(it)))?;
        Some(Vital {
            who: Who::Vrrp,
            packet: Tuple {
                protocol: VRRP,
                source: (peer, 0).into(),
                destination,
            },
            firewalls,
        })
    }

    /// What the host's routing daemons must hear.
    fn routers(&self) -> Vec<Vital> {
        if self.functions.of::<Loaded>().next().is_none() {
            return Vec::new();
        }
        let groups = routers::vrrp_groups();
        let is_unicast = |own: &IpAddr| groups.iter().all(|it| it.1.is_ipv4() != own.is_ipv4());
        let unicast = routers::vrrp_addresses().filter(is_unicast);
        let unicast = unicast.filter_map(|own| Some((self.link_with(own)?.ifindex, own)));
        let vrrp = BTreeSet::from_iter(unicast.chain(groups.iter().copied())).into_iter();
        let vrrp = vrrp.filter_map(|(at, to)| self.advertisement(self.host.links.get(at)?, to));
        let bgp = routers::bgp_sessions().filter_map(|(local, remote)| {
            let calls = remote.port() == BGP_PORT;
            self.connection(Who::Bgp { calls }, remote, local)
        });
        vrrp.chain(bgp).collect()
    }

    fn gateways_and_backends(&self) -> Vec<Vital> {
        let links = self.host.links;
        let host = |ifindex, peer: IpAddr| links.icmp_source(ifindex, Family::of(peer));
        let gateways = self.host.gateways.iter().filter_map(|&(ifindex, gateway)| {
            Some(Vital {
                who: Who::Gateway,
                packet: Vital::from_gateway(gateway, host(ifindex, gateway)?),
                firewalls: self.firewalls_at(&[ifindex], true),
            })
        });

        // Under direct return only the replies to probes come this way. Those are not translated.
        let services = self.functions.claims().flat_map(|it| it.services());
        let services = services.filter(|it| it.mode != Mode::Dsr || !it.probed.is_empty());
        let backends = BTreeSet::from_iter(services.flat_map(|service| {
            let (protocol, probed) = (service.protocol, !service.probed.is_empty());
            (service.backends.iter()).map(move |&it| (it, protocol, probed))
        }));
        let routed = self
            .host
            .targets(&backends.iter().map(|it| it.0.ip()).collect());
        let backends = backends
            .into_iter()
            .filter_map(|(source, protocol, probed)| {
                let arrivals = ifindexes(routed.get(&source.ip()));
                let destination =
                    SocketAddr::new(host(*arrivals.first()?, source.ip())?, CLIENT_PORT);
                Some(Vital {
                    who: Who::Backend,
                    packet: Tuple {
                        protocol,
                        source,
                        destination,
                    },
                    firewalls: self.firewalls_at(&arrivals, probed),
                })
            });
        gateways.chain(backends).collect()
    }
}

#[derive(Default)]
pub struct Lockout {
    /// The gateways and backends, as of the last second.
    known: Option<Vec<Vital>>,
}

impl Lockout {
    pub fn forget(&mut self) {
        self.known = None;
    }

    /// Those from the senders that `may_concern`.
    fn vitals(
        &mut self,
        scene: &Scene,
        ssh: Option<Ssh>,
        may_concern: impl Fn(IpAddr) -> bool,
    ) -> Vec<Vital> {
        let others = self
            .known
            .get_or_insert_with(|| scene.gateways_and_backends());
        let others = others
            .iter()
            .filter(|it| may_concern(it.packet.source.ip()));
        let ssh = ssh.filter(|it| may_concern(it.client.ip()));
        let caller = ssh.and_then(|it| scene.connection(Who::Caller, it.client, it.server));
        caller.into_iter().chain(others.cloned()).collect()
    }

    /// Warnings about all rules.
    pub fn by_all(&mut self, now: &Running, ssh: Option<Ssh>) -> Vec<String> {
        let scene = Scene::of(now);
        let mut vitals = self.vitals(&scene, ssh, |_| true);
        vitals.extend(scene.routers());
        // Only so many are tried.
        vitals.sort_by_key(|it| matches!(it.who, Who::Gateway | Who::Backend));
        let firewalls = now.functions.of::<Loaded>();
        let each = firewalls
            .map(|(name, it)| warnings(now.dataplane, (name, &it.rules, &it.origins), &vitals));
        each.flat_map(or_apology).collect()
    }

    /// Warnings about `rules`, which have just been added. The file's rules, of which there may be
    /// millions, come after them and are left out.
    pub fn by_added(
        &mut self,
        now: &Running,
        name: &String,
        rules: &[Rule],
        ssh: Option<Ssh>,
    ) -> Vec<String> {
        let drops = rules.iter().filter(|it| it.action == Action::Drop);
        let names = |ip| (drops.clone()).any(|it| it.from.net.is_none_or(|net| net.contains(&ip)));
        let vitals = self.vitals(&Scene::of(now), ssh, names);
        let running = now.functions.get(name).downcast::<Loaded>();
        let Some(running) = running.filter(|_| !vitals.is_empty()) else {
            return Vec::new();
        };
        let judge = || {
            let (dataplane, added) = (now.dataplane, running.rules.added());
            let alone = tables::compile_behind(dataplane, Action::Allow, &[], None, added)?;
            warnings(dataplane, (name, &alone, &Origins::default()), &vitals)
        };
        or_apology(judge())
    }
}
