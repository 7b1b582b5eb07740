//! Why a function refuses its settings.

use std::fmt;

use twinpath_plugin::rust::Section;

/// Why a function refuses its settings. The user sees it with the place in the file.
///
/// `?` makes one from any [`std::error::Error`].
#[derive(Debug)]
pub struct Error {
    message: String,
    key: Option<String>,
    help: Option<String>,
}

impl Error {
    /// An error that points at the section's name.
    pub fn new(message: impl fmt::Display) -> Self {
        Self {
            message: format!("{message:#}"),
            key: None,
            help: None,
        }
    }

    /// Points at the value of one of the section's keys, if the file sets it.
    #[must_use]
    pub fn at(mut self, key: &str) -> Self {
        self.key = Some(key.to_owned());
        self
    }

    /// Says what would work.
    #[must_use]
    pub fn help(mut self, help: impl fmt::Display) -> Self {
        self.help = Some(help.to_string());
        self
    }

    pub(super) fn report(&self, section: &mut Section) {
        section.error(self.key.as_deref(), &self.message, self.help.as_deref());
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl<E: std::error::Error> From<E> for Error {
    fn from(error: E) -> Self {
        let causes = std::iter::successors(error.source(), |&cause| cause.source());
        Self::new(causes.fold(error.to_string(), |text, cause| format!("{text}: {cause}")))
    }
}
