//! Twinpath, with a function that drops packets whose payload holds a pattern.
//!
//! It sees one packet at a time, so it misses a pattern that spans two.

use std::collections::BTreeMap;
use std::process::ExitCode;

use memchr::memmem::Finder;
use serde::Deserialize;
use twinpath::{Batch, Counter, Error, Function, Packet, Program, Reason, Setup};

#[derive(Deserialize)]
struct Settings {
    /// By the name under which their drops are counted.
    patterns: BTreeMap<String, String>,
    ports: Option<Vec<u16>>,
}

#[derive(Clone)]
struct Matcher {
    patterns: Vec<(Finder<'static>, Reason)>,
    ports: Option<Vec<u16>>,
    searched: Counter,
}

impl Matcher {
    /// A fragment whose port is unknown might be for any.
    fn covers(&self, packet: &Packet) -> bool {
        let port = packet.flow().and_then(|flow| flow.destination_port);
        match (&self.ports, port) {
            (Some(ports), Some(port)) => ports.contains(&port),
            (Some(_), None) => packet.is_fragment(),
            (None, _) => true,
        }
    }
}

impl Function for Matcher {
    type Settings = Settings;

    fn new(settings: Settings, setup: &mut Setup) -> Result<Self, Error> {
        let mut patterns = Vec::new();
        for (name, text) in &settings.patterns {
            if text.is_empty() {
                return Err(Error::new(format!("the pattern `{name}` is empty"))
                    .at("patterns")
                    .help("it would match every packet; give it some text"));
            }
            patterns.push((Finder::new(text).into_owned(), setup.reason(name)));
        }
        Ok(Self {
            patterns,
            ports: settings.ports,
            searched: setup.counter("bytes_searched"),
        })
    }

    fn run(&mut self, batch: &mut Batch) {
        for packet in batch.packets().filter(|packet| self.covers(packet)) {
            let payload = packet.payload();
            packet.count(self.searched, payload.len() as u64);
            let mut patterns = self.patterns.iter();
            if let Some((_, reason)) = patterns.find(|(text, _)| text.find(payload).is_some()) {
                packet.drop(*reason);
            }
        }
    }
}

fn main() -> ExitCode {
    Program::new().function::<Matcher>("payload").main()
}
