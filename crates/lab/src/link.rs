//! Interfaces, their addresses and their neighbours.

use std::net::IpAddr;
use std::os::unix::net::UnixDatagram;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use ipnet::IpNet;
use netlink_packet_core::{NLM_F_CREATE, NLM_F_DUMP, NLM_F_EXCL, NLM_F_REPLACE};
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_packet_route::address::{AddressAttribute, AddressHeaderFlags, AddressMessage};
use netlink_packet_route::link::{
    InfoData, InfoKind, InfoVlan, LinkAttribute, LinkFlags, LinkInfo, LinkMessage, State,
};
use netlink_packet_route::neighbour::{NeighbourAttribute, NeighbourMessage, NeighbourState};
use twinpath_linux::ethtool;

use crate::{Mac, Namespace, Offload, wait_until};

/// How long the kernel's work queues may take to finish a change.
const SETTLE: Duration = Duration::from_secs(5);

/// An interface. It keeps its namespace alive; dropping it does not delete it.
#[derive(Clone, Debug)]
pub struct Link {
    namespace: Namespace,
    name: String,
    index: u32,
    mac: Mac,
}

impl Namespace {
    pub fn link(&self, name: &str) -> Result<Link> {
        let message = self.describe_link(name)?;
        let mac = message.attributes.iter().find_map(|item| match item {
            LinkAttribute::Address(bytes) => Mac::try_from(&bytes[..]).ok(),
            _ => None,
        });
        Ok(Link {
            namespace: self.clone(),
            name: name.to_owned(),
            index: message.header.index,
            mac: mac.unwrap_or_default(),
        })
    }

    pub(crate) fn describe_link(&self, name: &str) -> Result<LinkMessage> {
        let mut replies = self
            .request(Message::GetLink(named(name)), 0)
            .with_context(|| format!("cannot find the interface {name:?}"))?;
        match replies.pop() {
            Some(Message::NewLink(message)) => Ok(message),
            other => bail!("asked for the interface {name:?}, and got {other:?}"),
        }
    }
}

impl Link {
    pub fn namespace(&self) -> &Namespace {
        &self.namespace
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its index, which means something only inside its namespace.
    pub fn index(&self) -> u32 {
        self.index
    }

    /// Its Ethernet address when this handle was made; zeros if it has none.
    pub fn mac(&self) -> Mac {
        self.mac
    }

    pub fn mtu(&self) -> Result<u32> {
        let message = self.namespace.describe_link(&self.name)?;
        let mtu = message.attributes.iter().find_map(|item| match item {
            LinkAttribute::Mtu(mtu) => Some(*mtu),
            _ => None,
        });
        mtu.with_context(|| format!("{} has no MTU", self.name))
    }

    /// Changes the MTU of this end alone.
    pub fn set_mtu(&self, mtu: u32) -> Result<()> {
        self.set(LinkAttribute::Mtu(mtu))
    }

    pub fn set_mac(&mut self, mac: Mac) -> Result<()> {
        self.set(LinkAttribute::Address(mac.to_vec()))?;
        self.mac = mac;
        Ok(())
    }

    pub fn offload(&self, offload: Offload) -> Result<bool> {
        let socket = self.namespace.run(UnixDatagram::unbound)?;
        Ok(ethtool::offload(socket, &self.name, offload)?)
    }

    pub fn set_offload(&self, offload: Offload, on: bool) -> Result<()> {
        let socket = self.namespace.run(UnixDatagram::unbound)?;
        ethtool::request_offload(socket, &self.name, offload, on)
            .with_context(|| format!("cannot switch {offload:?} on {}", self.name))
    }

    /// Brings it up. See also [`wait_for_carrier`](Self::wait_for_carrier).
    pub fn set_up(&self) -> Result<()> {
        self.set_up_flag(LinkFlags::Up)
    }

    /// Takes it down, which loses its routes and its IPv6 addresses.
    pub fn set_down(&self) -> Result<()> {
        self.set_up_flag(LinkFlags::empty())
    }

    /// Waits until it can send. The kernel notices a carrier up to a second late, and silently
    /// drops frames until then.
    pub fn wait_for_carrier(&self) -> Result<()> {
        let came = wait_until(SETTLE, || self.has_carrier());
        ensure!(came, "{} has no carrier: is its peer up?", self.name);
        Ok(())
    }

    /// Deletes it, and with a veth its peer.
    pub fn delete(self) -> Result<()> {
        self.change(Message::DelLink(named(&self.name)), 0, "delete it")
    }

    /// Adds an 802.1Q interface on top of this one, and brings it up. Needs the `8021q` module.
    pub fn add_vlan(&self, name: &str, id: u16) -> Result<Link> {
        let mut message = named(name);
        message.attributes.extend([
            LinkAttribute::Link(self.index),
            LinkAttribute::LinkInfo(vec![
                LinkInfo::Kind(InfoKind::Vlan),
                LinkInfo::Data(InfoData::Vlan(vec![InfoVlan::Id(id)])),
            ]),
        ]);
        let flags = NLM_F_CREATE | NLM_F_EXCL;
        self.change(Message::NewLink(message), flags, "add a VLAN")?;
        let vlan = self.namespace.link(name)?;
        vlan.set_up()?;
        vlan.wait_for_carrier()?;
        Ok(vlan)
    }

    /// Adds an address such as `192.0.2.1/24` or `2001:db8::1/64`.
    pub fn add_address(&self, address: &str) -> Result<()> {
        let net = parse_prefix(address)?;
        let message = Message::NewAddress(self.address_message(net));
        let flags = NLM_F_CREATE | NLM_F_EXCL;
        self.change(message, flags, &format!("add {address}"))?;
        // Even without duplicate detection, a work queue finishes setting up an IPv6 address.
        if net.addr().is_ipv6() && self.has_carrier() {
            let ready = wait_until(SETTLE, || self.namespace.is_local(net.addr()));
            ensure!(ready, "{address} did not become usable");
        }
        Ok(())
    }

    /// Removes an address, given as it was added.
    pub fn delete_address(&self, address: &str) -> Result<()> {
        let message = Message::DelAddress(self.address_message(parse_prefix(address)?));
        self.change(message, 0, &format!("delete {address}"))
    }

    /// Adds or replaces a permanent neighbour.
    pub fn add_neighbour(&self, address: &str, mac: Mac) -> Result<()> {
        let ip = parse_address(address)?;
        let mut message = NeighbourMessage::default();
        message.header.family = ip.into();
        message.header.ifindex = self.index;
        message.header.state = NeighbourState::Permanent;
        message.attributes = vec![
            NeighbourAttribute::Destination(ip.into()),
            NeighbourAttribute::LinkLayerAddress(mac.to_vec()),
        ];
        let flags = NLM_F_CREATE | NLM_F_REPLACE;
        self.change(Message::NewNeighbour(message), flags, "add a neighbour")
    }

    /// Forgets every neighbour, permanent ones too.
    pub fn flush_neighbours(&self) -> Result<()> {
        let dump = Message::GetNeighbour(NeighbourMessage::default());
        for reply in self.namespace.request(dump, NLM_F_DUMP)? {
            match reply {
                Message::NewNeighbour(mut entry) if entry.header.ifindex == self.index => {
                    entry
                        .attributes
                        .retain(|item| matches!(item, NeighbourAttribute::Destination(_)));
                    self.change(Message::DelNeighbour(entry), 0, "delete a neighbour")?;
                }
                _ => {}
            }
        }
        Ok(())
    }

    pub(crate) fn set(&self, attribute: LinkAttribute) -> Result<()> {
        let what = format!("set {attribute:?}");
        let mut message = named(&self.name);
        message.attributes.push(attribute);
        self.change(Message::SetLink(message), 0, &what)
    }

    fn set_up_flag(&self, flags: LinkFlags) -> Result<()> {
        let mut message = named(&self.name);
        message.header.flags = flags;
        message.header.change_mask = LinkFlags::Up;
        self.change(Message::SetLink(message), 0, "change its state")
    }

    fn has_carrier(&self) -> bool {
        let up = LinkAttribute::OperState(State::Up);
        self.namespace
            .describe_link(&self.name)
            .is_ok_and(|message| message.attributes.contains(&up))
    }

    fn address_message(&self, net: IpNet) -> AddressMessage {
        let mut message = AddressMessage::default();
        message.header.family = net.addr().into();
        message.header.prefix_len = net.prefix_len();
        message.header.index = self.index;
        message.header.flags = AddressHeaderFlags::Nodad;
        message.attributes = vec![
            AddressAttribute::Local(net.addr()),
            AddressAttribute::Address(net.addr()),
        ];
        message
    }

    fn change(&self, message: Message, flags: u16, what: &str) -> Result<()> {
        self.namespace
            .request(message, flags)
            .with_context(|| format!("{}: cannot {what}", self.name))?;
        Ok(())
    }
}

pub(crate) fn named(name: &str) -> LinkMessage {
    let mut message = LinkMessage::default();
    message.attributes = vec![LinkAttribute::IfName(name.to_owned())];
    message
}

pub(crate) fn parse_address(text: &str) -> Result<IpAddr> {
    text.parse()
        .with_context(|| format!("{text:?} is no address like 192.0.2.1"))
}

pub(crate) fn parse_prefix(text: &str) -> Result<IpNet> {
    text.parse()
        .with_context(|| format!("{text:?} is no address with a length, like 192.0.2.1/24"))
}
