//! What a process leaves to the next.

use std::collections::BTreeMap;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{Array, Table};

/// Tables, arrays and notes, by names such as `nat/NAME/sessions`. Clones share the memory.
///
/// A name or a note may be added in any release. To change what one means takes a new
/// [`FORMAT`](crate::pins::FORMAT).
#[derive(Clone, Default)]
pub struct PinnedState {
    pub(crate) tables: BTreeMap<String, Table>,
    pub(crate) arrays: BTreeMap<String, Array>,
    pub(crate) notes: BTreeMap<String, Value>,
}

/// The name of a table's sequence numbers, which not every release leaves.
pub(crate) fn sequences_of(table: &str) -> String {
    format!("{table}/tcp")
}

impl PinnedState {
    /// Adds a table, in the place of any of that name.
    pub fn put_table(&mut self, name: &str, table: &Table) {
        self.tables.insert(name.into(), table.clone());
        if let Some(sequences) = table.sequences() {
            self.put_array(&sequences_of(name), sequences);
        }
    }

    /// Likewise, an array.
    pub fn put_array(&mut self, name: &str, array: &Array) {
        self.arrays.insert(name.into(), array.clone());
    }

    /// Likewise, a note, which must have a form in JSON.
    pub fn put_note(&mut self, name: &str, note: &impl Serialize) {
        let note = serde_json::to_value(note).expect("a note has a form in JSON");
        self.notes.insert(name.into(), note);
    }

    pub fn table(&self, name: &str) -> Option<&Table> {
        self.tables.get(name)
    }

    pub fn tables(&self) -> impl Iterator<Item = (&String, &Table)> {
        self.tables.iter()
    }

    pub fn array(&self, name: &str) -> Option<&Array> {
        self.arrays.get(name)
    }

    /// The note of that name, if it is a `T`.
    pub fn note<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        T::deserialize(self.notes.get(name)?).ok()
    }
}
