//! `twinpath detach`.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use twinpath_core::loading;
use twinpath_daemon::detach::{Detached, detach};

#[derive(clap::Args)]
pub struct Args {
    /// The instance [default: that of the configuration, or `default`]
    #[arg(long, value_parser = twinpath_cli::instance_name)]
    name: Option<String>,
    /// Its configuration, for `pin_dir` and `state_dir` [default: look in every bpffs]
    #[arg(short, long, value_name = "FILE")]
    config: Option<PathBuf>,
}

pub fn run(out: &mut impl Write, args: Args) -> Result<()> {
    let config = args.config.map(loading::load).transpose()?;
    let config = config.map(|loaded| loaded.config);
    let configured = config.as_ref().map(|it| it.name.as_str());
    let name = args.name.as_deref().or(configured).unwrap_or("default");
    ensure!(
        configured.is_none_or(|it| it == name),
        "the configuration is not that of `{name}`\nhelp: leave out `--name` or `-c`"
    );
    let _log = crate::log::start()?;
    let Detached {
        folder,
        interfaces,
        warnings,
    } = detach(name, config.as_ref())?;
    for warning in warnings {
        crate::complain(format!("warning: {warning}"));
    }
    match folder {
        Some(folder) => {
            let (folder, s) = (folder.display(), if interfaces == 1 { "" } else { "s" });
            writeln!(
                out,
                "detached `{name}` from {interfaces} interface{s}, and removed {folder}"
            )?;
        }
        None => writeln!(out, "`{name}` has nothing pinned")?,
    }
    Ok(())
}
