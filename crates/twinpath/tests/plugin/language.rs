//! Corners of C that must mean the same in both engines.

use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use serde_json::json;
use twinpath_lab::require_program;

use crate::fixture::{PROGRAM, Result};
use crate::folder::{CLIENT, SERVICE, udp};
use crate::{built, folder_with};

fn function(declarations: &str, body: &str) -> Vec<u8> {
    built(&format!(
        "#include <twinpath/shared.h>\n{declarations}\n\
         tp_inline enum tp_verdict act(struct tp_ctx *ctx) {{\n{body}\nreturn TP_NEXT; }}\n\
         TP_FUNCTION(.act = act);\n"
    ))
}

#[test]
fn division_by_zero_is_as_in_bpf() -> Result<()> {
    require_program!("clang");
    // The optimiser would take the last three for 1, the length and 0.
    let function = function(
        "struct s { u64 by; }; TP_SETTINGS(struct s);",
        "u64 by = tp_settings(ctx)->by;
        u32 length = tp_length(ctx);
        u8 *out = tp_data(ctx, 42, 9);
        if (!out) return TP_DROP;
        out[0] = length / by;
        out[1] = length % by;
        out[2] = length / (u32)by;
        out[3] = length % (u32)by;
        out[4] = (u8)length / (u8)by;
        out[5] = (u16)length % (u16)by;
        out[6] = by / by;
        out[7] = length / (by != 0);
        out[8] = length % (by != 0);",
    );
    for (by, results) in [
        (0, [0, 51, 0, 51, 0, 51, 0, 0, 51]),
        (7, [7, 2, 7, 2, 7, 2, 1, 51, 0]),
    ] {
        let folder = folder_with(&function, &format!("by = {by}"));
        folder.capture(&[udp(0, CLIENT, SERVICE, 9)]);
        assert_eq!(folder.replay("").packets[0].data[42..], results);
    }
    Ok(())
}

#[test]
fn a_value_needs_no_first_value_and_memcmp_works() -> Result<()> {
    require_program!("clang");
    let function = function(
        "struct member { u32 account; };
        TP_SHARED_TABLE(members, struct tp_ip, struct member, 9);
        enum { A_SLOT_IS_LEFT_FREE = __COUNTER__ };
        TP_SHARED_TABLE(doors, u32, u64, 9);",
        r#"struct tp_ip ip = tp_ip_of(&tp_flow(ctx)->src, tp_flow(ctx)->family);
        struct member member;
        bool is = members_get(ctx, &ip, &member);
        u8 *word = tp_data(ctx, 42, 7);
        if (word && !__builtin_memcmp(word, "sesame!", 7) && is)
            doors_hold(ctx, &member.account, 30);
        if (tp_flow(ctx)->dport_be != tp_be16(22))
            return TP_NEXT;
        if (!is || !doors_renew(ctx, &member.account, 0))
            return TP_DROP;"#,
    );
    let folder = folder_with(&function, "");
    let say = |host, port, word: &[u8; 7]| {
        let mut record = udp(0, ([192, 0, 2, host], 1000), (SERVICE.0, port), 7);
        record.data[42..].copy_from_slice(word);
        record
    };
    let sent = [
        say(1, 22, b"sesame?"),
        say(3, 22, b"sesame!"),
        say(1, 80, b"sesame!"),
        say(2, 22, b"who, me"),
    ];
    folder.capture(&sent);
    assert_eq!(folder.replay("").packets, sent[2..3]);

    let members = "\u{feff}# One account\r\nf.members 192.0.2.1 account=7\r\n\r\n\
        f.members 192.0.2.2 account=7\r\n";
    folder.write("members", members);
    assert_eq!(folder.replay("--tables members").packets, sent[2..]);
    folder.write("members", format!("{members}f.members 192.0.2"));
    folder
        .run("replay -c edge.toml in.pcap --tables members")
        .failed_with(1, &["members:5", "write an address"]);
    folder.write("members", b"# caf\xe9\nf.members\xa0192.0.2.1");
    for (file, said) in [("members", "members:2"), ("/dev/zero", "/dev/zero:1")] {
        folder
            .run(&format!("replay -c edge.toml in.pcap --tables {file}"))
            .failed_with(1, &[said, "not UTF-8"]);
    }
    folder.write("members", "#".repeat(4097));
    folder
        .run("replay -c edge.toml in.pcap --tables members")
        .failed_with(1, &["members:1", "limit of 4096 bytes"]);
    Ok(())
}

/// The engines are compiled together with it.
#[test]
fn the_author_may_use_any_name_and_the_whole_scratch() -> Result<()> {
    require_program!("clang");
    let function = built(
        "#include <twinpath/function.h>
        #define XDP_PASS TP_NEXT
        #define queue 1 +
        #define kept 1 +
        enum { XDP_DROP = 7 };
        struct room { u8 byte[512]; };
        TP_SCRATCH(struct room);
        tp_inline int mark_global(struct tp_ctx *ctx, u64 to) { return tp_scratch(ctx)->byte[511] = to; }
        TP_COLD(mark, mark_global);
        tp_inline enum tp_verdict act(struct tp_ctx *ctx) {
        mark(ctx, XDP_DROP);
        return tp_scratch(ctx)->byte[511] == XDP_DROP ? XDP_PASS : TP_DROP; }
        TP_FUNCTION(.act = act);",
    );
    let folder = folder_with(&function, "");
    folder.capture(&[udp(0, CLIENT, SERVICE, 1)]);
    assert_eq!(folder.replay("").verdicts(), [1, 0, 1, 0]);
    Ok(())
}

#[test]
fn counters_are_as_many_as_it_names() -> Result<()> {
    require_program!("clang");
    for last in [16, 40, 255] {
        let function = function(
            &format!(
                r#"TP_COUNTERS([0] = TP_COUNTS("first"), [15] = TP_COUNTS("middle"),
                [{last}] = TP_DROPS("last"));"#
            ),
            &format!(
                "tp_count(ctx, 0);
                if (tp_length(ctx) == 43) return tp_drop(ctx, {last});
                tp_count(ctx, tp_length(ctx) - 29);"
            ),
        );
        let folder = folder_with(&function, "");
        folder.capture(&[1, 2, 2].map(|length| udp(0, CLIENT, SERVICE, length)));
        let report = folder.replay("").report;
        assert_eq!(report["drops"], json!({"f.last": 1}));
        assert_eq!(report["events"], json!({"f.first": 3, "f.middle": 2}));
    }
    Ok(())
}

#[test]
fn a_crash_names_the_function() -> Result<()> {
    require_program!("clang");
    let function = function("", "if (TP_PREFETCHES) tp_store((u64 *)8, 1);");
    let folder = folder_with(&function, "");
    folder.capture(&[udp(0, CLIENT, SERVICE, 1)]);
    let ended = Command::new(PROGRAM)
        .args(["replay", "-c", "edge.toml", "in.pcap"])
        .current_dir(&folder.0)
        .output()?;
    let said = String::from_utf8(ended.stderr)?;
    assert!(said.contains("built from f.c has crashed"), "{said}");
    assert!(ended.status.signal().is_some(), "{}", ended.status);
    Ok(())
}
