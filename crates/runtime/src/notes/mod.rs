//! A note of each change to the host, stored before the change is made.
//!
//! Whatever changes the host also undoes that. The notes are for when it cannot, as it was killed,
//! or must not, as the kernel engine is to go on. The next process then knows the originals.
//!
//! A process has one host and one instance, so the notes are the process's.

use std::collections::BTreeMap;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixDatagram;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{fs, io};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tracing::warn;

use crate::store::{Format, Journal, Store};
use crate::{host, nat, steering};

/// Each record is a [`Record`] in JSON.
const FORMAT: Format = Format {
    file: "host-settings",
    version: 1,
};

static BOOK: Mutex<Option<Book>> = Mutex::new(None);

/// A change to the host, with all that undoing it takes. It may never have been made.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Change {
    Setting(host::Change),
    /// Of the interface with this index.
    Nic(u32, steering::Change),
    /// The first and the last of each range that was added.
    ReservedPorts(Vec<(u16, u16)>),
    /// The routes and rules that have this mark.
    Routes(host::Mark),
}

impl Change {
    /// Whether it stays while the kernel engine runs alone. The others serve the workers.
    fn lasts(&self) -> bool {
        match self {
            Self::Setting(change) => change.lasts(),
            // Turning it off and on again would reset some NICs.
            Self::Nic(_, change) => *change == steering::Change::NtupleOn,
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
            Self::ReservedPorts(ranges) => nat::give_back(ranges),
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
        let socket = UnixDatagram::unbound()?;
        let (fd, mut namespace) = (socket.as_raw_fd(), 0u64);
        let (value, mut size) = ((&raw mut namespace).cast(), size_of::<u64>() as u32);
        let (level, name) = (libc::SOL_SOCKET, libc::SO_NETNS_COOKIE);
        // SAFETY: the kernel writes `size` bytes at most to `value`, which is `namespace`.
        nix::Error::result(unsafe { libc::getsockopt(fd, level, name, value, &mut size) })?;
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

struct Book {
    journal: Journal,
    here: Place,
    /// By number, which is their order.
    notes: BTreeMap<u64, (Place, Change)>,
    next: u64,
    /// The kernel engine is to outlive the process.
    keeping: bool,
}

fn book() -> MutexGuard<'static, Option<Book>> {
    BOOK.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Book {
    fn read(store: &Store, here: Place) -> Self {
        let records = store.records(FORMAT).unwrap_or_else(|cause| {
            warn!("{cause:#}; the host settings that it lists are not restored");
            None
        });
        let mut book = Self {
            journal: store.journal(FORMAT, None),
            here,
            notes: BTreeMap::new(),
            next: 0,
            keeping: false,
        };
        let Some(records) = records else { return book };
        for record in records {
            match serde_json::from_slice(&record) {
                Ok(Record::Noted(number, place, change)) => {
                    book.notes.insert(number, (place, change));
                    book.next = book.next.max(number + 1);
                }
                Ok(Record::Struck(number)) => _ = book.notes.remove(&number),
                Err(cause) => warn!("a host setting is not restored: bad note: {cause}"),
            }
        }
        // Those of other namespaces wait for a process that is in them.
        (book.notes).retain(|_, (place, _)| place.boot == book.here.boot);
        book.rewrite();
        book
    }

    fn rewrite(&mut self) {
        if self.notes.is_empty() {
            return self.journal.clear();
        }
        let notes = self.notes.clone().into_iter();
        let records = notes.map(|(number, (place, change))| Record::Noted(number, place, change));
        self.journal.rewrite(records.map(|record| record.bytes()));
    }

    fn add(&mut self, change: Change) -> u64 {
        let (number, here) = (self.next, self.here.clone());
        self.next += 1;
        self.notes.insert(number, (here.clone(), change.clone()));
        (self.journal).append(&Record::Noted(number, here, change).bytes());
        number
    }

    fn strike(&mut self, number: u64) {
        self.notes.remove(&number);
        match self.notes.is_empty() {
            true => self.journal.clear(),
            false => _ = self.journal.append(&Record::Struck(number).bytes()),
        }
    }

    /// Those of this namespace, the last first.
    fn ours(&self) -> Vec<(u64, Change)> {
        let notes = self.notes.iter().rev();
        let ours = notes.filter(|(_, (place, _))| *place == self.here);
        ours.map(|(&number, (_, it))| (number, it.clone()))
            .collect()
    }

    /// A note stays if undoing fails, for a process with more rights.
    fn undo(&mut self, which: impl Fn(&Change) -> bool) {
        for (number, change) in self.ours().into_iter().filter(|(_, it)| which(it)) {
            match change.undo() {
                Ok(()) => self.strike(number),
                Err(cause) => warn!("{cause:#}"),
            }
        }
    }
}

/// While it lives, notes are stored. Dropping it undoes what earlier processes have left, unless
/// the kernel engine is [kept](Self::keep). Drop it after all that changes the host.
pub(crate) struct Notes(());

impl Notes {
    /// Reads what earlier processes have left, and undoes the changes that served their workers.
    /// The others stay, also through a start that fails.
    pub fn open(store: &Store) -> Self {
        match Place::here() {
            Ok(here) => {
                let mut opened = Book::read(store, here);
                opened.undo(|change| !change.lasts());
                opened.keeping = !opened.ours().is_empty();
                *book() = Some(opened);
            }
            Err(cause) => warn!("host settings would not be restored after a crash: {cause}"),
        }
        Self(())
    }

    /// Says whether the kernel engine goes on after this process, with the settings that it needs.
    pub fn keep(&self, keeping: bool) {
        book().iter_mut().for_each(|book| book.keeping = keeping);
    }

    /// Restores the source checks that the notes say were loosened. For when no program that needs
    /// that is left.
    pub fn end_loosening(&self) {
        book()
            .iter_mut()
            .for_each(|book| book.undo(Change::loosens));
    }

    /// For once a second.
    pub fn tend(&self) {
        if let Some(book) = book().as_mut().filter(|it| it.journal.wants_rewrite()) {
            book.rewrite();
        }
    }
}

impl Drop for Notes {
    fn drop(&mut self) {
        if let Some(mut book) = book().take() {
            if !book.keeping {
                book.undo(|_| true);
            }
            if !book.journal.is_complete() {
                book.rewrite();
            }
            if book.keeping && !book.journal.is_complete() && !book.ours().is_empty() {
                warn!(
                    "the host's original settings cannot be stored, so `twinpath detach` may not \
                     restore them; this log has each change"
                );
            }
        }
    }
}

/// The note of one change. Dropping it says that the change is undone, or was never made.
#[derive(Debug)]
pub(crate) struct Note {
    /// `None` if no notes are stored.
    number: Option<u64>,
    lasts: bool,
}

impl Note {
    /// For before the change.
    pub fn new(change: Change) -> Self {
        Self {
            lasts: change.lasts(),
            number: book().as_mut().map(|book| book.add(change)),
        }
    }

    /// Takes over an earlier process's note of this change, if there is one.
    pub fn inherited(change: &Change) -> Option<Self> {
        let ours = book().as_ref()?.ours();
        let (number, _) = ours.into_iter().find(|(_, it)| it == change)?;
        Some(Self {
            number: Some(number),
            lasts: change.lasts(),
        })
    }

    /// Takes over the reserved ports that earlier processes have left.
    pub fn of_inherited_ports() -> Vec<(Self, Vec<(u16, u16)>)> {
        let ours = book().as_ref().map(Book::ours).unwrap_or_default();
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
        match self.lasts && book().as_ref().is_some_and(|book| book.keeping) {
            true => self.number = None,
            false => undo(),
        }
    }
}

impl Drop for Note {
    fn drop(&mut self) {
        if let Some((book, number)) = book().as_mut().zip(self.number) {
            book.strike(number);
        }
    }
}

#[cfg(test)]
mod tests;
