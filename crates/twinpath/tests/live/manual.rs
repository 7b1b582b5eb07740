//! The manual pages and the completions.

use std::fs;
use std::process::Command;

use tempfile::TempDir;

use crate::fixture::*;

#[test]
fn pages_name_the_values_of_options_and_the_environment() -> Result<()> {
    let folder = TempDir::new()?;
    succeed(Command::new(PROGRAM).arg("manual").arg(folder.path()))?;
    let plain = |name| {
        let page = fs::read_to_string(folder.path().join(name))?;
        let markup = [r"\fB", r"\fI", r"\fR", r"\"];
        anyhow::Ok(markup.iter().fold(page, |page, it| page.replace(it, "")))
    };
    let add = plain("twinpath-rule-add.8")?;
    for option in ["[--for DURATION]", "[--name NAME]", "[--json]"] {
        assert!(add.contains(option), "{add}");
    }
    assert!(plain("twinpath-run.8")?.contains("-c|--config FILE"));
    assert!(plain("twinpath.8")?.contains("TWINPATH_SYSCTL_DIR"));
    Ok(())
}

#[test]
fn bash_completes_a_placement() -> Result<()> {
    let script = r#"eval "$("$0" completions bash)"
        COMP_WORDS=(twinpath placement set hy) COMP_CWORD=3
        _twinpath twinpath hy set; echo "${COMPREPLY[@]}""#;
    let offered = succeed(Command::new("bash").args(["-c", script, PROGRAM]))?;
    assert_eq!(offered, "hybrid\n");
    Ok(())
}
