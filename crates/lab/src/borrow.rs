//! What it takes to use an interface that somebody else made.

use std::os::fd::{AsFd, AsRawFd};

use anyhow::Result;
use netlink_packet_core::NLM_F_DUMP;
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_packet_route::address::{AddressMessage, AddressScope};
use netlink_packet_route::link::{InfoKind, LinkAttribute, LinkInfo, LinkMessage};
use netlink_packet_route::route::{RouteAttribute, RouteMessage};

use crate::{Link, Namespace};

impl Namespace {
    /// The calling thread's, which may be the machine's own.
    pub fn of_this_thread() -> Result<Self> {
        Self::current()
    }

    /// Pairs of an interface and one that it sends through, as a VLAN or a bond does.
    fn stacked_links(&self) -> Result<Vec<(u32, u32)>> {
        let mut pairs = Vec::new();
        for reply in self.request(Message::GetLink(LinkMessage::default()), NLM_F_DUMP)? {
            let Message::NewLink(link) = reply else {
                continue;
            };
            let links_to_a_peer = link.attributes.iter().any(|item| match item {
                LinkAttribute::LinkNetNsId(_) => true,
                LinkAttribute::LinkInfo(info) => info.contains(&LinkInfo::Kind(InfoKind::Veth)),
                _ => false,
            });
            let index = link.header.index;
            pairs.extend(link.attributes.iter().filter_map(|item| match *item {
                LinkAttribute::Controller(upper) => Some((upper, index)),
                LinkAttribute::Link(lower) if !links_to_a_peer => Some((index, lower)),
                _ => None,
            }));
        }
        Ok(pairs)
    }
}

impl Link {
    /// Whether a default route of any table leaves by it, or by an interface on top of it.
    pub fn carries_default_route(&self) -> Result<bool> {
        let mut carriers = Vec::new();
        let dump = Message::GetRoute(RouteMessage::default());
        for reply in self.namespace().request(dump, NLM_F_DUMP)? {
            let Message::NewRoute(route) = reply else {
                continue;
            };
            if route.header.destination_prefix_length > 0 {
                continue;
            }
            for item in route.attributes {
                match item {
                    RouteAttribute::Oif(index) => carriers.push(index),
                    RouteAttribute::MultiPath(hops) => {
                        carriers.extend(hops.iter().map(|hop| hop.interface_index));
                    }
                    _ => {}
                }
            }
        }
        let stacked = self.namespace().stacked_links()?;
        while let Some(&(_, lower)) = stacked
            .iter()
            .find(|(upper, lower)| carriers.contains(upper) && !carriers.contains(lower))
        {
            carriers.push(lower);
        }
        Ok(carriers.contains(&self.index()))
    }

    /// Whether [`move_to`](Self::move_to) would lose nothing: it has no address but link-local
    /// ones, and no interface on top of it.
    pub fn is_spare(&self) -> Result<bool> {
        let dump = Message::GetAddress(AddressMessage::default());
        let replies = self.namespace().request(dump, NLM_F_DUMP)?;
        let has_address = replies.iter().any(|reply| {
            matches!(reply, Message::NewAddress(address)
                if address.header.index == self.index()
                    && address.header.scope != AddressScope::Link)
        });
        let stacked = self.namespace().stacked_links()?;
        Ok(!has_address && stacked.iter().all(|&(_, lower)| lower != self.index()))
    }

    /// Moves it to `namespace` and brings it up there. It loses its addresses and routes.
    pub fn move_to(&self, namespace: &Namespace) -> Result<Link> {
        self.set(LinkAttribute::NetNsFd(namespace.as_fd().as_raw_fd()))?;
        let moved = namespace.link(self.name())?;
        moved.set_up()?;
        Ok(moved)
    }
}
