//! `twinpath doctor`.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use twinpath_cli::table::Table;
use twinpath_daemon::doctor::{self, Finding, Level};

#[derive(clap::Args)]
pub struct Args {
    /// [default: every Ethernet interface]
    interface: Option<String>,
    /// The `pin_dir` to check
    #[arg(long, value_name = "DIR", default_value = "/sys/fs/bpf")]
    pin_dir: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(out: &mut impl Write, args: &Args) -> Result<()> {
    let report = doctor::examine(args.interface.as_deref(), &args.pin_dir)?;
    if args.json {
        crate::print_json(out, &report)?;
    } else {
        write!(out, "{}", table("host", &report.host))?;
        for it in &report.interfaces {
            let driver = it.driver.as_deref().unwrap_or("unknown driver");
            let title = format!("{} ({driver})", it.name.escape_debug());
            write!(out, "\n{}", table(&title, &it.findings))?;
        }
    }
    // An interface that nobody asked about may never be meant for twinpath.
    let asked = (report.interfaces.iter()).filter(|_| args.interface.is_some());
    let findings = report.host.iter().chain(asked.flat_map(|it| &it.findings));
    let problems = findings.filter(|finding| finding.level == Level::Problem);
    let problems: Vec<_> = problems.map(|finding| finding.check).collect();
    ensure!(
        problems.is_empty(),
        "an instance cannot run here: see {}",
        problems.join(", ")
    );
    Ok(())
}

fn table(title: &str, findings: &[Finding]) -> Table<3> {
    let mut table = Table::new([title, "", ""]);
    for finding in findings {
        let level = match finding.level {
            Level::Ok => "ok",
            Level::Note => "note",
            Level::Warning => "WARNING",
            Level::Problem => "PROBLEM",
            Level::Unknown => "unknown",
        };
        table.row([&format!("  {}", finding.check), &level, &finding.found]);
        if let Some(cure) = &finding.cure {
            table.row([&"", &"", &format!("help: {cure}")]);
        }
    }
    table
}
