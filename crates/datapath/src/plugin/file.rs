//! The file that `twinpath build` makes. Reading it runs none of its code.
//!
//! | bytes | holds, in little-endian |
//! |---|---|
//! | 8 | `TWINPATH` |
//! | 4 | the version of this layout, 2 |
//! | 2 × 4 | the length of the parts, and their CRC-32 |
//! | | the parts, each after its length in 4 bytes |
//!
//! The parts are the fingerprint of the headers, the [`Manifest`] as JSON, the BPF object, the
//! shared library, the C file's path, and then the path and the bytes of each file of the source.
//! Later releases must still find the source there.

use std::env::consts::ARCH;
use std::fmt;
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::compile::FINGERPRINT;
use super::source::Source;
use super::{MAX_ENTRIES, Mistake, Shape, mistake};
use crate::layout::{TP_MAX_ARRAYS, TP_MAX_COUNTERS, TP_MAX_VALUE_BYTES};

const MAGIC: &[u8; 8] = b"TWINPATH";
const LAYOUT: u32 = 2;
const HEADER: usize = 20;
const MAX_BYTES: u64 = 64 << 20;
pub(super) const KEY_BYTES: usize = 40;
/// Of the settings, and of an array's element.
pub(super) const MAX_STRUCT_BYTES: usize = 64 << 10;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    /// Its source file's, without the extension.
    pub name: String,
    /// The CPU that it was built for, as `uname -m` has it.
    pub arch: String,
    pub settings: Shape,
    /// Their bytes where the configuration is silent.
    pub defaults: Vec<u8>,
    /// By number, in whole rows: the name, if it is in use, and whether it is a reason for drops.
    pub counters: Vec<Option<(String, bool)>>,
    pub stores: Vec<Declared>,
    /// It includes `rewrite.h`.
    pub rewrites: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Declared {
    /// As in the C.
    pub name: String,
    /// Unless the configuration says otherwise. Zero gives an array one for each CPU slot.
    pub entries: u32,
    /// An array has none.
    pub key: Option<Shape>,
    /// Of an entry.
    pub value: Shape,
}

impl Manifest {
    /// The arrays that lie under its counters and stores.
    pub(super) fn arrays(&self) -> usize {
        let each = self
            .stores
            .iter()
            .map(|store| if store.key.is_some() { 3 } else { 1 });
        1 + each.sum::<usize>()
    }

    fn is_sound(&self) -> bool {
        let whole_words = |shape: &Shape| shape.size % 8 == 0 && shape.size <= MAX_STRUCT_BYTES;
        let store_is_sound = |store: &Declared| {
            let value = &store.value;
            let fits = match &store.key {
                Some(key) => {
                    key.is_sound()
                        && key.size <= KEY_BYTES
                        && value.size <= TP_MAX_VALUE_BYTES as usize
                        && store.entries > 0
                }
                None => whole_words(value) && value.size > 0,
            };
            fits && value.is_sound() && store.entries <= MAX_ENTRIES
        };
        self.settings.is_sound()
            && whole_words(&self.settings)
            && self.defaults.len() == self.settings.size
            && self.counters.len() <= TP_MAX_COUNTERS as usize
            && self.arrays() <= TP_MAX_ARRAYS as usize
            && self.stores.iter().all(store_is_sound)
    }
}

/// A function in both of its builds.
#[derive(Clone, PartialEq, Eq)]
pub struct FunctionFile {
    pub(super) manifest: Manifest,
    pub(super) bpf: Vec<u8>,
    pub(super) native: Vec<u8>,
    pub(super) source: Source,
}

impl fmt::Debug for FunctionFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.manifest.fmt(f)
    }
}

/// For a command that may be run in another folder.
fn shell_word(path: &Path) -> String {
    let path = std::path::absolute(path).unwrap_or(path.into());
    let path = path.to_string_lossy();
    shlex::try_quote(&path).map_or(path.to_string(), String::from)
}

/// A fault that only the C file can mend.
fn needs_c_file(path: &Path, fault: &str) -> Mistake {
    let beside = path.with_extension("c");
    let source = beside.is_file().then(|| shell_word(&beside));
    let (source, built) = (source.unwrap_or("SOURCE.c".into()), shell_word(path));
    let help = format!("build it again from its C file: `twinpath build {source} -o {built}`");
    mistake(format!("{} {fault}", path.display()), help)
}

/// Reads a file that only its owner can write.
fn read_trusted(path: &Path) -> Result<Vec<u8>, Mistake> {
    let name = path.display();
    let unreadable = |cause: std::io::Error| {
        let help = "name the file that `twinpath build` has made";
        mistake(format!("cannot read {name}: {cause}"), help)
    };
    let file = open(path).map_err(unreadable)?;
    let metadata = file.metadata().map_err(unreadable)?;
    if !metadata.is_file() || metadata.len() > MAX_BYTES {
        return Err(unreadable(std::io::Error::other(
            "it is not a file of up to 64 MiB",
        )));
    }
    let mut bytes = Vec::new();
    file.take(MAX_BYTES)
        .read_to_end(&mut bytes)
        .map_err(unreadable)?;
    if bytes.starts_with(MAGIC) && metadata.mode() & 0o022 != 0 {
        return Err(mistake(
            format!(
                "others than its owner can write {name}, whose code runs with twinpath's privileges"
            ),
            "take that right away with `chmod go-w`",
        ));
    }
    Ok(bytes)
}

/// Neither a pipe without a writer nor a terminal may hang a reload.
fn open(path: &Path) -> std::io::Result<File> {
    let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
    File::options().read(true).custom_flags(flags).open(path)
}

/// The parts of the file at `path` that come before its source, and the source.
fn unpack<'a>(path: &Path, bytes: &'a [u8]) -> Result<([&'a [u8]; 4], Source), Mistake> {
    if !bytes.starts_with(MAGIC) {
        let message = format!("{} is not a built function", path.display());
        return Err(mistake(
            message,
            "`twinpath build NAME.c` makes one, NAME.tpf",
        ));
    }
    let cut = || needs_c_file(path, "is cut short");
    let damaged = || needs_c_file(path, "is damaged");
    let (header, mut rest) = bytes.split_at_checked(HEADER).ok_or_else(cut)?;
    let [layout, length, sum]: [u32; 3] = bytemuck::pod_read_unaligned(&header[MAGIC.len()..]);
    if layout != LAYOUT {
        return Err(needs_c_file(
            path,
            "was built by another release of twinpath",
        ));
    }
    if rest.len() < length as usize {
        return Err(cut());
    }
    if crc32fast::hash(rest) != sum {
        return Err(damaged());
    }
    let mut parts = Vec::new();
    while let Some((length, after)) = rest.split_first_chunk() {
        let length = u32::from_le_bytes(*length) as usize;
        let (part, after) = after.split_at_checked(length).ok_or_else(damaged)?;
        parts.push(part);
        rest = after;
    }
    let (&[built @ .., main], files) = parts.split_first_chunk::<5>().ok_or_else(damaged)?;
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    let files = files.chunks_exact(2).map(|it| (text(it[0]), it[1].into()));
    let (main, files) = (text(main), files.collect());
    Ok((built, Source { main, files }))
}

/// The source that a built file holds, whichever headers it was built with.
pub(super) fn source_in(path: &Path) -> Result<Source, Mistake> {
    Ok(unpack(path, &read_trusted(path)?)?.1)
}

impl FunctionFile {
    pub fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    /// Whether the file at `path` begins as a built one does.
    pub fn is_at(path: &Path) -> bool {
        let mut start = [0; MAGIC.len()];
        let read = open(path).and_then(|file| file.read_exact_at(&mut start, 0));
        read.is_ok() && start == *MAGIC
    }

    /// Reads a file that only its owner can write.
    pub fn read(path: &Path) -> Result<Self, Mistake> {
        Self::parse(path, &read_trusted(path)?)
    }

    /// From the bytes of the file at `path`, which is trusted.
    pub fn parse(path: &Path, bytes: &[u8]) -> Result<Self, Mistake> {
        let ([fingerprint, manifest, bpf, native], source) = unpack(path, bytes)?;
        let foreign = |fault: &str| {
            let built = shell_word(path);
            let help = format!("build it again from the source in it: `twinpath build {built}`");
            mistake(format!("{} {fault}", path.display()), help)
        };
        if fingerprint != FINGERPRINT.to_le_bytes() {
            return Err(foreign("was built by another release of twinpath"));
        }
        let manifest = serde_json::from_slice(manifest).ok();
        let manifest = manifest.filter(Manifest::is_sound);
        let manifest = manifest.ok_or_else(|| foreign("is damaged"))?;
        if manifest.arch != ARCH {
            let arch = manifest.arch.escape_debug();
            return Err(foreign(&format!(
                "was built for {arch}, and this machine is {ARCH}"
            )));
        }
        Ok(Self {
            manifest,
            bpf: bpf.into(),
            native: native.into(),
            source,
        })
    }

    /// As it is stored.
    pub fn to_bytes(&self) -> Vec<u8> {
        let manifest = serde_json::to_vec(&self.manifest).expect("plain data");
        let (fingerprint, Source { main, files }) = (FINGERPRINT.to_le_bytes(), &self.source);
        let first = [
            &fingerprint[..],
            &manifest,
            &self.bpf,
            &self.native,
            main.as_bytes(),
        ];
        let files = (files.iter()).flat_map(|(path, bytes)| [path.as_bytes(), &bytes[..]]);
        let mut parts = Vec::new();
        for part in first.into_iter().chain(files) {
            parts.extend((part.len() as u32).to_le_bytes());
            parts.extend(part);
        }
        let header = [LAYOUT, parts.len() as u32, crc32fast::hash(&parts)];
        [MAGIC, bytemuck::bytes_of(&header), &parts].concat()
    }
}
