//! `twinpath top`, into a pipe and in a terminal.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use nix::sys::signal::kill;
use nix::unistd::Pid;
use serde_json::Value;
use twinpath_lab::{Process, Signal, require_program, require_root};

use super::*;

in_both_placements!(top_ranks_by_what_happens_now);

/// Repeats `traffic` for as long as `look` takes, up to the usual patience.
fn under<T>(traffic: impl Fn() -> Result<()> + Sync, look: impl FnOnce() -> T) -> Result<T> {
    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        let sender = scope.spawn(|| {
            eventually("the look ends", || {
                thread::sleep(Duration::from_millis(20));
                traffic().map(|()| done.load(Ordering::Relaxed))
            })
        });
        let seen = look();
        done.store(true, Ordering::Relaxed);
        sender.join().unwrap().map(|()| seen)
    })
}

fn top_ranks_by_what_happens_now(placement: &'static str) -> Result<()> {
    let net = Network::new()?;
    let mut config = Config::balancer(placement).backends(&[0]);
    config.rules.push("drop udp from any to any port 7".into());
    let twinpath = Instance::start(&net.host, &config)?;
    // The first rule has the most hits in all, and a backend of IPv6 the most sessions.
    for sent in [250, 500] {
        // A veth's ring holds 256.
        net.send_blocked(250)?;
        twinpath.wait_for_count("firewall.rule", sent)?;
    }
    for _ in 0..100 {
        net.udp(SERVICES[1])?.echo(1)?;
    }

    let (client, blocked) = (&net.client, net.udp("203.0.113.10:7")?);
    let traffic = || {
        blocked.send(b"blocked")?;
        Udp::connect(client, SERVICES[0])?.echo(1).map(drop)
    };
    let look = |words| succeed(&mut twinpath.command(words));
    let (json, text) = under(traffic, || (look("top --json --limit 1"), look("top")))?;
    let (top, text): (Value, _) = (serde_json::from_str(&json?)?, text?);
    assert_eq!(top["active"], placement);
    for list in ["rules", "backends"] {
        assert_eq!(top[list].as_array().map(Vec::len), Some(1), "{top}");
    }
    assert_eq!(top["rules"][0]["number"], 2, "{top}");
    assert_eq!(top["backends"][0]["address"], BACKENDS[0][0], "{top}");
    assert_eq!(top["backends"][0]["protocol"], "udp", "{top}");
    for rate in [
        &top["rules"][0]["packets_per_second"],
        &top["backends"][0]["sessions_per_second"],
        &top["drops_per_second"]["firewall.rule"],
        &top["interfaces"][0]["engines"][placement]["dropped_per_second"],
    ] {
        // The sender rests too long for more.
        assert!(
            rate.as_f64().is_some_and(|it| it > 0.0 && it < 60.0),
            "{top}"
        );
    }
    for part in [
        "port 7",
        "firewall.rule",
        "balancer.sessions",
        BACKENDS[0][0],
    ] {
        assert!(text.contains(part), "{text}");
    }
    assert!(!text.contains('\x1b') && !text.contains("port 9"), "{text}");
    Ok(())
}

#[test]
fn top_needs_an_instance_and_a_sane_interval() -> Result<()> {
    let top = |words: &str| {
        Command::new(PROGRAM)
            .arg("top")
            .args(words.split(' '))
            .output()
    };
    let name = format!("absent-{}", fastrand::u64(..));
    assert_fails(&top(&format!("--name {name}"))?, &[&name, "help: start it"]);
    for interval in ["0", "11", "nan", "1s"] {
        let output = top(&format!("--name {name} --interval {interval}"))?;
        assert_eq!(output.status.code(), Some(2));
    }
    Ok(())
}

#[test]
fn top_outlives_its_instance_and_gives_the_terminal_back() -> Result<()> {
    require_root!();
    require_program!("tmux");
    let net = Network::new()?;
    let mut twinpath = Instance::start(&net.host, &Config::balancer("kernel"))?;
    let [socket, pid] = ["tmux", "pid"].map(|name| twinpath.file.beside(name));
    let command = |words: &str| {
        let mut command = Command::new("tmux");
        command.arg("-S").arg(&socket).args(words.split(' '));
        command
    };
    let tmux = |words: &str| succeed(&mut command(words));
    let _server = Process::spawn(&mut command("-f /dev/null -D"))?;
    eventually("tmux listens", || Ok(UnixStream::connect(&socket).is_ok()))?;
    let script = r#"before=$(stty -g)
        while :; do
            sh -c 'echo $$ >"$0" && exec "$@"' "$0" "$@"
            echo "status $? in round $((round += 1))"
            [ "$(stty -g)" = "$before" ] && echo "restored in round $round"
            read -r _ || exit
        done"#;
    let mut session = command("new-session -d -x 80 -y 24 sh -c");
    session.arg(script).arg(&pid).arg(PROGRAM);
    succeed(session.args(["top", "--interval", "0.2", "--name", &twinpath.file.name]))?;
    let shows = |text: &str| {
        let mut screen = String::new();
        eventually(&format!("the screen has {text:?}"), || {
            screen = tmux("capture-pane -p")?;
            Ok(screen.contains(text))
        })
        .with_context(|| screen.clone())
    };

    shows("active kernel: that was asked for")?;
    tmux("resize-window -x 30 -y 6")?;
    twinpath.place("user")?;
    shows("placement user, active user")?;
    tmux("resize-window -x 80 -y 24")?;
    twinpath.stop(Signal::SIGTERM)?;
    shows("waiting for it")?;
    twinpath.restart(&net.host)?;
    for (round, ending) in (1..).zip(["q", "C-c", "SIGTERM"]) {
        shows("balancer.sessions")?;
        match ending.parse::<Signal>() {
            Ok(signal) => kill(
                Pid::from_raw(fs::read_to_string(&pid)?.trim().parse()?),
                signal,
            )?,
            Err(_) => drop(tmux(&format!("send-keys {ending}"))?),
        }
        shows(&format!(
            "status 0 in round {round}\nrestored in round {round}"
        ))?;
        assert_eq!(tmux("display -p #{alternate_on}#{cursor_flag}")?, "01\n");
        if round < 3 {
            tmux("send-keys Enter")?;
        }
    }
    Ok(())
}
