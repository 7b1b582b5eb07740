//! What can go wrong off the packet path.

use std::io;

/// A failure to set the data path up.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {what}: {cause}{}", cure(cause))]
    System {
        /// What was tried, as a verb and its object.
        what: String,
        /// The kernel's answer.
        cause: io::Error,
    },
    /// The kernel would not take a program.
    #[error(
        "the kernel refused the BPF program of `{function}` (twinpath needs Linux 6.1):\n{log}"
    )]
    Refused {
        /// The function that the program was built from.
        function: &'static str,
        /// The end of the loader's and the verifier's messages.
        log: String,
    },
    /// The verifier found fault with a plugin.
    #[error("the kernel's verifier refused `{function}`\n{explanation}")]
    Unverified {
        function: &'static str,
        /// The line of its source, the verifier's words, and the likely cause.
        explanation: String,
    },
    /// Such a function's file cannot be used.
    #[error(transparent)]
    Plugin(#[from] Mistake),
}

/// The result of setting the data path up.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// The failure that the last system call left in `errno`.
    pub(crate) fn last(what: impl Into<String>) -> Self {
        Self::system(what, io::Error::last_os_error())
    }

    pub(crate) fn system(what: impl Into<String>, cause: impl Into<io::Error>) -> Self {
        Self::System {
            what: what.into(),
            cause: cause.into(),
        }
    }

    /// The system's error number, if it gave one.
    pub fn errno(&self) -> Option<i32> {
        match self {
            Self::System { cause, .. } => cause.raw_os_error(),
            _ => None,
        }
    }
}

/// Checks the result of a libbpf call, which is a negative error number on failure.
pub(crate) fn check(result: i32, what: impl FnOnce() -> String) -> Result<i32> {
    if result >= 0 {
        return Ok(result);
    }
    let cause = io::Error::from_raw_os_error(-result);
    Err(Error::System {
        what: what(),
        cause,
    })
}

fn cure(cause: &io::Error) -> &'static str {
    match cause.raw_os_error() {
        Some(libc::EPERM) => "\nhelp: run as root, or with CAP_BPF, CAP_PERFMON and CAP_NET_ADMIN",
        Some(libc::ENOMEM) => "\nhelp: free some memory, or configure smaller tables",
        _ => "",
    }
}

/// A cause and its cure, as they are shown to the user.
#[derive(Debug, thiserror::Error)]
#[error("{message}\nhelp: {help}")]
pub struct Mistake {
    pub message: String,
    pub help: String,
}
