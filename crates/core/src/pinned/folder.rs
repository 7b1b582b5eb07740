//! `PIN_DIR/twinpath/NAME`, as far as it is the same in every format: its lock, its marks and its
//! links. That is all that `detach` and `status` need.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use anyhow::{Context, Result, bail, ensure};
use nix::unistd::Uid;
use rustix::fs::{FlockOperation, flock};
use twinpath_datapath::kernel::remove_links;
use twinpath_datapath::pins::{self, Found};
use twinpath_linux::{NamespaceId, bpffs};

use super::bpffs::{CURE, Outlook, outlook};
use crate::config::check_name;

const PARENT: &str = "twinpath";
/// How many folders deep in a bpffs a `pin_dir` is found without being named.
const SEARCH_DEPTH: usize = 3;
/// A killed process has its lock until it has closed its sockets.
const DYING: Duration = Duration::from_secs(2);

/// A symbolic link, which is the only text that a bpffs holds.
#[derive(Clone, Copy)]
pub enum Mark {
    Format,
    Namespace,
    StateDir,
}

pub struct Folder {
    pin_dir: PathBuf,
    name: String,
    path: PathBuf,
}

impl fmt::Display for Folder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.path.display().fmt(f)
    }
}

impl Folder {
    pub fn of(pin_dir: &Path, name: &str) -> Self {
        Self {
            // A bpffs takes no name with a dot, and an instance none with a colon.
            path: pin_dir.join(PARENT).join(name.replace('.', ":")),
            pin_dir: pin_dir.into(),
            name: name.into(),
        }
    }

    /// Those of the instance `name` in every bpffs that this process sees.
    pub fn search(name: &str) -> Vec<Self> {
        Self::distinct(Self::places().iter().map(|place| Self::of(place, name)))
    }

    /// Likewise, those of all instances.
    pub fn all() -> Vec<Self> {
        Self::distinct(Self::places().iter().flat_map(|place| {
            let entries = fs::read_dir(place.join(PARENT)).into_iter().flatten();
            let names = entries.filter_map(|it| it.ok()?.file_name().into_string().ok());
            let names = names.map(|name| name.replace(':', "."));
            (names.filter(|name| check_name(name).is_ok())).map(move |name| Self::of(place, &name))
        }))
    }

    /// What may be a `pin_dir`.
    fn places() -> Vec<PathBuf> {
        let mut places: Vec<_> = bpffs::mount_points().collect();
        let mut level = places.clone();
        for _ in 0..SEARCH_DEPTH {
            let entries = level.iter().flat_map(fs::read_dir).flatten().flatten();
            let folders = entries.filter(|it| it.file_type().is_ok_and(|kind| kind.is_dir()));
            level = folders.map(|it| it.path()).collect();
            places.extend(level.clone());
        }
        // A service may be shown no more of the usual one than twinpath's folder.
        places.push("/sys/fs/bpf".into());
        places
    }

    /// Those that exist, once each.
    fn distinct(folders: impl Iterator<Item = Self>) -> Vec<Self> {
        let mut seen = BTreeSet::new();
        let is_new = |folder: &Self| {
            let found = folder.path.symlink_metadata();
            found.is_ok_and(|it| it.is_dir() && seen.insert((it.dev(), it.ino())))
        };
        folders.filter(is_new).collect()
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether it exists, on a bpffs.
    pub fn exists(&self) -> bool {
        bpffs::has(&self.path)
    }

    /// Makes it unless it exists, and locks it.
    pub fn make(&self) -> Result<File> {
        if let Outlook::Impossible(why) = outlook(&self.pin_dir, &self.name) {
            bail!("{why}\nhelp: {CURE}");
        }
        // An instance that stops removes its folder, and the one above if that is then empty.
        let mut tries = 0..10;
        let lock = loop {
            match fs::create_dir_all(&self.path).and_then(|()| self.lock()) {
                Err(error) if error.kind() == ErrorKind::NotFound && tries.next().is_some() => {}
                lock => break lock.with_context(|| format!("cannot use {self}"))?,
            }
        };
        let lock = lock.with_context(|| {
            format!(
                "{self} is in use by a running instance\nhelp: choose another `name` or `pin_dir`"
            )
        })?;
        // Anybody may write to a bpffs that was mounted without options.
        let owner = self.path.symlink_metadata()?.uid();
        ensure!(
            owner == Uid::effective().as_raw(),
            "{self} belongs to the user {owner}\nhelp: run as that user; or {}",
            super::remove(&self.name)
        );
        Ok(lock)
    }

    /// `None` if a process that is not dying has it. This also holds between containers, which
    /// cannot see one another's control sockets.
    pub fn lock(&self) -> io::Result<Option<File>> {
        self.lock_within(DYING)
    }

    /// Whether no process has it.
    pub fn is_left(&self) -> bool {
        matches!(self.lock_within(Duration::ZERO), Ok(Some(_)))
    }

    fn lock_within(&self, patience: Duration) -> io::Result<Option<File>> {
        let (file, start) = (File::open(&self.path)?, Instant::now());
        while flock(&file, FlockOperation::NonBlockingLockExclusive).is_err() {
            if start.elapsed() >= patience {
                return Ok(None);
            }
            thread::sleep(Duration::from_millis(5));
        }
        match file.metadata()?.nlink() {
            0 => Err(ErrorKind::NotFound.into()),
            _ => Ok(Some(file)),
        }
    }

    pub fn links(&self) -> Result<Vec<Found>> {
        Ok(pins::find_links(&self.path)?)
    }

    /// Takes its `links` off their interfaces, and empties it.
    pub fn clear(&self, links: Vec<Found>) -> Result<()> {
        remove_links(links)?;
        let remove = |entry: fs::DirEntry| match entry.file_type()?.is_dir() {
            true => fs::remove_dir_all(entry.path()),
            false => fs::remove_file(entry.path()),
        };
        fs::read_dir(&self.path)
            .and_then(|mut entries| entries.try_for_each(|entry| remove(entry?)))
            .with_context(|| format!("cannot empty {self}"))
    }

    fn path_of(&self, mark: Mark) -> PathBuf {
        self.path.join(match mark {
            Mark::Format => "format",
            Mark::Namespace => "namespace",
            Mark::StateDir => "state_dir",
        })
    }

    pub fn mark(&self, mark: Mark) -> Option<String> {
        let text = fs::read_link(self.path_of(mark)).ok()?;
        Some(text.to_string_lossy().into())
    }

    pub fn set_mark(&self, mark: Mark, text: impl AsRef<Path>) -> Result<()> {
        let draft = self.path.join("draft");
        let _ = fs::remove_file(&draft);
        symlink(text, &draft)
            .and_then(|()| fs::rename(&draft, self.path_of(mark)))
            .with_context(|| format!("cannot write to {self}"))
    }

    /// The one in which the instance last ran.
    pub fn namespace(&self) -> Option<NamespaceId> {
        NamespaceId::parse(&self.mark(Mark::Namespace)?)
    }
}
