//! Offload switches, through the ethtool ioctl.

use std::io;
use std::os::fd::AsRawFd;

use anyhow::{Context, Result};
use socket2::{Domain, Socket, Type};

use crate::Link;

// From <linux/ethtool.h>. Each command that sets is the one that gets, plus one.
const ETHTOOL_GTXCSUM: u32 = 0x16;
const ETHTOOL_GFLAGS: u32 = 0x25;
const ETHTOOL_GGRO: u32 = 0x2b;
const ETH_FLAG_TXVLAN: u32 = 1 << 7;
const ETH_FLAG_RXVLAN: u32 = 1 << 8;

/// Work that an interface can take over from the stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Offload {
    /// On a veth this leaves TCP and UDP checksums unfinished, which XDP cannot tell.
    TxChecksum,
    /// 802.1Q tags travel beside the frame, where XDP does not see them.
    Vlan,
    /// A veth takes redirected frames only with this on, or with an XDP program of its own.
    Gro,
}

impl Offload {
    /// The command that reads the switch, and its bits in the answer.
    fn location(self) -> (u32, u32) {
        match self {
            Self::TxChecksum => (ETHTOOL_GTXCSUM, 1),
            Self::Vlan => (ETHTOOL_GFLAGS, ETH_FLAG_TXVLAN | ETH_FLAG_RXVLAN),
            Self::Gro => (ETHTOOL_GGRO, 1),
        }
    }
}

/// `struct ethtool_value`.
#[repr(C)]
struct Value {
    command: u32,
    data: u32,
}

impl Link {
    /// Whether an offload is on.
    pub fn offload(&self, offload: Offload) -> Result<bool> {
        let (get, bits) = offload.location();
        Ok(self.ethtool(get, 0)? & bits != 0)
    }

    /// Turns an offload on or off.
    pub fn set_offload(&self, offload: Offload, on: bool) -> Result<()> {
        let (get, bits) = offload.location();
        let others = self.ethtool(get, 0)? & !bits;
        self.ethtool(get + 1, if on { others | bits } else { others })
            .with_context(|| format!("cannot switch {offload:?} on {}", self.name()))?;
        Ok(())
    }

    fn ethtool(&self, command: u32, data: u32) -> io::Result<u32> {
        let socket = self
            .namespace()
            .run(|| Socket::new(Domain::IPV4, Type::DGRAM, None))?;
        let mut value = Value { command, data };
        let mut request = libc::ifreq {
            ifr_name: [0; libc::IFNAMSIZ],
            ifr_ifru: libc::__c_anonymous_ifr_ifru {
                ifru_data: (&raw mut value).cast(),
            },
        };
        for (slot, byte) in request.ifr_name.iter_mut().zip(self.name().bytes()) {
            *slot = byte as libc::c_char;
        }
        // SAFETY: every command used here reads or writes one `Value`, which outlives the call.
        if unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut request) } < 0
        {
            return Err(io::Error::last_os_error());
        }
        Ok(value.data)
    }
}
