//! Clients of memcached, over Linux's TCP. Each sends its next request once it has an answer.
//!
//! Debian's `memcaslap` runs only for whole seconds, and gives no percentiles.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddrV4, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use hdrhistogram::Histogram;
use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use twinpath_lab::scaled;

use crate::harness::cpu;

/// For each CPU of the clients.
const CONNECTIONS: usize = 64;
const KEYS: usize = 1000;
/// One request in so many stores a value, and the others fetch one.
const STORE_ONE_IN: u32 = 10;
const PATIENCE: Duration = Duration::from_secs(10);

/// A request, and the only right answer.
struct Exchange {
    request: String,
    answer: String,
}

struct Connection<'a> {
    stream: &'a TcpStream,
    /// What has yet to come of the answer.
    awaited: &'a [u8],
    asked: Instant,
}

/// What the clients saw while they were counting.
pub(super) struct Served {
    /// The nanoseconds that each answer took.
    pub delays: Histogram<u64>,
    /// How long they had nothing to do, summed over their CPUs.
    pub waited: Duration,
}

/// Connections to a server that has all the keys.
pub(super) struct Clients {
    cpus: Vec<usize>,
    streams: Vec<TcpStream>,
    stores: Vec<Exchange>,
    fetches: Vec<Exchange>,
}

impl Clients {
    /// Connects from the calling thread's namespace.
    pub fn connect(server: SocketAddrV4, cpus: &[usize]) -> Result<Self> {
        let connect = |_| {
            let stream = TcpStream::connect_timeout(&server.into(), scaled(PATIENCE))?;
            stream.set_nodelay(true)?;
            stream.set_read_timeout(Some(scaled(PATIENCE)))?;
            anyhow::Ok(stream)
        };
        let streams: Result<_> = (0..CONNECTIONS * cpus.len()).map(connect).collect();
        let store = |key| Exchange {
            request: format!("set key{key:04} 0 0 32\r\n{key:032}\r\n"),
            answer: "STORED\r\n".into(),
        };
        let fetch = |key| Exchange {
            request: format!("get key{key:04}\r\n"),
            answer: format!("VALUE key{key:04} 0 32\r\n{key:032}\r\nEND\r\n"),
        };
        let clients = Self {
            cpus: cpus.to_vec(),
            streams: streams.context("cannot connect to memcached")?,
            stores: (0..KEYS).map(store).collect(),
            fetches: (0..KEYS).map(fetch).collect(),
        };
        clients.store_all().context("cannot fill memcached")?;
        Ok(clients)
    }

    pub fn count(&self) -> u32 {
        self.streams.len() as u32
    }

    fn store_all(&self) -> Result<()> {
        let stores = self.stores.iter();
        let (requests, answers): (String, String) =
            stores.map(|it| (&it.request[..], &it.answer[..])).unzip();
        let (mut stream, mut got) = (&self.streams[0], vec![0; answers.len()]);
        stream.write_all(requests.as_bytes())?;
        stream.read_exact(&mut got)?;
        expect(answers.as_bytes(), &got).map(drop)
    }

    /// Keeps the server busy for as long as `work` takes, and counts while that has its flag set.
    pub fn run<T>(self, work: impl FnOnce(&AtomicBool) -> Result<T>) -> Result<(T, Served)> {
        let (this, counting, stop) = (&self, &AtomicBool::new(false), &AtomicBool::new(false));
        thread::scope(|scope| {
            let shares = self.cpus.iter().zip(self.streams.chunks(CONNECTIONS));
            let threads = shares.map(|(&cpu, streams)| {
                scope.spawn(move || {
                    cpu::pin(&[cpu]).and_then(|()| this.ask(streams, counting, stop))
                })
            });
            let threads: Vec<_> = threads.collect();
            let result = work(counting);
            stop.store(true, Relaxed);
            let (result, mut delays, mut waited) = (result?, Histogram::new(3)?, Duration::ZERO);
            for thread in threads {
                let served = thread.join().expect("a client does not panic")?;
                delays.add(served.delays)?;
                waited += served.waited;
            }
            Ok((result, Served { delays, waited }))
        })
    }

    fn ask(
        &self,
        streams: &[TcpStream],
        counting: &AtomicBool,
        stop: &AtomicBool,
    ) -> Result<Served> {
        let mut random = fastrand::Rng::new();
        let mut request = |mut stream| {
            let exchanges = match random.u32(..STORE_ONE_IN) {
                0 => &self.stores,
                _ => &self.fetches,
            };
            let (exchange, asked) = (&exchanges[random.usize(..KEYS)], Instant::now());
            <&TcpStream>::write_all(&mut stream, exchange.request.as_bytes())?;
            anyhow::Ok(Connection {
                stream,
                awaited: exchange.answer.as_bytes(),
                asked,
            })
        };
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        let mut connections = Vec::new();
        for (at, stream) in (0..).zip(streams) {
            stream.set_nonblocking(true)?;
            epoll.add(stream, EpollEvent::new(EpollFlags::EPOLLIN, at))?;
            connections.push(request(stream)?);
        }
        let (mut delays, mut waited) = (Histogram::new(3)?, Duration::ZERO);
        let (mut events, mut buffer) = ([EpollEvent::empty(); CONNECTIONS], [0; 128]);
        while !stop.load(Relaxed) {
            let mut wait = |milliseconds: u8| match epoll.wait(&mut events, milliseconds) {
                Err(Errno::EINTR) => Ok(0),
                ready => ready,
            };
            let mut ready = wait(0)?;
            if ready == 0 {
                let since = Instant::now();
                ready = wait(10)?;
                if counting.load(Relaxed) {
                    waited += since.elapsed();
                }
            }
            for event in &events[..ready] {
                let connection = &mut connections[event.data() as usize];
                let len = match connection.stream.read(&mut buffer) {
                    Ok(0) => bail!("memcached has hung up"),
                    Err(error) if error.kind() == ErrorKind::WouldBlock => continue,
                    len => len.context("a connection to memcached has failed")?,
                };
                connection.awaited = expect(connection.awaited, &buffer[..len])?;
                if connection.awaited.is_empty() {
                    if counting.load(Relaxed) {
                        delays.record(connection.asked.elapsed().as_nanos() as u64)?;
                    }
                    *connection = request(connection.stream)?;
                }
            }
        }
        Ok(Served { delays, waited })
    }
}

/// What is left of `awaited`, which must begin with what was `got`.
fn expect<'a>(awaited: &'a [u8], got: &[u8]) -> Result<&'a [u8]> {
    let shown = got[..got.len().min(80)].escape_ascii();
    ensure!(awaited.starts_with(got), "a wrong answer came: {shown}");
    Ok(&awaited[got.len()..])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_may_come_in_pieces_and_a_miss_is_wrong() -> Result<()> {
        let answer = b"VALUE k 0 1\r\n7\r\nEND\r\n";
        let rest = expect(answer, b"VALUE k 0 1\r\n7")?;
        assert!(expect(rest, b"\r\nEND\r\n")?.is_empty());
        let error = expect(answer, b"END\r\n").unwrap_err();
        assert_eq!(error.to_string(), r"a wrong answer came: END\r\n");
        Ok(())
    }
}
