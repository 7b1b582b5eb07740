//! Looks at the far end of a veth, which may be in another namespace.

use std::collections::HashSet;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixDatagram;

use crate::namespace::{in_sight, inside};
use crate::netlink::{Attrs, Netlink, attribute};
use crate::{Link, ethtool};

const NETNSA_NSID: u16 = 1;
const NETNSA_FD: u16 = 3;
/// A `struct rtgenmsg`, padded.
const HEADER: [u8; 4] = [0; 4];

/// Whether a veth's peer has this line of `ethtool -k` on. `None` if its namespace has neither a
/// name nor a process in sight, or may not be entered, which takes CAP_SYS_ADMIN.
pub fn peer_has(link: &Link, feature: &str) -> Option<bool> {
    let (peer, namespace) = link.stacking.peer?;
    let socket = match namespace {
        None => UnixDatagram::unbound().ok()?,
        Some(id) => inside(&namespace_with(id)?, UnixDatagram::unbound)?.ok()?,
    };
    let name = ethtool::name_of(&socket, peer).ok()?;
    Some(ethtool::feature(&socket, &name, feature).ok()?.on)
}

/// The network namespace that this one knows by `id`.
fn namespace_with(id: u32) -> Option<File> {
    let (netlink, mut seen) = (Netlink::open().ok()?, HashSet::new());
    let files = in_sight().flat_map(File::open);
    let mut distinct = files.filter(|file| file.metadata().is_ok_and(|it| seen.insert(it.ino())));
    distinct.find(|file| {
        let fd = attribute(NETNSA_FD, &file.as_raw_fd().to_ne_bytes());
        let reply = netlink.request(libc::RTM_GETNSID, 0, &[&HEADER[..], &fd].concat());
        let reply = reply.unwrap_or_default();
        Attrs(reply.get(HEADER.len()..).unwrap_or_default()).u32(NETNSA_NSID) == Some(id)
    })
}
