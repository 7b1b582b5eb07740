//! A function in Rust, while there is no process to run it.

use super::*;

#[test]
fn nothing_passes_it_by_while_no_process_runs() -> Result<()> {
    require_root!();
    let (bpffs, (far, near)) = (Bpffs::new()?, silent_link(Veth::new())?);
    let mut config = bpffs.pinning(config("kernel", &["firewall", "probe"]), "keep");
    config.interfaces.truncate(1);
    let mut twinpath = start(near.namespace(), &config)?;
    let (wire, linux) = (far.port()?, near.port()?);
    let frame = |port| datagram([far.mac(), near.mac()], port, b"hello");
    for signal in [Signal::SIGKILL, Signal::SIGTERM] {
        twinpath.stop(signal)?;
        send(&wire, &frame(1))?;
        twinpath.restart_with(probe::program(Some(near.namespace())))?;
        send(&wire, &frame(2))?;
        assert_eq!(linux.recv(twinpath_lab::scaled(PATIENCE))?, Some(frame(2)));
    }
    Ok(())
}
