//! A plugin's C file and its own headers, as a built file holds them.

use std::collections::BTreeMap;
use std::path::Path;
use std::{fs, io};

use serde_json::json;

/// Files go by the absolute paths under which clang has met them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Source {
    /// The path of the C file.
    pub main: String,
    /// Those that are not here are read from the disk.
    pub files: BTreeMap<String, Vec<u8>>,
}

impl Source {
    /// Copies its files into `folder`, and gives a `-ivfsoverlay` by which clang finds them under
    /// their own paths. So every `#include` works as it did, and nothing is written elsewhere.
    pub fn overlay(&self, folder: &Path) -> io::Result<String> {
        let mut roots = Vec::new();
        for (number, (path, bytes)) in self.files.iter().enumerate() {
            let copy = folder.join(format!("source-{number}"));
            fs::write(&copy, bytes)?;
            let copy = copy.to_string_lossy();
            roots.push(json!({"type": "file", "name": path, "external-contents": copy}));
        }
        Ok(json!({"version": 0, "use-external-names": false, "roots": roots}).to_string())
    }

    /// Adds the author's files in `listing`, which is clang's `-header-include-file`. Twinpath's
    /// own have relative paths there.
    pub fn add_included(&mut self, listing: &str) -> io::Result<()> {
        for line in listing.lines().filter(|line| line.starts_with('/')) {
            let path = line.replace("\\\"", "\"").replace("\\\\", "\\");
            if !self.files.contains_key(&path) {
                self.files.insert(path.clone(), fs::read(path)?);
            }
        }
        Ok(())
    }
}
