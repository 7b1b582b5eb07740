//! Tests against the running kernel, each in a namespace of its own.

/// Makes a [`Host`], or skips the test.
macro_rules! host {
    () => {{
        twinpath_lab::require_root!();
        $crate::tests::Host::new(twinpath_lab::require_program!("ip"))
    }};
}

mod devices;
mod mirror;
mod routes;

use std::io::{Seek, Write};
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::Output;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, poll};
use twinpath_lab::{Namespace, Veth, scaled};

use super::*;
use crate::mirror::Changes;

const PATIENCE: Duration = Duration::from_secs(20);

/// A router with the links e0 to e3. Link N has 10.0.N.1/24 and fd00:N::1/64,
/// and its peer pN, in the namespace `far`, has the addresses that end in 2.
struct Host {
    ns: Namespace,
    far: Namespace,
    links: Vec<twinpath_lab::Link>,
    peers: Vec<twinpath_lab::Link>,
    ip: PathBuf,
}

impl Host {
    fn new(ip: PathBuf) -> Self {
        let (ns, far) = (Namespace::new().unwrap(), Namespace::new().unwrap());
        ns.enable_forwarding().unwrap();
        let connect = |n| {
            let (link, peer) = Veth::new()
                .connect(&ns, &format!("e{n}"), &far, &format!("p{n}"))
                .unwrap();
            for (end, last) in [(&link, 1), (&peer, 2)] {
                end.add_address(&format!("10.0.{n}.{last}/24")).unwrap();
                end.add_address(&format!("fd00:{n}::{last}/64")).unwrap();
            }
            (link, peer)
        };
        let (links, peers) = (0..4).map(connect).unzip();
        Self {
            ns,
            far,
            links,
            peers,
            ip,
        }
    }

    /// Runs `ip` on each line, and carries on after a failure.
    fn try_ip(&self, options: &[&str], lines: &str) -> Output {
        let mut script = tempfile::tempfile().unwrap();
        writeln!(script, "{}", lines.trim()).unwrap();
        script.rewind().unwrap();
        let mut command = self.ns.command(&self.ip);
        command
            .args(options)
            .args(["-force", "-batch", "-"])
            .stdin(script)
            .output()
            .unwrap()
    }

    #[track_caller]
    fn ip(&self, lines: &str) -> String {
        let output = self.try_ip(&[], lines);
        assert!(
            output.status.success(),
            "{}",
            String::from_utf8_lossy(&output.stderr)
        );
        String::from_utf8_lossy(&output.stdout).into_owned()
    }

    fn mirror(&self) -> Mirror {
        self.ns.run(Mirror::new).unwrap()
    }

    fn link(&self, name: &str) -> Link {
        self.mirror().links().named(name).unwrap().clone()
    }
}

fn is_readable(mirror: &Mirror, timeout: Duration) -> bool {
    let timeout = u16::try_from(timeout.as_millis()).unwrap_or(u16::MAX);
    poll(
        &mut [PollFd::new(mirror.as_fd(), PollFlags::POLLIN)],
        timeout,
    )
    .unwrap()
        > 0
}

/// Updates the mirror, only when its descriptor says so, until `done`. Returns all the changes.
#[track_caller]
fn follow(mirror: &mut Mirror, mut done: impl FnMut(&Mirror) -> bool) -> Changes {
    let deadline = Instant::now() + scaled(PATIENCE);
    let mut all = Changes::default();
    while !done(mirror) {
        let left = deadline.saturating_duration_since(Instant::now());
        assert!(
            !left.is_zero() && is_readable(mirror, left),
            "the mirror did not catch up"
        );
        let changes = mirror.update().unwrap();
        all.devices |= changes.devices;
        all.routes |= changes.routes;
        all.neighbours.extend(changes.neighbours);
    }
    all
}

/// Updates the mirror until it has had nothing to do for a while.
#[track_caller]
fn settle(mirror: &mut Mirror) -> Changes {
    follow(mirror, |mirror| {
        !is_readable(mirror, scaled(Duration::from_millis(1200)))
    })
}

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

/// The longest match.
fn lookup<'a>(mirror: &'a Mirror, address: &str) -> Option<&'a Target> {
    Some(mirror.routes().route_to(ip(address).into())?.target)
}
