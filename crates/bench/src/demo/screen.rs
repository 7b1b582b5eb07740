//! A demo's text: 80 columns, and colour only on a terminal.

use std::env;
use std::fmt::Display;
use std::io::{self, IsTerminal, Write};

use anyhow::{Context, Result, ensure};
use twinpath_cli::table::grouped;
use twinpath_core::status::Engines;

use crate::harness::interrupt::Closed;

/// The values are ANSI's.
#[derive(Clone, Copy)]
pub enum Style {
    Bold = 1,
    Dim = 2,
    Red = 31,
    Green = 32,
    Magenta = 35,
    Cyan = 36,
}

/// One thing that a demo claims.
pub struct Check {
    pub claim: &'static str,
    pub holds: bool,
    /// The figures that decided it.
    pub evidence: String,
}

impl Check {
    pub fn both_engines(engines: &Engines) -> Self {
        let [kernel, user] = [engines.kernel, engines.user].map(|e| e.verdicts.forwarded);
        Self {
            claim: "both engines carried traffic",
            holds: kernel > 0 && user > 0,
            evidence: format!(
                "forwarded: kernel {}, user {}",
                grouped(kernel),
                grouped(user)
            ),
        }
    }
}

pub struct Screen {
    colour: bool,
}

impl Screen {
    pub fn new() -> Self {
        let refused = env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty())
            || env::var_os("TERM").is_some_and(|term| term == "dumb");
        Self {
            colour: io::stdout().is_terminal() && !refused,
        }
    }

    /// Pad `text` first: the escape sequences would count towards a width.
    pub fn paint(&self, style: Style, text: impl Display) -> String {
        match self.colour {
            true => format!("\x1b[{}m{text}\x1b[0m", style as u8),
            false => text.to_string(),
        }
    }

    pub fn say(&self, text: impl Display) -> Result<()> {
        writeln!(io::stdout(), "{text}").context(Closed)
    }

    /// Shows a file, indented and without its empty lines.
    pub fn quote(&self, text: &str) -> Result<()> {
        let mut lines = text.lines().filter(|line| !line.is_empty());
        lines.try_for_each(|line| self.say(format!("  {}", self.paint(Style::Dim, line))))
    }

    /// Shows every check, and fails unless all hold.
    pub fn verdict(&self, checks: &[Check]) -> Result<()> {
        let width = checks.iter().map(|c| c.claim.len()).max().unwrap_or(0);
        for check in checks {
            let mark = match check.holds {
                true => self.paint(Style::Green, "  ok"),
                false => self.paint(Style::Red, "FAIL"),
            };
            let evidence = self.paint(Style::Dim, &check.evidence);
            self.say(format!("{mark}  {:width$}  {evidence}", check.claim))?;
        }
        let failed = checks.iter().filter(|check| !check.holds).count();
        ensure!(failed == 0, "{failed} of {} checks failed", checks.len());
        Ok(())
    }
}
