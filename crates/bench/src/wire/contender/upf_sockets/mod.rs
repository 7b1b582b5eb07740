//! Twinpath's own UPF, with Linux's sockets in the place of XDP and AF_XDP.
//!
//! ```text
//!  uplink    port -> Linux -> UDP socket -> function -> tun -> Linux -> port
//!  downlink  port -> Linux -> tun -> function -> UDP socket -> Linux -> port
//! ```
//!
//! The function, its tables and its batches are the user engine's, so only the I/O differs.

mod container;
mod relay;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, JoinHandle};

use anyhow::{Result, anyhow};
use nix::sys::socket::{setsockopt, sockopt};
use nix::{libc, setsockopt_impl, sockopt_impl};
use twinpath_datapath::user::{Chain, CpuSlot};
use twinpath_datapath::{Dataplane, PortOptions, egress};
use twinpath_lab::Mac;
use twinpath_linux::Tun;
use twinpath_upf::plane::Plane;

pub use self::container::Behind;
use self::container::Container;
use self::relay::{Relay, Shared};
use super::tool::Tool;
use super::{Running, Site, pin, skip};
use crate::gtpu;
use crate::harness::host::roomy_socket;
use crate::subscribers::{self, N3, POOL};
use crate::wire::{Directions, network};

const SEND_BUFFER_BYTES: usize = 4 << 20;
/// About as many packets as the socket's buffer holds.
const TUN_QUEUE: u32 = 4096;

sockopt_impl!(
    /// Whether UDP is sent without a checksum, as twinpath sends its tunnels over IPv4.
    NoChecksum,
    SetOnly,
    libc::SOL_SOCKET,
    libc::SO_NO_CHECK,
    bool
);

struct UpfSockets {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<Result<()>>>,
    container: Container,
    _plane: Plane,
}

pub fn start(directions: Directions, behind: Behind, site: &Site) -> Result<Box<dyn Running>> {
    if behind == Behind::Ipvlan && directions != Directions::Uplink {
        return Err(skip(
            "an ipvlan takes no packets for subscribers' addresses",
        ));
    }
    let (ip, tc) = (Tool::find("ip", "iproute2")?, Tool::find("tc", "iproute2")?);
    let container = Container::new(behind, &ip, site)?;
    let inside = &Site {
        ports: &container.ports,
        ..*site
    };
    network::route(inside)?;
    let mut tun = inside.namespace().run(|| Tun::new("upf"))?;
    inside
        .namespace()
        .run(|| tun.set_routes(&[POOL.into()], &[]))?;
    let lengthen = format!("link set dev upf0 txqueuelen {TUN_QUEUE}");
    ip.run(inside, &lengthen, "")?;
    // A tun device has a ring of its own, so a queue in front of that only costs.
    tc.run(inside, "qdisc replace dev upf0 root noqueue", "")?;
    let n3 = roomy_socket(inside.namespace(), (N3, gtpu::PORT))?;
    n3.set_nonblocking(true)?;
    setsockopt(&n3, sockopt::SndBufForce, &SEND_BUFFER_BYTES)?;
    setsockopt(&n3, NoChecksum, &true)?;

    // Which CPU serves the uplink, the downlink, or both.
    let shifts = match (directions, site.cpus) {
        (Directions::Both, &[up, down, ..]) => vec![(up, true, false), (down, false, true)],
        _ => vec![(site.cpus[0], true, true)],
    };
    let dataplane = Dataplane::new(1, shifts.len())?;
    let plane = subscribers::plane(&dataplane, Directions::SESSIONS)?;
    let (functions, egress) = ([plane.instance().clone()], egress::offline(&dataplane)?);
    let shared = Arc::new(Shared {
        n3,
        tun,
        chain: Chain::new(&dataplane, PortOptions::default(), &functions, &egress)?,
        stop: AtomicBool::new(false),
    });
    let threads = (shifts.into_iter().enumerate()).map(|(at, (cpu, uplink, downlink))| {
        let (shared, cpu_slot) = (shared.clone(), CpuSlot::new(&dataplane, at));
        thread::spawn(move || {
            pin(&[cpu])?;
            Relay::new(shared, cpu_slot).run(uplink, downlink)
        })
    });
    Ok(Box::new(UpfSockets {
        threads: threads.collect(),
        shared,
        container,
        _plane: plane,
    }))
}

impl Running for UpfSockets {
    fn mode(&self) -> String {
        "UDP socket and tun".into()
    }

    fn macs(&self) -> Option<Vec<Mac>> {
        Some(self.container.ports.iter().map(|it| it.mac()).collect())
    }

    fn handled(&mut self) -> Result<Option<u64>> {
        if let Some(at) = self.threads.iter().position(JoinHandle::is_finished) {
            let ended = self.threads.swap_remove(at).join();
            ended.map_err(|_| anyhow!("a thread panicked"))??;
        }
        Ok(None)
    }
}

impl Drop for UpfSockets {
    fn drop(&mut self) {
        self.shared.stop.store(true, Relaxed);
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}
