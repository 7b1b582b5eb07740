//! Holds the examples of `docs/control.md` to the real socket.

use serde_json::Value;
use twinpath_lab::{require_program, require_root};

use super::*;

fn ask(twinpath: &Instance, request: &str) -> Result<Value> {
    let (mut stream, mut reply) = (control_socket(twinpath)?, String::new());
    writeln!(stream, "{request}")?;
    stream.read_to_string(&mut reply)?;
    ensure!(
        reply.ends_with('\n') && reply.lines().count() == 1,
        "{reply}"
    );
    Ok(serde_json::from_str(&reply)?)
}

/// The page may leave out fields, and the end of a list. Its numbers stand for any, as does a
/// string's end after `...`.
fn fits(shown: &Value, real: &Value) -> bool {
    match (shown, real) {
        (Value::Object(shown), Value::Object(real)) => {
            (shown.iter()).all(|(key, shown)| real.get(key).is_some_and(|real| fits(shown, real)))
        }
        (Value::Array(shown), Value::Array(real)) => {
            shown.len() <= real.len() && shown.iter().zip(real).all(|(a, b)| fits(a, b))
        }
        (Value::Number(_), Value::Number(_)) => true,
        (Value::String(shown), Value::String(real)) => match shown.strip_suffix("...") {
            Some(start) => real.starts_with(start),
            None => shown == real,
        },
        _ => shown == real,
    }
}

#[test]
fn the_documented_requests_get_the_documented_replies() -> Result<()> {
    require_root!();
    require_program!("clang");
    let net = Network::new()?;
    let twinpath = start_everything(&net)?;
    net.send_blocked(1)?;
    twinpath.wait_for_count("firewall.rule", 1)?;

    let (page, mut commands) = (read("docs/control.md")?, Vec::new());
    for example in page.split("\n> ").skip(1) {
        let example = example.split("```").next().context("no end")?;
        let (request, shown) = example.split_once("\n< ").context("no reply")?;
        let (shown, real) = (serde_json::from_str(shown)?, ask(&twinpath, request)?);
        assert!(
            fits(&shown, &real),
            "{request}\ngets {real}\nand not {shown}"
        );
        commands.push(serde_json::from_str::<Value>(request)?["command"].take());
    }

    let refusal = ask(&twinpath, r#"{"command":"dance"}"#)?["message"].to_string();
    let (_, known) = refusal.split_once("expected one of").context("no list")?;
    for command in known.split('`').skip(1).step_by(2) {
        assert!(
            commands.contains(&command.into()),
            "docs/control.md has no example of `{command}`"
        );
    }
    Ok(())
}
