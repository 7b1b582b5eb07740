//! The files that outlive an instance's process, under `STATE_DIR/NAME/`.
//!
//! A *document* is a small file of JSON that is replaced as a whole. A [`Journal`] grows by
//! records. Both carry a format version. A write that fails is logged once, is listed by
//! [`Store::faults`] until it has been made up for, and is no reason to stop anything.

mod journal;
mod records;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, ensure};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};
use tracing::{info, warn};

pub use self::journal::Journal;
pub use self::records::Records;

#[derive(Clone, Copy, Debug)]
pub struct Format {
    /// Its name in the instance's folder.
    pub file: &'static str,
    /// The version that is written, from 1. Files of a higher one are not read.
    pub version: u32,
}

impl Format {
    fn check(&self, version: u32) -> Result<()> {
        ensure!(
            (1..=self.version).contains(&version),
            "it has format version {version}, and this twinpath reads up to {}",
            self.version
        );
        Ok(())
    }
}

#[derive(Serialize, Deserialize)]
struct Document<T> {
    version: u32,
    content: T,
}

/// An instance's folder. It is there only while it has files. Clones share their faults.
#[derive(Clone)]
pub struct Store {
    folder: Arc<Path>,
    behind: Arc<Mutex<Behind>>,
}

/// By file.
#[derive(Default)]
struct Behind {
    causes: BTreeMap<&'static str, String>,
    /// What documents should hold; `None` for those that should be gone.
    documents: BTreeMap<&'static str, (Format, Option<Vec<u8>>)>,
}

impl Store {
    /// The folder of the instance `name`. Touches no file.
    pub fn new(state_dir: &Path, name: &str) -> Self {
        Self {
            folder: state_dir.join(name).into(),
            behind: Arc::default(),
        }
    }

    pub fn path(&self, format: Format) -> PathBuf {
        self.folder.join(format.file)
    }

    /// Reads a document; `None` if there is none. One that is damaged or of an unknown version is
    /// an error, and a later [`save`](Self::save) moves it aside.
    pub fn load<T: DeserializeOwned>(&self, format: Format) -> Result<Option<T>> {
        let path = self.path(format);
        let read = || {
            let Some(bytes) = if_found(fs::read(&path))? else {
                return Ok(None);
            };
            check_document(format, &bytes)?;
            anyhow::Ok(Some(serde_json::from_slice::<Document<T>>(&bytes)?.content))
        };
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    /// Replaces a document in one step that survives a power cut. Returns whether that succeeded.
    /// If not, the old one stays until [`retry`](Self::retry) gets through.
    pub fn save(&self, format: Format, content: &impl Serialize) -> bool {
        let version = format.version;
        match serde_json::to_vec_pretty(&Document { version, content }) {
            Ok(bytes) => self.settle(format, Some(bytes)),
            Err(cause) => self.note(format, Err(cause.into())),
        }
    }

    /// Removes a document, and returns whether it is gone. If not, that is retried too.
    pub fn remove(&self, format: Format) -> bool {
        self.settle(format, None)
    }

    /// Leaves an empty file for a document that has none. Most full disks have room for that.
    pub fn touch(&self, format: Format) {
        if !self.has(format) {
            let _ = (self.draft(format)).and_then(|it| fs::rename(&it.path, self.path(format)));
        }
    }

    /// Whether a file is known to be there, readable or not.
    pub fn has(&self, format: Format) -> bool {
        self.path(format).symlink_metadata().is_ok()
    }

    /// Whether it is among the [`faults`](Self::faults).
    pub fn is_behind(&self, format: Format) -> bool {
        self.behind().causes.contains_key(format.file)
    }

    /// Tries again for the documents that are behind. It is for once a second.
    pub fn retry(&self) {
        let documents = std::mem::take(&mut self.behind().documents);
        for (format, bytes) in documents.into_values() {
            self.settle(format, bytes);
        }
    }

    /// The paths of the files that are behind what the instance knows, each with the cause.
    pub fn faults(&self) -> BTreeMap<String, String> {
        let behind = self.behind();
        let path = |file| self.folder.join(file).display().to_string();
        let causes = behind.causes.iter();
        causes.map(|(file, it)| (path(file), it.clone())).collect()
    }

    fn behind(&self) -> MutexGuard<'_, Behind> {
        self.behind.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn settle(&self, format: Format, bytes: Option<Vec<u8>>) -> bool {
        let outcome = self.write_document(format, bytes.as_deref());
        match outcome {
            Ok(()) => self.behind().documents.remove(format.file),
            Err(_) => (self.behind().documents).insert(format.file, (format, bytes)),
        };
        self.note(format, outcome)
    }

    fn write_document(&self, format: Format, bytes: Option<&[u8]>) -> io::Result<()> {
        if let Some(old) = if_found(fs::read(self.path(format)))?.filter(|it| !it.is_empty()) {
            if let Err(cause) = check_document(format, &old) {
                self.move_aside(format, &cause)?;
            }
        }
        let Some(bytes) = bytes else {
            return self.unlink(format);
        };
        let mut draft = self.draft(format)?;
        draft.file.write_all(bytes)?;
        draft.file.write_all(b"\n")?;
        draft.file.sync_data()?;
        fs::rename(&draft.path, self.path(format))?;
        File::open(&self.folder)?.sync_all()
    }

    /// Logs a change between failing and succeeding, and returns whether `outcome` is a success.
    fn note(&self, format: Format, outcome: io::Result<()>) -> bool {
        let (path, causes) = (self.path(format), &mut self.behind().causes);
        match &outcome {
            Ok(()) if causes.remove(format.file).is_some() => {
                info!("{} is up to date again", path.display());
            }
            Err(cause) if causes.insert(format.file, cause.to_string()).is_none() => warn!(
                "cannot write {}: {cause}; the instance goes on and keeps trying, \
                 and a restart meanwhile forgets what the file lacks",
                path.display()
            ),
            _ => {}
        }
        outcome.is_ok()
    }

    /// An empty file that is to take the place of `format`'s.
    fn draft(&self, format: Format) -> io::Result<Draft> {
        // Keeps another thread from removing the folder while it is empty.
        let _folder = self.behind();
        if let Some(state_dir) = self.folder.parent() {
            fs::create_dir_all(state_dir)?;
        }
        (DirBuilder::new().mode(0o700).recursive(true)).create(&self.folder)?;
        let path = self.draft_path(format);
        if_found(fs::remove_file(&path))?;
        let mut options = OpenOptions::new();
        let file = (options.write(true).create_new(true).mode(0o600)).open(&path)?;
        Ok(Draft { file, path })
    }

    fn draft_path(&self, format: Format) -> PathBuf {
        self.folder.join(format!("{}.new", format.file))
    }

    fn unlink(&self, format: Format) -> io::Result<()> {
        for path in [self.draft_path(format), self.path(format)] {
            // On a read-only file system, removing what is not there fails too.
            if path.symlink_metadata().is_ok() {
                fs::remove_file(path)?;
            }
        }
        let _folder = self.behind();
        // It stays while it has other files.
        let _ = fs::remove_dir(&self.folder);
        Ok(())
    }

    /// Keeps a file that this version cannot read, under a name that no other has.
    fn move_aside(&self, format: Format, cause: &anyhow::Error) -> io::Result<()> {
        let path = self.path(format);
        let aside = self.aside(format, "unread")?;
        fs::rename(&path, &aside)?;
        warn!("{} is now {}: {cause:#}", path.display(), aside.display());
        Ok(())
    }

    /// Keeps a damaged file through its rewrite. A second name does that on a full disk too.
    fn copy_aside(&self, format: Format) -> io::Result<PathBuf> {
        let (path, aside) = (self.path(format), self.aside(format, "damaged")?);
        if !aside.exists() && fs::hard_link(&path, &aside).is_err() {
            fs::copy(&path, &aside)?;
        }
        Ok(aside)
    }

    /// The first `FILE.WHY-N` that is free, or is the file itself.
    fn aside(&self, format: Format, why: &str) -> io::Result<PathBuf> {
        let inode = |path: &Path| path.symlink_metadata().map(|it| it.ino());
        let own = inode(&self.path(format))?;
        let mut names = (1..).map(|n: u64| self.folder.join(format!("{}.{why}-{n}", format.file)));
        let found = names.find(|name| inode(name).ok().is_none_or(|it| it == own));
        Ok(found.ok_or(ErrorKind::AlreadyExists)?)
    }
}

/// Dropping it removes it, unless it has been renamed.
struct Draft {
    file: File,
    path: PathBuf,
}

impl Drop for Draft {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

fn check_document(format: Format, bytes: &[u8]) -> Result<()> {
    let document: Document<IgnoredAny> = serde_json::from_slice(bytes).context("it is damaged")?;
    format.check(document.version)
}

fn if_found<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(it) if matches!(it.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(None),
        outcome => outcome.map(Some),
    }
}
