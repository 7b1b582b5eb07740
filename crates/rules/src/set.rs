//! An ordered list of rules, and where each was written.

use std::fmt;
use std::path::{Path, PathBuf};

use crate::diagnostic::Diagnostic;
use crate::rule::Rule;

/// The rules of one firewall, with every `include` expanded. Duplicates stay.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RuleSet {
    /// The first match wins.
    pub rules: Vec<Rule>,
    /// Apart from the rules, so that it can be kept once they are compiled and freed.
    pub origins: Origins,
}

impl RuleSet {
    /// An error about the rule at `index`, for a fault that is found after parsing.
    ///
    /// The file may have changed since, so the rule is shown as it was understood.
    pub fn error(&self, index: usize, message: &str, help: &str) -> Diagnostic {
        self.locate(index, Diagnostic::error(message, help))
    }

    /// Likewise, a warning.
    pub fn warning(&self, index: usize, message: &str, help: &str) -> Diagnostic {
        self.locate(index, Diagnostic::warning(message, help))
    }

    fn locate(&self, index: usize, diagnostic: Diagnostic) -> Diagnostic {
        let (Some(rule), Some(origin)) = (self.rules.get(index), self.origins.get(index)) else {
            return diagnostic;
        };
        let text = rule.to_string();
        diagnostic.at(origin.path, origin.line as usize, &text, 0..text.len())
    }

    /// The index of the first `allow established`.
    pub fn established(&self) -> Option<usize> {
        self.rules.iter().position(|rule| rule.established)
    }
}

/// Maps a rule's index to its file and line, in four bytes a rule.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Origins {
    lines: Vec<u32>,
    /// For each stretch of rules from one file: the index of its first rule, and the file.
    files: Vec<(usize, PathBuf)>,
}

/// Where a rule was written. Displays as `file:line`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin<'a> {
    /// The rule file, or the configuration file for a rule written there.
    pub path: &'a Path,
    /// From 1.
    pub line: u32,
}

impl Origins {
    /// The memory that it takes, but for the files' names.
    pub fn bytes(&self) -> usize {
        self.lines.capacity() * size_of::<u32>()
    }

    /// The origin of the rule at `index`.
    pub fn get(&self, index: usize) -> Option<Origin<'_>> {
        let line = *self.lines.get(index)?;
        let stretch = self.files.partition_point(|(first, _)| *first <= index) - 1;
        let path = &self.files[stretch].1;
        Some(Origin { path, line })
    }

    pub(crate) fn push(&mut self, path: &Path, line: u32) {
        // As strings: comparing paths goes component by component.
        let last = self.files.last().map(|(_, last)| last.as_os_str());
        if last != Some(path.as_os_str()) {
            self.files.push((self.lines.len(), path.to_owned()));
        }
        self.lines.push(line);
    }

    pub(crate) fn shrink_to_fit(&mut self) {
        self.lines.shrink_to_fit();
    }
}

impl fmt::Display for Origin<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.path.display(), self.line)
    }
}
