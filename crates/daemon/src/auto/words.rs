//! The policy's reasons, as sentences.

use std::fmt;

use super::policy::{Choice, Figures, Why};

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::KernelWithSockets => write!(f, "`kernel` with open sockets"),
            _ => write!(f, "`{}`", self.placement()),
        }
    }
}

impl fmt::Display for Figures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.rate {
            ..0.5 => return write!(f, "no packets"),
            ..1e4 => write!(f, "{:.0}", self.rate),
            ..1e6 => write!(f, "{:.0}K", self.rate / 1e3),
            _ => write!(f, "{:.1}M", self.rate / 1e6),
        }?;
        let [dropped, through, local] = [self.dropped, self.through, self.local].map(|s| s * 100.0);
        write!(
            f,
            " packets/s: {dropped:.0}% dropped, {through:.0}% passing through, {local:.0}% local"
        )?;
        if self.cost > 0.0 {
            let (cores, mib) = (self.cost * self.rate, self.table_bytes / f64::from(1 << 20));
            write!(f, "; {cores:.2} cores, {mib:.1} MiB of tables in use")?;
        }
        Ok(())
    }
}

impl fmt::Display for Why {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Advised(finding, now) => write!(f, "{} ({now})", finding.words()),
            Self::Measured(veto, now) => write!(
                f,
                "{} was tried, and took {:.0} ns a packet against {:.0} before ({now})",
                veto.choice,
                veto.cost * 1e9,
                veto.before.cost * 1e9
            ),
        }
    }
}
