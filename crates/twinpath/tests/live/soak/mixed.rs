//! Real connections through a firewall, a balancer and NAT, under three floods at once.

use std::net::{Ipv4Addr, SocketAddrV4};

use etherparse::PacketBuilder;
use twinpath_lab::{Mac, Namespace, PacketPort, scaled};
use twinpath_nat::status::NatStatus;

use super::load::{Actor, Load, try_send};
use super::*;

const ROOM: u64 = 50_000;
const SCANNER: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 66);
/// Time for one lost SYN to be sent again.
const IN_TIME: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
enum Kind {
    /// Each is answered.
    Queries,
    Syns,
    Scan,
}

struct Flood {
    kind: Kind,
    per_second: u64,
    port: PacketPort,
    macs: [Mac; 2],
    start: Instant,
    sent: u64,
}

impl Flood {
    fn frame(&self) -> Result<Vec<u8>> {
        let service: SocketAddrV4 = SERVICES[0].parse()?;
        let anybody = Ipv4Addr::from_bits(0x6440_0000 | fastrand::u32(..1 << 22));
        let nobody = Ipv4Addr::from_bits(0xc612_0000 | fastrand::u32(..1 << 16));
        let (from, to) = match self.kind {
            Kind::Scan => (SCANNER, SocketAddrV4::new(nobody, 23)),
            _ => (anybody, service),
        };
        let ip = PacketBuilder::ethernet2(self.macs[0], self.macs[1]);
        let ip = ip.ipv4(from.octets(), to.ip().octets(), 64);
        let (port, mut frame) = (fastrand::u16(1024..), Vec::new());
        match self.kind {
            Kind::Queries => ip.udp(port, to.port()).write(&mut frame, &[0; 30])?,
            _ => (ip.tcp(port, to.port(), fastrand::u32(..), 1024).syn()).write(&mut frame, &[])?,
        }
        Ok(frame)
    }
}

impl Actor for Flood {
    const PACE: Duration = Duration::from_millis(2);

    /// After a late step it catches up, in bursts that fit a veth's ring.
    fn step(&mut self) -> Result<()> {
        let due = self.start.elapsed().as_millis() as u64 * self.per_second / 1000;
        let due = due.min(self.sent + 100);
        while self.sent < due && try_send(&self.port, &self.frame()?)? {
            self.sent += 1;
        }
        Ok(())
    }

    fn finish(self, _: u64) -> Result<String> {
        let rate = self.sent as f64 / self.start.elapsed().as_secs_f64();
        Ok(format!("{} packets, {rate:.0} a second", self.sent))
    }
}

struct Client {
    from: Namespace,
    to: &'static str,
    failed: u64,
}

impl Actor for Client {
    const PACE: Duration = Duration::from_millis(5);

    fn step(&mut self) -> Result<()> {
        let began = Instant::now();
        let served = Tcp::connect(&self.from, self.to).and_then(|mut it| it.exchange(300, 3000));
        self.failed += u64::from(served.is_err() || began.elapsed() > scaled(IN_TIME));
        Ok(())
    }

    fn finish(self, steps: u64) -> Result<String> {
        let said = format!("{} of {steps} connections succeeded", steps - self.failed);
        ensure!(self.failed * 1000 <= steps, said);
        Ok(said)
    }
}

#[test]
#[ignore = "it takes both CPUs of a small machine; `make soak` runs it"]
fn a_mixed_flood_keeps_no_connection_out() -> Result<()> {
    require_root!();
    let net = Network::new()?;
    add_routes(&net.host, EVERYWHERE, FRONT, 2)?;
    net.host.add_route("198.18.0.0/16", "198.51.100.3")?;
    net.servers.set_sysctl("net.ipv4.tcp_syncookies", "1")?;
    let mut config = Config::balancer("kernel").backends(&[0]);
    config.dataplane = format!("sockets = 'open'\nmax_sessions = {ROOM}");
    config.rules = ["established", "from 192.0.2.0/24", "to 203.0.113.10"]
        .map(|it| format!("allow {it}"))
        .into();
    config.rules.push("drop from 0.0.0.0/0".into());
    config.interfaces[0].1 = "chain = ['firewall', 'balancer', 'nat']".into();
    config.interfaces[1].1 = "chain = ['nat', 'balancer', 'firewall']".into();
    config.tables += "[nat]\ninside = '192.0.2.0/24'\naddresses = '198.51.100.1'\n\
                      outside_interfaces = ['out0']\n";
    net.warm()?;
    let twinpath = Instance::start(&net.host, &config)?;

    let mut load = Load::default();
    for (name, kind, per_second) in [
        ("DNS", Kind::Queries, 20_000),
        ("SYNs", Kind::Syns, 10_000),
        ("scan", Kind::Scan, 10_000),
    ] {
        let flood = Flood {
            kind,
            per_second,
            port: net.client_link.port()?,
            macs: [net.client_link.mac(), net.in0.mac()],
            start: Instant::now(),
            sent: 0,
        };
        load.add(name, flood);
    }
    eventually("the tables and the pool are full", || {
        Ok(twinpath.status()?.pressure.len() >= 4)
    })?;
    for (name, from, to) in [
        ("balanced", &net.client, SERVICES[0]),
        ("through NAT", &net.client, BACKENDS[0][1]),
        ("the host's", &net.host, BACKENDS[0][1]),
    ] {
        let (from, failed) = (from.clone(), 0);
        load.add(name, Client { from, to, failed });
    }
    let each = (duration()? / 20).max(Duration::from_secs(6));
    for placement in ["kernel", "user"] {
        twinpath.place(placement)?;
        thread::sleep(each);
    }
    for (what, text) in load.finish()? {
        say(what, text);
    }
    let status = twinpath.status()?;
    for pressure in &status.pressure {
        say("pressure", pressure.to_string());
    }
    ensure!(status.details.functions.each::<NatStatus>()?["nat"].hosts[0].address == SCANNER);
    say("passed", String::new());
    Ok(())
}
