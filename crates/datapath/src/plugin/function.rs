//! An instance of a function from a file.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::crash::LastWords;
use super::library::Native;
use super::{FunctionFile, Store};
use crate::function::{LIMITER, REPARSE};
use crate::made::{Made, Run};
use crate::{Dataplane, Engine, FunctionInstance, Result, kernel};

/// A function's file, and what a configuration says of it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Setup {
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
        let plugin = Plugin::with(&dataplane, &small, &[], None)?;
        let port = kernel::PortMaps::new(&dataplane)?;
        let egress = kernel::Egress::new(&dataplane, &crate::egress::offline(&dataplane)?)?;
        let functions = [plugin.instance];
        let chain =
            kernel::Chain::load(&dataplane, &port, Default::default(), &functions, &egress)?;
        chain.head().verified_instructions()
    }
}

/// An instance, with its tables and arrays.
pub struct Plugin {
    instance: FunctionInstance,
    stores: Vec<Store>,
    emptied: Vec<String>,
}

impl Plugin {
    /// Loads the function's native code. It keeps those of `old`'s tables and arrays whose names
    /// and types are the same.
    pub fn new(dataplane: &Dataplane, setup: &Setup, old: Option<&Self>) -> Result<Self> {
        Self::after(dataplane, setup, old.map_or(&[], Self::stores))
    }

    /// Likewise, with the tables and arrays of an instance that another process had.
    pub fn after(dataplane: &Dataplane, setup: &Setup, old: &[Store]) -> Result<Self> {
        let native = Native::load(&setup.file.native)?;
        Self::with(dataplane, setup, old, Some(native))
    }

    /// Without `native`, it is only for the kernel engine.
    fn with(
        dataplane: &Dataplane,
        setup: &Setup,
        old: &[Store],
        native: Option<Native>,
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
        let mut arrays: Vec<_> = stores.iter().flat_map(Store::arrays).collect();
        let mut run: Box<Run> = Box::new(|_, _| ());
        if let Some(native) = native {
            arrays = native.arrange(dataplane, &arrays)?;
            run = user_stage(dataplane, &manifest.name, native)?;
        }
        let counters = manifest.counters.iter();
        let counters = counters.map(|it| it.as_ref().map(|(name, drops)| (name.as_str(), *drops)));
        let made = Made::new(&manifest.name, counters, Some(setup.file.bpf.clone()), run);
        let instance = FunctionInstance::made(dataplane, made, &settings, arrays)?;
        Ok(Self {
            instance,
            stores,
            emptied,
        })
    }

    pub fn instance(&self) -> &FunctionInstance {
        &self.instance
    }

    pub fn stores(&self) -> &[Store] {
        &self.stores
    }

    /// Those that the instance before had with other types, and that began empty.
    pub fn emptied(&self) -> &[String] {
        &self.emptied
    }
}

/// Runs the native code on a batch, and then parses each frame again.
fn user_stage(dataplane: &Dataplane, name: &str, native: Native) -> Result<Box<Run>> {
    let last_words = LastWords::of(name);
    let parser = FunctionInstance::new(dataplane, &REPARSE, &(), dataplane.fragment_arrays())?;
    Ok(Box::new(move |instance, batch| {
        let given = (batch.active, batch.active_count);
        // SAFETY: the chain gives the instance that `Plugin::with` has made for this code.
        last_words.around(|| unsafe { native.run(instance, batch) });
        (batch.active, batch.active_count) = given;
        let parser = parser.native();
        // SAFETY: the batch is as the chain gave it, and each frame has a verdict now.
        unsafe { (*parser.function).run.expect("every stage runs")(&parser, batch) };
    }))
}

/// The example `rate-limiter` as a built-in function, to be timed beside the plugin `setup`.
pub fn built_in_limiter(dataplane: &Dataplane, setup: &Setup) -> Result<FunctionInstance> {
    let stores = Plugin::new(dataplane, setup, None)?.stores;
    let settings: u64 = bytemuck::pod_read_unaligned(&setup.settings);
    FunctionInstance::new(
        dataplane,
        &LIMITER,
        &settings,
        stores.iter().flat_map(Store::arrays),
    )
}
