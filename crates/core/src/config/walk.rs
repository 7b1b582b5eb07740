//! Typed access to the TOML tree.
//!
//! A getter that meets a wrong value reports it and returns nothing. Its caller goes on with a
//! default, so as to find the other errors too; the result is discarded.

use std::fmt::Debug;
use std::ops::{Range, RangeInclusive};

use toml::Spanned;
use toml::de::{DeTable, DeValue};
use twinpath_rules::diagnostic::{Diagnostic, Document, Report, quote, suggest};

use crate::settings::choice::Choices;

type Value<'a> = Spanned<DeValue<'a>>;

pub fn parse(document: &Document) -> Result<Value<'_>, Diagnostic> {
    // Only the first error: those after it tend to be its echoes.
    let root = DeTable::parse(document.text()).map_err(|error| {
        let span = error.span().unwrap_or_default();
        document.locate(span.clone(), syntax_error(document, span, error.message()))
    })?;
    Ok(Spanned::new(0..0, DeValue::Table(root.into_inner())))
}

fn syntax_error(document: &Document, span: Range<usize>, message: &str) -> Diagnostic {
    let line = document.line(span.start);
    let code = line.split('#').next().unwrap_or(line);
    let help = if code.contains(['“', '”', '‘', '’']) {
        "replace the curly quotes with straight ones: \""
    } else if code.trim_start().starts_with([';', '/']) {
        "a comment in this file begins with `#`"
    } else if code.starts_with("```") {
        "remove this line, which is Markdown"
    } else if message.contains("duplicate") {
        "set each key once; a section that repeats takes double brackets, as `[[interface]]` does"
    } else if ["invalid float", "invalid boolean"]
        .iter()
        .any(|m| message.starts_with(m))
    {
        // The parser takes `in0` for a misspelt `inf`, and an address for a number. No key is of
        // either type.
        return Diagnostic::error(
            "this value needs quotes",
            "write text as in `name = \"eth0\"`",
        );
    } else {
        "this file is TOML: `[section]`, `key = \"text\"`, `key = 1`, `key = [\"a\", \"b\"]`"
    };
    Diagnostic::error(message, help)
}

/// A value, and the key that it (or its list) stands under.
#[derive(Clone, Copy)]
pub struct Item<'a> {
    pub key: &'a str,
    key_span: (usize, usize),
    value: &'a Value<'a>,
}

impl<'a> Item<'a> {
    pub fn root(value: &'a Value<'a>) -> Self {
        Self {
            key: "",
            key_span: (0, 0),
            value,
        }
    }

    pub fn span(&self) -> Range<usize> {
        self.value.span()
    }

    pub fn value(&self) -> &'a Value<'a> {
        self.value
    }

    pub fn key_span(&self) -> Range<usize> {
        self.key_span.0..self.key_span.1
    }

    pub fn is_empty_list(&self) -> bool {
        let list = self.value.get_ref().as_array();
        list.is_some_and(|list| list.is_empty())
    }

    /// In no order. None if it is not a table.
    pub fn entries(&self) -> impl Iterator<Item = Item<'a>> + use<'a> {
        let table = self.value.get_ref().as_table().into_iter().flatten();
        table.map(|(key, value)| Item {
            key: key.get_ref(),
            key_span: (key.span().start, key.span().end),
            value,
        })
    }

    /// The value of `key`, if it is a table that has it.
    pub fn child(&self, key: &str) -> Option<Item<'a>> {
        self.entries().find(|entry| entry.key == key)
    }

    pub fn is_table(&self) -> bool {
        self.value.get_ref().is_table()
    }
}

/// A table. An absent section is one without entries.
#[derive(Default)]
pub struct Table<'a> {
    span: Range<usize>,
    /// In the order of the file.
    pub entries: Vec<Item<'a>>,
}

impl<'a> Table<'a> {
    pub fn get(&self, key: &str) -> Option<Item<'a>> {
        self.entries.iter().find(|item| item.key == key).copied()
    }
}

pub struct Walker<'a> {
    pub document: &'a Document,
    pub report: &'a mut Report,
}

impl<'a> Walker<'a> {
    pub fn new(document: &'a Document, report: &'a mut Report) -> Self {
        Self { document, report }
    }

    pub fn error(&mut self, span: Range<usize>, message: impl AsRef<str>, help: impl AsRef<str>) {
        if !self.report.is_full() {
            let error = Diagnostic::error(message, help);
            self.report.add(self.document.locate(span, error));
        }
    }

    pub fn warn(&mut self, span: Range<usize>, message: impl AsRef<str>, help: impl AsRef<str>) {
        let warning = Diagnostic::warning(message, help);
        self.report.add(self.document.locate(span, warning));
    }

    /// Whether `count` is within `limit`. `item` is the one that made it so many.
    pub fn within(&mut self, item: Item, count: usize, limit: usize, what: &str) -> bool {
        if count == limit + 1 {
            let message = format!("this is beyond the limit of {limit} {what}");
            self.error(item.span(), message, "remove this one and those after it");
        }
        count <= limit
    }

    fn written(&self, item: Item) -> &'a str {
        self.document.text().get(item.span()).unwrap_or_default()
    }

    fn mismatch(&mut self, item: Item, wanted: &str, help: String) {
        let found = match item.value.get_ref() {
            DeValue::String(_) => "a string",
            DeValue::Integer(_) => "a number",
            DeValue::Float(_) => "a fraction",
            DeValue::Boolean(_) => "a boolean",
            DeValue::Datetime(_) => "a date",
            DeValue::Array(_) => "a list",
            DeValue::Table(_) => "a table",
        };
        let message = format!("{} takes {wanted}, and this is {found}", quote(item.key));
        self.error(item.span(), message, help);
    }

    pub fn string<'i>(&mut self, item: Item<'i>) -> Option<&'i str> {
        let string = item.value.get_ref().as_str();
        if string.is_none() {
            self.mismatch(item, "a string", "write one value, in quotes".to_owned());
        }
        string
    }

    pub fn boolean(&mut self, item: Item) -> Option<bool> {
        let boolean = item.value.get_ref().as_bool();
        if boolean.is_none() {
            let help = "write one of the two, without quotes".to_owned();
            self.mismatch(item, "`true` or `false`", help);
        }
        boolean
    }

    pub fn integer(&mut self, item: Item, range: RangeInclusive<u32>) -> Option<u32> {
        let (min, max) = (range.start(), range.end());
        let help = || format!("write a whole number from {min} to {max}, without quotes");
        let Some(integer) = item.value.get_ref().as_integer() else {
            self.mismatch(item, "a whole number", help());
            return None;
        };
        let number = u32::from_str_radix(integer.as_str(), integer.radix()).ok();
        let number = number.filter(|number| range.contains(number));
        if number.is_none() {
            let written = quote(self.written(item));
            let message = format!("{written} is out of range for {}", quote(item.key));
            self.error(item.span(), message, help());
        }
        number
    }

    pub fn choice<T: Copy>(&mut self, item: Option<Item>, choices: &Choices<T>) -> Option<T> {
        let item = item?;
        let choice = choices.parse(self.string(item)?);
        choice
            .map_err(|error| self.error(item.span(), error.message, error.help))
            .ok()
    }

    /// The elements of a list; none if it is absent.
    pub fn list<'i>(&mut self, item: Option<Item<'i>>) -> Vec<Item<'i>> {
        let Some(item) = item else {
            return Vec::new();
        };
        if let Some(array) = item.value.get_ref().as_array() {
            return array.iter().map(|value| Item { value, ..item }).collect();
        }
        let written = self.written(item);
        let corrected = match written.starts_with('[') {
            true => format!("[{written}]"), // A section header, in single brackets.
            false => format!("{} = [{written}]", item.key),
        };
        self.mismatch(item, "a list", format!("write {}", quote(&corrected)));
        Vec::new()
    }

    /// As [`Self::list`], but a lone value is a list of one.
    pub fn one_or_list<'i>(&mut self, item: Option<Item<'i>>) -> Vec<Item<'i>> {
        match item {
            Some(lone) if !lone.value.get_ref().is_array() => vec![lone],
            _ => self.list(item),
        }
    }

    /// A table whose keys are not checked yet.
    pub fn open_table<'i>(&mut self, item: Item<'i>) -> Option<Table<'i>> {
        if !item.is_table() {
            let help = "begin a section with its name in brackets, and put its keys below: \
                        `[dataplane]`, `[function.NAME]`, `[[interface]]`";
            self.mismatch(item, "a table", help.to_owned());
            return None;
        }
        let mut entries: Vec<_> = item.entries().collect();
        entries.sort_by_key(|item| item.key_span);
        let span = item.span();
        Some(Table { span, entries })
    }

    /// A table that may have only `keys`.
    pub fn table<'i>(&mut self, item: Item<'i>, keys: &[&str]) -> Option<Table<'i>> {
        let table = self.open_table(item)?;
        self.check_keys(&table, keys);
        Some(table)
    }

    pub fn check_keys(&mut self, table: &Table, keys: &[&str]) {
        for item in &table.entries {
            if !keys.contains(&item.key) {
                let help = match keys {
                    [] => "remove it: this section has no settings".to_owned(),
                    _ => suggest(item.key, keys),
                };
                let message = format!("unknown key {}", quote(item.key));
                self.error(item.key_span(), message, help);
            }
        }
    }

    pub fn required<'i>(
        &mut self,
        table: &Table<'i>,
        key: &str,
        like: impl Debug,
    ) -> Option<Item<'i>> {
        let item = table.get(key);
        if item.is_none() {
            let help = format!("add it, as in `{key} = {like:?}`");
            self.error(table.span.clone(), format!("`{key}` is missing"), help);
        }
        item
    }
}
