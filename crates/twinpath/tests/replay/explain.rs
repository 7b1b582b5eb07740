//! `twinpath explain -c`.

use serde_json::{Value, json};

use crate::folder::{CONFIG, Folder};

#[track_caller]
fn explain(folder: &Folder, words: &str) -> Value {
    let ended = folder.run(&format!("explain -c edge.toml --json {words}"));
    assert_eq!(ended.status, 0, "{}", ended.errors);
    serde_json::from_str(&ended.output).unwrap()
}

#[test]
fn it_names_the_rule_by_file_and_line() {
    let folder = Folder::new(&CONFIG.replace("drop udp to any port 23", "include rules.txt"));
    let rules = [
        ("allow icmp type 0", "icmp 198.18.0.1 192.0.2.1 --reply"),
        ("drop from 198.18.0.0/16", "icmp 198.18.0.1 192.0.2.1"),
        ("drop to 2001:db8:9::/48", "47 2001:db8::1 2001:db8:9::1"),
        ("drop sctp to any port 5-9", "sctp 192.0.2.9 192.0.2.1:7"),
        ("drop icmp", "icmp ::1 ::2"),
        (
            "drop tcp from ::1 port 1 to ::2 port 2",
            "tcp [::1]:1 [::2]:2",
        ),
    ];
    folder.write(
        "rules.txt",
        format!("# Ours\n{}", rules.map(|it| it.0).join("\n")),
    );
    for (line, (rule, packet)) in (2..).zip(rules) {
        let it = explain(&folder, packet);
        let origin = it["steps"][0]["rule"]["origin"].as_str().expect(packet);
        assert!(origin.ends_with(&format!("rules.txt:{line}")), "{origin}");
        assert_eq!(it["outcome"] == "dropped", rule.starts_with("drop"));
        assert!(it["steps"][0]["becomes"].is_null());
    }
    let text = folder.run("explain -c edge.toml icmp ::1 ::2").output;
    assert!(text.contains("rules.txt:6") && text.ends_with("It is dropped.\n"));
}

#[test]
fn it_shows_what_each_function_makes() {
    let folder = Folder::new(CONFIG);
    let it = explain(&folder, "udp 192.0.2.1 203.0.113.10:53");
    let translated =
        json!({"protocol": 17, "source": "192.0.2.1:49152", "destination": "198.51.100.2:5353"});
    assert_eq!(it["steps"][1]["becomes"], translated);
    assert_eq!(it["outcome"], "routed");
    let it = explain(&folder, "udp 192.0.2.1 203.0.113.10:53 --interface out0");
    assert_eq!(
        (&it["steps"], &it["outcome"]),
        (&json!([]), &json!("linux"))
    );

    folder.write(
        "edge.toml",
        "[[interface]]\nname = 'a'\nchain = ['macswap']",
    );
    let it = explain(&folder, "tcp ::1 [::2]:2");
    assert_eq!(
        (&it["outcome"], &it["out_interface"]),
        (&json!("sent"), &json!("a"))
    );

    folder.write("edge.toml", include_str!("../../../../examples/nat.toml"));
    let out = explain(&folder, "tcp 198.18.0.9 203.0.113.1:80");
    let source = out["steps"][0]["becomes"]["source"].as_str().unwrap();
    assert!(source.starts_with("198.51.100.1:"), "{source}");
    let back = explain(&folder, "tcp 203.0.113.1 198.51.100.1:443 --interface wan0");
    assert_eq!(
        back["steps"][0]["becomes"]["destination"],
        "198.18.0.5:8443"
    );
}

#[test]
fn it_follows_a_subscriber_both_ways() {
    let folder = Folder::new(include_str!("../../../../examples/upf-static.toml"));
    let step = |words| explain(&folder, words)["steps"][0].clone();
    let down = step("udp 203.0.113.1:53 198.18.0.2:1000");
    assert_eq!(down["becomes"]["destination"], "192.0.2.2:2152");
    let up = step("udp 198.18.0.2 203.0.113.1:53 --teid 2 --qfi 9");
    assert_eq!(up["becomes"]["destination"], "203.0.113.1:53");
    let forged = step("udp 198.18.0.2 203.0.113.1:53 --teid 3");
    assert_eq!(forged["reason"], "forged_source");
}

#[test]
fn a_packet_that_cannot_be_is_refused() {
    let folder = Folder::new(CONFIG);
    for (words, status, text) in [
        ("tcp 192.0.2.1 192.0.2.2", 2, "needs a port"),
        ("tcp ::1 192.0.2.2:1", 2, "different IP versions"),
        ("47 192.0.2.1:1 192.0.2.2:1", 2, "has no ports"),
        ("tpc ::1 [::2]:1", 2, "use tcp, udp"),
        ("udp ::1 example.org:1", 2, "write it as"),
        ("udp ::1 [::2]:1 --name edge", 2, "cannot be used with"),
        ("44 ::1 ::2", 1, "extension header"),
        ("udp ::1 [::2]:1 --teid 1", 1, "no UPF"),
        ("udp ::1 [::2]:1 --interface x", 1, "it has `in0`, `out0`"),
    ] {
        let ended = folder.run(&format!("explain -c edge.toml {words}"));
        ended.failed_with(status, &[text]);
    }
}
