//! Packet sockets, which carry whole Ethernet frames. They take CAP_NET_RAW.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::{io, mem};

use anyhow::{Context, Result};
use nix::errno::Errno;
use socket2::{Domain, Socket, Type};

use crate::sockopt::{self, set_option};

/// The largest MTU, an Ethernet header and two tags.
const MAX_FRAME_BYTES: usize = 65535 + 22;
/// A VLAN tag follows the two addresses.
const TAG_OFFSET: usize = 12;
const ADDRESS_BYTES: libc::socklen_t = size_of::<libc::sockaddr_ll>() as _;

fn address(ifindex: u32, protocol: i32) -> libc::sockaddr_ll {
    libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: (protocol as u16).to_be(),
        sll_ifindex: ifindex as i32,
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    }
}

/// Sends by any interface. It has no protocol, and so receives nothing.
pub struct PacketSocket(Socket);

impl PacketSocket {
    pub fn open() -> Result<Self> {
        let socket = Socket::new(Domain::PACKET, Type::RAW.nonblocking(), None);
        (socket.map(Self)).context("cannot open a packet socket, which takes CAP_NET_RAW")
    }

    /// Never waits.
    pub fn send(&self, ifindex: u32, frame: &[u8]) -> io::Result<()> {
        let (fd, to) = (self.0.as_raw_fd(), address(ifindex, 0));
        let (bytes, to) = (frame.as_ptr().cast(), (&raw const to).cast());
        // SAFETY: each pointer comes with the size of what it points to.
        let sent = unsafe { libc::sendto(fd, bytes, frame.len(), 0, to, ADDRESS_BYTES) };
        Ok(Errno::result(sent).map(drop)?)
    }
}

/// Sends by one interface, and gets a copy of every frame that reaches Linux there.
#[derive(Debug)]
pub struct LinkSocket(Socket);

impl LinkSocket {
    /// With `outgoing`, it also gets the frames that leave.
    pub fn open(ifindex: u32, outgoing: bool, buffer_bytes: usize) -> io::Result<Self> {
        use nix::sys::socket::{setsockopt, sockopt::RcvBufForce};
        // With no protocol yet, it collects nothing from other interfaces before it is bound.
        let socket = Socket::new(Domain::PACKET, Type::RAW, None)?;
        setsockopt(&socket, RcvBufForce, &buffer_bytes)?;
        let set = |name, on: bool| set_option(&socket, libc::SOL_PACKET, name, on.into());
        set(libc::PACKET_IGNORE_OUTGOING, !outgoing)?;
        set(libc::PACKET_AUXDATA, true)?;
        let (fd, at) = (socket.as_raw_fd(), address(ifindex, libc::ETH_P_ALL));
        // SAFETY: the pointer and the size describe `at`.
        Errno::result(unsafe { libc::bind(fd, (&raw const at).cast(), ADDRESS_BYTES) })?;
        Ok(Self(socket))
    }

    pub fn send(&self, frame: &[u8]) -> io::Result<()> {
        self.0.send(frame).map(drop)
    }

    /// The next frame, as it was on the wire. Never waits.
    pub fn recv(&self) -> nix::Result<Vec<u8>> {
        /// The one control message that was asked for.
        #[repr(C)]
        struct Control {
            header: libc::cmsghdr,
            aux: libc::tpacket_auxdata,
        }

        let mut buffer = [0u8; MAX_FRAME_BYTES];
        let mut data = libc::iovec {
            iov_base: buffer.as_mut_ptr().cast(),
            iov_len: buffer.len(),
        };
        // SAFETY: both hold only integers and raw pointers, for which zero is valid.
        let (mut control, mut message): (Control, libc::msghdr) = unsafe { mem::zeroed() };
        message.msg_iov = &raw mut data;
        message.msg_iovlen = 1;
        message.msg_control = (&raw mut control).cast();
        message.msg_controllen = size_of::<Control>() as _;
        // SAFETY: `message` points at `buffer` and `control`, with their sizes.
        let length = unsafe { libc::recvmsg(self.0.as_raw_fd(), &mut message, libc::MSG_DONTWAIT) };
        let mut frame = buffer[..Errno::result(length)? as usize].to_vec();

        // Linux takes the outer tag off every frame before a packet socket sees it.
        let aux = control.aux;
        if aux.tp_status & libc::TP_STATUS_VLAN_VALID != 0 {
            let tag = [aux.tp_vlan_tpid, aux.tp_vlan_tci].map(u16::to_be_bytes);
            frame.splice(TAG_OFFSET..TAG_OFFSET, tag.concat());
        }
        Ok(frame)
    }

    /// How many frames have come since the last call, with those that found no room.
    pub fn take_count(&self) -> io::Result<u32> {
        let mut counts = [[0; 4]; 2];
        let (level, name) = (libc::SOL_PACKET, libc::PACKET_STATISTICS);
        // SAFETY: `struct tpacket_stats` is two numbers.
        unsafe { sockopt::get(self, level, name, counts.as_flattened_mut()) }?;
        Ok(u32::from_ne_bytes(counts[0]))
    }
}

impl AsFd for LinkSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
