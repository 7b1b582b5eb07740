//! What there is to know about an interface before binding to it.
//!
//! This asks by `ioctl`, which answers for the calling thread's network namespace.
//! `/sys/class/net` answers for whichever namespace mounted it.

use std::ffi::CStr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::{fmt, fs, io};

use crate::{Error, Result, sys};

/// A network interface, as it was when looked up.
///
/// Use it in the network namespace in which it was looked up. Sockets, once bound, work from any.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    name: String,
    index: u32,
    mtu: u32,
    /// Rx and Tx, if they could be learnt.
    pub(crate) queues: Option<(u32, u32)>,
    driver: Option<String>,
    numa_node: Option<u32>,
}

impl Interface {
    /// Looks `name` up in the calling thread's network namespace. This needs no privilege.
    ///
    /// # Errors
    /// [`Error::NoSuchInterface`].
    pub fn by_name(name: &str) -> Result<Self> {
        let missing = || Error::NoSuchInterface {
            name: name.to_owned(),
        };
        // The kernel would cut the name short at any of these, and find another interface.
        if name.len() >= libc::IFNAMSIZ || name.contains(['\0', ':']) {
            return Err(missing());
        }
        let failed = |cause: io::Error| match cause.raw_os_error() {
            Some(libc::ENODEV) => missing(),
            _ => Error::system("look up the interface")(cause),
        };
        let socket = sys::socket(libc::AF_UNIX, libc::SOCK_DGRAM).map_err(failed)?;
        let query = Query { socket, name };
        let index = query.integer(libc::SIOCGIFINDEX).map_err(failed)?;
        let (driver, bus) = query.driver_and_bus().unzip();
        Ok(Self {
            name: name.to_owned(),
            index,
            mtu: query.integer(libc::SIOCGIFMTU).map_err(failed)?,
            queues: query.channels().or_else(|| queues_in_sysfs(name, index)),
            driver,
            numa_node: bus.and_then(|bus| number(&format!("/sys/bus/pci/devices/{bus}/numa_node"))),
        })
    }

    /// Its name. `Display` gives the same with control characters escaped.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its `ifindex`.
    pub fn index(&self) -> u32 {
        self.index
    }

    /// Its MTU.
    pub fn mtu(&self) -> u32 {
        self.mtu
    }

    /// How many queues receive. A socket sees the packets of one.
    pub fn rx_queues(&self) -> u32 {
        self.queues.map_or(1, |(rx, _)| rx)
    }

    /// How many queues send.
    pub fn tx_queues(&self) -> u32 {
        self.queues.map_or(1, |(_, tx)| tx)
    }

    /// Its driver's name, as `ethtool -i` shows it.
    pub fn driver(&self) -> Option<&str> {
        self.driver.as_deref()
    }

    /// The NUMA node of its PCI device, if it has both.
    pub fn numa_node(&self) -> Option<u32> {
        self.numa_node
    }
}

impl fmt::Display for Interface {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.name.escape_debug().fmt(f)
    }
}

struct Query<'a> {
    socket: OwnedFd,
    name: &'a str,
}

impl Query<'_> {
    /// # Safety
    /// `data` must be what `request` expects in `ifr_data`.
    unsafe fn ioctl(&self, request: libc::c_ulong, data: *mut u32) -> io::Result<libc::ifreq> {
        // SAFETY: zeroes are an empty name and a null pointer.
        let mut ifreq: libc::ifreq = unsafe { std::mem::zeroed() };
        for (to, from) in ifreq.ifr_name.iter_mut().zip(self.name.bytes()) {
            *to = from as _;
        }
        ifreq.ifr_ifru.ifru_data = data.cast();
        // SAFETY: the request takes an `ifreq`, and the caller vouches for `data`.
        sys::check(unsafe { libc::ioctl(self.socket.as_raw_fd(), request as _, &mut ifreq) })?;
        Ok(ifreq)
    }

    fn integer(&self, request: libc::c_ulong) -> io::Result<u32> {
        // SAFETY: these requests follow no pointer, and leave an `int` at the start of the union.
        Ok(unsafe {
            self.ioctl(request, std::ptr::null_mut())?
                .ifr_ifru
                .ifru_ifindex
        } as u32)
    }

    /// The words of the struct that the ethtool `command` answers with.
    fn ethtool(&self, command: u32) -> Option<[u32; 49]> {
        let mut words = [0; 49];
        words[0] = command;
        // SAFETY: there is room for `ethtool_drvinfo`, the larger of the two structs asked for.
        unsafe { self.ioctl(libc::SIOCETHTOOL, words.as_mut_ptr()) }.ok()?;
        Some(words)
    }

    fn channels(&self) -> Option<(u32, u32)> {
        const ETHTOOL_GCHANNELS: u32 = 0x3c;
        let [_, _, _, _, _, rx, tx, _other, combined, ..] = self.ethtool(ETHTOOL_GCHANNELS)?;
        Some((rx + combined, tx + combined)).filter(|&(rx, tx)| rx > 0 && tx > 0)
    }

    fn driver_and_bus(&self) -> Option<(String, String)> {
        const ETHTOOL_GDRVINFO: u32 = 0x03;
        let bytes = self.ethtool(ETHTOOL_GDRVINFO)?.map(u32::to_ne_bytes);
        // After the command come 32-byte strings: driver, version, firmware, bus.
        let text = |field: usize| {
            let text = CStr::from_bytes_until_nul(&bytes.as_flattened()[4 + 32 * field..][..32]);
            Some(text.ok()?.to_string_lossy().into_owned())
        };
        Some((text(0)?, text(3)?))
    }
}

/// For drivers that do not report channels, such as bonds.
fn queues_in_sysfs(name: &str, index: u32) -> Option<(u32, u32)> {
    if number(&format!("/sys/class/net/{name}/ifindex"))? != index {
        return None;
    }
    let count = |prefix: &[u8]| {
        let queues = fs::read_dir(format!("/sys/class/net/{name}/queues"))
            .ok()?
            .flatten();
        let queues =
            queues.filter(|queue| queue.file_name().as_encoded_bytes().starts_with(prefix));
        Some(queues.count().max(1) as u32)
    };
    Some((count(b"rx-")?, count(b"tx-")?))
}

fn number(path: &str) -> Option<u32> {
    fs::read_to_string(path).ok()?.trim().parse().ok()
}
