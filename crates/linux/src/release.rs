//! The running kernel's version.

use std::fs;

use anyhow::{Context, Result};

/// As `uname -r` prints it.
pub struct Kernel(pub String);

impl Kernel {
    pub fn running() -> Result<Self> {
        const RELEASE: &str = "/proc/sys/kernel/osrelease";
        let release = fs::read_to_string(RELEASE).ok();
        let release = release.with_context(|| format!("cannot read {RELEASE}"))?;
        Ok(Self(release.trim().to_owned()))
    }

    pub fn is_at_least(&self, version: [u32; 2]) -> bool {
        let numbers = self.0.split(|c: char| !c.is_ascii_digit());
        numbers.map_while(|it| it.parse::<u32>().ok()).ge(version)
    }

    /// Whether it says what a driver can do with XDP. An older kernel must not be asked: for each
    /// question it would run `modprobe`, and wait.
    pub fn tells_xdp_features(&self) -> bool {
        self.is_at_least([6, 3])
    }
}
