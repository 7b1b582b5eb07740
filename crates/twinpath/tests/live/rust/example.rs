//! `examples/payload-matcher`, which `make test-rust-example` builds and names to these tests.

use anyhow::Context;
use serde_json::{Value, json};

use super::*;

fn example() -> Result<(String, ConfigFile)> {
    let program =
        std::env::var("TWINPATH_RUST_EXAMPLE").context("TWINPATH_RUST_EXAMPLE is its path")?;
    let file = ConfigFile::new(&Config::chain("auto", &[]))?;
    let text = include_str!("../../../../../examples/payload-matcher/matcher.toml");
    let text = format!("name = {:?}\n{text}", file.name);
    std::fs::write(file.beside("twinpath.toml"), text)?;
    Ok((program, file))
}

/// Only the last two get through.
fn frames(macs: [[u8; 6]; 2]) -> [Vec<u8>; 5] {
    [
        (80, "GET /../../etc/passwd"),
        (8080, "User-Agent: ${jndi:ldap://x}"),
        (9, "for the firewall"),
        (81, "/etc/passwd"),
        (80, "GET /etc/"),
    ]
    .map(|(port, payload)| datagram(macs, port, payload.as_bytes()))
}

#[test]
#[ignore = "make test-rust-example runs it"]
fn by_replay() -> Result<()> {
    let (program, file) = example()?;
    let frames = frames([[2; 6], [4; 6]]);
    let report = succeed(&mut replay(Command::new(program), &file, &frames)?)?;
    let report: Value = serde_json::from_str(&report)?;
    let drops = json!({"exploits.log4shell": 1, "exploits.traversal": 1, "firewall.rule": 1});
    assert_eq!((&report["drops"], &report["passed"]), (&drops, &json!(2)));
    assert_eq!(report["events"]["exploits.bytes_searched"], 21 + 28 + 9);
    Ok(())
}

#[test]
#[ignore = "make test-rust-example runs it"]
fn live() -> Result<()> {
    require_root!();
    let (program, file) = example()?;
    let (far, near) = silent_link(Veth::new())?;
    let twinpath = Instance::start_with(near.namespace().command(program), file)?;
    let (wire, linux) = (far.port()?, near.port()?);
    let frames = frames([far.mac(), near.mac()]);
    for (round, placement) in (1..).zip(["kernel", "user"]) {
        twinpath.place(placement)?;
        frames.iter().try_for_each(|frame| wire.send(frame))?;
        for frame in &frames[3..] {
            assert_eq!(linux.recv(PATIENCE)?.as_ref(), Some(frame));
        }
        for name in ["exploits.log4shell", "exploits.traversal", "firewall.rule"] {
            twinpath.wait_for_count(name, round)?;
        }
    }
    assert_eq!(twinpath.status()?.engines.kernel.verdicts.dropped, 1);
    Ok(())
}
