//! A copy of each file that a configuration was loaded from.
//!
//! By the time of a reload the files hold the next configuration. The copies tell what a changed
//! file has lost, and can be stored, so that another process can load the same configuration.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fmt;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use tempfile::SpooledTempFile;
use twinpath_host::store::Journal;
use twinpath_rules::diagnostic::Diagnostic;
use twinpath_rules::load::Opened;

use super::shrunk::Measure;

/// A longer copy is in a temporary file without a name.
const IN_MEMORY_BYTES: usize = 4 << 20;
const RECORD_BYTES: u64 = 1 << 20;

struct Source {
    canonical_path: PathBuf,
    /// Or why there is no copy.
    content: Result<SpooledTempFile, String>,
    measure: Measure,
}

#[derive(Clone)]
struct Shared(Arc<Mutex<Source>>);

impl Shared {
    fn new(canonical_path: PathBuf) -> Self {
        Self(Arc::new(Mutex::new(Source {
            canonical_path,
            content: Ok(SpooledTempFile::new(IN_MEMORY_BYTES)),
            measure: Measure::default(),
        })))
    }

    fn lock(&self) -> MutexGuard<'_, Source> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn append(&self, bytes: &[u8]) {
        let mut source = self.lock();
        source.measure.add(bytes);
        if let Ok(Err(cause)) = source.content.as_mut().map(|it| it.write_all(bytes)) {
            source.content = Err(format!("cannot write a temporary file: {cause}"));
        }
    }

    fn reader(&self) -> Reader {
        Reader(self.clone(), 0)
    }
}

/// Reads a copy from an offset of its own.
struct Reader(Shared, u64);

impl Read for Reader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut source = self.0.lock();
        let content = (source.content.as_mut()).map_err(|it| io::Error::other(it.clone()))?;
        content.seek(SeekFrom::Start(self.1))?;
        content.read(buffer).inspect(|&it| self.1 += it as u64)
    }
}

/// Copies what is read.
struct Tee(Box<dyn Read>, Shared);

impl Read for Tee {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        self.1.append(&buffer[..length]);
        Ok(length)
    }
}

/// The first stored record. The files' bytes follow it, in this order.
#[derive(Serialize, Deserialize)]
struct Index {
    root: PathBuf,
    files: Vec<Entry>,
}

#[derive(Serialize, Deserialize)]
struct Entry {
    path: PathBuf,
    canonical_path: PathBuf,
    bytes: u64,
    rules: usize,
}

/// The copies, by absolute path. They are no part of what a configuration says, so all are equal.
#[derive(Clone, Default)]
pub struct Sources {
    root: PathBuf,
    files: BTreeMap<PathBuf, Shared>,
    /// They were all loaded from stored copies. In [`STORED`]: no other file may be read.
    pub restored: bool,
    /// Stored copies stand in for some files.
    pub substituted: bool,
}

impl PartialEq for Sources {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for Sources {}

impl fmt::Debug for Sources {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.files.keys()).finish()
    }
}

thread_local! {
    /// Of the load that is under way.
    static READ: RefCell<Sources> = RefCell::default();
    /// What it reads in the place of the files.
    static STORED: RefCell<Option<Sources>> = const { RefCell::new(None) };
    /// It takes every list for empty.
    static WITHOUT_LISTS: Cell<bool> = const { Cell::new(false) };
    /// What its files must not have shrunk from.
    static RUNNING: RefCell<Option<Sources>> = const { RefCell::new(None) };
}

fn key(path: &Path) -> PathBuf {
    std::path::absolute(path).unwrap_or(path.into())
}

/// For the beginning of a load.
pub fn begin(root: &Path) {
    READ.set(Sources {
        root: key(root),
        files: BTreeMap::new(),
        restored: STORED.with_borrow(|it| it.as_ref().is_some_and(|it| it.restored)),
        substituted: STORED.with_borrow(|it| it.as_ref().is_some_and(|it| !it.restored)),
    });
}

/// The stored copy of `path`, if the load is to take that.
pub fn stored(path: &Path) -> Option<io::Result<Opened>> {
    STORED.with_borrow(|stored| {
        let stored = stored.as_ref()?;
        let opened = stored.files.get(&key(path)).map(|copy| Opened {
            canonical_path: copy.lock().canonical_path.clone(),
            content: Box::new(copy.reader()),
        });
        (stored.restored || opened.is_some()).then(|| opened.ok_or(io::ErrorKind::NotFound.into()))
    })
}

/// What stands for the list at `path`, if the load is to read none.
pub fn blank(path: &Path) -> Option<Opened> {
    WITHOUT_LISTS.get().then(|| Opened {
        canonical_path: path.into(),
        content: Box::new(io::empty()),
    })
}

/// Runs `load`, which finds every list empty.
pub fn without_lists<T>(load: impl FnOnce() -> T) -> T {
    WITHOUT_LISTS.set(true);
    let loaded = load();
    WITHOUT_LISTS.set(false);
    loaded
}

fn new_copy(path: &Path, canonical_path: &Path) -> Shared {
    let copy = Shared::new(canonical_path.into());
    READ.with_borrow_mut(|read| read.files.insert(key(path), copy.clone()));
    copy
}

/// Has a copy kept of all that is read from the file at `path`.
pub fn copying(path: &Path, opened: Opened) -> Opened {
    let copy = new_copy(path, &opened.canonical_path);
    Opened {
        content: Box::new(Tee(opened.content, copy)),
        ..opened
    }
}

/// Keeps a copy of a file that is no text.
pub fn keep(path: &Path, bytes: &[u8]) {
    let copy = new_copy(path, path);
    copy.append(bytes);
    copy.lock().measure.forget_ending();
}

pub fn counted(path: &Path, rules: usize) {
    let copy = READ.with_borrow(|read| read.files.get(&key(path)).cloned());
    copy.inspect(|it| it.lock().measure.rules = rules);
}

/// For the end of a load.
pub fn finish() -> Result<Sources, Diagnostic> {
    let read = READ.take();
    let running = RUNNING.with_borrow(Clone::clone).unwrap_or_default();
    let shrunk = read.shrunk_from(&running).next().map(|(_, sign)| sign);
    shrunk.map_or(Ok(read), Err)
}

impl Sources {
    /// Runs `reload`, whose load fails if one of these files looks as if a download had failed.
    pub fn guarding<T>(&self, reload: impl FnOnce() -> T) -> T {
        RUNNING.set(Some(self.clone()));
        let result = reload();
        RUNNING.set(None);
        result
    }

    /// Has `journal` hold these copies. If one cannot be read, it is left empty. Its own failures
    /// are for it to tell.
    pub fn store(&self, journal: &mut Journal) -> Result<bool> {
        let mut failure = None;
        let records = (self.records()).map_while(|it| it.map_err(|it| failure = Some(it)).ok());
        let is_written = journal.rewrite(records);
        failure.map_or(Ok(is_written), |cause| {
            journal.clear();
            Err(cause)
        })
    }

    /// If a copy cannot be read, there is an error among them.
    fn records(&self) -> impl Iterator<Item = Result<Vec<u8>>> {
        let entries = self.files.iter().map(|(path, copy)| {
            let source = copy.lock();
            Entry {
                path: path.clone(),
                canonical_path: source.canonical_path.clone(),
                bytes: source.measure.bytes,
                rules: source.measure.rules,
            }
        });
        let index = serde_json::to_vec(&Index {
            root: self.root.clone(),
            files: entries.collect(),
        });
        let pieces = self.files.values().flat_map(|copy| {
            let (mut reader, bytes) = (copy.reader(), copy.lock().measure.bytes);
            (0..bytes.div_ceil(RECORD_BYTES)).map(move |_| {
                let mut piece = Vec::new();
                (reader.by_ref().take(RECORD_BYTES)).read_to_end(&mut piece)?;
                Ok(piece)
            })
        });
        [index.map_err(Into::into)].into_iter().chain(pieces)
    }

    /// The copies that gave `records`. A load of them opens none of their files.
    pub fn from_records(mut records: impl Iterator<Item = Vec<u8>>) -> Result<Self> {
        let index = records.next().context("it is empty")?;
        let Index { root, files } = serde_json::from_slice(&index)?;
        let mut stored = Self {
            root,
            restored: true,
            ..Self::default()
        };
        for entry in files {
            let copy = Shared::new(entry.canonical_path);
            let count = entry.bytes.div_ceil(RECORD_BYTES) as usize;
            (records.by_ref().take(count)).for_each(|piece| copy.append(&piece));
            ensure!(copy.lock().measure.bytes == entry.bytes, "it is cut short");
            copy.lock().measure.rules = entry.rules;
            stored.files.insert(entry.path, copy);
        }
        Ok(stored)
    }

    /// The copies in `old` of the files that look as if a download had failed since, and the signs of
    /// that. `None` if there are none.
    pub fn unshrunk(&self, old: &Self) -> Option<(Self, Vec<Diagnostic>)> {
        let (paths, signs): (Vec<_>, Vec<_>) = self.shrunk_from(old).unzip();
        let copies = paths
            .into_iter()
            .map(|it| (it.clone(), old.files[it].clone()));
        let substitutes = Self {
            root: self.root.clone(),
            files: copies.collect(),
            ..Self::default()
        };
        (!signs.is_empty()).then_some((substitutes, signs))
    }

    /// For a load of the file `root` as it is now, with these copies for the files that it names.
    pub fn beneath(mut self, root: &Path) -> Self {
        self.files
            .remove(&std::mem::replace(&mut self.root, key(root)));
        self.restored = false;
        self
    }

    /// Whether both are of one load.
    pub fn is(&self, other: &Self) -> bool {
        let roots = self.files.get(&self.root).zip(other.files.get(&other.root));
        roots.is_some_and(|(own, other)| Arc::ptr_eq(&own.0, &other.0))
    }

    /// Runs `load` on the root. It reads these copies in the place of their files.
    pub(crate) fn standing_in<T>(self, load: impl FnOnce(&Path) -> T) -> T {
        let root = self.root.clone();
        STORED.set(Some(self));
        let loaded = load(&root);
        STORED.set(None);
        loaded
    }

    /// The files that look as if a download had failed since `old`, each with the sign of it.
    fn shrunk_from<'a>(&'a self, old: &'a Self) -> impl Iterator<Item = (&'a PathBuf, Diagnostic)> {
        self.files.iter().filter_map(|(path, new)| {
            let old = old.files.get(path)?.lock();
            Some((path, new.lock().measure.check(path, &old.measure).err()?))
        })
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::config::Config;
    use crate::loading::{load, load_copies};

    fn restore(records: impl Iterator<Item = Vec<u8>>) -> Result<Config> {
        load_copies(Sources::from_records(records)?)
    }

    const MAIN: &str = "[[interface]]\nname = 'in0'\nchain = ['firewall']\n\
                        [firewall]\nrules = ['include list']\n";

    #[test]
    fn a_configuration_comes_back_without_its_files() -> Result<()> {
        crate::loading::lists::register();
        let folder = tempfile::tempdir()?;
        let comments = format!("#{:1000}\n", "").repeat(IN_MEMORY_BYTES / 1000);
        fs::write(folder.path().join("main.toml"), MAIN)?;
        fs::write(folder.path().join("list"), "include long\n192.0.2.2")?;
        fs::write(folder.path().join("long"), comments + "192.0.2.1\n")?;
        let config = load(folder.path().join("main.toml")).unwrap().config;
        drop(folder);
        let mut records = config.sources.records().collect::<Result<Vec<_>>>()?;
        let restored = restore(records.iter().cloned())?;
        assert_eq!(restored, config);
        assert!(restored.sources.restored && !config.sources.restored);

        records.remove(3);
        assert!(restore(records.into_iter()).is_err());
        Ok(())
    }

    /// These records are of version 1, and must be understood for ever.
    #[test]
    fn stored_copies_of_version_1_open() -> Result<()> {
        crate::loading::lists::register();
        let index = r#"{"root": "/nowhere/main.toml", "files": [
            {"path": "/nowhere/list", "canonical_path": "/nowhere/list", "bytes": 4, "rules": 1},
            {"path": "/nowhere/main.toml", "canonical_path": "/nowhere/main.toml", "bytes": 84, "rules": 0}]}"#;
        let config = restore([index, "drop", MAIN].map(Vec::from).into_iter())?;
        assert_eq!(config.interfaces[0].name, "in0");
        Ok(())
    }
}
