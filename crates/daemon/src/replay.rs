//! Runs a capture through a chain, with no interface.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;
use twinpath_core::config::Config;
use twinpath_core::function::Functions;
use twinpath_core::kind::gather;
use twinpath_core::stats::{Stats, Walks};
use twinpath_core::status::{Details, Verdicts};
pub use twinpath_datapath::Engine;
use twinpath_datapath::{Dataplane, Offline, Packet, Verdict};
use twinpath_host::{self as host, Capability};

use crate::{pcap, snapshot};

/// Packets between two writes.
const CHUNK: usize = 256;
/// The chain's clock at the first packet. In second zero, nothing could have expired.
const START_NS: u64 = 2_000_000_000;
/// The longest silence that the clock follows: longer than any timeout, and short enough that
/// captures joined from different years fit the tables' 28 bits of seconds.
const MAX_GAP_NS: u64 = 2_000_000 * 1_000_000_000;
const MAX_NS: u64 = 200_000_000 * 1_000_000_000;

#[derive(Clone, Copy, Debug)]
pub struct Options<'a> {
    pub input: &'a Path,
    /// Where to write what is not dropped.
    pub output: Option<&'a Path>,
    /// Which build of the functions runs.
    pub engine: Engine,
    /// Whose chain; the first interface's by default.
    pub interface: Option<&'a str>,
    /// How many of each firewall's rules to list.
    pub rules: usize,
}

/// What became of a capture. The field names are those of the JSON, and are kept.
#[derive(Clone, Debug, Serialize)]
pub struct Report {
    #[serde(flatten)]
    pub verdicts: Verdicts,
    /// If the file ends in the middle of a packet: where.
    pub cut_off: Option<String>,
    /// As at the last packet.
    #[serde(flatten)]
    pub details: Details,
}

/// The capture's time, as a clock that never goes back.
struct Clock {
    latest_ns: Option<u64>,
    now_ns: u64,
}

impl Clock {
    fn advance(&mut self, time_ns: u64) -> u64 {
        let latest = self.latest_ns.unwrap_or(time_ns);
        self.now_ns = (self.now_ns + time_ns.saturating_sub(latest).min(MAX_GAP_NS)).min(MAX_NS);
        self.latest_ns = Some(latest.max(time_ns));
        self.now_ns
    }
}

/// Replays a capture. `preload` may first fill the functions' tables, at the second that it is given.
pub fn replay(
    mut config: Config,
    options: Options<'_>,
    preload: impl FnOnce(&Functions, u32) -> Result<()>,
) -> Result<Report> {
    let chain = chain_of(&config, options.interface)?;
    if options.engine == Engine::Kernel {
        let mut sections = config.functions.iter();
        if let Some((name, _)) =
            sections.find(|(name, it)| chain.contains(name) && !it.runs_in_kernel())
        {
            bail!(
                "`{name}` is written in Rust, which the kernel engine cannot run\n\
                 help: replay this chain with `--engine user`"
            );
        }
        let needed = [Capability::Bpf, Capability::Perfmon, Capability::NetAdmin];
        host::privileges()?
            .require(&needed)
            .context("`--engine kernel` loads BPF programs")?;
    }
    let reading = || format!("cannot read {}", options.input.display());
    let mut reader = pcap::Reader::open(options.input).with_context(reading)?;
    // Packets arrive at the first port, and some functions go by the interface.
    let interfaces = &mut config.interfaces;
    interfaces.sort_by_key(|it| Some(it.name.as_str()) != options.interface);
    config.functions.retain(|name, _| chain.contains(name));
    if (config.functions.rebuilt().claims().values())
        .any(|it| it.source_interfaces().next().is_some())
    {
        let mirror = host::Mirror::new()?;
        if let Some(why) = config.functions.resolve(mirror.links()).warnings.first() {
            bail!("{why}\nhelp: for a replay, write the address in the place of the interface");
        }
    }
    let dataplane = Dataplane::offline(options.engine)?;
    let functions = config.compile_offline(&dataplane)?;
    drop(config);
    preload(&functions, twinpath_datapath::seconds(START_NS))?;
    let mut engine = Offline::new(&dataplane, options.engine, &functions.chain(&chain))?;
    // In a batch, a stage sees all packets before the next sees the first, which XDP never does. A
    // function in Rust has no such other engine, and is written for batches.
    let batch_size = if functions.any_in_rust() { CHUNK } else { 1 };
    let mut output = options
        .output
        .map(|path| Output::create(path, options.input))
        .transpose()?;

    let mut clock = Clock {
        latest_ns: None,
        now_ns: START_NS,
    };
    let (mut packets, mut times) = (Vec::new(), Vec::new());
    let end = loop {
        let end = match reader.next_packet() {
            Ok(Some(packet)) => {
                times.push(packet.time_ns);
                packets.push(Packet {
                    bytes: packet.data.to_vec(),
                    missing: packet.original_len.saturating_sub(packet.data.len() as u32),
                    now_ns: clock.advance(packet.time_ns),
                });
                None
            }
            Ok(None) => Some(Ok(None)),
            Err(cut @ pcap::Error::CutOff { .. }) => Some(Ok(Some(cut.to_string()))),
            Err(error) => Some(Err(error)),
        };
        // Signalling ends a chunk, as it changes what becomes of the packets after it.
        let mut all = functions.iter().map(|(_, it)| &it.function);
        let listener = all.find(|it| packets.last().is_some_and(|packet| it.listens_to(packet)));
        if packets.len() == CHUNK || end.is_some() || listener.is_some() {
            let mut verdicts = Vec::with_capacity(packets.len());
            for batch in packets.chunks_mut(batch_size) {
                verdicts.extend(engine.run(batch)?);
            }
            if let (Some(listener), Some(Verdict::Linux)) = (listener, verdicts.last()) {
                listener.hear(&packets[packets.len() - 1]);
            }
            for ((packet, time_ns), verdict) in packets.drain(..).zip(times.drain(..)).zip(verdicts)
            {
                if let Some(output) = output.as_mut().filter(|_| verdict != Verdict::Drop) {
                    output.write(&packet, time_ns)?;
                }
            }
        }
        if let Some(end) = end {
            break end;
        }
    };
    output.map(Output::finish).transpose()?;
    let (mut details, mut walks) = (
        snapshot::counted(&dataplane, &functions, None),
        Walks::default(),
    );
    let stats = Stats {
        now: twinpath_datapath::seconds(clock.now_ns),
        rules: options.rules,
        walks: Some(&mut walks),
        parts: Some(&mut details.functions),
        ..Stats::default()
    };
    gather(stats, &functions);
    Ok(Report {
        cut_off: end.with_context(reading)?,
        verdicts: Verdicts::of(&dataplane, 0, options.engine),
        details,
    })
}

fn chain_of(config: &Config, interface: Option<&str>) -> Result<Vec<String>> {
    let port = interface.map_or(Ok(0), |name| config.port_of(name))?;
    Ok(config.interfaces[port].chain.clone())
}

struct Output<'a> {
    path: &'a Path,
    writer: pcap::Writer<File>,
}

fn writing(path: &Path) -> impl Fn() -> String {
    move || format!("cannot write {}", path.display())
}

impl<'a> Output<'a> {
    fn create(path: &'a Path, input: &Path) -> Result<Self> {
        let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
        ensure!(
            identity(path).is_none() || identity(path) != identity(input),
            "{} is the capture that is being read\nhelp: give `-o` another file",
            path.display()
        );
        let file = File::create(path).with_context(writing(path))?;
        Ok(Self {
            path,
            writer: pcap::Writer::new(file).with_context(writing(path))?,
        })
    }

    fn write(&mut self, packet: &Packet, time_ns: u64) -> Result<()> {
        let original_len = packet.missing.saturating_add(packet.bytes.len() as u32);
        let packet = pcap::Packet {
            time_ns,
            data: &packet.bytes,
            original_len,
        };
        self.writer.write(&packet).with_context(writing(self.path))
    }

    fn finish(self) -> Result<()> {
        self.writer
            .finish()
            .map(drop)
            .with_context(writing(self.path))
    }
}
