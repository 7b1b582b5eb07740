//! The README's commands, as a reader types them, away from the checkout.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use etherparse::PacketBuilder;
use tempfile::TempDir;
use twinpath_daemon::pcap;
use twinpath_lab::{Namespace, Veth, require_program, require_root};

const README: &str = include_str!("../../../README.md");
const CHECKOUT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

fn blocks(language: &str) -> impl Iterator<Item = &'static str> {
    let fenced = README.split("```").skip(1).step_by(2);
    fenced.filter_map(move |block| block.strip_prefix(language)?.strip_prefix('\n'))
}

/// The lines of its shell blocks, without their comments.
fn commands() -> impl Iterator<Item = &'static str> {
    let lines = blocks("sh").flat_map(str::lines);
    lines.filter_map(|line| Some(line.split('#').next()?.trim()).filter(|it| !it.is_empty()))
}

fn succeed(command: &mut Command) -> Result<String> {
    let output = command.stderr(Stdio::inherit()).output()?;
    ensure!(output.status.success(), "{command:?}: {output:?}");
    Ok(String::from_utf8(output.stdout)?)
}

/// `cargo install`, for a repository in `folder` that has the checkout's files as they are now.
fn installation(folder: &Path) -> Result<Command> {
    let repository = folder.join("twinpath.git");
    succeed(
        Command::new("git")
            .args(["init", "-q", "--bare"])
            .arg(&repository),
    )?;
    for words in ["add --all", "commit -q --no-gpg-sign -m all"] {
        let mut git = Command::new("git");
        git.env("GIT_DIR", &repository)
            .env("GIT_WORK_TREE", CHECKOUT);
        git.args(["-c", "user.name=test", "-c", "user.email=test@example.org"]);
        succeed(git.args(words.split(' ')).current_dir(CHECKOUT))?;
    }
    let line = README.split('`').find(|it| it.starts_with("cargo install"));
    let url = format!("file://{}", repository.display());
    let words = line
        .context("the README has no `cargo install`")?
        .split_whitespace();
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(words.skip(1).map(|it| if it == "URL" { &url } else { it }));
    let toolchain = Path::new(env!("CARGO")).parent().context("a folder")?;
    cargo.env(
        "PATH",
        format!("{}:{}", toolchain.display(), std::env::var("PATH")?),
    );
    cargo
        .env("CARGO_INSTALL_ROOT", folder)
        .env("CARGO_TERM_COLOR", "never");
    cargo.env_remove("CARGO_TARGET_DIR").current_dir(folder);
    Ok(cargo)
}

/// Types all but the `make` commands, on a host that has the example's interfaces.
fn use_it(program: &Path) -> Result<()> {
    let (host, far, folder) = (Namespace::new()?, Namespace::new()?, TempDir::new()?);
    let _links = [
        Veth::new().connect(&host, "in0", &far, "eth0")?,
        Veth::new().connect(&host, "out0", &far, "eth1")?,
    ];
    let config = blocks("toml").next().context("no configuration")?;
    fs::write(folder.path().join("edge.toml"), config)?;
    let ip = PacketBuilder::ethernet2([2; 6], [4; 6]).ipv4([198, 18, 0, 1], [192, 0, 2, 1], 64);
    let mut data = Vec::new();
    ip.tcp(1000, 22, 1, 1000).syn().write(&mut data, &[])?;
    pcap::write_frames(&folder.path().join("traffic.pcap"), &[data])?;

    // It keeps its socket, its state and its pins where the machine's own instance would.
    let mut script = "set -e; shopt -s expand_aliases; alias sudo=
        mount -t tmpfs none /run; mount -t tmpfs none /var/lib; mount -t bpf none /sys/fs/bpf
        trap 'kill $(jobs -p) 2> /dev/null; wait' EXIT\n"
        .to_owned();
    for command in commands().filter(|it| !it.starts_with("make ")) {
        script += &format!("{command}\n");
        if command.ends_with('&') {
            script += "until [ -S /run/twinpath/default.sock ]; do kill -0 $!; sleep 0.1; done\n";
        }
    }
    fs::write(folder.path().join("typed"), script)?;
    let programs = program.parent().context("a folder")?.display();
    let mut shell = host.command("unshare");
    shell
        .args(["--mount", "bash", "typed"])
        .current_dir(&folder);
    shell.env("PATH", format!("{programs}:{}", std::env::var("PATH")?));
    let said = succeed(shell.stdin(Stdio::null()))?;
    for part in ["edge.toml is valid", "firewall.rule", "in0", "active user"] {
        assert!(said.contains(part), "no {part:?} in:\n{said}");
    }
    Ok(())
}

#[test]
fn its_example_runs() -> Result<()> {
    require_root!();
    require_program!("unshare");
    require_program!("sysctl");
    use_it(Path::new(env!("CARGO_BIN_EXE_twinpath")))
}

/// `make test` cannot run itself.
#[test]
fn its_make_targets_are_there() -> Result<()> {
    let makefile = fs::read_to_string(Path::new(CHECKOUT).join("Makefile"))?;
    let targets = Vec::from_iter(commands().filter_map(|it| it.strip_prefix("make ")));
    assert!(!targets.is_empty());
    for target in targets {
        assert!(makefile.contains(&format!("\n{target}:")), "{target}");
    }
    Ok(())
}

/// Cargo is stopped once it has chosen, before it fetches or builds anything.
#[test]
fn cargo_install_finds_the_program() -> Result<()> {
    require_program!("git");
    let folder = TempDir::new()?;
    let mut cargo = installation(folder.path())?;
    cargo.env("CARGO_HOME", folder.path().join("home"));
    let mut cargo = cargo.stderr(Stdio::piped()).spawn()?;
    let lines = BufReader::new(cargo.stderr.take().context("a pipe")?).lines();
    let mut lines = lines.map_while(Result::ok).inspect(|it| println!("{it}"));
    let chosen = lines.find(|it| it.trim_start().starts_with("Installing"));
    cargo.kill()?;
    cargo.wait()?;
    assert!(chosen.is_some_and(|it| it.contains("Installing twinpath v")));
    Ok(())
}

#[test]
#[ignore = "it makes a release build of its own: `make test-install`"]
fn what_cargo_installs_runs_the_example() -> Result<()> {
    require_root!();
    require_program!("git");
    let folder = TempDir::new()?;
    succeed(&mut installation(folder.path())?)?;
    let program = folder.path().join("bin/twinpath");
    succeed(Command::new(&program).args(["demo", "--seconds", "4"]))?;
    use_it(&program)
}
