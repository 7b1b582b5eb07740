//! A function's table or array, as commands read and write it.

mod pinned;

use std::sync::atomic::Ordering;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::file::KEY_BYTES;
use super::{Declared, Field, Kind, Mistake, Shape, mistake};
use crate::layout::{TP_FOREVER, tp_flow};
use crate::{Array, Dataplane, Entry, Inserted, Result, Table, now_ns, seconds};

/// How often a command tries an insert that packets get in the way of.
const TRIES: usize = 1000;

#[derive(Clone)]
enum Memory {
    Table(Table),
    Array(Array),
}

pub struct Store {
    name: String,
    key: Shape,
    value: Shape,
    memory: Memory,
    lost: usize,
}

/// An entry, by the names of its fields.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Row {
    /// For an array, `index`.
    pub key: Map<String, Value>,
    /// Without the fields that commands cannot read.
    pub value: Map<String, Value>,
    /// `None` if it stays.
    pub expires_seconds: Option<u32>,
}

impl Store {
    /// It is `old` if that has as many entries, and else starts with a copy of what fits.
    pub(super) fn new(
        dataplane: &Dataplane,
        declared: &Declared,
        entries: u32,
        old: Option<&Self>,
    ) -> Result<Self> {
        let entries = if entries == 0 {
            dataplane.cpu_slot_count() as u32
        } else {
            entries
        };
        let memory = match (old, &declared.key) {
            (Some(old), _) if old.capacity() == entries as usize => old.memory.clone(),
            (_, Some(_)) => Memory::Table(dataplane.table_of_values(entries, declared.value.size)?),
            (_, None) => Memory::Array(Array::zeroed(
                dataplane.memory(),
                declared.value.size,
                entries as usize,
            )?),
        };
        let lost = match (
            &memory,
            old.filter(|old| old.capacity() != entries as usize)
                .map(|old| &old.memory),
        ) {
            (Memory::Table(new), Some(Memory::Table(old))) => {
                let now = seconds(now_ns());
                let is_lost = |(at, entry): &(usize, Entry)| {
                    let add = |value: Vec<_>| new.add(&entry.key(), &value, entry.expiry(), now);
                    *at >= new.capacity()
                        || (old.value(entry).map(add)).is_some_and(|it| it != Inserted::Yes)
                };
                old.entries(now).enumerate().filter(is_lost).count()
            }
            (Memory::Array(new), Some(Memory::Array(old))) => {
                for (new, old) in new.words().iter().zip(old.words()) {
                    new.store(old.load(Ordering::Relaxed), Ordering::Relaxed);
                }
                let beyond = old
                    .words()
                    .chunks(declared.value.size / 8)
                    .skip(new.count());
                beyond
                    .filter(|words| words.iter().any(|it| it.load(Ordering::Relaxed) != 0))
                    .count()
            }
            _ => 0,
        };
        let index = Field {
            name: "index".into(),
            offset: 0,
            size: 4,
            kind: Kind::Unsigned,
            range: Some((0, i128::from(entries) - 1)),
        };
        Ok(Self {
            name: declared.name.clone(),
            key: declared.key.clone().unwrap_or(Shape {
                size: 4,
                fields: vec![index],
            }),
            value: declared.value.clone(),
            memory,
            lost,
        })
    }

    /// The entries of the store before it that did not fit; of an array, those that were not zero.
    pub fn lost(&self) -> usize {
        self.lost
    }

    /// Whether its bytes mean the same under `declared`.
    pub(super) fn holds_as(&self, declared: &Declared) -> bool {
        self.value == declared.value
            && self.is_table().then_some(&self.key) == declared.key.as_ref()
    }

    pub(super) fn arrays(&self) -> Vec<(String, Array)> {
        match &self.memory {
            Memory::Table(table) => table.arrays(&self.name).collect(),
            Memory::Array(array) => vec![(self.name.clone(), array.clone())],
        }
    }

    /// As in the C.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether it is not an array.
    pub fn is_table(&self) -> bool {
        matches!(self.memory, Memory::Table(_))
    }

    /// The fields of its keys, and those of its values.
    pub fn shapes(&self) -> [&Shape; 2] {
        [&self.key, &self.value]
    }

    /// The most entries that it holds.
    pub fn capacity(&self) -> usize {
        match &self.memory {
            Memory::Table(table) => table.capacity(),
            Memory::Array(array) => array.count(),
        }
    }

    /// How many it holds at the second `now`.
    pub fn count(&self, now: u32) -> usize {
        match &self.memory {
            Memory::Table(table) => table.entries(now).count(),
            Memory::Array(array) => array.count(),
        }
    }

    /// Those from the place `from` on, each with its place.
    pub fn rows(&self, from: u32, now: u32) -> Box<dyn Iterator<Item = (u32, Row)> + '_> {
        match &self.memory {
            Memory::Table(table) => {
                Box::new(table.entries_from(from, now).filter_map(move |it| {
                    Some((it.place() as u32, self.entry_row(table, &it, now)?))
                }))
            }
            Memory::Array(array) => Box::new(
                (from..array.count() as u32).map(|at| (at, self.element_row(array, at as usize))),
            ),
        }
    }

    /// `None` if it has gone.
    fn entry_row(&self, table: &Table, entry: &Entry, now: u32) -> Option<Row> {
        Some(Row {
            key: self.key.show(bytemuck::bytes_of(&entry.key())),
            value: self.value.show(bytemuck::cast_slice(&table.value(entry)?)),
            expires_seconds: (entry.expiry() != TP_FOREVER).then(|| entry.expiry() - now - 1),
        })
    }

    fn element_row(&self, array: &Array, index: usize) -> Row {
        let words = self.value.size / 8;
        let element: Vec<u64> = (0..words)
            .map(|at| array.read(index * words + at))
            .collect();
        Row {
            key: self.key.show(&index.to_le_bytes()),
            value: self.value.show(bytemuck::cast_slice(&element)),
            expires_seconds: None,
        }
    }

    /// Reads words like `port=80`. Those without a name are the key's fields, in their order.
    fn parse(&self, words: &[String], takes_values: bool) -> Result<(tp_flow, Change), Mistake> {
        let zeroes = vec![0u64; self.value.size.div_ceil(8)];
        let (mut key, mut new, mut mask) = ([0; KEY_BYTES], zeroes.clone(), zeroes);
        let values = self.value.fields.iter().filter(|_| takes_values);
        let usage = self
            .key
            .fields
            .iter()
            .map(|field| format!("{}=...", field.name));
        let usage = usage.chain(values.clone().map(|field| format!("[{}=...]", field.name)));
        let usage = format!("write {}", usage.collect::<Vec<_>>().join(" "));
        let mut missing: Vec<_> = self.key.fields.iter().collect();
        for word in words {
            let (name, text) = match word.split_once('=') {
                Some(named) => named,
                None => (
                    missing.first().map_or("", |field| &field.name),
                    word.as_str(),
                ),
            };
            let (field, whole) = if let Some(at) = missing.iter().position(|f| f.name == name) {
                (missing.remove(at), &mut key[..])
            } else if let Some(field) = values.clone().find(|field| field.name == name) {
                bytemuck::cast_slice_mut(&mut mask)[field.span()].fill(u8::MAX);
                (field, bytemuck::cast_slice_mut(&mut new))
            } else {
                return Err(mistake(format!("{word:?} has no place here"), usage));
            };
            if !field.parse(text, whole) {
                let message = format!("`{}` cannot be {text:?}", field.name);
                return Err(mistake(message, format!("write {}", field.wants())));
            }
        }
        match missing.first() {
            Some(field) => Err(mistake(format!("the key lacks `{}`", field.name), usage)),
            None => Ok((bytemuck::cast(key), Change { new, mask })),
        }
    }

    fn absent(&self) -> Mistake {
        mistake(
            format!("`{}` has no such entry", self.name),
            "`twinpath table list` shows what it has",
        )
    }

    fn row(&self, key: &tp_flow, now: u32) -> Result<Row, Mistake> {
        match &self.memory {
            Memory::Table(table) => (table.get(key, now))
                .and_then(|entry| self.entry_row(table, &entry, now))
                .ok_or_else(|| self.absent()),
            Memory::Array(array) => Ok(self.element_row(array, key.src.word[0] as usize)),
        }
    }

    /// The entry whose key `words` give.
    pub fn get(&self, words: &[String], now: u32) -> Result<Row, Mistake> {
        self.row(&self.parse(words, false)?.0, now)
    }

    /// Sets the fields that `words` name. The others stay, or in a new entry are zero. It expires
    /// in so many `seconds`. Without them an entry keeps its time, and a new one never expires.
    pub fn set(&self, words: &[String], seconds: Option<u32>, now: u32) -> Result<Row, Mistake> {
        let (key, change) = self.parse(words, true)?;
        let expiry = seconds.map_or(TP_FOREVER, |s| s.saturating_add(now + 1).min(TP_FOREVER));
        match &self.memory {
            Memory::Array(_) if seconds.is_some() => {
                return Err(mistake(
                    "an array's elements do not expire",
                    "leave out `--expires`",
                ));
            }
            Memory::Array(array) => {
                let words = self.value.size / 8;
                change.apply(&array.words()[key.src.word[0] as usize * words..][..words]);
            }
            Memory::Table(table) => {
                let attempt = |_| match table.get(&key, now) {
                    Some(entry) => {
                        let expiry = seconds.map_or(entry.expiry(), |_| expiry);
                        table.renew(&entry, expiry).map(|words| change.apply(words))
                    }
                    None => {
                        (table.add(&key, &change.new, expiry, now) == Inserted::Yes).then_some(())
                    }
                };
                (0..TRIES).find_map(attempt).ok_or_else(|| {
                    let help =
                        format!("delete an entry, or raise `sizes.{}` and reload", self.name);
                    mistake(format!("`{}` has no room for this entry", self.name), help)
                })?;
            }
        }
        self.row(&key, now)
    }

    /// Removes the entry whose key `words` give, and tells what it was.
    pub fn delete(&self, words: &[String], now: u32) -> Result<Row, Mistake> {
        let Memory::Table(table) = &self.memory else {
            return Err(mistake(
                "an array's elements cannot be deleted",
                "set its fields instead",
            ));
        };
        let entry = table.get(&self.parse(words, false)?.0, now);
        let remove = |entry| (self.entry_row(table, &entry, now)).filter(|_| table.remove(&entry));
        entry.and_then(remove).ok_or_else(|| self.absent())
    }
}

/// New bytes for some fields of a value.
struct Change {
    new: Vec<u64>,
    /// All ones over those fields.
    mask: Vec<u64>,
}

impl Change {
    /// Loses nothing that packets write to other fields meanwhile.
    fn apply(&self, value: &[std::sync::atomic::AtomicU64]) {
        for ((word, new), mask) in value.iter().zip(&self.new).zip(&self.mask) {
            let _ = word.fetch_update(Ordering::SeqCst, Ordering::SeqCst, |old| {
                Some(old & !mask | new)
            });
        }
    }
}
