//! Corners of C that must mean the same in both engines.

use std::os::unix::process::ExitStatusExt;
use std::process::Command;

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
