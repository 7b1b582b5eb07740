//! A program that sets something up, and ends.

use std::io::{Seek, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, bail};

use super::{Site, installed, skip};

/// What `ip` and `nft` say, in English, of something that the kernel was built without.
const ABSENT: [&str; 3] = [
    "Unknown device type",
    "not supported",
    "No such file or directory",
];

pub struct Tool(PathBuf);

impl Tool {
    pub fn find(program: &str, package: &str) -> Result<Self> {
        installed(program, package).map(Self)
    }

    /// Runs it on the site. Spaces part `args`, and the kernel allows none in a port's name.
    pub fn run(&self, site: &Site, args: &str, input: &str) -> Result<()> {
        site.interrupt.check()?;
        let mut file = tempfile::tempfile()?;
        file.write_all(input.as_bytes())?;
        file.rewind()?;
        let mut command = site.command(&self.0)?;
        command.args(args.split(' ')).env("LC_ALL", "C").stdin(file);
        let name = self.0.display();
        let output = (command.output()).with_context(|| format!("cannot run {name}"))?;
        if !output.status.success() {
            let said = String::from_utf8_lossy(&output.stderr);
            let cause = said.lines().next().unwrap_or_default();
            bail!("{name} {args}: {cause} ({})", output.status);
        }
        Ok(())
    }

    /// Likewise, for a command that takes a `feature` of the kernel, and is skipped without it.
    pub fn run_if_kernel_has(
        &self,
        feature: &str,
        site: &Site,
        args: &str,
        input: &str,
    ) -> Result<()> {
        self.run(site, args, input).map_err(|error| {
            match ABSENT.iter().any(|it| error.to_string().contains(it)) {
                true => skip(format!("this kernel has no {feature}")),
                false => error,
            }
        })
    }
}
