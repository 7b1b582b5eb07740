//! What `run` says to a service manager, word for word.

use std::os::unix::net::UnixDatagram;

use twinpath_lab::{Signal, require_root, scaled};

use crate::fixture::*;

#[test]
fn says_each_state_and_lengthens_the_watchdog_for_a_reload() -> Result<()> {
    require_root!();
    let network = Network::new()?;
    let file = ConfigFile::new(&Config::chain("kernel", &["firewall"]))?;
    let manager = UnixDatagram::bind(file.beside("notify"))?;
    manager.set_read_timeout(Some(scaled(PATIENCE)))?;
    let next = || {
        let mut message = [0; 200];
        let length = manager.recv(&mut message)?;
        anyhow::Ok(String::from_utf8(message[..length].into())?)
    };

    // Ten minutes, so that it is not fed meanwhile.
    let watched = "WATCHDOG_USEC=600000000 WATCHDOG_PID=$$ exec \"$0\" \"$@\"";
    let mut program = network.host.command("sh");
    (program.args(["-c", watched, PROGRAM])).env("NOTIFY_SOCKET", file.beside("notify"));
    let mut instance = Instance::start_with(program, file)?;
    assert_eq!(next()?, "READY=1\n");

    assert_fails(
        &instance.try_reload(&Config::chain("kernel", &["nothing"]))?,
        &["nothing"],
    );
    let reloading = next()?;
    assert!(reloading.starts_with("RELOADING=1\nMONOTONIC_USEC="));
    assert!(reloading.ends_with("\nWATCHDOG_USEC=1800000000\n"));
    assert_eq!(next()?, "READY=1\nWATCHDOG_USEC=600000000\n");

    assert!(instance.stop(Signal::SIGTERM)?.success());
    assert_eq!(next()?, "STOPPING=1\n");
    Ok(())
}
