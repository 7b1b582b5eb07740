//! Gives each change of the routes to the egress stages, as soon as the mirror has heard it.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, Weak};

use anyhow::Result;
use ipnet::IpNet;
use twinpath_datapath::egress::{self, Fib, Hop};
use twinpath_datapath::trie::MAX_PREFIXES;
use twinpath_linux::{Changes, MANY_ROUTES, Mirror, News, NextHop, Route, Routes, Target};

/// A stage takes in so many changes at once. More would hold the control thread up.
const MAX_CHANGES: usize = 8192;

pub(crate) struct Feed {
    pub mirror: Mirror,
    /// Linux routes, as the mirror may be wrong.
    is_behind: bool,
    /// The stage that runs, and those before and after it.
    followers: Vec<Weak<Mutex<Follower>>>,
}

impl Feed {
    pub(super) fn new(mirror: Mirror) -> Self {
        Self {
            mirror,
            is_behind: false,
            followers: Vec::new(),
        }
    }

    /// If a dump `is_near`, the stages keep their routes for the moment that it takes.
    pub fn update(&mut self, may_dump: bool, is_near: bool) -> Result<Changes> {
        self.followers.retain(|it| it.strong_count() > 0);
        let followers = Vec::from_iter(self.followers.iter().filter_map(Weak::upgrade));
        let tell = |news: News| (followers.iter()).for_each(|it| it.lock().unwrap().hear(news));
        let changes = self.mirror.update_with(may_dump, |mut news| {
            news.is_behind &= self.is_behind || !is_near;
            self.is_behind = news.is_behind;
            tell(news);
        });
        self.is_behind |= changes.is_err();
        changes.inspect_err(|_| tell(self.news()))
    }

    fn news(&self) -> News<'_> {
        News {
            routes: self.mirror.routes(),
            changed: &[],
            is_behind: self.is_behind,
            has_policy: !self.mirror.policy().is_empty(),
        }
    }

    /// For a stage that is to be made of the routes as they are now.
    pub(super) fn subscribe(&mut self, outlook: Outlook) -> Arc<Mutex<Follower>> {
        let mut follower = Follower {
            outlook: outlook.into(),
            routes: Routes::default(),
            changed: Vec::new(),
            is_behind: false,
            has_policy: false,
            essential: Vec::new(),
            fib: None,
        };
        follower.hear(self.news());
        let follower = Arc::new(Mutex::new(follower));
        self.followers.push(Arc::downgrade(&follower));
        follower
    }
}

/// How a stage sees the routes.
pub(super) struct Outlook {
    /// By device: its MTU, and its port if the fast path sends by it.
    pub devices: HashMap<u32, (u32, Option<u16>)>,
    /// Those of tunnels.
    pub gateways: Vec<IpAddr>,
    /// Linux routes while the host has policy rules.
    pub heeds_policy: bool,
    /// Some function does. If none does, a large table is not copied for the packets.
    pub forwards: bool,
}

impl Outlook {
    pub fn route(&self, route: Route) -> (IpNet, egress::Target) {
        let hop = |hop: &NextHop| {
            let &(mtu, port) = self.devices.get(&hop.ifindex)?;
            Some(Hop {
                ifindex: hop.ifindex,
                port,
                gateway: hop.gateway,
                mtu: hop.mtu.map_or(mtu, |own| own.min(mtu)),
                weight: hop.weight,
            })
        };
        let target = match route.target {
            Target::Local => egress::Target::Local,
            Target::Linux => egress::Target::Linux,
            Target::Via(hops) => {
                let hops = hops.iter().map(hop).collect::<Option<_>>();
                hops.map_or(egress::Target::Linux, egress::Target::Via)
            }
        };
        (route.prefix, target)
    }

    /// As [`Fib`] means it.
    pub fn essential(&self, routes: &Routes) -> Vec<(IpNet, egress::Target)> {
        let to_gateways = self.gateways.iter().filter_map(|&gateway| {
            let (_, target) = self.route(routes.route_to(gateway.into())?);
            Some((gateway.into(), target))
        });
        let local = routes.local().map(|it| (it, egress::Target::Local));
        local.chain(to_gateways).collect()
    }
}

/// Keeps one stage's routes up to date, until it is dropped.
pub(crate) struct Follower {
    pub(super) outlook: Arc<Outlook>,
    pub(super) routes: Routes,
    /// What `fib` has yet to take in.
    changed: Vec<IpNet>,
    is_behind: bool,
    has_policy: bool,
    /// As `fib` has them.
    essential: Vec<(IpNet, egress::Target)>,
    /// `None` while the stage is being made.
    fib: Option<Fib>,
}

impl Follower {
    /// Whether a stage that was made now would have all routes.
    pub(super) fn could_route(&self) -> bool {
        let most = if self.outlook.forwards {
            MAX_PREFIXES
        } else {
            MANY_ROUTES
        };
        !(self.outlook.heeds_policy && self.has_policy) && self.routes.count() <= most
    }

    pub(super) fn wants_a_successor(&self) -> bool {
        (self.fib.as_ref()).is_some_and(|it| it.is_worn() || (!it.is_whole() && self.could_route()))
    }

    /// Brings the stage up to date, before it has packets.
    pub(super) fn start(&mut self, fib: Fib, essential: Vec<(IpNet, egress::Target)>) {
        (self.fib, self.essential) = (Some(fib), essential);
        self.catch_up();
    }

    fn hear(&mut self, news: News) {
        let room = (MAX_CHANGES + 1).saturating_sub(self.changed.len());
        self.changed.extend(news.changed.iter().take(room));
        self.routes = news.routes.clone();
        (self.is_behind, self.has_policy) = (news.is_behind, news.has_policy);
        self.catch_up();
    }

    fn catch_up(&mut self) {
        let is_trusted = !self.is_behind && self.could_route();
        let (outlook, routes) = (&*self.outlook, &self.routes);
        let Some(fib) = &mut self.fib else { return };
        let changed = std::mem::take(&mut self.changed);
        let is_essential = |prefix: &IpNet| {
            routes.may_be_local(*prefix)
                || self.essential.iter().any(|it| prefix.contains(&it.0))
                || outlook.gateways.iter().any(|it| prefix.contains(it))
        };
        if changed.len() > MAX_CHANGES || changed.iter().any(is_essential) {
            let essential = outlook.essential(routes);
            if essential != self.essential {
                fib.set_essential(&essential);
                self.essential = essential;
            }
        }
        if changed.len() > MAX_CHANGES || (!outlook.forwards && routes.count() > MANY_ROUTES) {
            fib.give_up();
        }
        for prefix in changed {
            fib.change(prefix, |it| {
                routes.overlapping(it).map(|it| outlook.route(it))
            });
        }
        fib.show(is_trusted);
    }
}
