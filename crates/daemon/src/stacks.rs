//! Decides which bonds and VLAN devices twinpath goes beneath.

use std::os::unix::net::UnixDatagram;

use twinpath_core::config::{Attach, Interface};
use twinpath_datapath::lower::Tag;
use twinpath_host::{Link, LinkKind, Links, Stack, ethtool, peer_has};

/// Where an interface's chain is attached.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum AttachPoint {
    /// On the device that it names, for a bond or a VLAN device with the reason.
    Itself(Option<String>),
    /// On its lower devices.
    Beneath,
}

/// For each of `interfaces`, whose links are `found` if they exist.
pub(crate) fn plan(
    links: &Links,
    interfaces: &[Interface],
    found: &[Option<&Link>],
) -> Vec<AttachPoint> {
    let named: Vec<_> = found.iter().flatten().map(|link| link.ifindex).collect();
    let attach_point = |(interface, link): (&Interface, &Option<&Link>)| match link
        .and_then(|link| checked(links, link, interface.attach, &named))
    {
        None => AttachPoint::Itself(None),
        _ if interface.attach == Attach::Device => AttachPoint::Itself(Some(ASKED.into())),
        Some(Ok(_)) => AttachPoint::Beneath,
        Some(Err(why)) => AttachPoint::Itself(Some(why)),
    };
    let mut all: Vec<_> = interfaces.iter().zip(found).map(attach_point).collect();
    // A device has one program, so a port that carries such VLANs becomes its own lower device.
    let beneath = found
        .iter()
        .zip(&all)
        .filter(|it| *it.1 == AttachPoint::Beneath);
    let bases: Vec<_> = beneath.filter_map(|(link, _)| (*link)?.lower).collect();
    for (attach_point, link) in all.iter_mut().zip(found) {
        if *attach_point == AttachPoint::Itself(None)
            && link.is_some_and(|it| bases.contains(&it.ifindex))
        {
            *attach_point = AttachPoint::Beneath;
        }
    }
    all
}

/// For a bond or a VLAN device: the ports that it would have if it were the only interface.
pub(crate) fn beneath<'a>(
    links: &'a Links,
    link: &'a Link,
) -> Option<Result<Vec<&'a Link>, String>> {
    checked(links, link, Attach::Auto, &[])
}

fn checked<'a>(
    links: &'a Links,
    link: &'a Link,
    attach: Attach,
    named: &[u32],
) -> Option<Result<Vec<&'a Link>, String>> {
    let devices = || {
        let stack = links.stack(link)?;
        let check = |device: &&Link| check_device(&stack, device, attach, named);
        stack.devices.iter().try_for_each(check)?;
        Ok(stack.devices)
    };
    matches!(link.kind, LinkKind::Bond | LinkKind::Vlan).then(devices)
}

/// The reason of an interface that was not to go beneath.
pub(crate) const ASKED: &str = "it has `attach = \"device\"`";

/// Why a device cannot be a lower device of `stack`. `named` are the configured interfaces.
pub(crate) fn check_device(
    stack: &Stack,
    device: &Link,
    attach: Attach,
    named: &[u32],
) -> Result<(), String> {
    let is_member = device.ifindex != stack.base.ifindex;
    if is_member && named.contains(&device.ifindex) {
        return Err(format!("{} is an interface of its own", device.name));
    }
    stack.tag.map_or(Ok(()), |tag| shows(device, tag, attach))
}

/// Why a program on `device` does not see the 802.1Q tags that Linux gets from it.
pub(crate) fn hides_tags(device: &Link, attach: Attach) -> Option<String> {
    if matches!(device.kind, LinkKind::Bridge | LinkKind::Bond) {
        let name = &device.name;
        return Some(format!(
            "Linux takes the tags off the frames before they reach {name}"
        ));
    }
    let (id, service) = (1, false);
    shows(device, Tag { id, service }, attach).err()
}

/// A frame whose tag XDP cannot see would pass its VLAN's chain by.
fn shows(device: &Link, tag: Tag, attach: Attach) -> Result<(), String> {
    let name = &device.name;
    let (parse, insert) = match tag.service {
        true => ("rx-vlan-stag-hw-parse", "tx-vlan-stag-hw-insert"),
        false => ("rx-vlan-hw-parse", "tx-vlan-hw-insert"),
    };
    // A veth strips nothing. It is the sender that leaves the tag beside the frame.
    if device.kind == LinkKind::Veth {
        let cure = format!("run `ethtool -K PEER {insert} off`");
        return match (peer_has(device, insert), attach) {
            (Some(false), _) | (None, Attach::Ports) => Ok(()),
            (Some(true), _) => Err(format!("the peer of {name} hides tags from XDP; {cure}")),
            (None, _) => Err(format!(
                "the peer of {name} may hide tags from XDP; {cure}, and set `attach = \"ports\"`"
            )),
        };
    }
    let strips = UnixDatagram::unbound().and_then(|socket| ethtool::feature(socket, name, parse));
    match strips {
        Ok(strips) if !strips.on || (strips.can_change && !tag.service) => Ok(()),
        Ok(strips) if strips.can_change => Err(format!(
            "{name} hides tags from XDP; run `ethtool -K {name} {parse} off`"
        )),
        Ok(_) => Err(format!("{name} always hides tags from XDP")),
        Err(error) => Err(format!("{name} may hide tags from XDP ({error})")),
    }
}

/// The devices that get the program and the sockets for `link`; itself if none does yet.
pub(crate) fn devices(links: &Links, link: &Link, attach_point: &AttachPoint) -> Vec<Link> {
    match links.stack(link) {
        Ok(stack) if *attach_point == AttachPoint::Beneath && !stack.devices.is_empty() => {
            stack.devices.into_iter().cloned().collect()
        }
        _ => vec![link.clone()],
    }
}

/// Whether a chain on these `devices` must expect a veth's frames. An empty bond may yet get any.
pub(crate) fn may_have_veths(devices: &[Link]) -> bool {
    devices.iter().any(|it| it.kind != LinkKind::Other)
}
