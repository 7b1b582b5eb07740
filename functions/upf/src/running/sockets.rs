//! The UPF's ways in and out through Linux.

use std::collections::HashMap;
use std::io::{self, IoSliceMut};
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::fd::AsRawFd;

use anyhow::{Result, anyhow};
use nix::sys::socket::{
    ControlMessageOwned, MsgFlags, MultiHeaders, SockaddrStorage, recvmmsg, setsockopt, sockopt,
};
use socket2::{Domain, Socket, Type};
use tracing::debug;
use twinpath_core::claims::GTPU_PORT;
use twinpath_host::{Lookup, Way};
use twinpath_linux::sockopt::set_option;

use super::routes::{Routes, Strays};
use crate::config::{self, PFCP_PORT};
use crate::n4::Datagram;
use crate::plane::Wire;
use crate::rules::NetworkIndex;

/// The room for each datagram of a batch.
pub(super) const MAX_DATAGRAM_BYTES: usize = 1 << 16;
/// Of the addresses that Linux has been asked about.
const MAX_REMEMBERED: usize = 1 << 16;
/// Linux doubles it. That holds over a second of requests, at 10,000 a second.
const BUFFER_BYTES: usize = 16 << 20;
const UDP_NO_CHECK6_RX: libc::c_int = 102;

/// A socket on one address, so that replies come from the address that was spoken to, and an SMF
/// on the same host can have the same port.
pub(super) struct Bound {
    pub address: IpAddr,
    pub socket: UdpSocket,
    /// As last set.
    tos: u8,
}

/// A datagram that has been received.
pub(super) struct Arrival {
    pub from: SocketAddr,
    /// The interface that it came by.
    pub ifindex: u32,
    length: usize,
}

pub(super) struct Sockets {
    pub n4: Vec<Bound>,
    pub outlet: Outlet,
}

/// What the slow path sends through.
pub(super) struct Outlet {
    pub n3: Vec<Bound>,
    pub routes: Routes,
    lookup: Lookup,
    /// Whether each is the host's. Clear it when the host changes.
    pub known: HashMap<IpAddr, bool>,
    /// Packets and datagrams that Linux did not take.
    pub failures: u64,
}

impl Sockets {
    pub fn open(instance: &str, settings: &config::Upf) -> Result<Self> {
        let bind_all = |key, addresses: &[IpAddr], port| {
            let bound = addresses.iter().map(|&address| {
                Bound::new(address, port).map_err(|error| explain(key, address, port, &error))
            });
            bound.collect::<Result<Vec<_>>>()
        };
        Ok(Self {
            n4: bind_all("n4", &settings.n4, PFCP_PORT)?,
            outlet: Outlet {
                n3: bind_all("n3", &settings.n3, GTPU_PORT)?,
                routes: Routes::new(instance)?,
                known: HashMap::new(),
                lookup: Lookup::new()?,
                failures: 0,
            },
        })
    }

    pub fn send_pfcp(&mut self, datagram: &Datagram) {
        let sent = at(&mut self.n4, datagram.from)
            .and_then(|bound| bound.socket.send_to(&datagram.bytes, datagram.to));
        self.outlet.note(sent);
    }
}

fn explain(key: &str, address: IpAddr, port: u16, error: &io::Error) -> anyhow::Error {
    match error.kind() {
        io::ErrorKind::AddrInUse => anyhow!(
            "`{key}`: another program has UDP port {port} on {address}, or on all addresses\n\
             help: `ss -ulpn sport = {port}` names it; stop it if it is a UPF, \
             or give it an address of its own"
        ),
        _ => anyhow!("`{key}`: cannot listen on UDP port {port} of {address}: {error}"),
    }
}

fn at(all: &mut [Bound], address: IpAddr) -> io::Result<&mut Bound> {
    let found = all.iter_mut().find(|bound| bound.address == address);
    found.ok_or(io::ErrorKind::AddrNotAvailable.into())
}

fn domain(address: IpAddr) -> Domain {
    Domain::for_address((address, 0).into())
}

impl Bound {
    fn new(address: IpAddr, port: u16) -> io::Result<Self> {
        let socket = Socket::new(domain(address), Type::DGRAM.nonblocking(), None)?;
        // At boot, the host gets its addresses later.
        setsockopt(&socket, sockopt::IpFreebind, &true)?;
        match address {
            IpAddr::V4(_) => setsockopt(&socket, sockopt::Ipv4PacketInfo, &true)?,
            IpAddr::V6(_) => setsockopt(&socket, sockopt::Ipv6RecvPacketInfo, &true)?,
        }
        socket.bind(&SocketAddr::new(address, port).into())?;
        let socket = UdpSocket::from(socket);
        // Going past the host's limits takes CAP_NET_ADMIN outside any user namespace.
        setsockopt(&socket, sockopt::RcvBufForce, &BUFFER_BYTES)
            .or_else(|_| setsockopt(&socket, sockopt::RcvBuf, &BUFFER_BYTES))?;
        setsockopt(&socket, sockopt::SndBufForce, &BUFFER_BYTES)
            .or_else(|_| setsockopt(&socket, sockopt::SndBuf, &BUFFER_BYTES))?;
        if address.is_ipv4() {
            let never_df = libc::IP_PMTUDISC_DONT;
            set_option(&socket, libc::IPPROTO_IP, libc::IP_MTU_DISCOVER, never_df)?;
        } else if port == GTPU_PORT {
            // RFC 6935 lets tunnels leave the checksum out.
            set_option(&socket, libc::IPPROTO_UDP, UDP_NO_CHECK6_RX, 1)?;
        }
        Ok(Self {
            address,
            socket,
            tos: 0,
        })
    }

    /// Takes as many datagrams as are waiting and fit, with one call.
    pub fn receive<'a>(&self, buffer: &'a mut [u8]) -> Vec<(Arrival, &'a [u8])> {
        let parts = buffer.chunks_exact_mut(MAX_DATAGRAM_BYTES);
        let mut parts: Vec<_> = parts.map(|it| [IoSliceMut::new(it)]).collect();
        let control = nix::cmsg_space!(libc::in6_pktinfo);
        let mut headers = MultiHeaders::<SockaddrStorage>::preallocate(parts.len(), Some(control));
        let (fd, flags) = (self.socket.as_raw_fd(), MsgFlags::MSG_DONTWAIT);
        let received = recvmmsg(fd, &mut headers, &mut parts, flags, None);
        let arrivals = received.into_iter().flatten().map(|message| {
            let from = message.address?;
            let ifindex = message.cmsgs().ok()?.find_map(|it| match it {
                ControlMessageOwned::Ipv4PacketInfo(info) => Some(info.ipi_ifindex as u32),
                ControlMessageOwned::Ipv6PacketInfo(info) => Some(info.ipi6_ifindex),
                _ => None,
            });
            let v4 = from.as_sockaddr_in().map(|&it| it.into());
            Some(Arrival {
                from: v4.or_else(|| from.as_sockaddr_in6().map(|&it| it.into()))?,
                ifindex: ifindex?,
                length: message.bytes,
            })
        });
        let arrivals: Vec<_> = arrivals.collect();
        let both = arrivals
            .into_iter()
            .zip(buffer.chunks_exact(MAX_DATAGRAM_BYTES));
        both.filter_map(|(arrival, part)| {
            let payload = &part[..arrival.as_ref()?.length];
            Some((arrival?, payload))
        })
        .collect()
    }

    fn send(&mut self, peer: SocketAddr, tos: u8, payload: &[u8]) -> io::Result<usize> {
        if tos != self.tos {
            let (level, name) = match self.address {
                IpAddr::V4(_) => (libc::IPPROTO_IP, libc::IP_TOS),
                IpAddr::V6(_) => (libc::IPPROTO_IPV6, libc::IPV6_TCLASS),
            };
            set_option(&self.socket, level, name, tos.into())?;
            self.tos = tos;
        }
        self.socket.send_to(payload, peer)
    }
}

impl Outlet {
    /// Routes the pools to the TUN, and their uplink to the gateways.
    pub fn serve(
        &mut self,
        settings: &config::Upf,
        sources: &[IpAddr],
        strays: &Strays,
    ) -> Result<()> {
        self.routes.set(&settings.networks, sources, strays)
    }

    /// Whether `address` is the host's own; `None` if Linux does not tell.
    pub fn is_own(&mut self, address: IpAddr) -> Option<bool> {
        if let Some(&known) = self.known.get(&address) {
            return Some(known);
        }
        let is_own = self.lookup.way_to(address).ok()? == Way::Local;
        if self.known.len() >= MAX_REMEMBERED {
            self.known.clear();
        }
        self.known.insert(address, is_own);
        Some(is_own)
    }

    fn note<T>(&mut self, sent: io::Result<T>) {
        if let Err(error) = sent {
            self.failures += 1;
            debug!("the UPF cannot send: {error}");
        }
    }
}

impl Wire for Outlet {
    fn send_tunnel(&mut self, local: IpAddr, peer: SocketAddr, tos: u8, payload: &[u8]) {
        let sent = at(&mut self.n3, local).and_then(|bound| bound.send(peer, tos, payload));
        self.note(sent);
    }

    fn send_plain(&mut self, _: NetworkIndex, gateway: Option<IpAddr>, packet: &[u8]) {
        // Without its rule, Linux would send it into another network.
        if gateway.is_some() && self.routes.failure.is_some() {
            self.failures += 1;
        } else {
            self.note(self.routes.tun.write(packet));
        }
    }

    fn is_local(&mut self, address: IpAddr) -> bool {
        // In doubt, the subscriber is kept out.
        self.is_own(address) != Some(false)
    }
}
