//! Timeouts that stretch on slow machines.

use std::sync::LazyLock;
use std::time::{Duration, Instant};
use std::{env, thread};

const POLL_INTERVAL: Duration = Duration::from_millis(2);

static SLOWDOWN: LazyLock<u32> = LazyLock::new(|| match env::var("TWINPATH_TEST_SLOW") {
    Ok(text) => match text.parse() {
        Ok(factor @ 1..) => factor,
        _ => panic!("TWINPATH_TEST_SLOW is {text:?}: use a whole number, 1 or more"),
    },
    Err(_) => 1,
});

/// Multiplies `timeout` by `TWINPATH_TEST_SLOW`, which emulated guests set.
///
/// Every timeout that this crate takes is scaled already; this is for the caller's own.
pub fn scaled(timeout: Duration) -> Duration {
    timeout * *SLOWDOWN
}

/// Polls `condition` until it holds, and returns whether it did within `timeout`.
#[must_use = "the condition may not hold"]
pub fn wait_until(timeout: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + scaled(timeout);
    loop {
        // Read the clock first, so that a thread that was held up gets one more look.
        let expired = Instant::now() >= deadline;
        if condition() {
            return true;
        }
        if expired {
            return false;
        }
        thread::sleep(scaled(POLL_INTERVAL));
    }
}
