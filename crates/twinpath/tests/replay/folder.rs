//! A folder with a configuration and captures, and the program run in it.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use etherparse::PacketBuilder;
use serde_json::Value;
use tempfile::TempDir;
use twinpath_daemon::pcap;

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_twinpath");
pub const SECOND_NS: u64 = 1_000_000_000;

pub const CONFIG: &str = r#"
[dataplane]
max_sessions = 100

[[interface]]
name = "in0"
chain = ["firewall", "balancer"]

[[interface]]
name = "out0"

[firewall]
rules = ["drop udp to any port 23"]

[balancer]
udp_idle_seconds = 60

[[balancer.service]]
address = "203.0.113.10:53"
protocol = "udp"
backends = ["198.51.100.2:5353"]
"#;

pub type End = ([u8; 4], u16);
pub const CLIENT: End = ([192, 0, 2, 1], 1000);
pub const SERVICE: End = ([203, 0, 113, 10], 53);
pub const BACKEND: End = ([198, 51, 100, 2], 5353);
pub const BLOCKED: End = ([203, 0, 113, 10], 23);

/// A packet of a capture.
#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    pub time_ns: u64,
    pub data: Vec<u8>,
    pub original_len: u32,
}

/// A UDP packet with `length` bytes of data, `seconds` into a capture.
pub fn udp(seconds: u64, from: End, to: End, length: usize) -> Record {
    let payload: Vec<u8> = (0..length).map(|at| (at % 251) as u8).collect();
    let mut data = Vec::new();
    let builder = PacketBuilder::ethernet2([2; 6], [4; 6]).ipv4(from.0, to.0, 64);
    builder
        .udp(from.1, to.1)
        .write(&mut data, &payload)
        .unwrap();
    Record {
        time_ns: (1_700_000_000 + seconds) * SECOND_NS + 123,
        original_len: data.len() as u32,
        data,
    }
}

/// How a call ended.
#[derive(Debug)]
pub struct Ended {
    pub status: i32,
    pub output: String,
    pub errors: String,
}

impl Ended {
    pub fn of(command: &mut Command) -> Self {
        let ended = command.output().unwrap();
        Self {
            status: ended.status.code().expect("no signal"),
            output: String::from_utf8(ended.stdout).unwrap(),
            errors: String::from_utf8(ended.stderr).unwrap(),
        }
    }

    #[track_caller]
    pub fn failed_with(&self, status: i32, texts: &[&str]) {
        assert_eq!((self.status, &*self.output), (status, ""), "{self:?}");
        for text in texts {
            assert!(
                self.errors.contains(text),
                "no {text:?} in:\n{}",
                self.errors
            );
        }
    }
}

/// What both engines made of a capture. The packets are in `out.pcap` too.
pub struct Replayed {
    pub report: Value,
    pub packets: Vec<Record>,
    pub errors: String,
}

impl Replayed {
    pub fn verdicts(&self) -> [u64; 4] {
        ["packets", "dropped", "passed", "forwarded"].map(|key| self.report[key].as_u64().unwrap())
    }
}

pub struct Folder(pub TempDir);

impl Folder {
    /// With `config` in `edge.toml`.
    pub fn new(config: &str) -> Self {
        let folder = Self(TempDir::new().unwrap());
        folder.write("edge.toml", config);
        folder
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.path(name), bytes).unwrap();
    }

    /// Writes `in.pcap`, and gives its bytes.
    pub fn capture(&self, records: &[Record]) -> Vec<u8> {
        let mut writer = pcap::Writer::new(Vec::new()).unwrap();
        for &Record {
            time_ns,
            ref data,
            original_len,
        } in records
        {
            writer
                .write(&pcap::Packet {
                    time_ns,
                    data,
                    original_len,
                })
                .unwrap();
        }
        let bytes = writer.finish().unwrap();
        self.write("in.pcap", &bytes);
        bytes
    }

    pub fn records(&self, name: &str) -> Vec<Record> {
        let mut reader = pcap::Reader::open(self.path(name)).unwrap();
        let next = || {
            let pcap::Packet {
                time_ns,
                data,
                original_len,
            } = reader.next_packet().unwrap()?;
            Some(Record {
                time_ns,
                data: data.to_vec(),
                original_len,
            })
        };
        std::iter::from_fn(next).collect()
    }

    pub fn run(&self, arguments: &str) -> Ended {
        Ended::of(
            Command::new(PROGRAM)
                .args(arguments.split_whitespace())
                .current_dir(&self.0),
        )
    }

    /// Replays `in.pcap` in both engines, and checks that they agree.
    #[track_caller]
    pub fn replay(&self, flags: &str) -> Replayed {
        let replay = |engine| {
            let ended = self.run(&format!(
                "replay -c edge.toml in.pcap -o out.pcap --json --engine {engine} {flags}"
            ));
            assert_eq!(ended.status, 0, "{engine}: {}", ended.errors);
            Replayed {
                report: serde_json::from_str(&ended.output).unwrap(),
                packets: self.records("out.pcap"),
                errors: ended.errors,
            }
        };
        let user = replay("user");
        if twinpath_lab::skip::have_root() {
            let kernel = replay("kernel");
            assert_eq!(
                (&kernel.report, &kernel.errors),
                (&user.report, &user.errors)
            );
            assert_eq!(kernel.packets, user.packets);
        }
        let [packets, dropped, passed, forwarded] = user.verdicts();
        assert_eq!(packets, dropped + passed + forwarded);
        assert_eq!(user.packets.len() as u64, packets - dropped);
        user
    }
}
