//! An instance of a function from a file.

use std::collections::BTreeMap;
use std::io::{Read, Seek};
use std::os::fd::AsRawFd;
use std::sync::Arc;

use libbpf_rs::{ObjectBuilder, libbpf_sys as bpf};

use super::compile::unlinkable;
use super::crash::LastWords;
use super::library::{Native, memory_file};
use super::{FunctionFile, Mistake, Store};
use crate::function::{LIMITER, REPARSE};
use crate::made::{Made, Run};
use crate::{Array, Dataplane, Engine, Instance, Result, kernel};

/// The kernel engine, around `host.c`.
const HOST: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/outside.bpf.o"));

/// Links a function's BPF half into this version's kernel engine.
pub(super) fn link(guest: &[u8]) -> Result<Vec<u8>, Mistake> {
    kernel::with_messages(|| {
        let mut file = memory_file()?;
        // SAFETY: the file outlives the linker, which only reads the objects, and is freed once.
        let result = unsafe {
            let linker = bpf::bpf_linker__new_fd(file.as_raw_fd(), std::ptr::null_mut());
            if linker.is_null() {
                return Err(std::io::Error::last_os_error().into());
            }
            let add = |object: &[u8]| {
                let (start, length) = (object.as_ptr().cast_mut().cast(), object.len() as _);
                bpf::bpf_linker__add_buf(linker, start, length, std::ptr::null())
            };
            let failure = [HOST, guest]
                .into_iter()
                .map(add)
                .find(|result| *result < 0);
            let result = failure.unwrap_or_else(|| bpf::bpf_linker__finalize(linker));
            bpf::bpf_linker__free(linker);
            result
        };
        if result < 0 {
            return Err(libbpf_rs::Error::from_raw_os_error(-result));
        }
        let mut linked = Vec::new();
        file.rewind()?;
        file.read_to_end(&mut linked)?;
        // This finds calls of what nobody defines.
        ObjectBuilder::default().open_memory(&linked)?;
        Ok(linked)
    })
    .map_err(unlinkable)
}

/// A function's file, and what a configuration says of it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Setup {
    /// The function.
    pub file: Arc<FunctionFile>,
    /// The bytes of its settings.
    pub settings: Vec<u8>,
    /// The entries of those tables and arrays that do not have as many as the C says.
    pub sizes: BTreeMap<String, u32>,
}

impl Setup {
    /// With its defaults. A setting that has none is the least that it may be.
    pub fn new(file: FunctionFile) -> Self {
        let mut settings = file.manifest.defaults.clone();
        for field in &file.manifest.settings.fields {
            field.bring_into_range(&mut settings);
        }
        Self {
            settings,
            file: Arc::new(file),
            sizes: BTreeMap::new(),
        }
    }

    /// Has the kernel verify it with these settings, and gives the number of instructions that this
    /// took. It runs none of the function's code.
    pub fn verify(&self) -> Result<u32> {
        let dataplane = Dataplane::offline(Engine::Kernel)?;
        let mut small = self.clone();
        let stores = self.file.manifest.stores.iter();
        // The verifier knows that a lookup in an array cannot fail from its size, so that stays.
        small.sizes.extend(
            stores
                .filter(|s| s.key.is_some())
                .map(|s| (s.name.clone(), 1)),
        );
        let outside = Outside::with(&dataplane, &small, &[], |_, _| Ok(Box::new(|_, _| ())))?;
        let port = kernel::Port::new(&dataplane)?;
        let egress = kernel::Egress::new(&dataplane, &crate::egress::offline(&dataplane)?)?;
        let functions = [outside.instance];
        let chain =
            kernel::Chain::load(&dataplane, &port, Default::default(), &functions, &egress)?;
        chain.head().verified_instructions()
    }
}

/// An instance, with its tables and arrays.
pub struct Outside {
    instance: Instance,
    stores: Vec<Store>,
    emptied: Vec<String>,
}

impl Outside {
    /// Loads the function's native code. It keeps those of `old`'s tables and arrays whose names
    /// and types are the same.
    pub fn new(dataplane: &Dataplane, setup: &Setup, old: Option<&Self>) -> Result<Self> {
        Self::after(dataplane, setup, old.map_or(&[], Self::stores))
    }

    /// Likewise, with the tables and arrays of an instance that another process had.
    pub fn after(dataplane: &Dataplane, setup: &Setup, old: &[Store]) -> Result<Self> {
        Self::with(dataplane, setup, old, |settings, arrays| {
            let native = Native::load(&setup.file.native, settings, arrays)?;
            let last_words = LastWords::of(&setup.file.manifest.name);
            let parser = Instance::new(dataplane, &REPARSE, &(), dataplane.fragment_arrays())?;
            Ok(Box::new(move |instance, batch| {
                let given = (batch.active, batch.active_count);
                last_words.around(|| native.run(instance, batch));
                (batch.active, batch.active_count) = given;
                let parser = parser.native();
                // SAFETY: the batch is as the chain gave it, and each frame has a verdict now.
                unsafe { (*parser.function).run.expect("every stage runs")(&parser, batch) };
            }))
        })
    }

    fn with(
        dataplane: &Dataplane,
        setup: &Setup,
        old: &[Store],
        native: impl FnOnce(&[u64], &[(String, Array)]) -> Result<Box<Run>>,
    ) -> Result<Self> {
        let manifest = &setup.file.manifest;
        let (mut stores, mut emptied) = (Vec::new(), Vec::new());
        for declared in &manifest.stores {
            let name = &declared.name;
            let before = old.iter().find(|store| store.name() == name);
            let alike = before.filter(|before| before.holds_as(declared));
            if before.is_some() && alike.is_none() {
                emptied.push(name.clone());
            }
            let entries = setup.sizes.get(name).copied().unwrap_or(declared.entries);
            stores.push(Store::new(dataplane, declared, entries, alike)?);
        }
        let words = setup.settings.chunks_exact(8);
        let settings: Vec<u64> = words.map(bytemuck::pod_read_unaligned).collect();
        let arrays: Vec<_> = stores.iter().flat_map(Store::arrays).collect();
        let object = link(&setup.file.bpf)?;
        let counters = manifest.counters.iter();
        let counters = counters.map(|it| it.as_ref().map(|(name, drops)| (name.as_str(), *drops)));
        let made = Made::new(
            &manifest.name,
            counters,
            Some(object),
            native(&settings, &arrays)?,
        );
        let instance = Instance::made(dataplane, made, &settings, arrays)?;
        Ok(Self {
            instance,
            stores,
            emptied,
        })
    }

    /// For chains.
    pub fn instance(&self) -> &Instance {
        &self.instance
    }

    /// Its tables and arrays.
    pub fn stores(&self) -> &[Store] {
        &self.stores
    }

    /// Those that the instance before had with other types, and that began empty.
    pub fn emptied(&self) -> &[String] {
        &self.emptied
    }
}

/// The example `rate-limiter` as a built-in function, to be timed beside `setup`, its outside build.
pub fn built_in_limiter(dataplane: &Dataplane, setup: &Setup) -> Result<Instance> {
    let stores = Outside::new(dataplane, setup, None)?.stores;
    let settings: u64 = bytemuck::pod_read_unaligned(&setup.settings);
    Instance::new(
        dataplane,
        &LIMITER,
        &settings,
        stores.iter().flat_map(Store::arrays),
    )
}
