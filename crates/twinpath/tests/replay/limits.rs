//! What is within a limit fits into memory, and what is beyond it is refused.

use std::process::Command;

use crate::folder::*;

const FIREWALL: &str = "[[interface]]\nname = 'in0'\nchain = ['firewall']\n[firewall]\n";

/// Checks a firewall with these `rules`, in 1 GiB of memory.
fn check(rules: &str) -> Ended {
    let folder = Folder::new(&format!("{FIREWALL}rules = [{rules}]\n"));
    let mut command = Command::new("prlimit");
    command.args(["--data=1073741824", env!("CARGO_BIN_EXE_twinpath")]);
    Ended::of(command.args(["check", "-c"]).arg(folder.path("edge.toml")))
}

#[test]
fn a_million_rules_fit_into_the_configuration_itself() {
    let rule = |n: u32| {
        format!(
            "\n  'drop from {}',",
            std::net::Ipv4Addr::from(n + (10 << 24))
        )
    };
    let ended = check(&String::from_iter((0..1_000_000).map(rule)));
    assert_eq!(ended.status, 0, "{ended:?}");
}

#[test]
fn the_densest_configuration_is_parsed_and_a_denser_one_is_refused() {
    // Each table has a node of its own, and the rest of the tokens go into short values.
    let densest = "{a.a.a.a=1},".repeat(99_990) + &"1,".repeat(1_900_000);
    check(&densest).failed_with(1, &["edge.toml:5:", "stopped after 10 errors"]);
    for (rules, limit) in [
        ("1,".repeat(2_500_000), "limit of 5000000 TOML tokens"),
        ("\n".repeat(5_000_000), "limit of 5000000 TOML tokens"),
        ("1,\u{a0}".repeat(2_000_000), "limit of 5000000 TOML tokens"),
        ("{a.a=1},".repeat(200_000), "limit of 400000 tables"),
    ] {
        check(&rules).failed_with(1, &[limit, "include rules.txt"]);
    }
}
