//! The reader's thread, and how its facts reach the other threads.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::sync::{Arc, Mutex, Weak};
use std::thread::JoinHandle;

use nix::sys::eventfd::{EfdFlags, EventFd};

use super::facts::Facts;
use super::reader::Reader;

/// For what cannot wait for the control thread.
pub trait Listener: Send + Sync {
    /// No other facts are published until it returns.
    fn hear(&self, facts: &Arc<Facts>);
}

struct Newest {
    facts: Arc<Facts>,
    listeners: Vec<Weak<dyn Listener>>,
}

struct Shared {
    newest: Mutex<Newest>,
    changed: EventFd,
    stop: EventFd,
}

impl Shared {
    fn publish(&self, facts: Facts) {
        let mut newest = self.newest.lock().unwrap();
        newest.facts = Arc::new(facts);
        // It fails only if it is readable already.
        let _ = self.changed.write(1);
        for listener in newest.listeners.iter().filter_map(Weak::upgrade) {
            listener.hear(&newest.facts);
        }
    }
}

/// The reader's thread, until this is dropped. Its descriptor is readable when there are new facts.
pub(super) struct Following {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

impl Following {
    /// Returns the first facts too.
    pub fn start(pin_dir: &Path) -> io::Result<(Arc<Facts>, Self)> {
        let event = || EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK);
        let mut reader = Reader::new(pin_dir);
        let facts = Arc::new(reader.facts());
        let shared = Arc::new(Shared {
            newest: Mutex::new(Newest {
                facts: facts.clone(),
                listeners: Vec::new(),
            }),
            changed: event()?,
            stop: event()?,
        });
        let theirs = shared.clone();
        let follow = move || {
            while reader.wait(&theirs.stop) {
                reader.listen();
                if reader.catch_up() {
                    theirs.publish(reader.facts());
                }
            }
        };
        let thread = std::thread::Builder::new().name("host-filters".into());
        let thread = Some(thread.spawn(follow)?);
        Ok((facts, Self { shared, thread }))
    }

    /// `None` if they have been taken.
    pub fn take(&self) -> Option<Arc<Facts>> {
        self.shared.changed.read().ok()?;
        Some(self.shared.newest.lock().unwrap().facts.clone())
    }

    pub fn publisher(&self) -> Publisher {
        Publisher(self.shared.clone())
    }
}

/// Any thread may have one.
pub struct Publisher(Arc<Shared>);

impl Publisher {
    /// Tells `listener` the newest facts, and then each change, until its other owners drop it.
    pub fn subscribe(&self, listener: Arc<dyn Listener>) {
        let mut newest = self.0.newest.lock().unwrap();
        listener.hear(&newest.facts);
        newest.listeners.retain(|it| it.strong_count() > 0);
        newest.listeners.push(Arc::downgrade(&listener));
    }
}

impl AsFd for Following {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.shared.changed.as_fd()
    }
}

impl Drop for Following {
    fn drop(&mut self) {
        if self.shared.stop.write(1).is_ok() {
            self.thread.take().map(JoinHandle::join);
        }
    }
}
