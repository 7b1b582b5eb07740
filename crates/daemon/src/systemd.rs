//! What an instance tells the service manager that started it. Without one, nothing is sent.

use std::time::{Duration, Instant};

use sd_notify::NotifyState;
use tracing::debug;

/// What the watchdog allows a reload, which holds the control thread for as long as it compiles.
const RELOAD_USEC: u32 = 30 * 60 * 1_000_000;

fn notify(states: &[NotifyState]) {
    if let Err(error) = sd_notify::notify(false, states) {
        debug!("cannot notify the service manager: {error}");
    }
}

/// The unit's `WatchdogSec`, if it has one.
fn watchdog_usec() -> Option<u64> {
    let mut usec = 0;
    sd_notify::watchdog_enabled(false, &mut usec).then_some(usec)
}

/// The instance is running until this is dropped.
pub(crate) struct Running {
    /// How often the watchdog is fed, if there is one.
    period: Option<Duration>,
    fed: Instant,
}

impl Running {
    /// For when packets are handled and commands are taken.
    pub fn announce() -> Self {
        notify(&[NotifyState::Ready]);
        Self {
            period: watchdog_usec().map(|usec| Duration::from_micros(usec / 4)),
            fed: Instant::now(),
        }
    }

    /// For each round of the control thread.
    pub fn feed_watchdog(&mut self) {
        if self.period.is_some_and(|it| self.fed.elapsed() >= it) {
            self.fed = Instant::now();
            notify(&[NotifyState::Watchdog]);
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        notify(&[NotifyState::Stopping]);
    }
}

/// The instance is reloading until this is dropped. A reload that fails leaves it as ready as before.
pub(crate) struct Reloading {
    /// The watchdog's usual timeout, if it has been lengthened.
    usual_usec: Option<u32>,
}

impl Reloading {
    pub fn announce() -> Self {
        let usual_usec = watchdog_usec().and_then(|usec| usec.try_into().ok());
        let usual_usec = usual_usec.filter(|&usec| usec < RELOAD_USEC);
        let mut states = vec![NotifyState::Reloading];
        states.extend(NotifyState::monotonic_usec_now());
        states.extend(usual_usec.map(|_| NotifyState::WatchdogUsec(RELOAD_USEC)));
        notify(&states);
        Self { usual_usec }
    }
}

impl Drop for Reloading {
    fn drop(&mut self) {
        let mut states = vec![NotifyState::Ready];
        states.extend(self.usual_usec.map(NotifyState::WatchdogUsec));
        notify(&states);
    }
}
