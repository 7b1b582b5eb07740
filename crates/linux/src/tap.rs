//! A TAP device, through which a process hands frames to Linux.

use std::fs::File;
use std::io::{self, IoSlice, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;

use anyhow::{Context, Result, anyhow};
use netlink_packet_route::link::{LinkFlags, LinkHeader};
use nix::net::if_::if_nametoindex;

use crate::netlink::{Attrs, Netlink, attribute, encode};
use crate::{Family, Link, ethtool, sysctl};

const STEM: &str = "twinpath";
/// The most that the driver allows: 65535 less an Ethernet header.
const MTU: u32 = 65521;
const VNET_HEADER: usize = 10;
const IFLA_INET6_ADDR_GEN_MODE: u16 = 8;
const IN6_ADDR_GEN_MODE_NONE: u8 = 1;
const IFLA_XDP_PROG_ID: u16 = 4;

/// What somebody has done to a device, in words that follow its name.
#[derive(Clone, Copy, Debug)]
pub enum TapFault {
    /// [`Tap::reset`] undoes it.
    Changed(&'static str),
    /// It takes a new device.
    Lost(&'static str),
}

/// A device on which Linux receives what is written here. It has no address,
/// sends nothing, and goes with this value or with the process.
#[derive(Debug)]
pub struct Tap {
    file: File,
    name: String,
    ifindex: u32,
}

impl Tap {
    /// Whether a link is such a device, of any instance.
    pub fn is_one(link: &Link) -> bool {
        link.ethernet && link.noarp && link.name.starts_with(STEM)
    }

    /// Fails if no device could be made.
    pub fn check() -> Result<()> {
        open().map(drop)
    }

    /// Makes the device, named `twinpath` and the first free number, and brings it up.
    pub fn new() -> Result<Self> {
        let (file, name, ifindex) = create(STEM, libc::IFF_TAP | libc::IFF_VNET_HDR)?;
        // Only this stops a router's MLD reports, but /proc/sys is often read-only in a
        // container. Then it is enough to have no address.
        let _ = sysctl::write(&sysctl::key(Family::V6, &name, "disable_ipv6"), 1);
        bring_up(ifindex, MTU).with_context(|| format!("cannot bring {name} up"))?;
        Ok(Self {
            file,
            name,
            ifindex,
        })
    }

    /// The name of the device that it was made with.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn ifindex(&self) -> u32 {
        self.ifindex
    }

    /// Asks Linux what is wrong with the device that had this index, if anything is.
    pub fn fault(ifindex: u32) -> Option<TapFault> {
        let request = encode(&LinkHeader {
            index: ifindex,
            ..LinkHeader::default()
        });
        let reply = match Netlink::open()
            .ok()?
            .request(libc::RTM_GETLINK, 0, &request)
        {
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => {
                return Some(TapFault::Lost("has gone"));
            }
            reply => reply.ok()?,
        };
        let header = LinkHeader::parse(&reply).ok()?;
        let attrs = Attrs::after(&header, &reply);
        if attrs.nested(libc::IFLA_XDP).get(IFLA_XDP_PROG_ID).is_some() {
            Some(TapFault::Lost("has got an XDP program"))
        } else if attrs.get(libc::IFLA_MASTER).is_some() {
            Some(TapFault::Lost("has been given a master"))
        } else if !header.flags.contains(LinkFlags::Up) {
            Some(TapFault::Changed("is down"))
        } else if attrs.u32(libc::IFLA_MTU) != Some(MTU) {
            Some(TapFault::Changed("has another MTU"))
        } else {
            None
        }
    }

    /// Gives the device with this index its first settings again.
    pub fn reset(ifindex: u32) -> Result<()> {
        bring_up(ifindex, MTU).context("cannot bring the TAP device up")
    }

    /// Has all later writes go to the device of `other`, and removes the one that they went to.
    pub fn redirect_to(&self, other: Self) -> io::Result<()> {
        let (from, to) = (other.file.as_raw_fd(), self.file.as_raw_fd());
        // SAFETY: both are open, and `to` stays so, with one owner, through the atomic swap.
        nix::Error::result(unsafe { libc::dup3(from, to, libc::O_CLOEXEC) })?;
        Ok(())
    }

    /// Has Linux receive `frame` and `trailer` as one Ethernet frame, whole or
    /// not at all. Never waits.
    pub fn write(&self, frame: &[u8], trailer: &[u8]) -> io::Result<()> {
        self.write_offloaded(&[&[0; VNET_HEADER], frame, trailer].map(IoSlice::new))
    }

    /// Whether Linux takes merged datagrams here, as it does from 6.2 on.
    pub fn takes_udp_segments(&self) -> bool {
        let offloads = libc::TUN_F_CSUM | libc::TUN_F_USO4 | libc::TUN_F_USO6;
        // SAFETY: the call takes a number. It concerns only what the device sends, which is nothing.
        unsafe {
            libc::ioctl(
                self.file.as_raw_fd(),
                libc::TUNSETOFFLOAD,
                libc::c_ulong::from(offloads),
            ) == 0
        }
    }

    /// As [`Self::write`], for `parts` that begin with a `virtio_net_hdr`.
    pub fn write_offloaded(&self, parts: &[IoSlice]) -> io::Result<()> {
        (&self.file).write_vectored(parts).map(drop)
    }
}

fn open() -> Result<File> {
    File::options()
        .read(true)
        .write(true)
        .custom_flags(libc::O_NONBLOCK)
        .open("/dev/net/tun")
        .map_err(|error| {
            anyhow!(
                "cannot open /dev/net/tun: {error}\n\
                 help: run `modprobe tun`, or give the container that device"
            )
        })
}

/// Makes a TUN or TAP device, named `stem` and the first free number. Returns its file, its name
/// and its index.
pub(crate) fn create(stem: &str, mode: libc::c_int) -> Result<(File, String, u32)> {
    let file = open()?;
    let mut request = ethtool::ifreq(&format!("{stem}%d"))?;
    request.ifr_ifru.ifru_flags = (mode | libc::IFF_NO_PI) as libc::c_short;
    // SAFETY: TUNSETIFF reads and writes one `ifreq`, and `request` outlives the call.
    nix::Error::result(unsafe { libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, &mut request) })
        .map_err(io::Error::from)
        .context("cannot make a TUN or TAP device, which takes CAP_NET_ADMIN")?;
    let name = request.ifr_name.iter().map(|c| c.to_ne_bytes()[0]);
    let name: String = name.take_while(|&byte| byte != 0).map(char::from).collect();
    let ifindex = if_nametoindex(name.as_str()).with_context(|| format!("cannot find {name}"))?;
    Ok((file, name, ifindex))
}

/// Brings a device up with no address, no ARP and no multicast.
pub(crate) fn bring_up(ifindex: u32, mtu: u32) -> io::Result<()> {
    let netlink = Netlink::open()?;
    let set = |flags, change_mask, attribute: Vec<u8>| {
        let header = LinkHeader {
            index: ifindex,
            flags,
            change_mask,
            ..LinkHeader::default()
        };
        netlink.request(libc::RTM_SETLINK, 0, &[encode(&header), attribute].concat())
    };
    let mode = attribute(IFLA_INET6_ADDR_GEN_MODE, &[IN6_ADDR_GEN_MODE_NONE]);
    let spec = attribute(libc::IFLA_AF_SPEC, &attribute(libc::AF_INET6 as u16, &mode));
    match set(LinkFlags::empty(), LinkFlags::empty(), spec) {
        Err(error) if error.raw_os_error() != Some(libc::EAFNOSUPPORT) => return Err(error),
        _ => {}
    }
    let flags = LinkFlags::Up | LinkFlags::Noarp;
    let mtu = attribute(libc::IFLA_MTU, &mtu.to_ne_bytes());
    set(flags, flags | LinkFlags::Multicast, mtu).map(drop)
}
