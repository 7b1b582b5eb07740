//! The few ethtool ioctls that twinpath needs. Any socket serves to make
//! them, and they act on that socket's namespace.

use std::io;
use std::os::fd::{AsFd, AsRawFd};

const ETHTOOL_GFLAGS: u32 = 0x25;
const ETHTOOL_SFLAGS: u32 = 0x26;
const ETHTOOL_GCHANNELS: u32 = 0x3c;
const ETH_FLAG_RXVLAN: u32 = 1 << 8;

/// `struct ethtool_channels`, the largest argument of the commands above: the
/// command, four maxima, then the Rx, Tx, other and combined counts.
/// `struct ethtool_value` is its first two words.
type Words = [u32; 9];

/// How many Rx queues are in use. Fails if the driver does not say.
pub(super) fn rx_queues(socket: impl AsFd, name: &str) -> io::Result<u32> {
    let [.., rx, _tx, _other, combined] = call(socket, name, ETHTOOL_GCHANNELS, 0)?;
    Ok(rx + combined)
}

pub(super) fn rx_vlan_offload(socket: impl AsFd, name: &str) -> io::Result<bool> {
    flag(socket, name, ETH_FLAG_RXVLAN)
}

pub(super) fn set_rx_vlan_offload(socket: impl AsFd, name: &str, on: bool) -> io::Result<()> {
    set_flag(socket, name, ETH_FLAG_RXVLAN, on)
}

/// Whether one of the features `ETH_FLAG_*` is on.
pub fn flag(socket: impl AsFd, name: &str, flag: u32) -> io::Result<bool> {
    Ok(call(socket, name, ETHTOOL_GFLAGS, 0)?[1] & flag != 0)
}

/// Changes that feature alone.
pub fn set_flag(socket: impl AsFd, name: &str, which: u32, on: bool) -> io::Result<()> {
    let others = call(&socket, name, ETHTOOL_GFLAGS, 0)?[1] & !which;
    let flags = if on { others | which } else { others };
    call(&socket, name, ETHTOOL_SFLAGS, flags)?;
    // A driver may overrule the wish and still report success.
    if flag(&socket, name, which)? != on {
        return Err(io::Error::other("the driver did not take the change"));
    }
    Ok(())
}

fn call(socket: impl AsFd, name: &str, command: u32, value: u32) -> io::Result<Words> {
    let mut words: Words = [command, value, 0, 0, 0, 0, 0, 0, 0];
    // SAFETY: none of this module's commands reads or writes more than `Words`.
    unsafe { ioctl(socket, name, &mut words) }?;
    Ok(words)
}

/// The interface's present name.
pub fn name_of(socket: impl AsFd, ifindex: u32) -> io::Result<String> {
    let mut request = ifreq("")?;
    request.ifr_ifru.ifru_ifindex = ifindex as i32;
    let fd = socket.as_fd().as_raw_fd();
    // SAFETY: the call takes an `ifreq`, and follows no pointer in it.
    nix::Error::result(unsafe { libc::ioctl(fd, libc::SIOCGIFNAME as _, &mut request) })?;
    let name = request.ifr_name.iter().take_while(|&&c| c != 0);
    String::from_utf8(name.map(|&c| c.to_ne_bytes()[0]).collect()).map_err(io::Error::other)
}

/// Makes the request in `words`, whose first is the command, and leaves the answer there.
///
/// # Safety
/// `words` must be as long as the struct of that command, with the arrays that it announces.
pub unsafe fn ioctl(socket: impl AsFd, name: &str, words: &mut [u32]) -> io::Result<()> {
    let mut request = ifreq(name)?;
    request.ifr_ifru.ifru_data = words.as_mut_ptr().cast();
    let fd = socket.as_fd().as_raw_fd();
    // SAFETY: `request` and `words` outlive the call, and the caller vouches for the length.
    nix::Error::result(unsafe { libc::ioctl(fd, libc::SIOCETHTOOL as _, &mut request) })?;
    Ok(())
}

/// A request about the interface `name`, otherwise zero.
pub(super) fn ifreq(name: &str) -> io::Result<libc::ifreq> {
    if name.len() >= libc::IFNAMSIZ {
        return Err(io::Error::from_raw_os_error(libc::ENODEV));
    }
    // SAFETY: `ifreq` holds only integers and a raw pointer, for which zero is valid.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    for (to, from) in request.ifr_name.iter_mut().zip(name.bytes()) {
        *to = from as libc::c_char;
    }
    Ok(request)
}
