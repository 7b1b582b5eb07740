//! `examples/nat.toml`, on either of its interfaces.

use serde_json::json;

use crate::folder::*;

const INSIDE: End = ([198, 18, 0, 9], 5000);
const PEER: End = ([192, 0, 2, 7], 9000);

#[test]
fn a_mapping_ages_by_the_capture_and_the_outside_is_told_from_the_inside() {
    let folder = Folder::new(include_str!("../../../../examples/nat.toml"));
    folder.capture(&[udp(0, INSIDE, PEER, 9)]);
    let first = folder.replay("").packets.remove(0);
    let public = |port| ([198, 51, 100, 1], port);
    let port = (1024..=u16::MAX).find(|&port| udp(0, public(port), PEER, 9) == first);
    let public = public(port.expect("the packet is translated"));

    let reply = |second, to| udp(second, PEER, to, 9);
    folder.capture(&[
        udp(0, INSIDE, PEER, 9),
        reply(299, public),
        reply(620, public),
    ]);
    let expected = [first, reply(299, INSIDE), reply(620, public)];
    assert_eq!(folder.replay("").packets, expected);
    let drops = &folder.replay("--interface wan0").report["drops"];
    assert_eq!(*drops, json!({"nat.forged_source": 1}));
}

#[test]
fn a_pool_that_names_an_interface_needs_its_address() {
    let example = include_str!("../../../../examples/nat.toml");
    let folder = Folder::new(
        &example
            .replace("198.51.100.1", "wan0")
            .replace("wan0", "absent0"),
    );
    folder.capture(&[udp(0, INSIDE, PEER, 9)]);
    let texts = ["`absent0` does not exist", "write the address"];
    folder
        .run("replay -c edge.toml in.pcap")
        .failed_with(1, &texts);
}
