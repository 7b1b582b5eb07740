//! The undo log: an entry for each change to the host, stored before the change is made.
//!
//! Whatever changes the host also undoes that. The log is for when it cannot, as it was killed,
//! or must not, as the kernel engine is to go on. The next process then knows the originals.
//!
//! A process has one host and one instance, so the log is the process's.

pub mod nic;
pub mod settings;

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{fs, io};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tracing::warn;

use crate::store::{Format, Journal, Store};
use crate::{Mark, NamespaceId, ports};

/// Each record is a [`Record`] in JSON.
const FORMAT: Format = Format {
    file: "host-settings",
    version: 1,
};

static LOG: Mutex<Option<Log>> = Mutex::new(None);

/// A change to the host, with all that undoing it takes. It may never have been made.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    Setting(settings::Change),
    /// Of the interface with this index.
    Nic(u32, nic::Change),
    /// The first and the last of each range that was added.
    ReservedPorts(Vec<(u16, u16)>),
    /// The routes and rules that have this mark.
    Routes(Mark),
}

impl Change {
    /// Whether it stays while the kernel engine runs alone. The others serve the workers.
    fn lasts(&self) -> bool {
        match self {
            Self::Setting(change) => change.lasts(),
            // Turning it off and on again would reset some NICs.
            Self::Nic(_, change) => *change == nic::Change::NtupleOn,
            Self::ReservedPorts(_) | Self::Routes(_) => true,
        }
    }

    fn loosens(&self) -> bool {
        matches!(self, Self::Setting(change) if change.loosens())
    }

    fn undo(&self) -> Result<()> {
        match self {
            Self::Setting(change) => change.undo(),
            Self::Nic(ifindex, change) => change.undo(*ifindex),
            Self::ReservedPorts(ranges) => ports::give_back(ranges),
            Self::Routes(mark) => mark.retain(|_| false),
        }
    }
}

/// Where a change holds. Indices and settings mean nothing anywhere else.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Place {
    boot: String,
    /// The network namespace's cookie, which unlike its inode is never used again in a boot.
    namespace: u64,
}

impl Place {
    fn here() -> io::Result<Self> {
        let namespace = NamespaceId::current_cookie()?;
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
        let boot = boot.trim().into();
        Ok(Self { boot, namespace })
    }
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Record {
    Noted(u64, Place, Change),
    Struck(u64),
}

impl Record {
    fn bytes(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("a record has a form in JSON")
    }
}

struct Log {
    journal: Journal,
    here: Place,
    /// By number, which is their order.
    entries: BTreeMap<u64, (Place, Change)>,
    next: u64,
    /// The kernel engine is to outlive the process.
    keeping: bool,
}

fn log() -> MutexGuard<'static, Option<Log>> {
    LOG.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Log {
    fn read(store: &Store, here: Place) -> Self {
        let records = store.records(FORMAT).unwrap_or_else(|cause| {
            warn!("{cause:#}; the host settings that it lists are not restored");
            None
        });
        let mut log = Self {
            journal: store.journal(FORMAT, None),
            here,
            entries: BTreeMap::new(),
            next: 0,
            keeping: false,
        };
        let Some(records) = records else { return log };
        for record in records {
            match serde_json::from_slice(&record) {
                Ok(Record::Noted(number, place, change)) => {
                    log.entries.insert(number, (place, change));
                    log.next = log.next.max(number + 1);
                }
                Ok(Record::Struck(number)) => _ = log.entries.remove(&number),
                Err(cause) => warn!("a host setting is not restored: bad note: {cause}"),
            }
        }
        // Those of other namespaces wait for a process that is in them.
        (log.entries).retain(|_, (place, _)| place.boot == log.here.boot);
        log.rewrite();
        log
    }

    fn rewrite(&mut self) {
        if self.entries.is_empty() {
            return self.journal.clear();
        }
        let entries = self.entries.clone().into_iter();
        let records = entries.map(|(number, (place, change))| Record::Noted(number, place, change));
        self.journal.rewrite(records.map(|record| record.bytes()));
    }

    fn add(&mut self, change: Change) -> u64 {
        let (number, here) = (self.next, self.here.clone());
        self.next += 1;
        self.entries.insert(number, (here.clone(), change.clone()));
        (self.journal).append(&Record::Noted(number, here, change).bytes());
        number
    }

    fn strike(&mut self, number: u64) {
        self.entries.remove(&number);
        match self.entries.is_empty() {
            true => self.journal.clear(),
            false => _ = self.journal.append(&Record::Struck(number).bytes()),
        }
    }

    /// Those of this namespace, the last first.
    fn ours(&self) -> Vec<(u64, Change)> {
        let entries = self.entries.iter().rev();
        let ours = entries.filter(|(_, (place, _))| *place == self.here);
        ours.map(|(&number, (_, it))| (number, it.clone()))
            .collect()
    }

    /// An entry stays if undoing fails, for a process with more rights.
    fn undo(&mut self, which: impl Fn(&Change) -> bool) {
        for (number, change) in self.ours().into_iter().filter(|(_, it)| which(it)) {
            match change.undo() {
                Ok(()) => self.strike(number),
                Err(cause) => warn!("{cause:#}"),
            }
        }
    }
}

/// While it lives, the log is stored. Dropping it undoes what earlier processes have left, unless
/// the kernel engine is [kept](Self::keep). Drop it after all that changes the host.
pub struct UndoLog(());

impl UndoLog {
    /// Reads what earlier processes have left, and undoes the changes that served their workers.
    /// The others stay, also through a start that fails.
    pub fn open(store: &Store) -> Self {
        match Place::here() {
            Ok(here) => {
                let mut opened = Log::read(store, here);
                opened.undo(|change| !change.lasts());
                opened.keeping = !opened.ours().is_empty();
                *log() = Some(opened);
            }
            Err(cause) => warn!("host settings would not be restored after a crash: {cause}"),
        }
        Self(())
    }

    /// Says whether the kernel engine goes on after this process, with the settings that it needs.
    pub fn keep(&self, keeping: bool) {
        log().iter_mut().for_each(|log| log.keeping = keeping);
    }

    /// Restores the source checks that the log says were loosened. For when no program that needs
    /// that is left.
    pub fn end_loosening(&self) {
        log().iter_mut().for_each(|log| log.undo(Change::loosens));
    }

    /// For once a second.
    pub fn tend(&self) {
        if let Some(log) = log().as_mut().filter(|it| it.journal.wants_rewrite()) {
            log.rewrite();
        }
    }
}

impl Drop for UndoLog {
    fn drop(&mut self) {
        if let Some(mut log) = log().take() {
            if !log.keeping {
                log.undo(|_| true);
            }
            if !log.journal.is_complete() {
                log.rewrite();
            }
            if log.keeping && !log.journal.is_complete() && !log.ours().is_empty() {
                warn!(
                    "the host's original settings cannot be stored, so `twinpath detach` may not \
                     restore them; this log has each change"
                );
            }
        }
    }
}

/// The entry for one change. Dropping it says that the change is undone, or was never made.
#[derive(Debug)]
pub struct UndoEntry {
    /// `None` if no log is stored.
    number: Option<u64>,
    lasts: bool,
}

impl UndoEntry {
    /// For before the change.
    pub fn new(change: Change) -> Self {
        Self {
            lasts: change.lasts(),
            number: log().as_mut().map(|log| log.add(change)),
        }
    }

    /// Takes over an earlier process's entry for this change, if there is one.
    pub fn inherited(change: &Change) -> Option<Self> {
        let ours = log().as_ref()?.ours();
        let (number, _) = ours.into_iter().find(|(_, it)| it == change)?;
        Some(Self {
            number: Some(number),
            lasts: change.lasts(),
        })
    }

    /// Takes over the reserved ports that earlier processes have left.
    pub fn of_inherited_ports() -> Vec<(Self, Vec<(u16, u16)>)> {
        let ours = log().as_ref().map(Log::ours).unwrap_or_default();
        let ports = ours.into_iter().filter_map(|(number, change)| {
            let Change::ReservedPorts(ranges) = change else {
                return None;
            };
            let (number, lasts) = (Some(number), true);
            Some((Self { number, lasts }, ranges))
        });
        ports.collect()
    }

    /// For when its owner ends: calls `undo`, unless the change is to outlive the process.
    pub fn settle(mut self, undo: impl FnOnce()) {
        match self.lasts && log().as_ref().is_some_and(|log| log.keeping) {
            true => self.number = None,
            false => undo(),
        }
    }
}

impl Drop for UndoEntry {
    fn drop(&mut self) {
        if let Some((log, number)) = log().as_mut().zip(self.number) {
            log.strike(number);
        }
    }
}

#[cfg(test)]
mod tests;
