//! A `[function.NAME]` with a `path`. The file that it names says which other keys it has.

use std::path::Path;

use twinpath_core::config::files;
use twinpath_core::config::walk::{Item, Table, Walker};
use twinpath_datapath::plugin::{Field, MAX_ENTRIES, Mistake, Setup};
use twinpath_rules::diagnostic::quote;

pub fn read(walker: &mut Walker, path: Item, table: &Table) -> Option<Setup> {
    let folder = walker.document.path().parent().unwrap_or(Path::new(""));
    let built = folder.join(walker.string(path)?);
    let file = files::read_function(&built);
    let refuse = |Mistake { message, help }| walker.error(path.span(), message, help);
    let mut setup = Setup::new(file.map_err(refuse).ok()?);
    let file = setup.file.clone();
    let manifest = file.manifest();

    let fields = &manifest.settings.fields;
    let names = fields.iter().map(|field| field.name.as_str());
    let keys: Vec<_> = names.chain(["path", "sizes"]).collect();
    walker.check_keys(table, &keys);
    for field in fields {
        match table.get(&field.name) {
            Some(item) => setting(walker, item, field, &mut setup.settings),
            None if !field.is_in_range(&manifest.defaults) => walker.error(
                path.span(),
                format!("this function needs the setting {}", quote(&field.name)),
                format!("add it to this section: {}", field.wants()),
            ),
            None => {}
        }
    }

    let stores: Vec<_> = manifest.stores.iter().map(|it| it.name.as_str()).collect();
    let sizes = table.get("sizes").and_then(|it| walker.table(it, &stores));
    for item in sizes.unwrap_or_default().entries {
        let is_per_cpu = (manifest.stores.iter()).any(|it| it.name == item.key && it.entries == 0);
        if is_per_cpu {
            let message = format!("{} has an element for each CPU and worker", quote(item.key));
            walker.error(item.key_span(), message, "remove its size");
        } else if let Some(entries) = walker.integer(item, 1..=MAX_ENTRIES) {
            setup.sizes.insert(item.key.to_owned(), entries);
        }
    }
    Some(setup)
}

fn setting(walker: &mut Walker, item: Item, field: &Field, settings: &mut [u8]) {
    let written = walker.document.text().get(item.span()).unwrap_or_default();
    let (text, quotes) = match field.is_quoted() {
        true => (walker.string(item), ""),
        false => (Some(written), ", without quotes"),
    };
    if text.is_some_and(|text| !field.parse(text, settings)) {
        let message = format!("{} cannot be {}", quote(item.key), quote(written));
        let help = format!("write {}{quotes}", field.wants());
        walker.error(item.span(), message, help);
    }
}
