//! Messages over TCP between two ends that know the same secret.
//!
//! Each end first sends a greeting and a fresh nonce. A message is its length, its JSON, and an
//! HMAC-SHA-256 under the secret of both nonces, its direction, its number and that JSON. So the
//! secret is never sent, and no message can be changed, reflected or replayed. Nothing is encrypted.

use std::fs::File;
use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use hmac::{Hmac, Mac};
use serde::Serialize;
use sha2::Sha256;

use crate::harness::interrupt::Interrupt;

/// The last word is the protocol's version.
const GREETING: &[u8; 16] = b"twinpath-bench 1";
const MAX_MESSAGE: usize = 16 << 10;
const TAG: usize = 32;
const NONCE: usize = 32;

/// What both machines know.
#[derive(Clone)]
pub struct Secret(Hmac<Sha256>);

impl Secret {
    /// Reads it from a file. Space around it does not count.
    pub fn load(path: &Path) -> Result<Self> {
        let read = || {
            let (file, mut bytes) = (File::open(path)?, Vec::new());
            ensure!(
                file.metadata()?.permissions().mode() & 0o007 == 0,
                "everybody has access to it\nhelp: `chmod 600` it"
            );
            file.take(4097).read_to_end(&mut bytes)?;
            let secret = bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&bytes);
            ensure!(
                secret.trim_ascii().len() >= 16 && bytes.len() <= 4096,
                "a secret has 16 to 4096 bytes\n\
                 help: make one with `head -c 24 /dev/urandom | base64`"
            );
            let mac = Hmac::new_from_slice(secret.trim_ascii());
            Ok(Self(mac.expect("HMAC takes a key of any length")))
        };
        read().with_context(|| format!("cannot use the secret in {}", path.display()))
    }
}

/// How long to wait, and what else ends the wait.
#[derive(Clone, Copy)]
pub struct Patience<'a>(pub Instant, pub Option<&'a Interrupt>);

/// The other end has closed the connection.
#[derive(Debug, thiserror::Error)]
#[error("the connection was closed")]
pub struct Closed;

pub struct Channel {
    stream: TcpStream,
    /// It has taken in the nonces.
    mac: Hmac<Sha256>,
    serves: bool,
    sent: u64,
    received: u64,
}

impl Channel {
    /// The other end is not known to have the secret until a message has come from it.
    pub fn new(stream: TcpStream, secret: &Secret, serves: bool, wait: Patience) -> Result<Self> {
        stream.set_nonblocking(false)?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(Duration::from_millis(100)))?;
        stream.set_write_timeout(Some(Duration::from_secs(5)))?;
        let mut channel = Self {
            stream,
            mac: secret.0.clone(),
            serves,
            sent: 0,
            received: 0,
        };
        let mut own = vec![0; NONCE];
        File::open("/dev/urandom")?.read_exact(&mut own)?;
        channel.stream.write_all(&[GREETING, &own[..]].concat())?;
        ensure!(
            channel.read(GREETING.len(), wait)? == GREETING,
            "the other end is not this version of `twinpath bench`"
        );
        let theirs = channel.read(NONCE, wait)?;
        let nonces = if serves { [own, theirs] } else { [theirs, own] };
        channel.mac.update(&nonces.concat());
        Ok(channel)
    }

    pub fn send(&mut self, message: &impl Serialize) -> Result<()> {
        let json = serde_json::to_vec(message)?;
        ensure!(json.len() <= MAX_MESSAGE, "a message is too long");
        let tag = self.tag(self.serves, self.sent, &json).finalize();
        self.sent += 1;
        let length = (json.len() as u32).to_be_bytes();
        let bytes = [&length[..], &json, &tag.into_bytes()].concat();
        Ok(self.stream.write_all(&bytes)?)
    }

    /// Gives the next message's JSON, once it is known to be the other end's.
    pub fn receive(&mut self, wait: Patience) -> Result<Vec<u8>> {
        let length = u32::from_be_bytes(self.read(4, wait)?[..].try_into()?) as usize;
        ensure!(length <= MAX_MESSAGE, "a message is too long");
        let mut json = self.read(length + TAG, wait)?;
        let tag = json.split_off(length);
        let expected = self.tag(!self.serves, self.received, &json);
        (expected.verify_slice(&tag)).map_err(|_| anyhow!("the secrets differ"))?;
        self.received += 1;
        Ok(json)
    }

    fn tag(&self, from_server: bool, number: u64, json: &[u8]) -> Hmac<Sha256> {
        let mac = self.mac.clone().chain_update([u8::from(from_server)]);
        mac.chain_update(number.to_be_bytes()).chain_update(json)
    }

    fn read(&mut self, count: usize, Patience(deadline, interrupt): Patience) -> Result<Vec<u8>> {
        let (mut bytes, mut filled) = (vec![0; count], 0);
        while filled < count {
            interrupt.map(Interrupt::check).transpose()?;
            ensure!(Instant::now() < deadline, "nothing came in time");
            match self.stream.read(&mut bytes[filled..]).map_err(|e| e.kind()) {
                Ok(0) | Err(ErrorKind::ConnectionReset) => bail!(Closed),
                Ok(more) => filled += more,
                Err(ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
                Err(kind) => bail!("the connection failed: {kind}"),
            }
        }
        Ok(bytes)
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;
    use std::thread;

    use super::*;

    fn wait() -> Patience<'static> {
        Patience(Instant::now() + Duration::from_secs(30), None)
    }

    /// A client and a server.
    fn ends(secrets: [&str; 2]) -> Result<(Channel, Channel)> {
        let [near, far] = secrets.map(|it| Secret(Hmac::new_from_slice(it.as_bytes()).unwrap()));
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let stream = TcpStream::connect(listener.local_addr()?)?;
        let client = thread::spawn(move || Channel::new(stream, &near, false, wait()));
        let server = Channel::new(listener.accept()?.0, &far, true, wait())?;
        Ok((client.join().unwrap()?, server))
    }

    fn refusal(end: &mut Channel) -> String {
        end.receive(wait()).unwrap_err().to_string()
    }

    #[test]
    fn a_message_counts_only_once_in_its_direction_and_under_the_secret() -> Result<()> {
        let (mut client, mut server) = ends(["one", "one"])?;
        client.send(&7)?;
        assert_eq!(server.receive(wait())?, b"7");
        client.sent = 0;
        client.send(&7)?;
        assert_eq!(refusal(&mut server), "the secrets differ");
        server.serves = false;
        server.send(&7)?;
        assert_eq!(refusal(&mut client), "the secrets differ");

        let (mut client, mut server) = ends(["one", "two"])?;
        client.send(&7)?;
        assert_eq!(refusal(&mut server), "the secrets differ");
        Ok(())
    }

    #[test]
    fn length_and_time_are_bounded() -> Result<()> {
        let (mut client, mut server) = ends(["one", "one"])?;
        let late = server.receive(Patience(Instant::now(), None)).unwrap_err();
        assert_eq!(late.to_string(), "nothing came in time");
        client.stream.write_all(&u32::MAX.to_be_bytes())?;
        assert_eq!(refusal(&mut server), "a message is too long");
        Ok(())
    }
}
