//! What the rest of a chain sees after a function has changed the frame.

use std::sync::LazyLock;

use etherparse::{Ipv4Header, PacketBuilder};
use serde_json::json;
use twinpath_lab::{require_program, require_root};

use crate::fixture::*;
use crate::folder::{self, BACKEND, CLIENT, Folder, Record, SERVICE};
use crate::{built, install, live_config, start};

static CHANGER: LazyLock<Vec<u8>> = LazyLock::new(|| built(include_str!("changer.c")));

fn udp(port: u16, payload: &[u8]) -> Vec<u8> {
    let builder = PacketBuilder::ethernet2([2; 6], [4; 6]).ipv4(CLIENT.0, [192, 0, 2, 9], 64);
    let mut frame = Vec::new();
    builder.udp(1000, port).write(&mut frame, payload).unwrap();
    frame
}

fn vxlan(inner: &[u8]) -> Vec<u8> {
    udp(4789, &[&[8, 0, 0, 0, 0, 0, 1, 0], inner].concat())
}

/// An IPv4 frame in two.
fn fragments(frame: &[u8], id: u16) -> [Vec<u8>; 2] {
    let (header, payload) = Ipv4Header::from_slice(&frame[14..]).unwrap();
    [(0, &payload[..16]), (2, &payload[16..])].map(|(offset, part)| {
        let mut header = header.clone();
        (header.identification, header.dont_fragment) = (id, false);
        header.more_fragments = offset == 0;
        header.fragment_offset = offset.try_into().unwrap();
        header.set_payload_len(part.len()).unwrap();
        header.header_checksum = header.calc_header_checksum();
        [&frame[..14], &header.to_bytes(), part].concat()
    })
}

#[test]
fn later_functions_see_the_new_headers() {
    require_program!("clang");
    let config = folder::CONFIG
        .replace(r#"["firewall", "#, r#"["f", "firewall", "#)
        .replace("port 23", "port 2222");
    let folder = Folder::new(&format!("{config}[function.f]\npath = 'f.tpf'"));
    install(&folder.path("f.tpf"), &CHANGER);
    let mut ipv6 = Vec::new();
    let tagged = PacketBuilder::ethernet2([2; 6], [4; 6]).single_vlan(7.try_into().unwrap());
    let packet = tagged.ipv6([0x20; 16], [0x22; 16], 64).udp(1, 2222);
    packet.write(&mut ipv6, &[1]).unwrap();
    let (open, closed) = (udp(80, &[0; 32]), udp(2222, &[0; 32]));
    let arp = [&[0xff; 12][..], &[8, 6], &[0; 28]].concat();
    let [request, balanced] = [SERVICE, BACKEND].map(|to| folder::udp(0, CLIENT, to, 4).data);

    let mut cases = vec![
        (open.clone(), Some(open.clone())),
        (vxlan(&open), Some(open.clone())),
        (vxlan(&arp), Some(arp)),
        (vxlan(&request), Some(balanced)),
        (vxlan(&closed), None),
        (vxlan(&ipv6), None),
        (udp(1, &[]), None),
        (udp(2, &[]), None),
    ];
    cases.extend(fragments(&open, 1).map(|it| (it.clone(), Some(it))));
    cases.extend(fragments(&closed, 2).map(|it| (it, None)));
    cases.extend(fragments(&closed, 3).map(|it| (vxlan(&it), None)));
    cases.extend(fragments(&udp(1, &[0; 32]), 4).map(|it| (it, None)));
    let records = cases.iter().map(|(data, _)| Record {
        time_ns: 0,
        original_len: data.len() as u32,
        data: data.clone(),
    });
    folder.capture(&Vec::from_iter(records));
    let replayed = folder.replay("");
    let drops = json!({"firewall.rule": 9, "ingress.truncated": 1});
    assert_eq!(replayed.report["drops"], drops);
    assert_eq!(
        Vec::from_iter(replayed.packets.into_iter().map(|it| it.data)),
        Vec::from_iter(cases.into_iter().filter_map(|it| it.1))
    );
}

#[test]
fn what_linux_sends_through_vxlan_is_filtered_and_routed() -> Result<()> {
    require_root!();
    require_program!("clang");
    require_program!("ip");
    let net = Network::new()?;
    net.warm()?;
    let mac = net.in0.mac().map(|byte| format!("{byte:02x}")).join(":");
    for line in [
        "link add tunnel up type vxlan id 1 remote 192.0.2.1 dstport 4789",
        &format!("neighbour add 192.0.2.1 dev tunnel lladdr {mac}"),
        "route add 198.51.100.0/24 via 192.0.2.1 dev tunnel onlink src 192.0.2.2",
    ] {
        run(&net.client, &format!("ip {line}"))?;
    }
    run(
        &net.client,
        "sysctl -w net.ipv4.conf.all.rp_filter=0 net.ipv4.conf.eth0.rp_filter=0",
    )?;
    let mut config = live_config(&["router", "f", "firewall"], "");
    config.rules = vec!["drop udp to port 8081".into()];
    let twinpath = start(&net, &CHANGER, &config)?;
    for (count, placement) in [(1, "kernel"), (2, "user")] {
        twinpath.place(placement)?;
        twinpath.carries(placement, || net.udp(BACKENDS[0][0])?.echo(333).map(drop))?;
        net.udp(BACKENDS[0][1])?.send(b"in vain")?;
        twinpath.wait_for_count("firewall.rule", count)?;
    }
    Ok(())
}
