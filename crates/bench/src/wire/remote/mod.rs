//! A device under test on another machine: `bench serve`, and the end that drives it.
//!
//! The requests are those of [`Device`], and name neither ports nor programs.

mod channel;
mod server;

use std::cell::RefCell;
use std::net::{SocketAddr, TcpStream};
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use twinpath_lab::scaled;

pub use self::channel::Secret;
use self::channel::{Channel, Closed, Patience};
pub use self::server::serve;
use super::contender::skip;
use super::device::{Device, Started, Turn};
use super::experiment::Method;
use crate::functions::Cost;
use crate::harness::cpu::Times;
use crate::harness::interrupt::Interrupt;
use crate::results::{Machine, Outcome};

/// To greet, and to show the secret.
const HANDSHAKE: Duration = Duration::from_secs(10);
const ANSWER: Duration = Duration::from_secs(60);
/// Millions of rules take their time.
const START: Duration = Duration::from_secs(600);
/// As many figures fit a message, and are measured within [`START`].
const REPEATS_AT_ONCE: u32 = 5;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Request {
    Describe,
    Start(Turn),
    Times,
    Handled,
    Stop,
    Cost(Cost, usize, Method),
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Reply<T> {
    Done(T),
    Skipped(String),
    Failed(String),
}

/// A connection to `bench serve`.
pub struct Server {
    pub(super) machine: Machine,
    connection: Connection,
}

/// `None` once an answer has failed to come, as the next might be that one.
#[derive(Clone)]
struct Connection(Rc<RefCell<Option<Channel>>>);

/// One turn on the server.
struct Remote(Connection);

impl Server {
    /// Connects, and makes sure that both ends have the secret.
    pub fn connect(address: SocketAddr, secret: &Secret) -> Result<Self> {
        let connect = || {
            let stream = TcpStream::connect_timeout(&address, HANDSHAKE)?;
            let wait = Patience(Instant::now() + scaled(HANDSHAKE), None);
            let channel = Channel::new(stream, secret, false, wait)
                .context("it does not greet, and may be busy with another run")?;
            let connection = Connection(Rc::new(RefCell::new(Some(channel))));
            let machine = connection.ask(&Request::Describe, ANSWER, None);
            let machine = machine.map_err(|error| match error.is::<Closed>() {
                true => anyhow!("it hung up, as it does when the secrets differ"),
                false => error,
            })?;
            anyhow::Ok(Self {
                machine,
                connection,
            })
        };
        connect().with_context(|| format!("cannot use `bench serve` at {address}"))
    }

    /// Has it time functions, as [`Cost::measure`] does here.
    pub(super) fn cost(
        &self,
        cost: Cost,
        entries: usize,
        method: &Method,
        interrupt: &Interrupt,
    ) -> Result<Outcome> {
        let ask = |done: u32| -> Result<Outcome> {
            let repeats = (method.repeats - done).min(REPEATS_AT_ONCE);
            let request = Request::Cost(cost, entries, Method { repeats, ..*method });
            self.connection.ask(&request, START, Some(interrupt))
        };
        let mut outcome = ask(0)?;
        for done in (0..method.repeats)
            .step_by(REPEATS_AT_ONCE as usize)
            .skip(1)
        {
            outcome.absorb(ask(done)?);
        }
        Ok(outcome)
    }

    pub(super) fn device(&self) -> Box<dyn Device> {
        Box::new(Remote(self.connection.clone()))
    }
}

impl Connection {
    fn ask<T: DeserializeOwned>(
        &self,
        request: &Request,
        time: Duration,
        interrupt: Option<&Interrupt>,
    ) -> Result<T> {
        let mut channel = self.0.take().context("the server was lost")?;
        channel.send(request).context("the server was lost")?;
        let json = channel.receive(Patience(Instant::now() + time, interrupt))?;
        self.0.replace(Some(channel));
        match serde_json::from_slice(&json)? {
            Reply::Done(answer) => Ok(answer),
            Reply::Skipped(why) => Err(skip(why)),
            Reply::Failed(why) => Err(anyhow!(why)),
        }
    }
}

impl Device for Remote {
    fn start(&mut self, turn: &Turn, interrupt: &Interrupt) -> Result<Started> {
        let request = Request::Start(turn.clone());
        let started: Started = self.0.ask(&request, START, Some(interrupt))?;
        anyhow::ensure!(
            started.macs.len() == turn.peers.len(),
            "the server has started on other ports"
        );
        Ok(started)
    }

    fn times(&mut self) -> Result<Times> {
        self.0.ask(&Request::Times, ANSWER, None)
    }

    fn handled(&mut self) -> Result<u64> {
        self.0.ask(&Request::Handled, ANSWER, None)
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        let _ = self.0.ask::<()>(&Request::Stop, ANSWER, None);
    }
}
