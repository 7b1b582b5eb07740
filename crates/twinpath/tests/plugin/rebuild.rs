//! A built file that another release has made.

use std::fs;
use std::path::Path;
use std::process::Command;

use twinpath_lab::{Signal, require_program, require_root};

use crate::files::{pack, parts};
use crate::fixture::*;
use crate::folder::{CLIENT, Ended, Folder, SERVICE, udp};
use crate::limiter::{LIMITER, SOURCE};
use crate::{folder_with, install, live_config, start, table};

const ANOTHER: &str = "f.tpf was built by another release of twinpath";
/// How a file of the first layout begins. It holds no source.
const FIRST_LAYOUT: &[u8] = b"TWINPATH\x01\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0";

/// With another fingerprint, and nothing else that this release could use but its source.
fn of_other_headers(file: &[u8]) -> Vec<u8> {
    let mut parts = parts(file);
    let fingerprint = Vec::from_iter(parts[0].iter().map(|byte| !byte));
    parts[..4].copy_from_slice(&[&fingerprint, b"{}", b"", b""]);
    pack(&parts)
}

/// Runs the command that `refusal` advises, in a shell and from another folder.
fn follow(refusal: &str) -> Result<String> {
    let advice = refusal
        .split('`')
        .find(|it| it.starts_with("twinpath build"));
    let advice = advice.unwrap_or_else(|| panic!("no command in:\n{refusal}"));
    let programs = Path::new(PROGRAM).parent().unwrap().display();
    let mut shell = Command::new("sh");
    shell.args(["-c", advice]).current_dir("/");
    succeed(shell.env("PATH", format!("{programs}:{}", std::env::var("PATH")?)))
}

#[test]
fn the_built_file_alone_is_enough_to_build_it_again() -> Result<()> {
    require_program!("clang");
    let author = Folder::new("");
    for folder in ["it's here", "it's here/empty", "common"] {
        fs::create_dir(author.path(folder))?;
    }
    author.write("common/a.h", b"/* caf\xe9 */\n#define A 1\n");
    author.write("common/b.h", "#define B 2\n");
    author.write("it's here/bpf only.h", "#define C 4\n");
    author.write("it's here/native\\only.h", "#define C 4\n");
    let source = format!(
        r#"#include <twinpath/function.h>
        #include "empty/../../common/a.h"
        #include "{}"
        #ifdef __bpf__
        #include "bpf only.h"
        #else
        #include "native\only.h"
        #endif
        tp_inline enum tp_verdict act(struct tp_ctx *ctx) {{
        u8 *byte = tp_data(ctx, 42, 1);
        if (byte) *byte = A + B + C;
        return TP_NEXT; }}
        TP_FUNCTION(.act = act);"#,
        author.path("common/b.h").display()
    );
    author.write("it's here/guard.c", source);
    let mut build = Command::new(PROGRAM);
    succeed(
        build
            .args(["build", "--no-verify"])
            .arg(author.path("it's here")),
    )?;
    let original = fs::read(author.path("it's here/guard.tpf"))?;
    // What lies at one of those paths now is not the source.
    fs::remove_dir_all(author.path("it's here"))?;
    author.write("common/b.h", "#error");

    let folder = folder_with(&[], "");
    let config = fs::read_to_string(folder.path("edge.toml"))?;
    folder.write("edge.toml", config.replace("f.tpf", "$my f.tpf"));
    let path = folder.path("$my f.tpf");
    install(&path, &of_other_headers(&original));
    let refusal = folder.run("check -c edge.toml");
    refusal.failed_with(1, &[ANOTHER]);
    follow(&refusal.errors)?;
    let rebuilt = fs::read(&path)?;
    assert_eq!(parts(&rebuilt)[4..], parts(&original)[4..], "the source");
    folder.capture(&[udp(0, CLIENT, SERVICE, 1)]);
    assert_eq!(folder.replay("").packets[0].data[42], 7);
    Ok(())
}

#[test]
fn a_file_without_its_source_needs_the_c_file() -> Result<()> {
    require_program!("clang");
    let folder = folder_with(FIRST_LAYOUT, "");
    let check = || -> Ended { folder.run("check -c edge.toml") };
    for refusal in [check(), folder.run("build f.tpf")] {
        refusal.failed_with(1, &[ANOTHER, "`twinpath build SOURCE.c -o /"]);
    }
    folder.write("f.c", SOURCE);
    follow(&check().errors)?;
    check().succeeded();
    Ok(())
}

#[test]
fn the_old_programs_forward_until_it_is_built_again() -> Result<()> {
    require_root!();
    require_program!("clang");
    let (bpffs, net) = (Bpffs::new()?, Network::new()?);
    net.warm()?;
    let config = bpffs.pinning(live_config(&["f", "router"], ""), "keep");
    let mut twinpath = start(&net, &LIMITER, &config)?;
    let set = "set f.sources 192.0.2.2 paid_ns=0x7fffffffffffffff";
    let entry = table(&twinpath, set)?;
    let in_debt = net.udp(BACKENDS[0][0])?;
    let holds = || {
        net.udp(BACKENDS[1][0])?.echo(16)?;
        anyhow::ensure!(!in_debt.answers()?, "the plugin has lost its entry");
        Ok(())
    };
    let path = twinpath.file.beside("f.tpf");
    let old_files = [FIRST_LAYOUT, &of_other_headers(&LIMITER)];
    for old in old_files {
        install(&path, old);
        assert_fails(&twinpath.try_reload(&config)?, &[ANOTHER]);
        holds()?;
    }

    twinpath.stop(Signal::SIGTERM)?;
    let mut said = String::new();
    for old in old_files {
        install(&path, old);
        let refusal = twinpath.file.refused_by(net.host.command(PROGRAM))?;
        assert_fails(&refusal, &[ANOTHER]);
        holds()?;
        said = String::from_utf8(refusal.stderr)?;
    }
    follow(&said)?;
    twinpath.restart(&net.host)?;
    assert_eq!(table(&twinpath, "get f.sources 192.0.2.2")?, entry);
    holds()?;
    twinpath.wait_for_count("f.too_fast", 1)
}
