//! Functions, and their instances.

use std::ffi::{CStr, c_char};
use std::sync::Arc;

use bytemuck::Pod;

use crate::doorbell::Doorbell;
use crate::entry::{tp_function, tp_instance};
use crate::layout::{self, tp_counters};
use crate::made::{Made, intern};
use crate::{Array, Dataplane, Result};

/// One C file, in both of its builds.
pub struct Function {
    pub(crate) name: &'static str,
    pub(crate) object: &'static [u8],
    /// The build for TC, if it has an `outbound` step.
    pub(crate) outbound: Option<&'static [u8]>,
    native: fn() -> &'static tp_function,
}

macro_rules! function {
    ($name:literal, $symbol:ident, $object:expr, $outbound:expr) => {{
        unsafe extern "C" {
            static $symbol: tp_function;
        }
        Function {
            name: $name,
            object: $object,
            outbound: $outbound,
            // SAFETY: the C defines the symbol as a constant.
            native: || unsafe { &$symbol },
        }
    }};
}

/// One for each stage, and for each C file in `functions/*/c`, under that file's name.
pub mod built_in {
    use super::{Function, tp_function};

    include!(concat!(env!("OUT_DIR"), "/functions.rs"));
}

pub(crate) use self::built_in::{EGRESS, INGRESS, LIMITER, NOTHING, REPARSE};

/// The array that `function.h` declares for every function.
const COUNTERS: &str = "tp_counters";

fn static_str(name: *const c_char) -> Option<&'static str> {
    // SAFETY: a name in a `tp_function` is null or a string literal.
    let name = (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) })?;
    Some(name.to_str().expect("names are ASCII"))
}

/// With so many `rows` for each CPU slot and port.
fn counter_array(dataplane: &Dataplane, rows: usize) -> Result<Array> {
    let count = dataplane.cpu_slot_count() * dataplane.port_count() * rows;
    Ok(dataplane.array::<tp_counters>(count)?.share())
}

impl Function {
    /// How many rows of counters it has for each CPU slot and port.
    fn counter_rows(&self) -> usize {
        // SAFETY: it points to a constant.
        unsafe { *(self.native)().more_rows as usize + 1 }
    }

    /// The name and element size of each array that it declares, in the order of their slots.
    fn arrays(&self) -> impl Iterator<Item = (&'static str, usize)> {
        (self.native)().arrays.iter().map_while(|info| {
            // SAFETY: each points to a constant.
            let info = unsafe { &**info };
            Some((static_str(info.name)?, info.element_size as usize))
        })
    }
}

/// One of a function's counters, summed over the CPU slots.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Counter {
    pub name: &'static str,
    /// Whether it is a reason for drops.
    pub drops: bool,
    pub value: u64,
}

/// A function with its settings and arrays. Clones share them.
#[derive(Clone)]
pub struct FunctionInstance {
    pub(crate) function: &'static Function,
    /// A function that was made at run time, which then runs in the place of `function`.
    pub(crate) made: Option<Arc<Made>>,
    pub(crate) settings: Arc<[u64]>,
    /// In the order of the function's slots, which begin with the counters.
    pub(crate) arrays: Vec<(&'static str, Array)>,
    ports: usize,
    pub(crate) doorbell: Option<Arc<Doorbell>>,
    pub(crate) needs_grace: bool,
}

impl FunctionInstance {
    /// Binds `arrays` to the function by the names that its C gives them.
    ///
    /// # Panics
    /// If the settings or the arrays are not those that the C declares.
    pub fn new<S: Pod>(
        dataplane: &Dataplane,
        function: &'static Function,
        settings: &S,
        arrays: impl IntoIterator<Item = (impl AsRef<str>, Array)>,
    ) -> Result<Self> {
        // SAFETY: it points to a constant.
        let settings_size = unsafe { *(function.native)().settings_size };
        assert_eq!(
            size_of::<S>(),
            settings_size as usize,
            "settings of {}",
            function.name
        );
        let ports = dataplane.port_count();
        let counters = counter_array(dataplane, function.counter_rows())?;
        let given: Vec<_> = arrays.into_iter().collect();
        let bind = |(name, element_size)| {
            let found = given
                .iter()
                .find(|(given, _)| given.as_ref() == name)
                .map(|(_, array)| array);
            let array = found.or((name == COUNTERS).then_some(&counters));
            let array = array.unwrap_or_else(|| panic!("{} needs `{name}`", function.name));
            assert_eq!(array.element_size(), element_size, "elements of `{name}`");
            (name, array.clone())
        };
        let arrays: Vec<_> = function.arrays().map(bind).collect();
        assert_eq!(arrays.len(), given.len() + 1, "arrays of {}", function.name);
        let words = bytemuck::bytes_of(settings).chunks_exact(8);
        let settings = words.map(bytemuck::pod_read_unaligned::<u64>).collect();
        Ok(Self {
            function,
            made: None,
            settings,
            arrays,
            ports,
            doorbell: None,
            needs_grace: false,
        })
    }

    pub fn without_arrays<S: Pod>(
        dataplane: &Dataplane,
        function: &'static Function,
        settings: &S,
    ) -> Result<Self> {
        Self::new(dataplane, function, settings, Vec::<(&str, Array)>::new())
    }

    /// An instance of a function that was made at run time. `arrays` follow its counters.
    pub(crate) fn made(
        dataplane: &Dataplane,
        made: Arc<Made>,
        settings: &[u64],
        arrays: impl IntoIterator<Item = (String, Array)>,
    ) -> Result<Self> {
        let counters = (COUNTERS, counter_array(dataplane, made.counter_rows)?);
        let arrays = (arrays.into_iter()).map(|(name, array)| (intern(&name), array));
        let arrays: Vec<_> = [counters].into_iter().chain(arrays).collect();
        assert!(arrays.len() <= layout::TP_MAX_ARRAYS as usize);
        Ok(Self {
            function: &NOTHING,
            made: Some(made),
            settings: settings.into(),
            arrays,
            ports: dataplane.port_count(),
            doorbell: None,
            needs_grace: false,
        })
    }

    /// For a function that reads entries which are freed after a [`Grace`](crate::Grace).
    pub fn needing_grace(mut self) -> Self {
        self.needs_grace = true;
        self
    }

    /// Whether the programs that were loaded for one would do for the other.
    pub fn is_same(&self, other: &Self) -> bool {
        let mut arrays = self.arrays.iter().zip(&other.arrays).skip(1);
        Arc::ptr_eq(&self.settings, &other.settings) && arrays.all(|(a, b)| a.1.is_same(&b.1))
    }

    /// Counts on from where the instance that this one replaces has got to, if it is of the same
    /// function.
    pub fn succeeding(mut self, old: &Self) -> Self {
        let same = match (&self.made, &old.made) {
            (None, None) => std::ptr::eq(self.function, old.function),
            (Some(new), Some(old)) => new.counters.starts_with(&old.counters),
            _ => false,
        };
        if same && (self.ports, self.counter_rows()) == (old.ports, old.counter_rows()) {
            self.arrays[0] = old.arrays[0].clone();
        }
        self
    }

    /// Its counters, for the packets of one port.
    pub fn counters(&self, port: u16) -> Vec<Counter> {
        let (_, array) = &self.arrays[0];
        let (per_row, per_port) = (layout::TP_ROW_COUNTERS as usize, self.counter_rows());
        let named = (0..per_port * per_row).filter_map(|at| {
            let (name, drops) = self.counter_info(at)?;
            let first = usize::from(port) * per_port + at / per_row;
            let rows = (first..array.count()).step_by(self.ports * per_port);
            let value = rows.map(|row| array.read::<u64>(row * per_row + at % per_row));
            let value = value.sum();
            Some(Counter { name, drops, value })
        });
        named.collect()
    }

    fn counter_rows(&self) -> usize {
        let made = self.made.as_ref();
        made.map_or(self.function.counter_rows(), |made| made.counter_rows)
    }

    /// The name of a counter that is in use, and whether it is a reason for drops.
    fn counter_info(&self, at: usize) -> Option<(&'static str, bool)> {
        if let Some(made) = &self.made {
            return *made.counters.get(at)?;
        }
        assert!(at < layout::TP_MAX_COUNTERS as usize);
        // SAFETY: `counters` points to a constant array of that length.
        let info = unsafe { &*(self.function.native)().counters.add(at) };
        Some((static_str(info.name)?, info.drops))
    }

    /// Whether its function has a step for what Linux sends.
    pub fn has_outbound(&self) -> bool {
        self.function.outbound.is_some()
    }

    /// The memory that its arrays take.
    pub fn bytes(&self) -> usize {
        self.arrays.iter().map(|(_, array)| array.bytes()).sum()
    }

    /// Valid while `self` or a clone of it lives.
    pub(crate) fn native(&self) -> tp_instance {
        // SAFETY: all zeroes is null pointers and empty spans.
        let mut native: tp_instance = unsafe { std::mem::zeroed() };
        native.function = match &self.made {
            Some(made) => made.native(),
            None => (self.function.native)(),
        };
        native.settings = self.settings.as_ptr().cast();
        for (span, (_, array)) in native.arrays.iter_mut().zip(&self.arrays) {
            *span = array.span();
        }
        native
    }
}
