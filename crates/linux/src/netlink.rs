//! Requests, dumps and notifications over netlink.
//!
//! The library's parsers for whole messages fail on any one attribute that
//! they dislike, such as an alias that is not UTF-8 or a new kind of tunnel,
//! and a route that went missing for that reason would misdirect traffic. So
//! callers parse the fixed header with it, and pick what they need by [`Attrs`].

use std::cell::Cell;
use std::io;
use std::net::IpAddr;
use std::ops::ControlFlow;
use std::os::fd::{AsFd, BorrowedFd};

use netlink_packet_core::{
    DefaultNla, Emitable, NLA_HEADER_SIZE, NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP, NLM_F_DUMP_INTR,
    NLM_F_EXCL, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer, NetlinkHeader, NlasIterator,
    parse_i32, parse_ip, parse_u32,
};
use netlink_packet_route::AddressFamily;
use netlink_sys::{Socket, protocols::NETLINK_ROUTE};
use nix::sys::socket::{setsockopt, sockopt};

use crate::Family;

/// Dumps come in 32 KiB pieces, but a link's alternative names can take 64 KiB.
const MAX_DATAGRAM_BYTES: usize = 128 << 10;
/// Room for about ten thousand notifications.
const BACKLOG_BYTES: usize = 4 << 20;
/// Bounds one [`Subscription::drain`] while notifications keep coming.
const MAX_DRAIN_DATAGRAMS: usize = 1 << 16;

/// A socket for asking the kernel.
pub struct Netlink {
    socket: Socket,
    sequence: Cell<u32>,
}

impl Netlink {
    /// For rtnetlink.
    pub fn open() -> io::Result<Self> {
        Self::of(NETLINK_ROUTE)
    }

    pub fn of(protocol: isize) -> io::Result<Self> {
        let mut socket = Socket::new(protocol)?;
        socket.bind_auto()?;
        // Among other things, this keeps cached exceptions out of route dumps.
        socket.set_netlink_get_strict_chk(true)?;
        Ok(Self {
            socket,
            sequence: Cell::new(0),
        })
    }

    /// Calls `each` with every object of a kind. Fails with
    /// [`io::ErrorKind::Interrupted`] if the kernel says that they changed meanwhile.
    pub fn dump(&self, kind: u16, body: &[u8], mut each: impl FnMut(&[u8])) -> io::Result<()> {
        let each = |payload: &[u8]| {
            each(payload);
            ControlFlow::Continue(())
        };
        match self.exchange(kind, NLM_F_DUMP, body, each) {
            // A kernel built without such objects has none.
            Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => Ok(()),
            result => result,
        }
    }

    /// Dumps only up to the first object that `pick` takes. The rest stays in the socket.
    pub fn find<T>(
        self,
        kind: u16,
        body: &[u8],
        mut pick: impl FnMut(&[u8]) -> Option<T>,
    ) -> io::Result<Option<T>> {
        let mut found = None;
        self.exchange(kind, NLM_F_DUMP, body, |payload| {
            found = pick(payload);
            match found {
                Some(_) => ControlFlow::Break(()),
                None => ControlFlow::Continue(()),
            }
        })?;
        Ok(found)
    }

    /// Sends one request, and returns the reply, which is empty for a change.
    pub fn request(&self, kind: u16, flags: u16, body: &[u8]) -> io::Result<Vec<u8>> {
        let mut reply = Vec::new();
        self.exchange(kind, flags | NLM_F_ACK, body, |payload| {
            reply = payload.to_vec();
            ControlFlow::Continue(())
        })?;
        Ok(reply)
    }

    /// Adds an object. False if it was there.
    pub fn add(&self, kind: u16, body: &[u8]) -> io::Result<bool> {
        match self.request(kind, NLM_F_CREATE | NLM_F_EXCL, body) {
            Err(error) if error.raw_os_error() == Some(libc::EEXIST) => Ok(false),
            added => added.map(|_| true),
        }
    }

    /// Sends messages, each a type, flags and a body, as one datagram, and gives the first error.
    pub fn send_batch(&self, batch: impl Iterator<Item = (u16, u16, Vec<u8>)>) -> io::Result<()> {
        let batch = batch.flat_map(|(kind, flags, body)| self.message(kind, flags, &body));
        self.socket.send(&Vec::from_iter(batch), 0)?;
        // The kernel has handled them by now, and answers only those that failed.
        let (mut datagram, mut first) = (Vec::with_capacity(MAX_DATAGRAM_BYTES), None);
        loop {
            match receive(&self.socket, &mut datagram, libc::MSG_DONTWAIT) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                received => received?,
            }
            let errors = messages(&datagram).filter(|it| it.message_type() == NLMSG_ERROR);
            let mut codes = errors.filter_map(|it| parse_i32(it.payload().get(..4)?).ok());
            first = first.or(codes.find(|&code| code < 0));
        }
        first.map_or(Ok(()), |code| Err(io::Error::from_raw_os_error(-code)))
    }

    /// A request with the next sequence number.
    fn message(&self, kind: u16, flags: u16, body: &[u8]) -> Vec<u8> {
        self.sequence.set(self.sequence.get().wrapping_add(1));
        let mut header = NetlinkHeader::default();
        header.length = (header.buffer_len() + body.len()) as u32;
        header.message_type = kind;
        header.flags = flags | NLM_F_REQUEST;
        header.sequence_number = self.sequence.get();
        [&encode(&header), body].concat()
    }

    fn exchange(
        &self,
        kind: u16,
        flags: u16,
        body: &[u8],
        mut each: impl FnMut(&[u8]) -> ControlFlow<()>,
    ) -> io::Result<()> {
        self.socket.send(&self.message(kind, flags, body), 0)?;
        let sequence = self.sequence.get();

        let mut datagram = Vec::with_capacity(MAX_DATAGRAM_BYTES);
        let mut interrupted = false;
        loop {
            receive(&self.socket, &mut datagram, 0)?;
            for message in messages(&datagram).filter(|m| m.sequence_number() == sequence) {
                interrupted |= message.flags() & NLM_F_DUMP_INTR != 0;
                if !matches!(message.message_type(), NLMSG_DONE | NLMSG_ERROR) {
                    match each(message.payload()) {
                        ControlFlow::Continue(()) => continue,
                        ControlFlow::Break(()) => return Ok(()),
                    }
                }
                let code = message
                    .payload()
                    .get(..4)
                    .and_then(|code| parse_i32(code).ok());
                return match code {
                    Some(code @ ..0) => Err(io::Error::from_raw_os_error(-code)),
                    _ if interrupted => Err(io::ErrorKind::Interrupted.into()),
                    _ => Ok(()),
                };
            }
        }
    }
}

impl AsFd for Netlink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// A socket that hears the kernel's notifications.
pub struct Subscription {
    socket: Socket,
    datagram: Vec<u8>,
    overflowed: bool,
}

impl Subscription {
    /// For rtnetlink.
    pub fn open(groups: &[u32]) -> io::Result<Self> {
        Self::of(NETLINK_ROUTE, groups)
    }

    pub fn of(protocol: isize, groups: &[u32]) -> io::Result<Self> {
        let mut socket = Socket::new(protocol)?;
        socket.bind_auto()?;
        // Going past net.core.rmem_max takes a privilege; less room only means more dumps.
        setsockopt(&socket, sockopt::RcvBufForce, &BACKLOG_BYTES)
            .or_else(|_| setsockopt(&socket, sockopt::RcvBuf, &BACKLOG_BYTES))?;
        for &group in groups {
            socket.add_membership(group)?;
        }
        Ok(Self {
            socket,
            datagram: Vec::with_capacity(MAX_DATAGRAM_BYTES),
            overflowed: false,
        })
    }

    /// Calls `each` with the type and payload of the waiting notifications.
    /// Returns whether any were lost.
    pub fn drain(&mut self, mut each: impl FnMut(u16, &[u8])) -> io::Result<bool> {
        self.drain_with_flags(|kind, _, payload| each(kind, payload))
    }

    /// Likewise, with each one's flags after its type.
    pub fn drain_with_flags(&mut self, mut each: impl FnMut(u16, u16, &[u8])) -> io::Result<bool> {
        for _ in 0..MAX_DRAIN_DATAGRAMS {
            match receive(&self.socket, &mut self.datagram, libc::MSG_DONTWAIT) {
                Ok(()) => messages(&self.datagram)
                    .for_each(|m| each(m.message_type(), m.flags(), m.payload())),
                Err(error) => match error.raw_os_error() {
                    // After ENOBUFS the kernel drops in silence until the queue is empty.
                    Some(libc::EAGAIN) => return Ok(std::mem::take(&mut self.overflowed)),
                    Some(libc::ENOBUFS | libc::EMSGSIZE) => self.overflowed = true,
                    _ => return Err(error),
                },
            }
        }
        Ok(self.overflowed)
    }
}

impl AsFd for Subscription {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

fn receive(socket: &Socket, datagram: &mut Vec<u8>, flags: i32) -> io::Result<()> {
    loop {
        datagram.clear();
        return match socket.recv(datagram, flags | libc::MSG_TRUNC) {
            Ok(length) if length > datagram.len() => {
                Err(io::Error::from_raw_os_error(libc::EMSGSIZE))
            }
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            result => result.map(drop),
        };
    }
}

fn messages(mut datagram: &[u8]) -> impl Iterator<Item = NetlinkBuffer<&[u8]>> {
    std::iter::from_fn(move || {
        let message = NetlinkBuffer::new_checked(datagram).ok()?;
        let length = (message.length() as usize).next_multiple_of(4);
        datagram = datagram.get(length..).unwrap_or_default();
        Some(message)
    })
}

/// The bytes of a header, an attribute or a whole payload.
pub fn encode(value: &impl Emitable) -> Vec<u8> {
    let mut bytes = vec![0; value.buffer_len()];
    value.emit(&mut bytes);
    bytes
}

/// The bytes of one attribute.
pub fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    encode(&DefaultNla::new(kind, value.to_vec()))
}

/// The family of a route to `address`, and the attribute that names it.
pub fn destination(address: IpAddr) -> (AddressFamily, Vec<u8>) {
    match address {
        IpAddr::V4(ip) => (AddressFamily::Inet, attribute(libc::RTA_DST, &ip.octets())),
        IpAddr::V6(ip) => (AddressFamily::Inet6, attribute(libc::RTA_DST, &ip.octets())),
    }
}

/// None for the other families that share these messages: bridges, MPLS, multicast routing.
pub(crate) fn ip_family(family: AddressFamily) -> Option<Family> {
    match family {
        AddressFamily::Inet => Some(Family::V4),
        AddressFamily::Inet6 => Some(Family::V6),
        _ => None,
    }
}

/// A string attribute, which Linux does not require to be UTF-8.
pub fn text(value: &[u8]) -> String {
    String::from_utf8_lossy(value.strip_suffix(&[0]).unwrap_or(value)).into_owned()
}

/// A run of attributes, decoded on demand.
#[derive(Clone, Copy)]
pub struct Attrs<'a>(pub &'a [u8]);

impl<'a> Attrs<'a> {
    /// Those that follow `header` in `payload`.
    pub fn after(header: &impl Emitable, payload: &'a [u8]) -> Self {
        Self(payload.get(header.buffer_len()..).unwrap_or_default())
    }

    pub fn iter(self) -> impl Iterator<Item = (u16, &'a [u8])> {
        NlasIterator::new(self.0).flatten().map(|nla| {
            let value = NLA_HEADER_SIZE..usize::from(nla.length());
            (nla.kind(), &nla.into_inner()[value])
        })
    }

    pub fn get(self, kind: u16) -> Option<&'a [u8]> {
        self.iter()
            .find_map(|(found, value)| (found == kind).then_some(value))
    }

    pub fn nested(self, kind: u16) -> Self {
        Self(self.get(kind).unwrap_or_default())
    }

    pub fn u32(self, kind: u16) -> Option<u32> {
        parse_u32(self.get(kind)?).ok()
    }

    pub fn ip(self, kind: u16) -> Option<IpAddr> {
        parse_ip(self.get(kind)?).ok()
    }
}

pub fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(ip) => ip.octets().into(),
        IpAddr::V6(ip) => ip.octets().into(),
    }
}
