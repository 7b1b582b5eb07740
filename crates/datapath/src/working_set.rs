//! Estimates how much of a function's memory packets are touching, at no cost to them.
//!
//! A packet leaves a trace in the entry that it hits: a count, or a later expiry. So a sample of
//! cache lines is read again and again, and the share that keeps changing is that of the whole.

use std::sync::atomic::Ordering;

use crate::layout::SESSION_GRAIN;
use crate::{Array, FunctionInstance};

const SAMPLES: usize = 1024;
const LINE_WORDS: usize = 8;
/// A busy session's expiry changes once a second.
const MEMORY_SECONDS: f64 = 1.2;
/// Or, in a table with action lines, once a grain.
const GRAIN_SECONDS: f64 = SESSION_GRAIN as f64 + MEMORY_SECONDS;

struct Line {
    array: Array,
    first_word: usize,
    sum: u64,
    /// For how long a change counts, and how much of that is left.
    memory: f64,
    seconds: f64,
}

impl Line {
    fn sum(&self) -> u64 {
        let words = self.array.words()[self.first_word..]
            .iter()
            .take(LINE_WORDS);
        words.fold(0, |sum, word| {
            sum.rotate_left(7) ^ word.load(Ordering::Relaxed)
        })
    }
}

/// Watches one instance. It keeps the instance's arrays alive.
pub struct WorkingSet {
    lines: Vec<Line>,
    /// That each of them stands for.
    bytes: usize,
}

impl WorkingSet {
    pub fn of(instance: &FunctionInstance) -> Self {
        // The first has the counters.
        let all = || instance.arrays.iter().skip(1);
        let arrays = || all().filter(|(name, _)| !name.ends_with("_lines"));
        let has_grain = |name: &str| {
            let lines = name
                .strip_suffix("_records")
                .map(|it| format!("{it}_lines"));
            all().any(|(name, array)| lines.as_deref() == Some(name) && array.count() > 1)
        };
        let words: usize = arrays().map(|(_, array)| array.words().len()).sum();
        let stride = words.div_ceil(SAMPLES * LINE_WORDS).max(1);
        let mut lines = Vec::new();
        for (name, array) in arrays() {
            let memory = if has_grain(name) {
                GRAIN_SECONDS
            } else {
                MEMORY_SECONDS
            };
            let words = array.words().len();
            let strata = (0..words.div_ceil(LINE_WORDS)).step_by(stride);
            let chosen = strata.map(|first| (first + fastrand::usize(..stride)) * LINE_WORDS);
            for first_word in chosen.filter(|&word| word < words) {
                let mut line = Line {
                    array: array.clone(),
                    first_word,
                    sum: 0,
                    memory,
                    seconds: 0.0,
                };
                line.sum = line.sum();
                lines.push(line);
            }
        }
        Self {
            lines,
            bytes: stride * LINE_WORDS * size_of::<u64>(),
        }
    }

    /// The bytes that were written of late. `seconds` have passed since the last
    /// look.
    pub fn look(&mut self, seconds: f64) -> usize {
        let mut touched = 0;
        for line in &mut self.lines {
            let sum = line.sum();
            let changed = std::mem::replace(&mut line.sum, sum) != sum;
            line.seconds = if changed {
                line.memory
            } else {
                line.seconds - seconds
            };
            touched += usize::from(line.seconds > 0.0);
        }
        touched * self.bytes
    }
}
