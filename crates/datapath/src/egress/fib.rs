//! The routes of an egress stage, which change while packets go by them.
//!
//! Beside all routes, it holds the essential ones: to the host's own addresses, which subscribers
//! are kept from, and to gateways that Linux would not send to. Those stand in whenever the rest
//! cannot be trusted, and Linux routes everything else.

use std::collections::HashMap;
use std::iter::repeat_n;

use bytemuck::Zeroable;
use ipnet::IpNet;

use super::{Device, EgressPort, Hop, Host, Neighbours, RpFilter, Target};
use crate::flow::family;
use crate::layout::{self, egress_hop, egress_settings, tp_addr, tp_address_filter};
use crate::trie::live::{LiveTrie, Roots};
use crate::{Array, Dataplane, FunctionInstance, Result, raw_addr, trie};

/// The finest share of a multipath route's flows that a hop can get is one in this many.
const MAX_ROW: u64 = layout::EGRESS_MAX_ROW as u64;
const MIN_SPARE_HOPS: usize = 2048;

pub struct Fib {
    instance: FunctionInstance,
    trie: LiveTrie,
    hops: Hops,
    hop_array: Array,
    /// How many of `hops` that has.
    hops_written: usize,
    essential: Roots,
    /// The trie has every route.
    is_whole: bool,
    /// The stage's settings, which cannot change, know the host's IPv4 addresses by this.
    own: tp_address_filter,
    is_outdated: bool,
    /// The devices whose loose reverse-path filter is off, while every source has a route.
    idle_filters: Vec<u32>,
}

impl Fib {
    /// Makes an egress stage. Without `all`, or with more than a trie holds, Linux routes.
    pub fn new(
        dataplane: &Dataplane,
        neighbours: &Neighbours,
        (ports, host): (&[EgressPort], &Host),
        essential: &[(IpNet, Target)],
        all: Option<impl Iterator<Item = (IpNet, Target)>>,
    ) -> Result<Self> {
        let mut hops = Hops::new(ports, host);
        let (mut is_whole, mut has_default, mut has_holes) = (all.is_some(), false, false);
        let (few, mut all) = (hops.essential(essential), all.into_iter().flatten());
        let prefixes = all.by_ref().take(trie::MAX_PREFIXES).map(|(net, target)| {
            has_default |= has_ipv4_hosts(&net) && net.prefix_len() == 0;
            has_holes |= has_ipv4_hosts(&net) && target == Target::Linux;
            (net, hops.value(target))
        });
        let (trie, roots) = LiveTrie::new(dataplane, prefixes, few)?;
        is_whole &= all.next().is_none();
        let has_all_sources = is_whole && has_default && !has_holes;

        let hops_written = hops.all.len();
        let mut hop_array = dataplane.array::<egress_hop>(2 * hops_written + MIN_SPARE_HOPS)?;
        hop_array[..hops_written].copy_from_slice(&hops.all);
        let (hop_array, own) = (hop_array.share(), own_addresses(essential));
        let settings = egress_settings {
            own,
            tun_ifindex: host.tun.unwrap_or(0).into(),
            ..Zeroable::zeroed()
        };
        let routes = super::Routes {
            trie: trie.array.clone(),
            hops: hop_array.clone(),
            has_all_sources,
        };
        let devices = ports.iter().map(|it| &it.device);
        let devices = devices.chain(host.uppers.iter().map(|it| &it.device));
        let idle = devices.filter(|it| has_all_sources && it.rp_filter == RpFilter::Loose);
        let fib = Self {
            instance: super::assemble(dataplane, settings, neighbours, ports, host, routes)?,
            trie,
            hops,
            hop_array,
            hops_written,
            essential: roots,
            is_whole,
            own,
            is_outdated: false,
            idle_filters: idle.map(|it| it.ifindex).collect(),
        };
        fib.show(true);
        Ok(fib)
    }

    pub fn instance(&self) -> &FunctionInstance {
        &self.instance
    }

    /// Whether it has every route.
    pub fn is_whole(&self) -> bool {
        self.is_whole
    }

    /// Whether a new stage is due, although this one still routes rightly.
    pub fn is_worn(&self) -> bool {
        self.is_outdated
            || self.trie.is_worn()
            || self.hops_written > self.hop_array.count() / 4 * 3
    }

    /// Has packets go by `all` routes, if it has them, or else by the essential ones. Call it after
    /// changes too.
    pub fn show(&self, all: bool) {
        (self.trie).show((!all || !self.is_whole).then_some(self.essential));
    }

    /// Takes in the routes within `prefix`. `overlapping` gives those that hold a prefix or lie in
    /// it. If that is too much, it [gives up](Self::give_up).
    pub fn change<I: Iterator<Item = (IpNet, Target)>>(
        &mut self,
        prefix: IpNet,
        overlapping: impl Fn(IpNet) -> I,
    ) {
        if !self.is_whole {
            return;
        }
        let (mut has_room, mut is_covered, mut has_holes) = (true, false, false);
        let (hops, array, written) = (&mut self.hops, &self.hop_array, &mut self.hops_written);
        let value = |(net, target): (IpNet, Target)| {
            is_covered |= net.prefix_len() == 0;
            has_holes |= has_ipv4_hosts(&net) && target == Target::Linux;
            let value = hops.value(target);
            has_room &= hops.write(array, written);
            (
                net,
                if has_room {
                    value
                } else {
                    layout::EGRESS_UNKNOWN
                },
            )
        };
        if !(self.trie).change(prefix, |region| overlapping(region).map(value)) || !has_room {
            return self.give_up();
        }
        if has_ipv4_hosts(&prefix) && (has_holes || !is_covered) {
            let idle = std::mem::take(&mut self.idle_filters);
            let loose = |ifindex| layout::EGRESS_RP_LOOSE * u32::from(idle.contains(&ifindex));
            if !idle.is_empty() {
                super::add_flags(&self.instance, |ifindex| loose(ifindex) as u16);
            }
        }
    }

    /// Leaves all but the essential routes to Linux, for good.
    pub fn give_up(&mut self) {
        self.is_whole = false;
        self.show(false);
    }

    pub fn set_essential(&mut self, essential: &[(IpNet, Target)]) {
        let prefixes = self.hops.essential(essential);
        let has_room = self.hops.write(&self.hop_array, &mut self.hops_written);
        let roots = has_room.then(|| self.trie.add(prefixes)).flatten();
        self.essential = roots.unwrap_or(self.essential);
        self.is_outdated |= roots.is_none() || own_addresses(essential).word != self.own.word;
    }
}

fn own_addresses(essential: &[(IpNet, Target)]) -> tp_address_filter {
    let own = essential.iter().filter(|it| it.1 == Target::Local);
    tp_address_filter::of(own.map(|it| it.0).filter(has_ipv4_hosts))
}

/// Whether some address of a prefix could be the source of a forwarded IPv4 packet.
fn has_ipv4_hosts(net: &IpNet) -> bool {
    let IpNet::V4(net) = net else { return false };
    let [first, last] = [net.network(), net.broadcast()].map(|it| it.octets()[0]);
    (first..=last).any(|byte| !matches!(byte, 0 | 127 | 224..))
}

/// The rows of hops that routes have had.
struct Hops {
    all: Vec<egress_hop>,
    values: HashMap<Vec<Hop>, u32>,
    ports: Vec<EgressPort>,
    uppers: Vec<Device>,
    unhooked: Vec<u32>,
}

impl Hops {
    fn new(ports: &[EgressPort], host: &Host) -> Self {
        Self {
            all: Vec::new(),
            values: HashMap::new(),
            ports: ports.to_vec(),
            uppers: host.uppers.iter().map(|it| it.device).collect(),
            unhooked: host.unhooked.clone(),
        }
    }

    /// What the trie is to give for `target`.
    fn value(&mut self, target: Target) -> u32 {
        let ways = match target {
            Target::Local => return layout::EGRESS_LOCAL,
            Target::Linux => return layout::EGRESS_LINUX,
            Target::Via(ways) => ways,
        };
        let next = layout::EGRESS_FIRST_HOP + self.all.len() as u32;
        match self.values.get(&ways) {
            Some(&known) => known,
            None if next > trie::MAX_VALUE => layout::EGRESS_UNKNOWN,
            None => {
                self.all.extend(self.row(&ways));
                *self.values.entry(ways).or_insert(next)
            }
        }
    }

    fn essential(&mut self, routes: &[(IpNet, Target)]) -> Vec<(IpNet, u32)> {
        let rest = ["0.0.0.0/0", "::/0"].map(|it| it.parse().expect("a prefix"));
        let routes = (routes.iter()).map(|(net, target)| (*net, self.value(target.clone())));
        // Of equal prefixes the lower value counts, so `local default` would.
        (routes.chain(rest.map(|it| (it, layout::EGRESS_UNKNOWN)))).collect()
    }

    /// Gives `array` the hops after the first `written`. False if it has no room.
    fn write(&self, array: &Array, written: &mut usize) -> bool {
        let has_room = self.all.len() <= array.count();
        while has_room && *written < self.all.len() {
            array.write(*written, &self.all[*written]);
            *written += 1;
        }
        has_room
    }

    /// Each of `ways`, as often as its weight says.
    fn row(&self, ways: &[Hop]) -> Vec<egress_hop> {
        let total: u64 = ways.iter().map(|way| u64::from(way.weight)).sum();
        let copies = |way: &Hop| match ways.len() {
            1 => 1,
            _ => (u64::from(way.weight) * total.min(MAX_ROW) / total).max(1) as usize,
        };
        let length = ways.iter().map(copies).sum::<usize>() as u32;
        let mac = |way: &Hop| {
            let port = self.ports.get(usize::from(way.port?))?;
            let mut uppers = self.uppers.iter();
            let upper = uppers.find(|it| it.ifindex == way.ifindex && port.ifindex != way.ifindex);
            Some(upper.unwrap_or(&port.device).mac)
        };
        let raw = |way: &Hop| egress_hop {
            gateway: way.gateway.map_or(tp_addr::zeroed(), raw_addr),
            gateway_family: way.gateway.map_or(0, |gateway| family(gateway).into()),
            ifindex: way.ifindex,
            mtu: way.mtu,
            row: length,
            port: way.port.unwrap_or(layout::EGRESS_NO_PORT as u16),
            mac: bytemuck::cast(mac(way).unwrap_or_default()),
            lacks_hook: self.unhooked.contains(&way.ifindex).into(),
        };
        let rows = ways.iter().flat_map(|way| repeat_n(raw(way), copies(way)));
        rows.collect()
    }
}
