//! Wrong calls and wrong files: the exit status, the message, and that nothing is lost.

use std::fs;

use crate::folder::*;

const BOTH_COMMANDS: [&str; 2] = [
    "check -c edge.toml",
    "replay -c edge.toml in.pcap -o out.pcap",
];

#[test]
fn a_wrong_call_ends_with_2() {
    let folder = Folder::new(CONFIG);
    for (call, text) in [
        ("check", "--config"),
        ("replay -c edge.toml", "<IN>"),
        ("replay -c edge.toml in.pcap --engine both", "kernel"),
        ("relpay", "replay"),
    ] {
        folder.run(call).failed_with(2, &[text]);
    }
}

#[test]
fn a_wrong_configuration_shows_file_line_text_and_help() {
    for (right, wrong, texts) in [
        (
            "chain =",
            "chian =",
            ["edge.toml:7:1: error", "chian = [", "did you mean `chain`"],
        ),
        (
            ":5353",
            ":99999",
            ["edge.toml:21:", "198.51.100.2:99999", "help: "],
        ),
        (
            "port 23",
            "port 70000",
            ["edge.toml:13:", "drop udp to any port 70000", "help: "],
        ),
        (
            "drop udp to any port 23",
            "include list.txt",
            ["list.txt:3:", "192.0.2.0/33", "help: "],
        ),
    ] {
        let folder = Folder::new(&CONFIG.replace(right, wrong));
        folder.write("list.txt", "# a list\r\n192.0.2.1\r\n192.0.2.0/33\r\n");
        folder.capture(&[]);
        for command in BOTH_COMMANDS {
            folder.run(command).failed_with(1, &texts);
        }
        assert!(!folder.path("out.pcap").exists());
    }
}

#[test]
fn an_empty_include_is_only_a_warning() {
    let folder = Folder::new(&CONFIG.replace("drop udp to any port 23", "include list.txt"));
    folder.write("list.txt", "");
    folder.capture(&[]);
    for ended in BOTH_COMMANDS.map(|command| folder.run(command)) {
        assert_eq!(ended.status, 0);
        assert!(
            ended.errors.contains("warning") && ended.errors.contains("list.txt"),
            "{ended:?}"
        );
    }
}

#[test]
fn what_cannot_be_replayed_is_named_and_leaves_the_output_alone() {
    let folder = Folder::new(CONFIG);
    folder.capture(&[udp(0, CLIENT, SERVICE, 9)]);
    folder.write("out.pcap", "earlier");
    for (arguments, texts) in [
        ("-c none.toml in.pcap", ["none.toml", "No such file"]),
        ("-c edge.toml none.pcap", ["none.pcap", "No such file"]),
        (
            "-c edge.toml edge.toml",
            ["edge.toml", "neither pcap nor pcapng"],
        ),
        (
            "-c edge.toml in.pcap --interface eth9",
            ["`eth9`", "help: it has `in0`, `out0`"],
        ),
    ] {
        folder
            .run(&format!("replay -o out.pcap {arguments}"))
            .failed_with(1, &texts);
        assert_eq!(fs::read(folder.path("out.pcap")).unwrap(), b"earlier");
    }
}

#[test]
fn an_output_that_cannot_be_written_is_a_failure() {
    let folder = Folder::new(CONFIG);
    folder.capture(&[udp(0, CLIENT, SERVICE, 9)]);
    for output in ["none/out.pcap", "/dev/full"] {
        let ended = folder.run(&format!("replay -c edge.toml in.pcap -o {output}"));
        ended.failed_with(1, &["cannot write", output]);
    }
}

#[test]
fn the_input_is_not_overwritten_under_any_name() {
    let folder = Folder::new(CONFIG);
    let bytes = folder.capture(&[udp(0, CLIENT, SERVICE, 9)]);
    fs::hard_link(folder.path("in.pcap"), folder.path("hard.pcap")).unwrap();
    std::os::unix::fs::symlink("in.pcap", folder.path("soft.pcap")).unwrap();
    for output in ["in.pcap", "./in.pcap", "hard.pcap", "soft.pcap"] {
        let ended = folder.run(&format!("replay -c edge.toml in.pcap -o {output}"));
        ended.failed_with(1, &["is the capture that is being read", "help: "]);
        assert_eq!(fs::read(folder.path("in.pcap")).unwrap(), bytes);
    }
}
