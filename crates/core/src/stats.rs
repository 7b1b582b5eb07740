//! Where the kinds of function report to. `status`, `replay`, `top` and the metrics all ask the same
//! way, and each keeps what it shows.

use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::fmt::Display;

use crate::metrics::{Metric, Page, Value};
use crate::status::{Fill, Part, Parts};

/// The results of walks over tables, for as long as they are to be used again.
#[derive(Default)]
pub struct Walks(HashMap<(TypeId, String), Box<dyn Any + Send>>);

#[derive(Default)]
pub struct Stats<'a> {
    /// The second at which entries must be alive to count.
    pub now: u32,
    /// How many of each function's rules to list.
    pub rules: usize,
    /// The managers' [snapshots](crate::manager::Manager::snapshot).
    pub snapshots: &'a [Box<dyn Any + Send>],
    /// `None` if there is no time to walk tables.
    pub walks: Option<&'a mut Walks>,
    pub parts: Option<&'a mut Parts>,
    pub page: Option<&'a mut Page>,
    /// Every table that can run full.
    pub tables: Vec<Fill>,
}

impl<'a> Stats<'a> {
    /// What `walk` finds in the tables of the function `name` at a given second, or has found lately.
    pub fn walk<T: Any + Send + Clone>(
        &mut self,
        name: &str,
        walk: impl FnOnce(u32) -> T,
    ) -> Option<T> {
        let entry = self
            .walks
            .as_mut()?
            .0
            .entry((TypeId::of::<T>(), name.into()));
        entry
            .or_insert_with(|| Box::new(walk(self.now)))
            .downcast_ref()
            .cloned()
    }

    /// A manager's snapshot. There is none unless an instance runs.
    pub fn live<T: Any>(&self) -> Option<&'a T> {
        self.snapshots.iter().find_map(|it| it.downcast_ref())
    }

    pub fn part(&mut self, part: &impl Part) {
        self.parts.iter_mut().for_each(|parts| parts.put(part));
    }

    pub fn metric<const N: usize>(
        &mut self,
        metric: &Metric<N>,
        labels: [&dyn Display; N],
        value: impl Into<Value>,
    ) {
        if let Some(page) = &mut self.page {
            page.add(metric, labels, value);
        }
    }

    /// `evicted` is `None` if the table does not count that.
    pub fn table(
        &mut self,
        function: &str,
        table: &str,
        entries: u64,
        room: usize,
        evicted: Option<u64>,
    ) {
        self.tables.push(Fill {
            function: function.into(),
            table: table.into(),
            entries,
            max_entries: room as u64,
            evicted,
        });
    }
}

/// The length of a measurement, in seconds.
#[derive(Clone, Copy)]
pub struct Interval(pub f64);

impl Interval {
    pub fn rate(self, before: u64, after: u64) -> f64 {
        (after.saturating_sub(before) as f64 / self.0 * 100.0).round() / 100.0
    }
}
