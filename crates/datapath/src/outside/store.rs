//! A function's table or array, as commands read and write it.

mod kept;

use std::sync::atomic::Ordering;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::file::{KEY_BYTES, VALUE_BYTES};
use super::{Declared, Field, Kind, Mistake, Shape, mistake};
use crate::layout::{TP_FIRM, TP_FOREVER, tp_flow};
use crate::{Array, Dataplane, Entry, Inserted, Result, Table, now_ns, seconds};

/// How often a command tries an insert that packets get in the way of.
const TRIES: usize = 1000;

#[derive(Clone)]
enum Memory {
    Table(Table),
    Array(Array),
}

/// A table or an array.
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

fn value_of(entry: &Entry) -> [u8; VALUE_BYTES] {
    bytemuck::cast(entry.reverse_key().src)
}

fn insert(table: &Table, key: tp_flow, value: &[u8], expiry: u32, now: u32) -> Inserted {
    let src = bytemuck::pod_read_unaligned(value);
    table.insert([key, tp_flow { src, ..key }], TP_FIRM, expiry, now)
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
            dataplane.lane_count() as u32
        } else {
            entries
        };
        let memory = match (old, &declared.key) {
            (Some(old), _) if old.capacity() == entries as usize => old.memory.clone(),
            (_, Some(_)) => Memory::Table(dataplane.plain_table(entries)?),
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
                    *at >= new.capacity()
                        || insert(new, entry.key(), &value_of(entry), entry.expiry(), now)
                            != Inserted::Yes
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

    /// Up to `limit` of them.
    pub fn rows(&self, now: u32, limit: usize) -> Vec<Row> {
        match &self.memory {
            Memory::Table(table) => table
                .entries(now)
                .take(limit)
                .map(|entry| self.entry_row(&entry, now))
                .collect(),
            Memory::Array(array) => (0..array.count().min(limit))
                .map(|index| self.element_row(array, index))
                .collect(),
        }
    }

    fn entry_row(&self, entry: &Entry, now: u32) -> Row {
        Row {
            key: self.key.show(bytemuck::bytes_of(&entry.key())),
            value: self.value.show(&value_of(entry)),
            expires_seconds: (entry.expiry() != TP_FOREVER).then(|| entry.expiry() - now - 1),
        }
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
        let size = self.value.size.max(VALUE_BYTES);
        let (mut key, mut bytes, mut mask) = ([0; KEY_BYTES], vec![0; size], vec![0; size]);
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
                mask[field.span()].fill(0xff);
                (field, &mut bytes[..])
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
            None => Ok((bytemuck::cast(key), Change { bytes, mask })),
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
            Memory::Table(table) => {
                Ok(self.entry_row(&table.get(key, now).ok_or_else(|| self.absent())?, now))
            }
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
                    None => (insert(table, key, &change.bytes, expiry, now) == Inserted::Yes)
                        .then_some(()),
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
        let entry = entry
            .filter(|entry| table.remove(entry))
            .ok_or_else(|| self.absent())?;
        Ok(self.entry_row(&entry, now))
    }
}

/// New bytes for some fields of a value.
struct Change {
    bytes: Vec<u8>,
    /// All ones over those fields.
    mask: Vec<u8>,
}

impl Change {
    /// Loses nothing that packets write to other fields meanwhile.
    fn apply(&self, value: &[std::sync::atomic::AtomicU64]) {
        for (at, word) in value.iter().enumerate() {
            let [new, mask]: [u64; 2] = [&self.bytes, &self.mask]
                .map(|bytes| bytemuck::pod_read_unaligned(&bytes[at * 8..][..8]));
            let _ = word.fetch_update(Ordering::SeqCst, Ordering::SeqCst, |old| {
                Some(old & !mask | new)
            });
        }
    }
}
