//! Thin wrappers of the system calls that several modules make.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::time::Duration;

use libc::c_int;

/// Turns a negative return value into the error in `errno`.
pub fn check<T: Default + PartialOrd>(returned: T) -> io::Result<T> {
    if returned < T::default() {
        return Err(io::Error::last_os_error());
    }
    Ok(returned)
}

pub fn socket(family: c_int, kind: c_int) -> io::Result<OwnedFd> {
    // SAFETY: the call takes no pointers.
    let fd = check(unsafe { libc::socket(family, kind | libc::SOCK_CLOEXEC, 0) })?;
    // SAFETY: the descriptor is new, so nobody else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

pub fn set_option(fd: BorrowedFd, level: c_int, name: c_int, value: u32) -> io::Result<()> {
    // SAFETY: the kernel reads the four bytes of `value`.
    check(unsafe { libc::setsockopt(fd.as_raw_fd(), level, name, (&raw const value).cast(), 4) })
        .map(drop)
}

/// Integers, and structs of nothing else.
///
/// # Safety
/// Every bit pattern must be a valid value.
pub unsafe trait Plain: Copy {}
// SAFETY: an integer.
unsafe impl Plain for u32 {}
// SAFETY: sixteen `u64`s.
unsafe impl Plain for libc::xdp_mmap_offsets {}
// SAFETY: six `u64`s.
unsafe impl Plain for libc::xdp_statistics {}

pub fn option<T: Plain>(fd: BorrowedFd, level: c_int, name: c_int) -> io::Result<T> {
    // SAFETY: `T` is `Plain`.
    let mut value: T = unsafe { std::mem::zeroed() };
    let mut len = size_of::<T>() as libc::socklen_t;
    // SAFETY: the kernel writes at most `len` bytes, and any bytes make a `T`.
    check(unsafe {
        libc::getsockopt(
            fd.as_raw_fd(),
            level,
            name,
            (&raw mut value).cast(),
            &mut len,
        )
    })?;
    Ok(value)
}

pub fn pollfd(fd: BorrowedFd, events: libc::c_short) -> libc::pollfd {
    libc::pollfd {
        fd: fd.as_raw_fd(),
        events,
        revents: 0,
    }
}

/// Sets each entry's `revents`. A signal ends the wait early, and is no error.
pub fn poll(fds: &mut [libc::pollfd], timeout: Option<Duration>) -> io::Result<()> {
    let timeout = timeout.map(|timeout| libc::timespec {
        tv_sec: timeout.as_secs().min(i32::MAX as u64) as _,
        tv_nsec: timeout.subsec_nanos() as _,
    });
    let timeout = timeout.as_ref().map_or(ptr::null(), ptr::from_ref);
    // SAFETY: the pointer and count describe `fds`, and `timeout` is null or outlives the call.
    match check(unsafe { libc::ppoll(fds.as_mut_ptr(), fds.len() as _, timeout, ptr::null()) }) {
        Err(error) if error.kind() != io::ErrorKind::Interrupted => Err(error),
        _ => Ok(()),
    }
}

/// A readable and writable mapping, unmapped on drop.
#[derive(Debug)]
pub struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: a mapping belongs to the process and not to a thread. It hands out only a raw pointer,
// whose users answer for their accesses.
unsafe impl Send for Mapping {}
// SAFETY: as for `Send`.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub fn private(len: usize, flags: c_int) -> io::Result<Self> {
        Self::new(len, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | flags, -1, 0)
    }

    pub fn shared(len: usize, fd: BorrowedFd, offset: u64) -> io::Result<Self> {
        Self::new(
            len,
            libc::MAP_SHARED | libc::MAP_POPULATE,
            fd.as_raw_fd(),
            offset,
        )
    }

    fn new(len: usize, flags: c_int, fd: c_int, offset: u64) -> io::Result<Self> {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: without MAP_FIXED the kernel picks addresses that nothing uses.
        let start = unsafe { libc::mmap64(ptr::null_mut(), len, access, flags, fd, offset as _) };
        let start = NonNull::new(start.cast())
            .filter(|_| start != libc::MAP_FAILED)
            .ok_or_else(io::Error::last_os_error)?;
        let mapping = Self { start, len };
        // A child's copy of a ring would keep the socket bound, and `fork` copies pinned pages.
        mapping.advise(libc::MADV_DONTFORK)?;
        Ok(mapping)
    }

    #[inline]
    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    /// `advice` must be of a kind that leaves the contents alone.
    pub fn advise(&self, advice: c_int) -> io::Result<()> {
        // SAFETY: the range is this mapping.
        check(unsafe { libc::madvise(self.start.as_ptr().cast(), self.len, advice) }).map(drop)
    }

    /// Asks that pages not yet touched come from NUMA node `node`, as long as it has any.
    pub fn prefer_node(&self, node: u32) -> io::Result<()> {
        const MAX_NODES: usize = 1024;
        const BITS: usize = usize::BITS as usize;
        let mut mask = [0usize; MAX_NODES / BITS];
        let word = mask
            .get_mut(node as usize / BITS)
            .ok_or(io::ErrorKind::InvalidInput)?;
        *word = 1 << (node as usize % BITS);
        let (start, policy) = (self.start.as_ptr(), libc::MPOL_PREFERRED as usize);
        // SAFETY: the range is this mapping. The kernel reads one bit fewer than it is told.
        check(unsafe {
            libc::syscall(
                libc::SYS_mbind,
                start,
                self.len,
                policy,
                &mask,
                MAX_NODES + 1,
                0usize,
            )
        })
        .map(drop)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is this mapping, and whatever points into it borrows its owner.
        unsafe { libc::munmap(self.start.as_ptr().cast(), self.len) };
    }
}
