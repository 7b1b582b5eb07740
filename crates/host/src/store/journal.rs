//! A file that grows by checksummed records, and is rewritten from memory now and then.
//!
//! ```text
//! header   "twinpath" | version (4) | 1 if a record is known to be missing, else 0 (4)
//! record   length (4) | CRC-32 of the length and the content (4) | content
//! ```
//!
//! Numbers are little-endian. A process that is killed can leave half a record at the end, and
//! nothing worse.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::fs::{CWD, RenameFlags, renameat_with};

use super::{Draft, Format, Records, Store};

pub(super) const MAGIC: &[u8; 8] = b"twinpath";
pub(super) const HEADER: u64 = 16;
const MISSING_AT: u64 = 12;
pub(super) const FRAME: u64 = 8;
/// A journal that has grown by less is not worth rewriting.
const SLACK: u64 = 256 << 10;
/// A journal is read and rewritten in pieces of this size.
pub(super) const PIECE: usize = 64 << 10;
/// The rest after a failure doubles from the first to the second.
const RESTS: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(16)];

/// The writing end of a journal.
///
/// Its owner has in memory all that the records say. Whenever [`wants_rewrite`] holds, it writes
/// that anew: at once by [`rewrite`], or bit by bit from [`begin_rewrite`] on.
///
/// [`wants_rewrite`]: Self::wants_rewrite
/// [`rewrite`]: Self::rewrite
/// [`begin_rewrite`]: Self::begin_rewrite
pub struct Journal {
    store: Store,
    format: Format,
    state: State,
    /// The length at which a rewrite pays.
    limit: u64,
    rewrite: Option<Rewrite>,
    /// After a failure: when to try again, and how long that rest is.
    rest: Option<(Instant, Duration)>,
}

enum State {
    /// The first record makes the file.
    Absent,
    Open {
        file: File,
        len: u64,
    },
    /// The file lacks records, and takes none until it has been rewritten.
    Behind,
}

struct Rewrite {
    draft: Draft,
    len: u64,
    unwritten: Vec<u8>,
}

impl Rewrite {
    fn flush(&mut self) -> io::Result<()> {
        self.draft.file.write_all_at(&self.unwritten, self.len)?;
        self.len += self.unwritten.len() as u64;
        self.unwritten.clear();
        Ok(())
    }
}

impl Store {
    /// Reads a journal; `None` if there is none. A file that is no journal or of an unknown
    /// version is an error, and a later write moves it aside.
    pub fn records(&self, format: Format) -> Result<Option<Records>> {
        Records::open(self, format)
            .with_context(|| format!("cannot read {}", self.path(format).display()))
    }

    /// Opens a journal for writing. It goes on after `records`, or without them begins afresh
    /// with the first write.
    pub fn journal(&self, format: Format, records: Option<Records>) -> Journal {
        let mut journal = Journal {
            store: self.clone(),
            format,
            state: State::Absent,
            limit: SLACK,
            rewrite: None,
            rest: None,
        };
        if let Some(mut records) = records {
            records.by_ref().for_each(drop);
            let reopen = |len| {
                let file = OpenOptions::new().write(true).open(self.path(format))?;
                file.set_len(len).map(|()| State::Open { file, len })
            };
            journal.state = State::Behind;
            if records.is_complete() && records.version == format.version {
                match reopen(records.at) {
                    Ok(state) => journal.state = state,
                    Err(cause) => journal.fail(cause),
                }
            }
        }
        journal
    }
}

impl Journal {
    /// Adds a record that survives the process, though not a power cut before [`Self::sync`].
    /// Returns whether the journal is complete with it.
    pub fn append(&mut self, record: &[u8]) -> bool {
        if matches!(self.state, State::Absent) && self.rewrite.is_none() {
            return self.rewrite([record]);
        }
        self.copy(record);
        let State::Open { file, len } = &mut self.state else {
            return false;
        };
        let mut framed = Vec::with_capacity(FRAME as usize + record.len());
        frame(&mut framed, record);
        if let Err(cause) = file.write_all_at(&framed, *len) {
            // Writing in place takes no new block.
            let _ = file.write_all_at(&[1], MISSING_AT);
            self.state = State::Behind;
            self.fail(cause);
            return false;
        }
        *len += framed.len() as u64;
        true
    }

    /// Waits until the records so far are on the disk.
    pub fn sync(&mut self) {
        if let State::Open { file, .. } = &self.state {
            let folder = File::open(&self.store.folder);
            if let Err(cause) = file.sync_data().and_then(|()| folder?.sync_all()) {
                self.state = State::Behind;
                self.fail(cause);
            }
        }
    }

    /// Whether the file has every record.
    pub fn is_complete(&self) -> bool {
        !matches!(self.state, State::Behind)
    }

    /// Whether it lacks records, or has doubled since its last rewrite, and a try is due.
    pub fn wants_rewrite(&self) -> bool {
        let needed = match self.state {
            State::Absent => false,
            State::Open { len, .. } => len > self.limit,
            State::Behind => true,
        };
        needed && !self.is_rewriting() && self.rest.is_none_or(|(end, _)| Instant::now() >= end)
    }

    /// Replaces all records in one step that survives a power cut. Returns whether that succeeded.
    pub fn rewrite(&mut self, records: impl IntoIterator<Item = impl AsRef<[u8]>>) -> bool {
        self.begin_rewrite();
        for record in records {
            self.copy(record.as_ref());
        }
        self.write_draft(|it| it.flush().and_then(|()| it.draft.file.sync_data()));
        let finished = self.finish_rewrite();
        self.sync();
        finished
    }

    /// Begins a new file. Until it is finished, appended records go to both.
    pub fn begin_rewrite(&mut self) {
        self.rewrite = None;
        let mut unwritten = MAGIC.to_vec();
        unwritten.extend([self.format.version, 0].map(u32::to_le_bytes).concat());
        match self.store.draft(self.format) {
            Ok(draft) => {
                self.rewrite = Some(Rewrite {
                    draft,
                    len: 0,
                    unwritten,
                });
            }
            Err(cause) => self.fail(cause),
        }
    }

    /// Whether a rewrite has begun, and has neither finished nor failed.
    pub fn is_rewriting(&self) -> bool {
        self.rewrite.is_some()
    }

    /// Adds a record to the new file alone.
    pub fn copy(&mut self, record: &[u8]) {
        self.write_draft(|it| {
            frame(&mut it.unwritten, record);
            match it.unwritten.len() {
                PIECE.. => it.flush(),
                _ => Ok(()),
            }
        });
    }

    /// Puts the new file in the place of the old, without waiting for the disk. Returns whether
    /// the whole rewrite succeeded.
    pub fn finish_rewrite(&mut self) -> bool {
        let Some(mut rewrite) = self.rewrite.take() else {
            return false;
        };
        let mut install = || {
            rewrite.flush()?;
            let file = rewrite.draft.file.try_clone()?;
            self.spare_unknown()?;
            let path = self.store.path(self.format);
            let old = File::open(&path).ok();
            replace(&path, &rewrite.draft.path).map(|()| (file, old))
        };
        match install() {
            Ok((file, old)) => {
                let len = rewrite.len;
                self.state = State::Open { file, len };
                drop(rewrite);
                close_aside(old);
                (self.limit, self.rest) = (2 * len + SLACK, None);
                self.store.note(self.format, Ok(()))
            }
            Err(cause) => {
                self.fail(cause);
                false
            }
        }
    }

    /// For an owner to whom a part of the records is of no use: gives their room to the rewrite.
    pub fn free_if_incomplete(&self) {
        let incomplete = |records: &Records| !records.is_complete() && records.len > HEADER;
        let records = Records::open(&self.store, self.format).ok().flatten();
        if records.as_ref().is_some_and(incomplete) {
            let file = OpenOptions::new()
                .write(true)
                .open(self.store.path(self.format));
            let _ = file.and_then(|file| file.set_len(HEADER));
        }
    }

    /// Removes the file. The next record begins a new one.
    pub fn clear(&mut self) {
        self.rewrite = None;
        match (self.spare_unknown()).and_then(|()| self.store.unlink(self.format)) {
            Ok(()) => {
                (self.state, self.limit, self.rest) = (State::Absent, SLACK, None);
                self.store.note(self.format, Ok(()));
            }
            Err(cause) => {
                self.state = State::Behind;
                self.fail(cause);
            }
        }
    }

    fn write_draft(&mut self, write: impl FnOnce(&mut Rewrite) -> io::Result<()>) {
        if let Some(Err(cause)) = self.rewrite.as_mut().map(write) {
            self.fail(cause);
        }
    }

    fn spare_unknown(&self) -> io::Result<()> {
        match Records::open(&self.store, self.format) {
            Ok(_) => Ok(()),
            Err(cause) => self.store.move_aside(self.format, &cause),
        }
    }

    /// Gives up any rewrite. An open file is still complete, and so no fault.
    fn fail(&mut self, cause: io::Error) {
        self.rewrite = None;
        let rest = (self.rest).map_or(RESTS[0], |(_, last)| (2 * last).min(RESTS[1]));
        self.rest = Some((Instant::now() + rest, rest));
        if !matches!(self.state, State::Open { .. }) {
            self.state = State::Behind;
            self.store.note(self.format, Err(cause));
        }
    }
}

/// Renaming over a file has ext4 begin to write the new one out. Exchanging them does not, and
/// leaves the old one for the draft to remove.
fn replace(path: &Path, draft: &Path) -> io::Result<()> {
    renameat_with(CWD, draft, CWD, path, RenameFlags::EXCHANGE).or_else(|_| fs::rename(draft, path))
}

/// The last close of a removed file frees its pages, which for a large one takes long.
fn close_aside(file: Option<File>) {
    let is_large = |file: &File| file.metadata().is_ok_and(|it| it.len() > 4 * SLACK);
    if let Some(file) = file.filter(is_large) {
        let _ = thread::Builder::new().spawn(move || drop(file));
    }
}

fn frame(out: &mut Vec<u8>, record: &[u8]) {
    out.extend((record.len() as u32).to_le_bytes());
    out.extend(checksum(record).to_le_bytes());
    out.extend_from_slice(record);
}

/// With the length in it, a run of zeros is no record.
pub(super) fn checksum(record: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&(record.len() as u32).to_le_bytes());
    hasher.update(record);
    hasher.finalize()
}
