//! Keeps a function's panic from ending its thread, or from flooding the log.

use std::cell::{Cell, RefCell};
use std::io::Write;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Mutex, Once, PoisonError};
use std::time::{Duration, Instant};

/// The least time between two reports of one function's panics.
const PAUSE: Duration = Duration::from_secs(10);

thread_local! {
    static CATCHING: Cell<bool> = const { Cell::new(false) };
    static CAUGHT: RefCell<Option<String>> = const { RefCell::new(None) };
}

/// Runs `work`. If that panics, nothing is printed, and the error says where and why.
pub fn catch<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let usual = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            match cfg!(panic = "unwind") && CATCHING.get() {
                true => CAUGHT.set(Some(info.to_string().replacen('\n', " ", 1))),
                false => usual(info),
            }
        }));
    });
    let outer = CATCHING.replace(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(work));
    CATCHING.set(outer);
    outcome.map_err(|_| CAUGHT.take().unwrap_or_else(|| "panicked".into()))
}

/// When a function's panic was last reported.
#[derive(Default)]
pub(super) struct Reports(Mutex<Option<Instant>>);

impl Reports {
    pub fn tell(&self, function: &str, panic: &str) {
        let mut last = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if last.is_none_or(|last| last.elapsed() >= PAUSE) {
            *last = Some(Instant::now());
            // The message may quote a packet.
            let panic = panic.replace(char::is_control, " ");
            let _ = writeln!(
                std::io::stderr(),
                "error: `{function}` {panic}; its batch was dropped, \
                 and is counted in `{function}.panicked`"
            );
        }
    }
}
