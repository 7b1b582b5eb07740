//! The UPF from outside: the real program in namespaces, driven by Scapy's PFCP and GTP-U.
//!
//! This file lays the cables. Each test is the Python function of its name, in the file of its
//! module's name; `rig.py` is where to begin reading.
//!
//! ```text
//! ran                          upf                                    dn
//! 192.0.2.2, .3 (gNBs)    ran0---n3 192.0.2.1   198.51.100.1 n6---dn0 198.51.100.2
//! 192.0.2.4, .5 (SMFs)                                                ims
//!                                                203.0.113.1 n6b--ims0 203.0.113.2
//! ```
//!
//! The three links are also 2001:db8:3::/64, 2001:db8:6::/64 and 2001:db8:7::/64.

mod replay;

use std::os::fd::{AsFd, AsRawFd};
use std::path::Path;
use std::process::{self, Command};
use std::time::Duration;

use anyhow::{Result, ensure};
use twinpath_lab::{Namespace, Veth, require_program, require_root, scaled, skip};

/// Debian's, which is the one that finds Debian's Scapy.
const PYTHON: &str = "/usr/bin/python3";

fn have_scapy() -> bool {
    let import = Command::new(PYTHON).args(["-c", "import scapy"]).output();
    let found = import.is_ok_and(|output| output.status.success());
    if !found {
        skip::report_missing("needs python3-scapy: `make test` installs it");
    }
    found
}

/// Makes a namespace with the hosts 2 to 5 of a link, of which `upf` is host 1 and the router.
fn neighbour(upf: &Namespace, names: [&str; 2], ipv4: &str, ipv6: &str) -> Result<Namespace> {
    let far_side = Namespace::new()?;
    let (near, far) = Veth::new().connect(upf, names[0], &far_side, names[1])?;
    far.accept_xdp_tx()?;
    for (link, host) in [(&near, 1), (&far, 2), (&far, 3), (&far, 4), (&far, 5)] {
        link.add_address(&format!("{ipv4}.{host}/24"))?;
        link.add_address(&format!("{ipv6}::{host}/64"))?;
    }
    far_side.add_route("0.0.0.0/0", &format!("{ipv4}.1"))?;
    far_side.add_route("::/0", &format!("{ipv6}::1"))?;
    Ok(far_side)
}

fn scenario(module: &str, function: &str) -> Result<()> {
    require_root!();
    require_program!("tshark");
    require_program!("ip");
    require_program!("ethtool");
    require_program!("ping");
    require_program!("nft");
    require_program!("conntrack");
    if !have_scapy() {
        return Ok(());
    }
    let upf = Namespace::new()?;
    upf.enable_forwarding()?;
    let namespaces = [
        neighbour(&upf, ["n3", "ran0"], "192.0.2", "2001:db8:3")?,
        neighbour(&upf, ["n6", "dn0"], "198.51.100", "2001:db8:6")?,
        neighbour(&upf, ["n6b", "ims0"], "203.0.113", "2001:db8:7")?,
        Namespace::new()?,
    ];
    let path = |n: &Namespace| format!("/proc/{}/fd/{}", process::id(), n.as_fd().as_raw_fd());
    let paths = namespaces.iter().map(path);
    let scratch = tempfile::tempdir()?;
    let output = (upf.command(PYTHON))
        .arg("-B")
        .arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/upf/run.py"))
        .args([module, function])
        .envs(
            ["NS_RAN", "NS_DN", "NS_IMS", "NS_UE"]
                .into_iter()
                .zip(paths),
        )
        .env("TWINPATH", env!("CARGO_BIN_EXE_twinpath"))
        .env(
            "PATIENCE",
            scaled(Duration::from_secs(20)).as_secs().to_string(),
        )
        .current_dir(&scratch)
        .output()?;
    let [out, err] = [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    ensure!(output.status.success(), "{out}{err}");
    Ok(())
}

macro_rules! scenarios {
    ($($module:ident { $($function:ident,)+ })+) => {$(
        mod $module {$(
            #[test]
            fn $function() -> anyhow::Result<()> {
                super::scenario(stringify!($module), stringify!($function))
            }
        )+}
    )+};
}

scenarios! {
    life {
        of_an_open5gs_session,
        of_a_free5gc_session,
        echoes_and_error_indications,
    }
    moves {
        keep_usage_exact,
        keep_a_rate_limit,
        keep_buffered_packets_in_order,
        a_buffer_waits_for_an_unresolved_base_station,
    }
    sizes {
        full_packets_pass_both_ways,
        tcp_flows_with_a_clamped_mss,
        senders_may_leave_checksums_to_the_nic,
    }
    guards {
        forged_sources_are_dropped,
        subscribers_reach_only_what_is_local,
        only_listed_peers_speak_pfcp,
        a_data_network_has_no_smf_unless_it_is_listed,
        subscribers_reach_no_base_station_and_no_smf,
        no_session_takes_an_address_of_the_host,
    }
    filters {
        nftables_sees_subscribers_unwrapped,
        no_packet_is_lost_as_a_rule_comes_and_goes,
        nothing_is_forwarded_while_forwarding_is_off,
        the_uplink_follows_the_forwarding_of_the_n3_interface,
        tunnels_meet_an_egress_chain,
        explain_names_a_rule_of_the_other_ip_version,
        tcp_passes_the_hosts_rules,
        conntrack_sees_the_end_of_a_connection_that_it_knows,
        a_gateway_gets_what_the_rules_allow,
        ignored_rules_stop_no_uplink_on_the_slow_path,
        nothing_that_ipsec_covers_passes_in_the_clear,
        a_policy_that_comes_back_at_once_holds,
        no_downlink_takes_the_default_route_while_no_process_runs,
    }
    mending {
        the_device_and_its_routes_come_back,
        addresses_may_come_after_the_start,
    }
    edge {
        subscribers_reach_the_host_and_its_containers,
        the_host_and_its_containers_reach_subscribers,
    }
    networks {
        n3_and_n6_share_an_interface,
        two_networks_keep_apart,
        what_is_too_big_for_a_gateway_is_fragmented_or_answered,
    }
    private_5g {
        reaches_what_its_readme_says,
        carries_tcp_in_both_engines_and_across_moves,
        admits_only_replies_and_turns_a_hairpin,
        is_its_own_sgw_u,
        works_under_the_hosts_rules,
    }
    restarts {
        sessions_and_usage_outlive_the_process,
        a_start_keeps_all_sessions_or_shows_a_new_stamp,
        a_full_disk_stops_nothing_and_hides_no_loss,
    }
    control {
        reload_keeps_sessions,
        sessions_are_listed,
        forgotten_sessions_give_way_or_are_deleted,
        a_failed_start_says_why,
    }
}
