//! Sees that a contender is a UPF. The generator counts whatever comes back with its stamp, so a
//! few packets without one are sent, and read whole.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use etherparse::{NetSlice, PacketBuilder, SlicedPacket, TransportSlice};
use twinpath_lab::{Link, Mac};

use crate::gtpu::{self, Downlink};
use crate::subscribers::{GNB, N3};
use crate::wire::{Directions, Rig, Stream};

/// The sessions that are tried, from the first to the last.
const SAMPLES: u32 = 8;
/// A queue may still be full from the trial before.
const ATTEMPTS: usize = 10;
const PATIENCE: Duration = Duration::from_millis(200);
const ETHERNET: usize = 14;
/// What is before the addresses of an IPv4 packet changes on its way: the TTL and the checksum.
const ADDRESSES_AT: usize = 12;

/// A packet of one session.
struct Probe {
    teid: u32,
    /// If it is sent in the tunnel.
    qfi: Option<u8>,
    packet: Vec<u8>,
    payload: Vec<u8>,
}

pub fn verify(rig: &Rig, directions: Directions) -> Result<()> {
    let ports = rig.ports();
    for stream in directions.streams() {
        let (from, to) = (&ports[stream.port], &ports[ports.len() - 1 - stream.port]);
        let _kept = NotForwarding::on(to)?;
        let (sender, receiver) = (from.port()?, to.port()?);
        for flow in (0..SAMPLES).map(|at| at * (stream.flows - 1) / (SAMPLES - 1)) {
            let probe = Probe::new(&stream, flow)?;
            let frame = probe.frame(from.mac(), rig.peers()[stream.port])?;
            let attempt = |_| {
                rig.interrupt().check()?;
                sender.send(&frame)?;
                receiver.recv_matching(PATIENCE, |it| it.ends_with(&probe.payload))
            };
            let back = (0..ATTEMPTS).map(attempt).find_map(Result::transpose);
            let back = back
                .context("it did not come back by the right port")
                .and_then(|it| it);
            back.and_then(|frame| probe.check(&frame))
                .with_context(|| format!("a packet of session {}", probe.teid))?;
        }
    }
    Ok(())
}

impl Probe {
    fn new(stream: &Stream, flow: u32) -> Result<Self> {
        let (from, to) = stream.flow(flow);
        let payload = format!("flow {flow}, from {from} to {to}").into_bytes();
        let mut packet = Vec::new();
        PacketBuilder::ipv4(from.ip().octets(), to.ip().octets(), 64)
            .udp(from.port(), to.port())
            .write(&mut packet, &payload)?;
        Ok(Self {
            teid: flow + 1,
            qfi: stream.tunnel.map(|tunnel| tunnel.qfi),
            packet,
            payload,
        })
    }

    fn frame(&self, from: Mac, to: Mac) -> Result<Vec<u8>> {
        let Some(qfi) = self.qfi else {
            return Ok([&to[..], &from, &[0x08, 0x00], &self.packet].concat());
        };
        let mut frame = Vec::new();
        PacketBuilder::ethernet2(from, to)
            .ipv4(GNB.octets(), N3.octets(), 64)
            .udp(gtpu::PORT, gtpu::PORT)
            .write(&mut frame, &gtpu::uplink(self.teid, qfi, &self.packet))?;
        Ok(frame)
    }

    /// Fails unless `frame` is what a UPF makes of it.
    fn check(&self, frame: &[u8]) -> Result<()> {
        let is_ours = |packet: &[u8]| packet.get(ADDRESSES_AT..) == self.packet.get(ADDRESSES_AT..);
        if self.qfi.is_some() {
            let is_bare = frame.get(ETHERNET..).is_some_and(is_ours);
            ensure!(is_bare, "it was not taken out of its tunnel");
        } else {
            let is_wrapped = matches!(
                downlink(frame).and_then(gtpu::read),
                Some((teid, Downlink::Packet(inner))) if teid == self.teid && is_ours(inner)
            );
            ensure!(is_wrapped, "it was not put into its tunnel");
        }
        Ok(())
    }
}

/// The GTP-U message, if `frame` has one from the UPF to the base station.
fn downlink(frame: &[u8]) -> Option<&[u8]> {
    let sliced = SlicedPacket::from_ethernet(frame).ok()?;
    let (NetSlice::Ipv4(ip), TransportSlice::Udp(udp)) = (sliced.net?, sliced.transport?) else {
        return None;
    };
    let ends = (ip.header().source_addr(), ip.header().destination_addr());
    (ends == (N3, GNB) && udp.destination_port() == gtpu::PORT).then(|| udp.payload())
}

/// Probes reach the tester's Linux, which must not send them on if it happens to be a router.
struct NotForwarding<'a> {
    port: &'a Link,
    key: String,
}

impl<'a> NotForwarding<'a> {
    fn on(port: &'a Link) -> Result<Option<Self>> {
        let key = format!("net/ipv4/conf/{}/forwarding", port.name());
        if port.namespace().sysctl(&key)? == "0" {
            return Ok(None);
        }
        port.namespace().set_sysctl(&key, "0")?;
        Ok(Some(Self { port, key }))
    }
}

impl Drop for NotForwarding<'_> {
    fn drop(&mut self) {
        let _ = self.port.namespace().set_sysctl(&self.key, "1");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_upfs_work_passes() -> Result<()> {
        let streams = Directions::Both.streams();
        let (up, down) = (Probe::new(&streams[0], 4)?, Probe::new(&streams[1], 4)?);
        for probe in [&up, &down] {
            assert!(probe.check(&probe.frame([2; 6], [4; 6])?).is_err());
        }
        up.check(&[&[0; ETHERNET][..], &up.packet].concat())?;
        for (teid, is_right) in [(5, true), (6, false)] {
            let mut frame = Vec::new();
            PacketBuilder::ethernet2([2; 6], [4; 6])
                .ipv4(N3.octets(), GNB.octets(), 64)
                .udp(gtpu::PORT, gtpu::PORT)
                .write(&mut frame, &gtpu::uplink(teid, 9, &down.packet))?;
            assert_eq!(down.check(&frame).is_ok(), is_right);
        }
        Ok(())
    }
}
