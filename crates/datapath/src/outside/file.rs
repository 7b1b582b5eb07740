//! The file that `twinpath build` makes. Reading it runs none of its code.
//!
//! | bytes | holds, in little-endian |
//! |---|---|
//! | 8 | `TWINPATH` |
//! | 4 | the version of the interface; all that follows may change with it |
//! | 3 × 4 | the lengths of the three parts |
//! | 8 | the FNV-1a hash of the parts |
//! | | the parts: the [`Manifest`] as JSON, the BPF object, the shared library |

use std::env::consts::ARCH;
use std::fmt;
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::{MAX_ENTRIES, Mistake, Shape, abi, mistake};
use crate::layout::{TP_MAX_ARRAYS, TP_MAX_COUNTERS};

/// The version of the binary interface that this twinpath builds for. It loads all up to it.
pub const INTERFACE: u32 = abi::TP_INTERFACE;

const MAGIC: &[u8; 8] = b"TWINPATH";
const HEADER: usize = 32;
const MAX_BYTES: u64 = 64 << 20;
pub(super) const KEY_BYTES: usize = 40;
pub(super) const VALUE_BYTES: usize = 16;
/// Of the settings, and of an array's element.
pub(super) const MAX_STRUCT_BYTES: usize = 64 << 10;
const REBUILD: &str = "build it again with `twinpath build`";

/// What a function declares.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    /// Its source file's, without the extension.
    pub name: String,
    /// The CPU that it was built for, as `uname -m` has it.
    pub arch: String,
    /// Its settings.
    pub settings: Shape,
    /// Their bytes where the configuration is silent.
    pub defaults: Vec<u8>,
    /// By number: the name, if it is in use, and whether it is a reason for drops.
    pub counters: Vec<Option<(String, bool)>>,
    /// Its tables and arrays.
    pub stores: Vec<Declared>,
}

/// A table or an array.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Declared {
    /// As in the C.
    pub name: String,
    /// Unless the configuration says otherwise. Zero gives an array one for each lane.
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
                        && value.size <= VALUE_BYTES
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
}

impl fmt::Debug for FunctionFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.manifest.fmt(f)
    }
}

fn fnv1a(bytes: &[u8]) -> u64 {
    let step = |hash: u64, byte: &u8| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3);
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, step)
}

impl FunctionFile {
    /// What it declares.
    pub fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    /// Reads a file that only its owner can write.
    pub fn read(path: &Path) -> Result<Self, Mistake> {
        let name = path.display();
        let unreadable = |cause: std::io::Error| {
            let help = "name the file that `twinpath build` has made";
            mistake(format!("cannot read {name}: {cause}"), help)
        };
        // Neither a pipe without a writer nor a terminal may hang a reload.
        let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
        let file = File::options().read(true).custom_flags(flags).open(path);
        let file = file.map_err(unreadable)?;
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
        let function = Self::parse(&bytes)
            .map_err(|Mistake { message, help }| mistake(format!("{name} {message}"), help))?;
        if metadata.mode() & 0o022 != 0 {
            return Err(mistake(
                format!(
                    "others than its owner can write {name}, whose code runs with twinpath's privileges"
                ),
                "take that right away with `chmod go-w`",
            ));
        }
        Ok(function)
    }

    /// From the bytes of a file that is trusted. An error's message lacks its subject.
    pub fn parse(bytes: &[u8]) -> Result<Self, Mistake> {
        if !bytes.starts_with(MAGIC) {
            let help = "`twinpath build NAME.c` makes one, NAME.tpf";
            return Err(mistake("is not a built function", help));
        }
        let cut = || mistake("is cut short", format!("copy it again, or {REBUILD}"));
        let damaged = || mistake("is damaged", format!("copy it again, or {REBUILD}"));
        let (header, parts) = bytes.split_at_checked(HEADER).ok_or_else(cut)?;
        let [interface, lengths @ ..]: [u32; 4] = bytemuck::pod_read_unaligned(&header[8..24]);
        if interface > INTERFACE {
            return Err(mistake(
                format!(
                    "was built against version {interface} of the function interface, \
                     and this twinpath has version {INTERFACE}"
                ),
                "upgrade twinpath, or build the function with this one",
            ));
        }
        let [manifest, bpf, native] = lengths.map(|length| length as usize);
        if parts.len() < manifest + bpf + native {
            return Err(cut());
        }
        if interface == 0 || fnv1a(parts).to_le_bytes() != header[24..] {
            return Err(damaged());
        }
        let (manifest, rest) = parts.split_at(manifest);
        let manifest = serde_json::from_slice(manifest).ok();
        let manifest = manifest.filter(Manifest::is_sound).ok_or_else(damaged)?;
        if manifest.arch != ARCH {
            let arch = manifest.arch.escape_debug();
            let message = format!("was built for {arch}, and this machine is {ARCH}");
            return Err(mistake(
                message,
                format!("{REBUILD}, on a machine like this one"),
            ));
        }
        Ok(Self {
            manifest,
            bpf: rest[..bpf].into(),
            native: rest[bpf..][..native].into(),
        })
    }

    /// As it is stored.
    pub fn to_bytes(&self) -> Vec<u8> {
        let manifest = serde_json::to_vec(&self.manifest).expect("plain data");
        let parts = [&manifest[..], &self.bpf, &self.native];
        let lengths = parts.map(|part| (part.len() as u32).to_le_bytes());
        let parts = parts.concat();
        let (interface, hash) = (INTERFACE.to_le_bytes(), fnv1a(&parts).to_le_bytes());
        [MAGIC, &interface[..], lengths.as_flattened(), &hash, &parts].concat()
    }
}
