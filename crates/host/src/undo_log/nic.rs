//! What steering does to a NIC, and how each thing is undone.

use std::io;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use tracing::info;
use twinpath_linux::ethtool::steering::{Nic, Stored};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    /// Its ntuple-filters was off.
    NtupleOn,
    /// The main RSS table.
    Table { found: Vec<u32>, ours: Vec<u32> },
    /// A further RSS table. Its number is known only once it is there.
    Context(u32),
    /// An ntuple rule that is about to be added, at this location or at one of the driver's choice.
    NewRule {
        location: Option<u32>,
        packets: Stored,
    },
    /// One that has been, as the driver then reported it.
    Rule {
        location: u32,
        stored: Option<Stored>,
    },
}

impl Change {
    /// Leaves alone what somebody else has changed since. An interface that has gone took its
    /// settings along.
    pub fn undo(&self, ifindex: u32) -> Result<()> {
        self.undo_on(&Nic::new(ifindex)?)
    }

    pub fn undo_on(&self, nic: &Nic) -> Result<()> {
        let Ok(name) = nic.name() else { return Ok(()) };
        let (what, outcome) = match self {
            Self::NtupleOn => ("restore ntuple-filters", restore_ntuple(nic, &name)),
            Self::Table { found, ours } => (
                "restore the RSS table",
                restore_table(nic, &name, found, ours),
            ),
            Self::Context(context) => ("delete an RSS context", delete_context(nic, *context)),
            Self::NewRule { location, packets } => (
                "delete an ntuple rule",
                delete_match(nic, *location, packets),
            ),
            Self::Rule { location, stored } if nic.rule(*location).ok() == *stored => {
                ("delete an ntuple rule", nic.delete(*location))
            }
            Self::Rule { .. } => return Ok(()),
        };
        outcome.with_context(|| format!("cannot {what} of {name}"))
    }
}

fn restore_ntuple(nic: &Nic, name: &str) -> io::Result<()> {
    if nic.rule_count()? > 0 {
        info!("left ntuple-filters of {name} on, as it has rules that are not twinpath's");
        return Ok(());
    }
    nic.set_ntuple(false)?;
    info!("restored ntuple-filters of {name} from on to off");
    Ok(())
}

fn restore_table(nic: &Nic, name: &str, found: &[u32], ours: &[u32]) -> io::Result<()> {
    if nic.table()? != ours {
        info!("left the RSS table of {name}, as something else has changed it");
        return Ok(());
    }
    // Linux does not tell whether a table is the default, which follows `ethtool -L`. One that
    // equals the default is taken to be it.
    let default = (0..nic.queues()?).cycle().take(found.len());
    match default.eq(found.iter().copied()) {
        true => nic.set_table(0, &[])?,
        false => nic.set_table(0, found)?,
    }
    info!("restored the RSS table of {name}");
    Ok(())
}

fn delete_context(nic: &Nic, context: u32) -> io::Result<()> {
    match nic.set_table(context, &[]) {
        Err(gone) if gone.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}

fn delete_match(nic: &Nic, location: Option<u32>, packets: &Stored) -> io::Result<()> {
    let mut used = nic.locations()?.used.into_iter();
    let found = used.find(|&at| {
        location.is_none_or(|location| location == at)
            && nic.rule(at).is_ok_and(|rule| rule.takes(packets))
    });
    found.map_or(Ok(()), |at| nic.delete(at))
}
