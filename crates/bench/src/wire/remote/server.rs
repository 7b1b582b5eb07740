//! `bench serve`: one driver at a time, and only on the ports that its own user has named.

use std::io::{ErrorKind, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use twinpath_lab::scaled;

use super::channel::{Channel, Closed, Patience, Secret};
use super::{HANDSHAKE, Reply, Request};
use crate::harness::Skipped;
use crate::harness::interrupt::{Interrupt, Interrupted};
use crate::wire::device::{Device, Local};
use crate::wire::testbed::{Ports, require_root};

/// Twice the longest trial. After it the driver counts as gone, and its contender is stopped.
const SILENCE: Duration = Duration::from_secs(120);

/// Serves until Ctrl-C, and tells `log` who came.
pub fn serve(
    address: SocketAddr,
    secret: &Secret,
    ports: &Ports,
    log: &mut dyn Write,
) -> Result<()> {
    ensure!(
        !address.ip().to_canonical().is_unspecified(),
        "{address} is every address of this machine\nhelp: name the one that the generator reaches"
    );
    if let Some(port) = ports.owner_of(address.ip().to_canonical())? {
        bail!(
            "{address} is on {}, where a benchmark would cut the connection\n\
             help: listen on an address of another interface",
            port.name().escape_debug()
        );
    }
    require_root()?;
    let interrupt = Interrupt::catch()?;
    let listener =
        TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))?;
    listener.set_nonblocking(true)?;
    writeln!(log, "listening on {}", listener.local_addr()?)?;
    loop {
        let ended = match listener.accept() {
            Ok((stream, peer)) => {
                let _ = writeln!(log, "{peer} has connected");
                session(stream, secret, ports, &interrupt).with_context(|| peer)
            }
            Err(error) => {
                if error.kind() != ErrorKind::WouldBlock {
                    let _ = writeln!(log, "cannot accept a connection: {error}");
                }
                interrupt.sleep_until(Instant::now() + Duration::from_millis(50))
            }
        };
        match ended {
            Err(error) if error.is::<Interrupted>() => return Ok(()),
            Err(error) => drop(writeln!(log, "{error:#}")),
            Ok(()) => {}
        }
    }
}

fn session(stream: TcpStream, secret: &Secret, ports: &Ports, interrupt: &Interrupt) -> Result<()> {
    let mut wait = Patience(Instant::now() + scaled(HANDSHAKE), Some(interrupt));
    let mut channel = Channel::new(stream, secret, true, wait)?;
    let mut device = Local::borrowed(ports.clone(), false);
    loop {
        let json = match channel.receive(wait) {
            Err(error) if error.is::<Closed>() => return Ok(()),
            json => json?,
        };
        let reply = match answer(&json, &mut device, ports, interrupt) {
            Ok(answer) => Reply::Done(answer),
            Err(error) if error.is::<Interrupted>() => bail!(error),
            Err(error) if error.is::<Skipped>() => Reply::Skipped(brief(&error)),
            Err(error) => Reply::Failed(brief(&error)),
        };
        channel.send(&reply)?;
        wait.0 = Instant::now() + SILENCE;
    }
}

fn answer(json: &[u8], device: &mut Local, ports: &Ports, interrupt: &Interrupt) -> Result<Value> {
    let request = serde_json::from_slice(json)
        .context("the server does not know the request, and may be of an older version")?;
    Ok(match request {
        Request::Describe => json!(ports.machine()?),
        Request::Start(turn) => json!(device.start(&turn, interrupt)?),
        Request::Times => json!(device.times()?),
        Request::Handled => json!(device.handled()?),
        Request::Cost(cost, entries, method) => {
            json!(cost.measure(entries, (method.repeats, method.trial), interrupt)?)
        }
        Request::Stop => {
            device.stop();
            Value::Null
        }
    })
}

/// It may hold a log, and must fit a message.
fn brief(error: &anyhow::Error) -> String {
    format!("{error:#}").chars().take(2000).collect()
}
