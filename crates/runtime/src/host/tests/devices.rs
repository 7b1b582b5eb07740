//! Settings, the TAP device and privileges.

use std::path::Path;
use std::sync::Arc;

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};

use super::*;

const KEY: &str = "net/ipv4/conf/eth0.7/accept_local";
/// A source address, and an EtherType for local experiments.
const MAC_AND_TYPE: [u8; 8] = [2, 0, 0, 0, 0, 7, 0x88, 0xb5];

/// What `work` logs, a line each.
fn logged(work: impl FnOnce()) -> Vec<String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    let subscriber = tracing_subscriber::fmt()
        .with_writer(Arc::new(file.reopen().unwrap()))
        .without_time()
        .with_ansi(false)
        .with_target(false);
    tracing::subscriber::with_default(subscriber.finish(), work);
    std::fs::read_to_string(file)
        .unwrap()
        .lines()
        .map(|line| line.trim().to_owned())
        .collect()
}

/// Runs `work` on a thread that sees /proc/sys as a container does.
fn with_read_only_sysctls<T: Send + 'static>(
    host: &Host,
    work: impl FnOnce() -> T + Send + 'static,
) -> T {
    let thread = host.ns.spawn(|| {
        let none = None::<&str>;
        unshare(CloneFlags::CLONE_NEWNS).unwrap();
        mount(none, "/", none, MsFlags::MS_REC | MsFlags::MS_PRIVATE, none).unwrap();
        mount(Some("/proc/sys"), "/proc/sys", none, MsFlags::MS_BIND, none).unwrap();
        let flags = MsFlags::MS_BIND | MsFlags::MS_REMOUNT | MsFlags::MS_RDONLY;
        mount(none, "/proc/sys", none, flags, none).unwrap();
        work()
    });
    thread.join().unwrap()
}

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
fn settings_are_logged_and_restored_in_reverse() {
    let host = host!();
    let ethtool = twinpath_lab::require_program!("ethtool");
    host.ip("link add eth0.7 type veth peer peer0");
    let link = host.link("eth0.7");
    let features = || {
        String::from_utf8(
            host.ns
                .command(&ethtool)
                .args(["-k", "eth0.7"])
                .output()
                .unwrap()
                .stdout,
        )
        .unwrap()
    };
    let features_before = features();
    let log = logged(|| {
        host.ns.run(|| {
            let mut settings = Settings::default();
            for _ in 0..2 {
                settings
                    .sysctl(&link, Family::V4, "accept_local", 1)
                    .unwrap();
                settings.rx_vlan_offload(&link, false).unwrap();
            }
            assert_eq!(host.ns.sysctl(KEY).unwrap(), "1");
            assert_eq!(
                features(),
                features_before.replace("rx-vlan-offload: on", "rx-vlan-offload: off")
            );
        })
    });
    assert_eq!(host.ns.sysctl(KEY).unwrap(), "0");
    assert_eq!(features(), features_before);
    assert_eq!(
        log,
        [
            "INFO changed net/ipv4/conf/eth0.7/accept_local from 0 to 1",
            "INFO changed rx-vlan-offload of eth0.7 from on to off",
            "INFO restored rx-vlan-offload of eth0.7 from off to on",
            "INFO restored net/ipv4/conf/eth0.7/accept_local from 1 to 0",
        ]
    );
}

#[test]
fn restoring_respects_what_happened_since() {
    let host = host!();
    let log = logged(|| {
        host.ns.run(|| {
            let mut settings = Settings::default();
            for name in ["e1", "e2", "e3"] {
                settings
                    .sysctl(&host.link(name), Family::V4, "rp_filter", 2)
                    .unwrap();
            }
            host.ip(
                "link set e2 down\nlink set e2 name renamed\nlink del e3\nlink add e3 type bridge",
            );
            host.ns
                .set_sysctl("net.ipv4.conf.e1.rp_filter", "1")
                .unwrap();
            host.ns
                .set_sysctl("net.ipv4.conf.e3.rp_filter", "2")
                .unwrap();
        })
    });
    let filters = ["e1", "renamed", "e3"]
        .map(|name| host.ns.run(|| sysctl::rp_filter(&host.link(name))).unwrap());
    assert_eq!(filters, [1, 0, 2]);
    assert_eq!(log.len(), 5, "{log:?}");
}

#[test]
fn a_refused_setting_gives_the_command() {
    let host = host!();
    host.ip("link add eth0.7 type bridge");
    let (link, lo) = (host.link("eth0.7"), host.link("lo"));
    let errors = with_read_only_sysctls(&host, move || {
        let mut settings = Settings::default();
        settings
            .sysctl(&link, Family::V4, "accept_local", 0)
            .unwrap();
        [
            settings.sysctl(&link, Family::V4, "accept_local", 1),
            settings.rx_vlan_offload(&lo, true),
        ]
    });
    let [sysctl, offload] = errors.map(|error| error.unwrap_err().to_string());
    assert!(
        sysctl.contains("Read-only") && sysctl.ends_with(&format!("`sysctl -w {KEY}=1`")),
        "{sysctl}"
    );
    assert!(
        offload.ends_with("`ethtool -K lo rx-vlan-offload on`"),
        "{offload}"
    );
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
    let contained = with_read_only_sysctls(&host, Tap::new).unwrap();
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
        // SAFETY: takes no pointer. Unlike libc's wrapper, it changes this thread alone.
        let status = unsafe { libc::syscall(libc::SYS_setresuid, 65534, 65534, 65534) };
        assert_eq!(status, 0);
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
