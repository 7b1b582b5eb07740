//! Carries packets between a UDP socket, the UPF and a tun device.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Write};
use std::net::{SocketAddrV4, UdpSocket};
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Context, Result};
use etherparse::{IpNumber, Ipv4Header, UdpHeader};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::socket::{MsgFlags, MultiHeaders, SockaddrIn, recvmmsg, sendmmsg};
use twinpath_datapath::user::{BATCH, Buffer, Chain, CpuSlot};
use twinpath_datapath::{Verdict, now_ns};
use twinpath_linux::Tun;

use crate::gtpu;
use crate::subscribers::N3;

/// The function takes Ethernet frames, but neither a socket nor a tun device gives one.
const ETHERNET: [u8; 14] = [2, 0, 0, 0, 0, 1, 2, 0, 0, 0, 0, 2, 0x08, 0x00];
const OUTER: usize = ETHERNET.len() + Ipv4Header::MIN_LEN + UdpHeader::LEN;
const DESTINATION_AT: usize = ETHERNET.len() + 16;
/// Where in its slot Linux puts a packet. A tunnel's headers fit in front.
const START: usize = 128;
/// An odd number of cache lines, so that the slots' heads fall into different sets.
const SLOT: usize = 27 * 64;
/// How soon an idle relay sees that it should stop.
const PATIENCE_MS: u8 = 20;

/// What all relays share. Neither the socket nor the device ever blocks.
pub struct Shared {
    pub n3: UdpSocket,
    pub tun: Tun,
    pub chain: Chain,
    pub stop: AtomicBool,
}

/// One thread's work.
pub struct Relay {
    shared: Arc<Shared>,
    cpu_slot: CpuSlot,
    slots: Box<[[u8; SLOT]; BATCH]>,
    /// Where in each slot its frame is.
    frames: Vec<Range<usize>>,
    received: MultiHeaders<SockaddrIn>,
    sent: MultiHeaders<SockaddrIn>,
}

impl Relay {
    pub fn new(shared: Arc<Shared>, cpu_slot: CpuSlot) -> Self {
        Self {
            shared,
            cpu_slot,
            slots: Box::new([[0; SLOT]; BATCH]),
            frames: Vec::with_capacity(BATCH),
            received: MultiHeaders::preallocate(BATCH, None),
            sent: MultiHeaders::preallocate(BATCH, None),
        }
    }

    /// Serves these directions until it is stopped. A batch of each takes its turn.
    pub fn run(&mut self, uplink: bool, downlink: bool) -> Result<()> {
        let shared = self.shared.clone();
        let wanted = |yes| match yes {
            true => PollFlags::POLLIN,
            false => PollFlags::empty(),
        };
        let mut fds = [(shared.n3.as_fd(), uplink), (shared.tun.as_fd(), downlink)]
            .map(|(fd, yes)| PollFd::new(fd, wanted(yes)));
        while !shared.stop.load(Relaxed) {
            match poll(&mut fds, PATIENCE_MS) {
                Err(Errno::EINTR) => continue,
                ready => ready.context("cannot wait for packets")?,
            };
            if fds[0].any() == Some(true) {
                self.read_tunnels().context("cannot receive from N3")?;
                self.run_function();
                self.write_packets().context("cannot write to the tun")?;
            }
            if fds[1].any() == Some(true) {
                self.read_packets().context("cannot read from the tun")?;
                self.run_function();
                self.send_tunnels().context("cannot send to N3")?;
            }
        }
        Ok(())
    }

    /// Takes G-PDUs, and puts back the headers that Linux has taken off.
    fn read_tunnels(&mut self) -> Result<()> {
        let slots = self.slots.each_mut();
        let mut rooms = slots.map(|slot| [IoSliceMut::new(&mut slot[START..])]);
        let (fd, flags) = (self.shared.n3.as_raw_fd(), MsgFlags::empty());
        let mut datagrams = [None; BATCH];
        match recvmmsg(fd, &mut self.received, &mut rooms, flags, None) {
            Err(Errno::EAGAIN) => {}
            messages => (datagrams.iter_mut().zip(messages?))
                .for_each(|(place, it)| *place = it.address.map(|from| (from, it.bytes))),
        }
        self.frames.clear();
        let datagrams = datagrams.into_iter().map_while(|it| it);
        for (slot, (from, len)) in self.slots.iter_mut().zip(datagrams) {
            let udp = UdpHeader::without_ipv4_checksum(from.port(), gtpu::PORT, len)?;
            let [from, to] = [from.ip(), N3].map(|it| it.octets());
            let mut ip = Ipv4Header::new(udp.length, 64, IpNumber::UDP, from, to)?;
            ip.header_checksum = ip.calc_header_checksum();
            let mut room = &mut slot[START - OUTER..START];
            for header in [&ETHERNET[..], &ip.to_bytes(), &udp.to_bytes()] {
                room.write_all(header)?;
            }
            self.frames.push(START - OUTER..START + len);
        }
        Ok(())
    }

    /// A tun device gives one packet a call.
    fn read_packets(&mut self) -> io::Result<()> {
        self.frames.clear();
        for slot in self.slots.iter_mut() {
            let len = match self.shared.tun.read(&mut slot[START..]) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                len => len?,
            };
            slot[START - ETHERNET.len()..START].copy_from_slice(&ETHERNET);
            self.frames.push(START - ETHERNET.len()..START + len);
        }
        Ok(())
    }

    /// Empties the frames that are not to be sent.
    fn run_function(&mut self) {
        let now_ns = now_ns();
        let buffers = (self.slots.iter_mut().zip(&self.frames)).map(|(slot, frame)| Buffer {
            memory: slot,
            frame: frame.clone(),
            missing: 0,
            now_ns,
        });
        let outcomes = self.cpu_slot.run(&self.shared.chain, buffers);
        for (frame, outcome) in self.frames.iter_mut().zip(outcomes) {
            *frame = match outcome.verdict {
                Verdict::Bounce => outcome.frame,
                _ => 0..0,
            };
        }
    }

    /// Linux routes and sends each within the call.
    fn write_packets(&self) -> io::Result<()> {
        for frame in leaving(&self.slots, &self.frames) {
            self.shared.tun.write(&frame[ETHERNET.len()..])?;
        }
        Ok(())
    }

    /// Leaves the outer headers to Linux. What the socket has no room for is lost.
    fn send_tunnels(&mut self) -> nix::Result<()> {
        let mut messages = [[IoSlice::new(&[])]; BATCH];
        let mut peers = [None; BATCH];
        let mut count = 0;
        for frame in leaving(&self.slots, &self.frames) {
            let (headers, message) = frame.split_at(OUTER);
            let peer: [u8; 4] = std::array::from_fn(|at| headers[DESTINATION_AT + at]);
            let peer = SocketAddrV4::new(peer.into(), gtpu::PORT);
            (messages[count], peers[count]) = ([IoSlice::new(message)], Some(peer.into()));
            count += 1;
        }
        let (fd, flags) = (self.shared.n3.as_raw_fd(), MsgFlags::empty());
        let (messages, peers) = (&messages[..count], &peers[..count]);
        match sendmmsg(fd, &mut self.sent, messages, peers, [], flags) {
            Ok(_) | Err(Errno::EAGAIN | Errno::ENOBUFS) => Ok(()),
            Err(error) => Err(error),
        }
    }
}

fn leaving<'a>(
    slots: &'a [[u8; SLOT]; BATCH],
    frames: &'a [Range<usize>],
) -> impl Iterator<Item = &'a [u8]> {
    let frames = slots.iter().zip(frames);
    (frames.map(|(slot, frame)| &slot[frame.clone()])).filter(|frame| !frame.is_empty())
}
