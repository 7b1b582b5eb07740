//! A function's tables and arrays, from one process to the next.

use serde::{Deserialize, Serialize};

use super::{Memory, Store};
use crate::PinnedState;
use crate::plugin::Shape;

/// What the bytes of one mean.
#[derive(Serialize, Deserialize)]
struct Note {
    name: String,
    key: Shape,
    value: Shape,
}

impl Store {
    /// Adds the `stores` of the instance `function` to what a successor is to find.
    pub fn pin_into(stores: &[Self], function: &str, pinned: &mut PinnedState) {
        let note = |store: &Self| {
            let path = format!("outside/{function}/{}", store.name);
            match &store.memory {
                Memory::Table(table) => pinned.put_table(&path, table),
                Memory::Array(array) => pinned.put_array(&path, array),
            }
            Note {
                name: store.name.clone(),
                key: store.key.clone(),
                value: store.value.clone(),
            }
        };
        let notes: Vec<_> = stores.iter().map(note).collect();
        pinned.put_note(&format!("outside/{function}"), &notes);
    }

    /// Those that `pinned` has of that instance.
    pub fn restore(pinned: &PinnedState, function: &str) -> Vec<Self> {
        let store = |Note { name, key, value }| {
            let path = format!("outside/{function}/{name}");
            let array = pinned.array(&path);
            let array = array.filter(|it| it.element_size() == value.size);
            let table = pinned.table(&path).cloned().map(Memory::Table);
            Some(Self {
                memory: array.cloned().map(Memory::Array).or(table)?,
                name,
                key,
                value,
                lost: 0,
            })
        };
        let notes = pinned.note::<Vec<_>>(&format!("outside/{function}"));
        notes.into_iter().flatten().filter_map(store).collect()
    }
}
