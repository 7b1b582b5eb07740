//! Whole Ethernet frames, in and out of an interface.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::{Duration, Instant};
use std::{mem, ptr};

use anyhow::{Context, Result};
use libc::c_int;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::socket::{setsockopt, sockopt};
use socket2::{Domain, Socket, Type};

use crate::{Link, scaled};

/// Holds tens of thousands of frames, so a test can send first and read later.
const RECEIVE_BUFFER_BYTES: usize = 64 << 20;
/// The largest MTU, an Ethernet header and two tags.
const MAX_FRAME_BYTES: usize = 65535 + 22;
/// A VLAN tag follows the two addresses.
const TAG_OFFSET: usize = 12;

/// A packet socket on one interface. It can be used from any namespace.
///
/// It receives a copy of every frame that reaches Linux there, whatever its destination, and
/// none that leaves.
#[derive(Debug)]
pub struct Port(Socket);

impl Link {
    /// Opens a [`Port`] on this interface.
    pub fn port(&self) -> Result<Port> {
        self.namespace()
            .run(|| Port::open(self.index()))
            .with_context(|| format!("cannot open a packet socket on {}", self.name()))
    }
}

impl Port {
    fn open(ifindex: u32) -> io::Result<Self> {
        // With no protocol yet, it collects nothing from other interfaces before it is bound.
        let port = Self(Socket::new(Domain::PACKET, Type::RAW, None)?);
        setsockopt(&port, sockopt::RcvBufForce, &RECEIVE_BUFFER_BYTES)?;
        port.enable(libc::PACKET_IGNORE_OUTGOING)?;
        port.enable(libc::PACKET_AUXDATA)?;

        let address = libc::sockaddr_ll {
            sll_family: libc::AF_PACKET as u16,
            sll_protocol: (libc::ETH_P_ALL as u16).to_be(),
            sll_ifindex: ifindex as c_int,
            sll_hatype: 0,
            sll_pkttype: 0,
            sll_halen: 0,
            sll_addr: [0; 8],
        };
        let size = size_of_val(&address) as libc::socklen_t;
        // SAFETY: the pointer and the size describe `address`.
        Errno::result(unsafe {
            libc::bind(port.0.as_raw_fd(), (&raw const address).cast(), size)
        })?;
        Ok(port)
    }

    /// Sends a frame as it is. It must hold an Ethernet header, and fit the MTU.
    ///
    /// A veth's ring holds 256 frames; when it is full the error is `ENOBUFS`.
    pub fn send(&self, frame: &[u8]) -> Result<()> {
        self.0
            .send(frame)
            .with_context(|| format!("cannot send a frame of {} bytes", frame.len()))?;
        Ok(())
    }

    /// The next frame, or `None` if none comes within `timeout`.
    pub fn recv(&self, timeout: Duration) -> Result<Option<Vec<u8>>> {
        self.recv_matching(timeout, |_| true)
    }

    /// The next frame that is `wanted`, or `None` if none comes within `timeout`. Frames before it
    /// are discarded.
    pub fn recv_matching(
        &self,
        timeout: Duration,
        mut wanted: impl FnMut(&[u8]) -> bool,
    ) -> Result<Option<Vec<u8>>> {
        let deadline = Instant::now() + scaled(timeout);
        loop {
            let left = deadline.saturating_duration_since(Instant::now());
            match self.try_recv() {
                Ok(frame) if wanted(&frame) => return Ok(Some(frame)),
                Ok(_) | Err(Errno::EAGAIN) if left.is_zero() => return Ok(None),
                // ENETDOWN is reported once, for an interface that may be up again by now.
                Ok(_) | Err(Errno::ENETDOWN) => {}
                Err(Errno::EAGAIN) => {
                    let mut fds = [PollFd::new(self.as_fd(), PollFlags::POLLIN)];
                    match ppoll(&mut fds, Some(left.into()), None) {
                        Ok(_) | Err(Errno::EINTR) => {}
                        Err(error) => return Err(error).context("cannot wait for a frame"),
                    }
                }
                Err(error) => return Err(error).context("cannot receive a frame"),
            }
        }
    }

    fn try_recv(&self) -> nix::Result<Vec<u8>> {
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

    fn enable(&self, option: c_int) -> nix::Result<()> {
        let on: c_int = 1;
        let (value, size) = (ptr::from_ref(&on).cast(), size_of_val(&on) as _);
        // SAFETY: the pointer and the size describe `on`.
        let status =
            unsafe { libc::setsockopt(self.0.as_raw_fd(), libc::SOL_PACKET, option, value, size) };
        Errno::result(status).map(drop)
    }
}

impl AsFd for Port {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
