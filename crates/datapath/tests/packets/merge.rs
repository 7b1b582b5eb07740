//! Which frames a worker merges for Linux, and into what.

use twinpath_datapath::{Flow, user};

use crate::frames::*;
use crate::network::{VERSIONS, Version};

const SIZE: usize = 1001;

/// The `nth` of a stream, whose bytes tell it from the others.
fn nth(flow: Flow, nth: usize, flags: u8, length: usize) -> Vec<u8> {
    let first = u32::MAX.wrapping_add((nth * SIZE) as u32);
    let packet = numbered(flow, flags, [first, 7], &vec![nth as u8; length]).packet();
    let id = u16::MAX.wrapping_add(nth as u16);
    let packet = match flow.src.is_ipv4() {
        true => edit(&packet, |ip| ip.identification = id),
        false => packet,
    };
    framed(MACS, 0, &packet)
}

fn stream(v: Version, protocol: u8, count: usize) -> Vec<Vec<u8>> {
    Vec::from_iter((0..count).map(|at| nth(v.request(protocol, 1000), at, ACK, SIZE)))
}

fn kinds() -> impl Iterator<Item = (Version, u8)> {
    VERSIONS.into_iter().flat_map(|v| [(v, TCP), (v, UDP)])
}

fn writes(frames: &[Vec<u8>]) -> Vec<(usize, Vec<u8>)> {
    let (frames, mut all) = (Vec::from_iter(frames.iter().map(|it| &it[..])), Vec::new());
    user::merge(&frames, true, |parts, count| {
        all.push((count, parts.iter().flat_map(|it| it.to_vec()).collect()));
    });
    all
}

/// Checks too that a frame which stays alone is as it was, and asks for no offload.
fn runs(frames: &[Vec<u8>]) -> Vec<usize> {
    let mut at = 0;
    let check = |(count, bytes): (usize, Vec<u8>)| {
        assert!(count > 1 || bytes == [&[0; 10][..], &frames[at]].concat());
        at += count;
        count
    };
    writes(frames).into_iter().map(check).collect()
}

#[test]
fn segments_in_a_row_become_one_frame_whose_checksum_is_left_to_do() {
    for (v, protocol) in kinds() {
        let (flow, mut frames) = (v.request(protocol, 1000), stream(v, protocol, 3));
        frames.push(nth(flow, 3, ACK | PSH, 25));
        let [(4, written)] = &writes(&frames)[..] else {
            panic!("not one")
        };
        let (offload, frame) = written.split_at(10);
        let (kind, l4) = if v == Version::V4 { (1, 34) } else { (4, 54) };
        let (kind, header, sum_at) = if protocol == TCP {
            (kind, 20, 16)
        } else {
            (5, 8, 6)
        };
        let [low, high] = (SIZE as u16).to_le_bytes();
        assert_eq!(
            offload,
            [1, kind, l4 + header, 0, low, high, l4, 0, sum_at, 0]
        );

        let (l4, mut frame) = (usize::from(l4), frame.to_vec());
        let sum = etherparse::checksum::Sum16BitWords::new().add_slice(&frame[l4..]);
        frame[l4 + usize::from(sum_at)..][..2]
            .copy_from_slice(&sum.ones_complement().to_ne_bytes());
        let payload = Vec::from_iter(
            frames
                .iter()
                .flat_map(|it| it[l4 + usize::from(header)..].to_vec()),
        );
        let mut whole = numbered(flow, ACK | PSH, [u32::MAX, 7], &payload).packet();
        if v == Version::V4 {
            whole = edit(&whole, |ip| ip.identification = u16::MAX);
        }
        assert_eq!(frame, framed(MACS, 0, &whole));
    }
}

#[test]
fn a_frame_with_any_other_bit_stays_alone() {
    for (v, protocol) in kinds() {
        let frames = stream(v, protocol, 5);
        for (at, bit) in (0..frames[2].len()).flat_map(|at| [0, 3, 7].map(|bit| (at, bit))) {
            for (which, expected) in [(0, &[1, 4][..]), (2, &[2, 1, 2])] {
                let mut frames = frames.clone();
                frames[which][at] ^= 1 << bit;
                assert_eq!(runs(&frames), expected, "{v:?}: byte {at} of {which}");
            }
        }
        for length in 0..frames[2].len() {
            let mut frames = frames.clone();
            frames[2].truncate(length);
            assert_eq!(runs(&frames), [2, 1, 2]);
        }
    }
}

#[test]
fn a_run_ends_where_segmentation_would_not_give_it_back() {
    for v in VERSIONS {
        let flow = v.request(TCP, 1000);
        for (second, expected) in [
            (nth(flow, 1, ACK | PSH, SIZE), &[2, 2][..]),
            (nth(flow, 1, ACK, SIZE - 1), &[2, 2]),
            (nth(flow, 1, ACK, SIZE + 1), &[1, 1, 2]),
            (nth(flow, 1, ACK, 0), &[1, 1, 2]),
            (nth(flow, 1, ACK | FIN, SIZE), &[1, 1, 2]),
            (nth(flow, 0, ACK, SIZE), &[1, 1, 2]),
            (nth(v.request(TCP, 1001), 1, ACK, SIZE), &[1, 1, 2]),
            (data(v.request(UDP, 1000)).frame(), &[1, 1, 2]),
        ] {
            let mut frames = stream(v, TCP, 4);
            frames[1] = second;
            assert_eq!(runs(&frames), expected);
        }
        let sequence = |at: u32| numbered(flow, ACK, [at * 2000, 7], &[0; 2000]).packet();
        let frame = |at| match v {
            Version::V4 => edit(&sequence(at), |ip| ip.identification = at as u16),
            Version::V6 => sequence(at),
        };
        let frames = Vec::from_iter((0..40).map(|at| framed(MACS, 0, &frame(at))));
        assert_eq!(runs(&frames), [32, 8]);
    }
}

#[test]
fn datagrams_stay_alone_unless_asked_for_and_without_a_checksum() {
    let mut frames = stream(Version::V4, UDP, 3);
    let (mut counts, borrowed) = (Vec::new(), Vec::from_iter(frames.iter().map(|it| &it[..])));
    user::merge(&borrowed, false, |_, count| counts.push(count));
    assert_eq!(counts, [1; 3]);
    frames.iter_mut().for_each(|it| it[40..42].fill(0));
    assert_eq!(runs(&frames), [1; 3]);
}

#[test]
fn what_may_need_fragments_stays_alone() {
    for protocol in [TCP, UDP] {
        let without_df =
            |it: &Vec<u8>| framed(MACS, 0, &edit(&it[14..], |ip| ip.dont_fragment = false));
        let frames = Vec::from_iter(stream(Version::V4, protocol, 3).iter().map(without_df));
        assert_eq!(runs(&frames), [1; 3]);
    }
}
