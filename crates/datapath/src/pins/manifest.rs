//! A [`PinnedState`] in a bpffs, which has no files but pins.

use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Pins, failed, list, locked, make, open, pin};
use crate::pinned_state::sequences_of;
use crate::{Array, ArrayMut, Memory, PinnedState, Result, Table};

const ARRAYS: &str = "arrays";
const MANIFEST: &str = "manifest";
const DRAFT: &str = "manifest-draft";

/// Arrays go by the kernel's ids, which name their pins.
#[derive(Default, Serialize, Deserialize)]
struct Manifest {
    tables: BTreeMap<String, PinnedTable>,
    arrays: BTreeMap<String, u32>,
    notes: BTreeMap<String, Value>,
}

#[derive(Serialize, Deserialize)]
struct PinnedTable {
    /// The head, the index and the records.
    arrays: [u32; 3],
    sessions: bool,
}

impl Pins {
    /// Makes `pinned` what a successor finds, in one step.
    pub fn publish(&self, pinned: &PinnedState) -> Result<()> {
        let folder = self.folder.join(ARRAYS);
        let mut wanted = BTreeMap::new();
        let mut name = |array: &Array| -> Result<u32> {
            let id = array.id()?;
            wanted.insert(folder.join(id.to_string()), array.clone());
            Ok(id)
        };
        let mut manifest = Manifest {
            notes: pinned.notes.clone(),
            ..Manifest::default()
        };
        for (key, table) in &pinned.tables {
            let ([head, index, records], sessions) = table.parts();
            let arrays = [name(head)?, name(index)?, name(records)?];
            (manifest.tables).insert(key.clone(), PinnedTable { arrays, sessions });
        }
        for (key, array) in &pinned.arrays {
            manifest.arrays.insert(key.clone(), name(array)?);
        }
        let text = serde_json::to_string(&manifest).expect("its keys are strings");
        let mut published = locked(&self.published);
        if *published == text {
            return Ok(());
        }

        make(&folder)?;
        let present = list(&folder)?;
        for (path, array) in wanted.iter().filter(|(path, _)| !present.contains(path)) {
            pin(array.fd(), path)?;
        }
        let mut words = ArrayMut::<u64>::new(Memory::Shared, text.len().div_ceil(8))?;
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut words);
        bytes.fill(b' ');
        bytes[..text.len()].copy_from_slice(text.as_bytes());
        let (draft, path) = (self.folder.join(DRAFT), self.folder.join(MANIFEST));
        let _ = fs::remove_file(&draft);
        pin(words.share().fd(), &draft)?;
        fs::rename(draft, &path).map_err(failed("replace", &path))?;
        *published = text;
        let mut unwanted = present.iter().filter(|path| !wanted.contains_key(*path));
        unwanted.try_for_each(|path| fs::remove_file(path).map_err(failed("remove", path)))
    }

    /// What the predecessor published last. Nothing if there was none.
    pub(crate) fn pinned_state(&self) -> Result<PinnedState> {
        let path = self.folder.join(MANIFEST);
        if !path.exists() {
            return Ok(PinnedState::default());
        }
        let damaged = |why: io::Error| failed("understand", &path)(why);
        let words = Array::of_map(open(&path)?)?;
        let words: Vec<u64> = words.words().iter().map(|it| it.load(Relaxed)).collect();
        let manifest: Manifest = serde_json::from_slice(bytemuck::cast_slice(&words))
            .map_err(|error| damaged(error.into()))?;

        let array = |id: u32| Array::of_map(open(&self.folder.join(ARRAYS).join(id.to_string()))?);
        let mut pinned = PinnedState {
            notes: manifest.notes,
            ..PinnedState::default()
        };
        for (key, PinnedTable { arrays, sessions }) in manifest.tables {
            let [head, index, records] = arrays.map(array);
            let table = Table::of_parts([head?, index?, records?], sessions)
                .ok_or_else(|| damaged(io::Error::other(format!("{key:?} is no table"))))?;
            pinned.tables.insert(key, table);
        }
        for (key, id) in manifest.arrays {
            pinned.arrays.insert(key, array(id)?);
        }
        for (key, table) in pinned.tables() {
            let sequences = pinned.array(&sequences_of(key));
            sequences.inspect(|it| table.restore_sequences(it));
        }
        Ok(pinned)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_manifest_of_version_1_reads_and_is_written_alike() {
        let sample = concat!(
            r#"{"tables":{"connections":{"arrays":[7,8,9],"sessions":true}},"#,
            r#""arrays":{"outside/f/rows":10},"notes":{"outbound":["balancer"]}}"#,
        );
        let manifest: Manifest = serde_json::from_str(&format!("{sample}   ")).unwrap();
        assert_eq!(serde_json::to_string(&manifest).unwrap(), sample);
    }
}
