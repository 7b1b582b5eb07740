//! Reads a [journal](super::journal), tells a torn end from damage, and gets past the latter.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;

use anyhow::{Result, ensure};
use tracing::warn;

use super::journal::{FRAME, HEADER, MAGIC, PIECE, checksum};
use super::{Format, Store, if_found};

/// How far beyond a bad record the next good one is looked for. No record is longer.
const REACH: u64 = 16 << 20;
/// How many bytes all such searches in a file may read and sum, as each could take quadratic time.
const EFFORT: usize = 256 << 20;

/// The records of a journal, oldest first. They are read as they are asked for. Damaged ones are
/// left out; the first of those is logged, and a copy of the file is kept.
pub struct Records {
    /// The version that they were written in.
    pub version: u32,
    store: Store,
    format: Format,
    reader: BufReader<File>,
    /// Where the next record begins.
    pub(super) at: u64,
    pub(super) len: u64,
    /// The writer has said that a record is missing.
    lacking: bool,
    damaged: bool,
    ended: bool,
    effort: usize,
}

impl Records {
    pub(super) fn open(store: &Store, format: Format) -> Result<Option<Self>> {
        let Some(file) = if_found(File::open(store.path(format)))? else {
            return Ok(None);
        };
        let len = file.metadata()?.len();
        // A power cut can leave a file that was never synced without its content.
        if len == 0 {
            return Ok(None);
        }
        let mut reader = BufReader::with_capacity(PIECE, file);
        let mut magic = [0; MAGIC.len()];
        ensure!(len >= HEADER, "it is not a journal of twinpath");
        reader.read_exact(&mut magic)?;
        ensure!(&magic == MAGIC, "it is not a journal of twinpath");
        let version = number(&mut reader)?;
        format.check(version)?;
        Ok(Some(Self {
            version,
            store: store.clone(),
            format,
            lacking: number(&mut reader)? != 0,
            reader,
            at: HEADER,
            len,
            damaged: false,
            ended: false,
            effort: EFFORT,
        }))
    }

    /// Whether every record whose append was tried and returned is among them, as far as the file
    /// can tell. Ask after the last.
    pub fn is_complete(&self) -> bool {
        !self.lacking && !self.damaged
    }

    /// Whether some were written whole, and cannot be read. Ask after the last.
    pub fn is_damaged(&self) -> bool {
        self.damaged
    }

    /// For an owner who does not understand the last record.
    pub fn reject(&mut self) {
        self.report_damage();
    }

    fn read(&mut self) -> io::Result<Option<Vec<u8>>> {
        while let Some(room) = (self.len - self.at).checked_sub(FRAME) {
            let (len, sum) = (number(&mut self.reader)?, number(&mut self.reader)?);
            let fits = u64::from(len) <= room;
            if fits {
                let mut record = vec![0; len as usize];
                self.reader.read_exact(&mut record)?;
                if checksum(&record) == sum {
                    self.at += FRAME + u64::from(len);
                    return Ok(Some(record));
                }
            }
            let mut rest = vec![0; room.min(REACH) as usize];
            (self.reader.get_ref()).read_exact_at(&mut rest, self.at + FRAME)?;
            let next = self.search(&rest);
            // Else it is torn: the file ends within it, and not because its length is wrong.
            if fits || u64::from(len) > REACH || next.is_some() || checksum(&rest) == sum {
                self.report_damage();
            }
            let Some(next) = next else { break };
            self.at += FRAME + next as u64;
            self.reader.seek(SeekFrom::Start(self.at))?;
        }
        // Garbage can look the same, and so even this is not passed over in silence.
        if self.at < self.len && !self.damaged {
            warn!(
                "{} ends within a record, and its last {} bytes are ignored",
                self.store.path(self.format).display(),
                self.len - self.at
            );
        }
        Ok(None)
    }

    /// Where the first good record in `bytes` begins.
    fn search(&mut self, bytes: &[u8]) -> Option<usize> {
        self.effort = self.effort.checked_sub(bytes.len())?;
        for at in 0..bytes.len() {
            let mut rest = &bytes[at..];
            let (len, sum) = (number(&mut rest).ok()?, number(&mut rest).ok()?);
            if let Some(record) = rest.get(..len as usize) {
                self.effort = self.effort.checked_sub(record.len())?;
                if checksum(record) == sum {
                    return Some(at);
                }
            }
        }
        None
    }

    fn report_damage(&mut self) {
        if std::mem::replace(&mut self.damaged, true) {
            return;
        }
        let copy = match self.store.copy_aside(self.format) {
            Ok(aside) => format!("it is kept as {}", aside.display()),
            Err(cause) => format!("no copy of it can be kept: {cause}"),
        };
        warn!(
            "{} is damaged near byte {}, and what was there is lost; {copy}",
            self.store.path(self.format).display(),
            self.at
        );
    }
}

impl Iterator for Records {
    type Item = Vec<u8>;

    fn next(&mut self) -> Option<Vec<u8>> {
        if self.ended {
            return None;
        }
        let record = self.read().inspect_err(|_| self.report_damage());
        let record = record.ok().flatten();
        self.ended = record.is_none();
        record
    }
}

fn number(reader: &mut impl Read) -> io::Result<u32> {
    let mut bytes = [0; 4];
    reader.read_exact(&mut bytes)?;
    Ok(u32::from_le_bytes(bytes))
}
