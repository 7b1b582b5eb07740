//! A built-in function is its folder and one line: `functions/example`, which `probe.rs` lists.

use twinpath_example::Settings;

use super::*;

fn with_least(placement: &'static str, least: u8) -> Config {
    let mut config = crate::watch::with_metrics(Config::chain(placement, &["ttl"]));
    config.interfaces.truncate(1);
    config.tables += &format!("[ttl]\nleast = {least}\n");
    config
}

#[test]
fn its_key_counter_metric_request_and_command_work_in_both_engines() -> Result<()> {
    require_root!();
    for placement in ["kernel", "user"] {
        let (far, near) = silent_link(Veth::new())?;
        let host = near.namespace();
        let twinpath = start(host, &with_least(placement, 65))?;
        let (wire, linux) = (far.port()?, near.port()?);
        let frame = |port| datagram([far.mac(), near.mac()], port, b"with a TTL of 64");
        send(&wire, &frame(1))?;
        twinpath.wait_for_count("ttl.too_low", 1)?;

        twinpath.reload(&with_least(placement, 64))?;
        send(&wire, &frame(2))?;
        assert_eq!(linux.recv(twinpath_lab::scaled(PATIENCE))?, Some(frame(2)));
        assert_eq!(twinpath.count("ttl.too_low")?, 1);

        let status = twinpath.status()?;
        assert_eq!(
            status.details.functions.each::<Settings>()?["ttl"].least,
            64
        );
        let (_, page) = crate::watch::get(host, "/metrics")?;
        assert!(
            page.contains("twinpath_ttl_least{function=\"ttl\"} 64"),
            "{page}"
        );
        let mut command = probe::program(None);
        assert_eq!(
            succeed(command.args(["ttl", "--name", &status.name]))?,
            "64\n"
        );
    }
    Ok(())
}

#[test]
fn a_mistake_in_its_section_gets_its_place() -> Result<()> {
    let file = ConfigFile::new(&with_least("kernel", 0))?;
    let mut check = probe::program(None);
    let output = check
        .args(["check", "-c"])
        .arg(file.beside("twinpath.toml"))
        .output()?;
    let error = String::from_utf8(output.stderr)?;
    assert!(error.contains("`0` is out of range for `least`"), "{error}");
    Ok(())
}
