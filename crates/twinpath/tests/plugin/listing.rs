//! Listing a table that is larger than a page.

use std::fs;
use std::process::Command;

use anyhow::Context;
use serde_json::Value;
use twinpath_core::control::Client;
use twinpath_lab::{require_program, require_root};
use twinpath_plugin::tables::{Action, Listing, Request};

use crate::fixture::*;
use crate::{built, live_config, start, table};

const ELEMENTS: usize = 100_000;
const ENTRIES: u64 = 4200;
/// For the daemon and for the command. The whole array at once would take over 100 MiB.
const ALLOWANCE_KIB: u64 = 40 << 10;

fn peak_kib(twinpath: &Instance) -> Result<u64> {
    let status = fs::read_to_string(format!("/proc/{}/status", twinpath.process.id()))?;
    let peak = status.lines().find_map(|it| it.strip_prefix("VmHWM:"));
    let peak = peak.context("Linux tells no peak")?;
    Ok(peak.trim_end_matches("kB").trim().parse()?)
}

#[test]
fn a_listing_is_whole_and_takes_no_memory_by_its_length() -> Result<()> {
    require_root!();
    require_program!("clang");
    let function = built(&format!(
        "#include <twinpath/shared.h>\n\
         TP_SHARED_ARRAY(counts, u64, {ELEMENTS});\n\
         TP_SHARED_TABLE(seen, u32, u64, 10000);\n\
         tp_inline enum tp_verdict act(struct tp_ctx *ctx) {{ return TP_NEXT; }}\n\
         TP_FUNCTION(.act = act);\n"
    ));
    let net = Network::new()?;
    let twinpath = start(&net, &function, &live_config(&["f"], ""))?;
    let name = &twinpath.file.name;
    let list = |flags: &str| {
        let mut command = Command::new("prlimit");
        command.arg(format!("--data={}", ALLOWANCE_KIB << 10));
        command.args([PROGRAM, "table", "list", "f.counts", "--name", name]);
        succeed(command.args(flags.split(' ')))
    };
    fs::write(format!("/proc/{}/clear_refs", twinpath.process.id()), "5")?;
    let before = peak_kib(&twinpath)?;
    let all: Value = serde_json::from_str(&list("--limit 2000000 --json")?)?;
    let grown = peak_kib(&twinpath)?.saturating_sub(before);
    assert!(grown < ALLOWANCE_KIB, "the daemon took {grown} KiB");
    assert_eq!(all["entries"], ELEMENTS);
    let rows = all["rows"].as_array().context("no rows")?;
    let indices = rows.iter().map(|row| row["key"]["index"].clone());
    assert!(indices.eq((0..ELEMENTS).map(Value::from)));

    let text = list("--limit 10001")?;
    let lines = Vec::from_iter(text.lines());
    assert_eq!(lines[..2], ["index  value", "0      0"]);
    let end = "10,001 of 100,000 entries; `--limit` lists more";
    assert_eq!(lines[10_001..], ["10000  0", end]);

    let client = Client::new(name);
    let seen_by = |action| {
        client.ask::<Listing>(&Request::Table {
            table: "f.seen".into(),
            action,
        })
    };
    for key in 0..ENTRIES {
        let (words, seconds) = (vec![key.to_string()], None);
        seen_by(Action::Set { words, seconds })?;
    }
    let seen = table(&twinpath, "list f.seen --limit 10000")?;
    let rows = seen["rows"].as_array().context("no rows")?;
    let mut keys = Vec::from_iter(rows.iter().filter_map(|row| row["key"]["key"].as_u64()));
    keys.sort();
    assert!(keys.into_iter().eq(0..ENTRIES));

    // A client that knows nothing of pages must not take the first for the whole table.
    let unpaged = |limit| seen_by(Action::List { limit, from: None });
    assert_eq!(unpaged(100)?.rows.len(), 100);
    let refusal = unpaged(10_000).unwrap_err().to_string();
    assert!(refusal.contains("begin with `from` at 0"), "{refusal}");
    Ok(())
}
