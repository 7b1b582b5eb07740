//! A host with an application of its own, with or without an instance in front of it.

use std::net::{SocketAddrV4, TcpStream, UdpSocket};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sys::socket::{setsockopt, sockopt};
use serde::{Deserialize, Serialize};
use twinpath_lab::{Namespace, scaled};

use super::peer::Peer;
use super::{Mode, Running, Site, installed, instance};
use crate::wire::network::{self, DEVICE};
use crate::wire::workload::{DISCARD, Steering, Workload};

/// Where memcached listens.
pub(in crate::wire) const MEMCACHED: SocketAddrV4 = SocketAddrV4::new(DEVICE[0], 11211);

/// What takes the local traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Application {
    /// A UDP socket that is full, so that the way there is all that costs time.
    Discard,
    /// `memcached`, with a thread for each of its cores.
    Memcached,
}

enum Serving {
    Discard { _socket: UdpSocket },
    Memcached(Peer),
}

struct Host {
    serving: Serving,
    instance: Option<Box<dyn Running>>,
    namespace: Namespace,
}

pub fn start(
    application: Application,
    front: Option<(Mode, Steering)>,
    site: &Site,
) -> Result<Box<dyn Running>> {
    if application == Application::Memcached {
        installed("memcached", "memcached")?;
    }
    let instance = match front {
        Some((mode, steering)) => Some(instance::start(&Workload::Local(steering), mode, site)?),
        None => network::route(site).map(|()| None)?,
    };
    let serving = match application {
        Application::Discard => {
            let socket = UdpSocket::bind(DISCARD)?;
            setsockopt(&socket, sockopt::RcvBuf, &0)?;
            Serving::Discard { _socket: socket }
        }
        Application::Memcached => {
            let cpus = front.map_or(site.cpus, |(_, steering)| steering.divide(site.cpus).0);
            Serving::Memcached(memcached(&Site { cpus, ..*site })?)
        }
    };
    Ok(Box::new(Host {
        serving,
        instance,
        namespace: site.namespace().clone(),
    }))
}

fn memcached(site: &Site) -> Result<Peer> {
    // Its own `--user` would let it outlive a benchmark that is killed.
    let args = format!(
        "--reuid=65534 --regid=65534 --clear-groups --pdeathsig=keep \
         memcached --listen={} --port={} --threads={}",
        MEMCACHED.ip(),
        MEMCACHED.port(),
        site.cpus.len()
    );
    let args: Vec<_> = args.split(' ').collect();
    let mut peer = Peer::spawn(site, &installed("setpriv", "util-linux")?, &args)?;
    let deadline = Instant::now() + scaled(Duration::from_secs(30));
    while TcpStream::connect(MEMCACHED).is_err() {
        peer.check().context("memcached does not start")?;
        ensure!(Instant::now() < deadline, "memcached does not listen");
        (site.interrupt).sleep_until(Instant::now() + Duration::from_millis(2))?;
    }
    Ok(peer)
}

/// The datagrams that have found their socket full, in the calling thread's namespace.
fn discarded() -> Result<u64> {
    // The crate procfs fails on this file where Linux lacks a section, such as UdpLite.
    let table = std::fs::read_to_string("/proc/thread-self/net/snmp")?;
    let mut rows = table.lines().filter(|row| row.starts_with("Udp: "));
    let (names, counts) = (rows.next().zip(rows.next())).context("Linux does not count UDP")?;
    let mut columns = names.split(' ').zip(counts.split(' '));
    let column = columns.find(|(name, _)| *name == "RcvbufErrors");
    Ok(column.context("Linux does not count UDP")?.1.parse()?)
}

impl Running for Host {
    fn mode(&self) -> String {
        (self.instance.as_ref()).map_or("no XDP".into(), |instance| instance.mode())
    }

    fn handled(&mut self) -> Result<Option<u64>> {
        let by_instance = match &mut self.instance {
            Some(instance) => instance.handled()?,
            None => None,
        };
        match &mut self.serving {
            Serving::Discard { .. } => {
                let arrived = self.namespace.run(discarded)?;
                Ok(Some(by_instance.map_or(arrived, |it| it.min(arrived))))
            }
            Serving::Memcached(peer) => peer.check().map(|()| by_instance),
        }
    }

    fn notes(&self) -> Vec<String> {
        self.instance.iter().flat_map(|it| it.notes()).collect()
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        // It has nothing to undo, and would take a second over ending by itself.
        if let Serving::Memcached(peer) = &mut self.serving {
            peer.kill();
        }
    }
}
