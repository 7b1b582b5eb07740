//! What the parser refuses, and what it looks through. A translation shows that it found the ports.

use twinpath_datapath::{Packet, Verdict};

use crate::frames::*;
use crate::network::Version::{V4, V6};
use crate::network::{VERSIONS, kinds};
use crate::twin::{Plan, balancing};

fn patched(ip: &Ip, at: usize, bytes: &[u8]) -> Vec<u8> {
    let mut frame = ip.frame();
    frame[L3 + at..][..bytes.len()].copy_from_slice(bytes);
    frame
}

fn later_fragment(ip: &Ip, offset: usize) -> Ip {
    ip.with(|ip| {
        ip.fragment = Some(Fragment {
            id: 1,
            offset,
            more: false,
        })
    })
}

#[test]
fn a_malformed_packet_is_dropped_and_counted_by_its_reason() {
    let [tcp4, tcp6] = VERSIONS.map(|v| data(v.request(TCP, 1000)));
    let with_options = tcp4.with(|ip| ip.extras = vec![0; 2]);
    let extended = tcp6.with(|ip| ip.extras = vec![DESTINATION_OPTIONS]);
    let mut cases = vec![
        ("bad_ip_version", patched(&tcp4, 0, &[0x65])),
        ("bad_ip_version", patched(&tcp6, 0, &[0x40])),
        ("bad_ip_header_length", patched(&tcp4, 0, &[0x44])),
        ("bad_ip_total_length", patched(&tcp4, 2, &[0, 19])),
        ("bad_ip_total_length", patched(&with_options, 2, &[0, 24])),
        ("bad_ip_checksum", patched(&tcp4, 8, &[63])),
        ("bad_ip_checksum", patched(&with_options, 27, &[0])),
        ("bad_extension_headers", patched(&extended, 41, &[200])),
        ("bad_extension_headers", patched(&extended, 4, &[0, 7])),
        (
            "bad_extension_headers",
            tcp6.with(|ip| ip.extras = vec![ROUTING; 9]).frame(),
        ),
        // A fragment header inside a fragment.
        (
            "bad_fragment",
            patched(&tcp6.with(|ip| ip.extras = vec![FRAGMENT; 2]), 43, &[1]),
        ),
    ];
    for v in VERSIONS {
        let (tcp, udp) = (data(v.request(TCP, 1000)), data(v.request(UDP, 1000)));
        let (l4, frame) = (tcp.header_length(), tcp.frame());
        let cut = |ip: &Ip, length| ip.with(|ip| ip.payload.truncate(length)).frame();
        cases.extend([
            ("too_many_vlan_tags", tcp.with(|ip| ip.tags = 3).frame()),
            ("truncated", frame[..L3].to_vec()),
            ("truncated", frame[..L3 + l4 - 1].to_vec()),
            ("truncated", frame[..frame.len() - 1].to_vec()),
            ("bad_fragment", later_fragment(&tcp, 8).frame()),
            ("bad_fragment", later_fragment(&udp, 65528).frame()),
            ("bad_transport_header", tcp.fragments(1, 16)[0].frame()),
            ("bad_transport_header", cut(&tcp, 19)),
            ("bad_transport_header", patched(&tcp, l4 + 12, &[0x40])),
            ("bad_transport_header", patched(&tcp, l4 + 12, &[0xf0])),
            ("bad_transport_header", cut(&udp, 7)),
            ("bad_transport_header", cut(&udp, udp.payload.len() - 1)),
            ("bad_transport_header", patched(&udp, l4 + 4, &[0, 7])),
            ("bad_transport_header", cut(&ping(tcp.src, tcp.dst), 7)),
            (
                "bad_transport_header",
                cut(&udp.with(|ip| ip.protocol = 132), 11),
            ),
        ]);
    }

    let mut twin = Plan::of([]).start();
    for (reason, frame) in &cases {
        twin.drops_frame(frame.clone(), reason);
    }
    assert_eq!(twin.totals(), [cases.len() as u64, 0, 0]);
    let faults = twin.agreed(|side| side.dataplane.totals(0, side.engine).faults);
    let unseen: Vec<_> = faults.into_iter().filter(|fault| fault.1 == 0).collect();
    assert_eq!(unseen, [("chain_unloaded", 0)]);
}

#[test]
fn tags_options_extensions_and_padding_are_looked_through() {
    let mut twin = balancing(&[1]).start();
    for (v, protocol) in kinds() {
        let request = v.request(protocol, 1000);
        let extras = match v {
            V4 => vec![vec![], vec![0], vec![0; 10]],
            V6 => vec![
                vec![],
                vec![HOP_BY_HOP],
                // Alone and with no offset, it makes no fragment.
                vec![FRAGMENT],
                vec![HOP_BY_HOP, DESTINATION_OPTIONS, ROUTING, AH],
                vec![DESTINATION_OPTIONS; 8],
            ],
        };
        for (extras, tags) in extras
            .iter()
            .flat_map(|e| (0..=2).map(move |tags| (e, tags)))
        {
            let [input, output] = [request, v.to_backend(request, 1)].map(|flow| {
                let ip = data(flow).with(|ip| (ip.extras, ip.tags) = (extras.clone(), tags));
                [ip.frame(), vec![0xee; 5 * tags]].concat()
            });
            assert_eq!(
                twin.send_frame(input),
                (Verdict::Bounce, output),
                "{extras:?}, {tags}"
            );
        }
    }
}

#[test]
fn what_is_not_ip_or_has_no_ports_goes_to_linux() {
    let mut twin = balancing(&[1]).start();
    for length in 0..=arp().len() {
        // With half of its type, the frame would be padded into one of IPv4.
        let frame = arp()[..length]
            .iter()
            .map(|&byte| byte & !0x08)
            .collect::<Vec<_>>();
        assert_eq!(twin.send_frame(frame.clone()), (Verdict::Linux, frame));
    }
    assert_eq!(twin.send_frame(arp()), (Verdict::Linux, arp()));
    for v in VERSIONS {
        let udp = data(v.request(UDP, 1000));
        twin.passes(&ping(udp.src, udp.dst));
        twin.passes(&udp.with(|ip| ip.protocol = 132));
        twin.passes(&Ip::new(udp.src, udp.dst, 47, Vec::new()));
    }
}

#[test]
fn a_packet_that_a_capture_cut_short_is_not_malformed() {
    let mut twin = balancing(&[1]).start();
    for (v, protocol) in kinds() {
        let request = v.request(protocol, 1000);
        let [input, output] = [request, v.to_backend(request, 1)]
            .map(|flow| data(flow).with(|ip| (ip.extras, ip.tags) = (vec![HOP_BY_HOP], 1)));
        let (whole, ports_end) = (input.frame(), L3 + 4 + input.header_length() + 8);
        let checksum_start = ports_end + 8;
        for kept in 0..whole.len() {
            let packet = Packet {
                bytes: whole[..kept].to_vec(),
                missing: (whole.len() - kept) as u32,
                now_ns: twin.now_ns,
            };
            let (verdict, mut expected) = match kept < ports_end {
                true => (Verdict::Linux, packet.bytes.clone()),
                false => (Verdict::Bounce, output.frame()[..kept].to_vec()),
            };
            if protocol == TCP && kept == checksum_start + 1 {
                // Half of a checksum cannot be mended.
                expected[checksum_start] = whole[checksum_start];
            }
            assert_eq!(twin.run(&[packet]), [(verdict, expected)], "{kept} bytes");
        }
    }
}

/// A tagged frame never takes the short cut past the parser.
#[test]
fn the_short_cut_for_usual_frames_agrees_with_the_parser() {
    const TAG: [u8; 4] = [0x81, 0, 0, 7];
    let tagged = |frame: &[u8]| [&frame[..12], &TAG, &frame[12..]].concat();
    let (mut plain, mut parsed) = (balancing(&[1]).start(), balancing(&[1]).start());
    for (v, protocol) in kinds() {
        let ip = data(v.request(protocol, 1000));
        let frame = ip.frame();
        for (at, bit) in
            (L3..L3 + ip.header_length() + 14).flat_map(|at| (0..8).map(move |bit| (at, bit)))
        {
            let mut frame = frame.clone();
            frame[at] ^= 1 << bit;
            // Otherwise the header checksum would hide every other check.
            if matches!(v, V4) && !(L3 + 10..L3 + 12).contains(&at) {
                let words = frame[L3..L3 + 20]
                    .chunks(2)
                    .enumerate()
                    .filter(|(at, _)| *at != 5);
                let sum: u32 = words
                    .map(|(_, w)| u32::from(u16::from_be_bytes([w[0], w[1]])))
                    .sum();
                frame[L3 + 10..L3 + 12].copy_from_slice(&(!((sum % 0xffff) as u16)).to_be_bytes());
            }
            let expected = parsed.send_frame(tagged(&frame));
            let (verdict, output) = plain.send_frame(frame);
            assert_eq!(
                (verdict, tagged(&output)),
                expected,
                "bit {bit} of byte {at}"
            );
        }
    }
    assert!(plain.totals().iter().all(|&packets| packets > 0));
}
