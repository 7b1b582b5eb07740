//! A function's tables and arrays, from one process to the next.

use serde::{Deserialize, Serialize};

use super::{Memory, Store};
use crate::Estate;
use crate::outside::Shape;

/// What the bytes of one mean.
#[derive(Serialize, Deserialize)]
struct Note {
    name: String,
    key: Shape,
    value: Shape,
}

impl Store {
    /// Adds the `stores` of the instance `function` to what a successor is to find.
    pub fn bequeath(stores: &[Self], function: &str, estate: &mut Estate) {
        let note = |store: &Self| {
            let path = format!("outside/{function}/{}", store.name);
            match &store.memory {
                Memory::Table(table) => estate.put_table(&path, table),
                Memory::Array(array) => estate.put_array(&path, array),
            }
            Note {
                name: store.name.clone(),
                key: store.key.clone(),
                value: store.value.clone(),
            }
        };
        let notes: Vec<_> = stores.iter().map(note).collect();
        estate.put_note(&format!("outside/{function}"), &notes);
    }

    /// Those that `estate` has of that instance.
    pub fn inherited(estate: &Estate, function: &str) -> Vec<Self> {
        let store = |Note { name, key, value }| {
            let path = format!("outside/{function}/{name}");
            let array = estate.array(&path);
            let array = array.filter(|it| it.element_size() == value.size);
            let table = estate.table(&path).cloned().map(Memory::Table);
            Some(Self {
                memory: array.cloned().map(Memory::Array).or(table)?,
                name,
                key,
                value,
                lost: 0,
            })
        };
        let notes = estate.note::<Vec<_>>(&format!("outside/{function}"));
        notes.into_iter().flatten().filter_map(store).collect()
    }
}
