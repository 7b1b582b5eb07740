//! Functions that are made while the program runs, where the built-in ones are constants.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use crate::entry::{tp_batch, tp_function, tp_instance};
use crate::layout::TP_ROW_COUNTERS;

/// Gives every active frame of a batch a verdict, and leaves active those with `TP_NEXT`. All
/// workers call it at once. A panic in it ends the process.
pub(crate) type Run = dyn Fn(&tp_instance, &mut tp_batch) + Send + Sync;

/// Such a function. [`FunctionInstance::made`](crate::FunctionInstance::made) puts it into chains.
#[repr(C)]
pub(crate) struct Made {
    /// First, so that `enter` finds the rest from it.
    native: tp_function,
    pub name: &'static str,
    /// By number: the name, if it is in use, and whether it is a reason for drops.
    pub counters: Vec<Option<(&'static str, bool)>>,
    /// How many rows they take, with any unused ones that it was made with.
    pub counter_rows: usize,
    /// Its BPF build, if it has one.
    pub object: Option<Vec<u8>>,
    run: Box<Run>,
}

// SAFETY: the pointers in `native` are null, and the rest is `Send` and `Sync`.
unsafe impl Send for Made {}
// SAFETY: as above.
unsafe impl Sync for Made {}

impl Made {
    pub fn new<'a>(
        name: &str,
        counters: impl IntoIterator<Item = Option<(&'a str, bool)>>,
        object: Option<Vec<u8>>,
        run: Box<Run>,
    ) -> Arc<Self> {
        // SAFETY: all zeroes is null pointers.
        let mut native: tp_function = unsafe { std::mem::zeroed() };
        native.run = Some(enter);
        let named = |(name, drops)| (intern(name), drops);
        let mut counters = Vec::from_iter(counters.into_iter().map(|it| it.map(named)));
        let counter_rows = counters.len().div_ceil(TP_ROW_COUNTERS as usize).max(1);
        let last = counters.iter().rposition(Option::is_some);
        counters.truncate(last.map_or(0, |last| last + 1));
        Arc::new(Self {
            native,
            name: intern(name),
            counters,
            counter_rows,
            object,
            run,
        })
    }

    /// Valid while `self` lives.
    pub fn native(&self) -> *const tp_function {
        std::ptr::from_ref(self).cast()
    }
}

unsafe extern "C" fn enter(instance: *const tp_instance, batch: *mut tp_batch) {
    // SAFETY: the chain passes a live instance, whose function is from `Made::native`, and a batch
    // that is this thread's alone.
    unsafe { ((*(*instance).function.cast::<Made>()).run)(&*instance, &mut *batch) }
}

/// Keeps one copy of each name for good, so that reloads take no more memory.
pub(crate) fn intern(name: &str) -> &'static str {
    static NAMES: Mutex<BTreeSet<&'static str>> = Mutex::new(BTreeSet::new());
    let mut names = NAMES.lock().expect("nothing panics with it");
    let name = names
        .get(name)
        .copied()
        .unwrap_or_else(|| String::from(name).leak());
    names.insert(name);
    name
}
