//! Making a socket, and finding the best mode for it.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};
use std::{io, thread};

use libc::{SOL_XDP, c_int, xdp_desc};

use crate::error::require;
use crate::ring::{Consumer, Producer, Ring};
use crate::socket::prefer_busy_polling;
use crate::{
    Error, Frame, Interface, Mode, Receiver, Result, Sender, Socket, Umem, UmemOptions, Wait, rx,
    sys,
};

const MAX_RING: u32 = 1 << 20;
/// How long the kernel may take to release a closed socket's queue and locked memory.
const RELEASE_TIME: Duration = Duration::from_secs(2);

/// How to make a socket.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct SocketOptions {
    pub(crate) mode: Option<Mode>,
    wait: Wait,
    need_wakeup: bool,
    busy_poll_budget: u16,
    rx_ring: u32,
    pub(crate) fill_ring: u32,
    pub(crate) tx_ring: u32,
}

impl Default for SocketOptions {
    fn default() -> Self {
        Self {
            mode: None,
            wait: Wait::Poll,
            need_wakeup: true,
            busy_poll_budget: 64,
            rx_ring: 2048,
            fill_ring: 2048,
            tx_ring: 2048,
        }
    }
}

impl SocketOptions {
    /// The best mode, [`Wait::Poll`], `need_wakeup`, and rings of 2048 entries.
    pub fn new() -> Self {
        Self::default()
    }

    /// Forces a mode; `None` takes zero-copy where the driver has it and the frames
    /// [suit](UmemOptions::suit) it. Force [`Mode::Copy`] under a generic XDP program.
    pub fn mode(self, mode: Option<Mode>) -> Self {
        Self { mode, ..self }
    }

    /// How a [`Waiter`](crate::Waiter) waits for this socket.
    pub fn wait(self, wait: Wait) -> Self {
        Self { wait, ..self }
    }

    /// Whether an idle driver may sleep and ask to be woken (`XDP_USE_NEED_WAKEUP`).
    pub fn need_wakeup(self, need_wakeup: bool) -> Self {
        Self {
            need_wakeup,
            ..self
        }
    }

    /// Under [`Wait::BusyPoll`], the most packets that one poll takes from the NIC; 64 by default.
    pub fn busy_poll_budget(self, busy_poll_budget: u16) -> Self {
        Self {
            busy_poll_budget,
            ..self
        }
    }

    /// How many received packets can wait: a power of two.
    pub fn rx_ring(self, rx_ring: u32) -> Self {
        Self { rx_ring, ..self }
    }

    /// How many empty frames can wait for packets: a power of two.
    pub fn fill_ring(self, fill_ring: u32) -> Self {
        Self { fill_ring, ..self }
    }

    /// How many frames can be in flight: a power of two. It sizes the completion ring too.
    pub fn tx_ring(self, tx_ring: u32) -> Self {
        Self { tx_ring, ..self }
    }

    /// Binds a socket to `queue` of `interface`. It receives once it is in the XSKMAP of the
    /// interface's XDP program.
    ///
    /// The fill ring is filled from `free` first, as by [`Receiver::fill`], because a zero-copy
    /// queue takes its buffers from there from the moment of binding. On an error `free` is
    /// left as it was.
    ///
    /// # Errors
    /// [`Error::Privilege`], [`Error::Memlock`], [`Error::NoSuchQueue`], [`Error::MtuTooLarge`],
    /// [`Error::NoZeroCopy`], and after two seconds of retries [`Error::QueueBusy`].
    ///
    /// # Panics
    /// If a frame is of another UMEM.
    pub fn bind(
        &self,
        umem: &Umem,
        interface: &Interface,
        queue: u32,
        free: &mut Vec<Frame>,
    ) -> Result<(Receiver, Sender)> {
        let options = &self.mode(self.mode_for_mtu(umem, interface)?);
        let request = Request {
            options,
            umem,
            interface,
            queue,
            receives: true,
        };
        let (
            socket,
            Rings {
                rx,
                fill,
                tx,
                completion,
            },
        ) = request.bind(free)?;
        let rx = rx.expect("a socket that receives has an Rx ring");
        Ok((
            Receiver::new(socket.clone(), umem.clone(), rx, fill),
            Sender::new(socket, umem.clone(), tx, completion),
        ))
    }

    /// Binds a socket that only sends. It needs no XSKMAP.
    ///
    /// Under zero-copy its queue receives nothing while it is open, not even for Linux, and most
    /// drivers send only while the interface has an XDP program. [`Mode::Copy`] has neither catch.
    ///
    /// # Errors
    /// As for [`Self::bind`], whatever the MTU.
    pub fn bind_sender(&self, umem: &Umem, interface: &Interface, queue: u32) -> Result<Sender> {
        let request = Request {
            options: self,
            umem,
            interface,
            queue,
            receives: false,
        };
        let (socket, rings) = request.bind(&mut Vec::new())?;
        Ok(Sender::new(
            socket,
            umem.clone(),
            rings.tx,
            rings.completion,
        ))
    }

    /// The mode to ask for, so that every packet of `interface` fits a frame.
    fn mode_for_mtu(&self, umem: &Umem, interface: &Interface) -> Result<Option<Mode>> {
        let (mtu, driver) = (interface.mtu(), interface.driver());
        let humblest = self.mode.unwrap_or(Mode::Copy);
        let max = umem.options().max_mtu_in(humblest, driver);
        if mtu > max {
            let largest = UmemOptions::new()
                .frame_size(4096)
                .max_mtu_in(humblest, driver);
            let (interface, larger_frames_help) = (interface.to_string(), mtu <= largest);
            return Err(Error::MtuTooLarge {
                interface,
                mtu,
                max,
                larger_frames_help,
            });
        }
        let only_copy_fits = mtu > umem.options().max_mtu_in(Mode::ZeroCopy, driver);
        Ok(if only_copy_fits {
            Some(Mode::Copy)
        } else {
            self.mode
        })
    }

    pub(crate) fn validate(&self) -> Result<()> {
        for (what, size) in [
            ("the Rx ring's size", self.rx_ring),
            ("the fill ring's size", self.fill_ring),
            ("the Tx ring's size", self.tx_ring),
        ] {
            let valid = size.is_power_of_two() && size <= MAX_RING;
            require(valid, what, size, "a power of two up to 1048576")?;
        }
        let budget = self.busy_poll_budget;
        require(budget > 0, "the busy-poll budget", budget, "at least 1")
    }
}

struct Rings {
    rx: Option<Consumer<xdp_desc>>,
    fill: Producer<u64>,
    tx: Producer<xdp_desc>,
    completion: Consumer<u64>,
}

/// How the kernel comes to know a new socket's memory.
enum Registration {
    /// Through an earlier socket, whose mode and `need_wakeup` the new one must take.
    Shared(Arc<Socket>),
    /// Afresh, in this mode or the best there is.
    Own(Option<Mode>),
}

struct Request<'a> {
    options: &'a SocketOptions,
    umem: &'a Umem,
    interface: &'a Interface,
    queue: u32,
    receives: bool,
}

impl Request<'_> {
    fn bind(&self, free: &mut Vec<Frame>) -> Result<(Arc<Socket>, Rings)> {
        self.options.validate()?;
        // The kernel checks only against the larger of the two counts.
        if self.interface.queues.is_some() && self.queue >= self.queue_count() {
            return Err(self.no_such_queue());
        }
        for registration in self.preferred() {
            match self.attempt(&registration, Duration::ZERO, free) {
                Err(error @ Error::QueueBusy { .. }) => return Err(error),
                Err(_) => {}
                bound => return bound,
            }
        }
        self.attempt(&Registration::Own(self.options.mode), RELEASE_TIME, free)
    }

    /// What to try before a registration of its own, which would lock the memory once more.
    fn preferred(&self) -> impl Iterator<Item = Registration> {
        let SocketOptions {
            mode: forced,
            need_wakeup,
            ..
        } = *self.options;
        let sockets = self.umem.sockets();
        let share = |mode| {
            let mut newest_first = sockets.iter().rev().filter_map(Weak::upgrade);
            newest_first
                .find(|socket| socket.mode == mode && socket.need_wakeup == need_wakeup)
                .filter(|_| forced.is_none_or(|forced| forced == mode))
                .map(Registration::Shared)
        };
        let (zero_copy, copy) = (share(Mode::ZeroCopy), share(Mode::Copy));
        // Sharing in copy mode always works, so it must not hide that this device can do better.
        let better = (copy.is_some() && forced.is_none()).then_some(Some(Mode::ZeroCopy));
        [zero_copy, better.map(Registration::Own), copy]
            .into_iter()
            .flatten()
    }

    /// Binds a new socket in one way, waiting up to `patience` for locked memory to be released.
    fn attempt(
        &self,
        registration: &Registration,
        patience: Duration,
        free: &mut Vec<Frame>,
    ) -> Result<(Arc<Socket>, Rings)> {
        let fd = open()?;
        let shares_registration = matches!(registration, Registration::Shared(_));
        if !shares_registration {
            self.register(fd.as_fd(), patience)?;
        }
        if self.options.wait == Wait::BusyPoll {
            prefer_busy_polling(fd.as_fd(), true, self.options.busy_poll_budget)
                .map_err(Error::privileged("turn on busy polling", "CAP_NET_ADMIN"))?;
        }
        let mut rings = self
            .rings(fd.as_fd())
            .map_err(Error::system("set up the rings"))?;
        // The kernel reads the ring only once bound, so until then the frames stay the caller's.
        let kept = rx::offer(&mut rings.fill, self.umem, free);
        self.bind_queue(fd.as_fd(), registration)?;
        free.truncate(kept);

        let flags: u32 = sys::option(fd.as_fd(), SOL_XDP, libc::XDP_OPTIONS)
            .map_err(Error::system("read the socket's mode"))?;
        let socket = Arc::new(Socket {
            fd,
            interface: self.interface.clone(),
            queue: self.queue,
            mode: if flags & libc::XDP_OPTIONS_ZEROCOPY != 0 {
                Mode::ZeroCopy
            } else {
                Mode::Copy
            },
            wait: (self.options.wait as u8).into(),
            busy_poll_budget: self.options.busy_poll_budget,
            need_wakeup: self.options.need_wakeup,
            shares_registration,
            tx_dropped: 0.into(),
            tx_empty_frames: 0.into(),
        });
        self.umem.sockets().push(Arc::downgrade(&socket));
        Ok((socket, rings))
    }

    fn register(&self, fd: BorrowedFd, patience: Duration) -> Result<()> {
        let (bytes, limit) = (self.umem.bytes(), memlock_limit());
        let patience = if bytes > limit {
            Duration::ZERO
        } else {
            patience
        };
        retry(libc::ENOBUFS, patience, || self.umem.register(fd)).map_err(|cause| {
            match cause.raw_os_error() {
                Some(libc::ENOBUFS) => Error::Memlock { bytes, limit },
                _ => Error::system("register packet memory")(cause),
            }
        })
    }

    fn rings(&self, fd: BorrowedFd) -> io::Result<Rings> {
        let SocketOptions {
            rx_ring,
            fill_ring,
            tx_ring,
            ..
        } = *self.options;
        // The kernel wants a fill ring even of a socket that only sends.
        let fill_ring = if self.receives { fill_ring } else { 1 };
        let at: libc::xdp_mmap_offsets = sys::option(fd, SOL_XDP, libc::XDP_MMAP_OFFSETS)?;
        let rx = (libc::XDP_RX_RING, libc::XDP_PGOFF_RX_RING as u64);
        let tx = (libc::XDP_TX_RING, libc::XDP_PGOFF_TX_RING as u64);
        let fill = (libc::XDP_UMEM_FILL_RING, libc::XDP_UMEM_PGOFF_FILL_RING);
        let done = (
            libc::XDP_UMEM_COMPLETION_RING,
            libc::XDP_UMEM_PGOFF_COMPLETION_RING,
        );
        // SAFETY: each ring is paired with its layout, entry type and end, as in `if_xdp.h`.
        unsafe {
            let rx = self
                .receives
                .then(|| ring(fd, rx, &at.rx, rx_ring))
                .transpose()?;
            Ok(Rings {
                rx: rx.map(Consumer::new),
                fill: Producer::new(ring(fd, fill, &at.fr, fill_ring)?),
                tx: Producer::new(ring(fd, tx, &at.tx, tx_ring)?),
                completion: Consumer::new(ring(fd, done, &at.cr, tx_ring)?),
            })
        }
    }

    fn bind_queue(&self, fd: BorrowedFd, registration: &Registration) -> Result<()> {
        let wakeup = if self.options.need_wakeup {
            libc::XDP_USE_NEED_WAKEUP
        } else {
            0
        };
        let (flags, owner) = match registration {
            Registration::Shared(owner) => (libc::XDP_SHARED_UMEM, owner.as_raw_fd()),
            Registration::Own(Some(Mode::ZeroCopy)) => (wakeup | libc::XDP_ZEROCOPY, 0),
            Registration::Own(Some(Mode::Copy)) => (wakeup | libc::XDP_COPY, 0),
            Registration::Own(None) => (wakeup, 0),
        };
        let address = libc::sockaddr_xdp {
            sxdp_family: libc::AF_XDP as _,
            sxdp_flags: flags,
            sxdp_ifindex: self.interface.index(),
            sxdp_queue_id: self.queue,
            sxdp_shared_umem_fd: owner as _,
        };
        let (address, len) = ((&raw const address).cast(), size_of_val(&address) as _);
        // SAFETY: the kernel reads the `len` bytes of the address.
        let bind = || sys::check(unsafe { libc::bind(fd.as_raw_fd(), address, len) }).map(drop);
        retry(libc::EBUSY, RELEASE_TIME, bind).map_err(|cause| {
            let interface = self.interface.to_string();
            match cause.raw_os_error() {
                Some(libc::EBUSY) => Error::QueueBusy {
                    interface,
                    queue: self.queue,
                },
                Some(libc::ENODEV) => Error::NoSuchInterface {
                    name: self.interface.name().into(),
                },
                Some(libc::ENETDOWN) => Error::Down { interface },
                Some(libc::EINVAL) if self.queue >= self.queue_count() => self.no_such_queue(),
                _ if flags & libc::XDP_ZEROCOPY != 0 => Error::NoZeroCopy { interface, cause },
                _ => Error::system("bind the socket")(cause),
            }
        })
    }

    fn queue_count(&self) -> u32 {
        if self.receives {
            self.interface.rx_queues()
        } else {
            self.interface.tx_queues()
        }
    }

    fn no_such_queue(&self) -> Error {
        let interface = self.interface.to_string();
        Error::NoSuchQueue {
            interface,
            queue: self.queue,
            count: self.queue_count(),
        }
    }
}

fn open() -> Result<OwnedFd> {
    sys::socket(libc::AF_XDP, libc::SOCK_RAW).map_err(|cause| match cause.raw_os_error() {
        Some(libc::EAFNOSUPPORT) => Error::NoAfXdp,
        _ => Error::privileged("open an AF_XDP socket", "CAP_NET_RAW")(cause),
    })
}

/// Creates a ring and maps it.
///
/// # Safety
/// `option`, `offset`, `layout` and `T` must be those of one kind of ring.
unsafe fn ring<T: Copy>(
    fd: BorrowedFd,
    (option, offset): (c_int, u64),
    layout: &libc::xdp_ring_offset,
    size: u32,
) -> io::Result<Ring<T>> {
    sys::set_option(fd, SOL_XDP, option, size)?;
    // SAFETY: the kernel has just made this ring. It refuses a second of a kind, and any size
    // but a power of two.
    unsafe { Ring::map(fd, offset, layout, size) }
}

fn memlock_limit() -> u64 {
    let mut limit = libc::rlimit64 {
        rlim_cur: 0,
        rlim_max: 0,
    };
    // SAFETY: the kernel writes one `rlimit64`.
    unsafe { libc::getrlimit64(libc::RLIMIT_MEMLOCK, &mut limit) };
    limit.rlim_cur
}

/// Repeats `call` while it fails with `errno`. The kernel releases what a socket held some time
/// after `close` has returned, and tells nobody when.
fn retry(errno: c_int, patience: Duration, call: impl Fn() -> io::Result<()>) -> io::Result<()> {
    let start = Instant::now();
    loop {
        match call() {
            Err(error) if error.raw_os_error() == Some(errno) && start.elapsed() < patience => {
                thread::sleep(Duration::from_millis(5));
            }
            result => return result,
        }
    }
}
