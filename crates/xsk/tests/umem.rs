//! Packet memory, which needs no privilege.

use std::fs;

use twinpath_lab::skip;
use twinpath_xsk::{Pages, UmemOptions};

#[test]
fn frames_do_not_overlap() {
    let (umem, mut frames) = UmemOptions::new().create(200).unwrap();
    for (i, frame) in frames.iter_mut().enumerate() {
        umem.chunk_mut(frame).fill(i as u8);
    }
    for (i, frame) in frames.iter().enumerate() {
        assert_eq!(umem.chunk(frame), [i as u8; 2048]);
    }
}

#[test]
fn a_packet_stays_in_its_chunk() {
    let (umem, mut frames) = UmemOptions::new().create(1).unwrap();
    let frame = &mut frames[0];
    frame.set_packet(48, 2000).unwrap();
    for (offset, len) in [
        (49, 2000),
        (2049, 0),
        (0, 65536),
        (usize::MAX, 2),
        (2, usize::MAX),
    ] {
        assert!(frame.set_packet(offset, len).is_err(), "{offset} {len}");
    }
    assert!(umem.write(frame, &[0; 1793]).is_err());
    assert_eq!((frame.offset(), umem.packet(frame).len()), (48, 2000));
}

#[test]
#[should_panic(expected = "another UMEM")]
fn a_frame_that_outlived_its_umem_opens_no_other() {
    let (_, stale) = UmemOptions::new().create(1).unwrap();
    let (umem, _) = UmemOptions::new().create(1).unwrap();
    umem.chunk(&stale[0]);
}

#[test]
fn refuses_options_out_of_range() {
    let options = UmemOptions::new();
    let refusal = |options: UmemOptions, frames| options.create(frames).unwrap_err().to_string();
    assert!(refusal(options.frame_size(3000), 1).contains("2048 or 4096"));
    assert!(refusal(options.headroom(1665), 1).contains("at least 384 below"));
    assert!(refusal(options.headroom(u32::MAX), 1).contains("headroom"));
    assert!(refusal(options, 0).contains("frame count"));
    assert!(refusal(options, u32::MAX).contains("frame count"));
    assert!(options.headroom(1664).create(1).is_ok());
}

/// What the file `/proc/self/NAME` says after the address `start`.
fn after(name: &str, start: usize) -> String {
    let text = fs::read_to_string(format!("/proc/self/{name}")).unwrap();
    let begins_by = |line: &str| {
        let first = line.split(['-', ' ']).next().unwrap();
        usize::from_str_radix(first, 16).is_ok_and(|address| address <= start)
    };
    let lines: Vec<_> = text.lines().collect();
    lines[lines.iter().rposition(|line| begins_by(line)).unwrap()..].join("\n")
}

#[test]
fn the_kernel_agrees_about_the_pages() {
    for huge in [true, false] {
        let (umem, frames) = UmemOptions::new().huge_pages(huge).create(1024).unwrap();
        let start = umem.chunk_ptr(&frames[0]).addr();
        let mapping = after("smaps", start);
        let flags = mapping
            .lines()
            .find(|line| line.starts_with("VmFlags"))
            .unwrap();
        assert_eq!(
            flags.contains(" ht"),
            umem.pages() == Pages::Huge,
            "{flags}"
        );
        assert!(
            umem.pages() != Pages::Transparent || flags.contains(" hg"),
            "{flags}"
        );
        assert!(if huge {
            start % (2 << 20) == 0
        } else {
            umem.pages() == Pages::Normal
        });
    }
}

#[test]
fn the_kernel_agrees_about_the_node() {
    let (nowhere, _) = UmemOptions::new().numa_node(Some(1000)).create(1).unwrap();
    assert_eq!(nowhere.numa_node(), None);
    let (umem, frames) = UmemOptions::new().numa_node(Some(0)).create(1).unwrap();
    if umem.numa_node().is_none() {
        skip!("the kernel has no NUMA, or mbind is forbidden");
    }
    let mapping = after("numa_maps", umem.chunk_ptr(&frames[0]).addr());
    assert!(
        mapping.lines().next().unwrap().contains("prefer:0"),
        "{mapping}"
    );
}
