//! The socket options that nix and socket2 lack.

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use nix::errno::Errno;

/// Sets an option whose value is an `int`.
pub fn set_option(socket: impl AsFd, level: i32, name: i32, value: i32) -> io::Result<()> {
    let (fd, pointer) = (socket.as_fd().as_raw_fd(), (&raw const value).cast());
    // SAFETY: the pointer and the size describe `value`.
    Errno::result(unsafe { libc::setsockopt(fd, level, name, pointer, size_of_val(&value) as _) })?;
    Ok(())
}

/// # Safety
/// The option's value must hold no pointer for the kernel to write through.
pub(crate) unsafe fn get(
    socket: impl AsFd,
    level: i32,
    name: i32,
    to: &mut [u8],
) -> io::Result<()> {
    let (fd, mut size) = (socket.as_fd().as_raw_fd(), to.len() as libc::socklen_t);
    // SAFETY: the pointer and the size describe `to`, and the caller vouches for what it holds.
    Errno::result(unsafe { libc::getsockopt(fd, level, name, to.as_mut_ptr().cast(), &mut size) })?;
    Ok(())
}

/// A question to iptables-legacy or ip6tables-legacy.
#[derive(Clone, Copy)]
pub enum Iptables {
    /// With a `struct ipt_getinfo`.
    Info = 64,
    /// With a `struct ipt_get_entries`, and room for the rules.
    Entries = 65,
}

impl Iptables {
    /// Asks about the table that `buffer` names, and leaves the answer there. `level` is
    /// `IPPROTO_IP` or `IPPROTO_IPV6`.
    pub fn ask(self, socket: impl AsFd, level: i32, buffer: &mut [u8]) -> io::Result<()> {
        assert!(matches!(level, libc::IPPROTO_IP | libc::IPPROTO_IPV6));
        // SAFETY: neither structure has a pointer, and the kernel refuses one that is too short.
        unsafe { get(socket, level, self as i32, buffer) }
    }
}
