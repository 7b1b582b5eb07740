//! Tells when the configuration's files have changed, and are whole again.
//!
//! It compares what each path leads to, which covers renames, swapped symbolic links and network
//! file systems alike. Inotify only says which files a writer has yet to close.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use inotify::{EventMask, Inotify, WatchDescriptor, WatchMask};
use tracing::{info, warn};

use super::inputs::Inputs;

const BETWEEN_LOOKS: Duration = Duration::from_millis(250);
/// For how long no file must have changed.
const REST: Duration = Duration::from_secs(1);
/// The same while one is open for writing. Some programs never close theirs.
const REST_WHILE_OPEN: Duration = Duration::from_secs(60);

/// Watches the files of one configuration.
pub struct Watcher {
    /// As the last load found them, even if it failed: a bad file is tried once.
    tried: Inputs,
    /// As of the last look.
    seen: Inputs,
    seen_since: Instant,
    next_look: Instant,
    /// The log has said that a writer is waited for.
    told: bool,
    writers: Option<Writers>,
}

impl Watcher {
    /// Runs `load`. If `wanted`, it also watches the files that [a load](crate::loading::load) reads in it.
    pub fn of<T>(wanted: bool, load: impl FnOnce() -> T) -> (T, Option<Self>) {
        if !wanted {
            return (load(), None);
        }
        let (result, tried) = Inputs::default().noting(load);
        let watcher = Self {
            seen: tried.clone(),
            tried,
            seen_since: Instant::now(),
            next_look: Instant::now(),
            told: false,
            writers: None,
        };
        (result, Some(watcher))
    }

    /// For before the first [`Self::tend`].
    pub fn start(&mut self) {
        self.writers = Writers::new(&self.tried)
            .inspect_err(|cause| {
                warn!("a file may be reloaded before its writer is done, as inotify fails: {cause}")
            })
            .ok();
    }

    /// Takes the files as they are now for tried.
    pub fn pass_over(&mut self) {
        self.tried = self.tried.now();
        self.seen = self.tried.clone();
    }

    /// Calls `reload` if that is due, which gives the files that it has read. For several times a
    /// second.
    pub fn tend(&mut self, reload: impl FnOnce(&Inputs) -> Inputs) {
        if Instant::now() < self.next_look {
            return;
        }
        let now = self.tried.now();
        self.next_look = Instant::now() + BETWEEN_LOOKS;
        self.writers.iter_mut().for_each(Writers::follow);
        if now != self.seen {
            (self.seen, self.seen_since) = (now, Instant::now());
        }
        let rested = self.seen_since.elapsed();
        let Some(changed) = (self.tried.first_change(&self.seen)).filter(|_| rested >= REST) else {
            return;
        };
        let is_open = |path: &&Path| self.writers.as_ref().is_some_and(|it| it.have(path));
        if let Some(open) = (self.seen.paths().find(is_open)).filter(|_| rested < REST_WHILE_OPEN) {
            if !std::mem::replace(&mut self.told, true) {
                info!("{open:?} is being written; the reload waits for it");
            }
            return;
        }
        info!("{changed:?} has changed");
        self.tried = reload(&self.seen);
        if self.tried.paths().next().is_none() {
            // The reload was refused before it read anything.
            self.tried = self.seen.clone();
        }
        self.told = false;
        if let Some(writers) = &mut self.writers {
            writers.cover(&self.tried);
        }
    }
}

/// The files that have been made or written to, and not closed since.
struct Writers {
    inotify: Inotify,
    folders: HashMap<WatchDescriptor, PathBuf>,
    open: HashSet<PathBuf>,
}

impl Writers {
    fn new(inputs: &Inputs) -> std::io::Result<Self> {
        let mut writers = Self {
            inotify: Inotify::init()?,
            folders: HashMap::new(),
            open: HashSet::new(),
        };
        writers.cover(inputs);
        Ok(writers)
    }

    /// Watches folders and not files, so that a file is followed from its making on.
    fn cover(&mut self, inputs: &Inputs) {
        let folders: HashSet<_> = (inputs.paths())
            .filter_map(|path| {
                let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path));
                fs::canonicalize(path.ok()?.parent()?).ok()
            })
            .collect();
        let mask = WatchMask::CREATE
            | WatchMask::MODIFY
            | WatchMask::CLOSE_WRITE
            | WatchMask::MOVE
            | WatchMask::DELETE;
        let mut watches = self.inotify.watches();
        let watched = (folders.into_iter())
            .filter_map(|folder| Some((watches.add(&folder, mask).ok()?, folder)));
        let old = std::mem::replace(&mut self.folders, watched.collect());
        for watch in old.into_keys().filter(|it| !self.folders.contains_key(it)) {
            // It fails if the folder has gone, and taken the watch along.
            let _ = watches.remove(watch);
        }
    }

    fn follow(&mut self) {
        /// Enough for Linux's default queue, yet a busy folder cannot hold the caller for ever.
        const MOST_READS: usize = 64;
        const BEGUN: EventMask = EventMask::CREATE.union(EventMask::MODIFY);
        let mut buffer = [0; 16 << 10];
        for _ in 0..MOST_READS {
            let Ok(events) = self.inotify.read_events(&mut buffer) else {
                return;
            };
            for event in events {
                let folder = self.folders.get(&event.wd);
                match folder.zip(event.name).map(|(it, name)| it.join(name)) {
                    Some(path) if event.mask.intersects(BEGUN) => self.open.insert(path),
                    Some(path) => self.open.remove(&path),
                    None => continue,
                };
            }
        }
    }

    fn have(&self, path: &Path) -> bool {
        !self.open.is_empty() && fs::canonicalize(path).is_ok_and(|it| self.open.contains(&it))
    }
}
