//! Names the function whose native code has ended the process.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::sync::{Once, OnceLock};
use std::{mem, ptr};

use crate::made::intern;

const FAULTS: [c_int; 5] = [
    libc::SIGSEGV,
    libc::SIGBUS,
    libc::SIGILL,
    libc::SIGFPE,
    libc::SIGTRAP,
];

/// What each of them did before, such as Rust's report of a stack overflow.
static USUAL: OnceLock<[libc::sigaction; FAULTS.len()]> = OnceLock::new();

thread_local! {
    static RUNNING: Cell<&'static str> = const { Cell::new("") };
}

/// The line for stderr, made beforehand because a signal handler cannot allocate.
pub(super) struct LastWords(&'static str);

impl LastWords {
    pub fn of(function: &str) -> Self {
        static HANDLER: Once = Once::new();
        HANDLER.call_once(install);
        let function = function.escape_debug();
        Self(intern(&format!(
            "error: the native code built from {function}.c has crashed, which ends the process\n"
        )))
    }

    /// They are said if this thread faults within `work`.
    pub fn around(&self, work: impl FnOnce()) {
        RUNNING.set(self.0);
        work();
        RUNNING.set("");
    }
}

fn install() {
    // SAFETY: all zeroes is a valid action, and the handler calls only what a handler may.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        USUAL.get_or_init(|| {
            FAULTS.map(|signal| {
                libc::sigaction(signal, ptr::null(), &mut action);
                action
            })
        });
        action = mem::zeroed();
        action.sa_sigaction = on_fault as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        for signal in FAULTS {
            libc::sigaction(signal, &action, ptr::null_mut());
        }
    }
}

/// Steps aside, so that the instruction faults again and the usual action follows.
extern "C" fn on_fault(signal: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes a valid `info`, and these calls are safe in a handler.
    unsafe {
        let was_sent = (*info).si_code <= 0;
        let words = RUNNING.get();
        if !was_sent && !words.is_empty() {
            libc::write(libc::STDERR_FILENO, words.as_ptr().cast(), words.len());
        }
        for (fault, usual) in FAULTS.into_iter().zip(USUAL.get().into_iter().flatten()) {
            if fault == signal {
                libc::sigaction(signal, usual, ptr::null_mut());
            }
        }
        // These would not come again by themselves.
        if was_sent || signal == libc::SIGTRAP {
            libc::raise(signal);
        }
    }
}
