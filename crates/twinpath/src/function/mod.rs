//! What a function in Rust is, and how a program registers one.

mod error;
mod packet;
mod setup;

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitCode;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use serde::de::DeserializeOwned;
use twinpath_core::kind::{Kind, register};
use twinpath_plugin::rust::{self, Configured, Prototype, Run, Section};

pub use self::error::Error;
pub use self::packet::{Batch, Flow, Packet};
pub use self::setup::{Counter, Reason, Setup};

/// A network function that runs in the user engine.
///
/// [`new`](Self::new) makes one value, and each worker runs a clone of it. So a field is a
/// worker's own state, and needs no lock; what workers share goes behind an [`Arc`]. The two
/// directions of a connection may reach different workers.
pub trait Function: Clone + Send + 'static {
    /// The keys of its `[function.NAME]` section, other than `type`; `()` for none.
    ///
    /// If it is a struct, a key that is none of its fields is an error.
    type Settings: DeserializeOwned;

    /// Makes the function from its section.
    ///
    /// Whatever reads the file calls this: `run`, `check`, `replay` and each `reload`. The result
    /// may be discarded, as when another section has an error.
    fn new(settings: Self::Settings, setup: &mut Setup) -> Result<Self, Error>;

    /// Handles a batch. A packet that is neither dropped nor sent back goes on along the chain.
    ///
    /// The worker's other packets wait meanwhile, so this must not block. If it panics, the whole
    /// batch is dropped and counted as `NAME.panicked`, and the worker goes on with a new clone.
    fn run(&mut self, batch: &mut Batch<'_>);

    /// On `reload`, takes over shared state from the function of the same name and type.
    ///
    /// `old` is the value that the workers cloned, and not one of their clones, which end with the
    /// reload. Those are still running, and carry on if the reload fails. Counters need no help.
    fn inherit(&mut self, old: &Self) {
        let _ = old;
    }
}

/// The `twinpath` program, with more types of function.
#[derive(Default)]
#[must_use = "it does nothing until `main` is called"]
pub struct Program {
    types: Vec<rust::Type>,
    kinds: Vec<&'static dyn Kind>,
}

impl Program {
    /// With the built-in functions.
    pub fn new() -> Self {
        Self::default()
    }

    /// Lets a `[function.NAME]` section say `type = "type_name"`.
    ///
    /// If a built-in type has that name, now or in a later version, such a section means `F`.
    ///
    /// # Panics
    /// If this program has registered the name already.
    pub fn function<F: Function>(mut self, type_name: &str) -> Self {
        assert!(
            self.types.iter().all(|known| known.name != type_name),
            "the type `{type_name}` is registered twice"
        );
        self.types.push(rust::Type {
            name: type_name.to_owned(),
            build: build::<F>,
        });
        self
    }

    /// For the test of a built-in function that [the list](crate::BUILT_IN) lacks.
    #[doc(hidden)]
    pub fn built_in(mut self, kind: &'static dyn Kind) -> Self {
        self.kinds.push(kind);
        self
    }

    /// Runs the command that the process's arguments name.
    ///
    /// Call it before any thread is started: `run` blocks the signals that stop an instance, and
    /// only later threads inherit that.
    ///
    /// # Panics
    /// If it is called a second time in one process.
    pub fn main(self) -> ExitCode {
        if !self.types.is_empty() {
            rust::expect_notes();
        }
        let types = self.types.leak().iter().map(|it| it as &dyn Kind);
        let kinds = crate::BUILT_IN
            .iter()
            .copied()
            .chain(self.kinds)
            .chain(types);
        assert!(register(kinds.collect()), "a process has one program");
        crate::command_line()
    }
}

impl std::fmt::Debug for Program {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let types: Vec<_> = self.types.iter().map(|known| &known.name).collect();
        f.debug_struct("Program")
            .field("types", &types)
            .finish_non_exhaustive()
    }
}

fn build<F: Function>(section: &mut Section) -> Option<rust::Function> {
    let settings = section.settings()?;
    let mut setup = Setup::new(section.name(), section.file());
    let function = F::new(settings, &mut setup);
    let function = function.map_err(|error| error.report(section)).ok()?;
    Some(rust::Function {
        configured: Arc::new(Original(Mutex::new(Contained::new(function)))),
        counters: setup.into_counters(),
    })
}

/// A function whose destructor may panic. That is printed as usual, and ends nothing.
struct Contained<F>(Option<F>);

impl<F> Contained<F> {
    fn new(function: F) -> Self {
        Self(Some(function))
    }

    fn get(&mut self) -> &mut F {
        self.0.as_mut().expect("only the destructor takes it")
    }
}

impl<F> Drop for Contained<F> {
    fn drop(&mut self) {
        let _ = catch_unwind(AssertUnwindSafe(|| drop(self.0.take())));
    }
}

/// The value that workers clone. The lock spares a function being `Sync`.
struct Original<F>(Mutex<Contained<F>>);

impl<F> Original<F> {
    fn lock(&self) -> MutexGuard<'_, Contained<F>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<F: Function> Prototype for Original<F> {
    fn copy(&self) -> Run {
        let mut function = Contained::new(self.lock().get().clone());
        Box::new(move |batch| function.get().run(&mut Batch(batch)))
    }
}

impl<F: Function> Configured for Original<F> {
    fn as_any(&self) -> &dyn Any {
        self
    }

    fn inherit(&self, old: &dyn Any) {
        if let Some(old) = old.downcast_ref::<Self>() {
            self.lock().get().inherit(old.lock().get());
        }
    }

    fn prototype(self: Arc<Self>) -> Arc<dyn Prototype> {
        self
    }
}
