//! Packet memory, and the only place where frames are made or their bytes reached.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::{io, slice};

use crate::error::require;
use crate::memory::Memory;
use crate::{Error, Frame, Interface, Mode, Pages, Result, Socket, sys};

/// `XDP_PACKET_HEADROOM`, which the kernel leaves before every packet it receives.
const KERNEL_HEADROOM: u32 = 256;
/// The kernel rounds the room for a received packet down to a multiple of this.
const RX_STEP: u32 = 128;
const MAX_FRAMES: u32 = 1 << 24;
/// What a packet has beyond its MTU: an Ethernet header and two VLAN tags.
pub(crate) const LINK_HEADERS: u32 = 14 + 2 * 4;

/// How to make a [`Umem`].
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct UmemOptions {
    frame_size: u32,
    headroom: u32,
    huge_pages: bool,
    numa_node: Option<u32>,
}

impl Default for UmemOptions {
    fn default() -> Self {
        Self {
            frame_size: 2048,
            headroom: 0,
            huge_pages: true,
            numa_node: None,
        }
    }
}

impl UmemOptions {
    /// 2048-byte frames with no extra headroom, on huge pages if there are any.
    pub fn new() -> Self {
        Self::default()
    }

    /// 2048 or 4096 bytes.
    pub fn frame_size(self, frame_size: u32) -> Self {
        Self { frame_size, ..self }
    }

    /// Bytes to leave before each packet, beyond the 256 that the kernel always leaves.
    pub fn headroom(self, headroom: u32) -> Self {
        Self { headroom, ..self }
    }

    /// Whether to try reserved huge pages, and then transparent ones.
    pub fn huge_pages(self, huge_pages: bool) -> Self {
        Self { huge_pages, ..self }
    }

    /// The node to prefer; see [`Interface::numa_node`].
    pub fn numa_node(self, numa_node: Option<u32>) -> Self {
        Self { numa_node, ..self }
    }

    /// Adapts to `interface`: 4096-byte frames if it needs them for its best mode, and its NUMA
    /// node unless one is set. Call it last, once for each interface that will use the UMEM.
    pub fn suit(self, interface: &Interface) -> Self {
        let fits = interface.mtu() <= self.max_mtu_in(Mode::ZeroCopy, interface.driver());
        Self {
            frame_size: if fits { self.frame_size } else { 4096 },
            numa_node: self.numa_node.or(interface.numa_node()),
            ..self
        }
    }

    /// The largest MTU that these frames can receive, allowing for two VLAN tags. Some drivers
    /// manage less under zero-copy; [`suit`](Self::suit) knows them.
    pub fn max_mtu(&self) -> u32 {
        self.max_mtu_in(Mode::Copy, None)
    }

    pub(crate) fn max_mtu_in(&self, mode: Mode, driver: Option<&str>) -> u32 {
        let step = match (mode, driver) {
            // These NICs size their buffers in whole KiB. A longer packet is dropped, or arrives
            // in pieces that look like packets.
            (Mode::ZeroCopy, Some("igb" | "igc" | "ixgbe")) => 1024,
            _ => RX_STEP,
        };
        let room = self
            .frame_size
            .saturating_sub(KERNEL_HEADROOM)
            .saturating_sub(self.headroom);
        (room / step * step).saturating_sub(LINK_HEADERS)
    }

    /// Makes a UMEM and all of its `frames`. This needs no privilege: the memory is locked when
    /// the first socket binds.
    ///
    /// # Errors
    /// [`Error::Invalid`] for an option out of range; [`Error::System`] without enough memory.
    pub fn create(self, frames: u32) -> Result<(Umem, Vec<Frame>)> {
        static NEXT_ID: AtomicU32 = AtomicU32::new(0);

        let size = self.frame_size;
        require(
            matches!(size, 2048 | 4096),
            "the frame size",
            size,
            "2048 or 4096",
        )?;
        require(
            (1..=MAX_FRAMES).contains(&frames),
            "the frame count",
            frames,
            "1 to 16777216",
        )?;
        let allowed = "at least 384 below the frame size";
        require(self.max_mtu() > 0, "the headroom", self.headroom, allowed)?;

        let failed = Error::system("allocate packet memory");
        let exhausted = || failed(io::ErrorKind::OutOfMemory.into());
        let len = (frames as isize)
            .checked_mul(size as isize)
            .ok_or_else(exhausted)? as usize;
        // An id is never used twice, or a stale frame could alias one of a later UMEM.
        let id = NEXT_ID.fetch_update(Relaxed, Relaxed, |id| id.checked_add(1));
        let id = id.map_err(|_| exhausted())?;
        let memory = Memory::new(len, self.huge_pages, self.numa_node).map_err(&failed)?;

        let umem = Umem {
            id,
            shift: size.trailing_zeros(),
            shared: Arc::new(Shared {
                memory,
                len,
                options: self,
                sockets: Mutex::default(),
            }),
        };
        let frames = (0..len as u64)
            .step_by(size as usize)
            // SAFETY: each chunk of the new memory is named once.
            .map(|at| unsafe { umem.blank(at) });
        let frames = frames.collect();
        Ok((umem, frames))
    }
}

/// Packet memory for any number of sockets, on any queues and interfaces.
///
/// A clone is another handle to the same memory, which lives until the last handle and socket
/// are gone. Every method that takes a [`Frame`] panics if it is of another UMEM.
#[derive(Clone, Debug)]
pub struct Umem {
    id: u32,
    /// Log2 of the frame size.
    shift: u32,
    shared: Arc<Shared>,
}

#[derive(Debug)]
struct Shared {
    memory: Memory,
    len: usize,
    options: UmemOptions,
    sockets: Mutex<Vec<Weak<Socket>>>,
}

impl Umem {
    /// The packet in `frame`.
    #[inline]
    pub fn packet<'a>(&'a self, frame: &'a Frame) -> &'a [u8] {
        &self.chunk(frame)[frame.offset()..][..frame.len()]
    }

    /// The packet in `frame`, to change.
    #[inline]
    pub fn packet_mut<'a>(&'a self, frame: &'a mut Frame) -> &'a mut [u8] {
        let (offset, len) = (frame.offset(), frame.len());
        &mut self.chunk_mut(frame)[offset..][..len]
    }

    /// All of `frame`: headroom, packet and tailroom.
    #[inline]
    pub fn chunk<'a>(&'a self, frame: &'a Frame) -> &'a [u8] {
        // SAFETY: `self` keeps the memory mapped and `frame` owns the chunk, so neither the
        // kernel nor another borrow writes to it.
        unsafe { slice::from_raw_parts(self.chunk_ptr(frame), frame.size()) }
    }

    /// All of `frame`, to change.
    #[inline]
    pub fn chunk_mut<'a>(&'a self, frame: &'a mut Frame) -> &'a mut [u8] {
        // SAFETY: as in `chunk`, and the chunk's only handle is borrowed exclusively.
        unsafe { slice::from_raw_parts_mut(self.chunk_ptr(frame), frame.size()) }
    }

    /// The start of `frame`'s chunk, for foreign code. It may read and write [`Frame::size`]
    /// bytes while the UMEM lives, and the caller holds the frame and no slice of it.
    #[inline]
    pub fn chunk_ptr(&self, frame: &Frame) -> *mut u8 {
        self.shared
            .memory
            .start()
            .as_ptr()
            .wrapping_add(self.address(frame) as usize)
    }

    /// Makes a copy of `packet` the packet of `frame`, after the usual headroom.
    ///
    /// # Errors
    /// [`Error::TooLong`] if it does not fit.
    #[inline]
    pub fn write(&self, frame: &mut Frame, packet: &[u8]) -> Result<()> {
        frame.set_packet(self.headroom() as usize, packet.len())?;
        self.packet_mut(frame).copy_from_slice(packet);
        Ok(())
    }

    /// The pages that the memory got.
    pub fn pages(&self) -> Pages {
        self.shared.memory.pages
    }

    /// The node that the memory prefers, if one was asked for and the kernel agreed.
    pub fn numa_node(&self) -> Option<u32> {
        self.shared.memory.node
    }

    /// How the kernel names `frame`'s chunk. Every use of a frame passes this check.
    #[inline]
    pub(crate) fn address(&self, frame: &Frame) -> u64 {
        assert!(frame.umem == self.id, "the frame belongs to another UMEM");
        u64::from(frame.index) << self.shift
    }

    /// A frame for the `len` bytes at `address`.
    ///
    /// # Safety
    /// `address` must lie in this UMEM, in a chunk that neither the kernel nor a frame owns.
    #[inline]
    pub(crate) unsafe fn frame(&self, address: u64, len: u32) -> Frame {
        let size = 1 << self.shift;
        Frame {
            umem: self.id,
            index: (address >> self.shift) as u32,
            size,
            offset: address as u16 & (size - 1),
            len: len as u16,
        }
    }

    /// A frame with no packet, for the chunk around `address`.
    ///
    /// # Safety
    /// As for [`Self::frame`].
    #[inline]
    pub(crate) unsafe fn blank(&self, address: u64) -> Frame {
        // SAFETY: the caller's promise.
        let frame = unsafe { self.frame(address, 0) };
        Frame {
            offset: self.headroom() as u16,
            ..frame
        }
    }

    #[inline]
    fn headroom(&self) -> u32 {
        KERNEL_HEADROOM + self.shared.options.headroom
    }

    pub(crate) fn options(&self) -> &UmemOptions {
        &self.shared.options
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.shared.len as u64
    }

    /// The sockets bound to this memory, oldest first.
    pub(crate) fn sockets(&self) -> MutexGuard<'_, Vec<Weak<Socket>>> {
        let mut sockets = self
            .shared
            .sockets
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        sockets.retain(|socket| socket.strong_count() > 0);
        sockets
    }

    /// Has the kernel pin this memory for the unbound socket `fd`.
    pub(crate) fn register(&self, fd: BorrowedFd) -> io::Result<()> {
        let request = libc::xdp_umem_reg {
            addr: self.shared.memory.start().as_ptr() as u64,
            len: self.bytes(),
            chunk_size: self.options().frame_size,
            headroom: self.options().headroom,
            flags: 0,
            tx_metadata_len: 0,
        };
        let (value, len) = ((&raw const request).cast(), size_of_val(&request) as _);
        // SAFETY: the kernel reads `request`. Later it touches only the chunks that rings give
        // it, through pins of its own that outlast our mapping.
        sys::check(unsafe {
            libc::setsockopt(
                fd.as_raw_fd(),
                libc::SOL_XDP,
                libc::XDP_UMEM_REG,
                value,
                len,
            )
        })
        .map(drop)
    }
}
