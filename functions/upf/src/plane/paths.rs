//! Signalling with tunnel peers: echoes, error indications and end markers.

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};

use super::gtpu::{self, Container, Message, Outer};
use super::{Plane, Wire};
use crate::n4::Event;
use crate::rules::Tunnel;

/// An end marker lets the packets that met the old rules go first. This is more than a clock tick.
const MARKER_DELAY_NS: u64 = 5_000_000;
/// No marker is relayed while this many wait.
const MAX_MARKERS: usize = 4096;
/// A thousand echo responses a second, and two hundred at once.
const ECHO_NS: u64 = 1_000_000;
const ECHO_BURST: u64 = 200;
/// A peer is silent once this many echo requests in a row are unanswered, the latest apart.
pub(super) const SILENT_AFTER: u32 = 3;

/// An end marker, and where it goes.
pub(super) type Marker = (Tunnel, Option<Container>);

#[derive(Default)]
pub(super) struct Paths {
    started_ns: Option<u64>,
    /// Those whose delay has yet to start.
    pub new_markers: Vec<Marker>,
    markers: VecDeque<(u64, Marker)>,
    /// When all echo responses so far are paid for.
    echoes_paid_ns: u64,
    probed_ns: u64,
    sequence: u16,
}

impl Paths {
    pub fn start(&mut self, now_ns: u64) {
        if self.started_ns.is_none() {
            (self.started_ns, self.probed_ns) = (Some(now_ns), now_ns);
        }
    }

    fn may_echo(&mut self, now_ns: u64) -> bool {
        let may = self.echoes_paid_ns < now_ns + ECHO_BURST * ECHO_NS;
        if may {
            self.echoes_paid_ns = self.echoes_paid_ns.max(now_ns) + ECHO_NS;
        }
        may
    }
}

/// Whether an answer would go to one host.
fn is_answerable(address: IpAddr) -> bool {
    !address.is_unspecified() && !address.is_multicast() && address != IpAddr::from([255; 4])
}

impl Plane {
    /// Takes a datagram from the UDP socket on `local`, port 2152, which came by `port` or by an
    /// interface that is none.
    pub fn receive(
        &mut self,
        now_ns: u64,
        (local, port): (IpAddr, Option<u16>),
        peer: SocketAddr,
        payload: &[u8],
        wire: &mut impl Wire,
    ) {
        match gtpu::parse(payload) {
            None => self.stats.malformed += 1,
            Some(Message::Pdu) => match gtpu::packet(local, peer, payload) {
                Some(packet) => self.receive_pdu(now_ns, port, packet, wire),
                None => self.stats.malformed += 1,
            },
            Some(Message::EchoRequest { sequence }) => {
                if is_answerable(peer.ip()) && self.paths.may_echo(now_ns) {
                    wire.send_tunnel(local, peer, 0, &gtpu::echo_response(sequence));
                    self.stats.echoes_answered += 1;
                } else {
                    self.stats.replies_limited += 1;
                }
            }
            Some(Message::EchoResponse) => {
                if let Some(peer) = self.tables.peers.get_mut(&peer.ip()) {
                    peer.unanswered = 0;
                }
            }
            Some(Message::ErrorIndication(tunnel)) => {
                self.stats.error_indications_received += 1;
                if self.tables.peers.contains_key(&tunnel.address) {
                    self.events.push_back(Event::ErrorIndication(tunnel));
                }
            }
            Some(Message::EndMarker { teid, container }) => {
                if self.paths.new_markers.len() + self.paths.markers.len() < MAX_MARKERS {
                    self.paths
                        .new_markers
                        .extend(self.tables.relays(teid, container));
                } else {
                    self.stats.replies_limited += 1;
                }
            }
            Some(Message::Other) => {}
        }
    }

    /// Answers a G-PDU with an unknown TEID, or else an unknown extension. The C limits the rate.
    pub(super) fn complain(
        &mut self,
        outer: &Outer,
        teid: Option<u32>,
        now_ns: u64,
        wire: &mut impl Wire,
    ) {
        let running_ns = now_ns.saturating_sub(self.paths.started_ns.unwrap_or(now_ns));
        let quiet = u128::from(running_ns) < self.settings.quiet_start.as_nanos();
        if !is_answerable(outer.source) || (quiet && teid.is_some()) {
            self.stats.replies_limited += 1;
            return;
        }
        let local = outer.destination;
        let message = teid.map_or_else(gtpu::supported_extensions, |teid| {
            let mut advertised = self.settings.advertised.iter().copied();
            let known_as = advertised.find(|address| address.is_ipv4() == local.is_ipv4());
            self.stats.error_indications_sent += 1;
            gtpu::error_indication(teid, known_as.unwrap_or(local))
        });
        wire.send_tunnel(
            local,
            SocketAddr::new(outer.source, gtpu::PORT),
            0,
            &message,
        );
    }

    fn send_to(&self, peer: IpAddr, message: &[u8], wire: &mut impl Wire) {
        if let Some(source) = self.settings.source_for(peer) {
            let peer = SocketAddr::new(peer, gtpu::PORT);
            wire.send_tunnel(self.settings.n3[source], peer, 0, message);
        }
    }

    /// Sends the end markers and echo requests that are due. Gives the time of the next.
    pub(super) fn tend_paths(&mut self, now_ns: u64, wire: &mut impl Wire) -> Option<u64> {
        let new = self.paths.new_markers.drain(..);
        self.paths
            .markers
            .extend(new.map(|marker| (now_ns + MARKER_DELAY_NS, marker)));
        while let Some(&(_, (tunnel, container))) =
            self.paths.markers.front().filter(|m| m.0 <= now_ns)
        {
            self.paths.markers.pop_front();
            self.send_to(
                tunnel.address,
                &gtpu::end_marker(tunnel.teid, container),
                wire,
            );
            self.stats.end_markers_sent += 1;
        }
        let marker_ns = self.paths.markers.front().map(|&(due_ns, _)| due_ns);
        marker_ns.into_iter().chain(self.probe(now_ns, wire)).min()
    }

    fn probe(&mut self, now_ns: u64, wire: &mut impl Wire) -> Option<u64> {
        let interval_ns = self.settings.echo_interval?.as_nanos() as u64;
        if now_ns >= self.paths.probed_ns + interval_ns {
            self.paths.probed_ns = now_ns;
            self.paths.sequence = self.paths.sequence.wrapping_add(1);
            let request = gtpu::echo_request(self.paths.sequence);
            for &peer in self.tables.peers.keys() {
                self.send_to(peer, &request, wire);
            }
            for peer in self.tables.peers.values_mut() {
                peer.unanswered += 1;
            }
        }
        Some(self.paths.probed_ns + interval_ns)
    }
}
