//! Looks at the far end of a veth, which may be in another namespace.

use std::collections::HashSet;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixDatagram;

use super::netlink::{Attrs, Netlink, attribute};
use super::{Link, ethtool};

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
        Some(id) => socket_in(&namespace_with(id)?)?,
    };
    let name = ethtool::name_of(&socket, peer).ok()?;
    Some(ethtool::feature(&socket, &name, feature).ok()?.on)
}

/// The network namespace that this one knows by `id`.
fn namespace_with(id: u32) -> Option<File> {
    let entries = |folder| fs::read_dir(folder).into_iter().flatten().flatten();
    let named = entries("/run/netns").map(|entry| entry.path());
    let of_processes = entries("/proc").map(|entry| entry.path().join("ns/net"));
    let (netlink, mut seen) = (Netlink::open().ok()?, HashSet::new());
    let files = named.chain(of_processes).flat_map(File::open);
    let mut distinct = files.filter(|file| file.metadata().is_ok_and(|it| seen.insert(it.ino())));
    distinct.find(|file| {
        let fd = attribute(NETNSA_FD, &file.as_raw_fd().to_ne_bytes());
        let reply = netlink.request(libc::RTM_GETNSID, 0, &[&HEADER[..], &fd].concat());
        let reply = reply.unwrap_or_default();
        Attrs(reply.get(HEADER.len()..).unwrap_or_default()).u32(NETNSA_NSID) == Some(id)
    })
}

fn socket_in(namespace: &File) -> Option<UnixDatagram> {
    let open = || {
        // SAFETY: it takes no pointer, and moves only this thread, which ends here.
        let entered = unsafe { libc::setns(namespace.as_raw_fd(), libc::CLONE_NEWNET) } == 0;
        entered.then(UnixDatagram::unbound)?.ok()
    };
    std::thread::scope(|scope| scope.spawn(open).join().ok()?)
}
