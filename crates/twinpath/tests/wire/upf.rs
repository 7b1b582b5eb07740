//! The UPF's experiments. A turn fails unless sample packets come back as a UPF makes them.

use anyhow::Result;
use twinpath_lab::{Namespace, require_program, require_root};

use crate::peers::skipped;
use crate::{BRIEFLY, alone, bench, has, json, row};

#[test]
fn both_directions_run_in_both_engines_and_in_each_container() -> Result<()> {
    require_root!();
    require_program!("tc");
    let _alone = alone();
    let args = format!("suite {BRIEFLY} --only upf --mode xdp,af-xdp-poll");
    let results = json(&mut bench(&Namespace::new()?, &args))?;
    let gross = |name| row(&results, "upf", name)["values"]["gross"][0].as_f64();
    let link_ns = 1e3 / gross("bare XDP").unwrap();
    for name in [
        "twinpath xdp",
        "twinpath af-xdp-poll",
        "sockets",
        "sockets, bridge",
        "sockets, macvlan",
    ] {
        let row = row(&results, "upf", name);
        assert!(has(row, "peak") && has(row, "gross"), "{row}");
        let net_ns = row["values"]["net.cpu"][0].as_f64().unwrap();
        assert!((1e3 / gross(name).unwrap() - link_ns - net_ns).abs() < 0.01);
        assert_eq!(has(row, "net"), net_ns > 0.0, "{row}");
    }
    assert!(skipped(row(&results, "upf", "sockets, ipvlan")).contains("subscribers"));
    Ok(())
}

#[test]
fn each_direction_runs_on_one_cable() -> Result<()> {
    require_root!();
    require_program!("tc");
    let _alone = alone();
    let args = format!("suite {BRIEFLY} --only upf-uplink,upf-downlink --mode xdp");
    let results = json(&mut bench(&Namespace::new()?, &args))?;
    for experiment in ["upf-uplink", "upf-downlink"] {
        for name in ["twinpath xdp", "sockets"] {
            assert!(has(row(&results, experiment, name), "peak"), "{results}");
        }
    }
    let row = row(&results, "upf-uplink", "sockets, ipvlan");
    assert!(has(row, "peak") || skipped(row) == "this kernel has no ipvlan");
    Ok(())
}
