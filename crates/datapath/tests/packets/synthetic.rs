//! The function that only spends time.

use std::net::SocketAddr;

use twinpath_basic::Demand;
use twinpath_datapath::{Flow, Packet, Verdict};

use crate::frames::{arp, data, flow, of_length, ping};
use crate::twin::{Plan, Stage, Twin};

const TCP: u8 = 6;
const UDP: u8 = 17;

fn start(checksums: u32, memory_kib: u32) -> Twin {
    let demand = Demand {
        checksums,
        memory_kib,
    };
    Plan::of([Stage::Synthetic(demand)]).start()
}

fn ends() -> [[SocketAddr; 2]; 2] {
    [
        ["192.0.2.2:1024", "198.51.100.2:9"],
        ["[2001:db8::2]:1024", "[2001:db8:1::2]:9"],
    ]
    .map(|ends| ends.map(|end| end.parse().unwrap()))
}

fn flows() -> impl Iterator<Item = Flow> {
    let both = |[from, to]: [SocketAddr; 2]| [flow(TCP, from, to), flow(UDP, from, to)];
    ends().into_iter().flat_map(both)
}

fn sums(twin: &Twin) -> [u64; 2] {
    ["right_sums", "wrong_sums"].map(|name| twin.count(name))
}

#[test]
fn it_works_the_checksum_out_as_often_as_asked() {
    for checksums in [0, 3, Demand::MAX.checksums] {
        let mut twin = start(checksums, 0);
        for flow in flows() {
            twin.passes(&data(flow));
            twin.passes(&of_length(flow, 1499));
            twin.passes(&data(flow).with_checksum(0x1234));
        }
        assert_eq!(sums(&twin), [8, 4].map(|it| it * u64::from(checksums)));
        assert_eq!(twin.count("lines_touched"), 0);
    }
}

#[test]
fn it_sums_only_whole_segments_and_datagrams() {
    let mut twin = start(5, 0);
    assert_eq!(twin.send_frame(arp()), (Verdict::Linux, arp()));
    for [from, to] in ends() {
        twin.passes(&ping(from.ip(), to.ip()));
        for fragment in of_length(flow(UDP, from, to), 1000).fragments(7, 400) {
            twin.passes(&fragment);
        }
    }
    assert_eq!(sums(&twin), [0, 0]);
}

#[test]
fn its_accesses_are_spread_over_the_whole_array() {
    let packets = vec![Packet::from(arp()); 1024];
    // At random, 1024 accesses reach 1 - 1/e of 1024 lines. A walk would reach them all.
    for (kib, reached) in [(1, 16..=16), (64, 580..=720), (4096, 1000..=1024)] {
        let mut twin = start(0, kib);
        for (verdict, frame) in twin.run(&packets) {
            assert_eq!((verdict, frame), (Verdict::Linux, arp()));
        }
        for side in &twin.sides {
            let (lines, _) = side.counters()["lines_touched"];
            assert!(reached.contains(&lines), "{lines} lines of {kib} KiB");
        }
    }
}
