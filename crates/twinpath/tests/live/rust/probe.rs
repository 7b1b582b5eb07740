//! A program with a function in Rust, which does what each packet's payload tells it to.
//!
//! The program is this test binary, when its environment says so.

use std::process::{Command, ExitCode};
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Duration;

use serde::Deserialize;
use twinpath::{Batch, Counter, Error, Function, Program, Reason, Setup};
use twinpath_lab::Namespace;

const SWITCH: &str = "TWINPATH_TEST_IS_PROBE";

/// Runs before the test harness, which would take the arguments for its own.
#[used]
#[expect(unsafe_code, reason = "nothing safe runs before `main`")]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = {
    extern "C" fn divert() {
        if std::env::var_os(SWITCH).is_some() {
            // SAFETY: it installs no handler. Rust does the same on its way to `main`.
            unsafe { nix::libc::signal(nix::libc::SIGPIPE, nix::libc::SIG_IGN) };
            let program = Program::new().function::<Probe>("probe");
            let program = program.built_in(&twinpath_example::TtlKind);
            let code = program.function::<Idle>("idle").main();
            std::process::exit((code != ExitCode::SUCCESS).into());
        }
    }
    divert
};

pub fn program(host: Option<&Namespace>) -> Command {
    let path = std::env::current_exe().expect("this program has a path");
    let mut command = host.map_or_else(|| Command::new(&path), |host| host.command(&path));
    command.env(SWITCH, "1");
    command
}

#[derive(Deserialize)]
struct Settings {
    /// Where `port` sends a datagram.
    #[serde(default)]
    port: u16,
    #[serde(default)]
    counters: Vec<String>,
    /// Dawdles over each batch, so that packets wait in the rings.
    #[serde(default)]
    slow: bool,
    /// A file that must be there.
    path: Option<String>,
}

#[derive(Clone)]
struct Probe {
    port: u16,
    slow: bool,
    /// Of `count` packets, since this clone was made.
    own: u8,
    /// Of those too, by all workers and across reloads.
    shared: Arc<AtomicU8>,
    udp: Counter,
    told: Reason,
}

impl Drop for Probe {
    fn drop(&mut self) {
        assert_ne!(self.port, 666, "it will not go");
    }
}

impl Function for Probe {
    type Settings = Settings;

    fn new(settings: Settings, setup: &mut Setup) -> Result<Self, Error> {
        match settings.port {
            7 => return Err(Error::new("echo is taken").at("port").help("try 8")),
            13 => panic!("unlucky"),
            _ => {}
        }
        if let Some(path) = &settings.path {
            std::fs::metadata(setup.path(path)).map_err(|error| Error::from(error).at("path"))?;
        }
        for name in &settings.counters {
            setup.counter(name);
        }
        Ok(Self {
            port: settings.port,
            slow: settings.slow,
            own: 0,
            shared: Arc::default(),
            udp: setup.counter("udp"),
            told: setup.reason("told"),
        })
    }

    fn inherit(&mut self, old: &Self) {
        self.shared = old.shared.clone();
    }

    fn run(&mut self, batch: &mut Batch) {
        if self.slow {
            std::thread::sleep(Duration::from_millis(1));
        }
        for mut packet in batch.packets() {
            if packet.flow().is_some_and(|flow| flow.protocol == 17) {
                packet.count(self.udp, 1);
            }
            match *packet.payload() {
                [b'd', b'r', b'o', b'p', b'!'] => packet.drop(self.told),
                [b'b', b'a', b'c', b'k', b'!'] => packet.send_back(),
                [b'p', b'a', b'n', b'i', b'c'] => panic!("as it was told"),
                [b'q', b'u', b'e', b'u', b'e', queue] => packet.set_tx_queue(queue.into()),
                [b's', b'h', b'o', b'u', b't', ..] => {
                    packet.edit_payload(<[u8]>::make_ascii_uppercase);
                }
                [b'c', b'o', b'u', b'n', b't', _, _] => {
                    self.own += 1;
                    let counts = [self.own, self.shared.fetch_add(1, Ordering::Relaxed) + 1];
                    packet.edit_payload(|payload| payload[5..].copy_from_slice(&counts));
                }
                // An echo request becomes a timestamp request.
                [8, 0, _, _, _, _, _, _, b't', b'i', b'm', b'e'] => {
                    packet.edit_payload(|icmp| icmp[0] = 13);
                }
                // These two are for untagged UDP over IPv4.
                [b'b', b'r', b'e', b'a', b'k'] => packet.edit_bytes(|frame| frame[22] ^= 1),
                [b'p', b'o', b'r', b't', b'!'] => packet.edit_bytes(|frame| {
                    frame[36..38].copy_from_slice(&self.port.to_be_bytes());
                    frame[40..42].fill(0);
                }),
                _ => {}
            }
        }
    }
}

#[derive(Clone)]
struct Idle;

impl Function for Idle {
    type Settings = ();

    fn new((): (), _: &mut Setup) -> Result<Self, Error> {
        Ok(Self)
    }

    fn run(&mut self, _: &mut Batch) {}
}
