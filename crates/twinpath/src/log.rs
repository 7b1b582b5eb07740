//! A running instance's log, on standard error.

use std::io::{self, IsTerminal, Write};
use std::os::unix::fs::MetadataExt;
use std::{env, fs};

use tracing::{Level, Metadata};
use tracing_subscriber::fmt::MakeWriter;

/// `TWINPATH_LOG` may name the least level to show: `error`, `warn`, `info` or `debug`.
pub fn start() {
    let level = env::var("TWINPATH_LOG")
        .ok()
        .and_then(|level| level.parse().ok());
    let log = tracing_subscriber::fmt()
        .with_max_level(level.unwrap_or(Level::INFO))
        .with_target(false)
        .with_ansi(io::stderr().is_terminal() && env::var_os("NO_COLOR").is_none())
        // A closed or full log must not stop the forwarding.
        .log_internal_errors(false);
    match is_journal() {
        true => log.without_time().with_writer(Journal::INFO).init(),
        false => log.with_writer(io::stderr).init(),
    }
}

/// Whether standard error is systemd's journal. The variable alone may have been inherited.
fn is_journal() -> bool {
    let stream = fs::metadata("/proc/self/fd/2").map(|it| format!("{}:{}", it.dev(), it.ino()));
    stream.is_ok_and(|stream| env::var("JOURNAL_STREAM") == Ok(stream))
}

/// Begins each line with a syslog priority, which the journal takes off.
struct Journal(u8);

impl Journal {
    const INFO: Self = Self(6);
}

impl MakeWriter<'_> for Journal {
    type Writer = Self;

    fn make_writer(&self) -> Self {
        Self::INFO
    }

    fn make_writer_for(&self, event: &Metadata<'_>) -> Self {
        match *event.level() {
            Level::ERROR => Self(3),
            Level::WARN => Self(4),
            Level::INFO => Self::INFO,
            _ => Self(7),
        }
    }
}

impl Write for Journal {
    /// It is given a whole event at a time.
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        let text = String::from_utf8_lossy(event);
        let lines = text.lines().map(|line| format!("<{}>{line}\n", self.0));
        io::stderr().write_all(lines.collect::<String>().as_bytes())?;
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
