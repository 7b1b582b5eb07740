//! Routes in the main table.

use std::net::IpAddr;

use anyhow::{Context, Result};
use ipnet::IpNet;
use netlink_packet_core::{NLM_F_CREATE, NLM_F_REPLACE};
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_packet_route::route::{
    RouteAttribute, RouteHeader, RouteMessage, RouteProtocol, RouteScope, RouteType,
};

use crate::link::{parse_address, parse_prefix};
use crate::{Link, Namespace};

impl Namespace {
    /// Adds or replaces the route to `prefix`. The default routes are `0.0.0.0/0` and `::/0`.
    pub fn add_route(&self, prefix: &str, gateway: &str) -> Result<()> {
        let gateway = RouteAttribute::Gateway(parse_address(gateway)?.into());
        self.replace_route(prefix, gateway, RouteScope::Universe)
    }

    pub fn delete_route(&self, prefix: &str) -> Result<()> {
        let mut message = route_to(parse_prefix(prefix)?);
        // When deleting, this scope matches any.
        message.header.scope = RouteScope::NoWhere;
        self.request(Message::DelRoute(message), 0)
            .with_context(|| format!("cannot delete the route to {prefix}"))?;
        Ok(())
    }

    /// Whether packets for `address` are delivered to this namespace's sockets.
    pub(crate) fn is_local(&self, address: IpAddr) -> bool {
        let mut question = route_to(address.into());
        question.header.table = RouteHeader::RT_TABLE_UNSPEC;
        let replies = self.request(Message::GetRoute(question), 0);
        matches!(
            replies.as_deref(),
            Ok([Message::NewRoute(route)]) if route.header.kind == RouteType::Local
        )
    }

    fn replace_route(&self, prefix: &str, hop: RouteAttribute, scope: RouteScope) -> Result<()> {
        let mut message = route_to(parse_prefix(prefix)?);
        message.header.protocol = RouteProtocol::Static;
        message.header.kind = RouteType::Unicast;
        message.header.scope = scope;
        message.attributes.push(hop);
        self.request(Message::NewRoute(message), NLM_F_CREATE | NLM_F_REPLACE)
            .with_context(|| format!("cannot add a route to {prefix}"))?;
        Ok(())
    }
}

impl Link {
    /// Adds or replaces a route that has `prefix` directly on this link, with no gateway.
    pub fn add_route(&self, prefix: &str) -> Result<()> {
        let hop = RouteAttribute::Oif(self.index());
        self.namespace()
            .replace_route(prefix, hop, RouteScope::Link)
    }
}

fn route_to(prefix: IpNet) -> RouteMessage {
    let mut message = RouteMessage::default();
    message.header.address_family = prefix.addr().into();
    message.header.destination_prefix_length = prefix.prefix_len();
    message.header.table = RouteHeader::RT_TABLE_MAIN;
    message.attributes = vec![RouteAttribute::Destination(prefix.network().into())];
    message
}
