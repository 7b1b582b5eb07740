//! `bench serve`.

use std::io::Write;

use anyhow::Result;
use twinpath_cli::bench::Serve;

use crate::wire::Ports;
use crate::wire::remote::{Secret, serve};

pub fn run(out: &mut impl Write, args: Serve) -> Result<()> {
    let secret = Secret::load(&args.secret_file)?;
    let ports = Ports::named(&args.port, args.force)?.with_spare(args.dpdk_device, args.force)?;
    serve(args.listen, &secret, &ports, out)
}
