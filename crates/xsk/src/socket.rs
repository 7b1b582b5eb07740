//! The bound socket that both halves share.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering::Relaxed};
use std::{fmt, io};

use libc::SOL_SOCKET;

use crate::{Error, Interface, Result, sys};

/// Any value above zero turns busy polling on; a call that does not block polls once regardless.
const BUSY_POLL_US: u32 = 20;

/// How to wait for a socket's packets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Wait {
    /// Sleep in `poll`. An idle socket costs no CPU.
    #[default]
    Poll,
    /// Watch the ring. It takes a whole core, and the driver needs another.
    Spin,
    /// Run the driver from this thread (`SO_PREFER_BUSY_POLL`). It takes a whole core. Interrupts
    /// stay off only if the interface's `napi_defer_hard_irqs` and `gro_flush_timeout` are set;
    /// see also [`Socket::napi_id`].
    BusyPoll,
}

impl fmt::Display for Wait {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(match self {
            Self::Poll => "poll",
            Self::Spin => "spin",
            Self::BusyPoll => "busy-poll",
        })
    }
}

pub(crate) fn prefer_busy_polling(fd: BorrowedFd, on: bool, budget: u16) -> io::Result<()> {
    sys::set_option(fd, SOL_SOCKET, libc::SO_PREFER_BUSY_POLL, on.into())?;
    let microseconds = if on { BUSY_POLL_US } else { 0 };
    sys::set_option(fd, SOL_SOCKET, libc::SO_BUSY_POLL, microseconds)?;
    sys::set_option(fd, SOL_SOCKET, libc::SO_BUSY_POLL_BUDGET, budget.into())
}

/// How packets get between the NIC and the UMEM.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// The NIC reads and writes the UMEM itself. It needs the driver's support.
    ZeroCopy,
    /// The kernel copies each packet. It works on every interface.
    Copy,
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(match self {
            Self::ZeroCopy => "zero-copy",
            Self::Copy => "copy",
        })
    }
}

/// A socket's counters, since it was bound.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Statistics {
    /// Packets dropped for want of a frame in the fill ring, or for being longer than one.
    /// Under zero-copy the NIC counts these instead.
    pub rx_dropped: u64,
    /// Packets dropped because the Rx ring was full.
    pub rx_ring_full: u64,
    /// Entries of the fill ring that the kernel refused.
    pub rx_invalid: u64,
    /// Times that the kernel found the fill ring empty. Not a count of packets.
    pub fill_ring_empty: u64,
    /// Packets that the driver dropped in copy mode, as far as
    /// [`Sender::flush`](crate::Sender::flush) was told.
    pub tx_dropped: u64,
    /// Frames not sent because they were empty, or refused by the kernel.
    pub tx_invalid: u64,
    /// Times that the kernel found the Tx ring empty. Not a count of packets.
    pub tx_ring_empty: u64,
}

/// An AF_XDP socket, bound to one queue by [`SocketOptions`](crate::SocketOptions).
///
/// It is reached through its [`Receiver`](crate::Receiver) or [`Sender`](crate::Sender), and
/// closes with the last of them. Frames that the kernel holds then are lost to the UMEM, as a NIC
/// may go on using them for a while. Its descriptor is what an XSKMAP takes.
#[derive(Debug)]
pub struct Socket {
    pub(crate) fd: OwnedFd,
    pub(crate) interface: Interface,
    pub(crate) queue: u32,
    pub(crate) mode: Mode,
    /// A [`Wait`].
    pub(crate) wait: AtomicU8,
    pub(crate) busy_poll_budget: u16,
    pub(crate) need_wakeup: bool,
    pub(crate) shares_registration: bool,
    pub(crate) tx_dropped: AtomicU64,
    pub(crate) tx_empty_frames: AtomicU64,
}

impl Socket {
    /// The interface that it is bound to.
    pub fn interface(&self) -> &Interface {
        &self.interface
    }

    /// The queue that it is bound to.
    pub fn queue(&self) -> u32 {
        self.queue
    }

    /// The mode that it got, as the kernel reports it.
    pub fn mode(&self) -> Mode {
        self.mode
    }

    /// How its packets are waited for.
    #[inline]
    pub fn wait(&self) -> Wait {
        match self.wait.load(Relaxed) {
            wait if wait == Wait::Spin as u8 => Wait::Spin,
            wait if wait == Wait::BusyPoll as u8 => Wait::BusyPoll,
            _ => Wait::Poll,
        }
    }

    /// Changes that, from any thread, without a rebind. A [`Waiter`](crate::Waiter) follows from
    /// its next call.
    ///
    /// # Errors
    /// [`Error::Privilege`] for busy polling without `CAP_NET_ADMIN`.
    pub fn set_wait(&self, wait: Wait) -> Result<()> {
        let busy_polls = wait == Wait::BusyPoll;
        if busy_polls != (self.wait() == Wait::BusyPoll) {
            prefer_busy_polling(self.as_fd(), busy_polls, self.busy_poll_budget)
                .map_err(Error::privileged("change busy polling", "CAP_NET_ADMIN"))?;
        }
        self.wait.store(wait as u8, Relaxed);
        Ok(())
    }

    /// Whether it joined an earlier socket's registration of the UMEM. If not, it made its own,
    /// which counts against `RLIMIT_MEMLOCK` in full.
    pub fn shares_registration(&self) -> bool {
        self.shares_registration
    }

    /// The NAPI context that busy polling drives. While there is none, [`Wait::BusyPoll`] only
    /// spins. Some kernels learn it from the first packet, so ask after traffic has arrived.
    pub fn napi_id(&self) -> Option<u32> {
        let id = sys::option(self.as_fd(), libc::SOL_SOCKET, libc::SO_INCOMING_NAPI_ID);
        id.ok().filter(|&id| id != 0)
    }

    /// Reads the counters, with a system call.
    ///
    /// # Errors
    /// [`Error::System`] if the kernel refuses.
    pub fn statistics(&self) -> Result<Statistics> {
        let kernel: libc::xdp_statistics =
            sys::option(self.as_fd(), libc::SOL_XDP, libc::XDP_STATISTICS)
                .map_err(Error::system("read the socket's statistics"))?;
        Ok(Statistics {
            rx_dropped: kernel.rx_dropped,
            rx_ring_full: kernel.rx_ring_full,
            rx_invalid: kernel.rx_invalid_descs,
            fill_ring_empty: kernel.rx_fill_ring_empty_descs,
            tx_dropped: self.tx_dropped.load(Relaxed),
            tx_invalid: kernel.tx_invalid_descs + self.tx_empty_frames.load(Relaxed),
            tx_ring_empty: kernel.tx_ring_empty_descs,
        })
    }

    /// Sorts the failure of a wakeup call into what will pass and what the caller must hear of.
    #[cold]
    pub(crate) fn wakeup_failed(&self, cause: io::Error) -> Result<()> {
        let interface = || self.interface.to_string();
        match cause.raw_os_error() {
            Some(libc::EAGAIN | libc::EBUSY | libc::ENOBUFS | libc::ENOMEM | libc::EINTR) => Ok(()),
            Some(libc::ENETDOWN) => Err(Error::Down {
                interface: interface(),
            }),
            // Zero-copy drivers also say ENXIO when they have no XDP program.
            Some(libc::ENXIO) if self.mode == Mode::Copy || self.interface_is_gone() => {
                Err(Error::Removed {
                    interface: interface(),
                })
            }
            _ => Err(Error::system(
                "wake the driver, which may need an XDP program",
            )(cause)),
        }
    }

    fn interface_is_gone(&self) -> bool {
        !Interface::by_name(self.interface.name())
            .is_ok_and(|now| now.index() == self.interface.index())
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl AsRawFd for Socket {
    fn as_raw_fd(&self) -> RawFd {
        self.fd.as_raw_fd()
    }
}
