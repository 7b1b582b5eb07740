//! xdp-filter, nftables and Linux's forwarding in `bench suite`.

use std::env;

use anyhow::Result;
use serde_json::Value;
use twinpath_lab::{Namespace, require_program, require_root};

use crate::{BRIEFLY, alone, bench, has, json, row};

fn suite(args: &str) -> Result<std::process::Command> {
    let args = format!("suite {BRIEFLY} --mode xdp {args}");
    Ok(bench(&Namespace::new()?, &args))
}

/// Why the contender was skipped.
pub fn skipped(row: &Value) -> &str {
    let mut notes = row["notes"].as_array().into_iter().flatten();
    let note = notes.find(|note| note["kind"] == "skipped");
    note.and_then(|it| it["text"].as_str()).unwrap_or_default()
}

/// The list is longer than xdp-filter's own table, and than one call of nft takes. A turn fails if
/// any of its sources gets through.
#[test]
fn both_filters_drop_a_long_list() -> Result<()> {
    require_root!();
    require_program!("nft");
    require_program!("xdp-filter");
    let _alone = alone();
    let results = json(&mut suite("--only blocklist --entries 50001")?)?;
    assert!(has(row(&results, "blocklist", "nftables"), "flat_out"));
    let filter = row(&results, "blocklist", "xdp-filter");
    assert!(has(filter, "flat_out"), "{filter}");
    assert!(filter["notes"].to_string().contains("enlarged"), "{filter}");
    Ok(())
}

#[test]
fn linux_filters_balances_and_routes() -> Result<()> {
    require_root!();
    require_program!("nft");
    let _alone = alone();
    let results = json(&mut suite("--only router,firewall,balancer --entries 500")?)?;
    for (experiment, peer) in [
        ("router", "Linux"),
        ("firewall", "nftables"),
        ("balancer", "nftables"),
    ] {
        let row = row(&results, experiment, peer);
        assert!(has(row, "flat_out"), "{row}");
    }
    let row = row(&results, "balancer", "nftables flowtable");
    assert!(has(row, "flat_out") || skipped(row) == "this kernel has no flowtables");
    Ok(())
}

#[test]
fn absent_filters_get_a_note() -> Result<()> {
    require_root!();
    let _alone = alone();
    let nowhere = env::temp_dir().join("none");
    let mut command = suite("--only blocklist --entries 10")?;
    let results = json(command.envs([("PATH", &nowhere), ("LIBXDP_OBJECT_PATH", &nowhere)]))?;
    for (peer, package) in [("nftables", "nftables"), ("xdp-filter", "xdp-tools")] {
        let why = skipped(row(&results, "blocklist", peer));
        assert!(
            why.ends_with(&format!("Debian has it in {package}")),
            "{why}"
        );
    }
    Ok(())
}
