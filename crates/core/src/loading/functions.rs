//! The sections that configure functions, and the chains that name them.

use twinpath_rules::diagnostic::{quote, suggest};

use crate::config::walk::{Item, Table, Walker};
use crate::config::{Interface, MAX_CHAIN_LEN, check_name};
use crate::function::Sections;
use crate::kind::{Kind, Naming, Parse, kinds};

/// The kinds whose name is also that of one function, and of its section.
pub fn with_own_section() -> impl Iterator<Item = &'static dyn Kind> {
    kinds().filter(|kind| matches!(kind.naming(), Naming::Implicit | Naming::NeedsSection(_)))
}

/// Whether a `[function.NAME]` cannot have this name.
pub fn is_built_in(name: &str) -> bool {
    with_own_section().any(|kind| kind.name() == name)
}

/// The section of the function `name`, in the file whose top level is `root`.
pub fn section_of<'a>(root: &Table<'a>, name: &str) -> Option<Item<'a>> {
    let named = root.get("function").and_then(|all| all.child(name));
    named.or(root.get(name))
}

struct Named<'a> {
    name: &'a str,
    /// `None` for a `[function.NAME]`, whose keys tell.
    kind: Option<&'static dyn Kind>,
    section: Option<Item<'a>>,
    used: bool,
}

/// Every function that a chain may name.
pub struct Functions<'a>(Vec<Named<'a>>);

impl<'a> Functions<'a> {
    pub fn find(walker: &mut Walker, root: &Table<'a>) -> Self {
        let instance = |name, kind, section| Named {
            name,
            kind,
            section,
            used: false,
        };
        let own = with_own_section().map(|it| instance(it.name(), Some(it), root.get(it.name())));
        let mut all = Vec::from_iter(own);
        let named = root
            .get("function")
            .and_then(|item| walker.open_table(item));
        for section in named.unwrap_or_default().entries {
            let name = section.key;
            if let Err(error) = check_name(name) {
                let error = walker.document.locate(section.key_span(), error);
                walker.report.add(error);
            } else if is_built_in(name) {
                walker.error(
                    section.key_span(),
                    format!("`{name}` is the name of a built-in function"),
                    format!("choose another name; `[{name}]` configures the built-in one"),
                );
                all.retain(|it| it.name != name);
            }
            all.push(instance(name, None, Some(section)));
        }
        Self(all)
    }

    pub fn chain(&mut self, walker: &mut Walker, list: Option<Item>) -> Vec<String> {
        let mut chain = Vec::new();
        for (count, item) in (1..).zip(walker.list(list)) {
            if !walker.within(item, count, MAX_CHAIN_LEN, "functions in a chain") {
                break;
            }
            let Some(name) = walker.string(item) else {
                continue;
            };
            if chain.iter().any(|earlier| earlier == name) {
                let message = format!("{} is in this chain twice", quote(name));
                let help = "remove one; a `[function.NAME]` makes a second instance";
                walker.error(item.span(), message, help);
            } else if let Some(instance) = self.0.iter_mut().find(|it| it.name == name) {
                let naming = instance.kind.map(|kind| kind.naming());
                if let (Some(Naming::NeedsSection(least)), None, false) =
                    (naming, instance.section, instance.used)
                {
                    let message = format!("`{name}` needs a section `[{name}]`");
                    walker.error(
                        item.span(),
                        message,
                        format!("add one, with at least {least}"),
                    );
                }
                instance.used = true;
                chain.push(name.to_owned());
            } else {
                self.unknown(walker, item, name);
            }
        }
        chain
    }

    fn unknown(&self, walker: &mut Walker, item: Item, name: &str) {
        let mut known: Vec<_> = self.0.iter().map(|it| it.name).collect();
        known.sort_unstable();
        let help = suggest(name, &known);
        let message = format!("there is no function {}", quote(name));
        let help = format!("{help}; a `[function.NAME]` section defines another");
        walker.error(item.span(), message, help);
    }

    /// Reads every section, and gives those that some chain names.
    pub fn read(self, walker: &mut Walker, interfaces: &[Interface]) -> Sections {
        let mut sections = Sections::default();
        for &Named {
            name,
            kind,
            section: item,
            used,
        } in &self.0
        {
            if let Some(item) = item.filter(|_| !used) {
                walker.warn(
                    item.key_span(),
                    format!("no chain names {}, so it has no effect", quote(name)),
                    format!("add it to an `[[interface]]`: `chain = [\"{name}\"]`"),
                );
            }
            let table = match item {
                Some(item) => walker.open_table(item),
                None => kind
                    .filter(|it| it.naming() == Naming::Implicit)
                    .map(|_| Table::default()),
            };
            let Some(mut table) = table else { continue };
            if let Some(kind) = kind.or_else(|| kind_of(walker, &mut table)) {
                let parse = Parse {
                    name,
                    item,
                    table: &table,
                    interfaces,
                    earlier: &sections,
                };
                if let Some(section) = kind.parse(walker, &parse) {
                    sections.insert(name, section);
                }
            }
        }
        sections.retain(|name, _| interfaces.iter().any(|it| it.has(name)));
        sections
    }
}

/// That of a `[function.NAME]`. It takes `type` out of the table.
fn kind_of(walker: &mut Walker, table: &mut Table) -> Option<&'static dyn Kind> {
    let word = table
        .get("type")
        .and_then(|it| it.value().get_ref().as_str());
    // Such a type may have a setting with the name of another kind's key.
    let registered =
        kinds().find(|it| it.naming() == Naming::Registered && Some(it.name()) == word);
    let has_key =
        |it: &&dyn Kind| matches!(it.naming(), Naming::ByKey(key) if table.get(key).is_some());
    if let (None, Some(kind)) = (registered, kinds().find(has_key)) {
        return Some(kind);
    }
    let typed = kinds().filter(|it| !matches!(it.naming(), Naming::ByKey(_)));
    let names = Vec::from_iter(typed.clone().map(|it| it.name()));
    let item = walker.required(table, "type", names.first()?)?;
    table.entries.retain(|item| item.key != "type");
    let word = walker.string(item)?;
    let mut built_in = typed.filter(|it| it.naming() != Naming::Registered);
    let kind =
        registered.or_else(|| built_in.find(|it| it.name().eq_ignore_ascii_case(word.trim())));
    if kind.is_none() {
        let help = suggest(word, &names);
        walker.error(
            item.span(),
            format!("{} is not a type of function", quote(word)),
            format!("{help}; a type that is written in Rust needs the program that registers it"),
        );
    }
    kind
}
