//! Veth pairs that behave like a cable between two NICs.

use std::os::fd::{AsFd, AsRawFd};

use anyhow::{Context, Result};
use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL};
use netlink_packet_route::RouteNetlinkMessage;
use netlink_packet_route::link::{
    InfoData, InfoKind, InfoVeth, LinkAttribute, LinkInfo, LinkMessage,
};

use crate::link::named;
use crate::{Link, Mac, Namespace, Offload};

/// How to make a veth pair.
///
/// Both ends are set up for XDP: frames carry finished checksums and their own VLAN tags, and
/// each end takes what is redirected out of its peer. [`Link::set_offload`] undoes that. To take
/// `XDP_TX` on every kernel, an end also needs [`Link::accept_xdp_tx`].
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Veth {
    queues: u32,
    mtu: u32,
    macs: Option<(Mac, Mac)>,
}

impl Default for Veth {
    fn default() -> Self {
        Self {
            queues: 1,
            mtu: 1500,
            macs: None,
        }
    }
}

impl Veth {
    /// One queue, an MTU of 1500 and random addresses.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the number of Rx and Tx queues at each end.
    pub fn queues(self, queues: u32) -> Self {
        Self { queues, ..self }
    }

    /// Sets the MTU of both ends.
    pub fn mtu(self, mtu: u32) -> Self {
        Self { mtu, ..self }
    }

    /// Sets the Ethernet addresses of the two ends.
    pub fn macs(self, a: Mac, b: Mac) -> Self {
        let macs = Some((a, b));
        Self { macs, ..self }
    }

    /// Makes the pair, and returns its ends once they carry frames. `a` and `b` may be the same.
    pub fn connect(
        self,
        a: &Namespace,
        a_name: &str,
        b: &Namespace,
        b_name: &str,
    ) -> Result<(Link, Link)> {
        let (a_mac, b_mac) = self.macs.unzip();
        let mut peer = self.end(b_name, b_mac);
        peer.attributes
            .push(LinkAttribute::NetNsFd(b.as_fd().as_raw_fd()));
        let mut message = self.end(a_name, a_mac);
        message.attributes.push(LinkAttribute::LinkInfo(vec![
            LinkInfo::Kind(InfoKind::Veth),
            LinkInfo::Data(InfoData::Veth(InfoVeth::Peer(peer))),
        ]));
        let flags = NLM_F_CREATE | NLM_F_EXCL;
        a.request(RouteNetlinkMessage::NewLink(message), flags)
            .with_context(|| format!("cannot make the veth pair {a_name:?} and {b_name:?}"))?;

        let ends = [a.link(a_name)?, b.link(b_name)?];
        for end in &ends {
            end.set_offload(Offload::TxChecksum, false)?;
            end.set_offload(Offload::Vlan, false)?;
            // GRO is wanted for the NAPI instance that it brings. With no room to merge into,
            // frames still arrive as they were sent.
            end.set(LinkAttribute::GroMaxSize(0))?;
            end.set_up()?;
            // Some kernels mark the peer as a redirect target only if this end is up by now.
            end.set_offload(Offload::Gro, true)?;
        }
        for end in &ends {
            end.wait_for_carrier()?;
        }
        Ok(ends.into())
    }

    fn end(self, name: &str, mac: Option<Mac>) -> LinkMessage {
        let mut message = named(name);
        message.attributes.extend([
            LinkAttribute::Mtu(self.mtu),
            LinkAttribute::NumRxQueues(self.queues),
            LinkAttribute::NumTxQueues(self.queues),
        ]);
        let address = mac.map(|mac| LinkAttribute::Address(mac.to_vec()));
        message.attributes.extend(address);
        message
    }
}
