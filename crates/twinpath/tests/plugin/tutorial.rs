//! The tutorial's commands, as a reader pastes them.

use std::path::Path;
use std::process::Stdio;

use twinpath_lab::{Namespace, require_program, require_root};

use crate::fixture::{PROGRAM, Result};
use crate::folder::Folder;

const PAGE: &str = include_str!("../../../../docs/plugins.md");

#[test]
fn it_works_as_pasted() -> Result<()> {
    require_root!();
    for program in ["clang", "ip", "ping", "unshare"] {
        require_program!(program);
    }
    let mut sections = PAGE.split("\n## ");
    let tutorial = sections.find(|it| it.starts_with("Tutorial\n")).unwrap();
    let (_, example) = crate::limiter::SOURCE.split_once('\n').unwrap();
    assert!(
        tutorial.contains(example),
        "the tutorial's C is not the example's"
    );

    let blocks = tutorial.split("```sh\n").skip(1);
    let commands: String = blocks
        .map(|block| block.split("```").next().unwrap())
        .collect();
    let folder = Folder::new("");
    // With a /run of its own, the names of its namespaces and its instance meet nobody's.
    let start = "set -e; mount -t tmpfs none /run; trap 'kill $daemon 2> /dev/null || :' EXIT";
    folder.write("pasted", format!("{start}\n{commands}"));
    let programs = Path::new(PROGRAM).parent().unwrap().display();
    let namespace = Namespace::new()?;
    let mut shell = namespace.command("unshare");
    shell
        .args(["--mount", "bash", "pasted"])
        .current_dir(&folder.0)
        .stdin(Stdio::null());
    shell.env("PATH", format!("{programs}:{}", std::env::var("PATH")?));
    let said = crate::fixture::succeed(&mut shell)?;
    println!("{said}");
    for part in [
        "the verifier accepts it",
        "limiter.too_fast",
        "\n192.0.2.2 ",
        "active user",
        "20 packets transmitted, 20 received",
    ] {
        assert!(said.contains(part), "no {part:?}");
    }
    Ok(())
}
