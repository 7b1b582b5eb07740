use std::path::PathBuf;
use std::sync::Arc;

use twinpath_lab::{Namespace, require_program, require_root};
use twinpath_linux::Mirror;

use super::*;

const KEY: &str = "net/ipv4/conf/eth0.7/accept_local";

struct Host {
    ns: Namespace,
    ip: PathBuf,
}

impl Host {
    fn new(ip: PathBuf) -> Self {
        let ns = Namespace::new().unwrap();
        Self { ns, ip }
    }

    fn ip(&self, lines: &str) {
        for line in lines.lines() {
            let status = self.ns.command(&self.ip).args(line.split(' ')).status();
            assert!(status.unwrap().success(), "{line}");
        }
    }

    fn link(&self, name: &str) -> Link {
        let mirror = self.ns.run(Mirror::new).unwrap();
        mirror.links().named(name).unwrap().clone()
    }
}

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

#[test]
fn settings_are_logged_and_restored_in_reverse() {
    require_root!();
    let host = Host::new(require_program!("ip"));
    let ethtool = require_program!("ethtool");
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
    require_root!();
    let host = Host::new(require_program!("ip"));
    host.ip("link add e1 type veth peer p1\nlink add e2 type veth peer p2\nlink add e3 type veth peer p3");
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
    require_root!();
    let host = Host::new(require_program!("ip"));
    host.ip("link add eth0.7 type bridge");
    let (link, lo) = (host.link("eth0.7"), host.link("lo"));
    let errors = host.ns.with_read_only_sysctls(move || {
        let mut settings = Settings::default();
        settings
            .sysctl(&link, Family::V4, "accept_local", 0)
            .unwrap();
        [
            settings.sysctl(&link, Family::V4, "accept_local", 1),
            settings.rx_vlan_offload(&lo, true),
        ]
    });
    let [sysctl, offload] = errors.unwrap().map(|error| error.unwrap_err().to_string());
    assert!(
        sysctl.contains("Read-only") && sysctl.ends_with(&format!("`sysctl -w {KEY}=1`")),
        "{sysctl}"
    );
    assert!(
        offload.ends_with("`ethtool -K lo rx-vlan-offload on`"),
        "{offload}"
    );
}
