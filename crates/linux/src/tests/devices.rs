//! Sysctls, the TAP device and privileges.

use std::path::Path;

use rustix::thread::{Uid, set_thread_res_uid};

use super::*;

/// A source address, and an EtherType for local experiments.
const MAC_AND_TYPE: [u8; 8] = [2, 0, 0, 0, 0, 7, 0x88, 0xb5];

/// The packets that Linux has given a device's qdisc. The device's own count
/// would not do: it rises only when the TAP is read.
fn transmitted(host: &Host, tc: &Path, tap: &Tap) -> u64 {
    let mut tc = host.ns.command(tc);
    let output = tc
        .args(["-json", "-stats", "qdisc", "show", "dev", tap.name()])
        .output()
        .unwrap();
    let qdiscs: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    qdiscs[0]["packets"].as_u64().unwrap()
}

#[test]
fn readers_give_the_value_in_force() {
    let host = host!();
    let link = host.link("e1");
    let read = || {
        host.ns.run(|| {
            let forwarding =
                [Family::V4, Family::V6].map(|family| sysctl::forwarding(&link, family).unwrap());
            (forwarding, sysctl::rp_filter(&link).unwrap())
        })
    };
    assert_eq!(read(), ([true, true], 0));
    for (key, value) in [
        ("net.ipv4.conf.e1.forwarding", "0"),
        ("net.ipv6.conf.all.forwarding", "0"),
        ("net.ipv6.conf.e1.forwarding", "1"),
        ("net.ipv4.conf.all.rp_filter", "1"),
    ] {
        host.ns.set_sysctl(key, value).unwrap();
    }
    assert_eq!(read(), ([false, false], 1));
}

#[test]
fn a_tap_takes_frames_from_many_threads_and_says_nothing() {
    let host = host!();
    let tc = twinpath_lab::require_program!("tc");
    let tap = host.ns.run(Tap::new).unwrap();
    let contained = host.ns.with_read_only_sysctls(Tap::new).unwrap().unwrap();
    assert_eq!([tap.name(), contained.name()], ["twinpath0", "twinpath1"]);

    let port = host.ns.link(tap.name()).unwrap().port().unwrap();
    let frame = [&[0xff; 6][..], &MAC_AND_TYPE, &[0xab; 1500]].concat();
    std::thread::scope(|scope| {
        for n in 0..4 {
            let (tap, frame) = (&tap, &frame);
            scope.spawn(move || tap.write(frame, &[n; 8]).unwrap());
        }
    });
    let mut received: Vec<_> = (0..4)
        .map(|_| port.recv(PATIENCE).unwrap().unwrap())
        .collect();
    received.sort();
    assert_eq!(
        received,
        [0, 1, 2, 3].map(|n| [&frame[..], &[n; 8]].concat())
    );
    assert!(
        tap.write(&frame[..5], &[]).is_err(),
        "shorter than a header"
    );

    let mut mirror = host.mirror();
    settle(&mut mirror);
    for tap in [&tap, &contained] {
        let link = mirror.links().get(tap.ifindex()).unwrap();
        assert!(
            link.carrier && link.noarp && link.mtu > 9000 && link.addresses.is_empty(),
            "{link:?}"
        );
    }
    assert_eq!(transmitted(&host, &tc, &tap), 0);
    drop(tap);
    follow(&mut mirror, |mirror| {
        mirror.links().named("twinpath0").is_err()
    });
}

#[test]
fn an_ordinary_user_can_mirror_and_is_told_the_cure() {
    let host = host!();
    let thread = host.far.spawn(|| {
        let nobody = Uid::from_raw(65534);
        set_thread_res_uid(nobody, nobody, nobody).unwrap();
        assert_eq!(
            Mirror::new()
                .unwrap()
                .links()
                .named("p0")
                .unwrap()
                .rx_queues,
            1
        );
        let privileges = privileges().unwrap();
        assert_eq!(privileges.missing(), Capability::ALL);
        privileges
            .require(&[Capability::Bpf, Capability::NetRaw])
            .unwrap_err()
            .to_string()
    });
    let error = thread.join().unwrap();
    assert!(
        error.starts_with("this process lacks CAP_BPF, CAP_NET_RAW\n"),
        "{error}"
    );
    assert!(
        error
            .contains("sudo setcap cap_net_admin,cap_bpf,cap_perfmon,cap_net_raw,cap_ipc_lock+ep "),
        "{error}"
    );
    privileges()
        .unwrap()
        .require(&[Capability::NetAdmin, Capability::Bpf])
        .unwrap();
}
