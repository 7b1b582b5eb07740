//! `[function.NAME]` sections whose type the program has registered.

use std::any::Any;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use serde::de::value::{Error as ValueError, UnitDeserializer};
use serde::de::{DeserializeOwned, Deserializer, Error as _, Visitor};
use toml::Spanned;
use toml::de::{DeValue, ValueDeserializer};
use twinpath_core::config::check_name;
use twinpath_core::config::walk::{Item, Table, Walker};
use twinpath_datapath::rust::{self, RESERVED_COUNTERS};
pub use twinpath_datapath::rust::{Batch, Packet, Prototype, Run};
use twinpath_rules::diagnostic::quote;

/// The most counters and reasons for drops of one function.
pub const MAX_COUNTERS: usize = 256;

/// A type of function that the program has registered.
pub struct Type {
    /// What `type` calls it.
    pub name: String,
    /// Makes one from its section. `None` once it has told the section why not.
    pub build: fn(&mut Section) -> Option<Function>,
}

/// A function as its settings have made it.
pub trait Configured: Prototype {
    /// For [`Self::inherit`].
    fn as_any(&self) -> &dyn Any;
    /// Takes over what it wants from the function that it replaces, if that is of its type.
    fn inherit(&self, old: &dyn Any);
    fn prototype(self: Arc<Self>) -> Arc<dyn Prototype>;
}

/// An instance of a registered type.
#[derive(Clone)]
pub struct Function {
    /// Of which each worker gets a copy.
    pub configured: Arc<dyn Configured>,
    /// The name of each, and whether it is a reason for drops.
    pub counters: Vec<(String, bool)>,
}

impl fmt::Debug for Function {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Function").finish_non_exhaustive()
    }
}

impl PartialEq for Function {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.configured, &other.configured)
    }
}

/// A function's section, while it is being read.
pub struct Section<'a, 'w> {
    walker: &'a mut Walker<'w>,
    item: Item<'a>,
    /// Without `type`.
    table: &'a Table<'a>,
}

pub(super) fn read(walker: &mut Walker, of: &Type, item: Item, table: &Table) -> Option<Function> {
    let mut section = Section {
        walker,
        item,
        table,
    };
    let function = rust::catch(|| (of.build)(&mut section)).unwrap_or_else(|panic| {
        let help = "this is a fault in the function's code";
        section.error(None, &format!("{} {panic}", quote(&of.name)), Some(help));
        None
    })?;
    let fault = counter_fault(&function.counters);
    let help = format!(
        "a function has up to {MAX_COUNTERS} counters, with names of 1 to 32 ASCII letters, \
         digits, `_`, `-` and `.`"
    );
    fault.inspect(|fault| section.error(None, fault, Some(&help)));
    Some(function)
}

fn counter_fault(counters: &[(String, bool)]) -> Option<String> {
    if counters.len() > MAX_COUNTERS {
        return Some("this function has too many counters".into());
    }
    let unfit = |name: &str| check_name(name).is_err() || RESERVED_COUNTERS.contains(&name);
    let (name, _) = counters.iter().find(|(name, _)| unfit(name))?;
    Some(format!("{} cannot be the name of a counter", quote(name)))
}

impl Section<'_, '_> {
    /// The function's name in chains.
    pub fn name(&self) -> &str {
        self.item.key
    }

    pub fn file(&self) -> &Path {
        self.walker.document.path()
    }

    /// Reports an error at the value of `key`, or else at the section's name.
    pub fn error(&mut self, key: Option<&str>, message: &str, help: Option<&str>) {
        let item = key.and_then(|key| self.table.get(key));
        let span = item.map_or(self.item.key_span(), |item| item.span());
        let usual = format!("correct the settings of {}", quote(self.name()));
        self.walker.error(span, message, help.unwrap_or(&usual));
    }

    /// Its keys as an `S`. If that is a struct, a key that it lacks is an error.
    pub fn settings<S: DeserializeOwned>(&mut self) -> Option<S> {
        let mut shape = Shape::Other;
        let _ = S::deserialize(&mut shape);
        if let Shape::Struct(keys) = shape {
            self.walker.check_keys(self.table, keys);
            if self.table.entries.iter().any(|it| !keys.contains(&it.key)) {
                return None;
            }
        } else if let Shape::Unit = shape {
            self.walker.check_keys(self.table, &[]);
            return S::deserialize(UnitDeserializer::<ValueError>::new()).ok();
        }
        let mut table = self.item.value().get_ref().as_table()?.clone();
        table.remove("type");
        let table = Spanned::new(self.item.key_span(), DeValue::Table(table));
        let settings = S::deserialize(ValueDeserializer::from(table));
        let report = |error: toml::de::Error| {
            let span = error.span().unwrap_or(self.item.key_span());
            let help = format!("correct the settings of {}", quote(self.item.key));
            self.walker.error(span, error.message(), help);
        };
        settings.map_err(report).ok()
    }
}

/// A deserializer that has no data, and only notes what it is asked for.
enum Shape {
    Struct(&'static [&'static str]),
    Unit,
    Other,
}

impl<'de> Deserializer<'de> for &mut Shape {
    type Error = ValueError;

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, ValueError> {
        Err(ValueError::custom("there is no data"))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, ValueError> {
        *self = Shape::Struct(fields);
        self.deserialize_any(visitor)
    }

    fn deserialize_unit<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ValueError> {
        *self = Shape::Unit;
        self.deserialize_any(visitor)
    }

    fn deserialize_unit_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        visitor: V,
    ) -> Result<V::Value, ValueError> {
        self.deserialize_unit(visitor)
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf option
        newtype_struct seq tuple tuple_struct map enum identifier ignored_any
    }
}
