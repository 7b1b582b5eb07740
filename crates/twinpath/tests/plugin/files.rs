//! New projects, and what a configuration makes of a function's file.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use twinpath_lab::require_program;

use crate::fixture::Result;
use crate::folder::{CLIENT, Folder, SERVICE, udp};
use crate::interface::{PROBE, SETTINGS};
use crate::limiter::LIMITER;
use crate::{built, folder_with, install};

#[test]
fn a_new_project_works_as_it_is() -> Result<()> {
    require_program!("clang");
    let folder = Folder::new("");
    folder.run("new my-guard").succeeded();
    let ended = folder.run("build my-guard");
    assert_eq!(ended.errors, "");
    let verified = ended.succeeded().contains("the verifier accepts it");
    assert_eq!(verified, twinpath_lab::skip::have_root());
    folder.capture(&[udp(0, CLIENT, SERVICE, 1)]);
    let said = folder
        .run("replay -c my-guard/twinpath.toml in.pcap")
        .succeeded();
    assert!(
        said.contains("1 passed") && said.contains("my-guard.seen"),
        "{said}"
    );

    folder.run("new my-guard").failed_with(1, &["exists"]);
    folder.run("new firewall").failed_with(2, &["built-in"]);
    folder.run("new ../up").failed_with(2, &[]);
    folder.run("build").failed_with(1, &["no C file"]);
    folder
        .run("build my-guard -o my-guard/my-guard.c")
        .failed_with(1, &["would replace"]);
    Ok(())
}

/// The fingerprint, the manifest, the BPF object, the library, and the source's parts.
pub fn parts(file: &[u8]) -> Vec<&[u8]> {
    let (mut parts, mut rest) = (Vec::new(), &file[20..]);
    while let Some((length, after)) = rest.split_first_chunk() {
        let (part, after) = after.split_at(u32::from_le_bytes(*length) as usize);
        parts.push(part);
        rest = after;
    }
    parts
}

/// A file as users have stored it.
pub fn pack(parts: &[&[u8]]) -> Vec<u8> {
    let length = |bytes: &[u8]| (bytes.len() as u32).to_le_bytes();
    let parts = parts.iter().flat_map(|it| [&length(it), *it].concat());
    let parts = Vec::from_iter(parts);
    let sum = crc32fast::hash(&parts).to_le_bytes();
    [&b"TWINPATH\x02\0\0\0"[..], &length(&parts), &sum, &parts].concat()
}

#[test]
fn a_file_that_cannot_run_is_refused_with_the_reason() -> Result<()> {
    require_program!("clang");
    let whole = parts(&LIMITER);
    let with_part =
        |at: usize, part: &[u8]| pack(&[&whole[..at], &[part], &whole[at + 1..]].concat());
    let manifest = String::from_utf8_lossy(whole[1]);
    let with = |old: &str, new: &str| with_part(1, manifest.replace(old, new).as_bytes());
    let mut flipped = LIMITER.clone();
    flipped[LIMITER.len() / 2] ^= 1;
    let folder = folder_with(&[], "");
    for (file, said) in [
        (Vec::new(), "is not a built function"),
        (whole[3].into(), "is not a built function"),
        (LIMITER[..20].into(), "is cut short"),
        (LIMITER[..LIMITER.len() - 1].into(), "is cut short"),
        (flipped, "is damaged"),
        (with("\"offset\":4", "\"offset\":6"), "is damaged"),
        (
            with(std::env::consts::ARCH, "riscv64"),
            "was built for riscv64",
        ),
        (pack(&whole[..4]), "is damaged"),
    ] {
        install(&folder.path("f.tpf"), &file);
        folder
            .run("check -c edge.toml")
            .failed_with(1, &[said, "edge.toml:5:8", "help"]);
    }

    folder.capture(&[]);
    for (file, said) in [
        (
            with_part(3, b"junk"),
            "cannot load the function's native code",
        ),
        (with("sources", "sinks"), "is not as the file describes it"),
    ] {
        install(&folder.path("f.tpf"), &file);
        folder
            .run("replay -c edge.toml in.pcap")
            .failed_with(1, &[said]);
    }

    if twinpath_lab::skip::have_root() {
        install(&folder.path("f.tpf"), &with_part(2, b"junk"));
        folder
            .run("check -c edge.toml --verify")
            .failed_with(1, &["the BPF program of `f`"]);
    }

    install(&folder.path("f.tpf"), &LIMITER);
    fs::set_permissions(folder.path("f.tpf"), Permissions::from_mode(0o664))?;
    for command in ["check -c edge.toml", "build f.tpf"] {
        folder.run(command).failed_with(1, &["chmod go-w"]);
    }
    fs::remove_file(folder.path("f.tpf"))?;
    folder
        .run("check -c edge.toml")
        .failed_with(1, &["cannot read f.tpf"]);
    Ok(())
}

#[test]
fn check_runs_none_of_its_code() -> Result<()> {
    require_program!("clang");
    let function = built(
        "#include <twinpath/function.h>
        #ifndef __bpf__
        void _exit(int);
        __attribute__((constructor)) static void leave(void) { _exit(42); }
        #endif
        tp_inline enum tp_verdict act(struct tp_ctx *ctx) { return TP_NEXT; }
        TP_FUNCTION(.act = act);",
    );
    let folder = folder_with(&function, "");
    folder.run("check -c edge.toml").succeeded();
    if twinpath_lab::skip::have_root() {
        let said = folder.run("check -c edge.toml --verify").succeeded();
        assert!(said.contains("f: the verifier accepts it"), "{said}");
    }
    folder.capture(&[]);
    folder
        .run("replay -c edge.toml in.pcap")
        .failed_with(42, &[]);
    Ok(())
}

#[test]
fn settings_are_typed() -> Result<()> {
    require_program!("clang");
    let said = folder_with(&PROBE, SETTINGS)
        .run("check -c edge.toml")
        .succeeded();
    let understood = "inside = \"192.0.2.0/25\", target = \"198.51.100.2\", lease = 10, \
        strangers = \"refuse\", credit = -1, port = 53, mac = \"02:00:00:00:00:09\", \
        counting = true, label = \"ab\"";
    assert!(said.contains(understood), "{said}");

    for (line, said) in [
        ("leese = 5", "`lease`"),
        ("port = 65_536", "from 0 to 65535"),
        ("port = '80'", "without quotes"),
        ("credit = 1.5", "from -2147483648 to 2147483647"),
        ("counting = 1", "true or false"),
        ("strangers = 'maybe'", "one of `allow`, `refuse`"),
        ("target = 7", "takes a string"),
        ("inside = '10.0.0.0/33'", "a prefix"),
        ("mac = '02:00'", "an Ethernet address"),
        ("label = 'abc'", "up to 2 bytes"),
        ("sizes.member = 5", "`members`"),
        ("sizes.members = 0", "from 1 to 16777216"),
        ("sizes.lanes = 5", "for each CPU and worker"),
    ] {
        let folder = folder_with(&PROBE, &format!("lease = 0x10\n{line}"));
        folder
            .run("check -c edge.toml")
            .failed_with(1, &[said, "edge.toml:7:"]);
    }
    let ended = folder_with(&PROBE, "").run("check -c edge.toml");
    ended.failed_with(1, &["needs the setting `lease`", "from 1 to 3600"]);
    Ok(())
}
