//! A running instance's log, on standard error.

use std::io::{self, IsTerminal, Write};
use std::os::unix::fs::MetadataExt;
use std::{env, fs};

use tracing::{Level, Metadata};
use tracing_appender::non_blocking::{NonBlocking, WorkerGuard};
use tracing_subscriber::fmt::MakeWriter;
use twinpath_linux::without_signals;

/// `TWINPATH_LOG` may name the least level to show: `error`, `warn`, `info` or `debug`.
///
/// A pipe, a socket or a terminal may not be read, which must hold nothing up. So a thread writes
/// to those, until the result is dropped.
pub fn start() -> io::Result<Option<WorkerGuard>> {
    let level = env::var("TWINPATH_LOG")
        .ok()
        .and_then(|level| level.parse().ok());
    let log = tracing_subscriber::fmt()
        .with_max_level(level.unwrap_or(Level::INFO))
        .with_target(false)
        .with_ansi(io::stderr().is_terminal() && env::var_os("NO_COLOR").is_none())
        // A closed or full log must not stop the forwarding.
        .log_internal_errors(false);
    let stderr = fs::metadata("/proc/self/fd/2");
    if stderr.as_ref().is_ok_and(fs::Metadata::is_file) {
        log.with_writer(io::stderr).init();
        return Ok(None);
    }
    let (queue, writing) = without_signals(|| tracing_appender::non_blocking(io::stderr()))?;
    // The variable alone may have been inherited.
    let is_journal =
        |it: fs::Metadata| env::var("JOURNAL_STREAM") == Ok(format!("{}:{}", it.dev(), it.ino()));
    match stderr.is_ok_and(is_journal) {
        true => (log
            .without_time()
            .with_writer(Journal(Journal::INFO, queue)))
        .init(),
        false => log.with_writer(queue).init(),
    }
    Ok(Some(writing))
}

/// Begins each line with a syslog priority, which systemd's journal takes off.
struct Journal(u8, NonBlocking);

impl Journal {
    const INFO: u8 = 6;
}

impl MakeWriter<'_> for Journal {
    type Writer = Self;

    fn make_writer(&self) -> Self {
        Self(self.0, self.1.clone())
    }

    fn make_writer_for(&self, event: &Metadata<'_>) -> Self {
        let priority = match *event.level() {
            Level::ERROR => 3,
            Level::WARN => 4,
            Level::INFO => Self::INFO,
            _ => 7,
        };
        Self(priority, self.1.clone())
    }
}

impl Write for Journal {
    /// It is given a whole event at a time.
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        let text = String::from_utf8_lossy(event);
        let lines = text.lines().map(|line| format!("<{}>{line}\n", self.0));
        self.1.write_all(lines.collect::<String>().as_bytes())?;
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
