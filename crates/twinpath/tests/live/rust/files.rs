//! `check` and `replay`, which need no interface.

use serde_json::{Value, json};
use twinpath_daemon::pcap;

use super::*;

fn file(chain: &[&str], tables: &str) -> Result<ConfigFile> {
    let mut config = Config::chain("auto", chain);
    config.tables = tables.into();
    ConfigFile::new(&config)
}

fn check(mut program: Command, section: &str) -> Result<std::process::Output> {
    let file = file(&["it"], &format!("[function.it]\n{section}"))?;
    program.current_dir(file.beside(""));
    Ok(program.args(["check", "-c", "twinpath.toml"]).output()?)
}

#[test]
fn errors_point_into_the_file() -> Result<()> {
    let many: Vec<_> = (0..300).map(|n| format!("c{n}")).collect();
    let many = format!("type = 'probe'\ncounters = {many:?}");
    // The section's header is on line 16.
    let cases: [(&str, &[&str]); 9] = [
        ("type = 'prope'", &[":17:8:", "did you mean `probe`?"]),
        (
            "type = 'probe'\nprot = 1",
            &[":18:1:", "did you mean `port`?"],
        ),
        ("type = 'probe'\nport = 'x'", &[":18:8:", "expected u16"]),
        (
            "type = 'probe'\ncounters = ['a', 3]",
            &[":18:18:", "a string"],
        ),
        (
            "type = 'probe'\nport = 7",
            &[":18:8:", "echo is taken", "help: try 8"],
        ),
        (
            "type = 'probe'\nport = 13",
            &[":16:11:", "panicked", "unlucky"],
        ),
        (
            "type = 'probe'\ncounters = ['panicked']",
            &["`panicked` cannot be"],
        ),
        (&many, &[":16:11:", "too many counters"]),
        ("type = 'idle'\nport = 1", &[":18:1:", "has no settings"]),
    ];
    for (section, parts) in cases {
        assert_fails(&check(probe::program(None), section)?, parts);
    }
    let valid = check(probe::program(None), "type = 'idle'")?;
    assert!(valid.status.success(), "{valid:?}");
    Ok(())
}

#[test]
fn a_path_starts_at_the_configuration() -> Result<()> {
    let file = file(&["it"], "[function.it]\ntype = 'probe'\npath = 'words'")?;
    let mut check = probe::program(None);
    check
        .args(["check", "-c"])
        .arg(file.beside("twinpath.toml"));
    assert_fails(&check.output()?, &[":18:8:", "No such file"]);
    File::create(file.beside("words"))?;
    succeed(&mut check).map(drop)
}

#[test]
fn the_stock_program_says_what_it_lacks() -> Result<()> {
    let output = check(Command::new(PROGRAM), "type = 'probe'\nport = 1")?;
    assert_fails(
        &output,
        &["`probe` is not a type", "the program that registers it"],
    );
    Ok(())
}

#[test]
fn later_functions_see_what_it_made() -> Result<()> {
    let tables = "[function.it]\ntype = 'probe'\nport = 9\n\
                  [firewall]\nrules = ['drop udp from any to any port 9']";
    let file = file(&["it", "firewall"], tables)?;
    let frame = |port, payload: &str| datagram([[2; 6], [4; 6]], port, payload.as_bytes());
    let padded = |frame: Vec<u8>| [frame, b"padding".to_vec()].concat();
    let frames = [
        frame(1, "drop!"),
        padded(frame(1, "shout")),
        frame(1, "port!"),
        frame(1, "break"),
        frame(9, "back!"),
        vec![0xff; 60],
    ];
    let report = succeed(&mut replay(probe::program(None), &file, &frames)?)?;
    let report: Value = serde_json::from_str(&report)?;
    let drops = json!({"it.told": 1, "firewall.rule": 1, "ingress.bad_ip_checksum": 1});
    assert_eq!(report["drops"], drops);
    assert_eq!(report["events"], json!({"it.udp": 5}));
    assert_eq!([&report["passed"], &report["forwarded"]], [2, 1]);

    let mut output = pcap::Reader::open(file.beside("out.pcap"))?;
    for expected in [&padded(frame(1, "SHOUT")), &frames[4], &frames[5]] {
        assert_eq!(output.next_packet()?.map(|it| it.data), Some(&expected[..]));
    }
    Ok(())
}

#[test]
fn a_header_that_is_in_the_payload_is_parsed_again() -> Result<()> {
    let tables = "[function.it]\ntype = 'probe'\n[firewall]\nrules = ['drop icmpv4 type 13']";
    let file = file(&["it", "firewall"], tables)?;
    let ip = PacketBuilder::ethernet2([2; 6], [4; 6]).ipv4([192, 0, 2, 2], [192, 0, 2, 1], 64);
    let mut ping = Vec::new();
    ip.icmpv4_echo_request(1, 1).write(&mut ping, b"time")?;
    let report = succeed(&mut replay(probe::program(None), &file, &[ping])?)?;
    let report: Value = serde_json::from_str(&report)?;
    assert_eq!(report["drops"], json!({"firewall.rule": 1}));
    Ok(())
}

#[test]
fn a_panic_drops_its_whole_batch() -> Result<()> {
    let file = file(&["it"], "[function.it]\ntype = 'probe'")?;
    let frame = |payload: &str| datagram([[2; 6], [4; 6]], 1, payload.as_bytes());
    let mut frames = vec![frame("fine"); 70];
    frames[..2].clone_from_slice(&[frame("drop!"), frame("panic")]);
    let report = succeed(&mut replay(probe::program(None), &file, &frames)?)?;
    let report: Value = serde_json::from_str(&report)?;
    assert_eq!(report["drops"], json!({"it.panicked": 64}));
    assert_eq!([&report["dropped"], &report["passed"]], [64, 6]);
    Ok(())
}

#[test]
fn the_kernel_engine_cannot_replay_one() -> Result<()> {
    let file = file(&["firewall", "it"], "[function.it]\ntype = 'idle'")?;
    let mut command = replay(probe::program(None), &file, &[])?;
    let output = command.args(["--engine", "kernel"]).output()?;
    assert_fails(&output, &["`it` is written in Rust", "--engine user"]);
    Ok(())
}
