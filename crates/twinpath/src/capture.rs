//! `twinpath capture`.

use std::fs::{File, OpenOptions};
use std::io::{self, IsTerminal, Seek, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use twinpath_cli::InstanceName;
use twinpath_core::control::Client;
use twinpath_daemon::capture::{Block, Wish};

/// The most that is held back while more is waiting.
const BUFFER_BYTES: usize = 256 << 10;

#[derive(clap::Args)]
#[command(after_help = "Example: twinpath capture -w dns.pcapng udp to any port 53")]
pub struct Args {
    /// The pcapng file to write; `-` is standard output
    #[arg(short, long, value_name = "FILE")]
    write: PathBuf,
    /// Stop after this many packets [default: at Ctrl-C or SIGTERM]
    #[arg(short, long, value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// Only the packets that arrive at this interface
    #[arg(long, value_name = "NAME")]
    interface: Option<String>,
    /// Only those that match this firewall rule, less its `allow` or `drop`
    filter: Vec<String>,
    #[command(flatten)]
    instance: InstanceName,
}

fn open(path: &Path) -> io::Result<File> {
    if path == Path::new("-") {
        return Ok(io::stdout().as_fd().try_clone_to_owned()?.into());
    }
    // It holds other people's traffic.
    let mut options = OpenOptions::new();
    options.write(true).create(true).truncate(true);
    options.mode(0o600).open(path)
}

pub fn run(args: Args) -> Result<()> {
    let writing = || format!("cannot write {}", args.write.display());
    let client = Client::new(&args.instance.name);
    let wish = Wish {
        interface: args.interface,
        filter: Some(args.filter.join(" ")).filter(|words| !words.is_empty()),
        count: args.count,
    };
    let to_stdout = args.write == Path::new("-");
    ensure!(
        !(to_stdout && io::stdout().is_terminal()),
        "pcapng is not for a terminal\nhelp: add `| tshark -r -`, or name a file"
    );
    let mut blocks = twinpath_daemon::capture::Blocks::request(
        &client,
        &twinpath_daemon::control::Request::Capture(wish),
    )?;
    let mut file = open(&args.write).with_context(writing)?;
    blocks.end_on_signal()?;
    crate::complain("capturing");

    let (mut packets, mut bytes, mut whole) = (0_u64, Vec::new(), file.stream_position());
    let lost = loop {
        let block = blocks.read(&mut bytes);
        packets += u64::from(matches!(block, Ok(Block::Packet)));
        let goes_on = matches!(block, Ok(Block::Header | Block::Packet));
        if !goes_on || !blocks.has_more() || bytes.len() >= BUFFER_BYTES {
            if let Err(error) = file.write_all(&bytes) {
                // What came before stays readable.
                let _ = whole.and_then(|length| file.set_len(length));
                return Err(error).with_context(writing);
            }
            whole = whole.map(|length| length + bytes.len() as u64);
            bytes.clear();
        }
        match block {
            Ok(Block::End { lost }) => break lost,
            Ok(_) => {}
            Err(_) => bail!("the instance stopped, after {packets} packets were captured"),
        }
    };
    crate::complain(format!("packets captured: {packets}, missed: {lost}"));
    Ok(())
}
