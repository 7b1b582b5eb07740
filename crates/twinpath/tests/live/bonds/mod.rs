//! Bonds and VLAN devices as interfaces. Few kernels outside the guests have both.

mod edge;
mod fallback;
mod late;
mod members;
mod restarts;
mod tags;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread::{self, JoinHandle};

use twinpath_core::status::InterfaceStatus;
use twinpath_lab::{Namespace, Veth, require_program, require_root, skip};

use crate::fixture::*;

/// Runs `ip` commands, one a line.
fn ip(namespace: &Namespace, lines: &str) -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, lines)?;
    succeed(namespace.command("ip").arg("-batch").arg(file.path())).map(drop)
}

/// `None` if the test is to be skipped.
fn supported() -> Result<Option<()>> {
    require_root!();
    require_program!("ip");
    let trial = "link add bond0 type bond\nlink add link bond0 name vlan1 type vlan id 1";
    if let Err(error) = ip(&Namespace::new()?, trial) {
        skip!("needs the modules bonding and 8021q: {error:#}");
    }
    Ok(Some(()))
}

/// Makes `bond0` of `members`.
fn bond(namespace: &Namespace, options: &str, members: &[&str]) -> Result<()> {
    let enslave = |name| format!("link set {name} down\nlink set {name} master bond0\n");
    let members: String = members.iter().map(enslave).collect();
    let add = format!("link add bond0 up type bond miimon 100 {options}");
    ip(namespace, &format!("{add}\n{members}"))
}

/// The client and the host, each with a `bond0` of two veths. There are no addresses yet.
fn bonded(options: &str) -> Result<Network> {
    let net = Network::cabled(Veth::new(), Veth::new())?;
    Veth::new().connect(&net.client, "eth1", &net.host, "in1")?;
    bond(&net.host, options, &["in0", "in1"])?;
    bond(&net.client, options, &["eth0", "eth1"])?;
    // Else it is whichever member Linux first sees a carrier on.
    if options.contains("active-backup") {
        for (namespace, first) in [(&net.host, "in0"), (&net.client, "eth0")] {
            let choose = format!("link set bond0 type bond active_slave {first}");
            eventually(&format!("{first} is active"), || {
                Ok(ip(namespace, &choose).is_ok())
            })?;
        }
    }
    Ok(net)
}

fn interface(twinpath: &Instance, name: &str) -> Result<InterfaceStatus> {
    let mut all = twinpath.status()?.interfaces.into_iter();
    Ok(all.find(|it| it.name == name).expect("it is configured"))
}

/// Waits until the ports beneath an interface are these, with the inactive ones in brackets.
fn wait_for_ports(twinpath: &Instance, name: &str, wanted: &str) -> Result<()> {
    eventually(&format!("{name} is on {wanted}"), || {
        let ports = interface(twinpath, name)?.ports.into_iter();
        let ports = ports.map(|it| match it.active {
            true => it.name,
            false => format!("({})", it.name),
        });
        Ok(ports.collect::<Vec<_>>().join(" ") == wanted)
    })
}

/// The mode of the device's XDP program as `ip` names it, or nothing.
fn xdp(namespace: &Namespace, name: &str) -> Result<String> {
    let shown = run(namespace, &format!("ip link show {name}"))?;
    let mode = shown.split_whitespace().find(|it| it.starts_with("xdp"));
    Ok(mode.unwrap_or_default().into())
}

/// TCP connections that are in use all the time. They may lose packets, and must not break.
struct Busy {
    stop: Arc<AtomicBool>,
    rounds: Arc<AtomicU64>,
    thread: JoinHandle<Result<()>>,
}

impl Busy {
    fn start(net: &Network) -> Result<Self> {
        let all = SERVICES.iter().cycle().take(4).map(|it| net.tcp(it));
        let mut all = all.collect::<Result<Vec<_>>>()?;
        let (stop, rounds) = (Arc::<AtomicBool>::default(), Arc::<AtomicU64>::default());
        let (stopped, done) = (stop.clone(), rounds.clone());
        let thread = thread::spawn(move || {
            while !stopped.load(Relaxed) {
                (all.iter_mut()).try_for_each(|tcp| tcp.exchange(3000, 3000).map(drop))?;
                done.fetch_add(1, Relaxed);
                thread::sleep(std::time::Duration::from_millis(100));
            }
            Ok(())
        });
        Ok(Self {
            stop,
            rounds,
            thread,
        })
    }

    /// Waits until each has begun and ended another exchange.
    fn advance(&self) -> Result<()> {
        let mark = self.rounds.load(Relaxed) + 2;
        eventually("the connections go on", || {
            anyhow::ensure!(!self.thread.is_finished(), "a connection broke");
            Ok(self.rounds.load(Relaxed) >= mark)
        })
    }

    fn finish(self) -> Result<()> {
        self.stop.store(true, Relaxed);
        self.thread.join().expect("it does not panic")
    }
}
