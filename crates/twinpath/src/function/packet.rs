//! The packets that a function is given.

use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use twinpath_plugin::rust;

use super::{Counter, Reason};

/// Packets that have arrived at one interface, and have come this far along its chain.
pub struct Batch<'a>(pub(super) rust::Batch<'a>);

impl Batch<'_> {
    /// Its packets, in the order of their arrival. A further call gives those that have been
    /// neither dropped nor sent back.
    #[inline]
    pub fn packets(&mut self) -> impl Iterator<Item = Packet<'_>> {
        self.0.packets().map(Packet)
    }

    /// Adds `amount` to a counter.
    #[inline]
    pub fn count(&self, counter: Counter, amount: u64) {
        self.0.count(counter.0, amount);
    }
}

/// An Ethernet frame, as the function before left it. It need not hold IP; if it does, its headers
/// are well formed.
pub struct Packet<'a>(rust::Packet<'a>);

/// The addresses, protocol and ports of an IP packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Flow {
    /// The sender's address.
    pub source: IpAddr,
    /// The receiver's address.
    pub destination: IpAddr,
    /// The IP protocol number, behind any IPv6 extension headers: 6 for TCP, 17 for UDP.
    pub protocol: u8,
    /// For TCP, UDP and SCTP. A later fragment has its first fragment's, if that was seen.
    pub source_port: Option<u16>,
    /// As `source_port`.
    pub destination_port: Option<u16>,
}

impl Packet<'_> {
    /// The frame, from its Ethernet header on. A capture may have cut it short.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        self.0.bytes()
    }

    /// Its flow, or `None` if it is not IP.
    #[inline]
    pub fn flow(&self) -> Option<Flow> {
        self.0.flow().map(|flow| Flow {
            source: flow.src,
            destination: flow.dst,
            protocol: flow.protocol,
            source_port: flow.ports.map(|ports| ports.0),
            destination_port: flow.ports.map(|ports| ports.1),
        })
    }

    /// What follows the TCP or UDP header, without the frame's padding.
    ///
    /// For other protocols and for later fragments, it is all that follows the IP headers. It is
    /// empty if the frame is not IP.
    #[inline]
    pub fn payload(&self) -> &[u8] {
        self.0.payload()
    }

    /// Whether it is a fragment of a larger IP packet. Nothing is reassembled.
    #[inline]
    pub fn is_fragment(&self) -> bool {
        self.0.is_fragment()
    }

    /// When it was received, on a clock that never goes back and that ticks every 1 to 10 ms. In
    /// `replay`, the clock follows the capture. Only differences have a meaning.
    #[inline]
    pub fn time(&self) -> Duration {
        Duration::from_nanos(self.0.now_ns())
    }

    /// Lets `edit` change the [payload](Self::payload), and mends the TCP or UDP checksum.
    ///
    /// Other protocols' checksums are `edit`'s to mend. A later fragment's is in another packet,
    /// so a change there must keep the sum of the bytes.
    pub fn edit_payload<T>(&mut self, edit: impl FnOnce(&mut [u8]) -> T) -> T {
        self.0.edit_payload(edit)
    }

    /// Lets `edit` change any of the [bytes](Self::bytes). All checksums are `edit`'s to mend.
    ///
    /// The frame is then parsed again, so that later functions see what it has become. If its flow
    /// has changed, it leaves by Linux's routes. If it is malformed now, it is dropped, and counted
    /// under `ingress`.
    pub fn edit_bytes<T>(&mut self, edit: impl FnOnce(&mut [u8]) -> T) -> T {
        self.0.edit_bytes(edit)
    }

    /// Picks the Tx queue, from 0, of whichever interface the packet leaves by.
    ///
    /// If there is no such queue, it leaves by the worker's usual one, and is counted. A packet
    /// that goes to Linux is not affected.
    #[inline]
    pub fn set_tx_queue(&mut self, queue: u16) {
        self.0.set_tx_queue(queue);
    }

    /// Adds `amount` to a counter.
    #[inline]
    pub fn count(&self, counter: Counter, amount: u64) {
        self.0.count(counter.0, amount);
    }

    /// Drops it, and counts it under `reason`.
    #[inline]
    pub fn drop(self, reason: Reason) {
        self.0.discard(reason.0);
    }

    /// Sends it out of the interface that it came in by, as it is. No later function sees it.
    #[inline]
    pub fn send_back(self) {
        self.0.send_back();
    }
}

impl fmt::Debug for Batch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch").finish_non_exhaustive()
    }
}

impl fmt::Debug for Packet<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Packet")
            .field("length", &self.bytes().len())
            .field("flow", &self.flow())
            .finish_non_exhaustive()
    }
}
