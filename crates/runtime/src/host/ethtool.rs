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
    Ok(call(socket, name, ETHTOOL_GFLAGS, 0)?[1] & ETH_FLAG_RXVLAN != 0)
}

pub(super) fn set_rx_vlan_offload(socket: impl AsFd, name: &str, on: bool) -> io::Result<()> {
    let others = call(&socket, name, ETHTOOL_GFLAGS, 0)?[1] & !ETH_FLAG_RXVLAN;
    let flag = if on { ETH_FLAG_RXVLAN } else { 0 };
    call(&socket, name, ETHTOOL_SFLAGS, others | flag)?;
    // A driver may overrule the wish and still report success.
    if rx_vlan_offload(&socket, name)? != on {
        return Err(io::Error::other("the driver did not take the change"));
    }
    Ok(())
}

fn call(socket: impl AsFd, name: &str, command: u32, value: u32) -> io::Result<Words> {
    let mut words: Words = [command, value, 0, 0, 0, 0, 0, 0, 0];
    let mut request = ifreq(name)?;
    request.ifr_ifru.ifru_data = words.as_mut_ptr().cast();
    // SAFETY: `request` and `words` outlive the call, and none of this
    // module's commands reads or writes more than `Words`.
    let status = unsafe {
        libc::ioctl(
            socket.as_fd().as_raw_fd(),
            libc::SIOCETHTOOL as _,
            &mut request,
        )
    };
    nix::Error::result(status)?;
    Ok(words)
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
