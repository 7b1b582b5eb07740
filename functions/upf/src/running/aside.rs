//! When the UPF steps aside: it then leaves its packets to Linux, which brings them to the slow
//! path. So the host's rules see subscribers' packets unwrapped, and the tunnels as the host's own.
//!
//! An egress stage that heeds a filter drops what the UPF has wrapped. So the UPF steps aside before
//! that stage hears of a filter, and returns only after the stage has been replaced.

use std::net::IpAddr;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use ipnet::IpNet;
use twinpath_core::claims::covers_tunnels;
use twinpath_core::config::{Config, HostFilterMode};
use twinpath_core::host::Host;
use twinpath_datapath::Array;
use twinpath_host::Family;
use twinpath_host::filters::{
    Answers, Direction, FAMILIES, Facts, HostFilters, IpsecPolicy, Listener,
};

use crate::config::{self, UPF};

/// Why it does.
#[derive(Clone, PartialEq, Eq)]
pub(super) enum Reason {
    /// Those are reported with the ports.
    Filters,
    /// The policy's name.
    Ipsec(String),
}

/// Where the host's rules could meet the UPF's packets.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Exposure {
    n3: Vec<IpAddr>,
    subscribers: Vec<IpNet>,
    /// Those with `upf`.
    interfaces: Vec<u32>,
    /// What arrives there.
    arriving: Vec<Family>,
    /// What Linux would have to forward from there.
    pooled: Vec<Family>,
    /// The ways to gateways. The fast path cannot give Linux a packet for one.
    exits: Vec<(u32, Family)>,
}

fn covers(policy: &IpsecPolicy, subscribers: IpNet) -> bool {
    let overlaps = |net: IpNet| net.contains(&subscribers) || subscribers.contains(&net);
    policy.direction != Direction::In && (overlaps(policy.source) || overlaps(policy.destination))
}

impl Exposure {
    /// `strays` are the subscribers that are in no pool.
    pub fn of(upf: &config::Upf, config: &Config, host: &Host, strays: Vec<IpNet>) -> Self {
        let to_ipsec = Self {
            n3: upf.n3.clone(),
            subscribers: upf.pools().chain(strays).collect(),
            ..Self::default()
        };
        if config.dataplane.host_filters != HostFilterMode::Linux {
            return to_ipsec;
        }
        let ports = config.interfaces.iter().filter(|it| it.has(UPF));
        let arrives = |it: &Family| upf.tunnels().speak(*it) || upf.pools().count() == 0;
        let exits = |gateway| (host.exits_to(gateway)).map(move |it| (it, Family::of(gateway)));
        Self {
            interfaces: Vec::from_iter(ports.filter_map(|it| Some(host.link_of(it)?.ifindex))),
            arriving: FAMILIES.into_iter().filter(arrives).collect(),
            pooled: upf.pools().map(|it| Family::of(it.addr())).collect(),
            exits: upf.gateways().into_iter().flat_map(exits).collect(),
            ..to_ipsec
        }
    }

    pub fn reason(&self, filters: &HostFilters) -> Option<Reason> {
        self.judge(filters.policies(), |it| Some(filters.answers(it)))
    }

    fn judge(
        &self,
        policies: &[IpsecPolicy],
        answers: impl Fn(u32) -> Option<Answers>,
    ) -> Option<Reason> {
        let policy = policies.iter().filter(|it| it.protects).find(|policy| {
            covers_tunnels(policy, &self.n3)
                || self.subscribers.iter().any(|&it| covers(policy, it))
        });
        if let Some(policy) = policy {
            return Some(Reason::Ipsec(policy.name.clone()));
        }
        let arriving = (self.interfaces.iter().filter_map(|&it| answers(it))).any(|port| {
            port.tunnels
                || self.arriving.iter().any(|&it| port.arriving[it as usize])
                || (self.pooled.iter()).any(|&it| !port.settings.forwards[it as usize])
        });
        let leaving = (self.exits.iter())
            .any(|&(exit, family)| answers(exit).is_some_and(|it| it.leaving[family as usize]));
        (arriving || leaving).then_some(Reason::Filters)
    }
}

/// Works the flag that the running chains read.
pub(super) struct Switch {
    flag: Array,
    heard: Mutex<Heard>,
}

struct Heard {
    exposure: Exposure,
    facts: Arc<Facts>,
    /// Since the last [`Switch::follow`].
    has_had_reason: bool,
}

impl Switch {
    /// Listeners hear in the order in which they came, and each egress stage's comes later.
    pub fn start(flag: Array, filters: &HostFilters) -> Arc<Self> {
        let heard = Mutex::new(Heard {
            exposure: Exposure::default(),
            facts: filters.facts().clone(),
            has_had_reason: false,
        });
        let switch = Arc::new(Self { flag, heard });
        filters.publisher().subscribe(switch.clone());
        switch
    }

    /// `has_reason` is what the control thread has found, from facts that may be older.
    pub fn follow(&self, exposure: &Exposure, has_reason: bool) {
        let heard = &mut self.heard.lock().unwrap();
        (heard.exposure, heard.has_had_reason) = (exposure.clone(), has_reason);
        self.step_aside_if_due(heard);
    }

    fn step_aside_if_due(&self, heard: &mut Heard) {
        let (facts, exposure) = (&heard.facts, &heard.exposure);
        heard.has_had_reason |= (exposure.judge(&facts.policies, |it| facts.answers(it))).is_some();
        if heard.has_had_reason {
            self.flag.words()[0].store(1, Ordering::SeqCst);
        }
    }

    /// For once a new egress stage has the packets.
    pub fn return_if_due(&self) {
        let heard = self.heard.lock().unwrap();
        self.flag.words()[0].store(heard.has_had_reason.into(), Ordering::SeqCst);
    }

    pub fn is_aside(&self) -> bool {
        self.flag.words()[0].load(Ordering::SeqCst) != 0
    }
}

impl Listener for Switch {
    fn hear(&self, facts: &Arc<Facts>) {
        let heard = &mut self.heard.lock().unwrap();
        heard.facts = facts.clone();
        self.step_aside_if_due(heard);
    }
}
