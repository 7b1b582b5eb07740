//! The slow path's packets: those that are punted, buffered, reassembled or sent by the host.

use std::collections::{HashMap, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use twinpath_datapath::Punt;
use twinpath_datapath::layout::{self, upf_note};

use super::buffers::{Buffers, Waiting};
use super::gtpu::{self, Outer};
use super::runner::SlowRequest;
use super::settings::{ANY_NETWORK, strictest_port};
use super::{Plane, Wire};
use crate::n4::{Buffered, Event, Seid};
use crate::rules::NetworkIndex;

/// Packets in one `poll`, so that PFCP gets its turn. A buffer is always emptied whole.
const BUDGET: usize = 256;
const SWEEP_NS: u64 = 1_000_000_000;
/// Of the packets that find a buffer full, this many between two sweeps are looked at for a flow
/// that has yet to raise its event.
const MAX_OVERFLOW: u32 = 256;
const UDP_HEADER: usize = 8;

#[derive(Default)]
pub(super) struct Slow {
    pub buffers: Buffers,
    /// Sessions whose queue words are held until their buffered packets have met the new rules.
    releases: VecDeque<Seid>,
    notified: HashMap<Seid, Notified>,
    sweep_ns: u64,
}

/// The events that a session has raised. A change of its rules or a sweep lets it raise them again.
struct Notified {
    since_ns: u64,
    /// By PDR and QFI.
    flows: Vec<(u16, u8)>,
    overflow: u32,
}

impl Plane {
    /// Before a session's new rules are published.
    pub(super) fn hold_buffer(&mut self, seid: Seid, buffered: Buffered) {
        self.slow.notified.remove(&seid);
        if buffered == Buffered::Discard {
            self.stats.buffer_drops += self.slow.buffers.take(seid).len() as u64;
        }
        let Some(queues) = self.tables.queues(seid) else {
            return;
        };
        if self.slow.buffers.len(seid) > 0 {
            queues.iter().for_each(|queue| queue.hold());
            self.slow.releases.push_back(seid);
        }
        queues.iter().for_each(|queue| queue.set_full(false));
    }

    /// Runs the buffered packets of the next session whose rules have changed, and counts them.
    fn release_next(&mut self, now_ns: u64, wire: &mut impl Wire) -> Option<usize> {
        let seid = self.slow.releases.pop_front()?;
        let packets = self.slow.buffers.take(seid);
        let count = packets.len();
        for waiting in packets {
            self.stats.released += u64::from(self.run(waiting, now_ns, wire));
        }
        for queue in self.tables.queues(seid).into_iter().flatten() {
            queue.advance();
        }
        Some(count)
    }

    /// Does a bounded amount of work on punted packets, buffers and timers.
    ///
    /// Call it when the doorbell rings, after changing sessions or receiving, and within the time
    /// that it gives.
    pub fn poll(&mut self, now_ns: u64, wire: &mut impl Wire) -> Option<Duration> {
        self.paths.start(now_ns);
        let mut done = 0;
        // What is in the ring came after all that is buffered.
        while done < BUDGET {
            if let Some(count) = self.release_next(now_ns, wire) {
                done += count.max(1);
            } else if let Some(punt) = self.punts.pop() {
                self.take_punt(punt, now_ns, wire);
                done += 1;
            } else {
                break;
            }
        }
        let timers = [self.sweep(now_ns), self.tend_paths(now_ns, wire)];
        let next_ns = timers
            .into_iter()
            .flatten()
            .chain((done >= BUDGET).then_some(now_ns));
        next_ns
            .min()
            .map(|due| Duration::from_nanos(due.saturating_sub(now_ns)))
    }

    /// Drops what has been buffered too long, and lets flows raise their events again. Gives the
    /// time to do so again.
    fn sweep(&mut self, now_ns: u64) -> Option<u64> {
        if self.slow.buffers.total.packets == 0 && self.slow.notified.is_empty() {
            return None;
        }
        if now_ns >= self.slow.sweep_ns {
            self.slow.sweep_ns = now_ns + SWEEP_NS;
            let reopen = |seid| {
                let queues = self.tables.queues(seid).into_iter().flatten();
                queues.for_each(|queue| queue.set_full(false));
            };
            let oldest = now_ns.saturating_sub(self.settings.buffer_time.as_nanos() as u64);
            self.stats.buffer_drops += self.slow.buffers.expire(oldest, reopen);
            self.slow.notified.retain(|&seid, it| {
                let is_recent = now_ns < it.since_ns + SWEEP_NS;
                if !is_recent {
                    reopen(seid);
                }
                is_recent
            });
        }
        Some(self.slow.sweep_ns)
    }

    fn take_punt(&mut self, punt: Punt, now_ns: u64, wire: &mut impl Wire) {
        let note: upf_note = bytemuck::cast(punt.note);
        let (seid, kind) = (Seid(note.subject), u32::from(note.kind));
        match kind {
            layout::UPF_NOTE_USAGE => self.events.push_back(Event::Usage(seid)),
            layout::UPF_NOTE_UNKNOWN_TEID | layout::UPF_NOTE_UNKNOWN_EXTENSION => {
                let teid = (kind == layout::UPF_NOTE_UNKNOWN_TEID).then_some(note.subject as u32);
                if let Some(outer) = Outer::of(&punt.packet) {
                    self.complain(&outer, teid, now_ns, wire);
                }
            }
            // Its TEID or address may be another subscriber's by now.
            _ if self.tables.session(seid).is_none() => self.stats.buffer_drops += 1,
            _ => {
                let is_ours = |it: Outer| self.settings.n3.contains(&it.source);
                let has_looped =
                    note.network == ANY_NETWORK && Outer::of(&punt.packet).is_some_and(is_ours);
                let request = SlowRequest {
                    packet: punt.packet,
                    port: if has_looped {
                        self.strictest_port()
                    } else {
                        Some(punt.port)
                    },
                    network: note.network,
                    policed: true,
                };
                let since_ns = now_ns;
                self.run(Waiting { request, since_ns }, now_ns, wire);
                if let (layout::UPF_NOTE_QUEUED, Some(queues)) = (kind, self.tables.queues(seid)) {
                    queues[usize::from(note.direction)].advance();
                }
            }
        }
    }

    /// A packet that no engine has run.
    fn run_fresh(&mut self, request: SlowRequest, now_ns: u64, wire: &mut impl Wire) {
        while self.release_next(now_ns, wire).is_some() {}
        let since_ns = now_ns;
        self.run(Waiting { request, since_ns }, now_ns, wire);
    }

    /// Takes an IP packet that Linux has routed to a subscriber. Without a network, the pools tell.
    pub fn receive_plain(
        &mut self,
        now_ns: u64,
        network: Option<NetworkIndex>,
        packet: &[u8],
        wire: &mut impl Wire,
    ) {
        let request = SlowRequest {
            packet: packet.to_vec(),
            port: None,
            network: network.unwrap_or(ANY_NETWORK),
            policed: false,
        };
        self.run_fresh(request, now_ns, wire);
    }

    /// Takes a G-PDU that came by way of Linux, in its IP packet.
    pub(super) fn receive_pdu(
        &mut self,
        now_ns: u64,
        port: Option<u16>,
        packet: Vec<u8>,
        wire: &mut impl Wire,
    ) {
        let request = SlowRequest {
            packet,
            port: port.or_else(|| self.strictest_port()),
            network: ANY_NETWORK,
            policed: false,
        };
        self.run_fresh(request, now_ns, wire);
    }

    fn strictest_port(&self) -> Option<u16> {
        let followers = self.runner.as_ref()?.chains.followers.iter().enumerate();
        let is_n3 = |at: usize| self.settings.ports.get(at).is_none_or(|port| port.n3);
        strictest_port(followers.map(|(at, it)| (is_n3(at), it.len()))).map(|at| at as u16)
    }

    /// Sends, buffers or drops a packet. True if it was sent.
    fn run(&mut self, waiting: Waiting, now_ns: u64, wire: &mut impl Wire) -> bool {
        let ran = self
            .runner
            .as_mut()
            .and_then(|runner| runner.run(&waiting.request, now_ns));
        let Some((note, packet)) = ran else {
            return false;
        };
        match (u32::from(note.kind), Outer::of(packet)) {
            (layout::UPF_NOTE_QUEUED, _) => {
                self.buffer(&note, waiting, now_ns);
                return false;
            }
            (layout::UPF_NOTE_WRAPPED, Some(outer)) => {
                let peer = SocketAddr::new(outer.destination, gtpu::PORT);
                let payload = packet.get(outer.length + UDP_HEADER..).unwrap_or_default();
                wire.send_tunnel(outer.source, peer, outer.tos, payload);
            }
            (layout::UPF_NOTE_UNWRAPPED, Some(outer)) if wire.is_local(outer.destination) => {
                self.stats.forbidden += 1;
                return false;
            }
            (layout::UPF_NOTE_UNWRAPPED, Some(outer)) => {
                let network = self.settings.networks.get(usize::from(note.network));
                let ipv4 = matches!(outer.destination, IpAddr::V4(_));
                wire.send_plain(note.network, network.and_then(|n| n.gateway(ipv4)), packet);
            }
            (layout::UPF_NOTE_ALLOWED, _) => wire.send_plain(note.network, None, packet),
            _ => return false,
        }
        true
    }

    fn buffer(&mut self, note: &upf_note, mut waiting: Waiting, now_ns: u64) {
        let seid = Seid(note.subject);
        let (Some(session), Some(queues)) = (self.tables.session(seid), self.tables.queues(seid))
        else {
            return;
        };
        if note.notify != 0 {
            let notified = self.slow.notified.entry(seid).or_insert(Notified {
                since_ns: now_ns,
                flows: Vec::new(),
                overflow: 0,
            });
            if !notified.flows.contains(&(note.pdr, note.qfi)) {
                notified.flows.push((note.pdr, note.qfi));
                self.events.push_back(Event::DownlinkData {
                    seid,
                    pdr: note.pdr,
                    qfi: Some(note.qfi).filter(|&qfi| qfi != 0),
                });
            }
        }
        waiting.request.policed = true;
        let most = self.settings.buffer_packets;
        let most = session
            .buffer_packets
            .map_or(most, |suggested| suggested.min(most));
        if self.slow.buffers.len(seid) >= most.into() {
            self.stats.buffer_drops += 1;
            // The fast path can drop the rest, unless the SMF is yet to hear of a flow.
            let is_heard = self.slow.notified.get_mut(&seid).is_some_and(|it| {
                it.overflow += 1;
                it.flows.len() >= session.notifying.into() || it.overflow >= MAX_OVERFLOW
            });
            if session.notifying == 0 || is_heard {
                queues[usize::from(note.direction)].set_full(true);
            }
        } else if !self
            .slow
            .buffers
            .push(seid, waiting, self.settings.buffer_bytes)
        {
            self.stats.buffer_drops += 1;
        }
    }
}
