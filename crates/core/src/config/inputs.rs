//! Which files a load has read, and in what state they were.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use twinpath_rules::diagnostic::Diagnostic;

/// Differs after any change to a file, and after its path has come to lead to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Stamp {
    identity: (u64, u64),
    bytes: u64,
    changed: (i64, i64),
}

impl Stamp {
    /// Only a regular file has one.
    fn of(path: &Path) -> Option<Self> {
        let found = fs::metadata(path).ok().filter(fs::Metadata::is_file)?;
        Some(Self {
            identity: (found.dev(), found.ino()),
            bytes: found.len(),
            changed: (found.ctime(), found.ctime_nsec()),
        })
    }
}

/// Files by the paths that the configuration gives them. Those that are missing are listed too.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Inputs(BTreeMap<PathBuf, Option<Stamp>>);

struct Notes {
    expected: Inputs,
    read: Inputs,
}

thread_local! {
    static NOTES: RefCell<Option<Notes>> = const { RefCell::new(None) };
}

impl Inputs {
    /// Runs `work`, and gives the files that [a load](crate::loading::load) has read in it, with or without errors.
    ///
    /// That load fails if one of them is not as `self` has it, or changes while it is read.
    pub fn noting<T>(&self, work: impl FnOnce() -> T) -> (T, Self) {
        NOTES.set(Some(Notes {
            expected: self.clone(),
            read: Self::default(),
        }));
        let result = work();
        (result, NOTES.take().map(|it| it.read).unwrap_or_default())
    }

    /// The same paths, as they are now.
    pub fn now(&self) -> Self {
        Self((self.paths().map(|path| (path.into(), Stamp::of(path)))).collect())
    }

    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.0.keys().map(PathBuf::as_path)
    }

    /// The first file that is otherwise in `later`.
    pub fn first_change(&self, later: &Self) -> Option<&Path> {
        (self.paths()).find(|&path| self.0.get(path) != later.0.get(path))
    }
}

/// For just before `path` is opened.
pub fn note(path: &Path) {
    NOTES.with_borrow_mut(|notes| {
        if let Some(Notes { expected, read }) = notes {
            let stamp = || (expected.0.get(path).copied()).unwrap_or_else(|| Stamp::of(path));
            read.0.entry(path.into()).or_insert_with(stamp);
        }
    });
}

/// For the end of a load: half a file may well be valid.
pub fn check_unchanged() -> Result<(), Diagnostic> {
    NOTES.with_borrow(|notes| {
        let read = notes.as_ref().map(|notes| &notes.read);
        match read.and_then(|read| read.first_change(&read.now())) {
            None => Ok(()),
            Some(path) => Err(Diagnostic::error(
                format!("{} changed while it was read", path.display()),
                "write it under another name, and rename it when it is whole",
            )),
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::loading::lists::including_a_list;
    use crate::loading::load;

    #[test]
    fn a_file_that_changes_after_it_was_looked_at_fails_the_load() {
        let (_folder, main, list) = including_a_list();
        fs::write(&list, "192.0.2.1\n192.0.2.2\n").unwrap();
        let (loaded, inputs) = Inputs::default().noting(|| load(&main));
        loaded.unwrap();
        assert!(inputs.paths().eq([&list, &main]));

        fs::write(&list, "192.0.2.1\n").unwrap();
        let refusal = inputs.noting(|| load(&main)).0.unwrap_err().to_string();
        assert!(refusal.contains("list changed while"), "{refusal}");
        inputs.now().noting(|| load(&main)).0.unwrap();
    }
}
