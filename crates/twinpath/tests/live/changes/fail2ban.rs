//! The commands of `examples/fail2ban/twinpath.conf`.

use std::collections::BTreeMap;
use std::process::Command;

use super::*;

const FILE: &str = include_str!("../../../../../examples/fail2ban/twinpath.conf");

/// The script of `action`, as fail2ban makes it for a jail that sets `tags`.
fn script(action: &str, tags: &[(&str, &str)]) -> String {
    // An indented line goes on with the value above it.
    let file = FILE.replace("\n ", "\0");
    let lines = file.lines().filter(|line| !line.starts_with('#'));
    let pairs = lines.filter_map(|line| line.split_once('='));
    let mut values = BTreeMap::from_iter(pairs.map(|(key, value)| (key.trim(), value.trim())));
    values.extend(tags.iter().copied());
    let mut script = values[action].to_owned();
    for [open, close] in [["%(", ")s"], ["<", ">"]] {
        for (key, value) in &values {
            script = script.replace(&format!("{open}{key}{close}"), value);
        }
    }
    script.replace('\0', "\n")
}

#[test]
fn its_actions_ban_prolong_and_unban() -> Result<()> {
    require_root!();
    let net = Network::new()?;
    let twinpath = Instance::start(&net.host, &Config::chain("kernel", &["firewall"]))?;
    let flow = net.udp(BACKENDS[0][0])?;
    // Gives what is left of each ban.
    let act = |action: &str, bantime: &str| {
        let tags = [
            ("twinpath", PROGRAM),
            ("instance", twinpath.file.name.as_str()),
            ("ip", "192.0.2.2"),
            ("bantime", bantime),
        ];
        succeed(Command::new("sh").arg("-c").arg(script(action, &tags)))?;
        let rules = ask(&twinpath, "rule list")?["rules"].take();
        anyhow::Ok(column(&rules, "expires_seconds"))
    };
    assert!(matches!(
        act("actionban", "600")?[0].as_u64(),
        Some(1..=600)
    ));
    is_dropped(&twinpath, &flow)?;
    let left = act("actionprolong", "7200")?;
    assert!(matches!(left[0].as_u64(), Some(601..=7200)), "{left}");
    assert_eq!(act("actionunban", "7200")?, json!([]));
    eventually("the ban has ended", || flow.answers())?;
    assert_eq!(act("actionban", "-1")?, json!([null]));
    is_dropped(&twinpath, &flow)
}
