//! `twinpath demo`, as a new user meets it: no other program, and an empty folder.

use std::fs::{self, Permissions};
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{ChildStdout, Command, Stdio};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::signal::{kill, killpg};
use nix::unistd::{Pid, geteuid};
use tempfile::TempDir;
use twinpath_core::control::Client;
use twinpath_lab::{Process, Signal, require_root};

const PROGRAM: &str = env!("CARGO_BIN_EXE_twinpath");
const BENCH: &str = env!("CARGO_BIN_EXE_twinpath-bench");
const PATIENCE: Duration = Duration::from_secs(100);
/// Longer than [`PATIENCE`], so a demo that does not stop when told to is noticed.
const LONG: &str = "120";
const NOBODY: u32 = 65534;

struct Demo {
    process: Process,
    stdout: Option<BufReader<ChildStdout>>,
    /// Its working folder, and that for temporary files.
    folder: TempDir,
    instance: String,
    instance_pid: Pid,
    seen: String,
}

struct Ending {
    code: Option<i32>,
    stdout: String,
    stderr: String,
}

fn read_until(
    process: &mut Process,
    stdout: &mut impl BufRead,
    seen: &mut String,
    cue: &str,
) -> Result<()> {
    while !seen.contains(cue) {
        if stdout.read_line(seen)? == 0 {
            let stderr = io::read_to_string(process.stderr.take().unwrap())?;
            panic!("the demo ended early:\n{seen}{stderr}");
        }
    }
    Ok(())
}

impl Demo {
    /// Returns once traffic has flowed for a second.
    fn start(seconds: &str) -> Result<Self> {
        Self::start_until(&["--seconds", seconds], " 1s ")
    }

    /// Returns once the subscriber is idle.
    fn start_upf() -> Result<Self> {
        Self::start_until(&["upf"], "s  idle ")
    }

    fn start_until(args: &[&str], cue: &str) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let mut process = Process::spawn(
            Command::new(PROGRAM)
                .arg("demo")
                .args(args)
                .env("PATH", "")
                .env("TMPDIR", folder.path())
                .current_dir(folder.path())
                .process_group(0)
                .stdout(Stdio::piped())
                .stderr(Stdio::piped()),
        )?;
        let mut stdout = BufReader::new(process.stdout.take().unwrap());
        let mut seen = String::new();
        read_until(&mut process, &mut stdout, &mut seen, cue)?;
        let name = seen.lines().find_map(|line| line.split_once("--name "));
        let instance = name.context("no instance is named")?.1.to_owned();
        let instance_pid = Pid::from_raw(Client::new(&instance).status(0)?.pid as i32);
        let demo = Self {
            process,
            stdout: Some(stdout),
            folder,
            instance,
            instance_pid,
            seen,
        };
        assert_eq!(demo.traces()?.len(), 4, "{:?}", demo.traces()?);
        Ok(demo)
    }

    /// Once `cue` is printed, leaves the instance without a CPU for so long that XDP stands in for
    /// its worker, as on a busy machine.
    fn stall_at(&mut self, cue: &str) -> Result<()> {
        let stdout = self.stdout.as_mut().context("a pipe")?;
        read_until(&mut self.process, stdout, &mut self.seen, cue)?;
        kill(self.instance_pid, Signal::SIGSTOP)?;
        thread::sleep(Duration::from_millis(300));
        Ok(kill(self.instance_pid, Signal::SIGCONT)?)
    }

    /// Its temporary folder, and its instance's socket, lock and process.
    fn traces(&self) -> Result<Vec<String>> {
        let mut paths = vec![
            format!("/run/twinpath/{}.sock", self.instance),
            format!("/run/twinpath/{}.lock", self.instance),
            format!("/proc/{}", self.instance_pid),
        ];
        paths.retain(|path| Path::new(path).exists());
        for entry in fs::read_dir(&self.folder)? {
            paths.push(entry?.path().display().to_string());
        }
        Ok(paths)
    }

    /// Waits for its end, which must leave nothing.
    fn end(mut self) -> Result<Ending> {
        let code = self.process.wait_timeout(PATIENCE)?.code();
        assert_eq!(self.traces()?, [""; 0]);
        if let Some(stdout) = &mut self.stdout {
            stdout.read_to_string(&mut self.seen)?;
        }
        Ok(Ending {
            code,
            stdout: self.seen,
            stderr: io::read_to_string(self.process.stderr.take().unwrap())?,
        })
    }
}

#[test]
fn two_demos_pass_side_by_side() -> Result<()> {
    require_root!();
    // The first must still run once the second has started.
    for demo in [Demo::start("8")?, Demo::start("4")?] {
        let end = demo.end()?;
        let text = end.stdout + &end.stderr;
        assert_eq!(end.code, Some(0), "{text}");
        assert_eq!(text.matches("\n  ok  ").count(), 6, "{text}");
        for row in ["2s  user", "3s  kernel", "4s  user"] {
            assert!(text.contains(row), "{text}");
        }
        assert!(text.lines().all(|line| line.len() <= 80), "{text}");
        assert!(!text.contains('\x1b'), "colour in a pipe: {text}");
    }
    Ok(())
}

#[test]
fn the_upf_demo_passes_though_its_worker_stalls() -> Result<()> {
    require_root!();
    let mut demo = Demo::start_upf()?;
    demo.stall_at("s  move ")?;
    let end = demo.end()?;
    let text = end.stdout + &end.stderr;
    assert_eq!(end.code, Some(0), "{text}");
    assert_eq!(text.matches("\n  ok  ").count(), 7, "{text}");
    for part in [
        "gNB a, in the kernel engine",
        "200 were held, 200 arrive in order",
        "gNB b, in the user engine",
    ] {
        assert!(text.contains(part), "{text}");
    }
    assert!(text.lines().all(|line| line.len() <= 80), "{text}");
    Ok(())
}

#[test]
fn ctrl_c_ends_the_upf_demo_and_leaves_nothing() -> Result<()> {
    require_root!();
    let demo = Demo::start_upf()?;
    killpg(Pid::from_raw(demo.process.id() as i32), Signal::SIGINT)?;
    let end = demo.end()?;
    assert_eq!(end.code, Some(1));
    assert!(end.stderr.contains("interrupted"), "{}", end.stderr);
    Ok(())
}

#[test]
fn a_signal_leaves_nothing() -> Result<()> {
    require_root!();
    for (signal, whole_group) in [
        (Signal::SIGINT, false),
        (Signal::SIGINT, true),
        (Signal::SIGTERM, false),
    ] {
        let mut demo = Demo::start(LONG)?;
        match whole_group {
            true => killpg(Pid::from_raw(demo.process.id() as i32), signal)?,
            false => demo.process.signal(signal)?,
        }
        let end = demo.end()?;
        assert_eq!(end.code, Some(1));
        assert!(end.stderr.contains("interrupted"), "{}", end.stderr);
    }
    Ok(())
}

#[test]
fn a_closed_pipe_leaves_nothing() -> Result<()> {
    require_root!();
    let mut demo = Demo::start(LONG)?;
    demo.stdout = None;
    let end = demo.end()?;
    assert_eq!((end.code, end.stderr.as_str()), (Some(1), ""));
    Ok(())
}

#[test]
fn a_killed_instance_fails_the_demo_and_leaves_nothing() -> Result<()> {
    require_root!();
    let demo = Demo::start(LONG)?;
    kill(demo.instance_pid, Signal::SIGKILL)?;
    let end = demo.end()?;
    assert_eq!(end.code, Some(1));
    for part in ["The instance's log", "` is running", "SIGKILL"] {
        assert!(end.stderr.contains(part), "{}", end.stderr);
    }
    Ok(())
}

#[test]
fn a_firewall_that_lets_the_flood_in_fails_the_demo() -> Result<()> {
    require_root!();
    let mut demo = Demo::start("4")?;
    // It must not end before the reload, however long that takes.
    demo.process.signal(Signal::SIGSTOP)?;
    let private = fs::read_dir(&demo.folder)?.next().unwrap()?.path();
    let file = private.join("twinpath.toml");
    let config = fs::read_to_string(&file)?.replace("drop from", "allow from");
    fs::write(&file, config)?;
    Client::new(&demo.instance).order(&serde_json::json!({"command": "reload"}))?;
    demo.process.signal(Signal::SIGCONT)?;

    let end = demo.end()?;
    let text = end.stdout + &end.stderr;
    assert_eq!(end.code, Some(1), "{text}");
    assert!(text.contains("FAIL  no flood reached a backend"), "{text}");
    assert!(text.contains("The instance's log"), "{text}");
    Ok(())
}

/// A folder with copies of `programs`, which any user may run.
fn installed(programs: &[&str]) -> Result<TempDir> {
    let folder = tempfile::tempdir()?;
    fs::set_permissions(&folder, Permissions::from_mode(0o755))?;
    // A child makes the copies, as another test's fork could hold our descriptor open, and a file
    // being written cannot be run.
    let mut install = Command::new("install");
    assert!(
        install
            .args(programs)
            .arg(folder.path())
            .status()?
            .success()
    );
    Ok(folder)
}

#[test]
fn the_second_program_is_beside_the_first_or_on_the_path() -> Result<()> {
    let (alone, elsewhere) = (installed(&[PROGRAM])?, installed(&[BENCH])?);
    let run = |path: &Path, words: &str| {
        let mut command = Command::new(alone.path().join("twinpath"));
        command.env("PATH", path).current_dir(&elsewhere);
        command.args(words.split(' ')).output()
    };
    for (path, words) in [("/usr/lib", "demo"), ("", "bench io"), (".", "demo upf")] {
        let output = run(path.as_ref(), words)?;
        let said = String::from_utf8(output.stderr)?;
        assert_eq!(output.status.code(), Some(1), "{said}");
        let beside = alone.path().join("twinpath-bench");
        assert!(said.contains(beside.to_str().unwrap()), "{said}");
    }
    assert!(run("".as_ref(), "bench io --help")?.status.success());
    let listed = run(elsewhere.path(), "bench suite --list")?;
    assert!(String::from_utf8(listed.stdout)?.contains("macswap"));

    // No `twinpath` is beside that one, so the instance is run by the program that was called.
    require_root!();
    let demo = run(elsewhere.path(), "demo --seconds 4")?;
    assert!(demo.status.success(), "{demo:?}");
    Ok(())
}

#[test]
fn only_the_second_program_has_the_benchmarks() -> Result<()> {
    // The symbols of three crates, and a function in each of the benchmarks' BPF objects.
    for mark in [
        "twinpath_bench",
        "twinpath_lab",
        "plotters",
        "restoring_driver",
        "baseline_session",
        "bare_swap",
    ] {
        let has = |program| Command::new("grep").args(["-qF", mark, program]).status();
        let found = [has(PROGRAM)?.success(), has(BENCH)?.success()];
        assert_eq!(found, [false, true], "{mark}");
    }
    Ok(())
}

#[test]
fn without_root_it_says_to_use_sudo() -> Result<()> {
    // The build may lie where other users cannot reach.
    let folder = installed(&[PROGRAM, BENCH])?;
    let mut command = Command::new(folder.path().join("twinpath"));
    if geteuid().is_root() {
        command.uid(NOBODY).gid(NOBODY);
    }
    let output = command.arg("demo").output()?;
    assert_eq!((output.status.code(), output.stdout.len()), (Some(1), 0));
    assert!(String::from_utf8(output.stderr)?.contains("sudo"));
    Ok(())
}

#[test]
fn seconds_out_of_bounds_are_a_wrong_call() -> Result<()> {
    for seconds in ["0", "121"] {
        let args = ["demo", "--seconds", seconds];
        let output = Command::new(PROGRAM).args(args).output()?;
        assert_eq!(output.status.code(), Some(2));
        assert!(String::from_utf8(output.stderr)?.contains("4..=120"));
    }
    Ok(())
}
