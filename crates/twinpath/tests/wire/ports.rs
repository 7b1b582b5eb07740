//! Ports that are given by name.

use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use twinpath_lab::{Namespace, Offload, Veth, require_program, require_root};

use crate::{BRIEFLY, alone, assert_refused, bench, cable, has, json, row};

pub fn shell(namespace: &Namespace, script: &str) -> Result<String> {
    let mut command = namespace.command("unshare");
    let script = format!("mount -t sysfs sysfs /sys; {script}");
    let output = command.args(["-m", "sh", "-ec", &script]).output()?;
    ensure!(output.status.success(), "{output:?}");
    Ok(String::from_utf8(output.stdout)?)
}

#[test]
fn two_cabled_ports_are_measured_and_left_as_they_were() -> Result<()> {
    require_root!();
    require_program!("ip");
    let _alone = alone();
    let namespace = Namespace::without_ipv6()?;
    let (_, far) = cable(&namespace, &namespace)?;
    far.set_offload(Offload::Gro, false)?;
    far.add_address("192.0.2.1/24")?;
    let look = "ip -d address; cd /sys/class/net; \
                cat */threaded */gro_flush_timeout */napi_defer_hard_irqs";
    let before = shell(&namespace, look)?;

    let args = format!("io {BRIEFLY} --only l2fwd --wait poll --generator near --port far");
    let results = json(&mut bench(&namespace, &args))?;
    assert_eq!(results["machine"]["ports"][0], "far");
    for contender in ["twinpath poll", "bare XDP"] {
        let row = row(&results, "l2fwd", contender);
        assert!(has(row, "flat_out"), "{row}");
    }
    let native = row(&results, "l2fwd", "testpmd native");
    assert_eq!(native["notes"][0]["kind"], "skipped");
    assert_eq!(shell(&namespace, look)?, before);
    assert!(!far.offload(Offload::Gro)?);

    let same = "io --generator near --port near";
    assert_refused(&mut bench(&namespace, same), "cannot be both");
    let absent = "io --generator near --port far --dpdk-device ffff:ff:1f.7";
    assert_refused(&mut bench(&namespace, absent), "no PCI device");
    far.set_down()?;
    let down = "io --generator near --port far";
    assert_refused(&mut bench(&namespace, down), "`ip link set far up`");
    Ok(())
}

#[test]
fn stray_frames_do_not_pass_for_a_cable() -> Result<()> {
    require_root!();
    let _alone = alone();
    let namespace = Namespace::without_ipv6()?;
    let _cable = cable(&namespace, &namespace)?;
    let (_port, end) = Veth::new().connect(&namespace, "spare", &namespace, "end")?;
    let args = format!("io {BRIEFLY} --only rxdrop --wait poll --no-peers --generator near");
    let (mut run, stranger) = (bench(&namespace, &args), end.port()?);
    let run = thread::spawn(move || run.args(["--port", "spare"]).output());
    for _ in 0..50 {
        if !run.is_finished() {
            // A veth refuses frames while a program is being attached.
            let _ = stranger.send(&[2; 60]);
            thread::sleep(Duration::from_millis(200));
        }
    }
    let output = run.join().unwrap()?;
    let said = String::from_utf8(output.stdout)?;
    assert!(!output.status.success(), "{said}");
    assert!(said.contains("are the ports cabled"), "{said}");
    Ok(())
}

#[test]
fn a_port_under_a_default_route_is_refused_unless_forced() -> Result<()> {
    require_root!();
    require_program!("ip");
    let _alone = alone();
    let generate = "generate --to 02:00:00:00:00:01 --rate 100 --seconds 0.05 --json --port";
    for route in [
        "ip route add default dev near",
        "ip -6 route add default dev near",
        "ip route add default dev near table 7",
        "ip link add br0 up type bridge; ip link set near master br0; ip route add default dev br0",
    ] {
        let namespace = Namespace::new()?;
        let _cable = cable(&namespace, &namespace)?;
        let _other = Veth::new().connect(&namespace, "spare", &namespace, "end")?;
        shell(&namespace, route)?;
        for args in [
            &format!("{generate} near")[..],
            "io --generator near --port far",
            "io --generator far --port near",
        ] {
            assert_refused(
                &mut bench(&namespace, args),
                "near carries the default route",
            );
        }
        for port in ["spare", "near --force"] {
            let report = json(&mut bench(&namespace, &format!("{generate} {port}")))?;
            assert!(report["sent"].as_u64() > Some(0), "{report}");
        }
    }
    Ok(())
}
