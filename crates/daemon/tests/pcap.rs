//! Capture files built byte by byte, with Wireshark as the second opinion.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;
use std::process::Command;

use etherparse::PacketBuilder;
use twinpath_daemon::pcap::{Error, MAX_PACKET_BYTES, Packet, Reader, Writer};
use twinpath_lab::{require_program, require_shared};

/// The time, the bytes and the original length.
type Owned = (u64, Vec<u8>, u32);

fn read(input: impl Read) -> (Vec<Owned>, Option<Error>) {
    let mut packets = Vec::new();
    let mut reader = match Reader::new(input) {
        Ok(reader) => reader,
        Err(error) => return (packets, Some(error)),
    };
    loop {
        match reader.next_packet() {
            Ok(Some(p)) => packets.push((p.time_ns, p.data.to_vec(), p.original_len)),
            Ok(None) => return (packets, None),
            Err(error) => {
                assert!(matches!(reader.next_packet(), Ok(None)));
                return (packets, Some(error));
            }
        }
    }
}

fn read_whole(input: impl Read) -> Vec<Owned> {
    let (packets, error) = read(input);
    assert!(error.is_none(), "{error:?}");
    packets
}

fn write(packets: &[Owned]) -> Vec<u8> {
    let mut writer = Writer::new(Vec::new()).unwrap();
    for &(time_ns, ref data, original_len) in packets {
        let packet = Packet {
            time_ns,
            data,
            original_len,
        };
        writer.write(&packet).unwrap();
    }
    writer.finish().unwrap()
}

/// Builds the parts of a file in one byte order.
#[derive(Clone, Copy, PartialEq)]
enum Order {
    Little,
    Big,
}

impl Order {
    fn int(self, value: u64, len: usize) -> Vec<u8> {
        match self {
            Self::Little => value.to_le_bytes()[..len].to_vec(),
            Self::Big => value.to_be_bytes()[8 - len..].to_vec(),
        }
    }

    /// Pairs of value and width.
    fn fields(self, fields: &[(u64, usize)]) -> Vec<u8> {
        fields
            .iter()
            .flat_map(|&(v, len)| self.int(v, len))
            .collect()
    }

    /// One packet, at 7 seconds and 9 ticks.
    fn pcap(self, magic: u64, link: u64, data: &[u8]) -> Vec<u8> {
        let len = data.len() as u64;
        let file = self.fields(&[(magic, 4), (2, 2), (4, 2), (0, 8), (65535, 4), (link, 4)]);
        let record = self.fields(&[(7, 4), (9, 4), (len, 4), (len, 4)]);
        [&file, &record, data].concat()
    }

    fn block(self, kind: u64, fields: &[(u64, usize)], data: &[u8]) -> Vec<u8> {
        let mut body = [&self.fields(fields), data].concat();
        body.resize(body.len().next_multiple_of(4), 0);
        let len = self.int(body.len() as u64 + 12, 4);
        [self.int(kind, 4), len.clone(), body, len].concat()
    }

    fn section(self) -> Vec<u8> {
        let fields = [(0x1a2b_3c4d, 4), (1, 2), (0, 2), (u64::MAX, 8)];
        self.block(0x0a0d_0d0a, &fields, &[])
    }

    fn interface(self, link: u64, snap_len: u64, resolution: u64, offset: i64) -> Vec<u8> {
        let head = [(link, 2), (0, 2), (snap_len, 4)];
        let resolution = [(9, 2), (1, 2), (resolution, 1), (0, 3)];
        let offset = [(14, 2), (8, 2), (offset as u64, 8), (0, 4)];
        self.block(1, &[&head[..], &resolution, &offset].concat(), &[])
    }

    fn packet(self, interface: u64, ticks: u64, data: &[u8]) -> Vec<u8> {
        let len = data.len() as u64;
        let fields = [interface, ticks >> 32, ticks, len, len].map(|value| (value, 4));
        self.block(6, &fields, data)
    }
}

const MICRO: u64 = 0xa1b2_c3d4;
const NANO: u64 = 0xa1b2_3c4d;

/// A UDP frame, with the Ethernet addresses that the reader makes up.
fn frame(ipv6: bool) -> Vec<u8> {
    let ethernet = PacketBuilder::ethernet2([2, 0, 0, 0, 0, 2], [2, 0, 0, 0, 0, 1]);
    let ip = match ipv6 {
        true => ethernet.ipv6([0x20; 16], [0x21; 16], 64),
        false => ethernet.ipv4([192, 0, 2, 1], [192, 0, 2, 2], 64),
    };
    let mut frame = Vec::new();
    ip.udp(4000, 4001).write(&mut frame, b"hello").unwrap();
    frame
}

/// The blocks of two sections in opposite byte orders, and the packets in them.
fn mixed_pcapng() -> (Vec<Vec<u8>>, Vec<Owned>) {
    let (v4, v6) = (frame(false), frame(true));
    let (len4, len6) = (v4.len() as u64, v6.len() as u64);
    let (little, big) = (Order::Little, Order::Big);
    let obsolete = [(1, 2), (5, 2), (0, 4), (2048, 4), (len4, 4), (len4, 4)];
    let blocks = vec![
        little.section(),
        little.interface(1, 41, 9, 0),
        little.interface(105, 0, 6, 0),
        little.interface(101, 0, 3, -1),
        little.packet(0, 5_000_000_001, &v4[..41]),
        little.block(0x7777, &[], b"of no known type"),
        little.packet(2, 2500, &v6[14..]),
        little.block(3, &[(len6, 4)], &v6[..41]),
        big.section(),
        big.interface(229, 0, 6, 0),
        big.interface(1, 0, 0x80 | 10, 100),
        big.packet(1, 512, &v6),
        big.block(2, &obsolete, &v4),
    ];
    let packets = vec![
        (5_000_000_001, v4[..41].to_vec(), 41),
        (1_500_000_000, v6.clone(), len6 as u32),
        (1_500_000_000, v6[..41].to_vec(), len6 as u32),
        (100_500_000_000, v6, len6 as u32),
        (102_000_000_000, v4, len4 as u32),
    ];
    (blocks, packets)
}

/// A file of one packet for each framing and IP version, and that packet as Ethernet.
fn framings(order: Order, magic: u64) -> Vec<(Vec<u8>, Vec<u8>)> {
    let mut files = Vec::new();
    for (ipv6, family, own_link) in [(false, 2, 228), (true, 30, 229)] {
        let frame = frame(ipv6);
        let (source, ethertype) = (&frame[6..12], &frame[12..14]);
        let cooked = [&[0, 0, 0, 1, 0, 6], source, &[0, 0], ethertype].concat();
        let cooked_v2 = [ethertype, &[0, 0, 0, 0, 0, 3, 0, 1, 4, 6], source, &[0, 0]].concat();
        for (link, header) in [
            (1, &frame[..14]),
            (113, &cooked),
            (276, &cooked_v2),
            (0, &[family, 0, 0, 0]),
            (0, &[0, 0, 0, family]),
            (108, &[0, 0, 0, family]),
            (12, &[]),
            (14, &[]),
            (101, &[]),
            (own_link, &[]),
        ] {
            let data = [header, &frame[14..]].concat();
            files.push((order.pcap(magic, link, &data), frame.clone()));
        }
    }
    files
}

#[test]
fn every_framing_of_pcap_becomes_ethernet() {
    for order in [Order::Little, Order::Big] {
        for (magic, time_ns) in [(MICRO, 7_000_009_000), (NANO, 7_000_000_009)] {
            for (file, frame) in framings(order, magic) {
                let len = frame.len() as u32;
                assert_eq!(read_whole(&file[..]), [(time_ns, frame, len)]);
            }
        }
    }
}

#[test]
fn pcapng_keeps_sections_and_interfaces_apart_even_in_a_slow_pipe() {
    struct Trickle<'a>(&'a [u8]);
    impl Read for Trickle<'_> {
        fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
            Read::take(&mut self.0, 1).read(out)
        }
    }
    let (blocks, packets) = mixed_pcapng();
    assert_eq!(read_whole(&blocks.concat()[..]), packets);
    assert_eq!(read_whole(Trickle(&blocks.concat())), packets);
}

#[test]
fn a_file_cut_anywhere_gives_its_whole_packets_and_says_so() {
    let (blocks, packets) = mixed_pcapng();
    let pcap = write(&packets);
    let mut pcap_parts = vec![24];
    pcap_parts.extend(packets.iter().map(|(_, data, _)| 16 + data.len()));
    let ng_parts = blocks.iter().map(Vec::len).collect();

    for (file, parts) in [(pcap, pcap_parts), (blocks.concat(), ng_parts)] {
        let mut begin = 0;
        for len in parts {
            let end = begin + len;
            let held = read(&file[..begin]).0;
            for cut in (begin + 1).max(4)..end {
                let (got, error) = read(&file[..cut]);
                let Some(Error::CutOff { offset, packets }) = error else {
                    panic!("at {cut}: {error:?}");
                };
                assert_eq!((offset, packets), (cut as u64, held.len() as u64));
                assert_eq!(got, held);
            }
            assert!(packets.starts_with(&read_whole(&file[..end])));
            begin = end;
        }
        assert_eq!(read_whole(&file[..]), packets);
    }
}

#[test]
fn what_cannot_be_read_gets_its_reason() {
    let order = Order::Little;
    let ng = |link, block| [order.section(), order.interface(link, 0, 6, 0), block].concat();
    let huge = vec![0; MAX_PACKET_BYTES + 1];
    for (file, reason) in [
        (vec![], "empty"),
        (b"hi".to_vec(), "neither pcap nor pcapng"),
        (b"12:00:00 IP 192.0.2.1".to_vec(), "tcpdump -w"),
        (vec![0x1f, 0x8b, 8, 0, 0], "gunzip"),
        (order.pcap(MICRO, 127, &[]), "link type 127"),
        (ng(105, order.packet(0, 0, &[])), "link type 105"),
        (ng(1, order.packet(1, 0, &[])), "undeclared interface"),
        (ng(1, vec![0; 12]), "impossible length"),
        (ng(1, order.fields(&[(6, 4), (1 << 31, 8)])), "256 KiB"),
        (ng(1, order.packet(0, 0, &huge)), "256 KiB"),
        (order.pcap(MICRO, 1, &huge), "256 KiB"),
    ] {
        let error = read(&file[..]).1.unwrap().to_string();
        assert!(error.contains(reason), "{error}");
    }
}

#[test]
fn the_largest_packet_is_read_and_written() {
    let largest = vec![0x45; MAX_PACKET_BYTES];
    for (link, added) in [(1, 0), (101, 14)] {
        let packets = read_whole(&Order::Big.pcap(NANO, link, &largest)[..]);
        assert_eq!(packets[0].1.len(), MAX_PACKET_BYTES);
        assert_eq!(packets[0].2 as usize, MAX_PACKET_BYTES + added);
        assert!(read_whole(&write(&packets)[..]) == packets);
    }
}

#[test]
fn damaged_files_give_only_sound_packets() {
    let mut rng = fastrand::Rng::with_seed(1);
    let pcaps = framings(Order::Big, MICRO);
    let pcapng = mixed_pcapng().0.concat();
    for round in 0..50_000 {
        let mut file = match round % 2 {
            0 => pcapng.clone(),
            _ => pcaps[rng.usize(..pcaps.len())].0.clone(),
        };
        for _ in 0..rng.usize(1..6) {
            let at = rng.usize(..file.len());
            file[at] = [0, 0xff, rng.u8(..32), rng.u8(..)][rng.usize(..4)];
        }
        for (_, data, original_len) in read(&file[..]).0 {
            assert!(data.len() <= file.len() && data.len() <= original_len as usize);
        }
    }
}

/// What tshark makes of each packet: its time, and the layers above the link.
fn dissect(tshark: &Path, capture: &Path) -> String {
    let fields = "frame.time_epoch ip.src ip.len ip.checksum ipv6.src ipv6.plen \
                  udp.checksum tcp.checksum tcp.payload udp.payload";
    let mut command = Command::new(tshark);
    command.args(["-n", "-Tfields", "-r"]).arg(capture);
    command.args(fields.split(' ').flat_map(|field| ["-e", field]));
    let output = command.output().unwrap();
    assert!(
        output.status.success() && !output.stdout.is_empty(),
        "{output:?}"
    );
    String::from_utf8(output.stdout).unwrap()
}

/// Reads `capture` and writes it again; tshark must see the same packets in both.
fn assert_copied_faithfully(tshark: &Path, capture: &Path) {
    let copy = tempfile::NamedTempFile::new().unwrap();
    fs::write(&copy, write(&read_whole(File::open(capture).unwrap()))).unwrap();
    assert_eq!(
        dissect(tshark, copy.path()),
        dissect(tshark, capture),
        "{capture:?}"
    );
}

#[test]
fn tshark_agrees_on_byte_orders_clocks_and_framings() {
    let tshark = require_program!("tshark");
    let mergecap = require_program!("mergecap");
    let dir = tempfile::tempdir().unwrap();
    let merged = dir.path().join("merged");
    let mut merge = Command::new(mergecap);
    merge.args(["-a", "-F", "pcapng", "-w"]).arg(&merged);
    for (index, (file, _)) in framings(Order::Big, NANO).into_iter().enumerate() {
        let path = dir.path().join(index.to_string());
        fs::write(&path, file).unwrap();
        merge.arg(path);
    }
    assert!(merge.status().unwrap().success());
    assert_copied_faithfully(&tshark, &merged);

    // Less the simple packet block, for which tshark shows no time.
    let (mut blocks, _) = mixed_pcapng();
    blocks.retain(|block| block[0] != 3);
    fs::write(&merged, blocks.concat()).unwrap();
    assert_copied_faithfully(&tshark, &merged);
}

#[test]
fn editcap_converts_and_snaps_what_was_written() {
    let editcap = require_program!("editcap");
    let dir = tempfile::tempdir().unwrap();
    let (written, edited) = (dir.path().join("in"), dir.path().join("out"));
    let packets = [
        (1_700_000_000_123_456_789, frame(false), 47),
        (1_700_000_001_000_000_001, frame(true), 1500),
    ];
    fs::write(&written, write(&packets)).unwrap();
    for (format, tick_ns) in [("pcap", 1000), ("nsecpcap", 1), ("pcapng", 1)] {
        let mut command = Command::new(&editcap);
        command
            .args(["-F", format, "-s", "30"])
            .args([&written, &edited]);
        assert!(command.status().unwrap().success());
        let snap = |(time, data, len): Owned| (time - time % tick_ns, data[..30].to_vec(), len);
        let got = read_whole(File::open(&edited).unwrap());
        assert_eq!(got, packets.clone().map(snap), "{format}");
    }
}

#[test]
fn tshark_agrees_on_real_captures() {
    let captures = require_shared!("captures");
    let tshark = require_program!("tshark");
    let paths = fs::read_dir(captures).unwrap().map(|e| e.unwrap().path());
    let paths: Vec<_> = paths
        .filter(|p| p.is_file() && p.extension() != Some("md".as_ref()))
        .collect();
    assert!(!paths.is_empty());
    for path in paths {
        assert_copied_faithfully(&tshark, &path);
    }
}
