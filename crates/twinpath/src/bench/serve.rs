//! `bench serve`.

use std::io::Write;
use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::Result;
use twinpath_bench::wire::Ports;
use twinpath_bench::wire::remote::{Secret, serve};

#[derive(clap::Args)]
pub struct Args {
    /// Where the generator's machine reaches this one; not by a port under test
    #[arg(long, value_name = "ADDRESS:PORT")]
    listen: SocketAddr,
    /// A file with the secret that both machines have
    #[arg(long, value_name = "FILE")]
    secret_file: PathBuf,
    /// The port under test, or two
    #[arg(long, value_name = "NAME", value_delimiter = ',', required = true)]
    port: Vec<String>,
    /// A spare device for DPDK's own driver, cabled to the generator's last port
    #[arg(long, value_name = "PCI_ADDRESS")]
    dpdk_device: Option<String>,
    /// Use even a port that carries the default route
    #[arg(long)]
    force: bool,
}

pub fn run(out: &mut impl Write, args: Args) -> Result<()> {
    let secret = Secret::load(&args.secret_file)?;
    let ports = Ports::named(&args.port, args.force)?.with_spare(args.dpdk_device, args.force)?;
    serve(args.listen, &secret, &ports, out)
}
