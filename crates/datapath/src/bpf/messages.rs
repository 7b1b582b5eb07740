//! What libbpf would print, for errors to quote.

use std::cell::RefCell;
use std::sync::Once;

use libbpf_rs::PrintLevel;

/// How much of the verifier's log an error shows.
const LOG_LINES: usize = 30;

thread_local! {
    static MESSAGES: RefCell<String> = const { RefCell::new(String::new()) };
}

/// Keeps libbpf from printing: its messages go into errors.
pub(super) fn catch_messages() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let keep = |_, message: String| MESSAGES.with_borrow_mut(|all| all.push_str(&message));
        libbpf_rs::set_print(Some((PrintLevel::Warn, keep)));
    });
}

/// Runs calls of libbpf. A failure comes with the end of what libbpf said meanwhile.
pub(crate) fn with_messages<T>(
    calls: impl FnOnce() -> libbpf_rs::Result<T>,
) -> std::result::Result<T, String> {
    catch_messages();
    MESSAGES.take();
    calls().map_err(|error| {
        let log = format!("{}{error:#}", MESSAGES.take());
        let lines: Vec<_> = log.lines().collect();
        lines[lines.len().saturating_sub(LOG_LINES)..].join("\n")
    })
}
