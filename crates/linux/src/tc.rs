//! The filters of a qdisc, which libbpf cannot list.

use std::io;

use netlink_packet_route::tc::TcHeader;

use crate::netlink::{Netlink, encode};

/// The priority and the handle of each filter under `parent`. Each priority also has an entry whose
/// handle is 0.
pub fn filters(ifindex: u32, parent: u32) -> io::Result<Vec<(u32, u32)>> {
    let request = encode(&TcHeader {
        index: ifindex as i32,
        parent: parent.into(),
        ..TcHeader::default()
    });
    let mut found = Vec::new();
    Netlink::open()?.dump(libc::RTM_GETTFILTER, &request, |payload| {
        found.extend(TcHeader::parse(payload).map(|it| (it.info >> 16, it.handle.into())));
    })?;
    Ok(found)
}
