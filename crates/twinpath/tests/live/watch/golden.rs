//! Holds the help texts, the commands' JSON and the control protocol to the files in `tests/golden`.
//!
//! After a change that is meant, run `make golden` and read the diff. A line that is gone from
//! `commands.txt` or `control.txt` breaks somebody's script.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader};
use std::net::{Ipv4Addr, UdpSocket};
use std::thread;
use std::time::{Duration, SystemTime};

use serde_json::Value;
use twinpath_balancer::status::BalancerStatus;
use twinpath_daemon::pcap;
use twinpath_lab::{require_program, require_root};
use twinpath_upf::rules::Subscriber;
use twinpath_upf::smf::{Incoming, Shape, Smf, SmfSession};

use super::*;

/// Fields whose values are words that programs match on, so the files have the values.
const WORDS: [&str; 5] = ["reply", "outcome", "verdict", "kind", "then"];
/// Objects that have a counter only once it is above zero.
const COUNTS: [&str; 4] = ["drops", "lost", "events", "counts"];
/// Likewise, with rates.
const RATES: [&str; 2] = ["drops_per_second", "lost_per_second"];
/// Strings that are null or not, depending on the machine and its load.
const OPTIONAL: [&str; 2] = ["cure", "last_failure"];

/// In this order, as later ones see what earlier ones have changed.
const COMMANDS: [&str; 19] = [
    "rule add 192.0.2.7 --for 10m",
    "rule add 192.0.2.8",
    "rule list",
    "status",
    "rule remove --all",
    "top --interval 0.1",
    "sessions --function balancer",
    "sessions --function firewall --protocol tcp",
    "sessions flush --address 192.0.2.66",
    "backend list",
    "upf sessions",
    "explain udp 192.0.2.2:5 203.0.113.10:9",
    "explain tcp 192.0.2.2:5 203.0.113.10:80",
    r#"explain udp 198.18.0.1:5 198.51.100.2:8080 --teid 1 --interface a"}\n,é{"#,
    "table set limiter.sources 192.0.2.9 paid_ns=0 --expires 600",
    "table get limiter.sources 192.0.2.9",
    "table list limiter.sources",
    "table list",
    "table delete limiter.sources 192.0.2.9",
];

const REQUESTS: &str = r#"{"command": "confirm"}
{"command": "status", "rules": 1}
{"command": "counters"}
{"command": "activity", "milliseconds": 100, "limit": 5}
{"command": "add_rules", "function": "firewall", "rules": ["192.0.2.7"], "seconds": 600}
{"command": "list_rules", "limit": 100}
{"command": "remove_rules", "rules": ["drop from 192.0.2.7"]}
{"command": "add_backend", "backend": {"ip": "198.51.100.3", "port": 8081}, "service": "203.0.113.10:80", "protocol": "tcp", "weight": 2}
{"command": "list_backends"}
{"command": "drain", "backend": {"ip": "198.51.100.3", "port": 8081}, "on": true}
{"command": "remove_backend", "backend": {"ip": "198.51.100.3", "port": 8081}}
{"command": "sessions", "filter": {"function": "balancer", "protocol": 6, "address": "192.0.2.2", "port": 80}, "from": 0, "limit": 100}
{"command": "flush_sessions", "filter": {"address": "192.0.2.66"}}
{"command": "explain", "packet": {"protocol": 17, "source": "192.0.2.2:5", "destination": "203.0.113.10:9"}, "interface": "in0"}
{"command": "table", "table": "limiter.sources", "action": {"set": {"words": ["192.0.2.9", "paid_ns=0"], "seconds": 600}}}
{"command": "table", "table": "limiter.sources", "action": {"get": {"words": ["192.0.2.9"]}}}
{"command": "table", "table": "limiter.sources", "action": {"list": {"limit": 100}}}
{"command": "table", "table": "limiter.sources", "action": {"delete": {"words": ["192.0.2.9"]}}}
{"command": "upf_sessions", "pick": "all", "from": 0, "limit": 20}
{"command": "delete_upf_session", "pick": {"ue": "198.18.0.2"}}
{"command": "set_placement", "placement": "kernel", "interface": "in0"}
{"command": "set_placement", "placement": "kernel", "interface": "eth9"}
{"command": "reload", "ssh": {"client": "192.0.2.2:50000", "server": "192.0.2.1:22"}}
{"command": "capture", "interface": "in0", "filter": "udp to any port 53", "count": 100}"#;

fn assert_golden(name: &str, text: &str) {
    let file = in_repository("crates/twinpath/tests/golden").join(name);
    expect_test::expect_file![file].assert_eq(text);
}

/// The help of `command`, and of all commands under it.
fn help(command: &str) -> Result<String> {
    let mut program = Command::new(PROGRAM);
    let text = succeed(program.args(command.split(' ').skip(1)).arg("--help"))?;
    let listed = text.lines().skip_while(|line| *line != "Commands:").skip(1);
    let names = listed.map_while(|line| line.split_whitespace().next());
    let below = names.filter(|name| *name != "help");
    let below: Result<String> = below
        .map(|name| help(&format!("{command} {name}")))
        .collect();
    Ok(format!("$ {command} --help\n{text}\n{}", below?))
}

#[test]
fn help_texts() -> Result<()> {
    assert_golden("help.txt", &help("twinpath")?);
    Ok(())
}

/// Adds a line `PATH: TYPE` for each value within `value`. An array's elements share one path.
fn describe(path: &str, value: &Value, lines: &mut BTreeSet<String>) {
    let field = path.rsplit('.').next().unwrap_or_default();
    let kind = match value {
        Value::Object(counts) if COUNTS.contains(&field) && counts.values().all(Value::is_u64) => {
            "counts by name"
        }
        Value::Object(rates) if RATES.contains(&field) && rates.values().all(Value::is_f64) => {
            "rates by name"
        }
        Value::Object(fields) if !fields.is_empty() => {
            let each = |(name, it)| describe(&format!("{path}.{name}"), it, lines);
            return fields.iter().for_each(each);
        }
        Value::Array(all) if !all.is_empty() => {
            let path = format!("{path}[]");
            return all.iter().for_each(|it| describe(&path, it, lines));
        }
        Value::Null | Value::String(_) if OPTIONAL.contains(&field) => "string or null",
        Value::String(_) if !WORDS.contains(&field) => "string",
        Value::Number(number) if number.is_f64() => "float",
        Value::Number(_) => "integer",
        Value::Bool(_) => "boolean",
        _ => &value.to_string(),
    };
    lines.insert(format!("{path}: {kind}\n"));
}

/// The names and types in one JSON value or several, under a heading.
fn shape(heading: &str, json: &[u8]) -> Result<String> {
    let mut lines = BTreeSet::new();
    for value in serde_json::Deserializer::from_slice(json).into_iter() {
        describe("", &value.context(heading.to_owned())?, &mut lines);
    }
    ensure!(!lines.is_empty(), "{heading} gave nothing");
    Ok(format!("{heading}\n{}\n", String::from_iter(lines)))
}

/// `top` lists only the rules that match while it measures, so it is repeated under traffic.
fn with_a_busy_rule(net: &Network, measure: impl Fn() -> Result<String> + Sync) -> Result<String> {
    let mut json = String::new();
    eventually("a rule is busy", || {
        json = thread::scope(|scope| {
            let measuring = scope.spawn(&measure);
            while !measuring.is_finished() {
                net.send_blocked(1)?;
                thread::sleep(Duration::from_millis(10));
            }
            measuring.join().expect("it does not panic")
        })?;
        Ok(serde_json::from_str::<Value>(&json)?["rules"][0].is_object())
    })?;
    Ok(json)
}

/// Has an SMF set up a session, beside the static one.
fn attach_subscriber(host: &Namespace) -> Result<()> {
    let socket = host.run(|| UdpSocket::bind("127.0.0.4:8805"))?;
    socket.set_read_timeout(Some(scaled(PATIENCE)))?;
    let (n4, n3) = ([127, 0, 0, 4].into(), [192, 0, 2, 1].into());
    let mut smf = Smf::new(n4, n3, SystemTime::now());
    let subscriber = Subscriber {
        ipv4: Some(Ipv4Addr::new(198, 18, 0, 2)),
        ipv6: None,
    };
    let session = SmfSession::new(Shape::Plain, 100, subscriber);
    for request in [smf.associate(), smf.establish(&session)] {
        socket.send_to(&request, "127.0.0.1:8805")?;
        let mut reply = [0; 2048];
        let cause = loop {
            let length = socket.recv(&mut reply)?;
            if let Some(cause) = Incoming::read(&reply[..length])?.cause {
                break cause;
            }
        };
        assert_eq!(cause, twinpath_pfcp::Cause::ACCEPTED);
    }
    Ok(())
}

/// The commands that take no `--name`.
fn without_an_instance(net: &Network, file: &ConfigFile) -> Result<String> {
    let mut data = Vec::new();
    etherparse::PacketBuilder::ethernet2([2; 6], [4; 6])
        .ipv4([192, 0, 2, 2], [203, 0, 113, 10], 64)
        .udp(5, BLOCKED_PORT)
        .write(&mut data, &[])?;
    pcap::write_frames(&file.beside("in.pcap"), &[data])?;

    let output = |words: &str| {
        let mut program = net.host.command(PROGRAM);
        program.args(words.split(' ')).current_dir(file.beside(""));
        anyhow::Ok(program.output()?.stdout)
    };
    let check = "check -c twinpath.toml";
    let text = String::from_utf8(output(check)?)?;
    let mut all = format!("$ twinpath {check}\n{text}\n");
    for words in ["replay -c twinpath.toml in.pcap", "doctor in0"] {
        let words = format!("{words} --json");
        all += &shape(&format!("$ twinpath {words}"), &output(&words)?)?;
    }
    Ok(all)
}

#[test]
fn json_of_commands_and_replies() -> Result<()> {
    require_root!();
    require_program!("clang");
    let net = Network::new()?;
    let twinpath = start_everything(&net)?;
    attach_subscriber(&net.host)?;
    succeed(&mut twinpath.command("reload --confirm 600"))?;
    eventually("one backend is up, and one down", || {
        let status = serde_json::to_string(
            &twinpath
                .status()?
                .details
                .functions
                .each::<BalancerStatus>()?,
        )?;
        Ok(status.contains(r#""health":"up""#) && status.contains(r#""health":"down""#))
    })?;
    let mut connection = net.tcp(SERVICES[0])?;
    connection.backend()?;
    net.send_blocked(1)?;
    twinpath.wait_for_count("firewall.rule", 1)?;

    let mut commands = without_an_instance(&net, &twinpath.file)?;
    for words in COMMANDS.map(|words| format!("{words} --json")) {
        let run = || succeed(&mut twinpath.command(&words));
        let json = match words.starts_with("top") {
            true => with_a_busy_rule(&net, run)?,
            false => run()?,
        };
        commands += &shape(&format!("$ twinpath {words}"), json.as_bytes())?;
    }
    assert_golden("commands.txt", &commands);

    let mut replies = String::new();
    for request in REQUESTS.lines() {
        let ask = || {
            let (mut stream, mut reply) = (control_socket(&twinpath)?, String::new());
            writeln!(stream, "{request}")?;
            BufReader::new(stream).read_line(&mut reply)?;
            Ok(reply)
        };
        let reply = match request.contains("activity") {
            true => with_a_busy_rule(&net, ask)?,
            false => ask()?,
        };
        replies += &shape(&format!("> {request}"), reply.as_bytes())?;
    }
    assert_golden("control.txt", &replies);
    Ok(())
}
