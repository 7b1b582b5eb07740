//! What a function can ask for while it is made.

use std::path::{Path, PathBuf};

/// What a function can ask for in [`Function::new`](crate::Function::new).
///
/// A function has up to 256 counters and reasons together. A name has 1 to 32 ASCII letters,
/// digits, `_`, `-` and `.`, and is none of `no_room`, `no_worker` and `panicked`. Anything else
/// makes the configuration fail. Asking for a name again gives the same counter.
#[derive(Debug)]
pub struct Setup {
    name: String,
    folder: PathBuf,
    /// The name of each, and whether it is a reason for drops.
    counters: Vec<(String, bool)>,
}

/// A count that `status` and `replay` list under `events`. Only the function that made it may use
/// it.
#[derive(Clone, Copy, Debug)]
pub struct Counter(pub(super) u16);

/// A reason for drops, which `status` and `replay` list under `drops`. Only the function that made
/// it may use it.
#[derive(Clone, Copy, Debug)]
pub struct Reason(pub(super) u16);

impl Setup {
    pub(super) fn new(name: &str, file: &Path) -> Self {
        Self {
            name: name.to_owned(),
            folder: file.parent().map(Path::to_owned).unwrap_or_default(),
            counters: Vec::new(),
        }
    }

    pub(super) fn into_counters(self) -> Vec<(String, bool)> {
        self.counters
    }

    /// The `NAME` of its `[function.NAME]`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Where to find a file that the settings name: a relative path starts at the configuration.
    pub fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        self.folder.join(path)
    }

    /// A counter, shown as `NAME.name`. It counts on across reloads.
    pub fn counter(&mut self, name: &str) -> Counter {
        Counter(self.place_of(name, false))
    }

    /// A reason for drops, shown as `NAME.name`. It counts on across reloads.
    pub fn reason(&mut self, name: &str) -> Reason {
        Reason(self.place_of(name, true))
    }

    fn place_of(&mut self, name: &str, drops: bool) -> u16 {
        let known = (self.counters.iter()).position(|it| it.0 == name && it.1 == drops);
        let place = known.unwrap_or(self.counters.len());
        // One too many is enough to refuse the function.
        if known.is_none() && place <= twinpath_plugin::rust::MAX_COUNTERS {
            self.counters.push((name.to_owned(), drops));
        }
        place as u16
    }
}
