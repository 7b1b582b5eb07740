//! The checks of one interface.

use std::os::unix::net::UnixDatagram;

use anyhow::Result;
use twinpath_datapath::kernel::{self, XdpFeatures};
use twinpath_host::{
    Family, Kernel, Link, LinkKind, Links, cpus, ethtool, shell_word, sysctl, veth_peer,
};
use twinpath_xsk::Interface;

use super::Level::{Note, Problem, Unknown, Warning};
use super::{InterfaceReport, Seen, named, ok};
use crate::{stacks, steering};

/// What Intel's drivers take with XDP, which is the least among the common ones.
const SAFE_MTU: u32 = 3046;
/// A page of 4 KiB, less XDP's headroom.
const MAX_MTU: u32 = 3840;
/// What XDP on a veth allows its peer, with such pages.
const MAX_PEER_MTU: u32 = 3506;

struct Subject<'a> {
    links: &'a Links,
    link: &'a Link,
    /// Its name, for a command.
    word: String,
    kernel: &'a Kernel,
    features: Option<XdpFeatures>,
    /// For ethtool's requests.
    socket: UnixDatagram,
}

pub(super) fn examine(links: &Links, link: &Link, kernel: &Kernel) -> Result<InterfaceReport> {
    let interface = Interface::by_name(&link.name).ok();
    let it = Subject {
        links,
        link,
        word: shell_word(&link.name),
        kernel,
        features: XdpFeatures::of(link.ifindex),
        socket: UnixDatagram::unbound()?,
    };
    let mut checks = vec![("link", it.link())];
    let beneath = stacks::beneath(links, link);
    checks.extend(beneath.as_ref().map(|found| ("ports", ports(found))));
    if let Some(Ok(_)) = beneath {
        // The rest is for those ports to answer.
        checks.extend([
            ("program", it.program()),
            ("forwarding_ipv4", it.forwarding(Family::V4)),
            ("forwarding_ipv6", it.forwarding(Family::V6)),
        ]);
    } else if link.ethernet {
        let allowed = cpus::allowed()?;
        let node = interface.as_ref().and_then(Interface::numa_node);
        let node = node.and_then(|node| Some((node, cpus::of_node(node).ok()?)));
        checks.extend([
            ("program", it.program()),
            ("native_xdp", it.native_xdp()),
            ("zero_copy", it.zero_copy()),
            ("mtu", it.mtu()),
            ("queues", it.queues(allowed.len() as u32)),
            ("steering", it.steering()),
            ("offloads", it.offloads()),
            ("numa", numa(node, &allowed)),
            ("forwarding_ipv4", it.forwarding(Family::V4)),
            ("forwarding_ipv6", it.forwarding(Family::V6)),
        ]);
        checks.extend(it.is_veth().then(|| ("veth_peer", it.veth_peer())));
    }
    Ok(InterfaceReport {
        name: link.name.clone(),
        driver: interface.and_then(|it| it.driver().map(str::to_owned)),
        findings: named(checks),
    })
}

impl Subject<'_> {
    fn is_veth(&self) -> bool {
        self.link.kind == LinkKind::Veth
    }

    fn link(&self) -> Seen {
        match self.link {
            Link {
                ethernet: false, ..
            } => Problem.with(
                "it is not an Ethernet interface",
                "name the port that its packets arrive at",
            ),
            Link { up: false, .. } => Warning.with(
                "it is down",
                format!("run `ip link set dev {} up`", self.word),
            ),
            Link { carrier: false, .. } => {
                Warning.with("it has no carrier", "see to its cable, and the other end")
            }
            _ => ok("up"),
        }
    }

    fn program(&self) -> Seen {
        let Some(id) = self.link.xdp_program else {
            return ok("no XDP program is attached");
        };
        match kernel::is_chain(id) {
            Some(true) => ok("a twinpath instance runs on it"),
            Some(false) => Problem.with(
                format!("another XDP program is attached (id {id})"),
                format!(
                    "stop what attached it, or run `ip link set dev {} xdp off`",
                    self.word
                ),
            ),
            None => Unknown.with(
                format!("an XDP program is attached (id {id}), which may be twinpath's"),
                "run this with sudo",
            ),
        }
    }

    fn native_xdp(&self) -> Seen {
        match (self.features, self.kernel.tells_xdp_features()) {
            (Some(_), _) => ok("the driver has it"),
            (None, false) if self.is_veth() => ok("the driver has it"),
            (None, false) => Unknown.with(
                "Linux tells only from 6.3 on",
                "start an instance, and see `twinpath status`",
            ),
            (None, true) if self.is_veth() => Warning.with(
                "this veth offers none, as when its queues do not match its peer's",
                "make them equal with `ethtool -L`",
            ),
            (None, true) => Warning.with(
                "the driver has none, so chains run in generic XDP, which is slower",
                match self.link.kind {
                    LinkKind::Bridge => "name the ports beneath it instead",
                    LinkKind::Vlan | LinkKind::Bond => "see `ports` above",
                    _ => "use a NIC whose driver has it, such as ice, i40e, mlx5 or virtio_net",
                },
            ),
        }
    }

    fn zero_copy(&self) -> Seen {
        match self.features {
            Some(can) if can.zero_copy => ok("the driver has it"),
            None if !self.kernel.tells_xdp_features() && !self.is_veth() => Unknown.with(
                "Linux tells only from 6.3 on",
                "start an instance in the `user` placement, and see `twinpath status`",
            ),
            _ => Note.with(
                "the driver has none, so the user engine copies each frame",
                "leave `placement` at `auto`, or use a NIC whose driver has it, such as ice, i40e or mlx5",
            ),
        }
    }

    fn mtu(&self) -> Seen {
        let mtu = self.link.mtu;
        let cure = format!("lower it, as with `ip link set dev {} mtu 1500`", self.word);
        let small_pages = rustix::param::page_size() == 4096;
        // On a veth, XDP limits the peer's MTU, and only sockets limit this end's.
        let native = self.features.is_some() && !self.is_veth();
        let peer = self.is_veth().then(|| veth_peer(self.link.ifindex));
        let too_large = |peer: &&Link| peer.mtu > MAX_PEER_MTU && small_pages;
        if let Some(peer) = peer.iter().flatten().find(too_large) {
            let (its, word) = (peer.mtu, shell_word(&peer.name));
            Problem.with(
                format!("{mtu}, but its peer's {its} is too large for native XDP"),
                format!("in the peer's namespace, run `ip link set dev {word} mtu 1500`"),
            )
        } else if mtu <= SAFE_MTU && peer == Some(None) {
            Unknown.with(
                format!("{mtu}, and its peer's cannot be read"),
                "run this as root",
            )
        } else if mtu <= SAFE_MTU {
            ok(mtu.to_string())
        } else if mtu > MAX_MTU && native && small_pages {
            Problem.with(format!("{mtu} is too large for native XDP"), cure)
        } else {
            Warning.with(format!("{mtu} may be too large for XDP or sockets"), cure)
        }
    }

    fn queues(&self, cpus: u32) -> Seen {
        let now = self.link.rx_queues;
        let most = ethtool::max_combined_queues(&self.socket, &self.link.name).unwrap_or(0);
        queues(&self.word, now, most, cpus)
    }

    fn steering(&self) -> Seen {
        match steering::probe(self.link.ifindex) {
            Ok(true) => ok("the NIC can keep local and pass-through traffic apart"),
            Ok(false) => Note.with(
                "the NIC can steer, but `auto` will not, as ntuple-filters is off",
                format!(
                    "run `ethtool -K {} ntuple on`, which resets some NICs",
                    self.word
                ),
            ),
            Err(why) => Note.with(
                format!("`split` sorts packets in XDP, as {why:#}"),
                "to have that done in hardware, use a NIC with ntuple rules and several queues",
            ),
        }
    }

    fn offloads(&self) -> Seen {
        let is_on = |name| ethtool::feature(&self.socket, &self.link.name, name).map(|it| it.on);
        let mut merging = Vec::new();
        for (name, switch) in [("rx-lro", "lro off"), ("rx-gro-hw", "rx-gro-hw off")] {
            match is_on(name) {
                Ok(on) => merging.extend(on.then_some(switch)),
                Err(error) => {
                    return Unknown.with(
                        format!("cannot read them: {error}"),
                        format!("see `ethtool -k {}`", self.word),
                    );
                }
            }
        }
        if !merging.is_empty() {
            Warning.with(
                "the NIC merges packets, with which some drivers refuse XDP",
                format!("run `ethtool -K {} {}`", self.word, merging.join(" ")),
            )
        } else if self.links.has_vlans(self.link.ifindex)
            && is_on("rx-vlan-hw-parse").is_ok_and(|on| on)
        {
            Note.with(
                "the NIC hides VLAN tags from XDP, so `run` will turn that off, which resets some NICs",
                format!("run `ethtool -K {} rxvlan off` beforehand", self.word),
            )
        } else {
            ok("none is in the way")
        }
    }

    fn forwarding(&self, family: Family) -> Seen {
        let switch = match family {
            Family::V4 => "net.ipv4.ip_forward",
            Family::V6 => "net.ipv6.conf.all.forwarding",
        };
        match sysctl::forwarding(self.link, family) {
            Ok(true) => ok("on"),
            Ok(false) => Note.with(
                "off, so Linux gets and drops what a chain would route or translate",
                format!("for such a chain, run `sysctl -w {switch}=1`"),
            ),
            Err(error) => Unknown.with(format!("{error:#}"), format!("see `sysctl {switch}`")),
        }
    }

    fn veth_peer(&self) -> Seen {
        let cure = "run `ethtool -K PEER gro on` on its peer";
        match self.features {
            Some(can) if can.takes_xdp_frames => ok("it takes what XDP sends"),
            Some(_) => Warning.with(
                "it takes nothing that XDP sends, so the kernel engine leaves that to Linux",
                cure,
            ),
            None => Unknown.with(
                "what XDP sends is lost unless it has GRO on, and Linux does not tell",
                cure,
            ),
        }
    }
}

fn ports(beneath: &Result<Vec<&Link>, String>) -> Seen {
    match beneath {
        Ok(ports) if ports.is_empty() => Warning.with("it has none", "give the bond a member"),
        Ok(ports) => {
            let names: Vec<_> = ports.iter().map(|port| port.name.as_str()).collect();
            ok(format!("a chain runs beneath it, on {}", names.join(", ")))
        }
        Err(why) => Warning.with(
            format!("a chain runs on the device itself, which is slower, as {why}"),
            "see docs/networking.md for the bonds and VLANs that twinpath goes beneath",
        ),
    }
}

fn queues(word: &str, now: u32, most: u32, cpus: u32) -> Seen {
    let found = format!("{now} for receiving; CPUs: {cpus}");
    match most.min(cpus) {
        better if better > now => Note.with(
            found + "; the NIC has more",
            format!("run `ethtool -L {word} combined {better}` before an instance starts"),
        ),
        _ => ok(found),
    }
}

/// `node` is the NIC's, with its CPUs.
fn numa(node: Option<(u32, Vec<usize>)>, allowed: &[usize]) -> Seen {
    match node {
        None => ok("it belongs to no node"),
        Some((node, near)) if near.iter().any(|cpu| allowed.contains(cpu)) => {
            ok(format!("workers can run on its node, {node}"))
        }
        Some((node, near)) => Warning.with(
            format!("this process may use no CPU of its node, {node}"),
            format!("start the instance on some of {near:?}, or name them in `cpus`"),
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::super::Level;
    use super::*;

    #[test]
    fn more_queues_are_advised_as_far_as_there_are_cpus() {
        let cure = queues("eth0", 2, 64, 8).2.unwrap();
        assert!(cure.contains("`ethtool -L eth0 combined 8`"), "{cure}");
        assert_eq!(queues("eth0", 4, 4, 8).0, Level::Ok);
        assert_eq!(queues("eth0", 8, 64, 8).0, Level::Ok);
    }

    #[test]
    fn a_process_far_from_the_nic_is_warned() {
        assert_eq!(numa(Some((1, vec![2, 3])), &[0, 1]).0, Warning);
        assert_eq!(numa(Some((1, vec![2, 3])), &[0, 3]).0, Level::Ok);
    }
}
