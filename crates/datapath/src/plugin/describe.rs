//! Reads what a function declares from its build by `describe.c`: the data, and the types in BTF.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;

use libbpf_rs::btf::types::{Array, Enum, Int, IntEncoding, MemberAttr, Struct, Var};
use libbpf_rs::btf::{Btf, BtfType, TypeId};
use libbpf_rs::{ObjectBuilder, ReferencesType};

use super::file::MAX_STRUCT_BYTES;
use super::{Declared, Field, Kind, Manifest, Mistake, Shape, mistake};
use crate::layout::TP_MAX_ARRAYS;

/// Keys of `[function.NAME]` that are not the function's.
const RESERVED: [&str; 3] = ["path", "sizes", "type"];
/// The next byte is where a flow has its family, which steers the hash.
const KEY_FIELD_BYTES: usize = 37;
/// The kernel engine's variables.
const ENGINE_SECTION: &str = ".data.port";
const TYPES: &str = "use integers, bool, enums, arrays of char, struct tp_ip, tp_prefix or tp_mac";

fn text(name: Option<&OsStr>) -> String {
    name.unwrap_or_default().to_string_lossy().into_owned()
}

/// A shape, and what it leaves out.
struct Reading {
    shape: Shape,
    /// A member of a type that users cannot read or write.
    opaque: Option<String>,
    /// Bytes that belong to no member.
    padding: usize,
}

struct Types<'a>(Btf<'a>);

impl Types<'_> {
    fn plain(&self, id: TypeId) -> BtfType<'_> {
        let found: BtfType<'_> = self.0.type_by_id(id).expect("clang's BTF is whole");
        found.skip_mods_and_typedefs()
    }

    fn variable(&self, name: &str) -> Option<BtfType<'_>> {
        let variable = self
            .0
            .type_by_kind::<Var<'_>>()
            .find(|var| text(var.name()) == name)?;
        Some(self.plain(variable.referenced_type_id()))
    }

    fn size(&self, of: BtfType<'_>) -> usize {
        use libbpf_rs::AsRawLibbpf;
        let btf = self.0.as_libbpf_object().as_ptr();
        // SAFETY: the BTF is alive, and is only read.
        unsafe { libbpf_rs::libbpf_sys::btf__resolve_size(btf, of.type_id().into()) }.max(0)
            as usize
    }

    fn kind(&self, of: BtfType<'_>) -> Option<Kind> {
        if let Ok(int) = Int::try_from(of) {
            return (int.bits <= 64).then_some(match int.encoding {
                IntEncoding::Bool => Kind::Bool,
                IntEncoding::Signed => Kind::Signed,
                _ => Kind::Unsigned,
            });
        }
        if let Ok(choices) = Enum::try_from(of) {
            let words = choices
                .iter()
                .map(|c| (text(c.name).to_lowercase(), c.value as u32));
            return Some(Kind::Choice {
                words: words.collect(),
            });
        }
        if let Ok(array) = Array::try_from(of) {
            let is_text = text(self.plain(array.ty()).name()) == "char" && array.capacity() > 0;
            return is_text.then_some(Kind::Text);
        }
        match &*text(of.name()) {
            "tp_ip" => Some(Kind::Address),
            "tp_prefix" => Some(Kind::Prefix),
            "tp_mac" => Some(Kind::Mac),
            _ => None,
        }
    }

    /// A type that is not a struct of the author's is one field, named `lone`.
    fn read(&self, whole: BtfType<'_>, lone: &str) -> Reading {
        let size = self.size(whole);
        let members = match Struct::try_from(whole)
            .ok()
            .filter(|_| self.kind(whole).is_none())
        {
            Some(members) => (0..members.len())
                .filter_map(|at| members.get(at))
                .map(|member| (text(member.name), self.plain(member.ty), member.attr))
                .collect(),
            None => vec![(lone.into(), whole, MemberAttr::Normal { offset: 0 })],
        };
        let (mut fields, mut opaque, mut padding) = (Vec::new(), None, size);
        for (mut name, of, place) in members {
            padding = padding.saturating_sub(self.size(of));
            if name.starts_with("unused") {
                continue;
            }
            let (
                Some(mut kind),
                MemberAttr::Normal { offset } | MemberAttr::BitField { size: 0, offset },
            ) = (self.kind(of), place)
            else {
                opaque = Some(name);
                continue;
            };
            if let Some(bare) = name.strip_suffix("_be").filter(|_| kind == Kind::Unsigned) {
                (name, kind) = (bare.into(), Kind::BigEndian);
            }
            let (offset, size) = (offset as usize / 8, self.size(of));
            fields.push(Field {
                name,
                offset,
                size,
                kind,
                range: None,
            });
        }
        Reading {
            shape: Shape { size, fields },
            opaque,
            padding,
        }
    }

    fn store(&self, name: &str, is_table: bool, data: &[u8]) -> Result<Declared, Mistake> {
        if name.starts_with("tp_") {
            let message = format!("the name `{name}` begins as twinpath's own do");
            return Err(mistake(message, "choose one without `tp_`"));
        }
        let described = self.variable(&format!("tp_described_{name}"));
        let described = described.and_then(|it| Struct::try_from(it).ok());
        let described = described.expect("describe.c declares it");
        let [key, value] = [(1, "key"), (2, "value")].map(|(at, lone)| {
            self.read(
                self.plain(described.get(at).expect("it has three members").ty),
                lone,
            )
        });
        if let Some(member) = key.opaque {
            let message = format!("commands cannot read `{member}` in the key of `{name}`");
            return Err(mistake(message, TYPES));
        }
        if key.padding > 0 {
            return Err(mistake(
                format!("the key of `{name}` has padding, which could hold anything"),
                format!(
                    "put the widest fields first, and end with `u8 unused[{}];`",
                    key.padding
                ),
            ));
        }
        if key
            .shape
            .fields
            .iter()
            .any(|field| field.span().end > KEY_FIELD_BYTES)
        {
            let message =
                format!("the key of `{name}` has more than {KEY_FIELD_BYTES} bytes of fields");
            return Err(mistake(
                message,
                "two addresses, two ports and a protocol just fit",
            ));
        }
        let key_has = |field: &str| {
            if is_table {
                key.shape.field(field).is_some()
            } else {
                field == "index"
            }
        };
        if let Some(twice) = value.shape.fields.iter().find(|field| key_has(&field.name)) {
            let message = format!("`{}` names both a key and a value of `{name}`", twice.name);
            return Err(mistake(message, "rename the value's field"));
        }
        if value.shape.size > MAX_STRUCT_BYTES {
            let message = format!("an element of `{name}` is larger than 64 KiB");
            return Err(mistake(message, "use more elements, and smaller ones"));
        }
        Ok(Declared {
            name: name.into(),
            entries: bytemuck::pod_read_unaligned(&data[..4]),
            key: is_table.then_some(key.shape),
            value: value.shape,
        })
    }

    fn settings(&self) -> Result<Shape, Mistake> {
        let Some(settings) = self.variable("tp_settings_data") else {
            return Ok(Shape::default());
        };
        let Reading { shape, opaque, .. } = self.read(settings, "value");
        if let Some(member) = opaque {
            return Err(mistake(
                format!("a configuration cannot give the setting `{member}`"),
                TYPES,
            ));
        }
        if let Some(key) = RESERVED.iter().find(|key| shape.field(key).is_some()) {
            let message = format!("`{key}` cannot be a setting, as twinpath reads that key itself");
            return Err(mistake(message, "rename it"));
        }
        if shape.size > MAX_STRUCT_BYTES {
            return Err(mistake(
                "the settings are larger than 64 KiB",
                "use a shared array",
            ));
        }
        Ok(shape)
    }
}

fn counters(data: &[u8]) -> Result<Vec<Option<(String, bool)>>, Mistake> {
    let mut counters = Vec::new();
    for counter in data.chunks_exact(64) {
        let name = String::from_utf8_lossy(&counter[1..]);
        let name = name.trim_end_matches('\0');
        if !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
            let message = format!("{name:?} cannot name a counter");
            return Err(mistake(message, "use letters, digits and `_`"));
        }
        counters.push((!name.is_empty()).then(|| (name.into(), counter[0] != 0)));
    }
    Ok(counters)
}

/// `object` is the BPF half.
pub(super) fn refuse_variables(object: &[u8]) -> Result<(), Mistake> {
    let opened = crate::bpf::with_messages(|| ObjectBuilder::default().open_memory(object));
    let opened = opened.map_err(super::compile::unlinkable)?;
    let sections = opened.maps().filter(|map| map.initial_value().is_some());
    let mut sections = sections.map(|map| text(Some(map.name())));
    if sections.any(|name| !name.contains(".rodata") && name != ENGINE_SECTION) {
        return Err(mistake(
            "the function has a global or static variable, of which each engine would have its own",
            "make it `const`, or keep it in a TP_SHARED_ARRAY",
        ));
    }
    Ok(())
}

/// `object` is the build by `describe.c`.
pub(super) fn manifest(name: &str, object: &[u8]) -> Result<Manifest, Mistake> {
    let (opened, btf) = crate::bpf::with_messages(|| {
        Ok((
            ObjectBuilder::default().open_memory(object)?,
            Btf::from_raw("described", object)?,
        ))
    })
    .map_err(super::compile::unlinkable)?;
    let types = Types(btf.expect("it is compiled with -g"));
    let (mut sections, mut maps) = (BTreeMap::new(), BTreeSet::new());
    for map in opened.maps() {
        let name = text(Some(map.name()));
        match map.initial_value() {
            Some(data) => drop(sections.insert(name, data.to_vec())),
            None => drop(maps.insert(name)),
        }
    }
    let section = |name: &str| sections.get(&format!(".rodata.{name}"));

    let mut settings = types.settings()?;
    let defaults = section("defaults")
        .cloned()
        .unwrap_or(vec![0; settings.size]);
    for field in settings.fields.iter_mut().filter(|field| field.is_number()) {
        let suffix = if field.kind == Kind::BigEndian {
            "_be"
        } else {
            ""
        };
        field.range = section(&format!("range.{}{suffix}", field.name)).map(|data| {
            let [least, most]: [i128; 2] = bytemuck::pod_read_unaligned(data);
            (least, most)
        });
    }

    let mut stores = Vec::new();
    maps.retain(|name| name != "tp_counters" && name != "tp_cpu_slots");
    for (section, data) in &sections {
        if let Some(name) = section.strip_prefix(".rodata.table.") {
            stores.push(types.store(name, true, data)?);
            for part in ["head", "index", "records"] {
                maps.remove(&format!("{name}_{part}"));
            }
        } else if let Some(name) = section.strip_prefix(".rodata.array.") {
            stores.push(types.store(name, false, data)?);
            maps.remove(name);
        }
    }
    if let Some(map) = maps.first() {
        let help = "declare it with TP_SHARED_TABLE or TP_SHARED_ARRAY";
        return Err(mistake(format!("nothing says how large `{map}` is"), help));
    }
    let manifest = Manifest {
        name: name.into(),
        arch: std::env::consts::ARCH.into(),
        settings,
        defaults,
        counters: counters(section("counters").map_or(&[], |data| data))?,
        stores,
        rewrites: section("rewrites").is_some(),
    };
    if manifest.arrays() > TP_MAX_ARRAYS as usize {
        let help = format!(
            "there is room for {} arrays, and a table takes three",
            TP_MAX_ARRAYS - 1
        );
        return Err(mistake("the function has too many tables and arrays", help));
    }
    Ok(manifest)
}
