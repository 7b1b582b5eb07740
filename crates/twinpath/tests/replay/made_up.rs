//! Captures that each show one thing.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use serde_json::json;

use crate::folder::*;

/// From the port that has used the service, it would be translated too.
const VISITOR: End = (CLIENT.0, 1001);

fn one_of_each() -> [Record; 3] {
    [
        udp(0, CLIENT, SERVICE, 9),
        udp(1, CLIENT, BLOCKED, 9),
        udp(2, VISITOR, BACKEND, 9),
    ]
}

#[test]
fn what_is_not_dropped_is_written_and_all_is_reported() {
    let folder = Folder::new(CONFIG);
    folder.capture(&one_of_each());
    let replayed = folder.replay("");
    assert_eq!(
        replayed.packets,
        [udp(0, CLIENT, BACKEND, 9), udp(2, VISITOR, BACKEND, 9)]
    );
    assert_eq!((replayed.verdicts(), &*replayed.errors), ([3, 1, 1, 1], ""));
    let report = &replayed.report;
    assert_eq!(report["drops"], json!({"firewall.rule": 1}));
    assert_eq!(
        report["firewalls"]["firewall"]["hits"][0]["origin"],
        "edge.toml:13"
    );
    assert_eq!(report["balancers"]["balancer"]["sessions"], 1);

    let text = folder.run("replay -c edge.toml in.pcap");
    assert_eq!(text.status, 0);
    assert!(text.output.contains("drop udp to any port 23"), "{text:?}");

    folder.capture(&[]);
    assert_eq!(folder.replay("").verdicts(), [0; 4]);
}

#[test]
fn another_interface_s_chain_can_be_chosen() {
    let folder = Folder::new(CONFIG);
    folder.capture(&one_of_each());
    assert_eq!(folder.replay("--interface in0").verdicts(), [3, 1, 1, 1]);
    assert_eq!(folder.replay("--interface out0").packets, one_of_each());
}

#[test]
fn sessions_age_by_the_time_in_the_capture() {
    const YEARS: u64 = 20 * 365 * 86400;
    let request = |second| {
        (
            udp(second, CLIENT, SERVICE, 9),
            udp(second, CLIENT, BACKEND, 9),
        )
    };
    let reply = |second, from| {
        (
            udp(second, BACKEND, CLIENT, 9),
            udp(second, from, CLIENT, 9),
        )
    };
    let (input, output): (Vec<_>, Vec<_>) = [
        request(100),
        reply(101, SERVICE),
        reply(160, SERVICE),
        // A time that goes back stops the clock.
        reply(0, SERVICE),
        reply(219, SERVICE),
        reply(282, BACKEND),
        request(283),
        reply(YEARS, BACKEND),
        request(YEARS + 1),
        reply(YEARS + 2, SERVICE),
    ]
    .into_iter()
    .unzip();
    let folder = Folder::new(CONFIG);
    folder.capture(&input);
    assert_eq!(folder.replay("").packets, output);
}

#[test]
fn a_packet_meets_what_later_functions_noted_of_the_one_before() {
    let folder = Folder::new(
        "[[interface]]\nname = 'in0'\nchain = ['wan', 'firewall']\n\
         [function.wan]\ntype = 'firewall'\ndefault = 'drop'\n\
         rules = ['allow established', 'allow udp to port 53']\n\
         [firewall]\nrules = ['drop udp to port 23']\n",
    );
    folder.capture(&[udp(0, CLIENT, SERVICE, 9), udp(0, SERVICE, CLIENT, 9)]);
    assert_eq!(folder.replay("").verdicts(), [2, 0, 2, 0]);
}

#[test]
fn a_short_snap_length_is_no_fault_and_the_original_length_is_kept() {
    let folder = Folder::new(CONFIG);
    let ports_end = 42;
    let cut = |to, kept| {
        let mut record = udp(0, CLIENT, to, 1400);
        record.data.truncate(kept);
        record
    };
    let input: Vec<_> = (0..100).map(|kept| cut(SERVICE, kept)).collect();
    let output = (0..100).map(|kept| cut(if kept < ports_end { SERVICE } else { BACKEND }, kept));
    folder.capture(&input);
    let replayed = folder.replay("");
    assert_eq!(replayed.packets, output.collect::<Vec<_>>());
    assert_eq!(replayed.report["drops"], json!({}));

    // The same bytes are a fault if the wire had no more.
    folder.capture(&[Record {
        original_len: 96,
        ..cut(SERVICE, 96)
    }]);
    assert_eq!(
        folder.replay("").report["drops"],
        json!({"ingress.truncated": 1})
    );
}

#[test]
fn frames_longer_than_a_page_come_out_whole() {
    let folder = Folder::new(CONFIG);
    let lengths = [3029, 3030, 3031, 4096, 9000, 65_507];
    folder.capture(&lengths.map(|length| udp(0, CLIENT, SERVICE, length)));
    assert_eq!(
        folder.replay("").packets,
        lengths.map(|length| udp(0, CLIENT, BACKEND, length))
    );
}

#[test]
fn a_file_that_is_cut_off_gives_what_it_holds_and_says_so() {
    let folder = Folder::new(CONFIG);
    let whole = folder.capture(&vec![udp(0, CLIENT, SERVICE, 9); 600]);
    folder.write("in.pcap", &whole[..whole.len() - 1]);
    let replayed = folder.replay("");
    assert_eq!(replayed.packets, vec![udp(0, CLIENT, BACKEND, 9); 599]);
    assert!(replayed.report["cut_off"].as_str().unwrap().contains("599"));
    assert!(
        replayed
            .errors
            .starts_with("warning: in.pcap: the capture is cut off")
    );
}

#[test]
fn only_the_kernel_engine_needs_privileges() {
    const NOBODY: u32 = 65534;
    let folder = Folder::new(CONFIG);
    folder.capture(&one_of_each());
    // The build may be in a folder that others cannot enter. A process of its own copies it, as
    // a file cannot be run while another test's child still holds it open for writing.
    let copied = Ended::of(Command::new("cp").arg(PROGRAM).arg(folder.path("twinpath")));
    assert_eq!(copied.status, 0);
    for name in ["", "twinpath", "edge.toml", "in.pcap"] {
        fs::set_permissions(folder.path(name), Permissions::from_mode(0o777)).unwrap();
    }
    let run = |arguments: &str| {
        let mut command = Command::new(folder.path("twinpath"));
        if nix::unistd::geteuid().is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        Ended::of(command.args(arguments.split(' ')).current_dir(&folder.0))
    };

    let checked = run("check -c edge.toml");
    let summary = "edge.toml is valid\n  balancer: 1 service, 1 backend\n  firewall: 1 rule\n";
    assert_eq!(
        (checked.status, &*checked.output),
        (0, summary),
        "{checked:?}"
    );
    assert_eq!(run("replay -c edge.toml in.pcap -o out.pcap").status, 0);
    run("replay -c edge.toml in.pcap -o out.pcap --engine kernel").failed_with(1, &["CAP_BPF"]);
    assert_eq!(folder.records("out.pcap")[0], udp(0, CLIENT, BACKEND, 9));
}

#[test]
fn replies_pass_once_the_whole_chain_has_allowed_their_flow() {
    let folder = Folder::new(
        r#"
        dataplane = { max_sessions = 100 }
        interface = [{ name = "in0", chain = ["firewall", "inner"] }]
        [function.inner]
        type = "firewall"
        default = "drop"
        rules = ["allow established", "allow udp to any port 53"]
        "#,
    );
    let packets = [
        udp(0, SERVICE, CLIENT, 9),
        udp(1, CLIENT, BLOCKED, 9),
        udp(2, BLOCKED, CLIENT, 9),
        udp(3, CLIENT, SERVICE, 9),
        udp(4, SERVICE, CLIENT, 9),
        udp(200, SERVICE, CLIENT, 9),
    ];
    folder.capture(&packets);
    let replayed = folder.replay("");
    assert_eq!(replayed.packets, packets[3..5]);
    let tracked = json!({"inner.connections_tracked": 1});
    assert_eq!(replayed.report["events"], tracked);
}
