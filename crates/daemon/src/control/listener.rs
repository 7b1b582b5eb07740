//! Serves the clients of the control socket, each on a thread, so that none holds another up.

use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::thread;
use std::time::{Duration, Instant};

const MAX_CONNECTIONS: usize = 64;
/// How long a client has for its whole request, and may leave its reply unread.
const TIMEOUT: Duration = Duration::from_secs(5);
/// How long it has while all places are taken, and another client waits for one.
const TIMEOUT_IN_A_CROWD: Duration = Duration::from_millis(250);

/// A client. Reading from it and writing to it take a bounded time.
pub(super) struct Connection {
    pub socket: UnixStream,
    arrived: Instant,
    /// Since when it has been its turn, to ask or to read.
    turn: Mutex<Option<Instant>>,
}

/// Starts a thread that listens for as long as the process lives. `refuse` is for a
/// client that finds every place taken by one that waits for us. It must only write a few bytes.
pub(super) fn start(
    listener: UnixListener,
    serve: impl Fn(&Connection) + Send + Sync + 'static,
    refuse: impl Fn(&Connection) + Send + 'static,
) -> io::Result<()> {
    let serve = Arc::new(serve);
    let mut connections = Vec::new();
    let accept = move || {
        loop {
            let Ok((socket, _)) = listener.accept() else {
                // Out of descriptors, most likely.
                thread::sleep(Duration::from_millis(100));
                continue;
            };
            let has_room = make_room(&mut connections);
            let arrived = Instant::now();
            let connection = Arc::new(Connection {
                socket,
                arrived,
                turn: Mutex::new(Some(arrived)),
            });
            if has_room {
                connections.push(Arc::downgrade(&connection));
                let serve = serve.clone();
                // Without a thread the client is hung up on.
                let _ = thread::Builder::new().spawn(move || serve(&connection));
            } else {
                refuse(&connection);
            }
        }
    };
    thread::Builder::new()
        .name("control".into())
        .spawn::<_, ()>(accept)?;
    Ok(())
}

/// Hangs up on the slowest client if need be. False if all wait for us.
fn make_room(connections: &mut Vec<Weak<Connection>>) -> bool {
    loop {
        connections.retain(|connection| connection.strong_count() > 0);
        if connections.len() < MAX_CONNECTIONS {
            return true;
        }
        let turns = connections
            .iter()
            .enumerate()
            .filter_map(|(at, connection)| {
                let connection = connection.upgrade()?;
                let since = (*connection.turn())?;
                Some((since, at, connection))
            });
        let Some((since, at, slowest)) = turns.min_by_key(|(since, ..)| *since) else {
            return false;
        };
        if since.elapsed() < TIMEOUT_IN_A_CROWD {
            thread::sleep(Duration::from_millis(5));
        } else {
            // It may have gone just now.
            let _ = slowest.socket.shutdown(Shutdown::Both);
            connections.swap_remove(at);
        }
    }
}

impl Connection {
    fn turn(&self) -> MutexGuard<'_, Option<Instant>> {
        self.turn.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Its request is whole, and it keeps its place until the reply begins.
    pub fn has_asked(&self) {
        *self.turn() = None;
    }

    /// Lets it keep its place, and read as slowly as it likes from the socket that this gives.
    pub fn stay(&self) -> io::Result<&UnixStream> {
        *self.turn() = None;
        self.socket.set_write_timeout(None)?;
        Ok(&self.socket)
    }
}

impl Read for &Connection {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let late = || {
            let why = format!("it was not whole after {TIMEOUT:?}");
            io::Error::new(ErrorKind::TimedOut, why)
        };
        let left = TIMEOUT.checked_sub(self.arrived.elapsed());
        // A timeout that rounds to zero would be none.
        let left = left.ok_or_else(late)? + Duration::from_millis(1);
        self.socket.set_read_timeout(Some(left))?;
        match (&self.socket).read(buffer) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Err(late()),
            read => read,
        }
    }
}

impl Write for &Connection {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.turn().get_or_insert_with(Instant::now);
        self.socket.set_write_timeout(Some(TIMEOUT))?;
        (&self.socket).write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
