//! Keeps the screen up to date. Keys, signals and the instance each have a thread, so that an
//! instance that does not answer cannot keep the user from leaving.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::{Context, Result};
use ratatui::Terminal;
use ratatui::backend::CrosstermBackend;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers};
use ratatui::crossterm::{cursor, execute, terminal};
use twinpath_core::control::Client;
use twinpath_daemon::activity::Activity;
use twinpath_linux::Signal::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use twinpath_linux::Signals;

use super::screen;

/// The first figures come after this long, whatever the interval is.
const FIRST_INTERVAL: Duration = Duration::from_millis(200);
/// Large tables take a while to walk. They are then left alone for this many times as long.
const REST: u32 = 4;
const LONGEST_REST: Duration = Duration::from_secs(2);
/// Figures that are this late are no longer shown.
const PATIENCE: Duration = Duration::from_secs(5);

enum News {
    Measured(Result<Box<Activity>, String>),
    Resized,
    Quit,
}

/// Gives the terminal back when it is dropped, by a panic too.
struct Takeover;

impl Takeover {
    fn begin() -> io::Result<Self> {
        terminal::enable_raw_mode()?;
        let takeover = Self;
        execute!(io::stdout(), terminal::EnterAlternateScreen)?;
        Ok(takeover)
    }
}

impl Drop for Takeover {
    fn drop(&mut self) {
        // These fail only if the terminal has gone.
        let _ = execute!(io::stdout(), terminal::LeaveAlternateScreen, cursor::Show);
        let _ = terminal::disable_raw_mode();
    }
}

pub fn run(client: Client, interval: Duration, limit: usize) -> Result<()> {
    let first = super::measure(&client, FIRST_INTERVAL.min(interval), limit)?;
    let (sender, news) = mpsc::channel();
    let signals = Signals::catch(&[SIGHUP, SIGINT, SIGQUIT, SIGTERM])?;
    let _takeover = Takeover::begin().context("cannot use the terminal")?;

    let (for_signals, for_keys) = (sender.clone(), sender.clone());
    thread::spawn(move || {
        let _ = signals.wait(None);
        for_signals.send(News::Quit)
    });
    thread::spawn(move || while for_keys.send(next_key()).is_ok() {});
    thread::spawn(move || measure(&client, interval, limit, &sender));
    show(first, &news, interval + PATIENCE)
}

fn next_key() -> News {
    let quits = |key: KeyEvent| match key.code {
        KeyCode::Char('q' | 'Q') | KeyCode::Esc => true,
        KeyCode::Char('c' | 'd') => key.modifiers.contains(KeyModifiers::CONTROL),
        _ => false,
    };
    loop {
        match event::read() {
            Ok(Event::Resize(..)) => return News::Resized,
            Ok(Event::Key(key)) if quits(key) => return News::Quit,
            Ok(_) => {}
            Err(_) => return News::Quit,
        }
    }
}

fn measure(client: &Client, interval: Duration, limit: usize, news: &Sender<News>) {
    loop {
        let start = Instant::now();
        let measured = super::measure(client, interval, limit).map(Box::new);
        let rest = match measured {
            Ok(_) => LONGEST_REST.min(start.elapsed().saturating_sub(interval) * REST),
            Err(_) => interval,
        };
        let measured = measured.map_err(|error| format!("{error:#}"));
        if news.send(News::Measured(measured)).is_err() {
            return;
        }
        thread::sleep(rest);
    }
}

fn show(first: Activity, news: &Receiver<News>, patience: Duration) -> Result<()> {
    let mut terminal = Terminal::new(CrosstermBackend::new(io::stdout()))?;
    terminal.clear()?;
    let mut shown: Result<_, String> = Ok(Box::new(first));
    loop {
        terminal.draw(|frame| match &shown {
            Ok(activity) => screen::activity(frame, activity),
            Err(why) => screen::trouble(frame, why),
        })?;
        match news.recv_timeout(patience) {
            Ok(News::Measured(measured)) => shown = measured,
            Ok(News::Resized) => {}
            Err(RecvTimeoutError::Timeout) => {
                shown = Err("the instance does not answer; it may be reloading".into());
            }
            Ok(News::Quit) | Err(RecvTimeoutError::Disconnected) => return Ok(()),
        }
    }
}
