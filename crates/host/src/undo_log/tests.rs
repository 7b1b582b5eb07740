use tempfile::TempDir;
use twinpath_lab::{Namespace, require_root};

use super::*;

const VERSION_1: [&str; 11] = [
    r#"{"setting":{"ifindex":2,"setting":{"sysctl":["v4","accept_local"]},"old":"0","new":"1"}}"#,
    r#"{"setting":{"ifindex":2,"setting":{"sysctl":["v6","unres_qlen_bytes"]},"old":"0","new":"1"}}"#,
    r#"{"setting":{"ifindex":2,"setting":"rx_vlan_offload","old":"on","new":"off"}}"#,
    r#"{"nic":[2,"ntuple_on"]}"#,
    r#"{"reserved_ports":[[40000,40099]]}"#,
    r#"{"setting":{"ifindex":2,"setting":{"attribute":"gro_flush_timeout"},"old":"0","new":"9"}}"#,
    r#"{"setting":{"ifindex":2,"setting":{"affinity":31},"old":"0-3","new":"2"}}"#,
    r#"{"nic":[2,{"table":{"found":[0,1],"ours":[1,1]}}]}"#,
    r#"{"nic":[2,{"context":1}]}"#,
    r#"{"nic":[2,{"rule":{"location":7,"stored":[1,2]}}]}"#,
    r#"{"nic":[2,{"new_rule":{"location":null,"packets":[1,2]}}]}"#,
];

#[test]
fn changes_of_version_1_are_read_and_only_the_kernel_engine_s_last() -> Result<()> {
    for (at, text) in VERSION_1.iter().enumerate() {
        assert_eq!(serde_json::from_str::<Change>(text)?.lasts(), at < 5);
    }
    Ok(())
}

#[test]
fn only_a_stored_change_of_a_source_check_loosens() -> Result<()> {
    let rp_filter = VERSION_1[0].replace("accept_local", "rp_filter");
    for (at, text) in [&rp_filter[..]].into_iter().chain(VERSION_1).enumerate() {
        assert_eq!(serde_json::from_str::<Change>(text)?.loosens(), at < 2);
    }
    Ok(())
}

#[test]
fn a_note_is_applied_only_in_its_own_boot_and_namespace() -> Result<()> {
    require_root!();
    const SETTING: &str = "/proc/sys/net/ipv4/conf/lo/accept_local";
    let (ours, other, folder) = (Namespace::new()?, Namespace::new()?, TempDir::new()?);
    let store = Store::new(folder.path(), "edge");
    let entry = |Place { boot, namespace }| {
        let place = format!(r#"{{"boot":"{boot}","namespace":{namespace}}}"#);
        let change = VERSION_1[0].replace(":2,", ":1,");
        let noted = |number| format!(r#"{{"noted":[{number},{place},{change}]}}"#);
        let records = [noted(4), noted(5), r#"{"struck":5}"#.into()];
        assert!(store.journal(FORMAT, None).rewrite(records));
    };
    let restored_in = |namespace: &Namespace| {
        namespace.run(|| {
            fs::write(SETTING, "1")?;
            Log::read(&store, Place::here()?).undo(|_| true);
            io::Result::Ok(fs::read_to_string(SETTING)? == "0\n")
        })
    };
    let place = ours.run(Place::here)?;
    let boot = "an earlier one".into();
    entry(Place { boot, ..place });
    assert!(!restored_in(&ours)? && !store.path(FORMAT).exists());

    entry(ours.run(Place::here)?);
    assert!(!restored_in(&other)?);
    assert!(restored_in(&ours)? && !store.path(FORMAT).exists());
    Ok(())
}
