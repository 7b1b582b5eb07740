//! Traffic that shows what a kill or an upgrade costs.

use std::collections::{BTreeSet, VecDeque};
use std::net::UdpSocket;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::ensure;

use crate::fixture::*;

/// Repeats a step in a thread.
pub struct Repeating<T> {
    stop: Arc<AtomicBool>,
    steps: Arc<AtomicU64>,
    thread: Option<JoinHandle<Result<T>>>,
}

impl<T: Send + 'static> Repeating<T> {
    pub fn start(mut state: T, pause: Duration, step: fn(&mut T) -> Result<()>) -> Self {
        let (stop, steps) = (Arc::<AtomicBool>::default(), Arc::<AtomicU64>::default());
        let (stopped, done) = (stop.clone(), steps.clone());
        let thread = Some(thread::spawn(move || {
            while !stopped.load(Relaxed) {
                step(&mut state)?;
                done.fetch_add(1, Relaxed);
                thread::sleep(pause);
            }
            Ok(state)
        }));
        Self {
            stop,
            steps,
            thread,
        }
    }

    /// Waits for so many more steps, and fails if one does.
    pub fn advance(&mut self, steps: u64) -> Result<()> {
        let mark = self.steps.load(Relaxed) + steps;
        eventually("the traffic goes on", || {
            if self.thread.as_ref().is_some_and(JoinHandle::is_finished) {
                self.end()?;
            }
            Ok(self.steps.load(Relaxed) >= mark)
        })
    }

    pub fn end(&mut self) -> Result<T> {
        self.stop.store(true, Relaxed);
        let thread = self.thread.take().expect("it ends once");
        thread.join().expect("the traffic panicked")
    }
}

impl<T> Drop for Repeating<T> {
    fn drop(&mut self) {
        self.stop.store(true, Relaxed);
    }
}

/// Numbered datagrams that cross the host one way, at least 1 ms apart and whatever becomes of
/// them. So N lost in a row are a gap of N ms at least. One thread sends and receives, so a busy
/// machine slows the stream, and overflows no socket.
pub struct Stream {
    sender: Udp,
    receiver: UdpSocket,
    /// Makes a datagram of a number.
    wrap: fn(&[u8]) -> Vec<u8>,
    sent: u64,
    missing: BTreeSet<u64>,
}

/// What a [`Stream`] lost.
#[derive(Debug)]
pub struct Loss {
    pub sent: u64,
    pub lost: usize,
    pub in_a_row: usize,
}

impl Stream {
    const SERVICE: &str = "203.0.113.11:7";
    const BACKEND: &str = "198.51.100.2:7007";

    /// For the configuration.
    pub fn service() -> String {
        service(Self::SERVICE, &[Self::BACKEND])
    }

    /// Through the balancer.
    pub fn start(net: &Network) -> Result<Repeating<Self>> {
        Self::between(net, Self::SERVICE, Self::BACKEND, <[u8]>::to_vec)
    }

    /// What is sent `to` one address is to arrive, unwrapped, `at` the other.
    pub fn between(
        net: &Network,
        to: &str,
        at: &str,
        wrap: fn(&[u8]) -> Vec<u8>,
    ) -> Result<Repeating<Self>> {
        let stream = Self {
            sender: net.udp(to)?,
            receiver: net.servers.run(|| UdpSocket::bind(at))?,
            wrap,
            sent: 0,
            missing: BTreeSet::new(),
        };
        stream.receiver.set_nonblocking(true)?;
        Ok(Repeating::start(
            stream,
            Duration::from_millis(1),
            Self::step,
        ))
    }

    fn step(&mut self) -> Result<()> {
        // A frame that a full ring refuses is an error on a veth, and counts as lost.
        let _ = self.sender.send(&(self.wrap)(&self.sent.to_be_bytes()));
        self.missing.insert(self.sent);
        self.sent += 1;
        self.receive()
    }

    fn receive(&mut self) -> Result<()> {
        let mut number = [0; 8];
        while self.receiver.recv(&mut number).is_ok() {
            ensure!(
                self.missing.remove(&u64::from_be_bytes(number)),
                "a duplicate came"
            );
        }
        Ok(())
    }
}

impl Repeating<Stream> {
    pub fn finish(mut self) -> Result<Loss> {
        let mut stream = self.end()?;
        let last = stream.sent - 1;
        eventually("the last datagram has come", || {
            stream.receive().map(|()| !stream.missing.contains(&last))
        })?;
        let missing: Vec<_> = stream.missing.into_iter().collect();
        let rows = missing.chunk_by(|a, b| a + 1 == *b).map(<[_]>::len);
        Ok(Loss {
            sent: stream.sent,
            lost: missing.len(),
            in_a_row: rows.max().unwrap_or(0),
        })
    }
}

/// TCP connections that keep being opened, used and closed. Each must stay with its backend.
pub struct Churn {
    client: twinpath_lab::Namespace,
    /// The first few last to the end.
    open: VecDeque<(Tcp, u8)>,
    opened: usize,
}

impl Churn {
    const LASTING: usize = 8;
    const MOST: usize = 200;

    pub fn start(net: &Network) -> Repeating<Self> {
        let churn = Self {
            client: net.client.clone(),
            open: VecDeque::new(),
            opened: 0,
        };
        Repeating::start(churn, Duration::from_millis(10), Self::step)
    }

    fn step(&mut self) -> Result<()> {
        let mut tcp = Tcp::connect(&self.client, SERVICES[self.opened % 2])?;
        let backend = tcp.backend()?;
        self.open.push_back((tcp, backend));
        self.opened += 1;
        self.use_one(fastrand::usize(..self.open.len()))?;
        if self.open.len() > Self::MOST {
            self.use_one(Self::LASTING)?;
            self.open.remove(Self::LASTING);
        }
        Ok(())
    }

    fn use_one(&mut self, at: usize) -> Result<()> {
        let (tcp, backend) = &mut self.open[at];
        ensure!(tcp.exchange(2000, 2000)? == *backend, "a connection moved");
        Ok(())
    }
}

impl Repeating<Churn> {
    /// Uses every connection that is open once more, and gives the number that there have been.
    pub fn finish(mut self) -> Result<usize> {
        let mut churn = self.end()?;
        (0..churn.open.len()).try_for_each(|at| churn.use_one(at))?;
        Ok(churn.opened)
    }
}
