//! `twinpath capture`, with tshark as the reader.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use libbpf_rs::ProgramHandle;
use twinpath_lab::{Process, Signal, require_program, require_root};

use crate::fixture::*;

in_both_placements!(
    packets_are_as_they_arrived_with_their_verdicts,
    a_stalled_reader_holds_up_no_packet,
);

struct Capture {
    process: Process,
    log: PathBuf,
}

impl Capture {
    /// Returns once it captures.
    fn start(twinpath: &Instance, words: &str, stdout: Stdio) -> Result<Self> {
        let log = twinpath.file.beside("capture.log");
        let mut command = twinpath.command(&format!("capture {words}"));
        command.current_dir(twinpath.file.beside("")).stdout(stdout);
        let process = Process::spawn(command.stderr(File::create(&log)?))?;
        eventually("it captures", || Ok(!fs::read_to_string(&log)?.is_empty()))?;
        Ok(Self { process, log })
    }

    /// Gives what it said.
    fn wait(mut self, status: i32) -> Result<String> {
        let ended = self.process.wait_timeout(PATIENCE)?;
        let said = fs::read_to_string(&self.log)?;
        assert_eq!(ended.code(), Some(status), "{said}");
        Ok(said)
    }
}

/// The process holds the programs of the chains that run, and no others.
fn is_tapped(twinpath: &Instance) -> Result<bool> {
    let files = fs::read_dir(format!("/proc/{}/fdinfo", twinpath.process.id()))?;
    let name = |file: fs::DirEntry| {
        let info = fs::read_to_string(file.path()).ok()?;
        let id = info.lines().find_map(|it| it.strip_prefix("prog_id:"))?;
        let program = ProgramHandle::from_prog_id(id.trim().parse().ok()?).ok()?;
        Some(program.name().to_owned())
    };
    Ok(files.flatten().filter_map(name).any(|it| it == "tp_tap"))
}

/// As the log has it.
fn wait_for_ends(twinpath: &Instance, count: usize) -> Result<()> {
    eventually("the capture has ended", || {
        Ok(twinpath.log().matches("the capture has ended").count() == count)
    })
}

fn packets_are_as_they_arrived_with_their_verdicts(placement: &'static str) -> Result<()> {
    require_program!("tshark");
    let net = Network::new()?;
    let config = Config::balancer(placement).backends(&[0]);
    let twinpath = Instance::start(&net.host, &config)?;
    net.warm()?;
    let _sink = net.host.run(|| std::net::UdpSocket::bind("192.0.2.1:7"))?;
    let reload = SlowReload::begin(&twinpath, &config)?;
    let capture = Capture::start(&twinpath, "-w out.pcapng -c 4 udp", Stdio::null())?;
    let second = twinpath.command("capture -w /dev/null").output()?;
    assert_fails(&second, &["another capture is running"]);

    net.tcp(SERVICES[0])?.backend()?;
    net.send_blocked(1)?;
    twinpath.wait_for_count("firewall.rule", 1)?;
    reload.finish()?;
    net.udp(SERVICES[0])?.echo(1000)?;
    net.udp("192.0.2.1:7")?.send(b"local")?;
    assert!(capture.wait(0)?.contains("captured: 4, missed: 0"));

    let mut tshark = Command::new("tshark");
    tshark.arg("-r").arg(twinpath.file.beside("out.pcapng"));
    let fields = "frame.interface_name ip.dst frame.len frame.comment frame.time_epoch";
    tshark.args(["-n", "-T", "fields"]);
    tshark.args(fields.split(' ').flat_map(|field| ["-e", field]));
    let text = succeed(&mut tshark)?;
    let due = [
        "in0\t203.0.113.10\t49\tverdict=dropped",
        "in0\t203.0.113.10\t1042\tverdict=forwarded",
        "out0\t192.0.2.2\t1043\tverdict=forwarded",
        "in0\t192.0.2.1\t47\tverdict=passed",
    ];
    assert_eq!(text.lines().count(), due.len(), "{text}");
    let now = std::time::UNIX_EPOCH.elapsed()?.as_secs_f64();
    // A worker may be late, so that XDP stands in.
    let late = twinpath.count("in0.taken_over")? + twinpath.count("out0.taken_over")? > 0;
    for due in due {
        let line = text.lines().find(|line| line.starts_with(due));
        let line = line.unwrap_or_else(|| panic!("no {due:?} in:\n{text}"));
        assert!(late || line.contains(&format!(" engine={placement}\t")));
        let time: f64 = line.rsplit('\t').next().unwrap().parse()?;
        assert!((now - 3600.0..now).contains(&time), "{line}");
    }
    Ok(())
}

fn a_stalled_reader_holds_up_no_packet(placement: &'static str) -> Result<()> {
    /// More than can wait in either engine and in the socket.
    const PACKETS: u64 = 10_000;
    let net = Network::new()?;
    let twinpath = Instance::start(&net.host, &Config::balancer(placement))?;
    net.warm()?;
    let words = "-w - --interface in0 udp";
    let mut capture = Capture::start(&twinpath, words, Stdio::null())?;
    capture.process.signal(Signal::SIGSTOP)?;
    let udp = net.udp(&format!("203.0.113.10:{BLOCKED_PORT}"))?;
    for sent in (500..=PACKETS).step_by(500) {
        (0..500).try_for_each(|_| udp.send(&[0; 1400]))?;
        twinpath.wait_for_count("firewall.rule", sent)?;
    }
    net.udp(SERVICES[0])?.echo(1400)?;
    capture.process.signal(Signal::SIGINT)?;
    capture.process.signal(Signal::SIGCONT)?;
    let said = capture.wait(0)?;
    let numbers = said.split([' ', ',', '\n']).flat_map(str::parse::<u64>);
    let [captured, missed] = numbers.collect::<Vec<_>>()[..] else {
        panic!("{said}");
    };
    let late = twinpath.count("in0.taken_over")?;
    assert!(captured > 0 && (missed > 0 || late > 0), "{said}");
    // What is missed is not filtered, and the link has some chatter of its own.
    let seen = captured + missed;
    assert!((PACKETS + 1..PACKETS + 50).contains(&seen), "{said}");
    Ok(())
}

#[test]
fn it_is_taken_out_however_its_client_ends() -> Result<()> {
    require_root!();
    let net = Network::new()?;
    let mut twinpath = Instance::start(&net.host, &Config::balancer("kernel"))?;
    net.warm()?;
    let traffic = Steady::start(&net.client, &SERVICES[..1])?;

    let mut killed = Capture::start(&twinpath, "-w /dev/null", Stdio::null())?;
    assert!(is_tapped(&twinpath)?);
    for placement in ["user", "hybrid", "kernel"] {
        twinpath.place(placement)?;
        traffic.advance()?;
    }
    killed.process.signal(Signal::SIGKILL)?;
    wait_for_ends(&twinpath, 1)?;
    assert!(!is_tapped(&twinpath)?);

    let full = twinpath.command("capture -w /dev/full").output()?;
    assert_fails(&full, &["cannot write /dev/full", "No space left"]);
    wait_for_ends(&twinpath, 2)?;
    let (reader, writer) = nix::unistd::pipe2(nix::fcntl::OFlag::O_CLOEXEC)?;
    let piped = Capture::start(&twinpath, "-w -", writer.into())?;
    drop(reader);
    piped.wait(1)?;
    wait_for_ends(&twinpath, 3)?;

    let kept = twinpath.file.beside("kept");
    fs::write(&kept, "kept")?;
    for (words, said) in [
        ("udp to port", "in the filter"),
        ("--interface x", "no interface"),
    ] {
        let mut command = twinpath.command(&format!("capture {words}"));
        assert_fails(&command.arg("-w").arg(&kept).output()?, &[said]);
    }
    assert_eq!(fs::read_to_string(kept)?, "kept");
    traffic.advance()?;
    traffic.finish()?;

    let last = Capture::start(&twinpath, "-w /dev/null", Stdio::null())?;
    assert!(twinpath.stop(Signal::SIGTERM)?.success());
    assert!(last.wait(1)?.contains("the instance stopped"));
    Ok(())
}
