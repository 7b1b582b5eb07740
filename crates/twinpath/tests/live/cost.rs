//! A benchmark, and no test: the CPU time of each placement over a run whose mix changes.
//! `make bench-placement` runs it.

use std::net::UdpSocket;
use std::time::Duration;

use nix::time::{ClockId, clock_getcpuclockid};
use nix::unistd::Pid;
use twinpath_lab::require_root;

use crate::fixture::*;

const PLACEMENTS: [&str; 5] = ["auto", "kernel", "user", "hybrid", "split"];
/// Of each 40 packets: how many are dropped, are local, and pass through.
const MIXES: [(&str, [usize; 3]); 4] = [
    ("through", [0, 0, 40]),
    ("flood", [36, 0, 4]),
    ("local", [0, 40, 0]),
    ("all three", [10, 10, 20]),
];
/// The placements take turns, so that a noisy minute costs them alike.
const TURNS: usize = 40;
const BURSTS_A_TURN: usize = 200;

struct Contender {
    twinpath: Instance,
    /// By class.
    senders: [Udp; 3],
    sinks: [UdpSocket; 2],
    _net: Network,
}

impl Contender {
    fn new(placement: &'static str) -> Result<Self> {
        let (local, backend) = ("192.0.2.1:7", "198.51.100.2:7");
        let net = Network::new()?;
        let config = Config {
            tables: service(SERVICES[0], &[backend]),
            ..Config::balancer(placement)
        };
        let twinpath = Instance::start(&net.host, &config)?;
        net.warm()?;
        let blocked = format!("203.0.113.10:{BLOCKED_PORT}");
        let sinks = [
            net.host.run(|| UdpSocket::bind(local))?,
            net.servers.run(|| UdpSocket::bind(backend))?,
        ];
        for sink in &sinks {
            sink.set_read_timeout(Some(PATIENCE))?;
        }
        Ok(Self {
            senders: [net.udp(&blocked)?, net.udp(local)?, net.udp(SERVICES[0])?],
            twinpath,
            sinks,
            _net: net,
        })
    }

    /// The instance's, and this thread's, in which a veth runs XDP.
    fn cpu_time(&self) -> Result<Duration> {
        let instance = Pid::from_raw(self.twinpath.process.id().try_into()?);
        let clocks = [
            clock_getcpuclockid(instance)?,
            ClockId::CLOCK_THREAD_CPUTIME_ID,
        ];
        let times = clocks
            .into_iter()
            .map(|clock| Ok(Duration::from(clock.now()?)));
        times.sum()
    }

    /// In nanoseconds a packet.
    fn take_turn(&self, mix: [usize; 3]) -> Result<f64> {
        let before = self.cpu_time()?;
        for _ in 0..BURSTS_A_TURN {
            for (sender, count) in self.senders.iter().zip(mix) {
                (0..count).try_for_each(|_| sender.send(&[0; 18]))?;
            }
            for (sink, &count) in self.sinks.iter().zip(&mix[1..]) {
                (0..count).try_for_each(|_| sink.recv(&mut [0; 18]).map(drop))?;
            }
        }
        let packets = BURSTS_A_TURN * mix.iter().sum::<usize>();
        Ok((self.cpu_time()? - before).as_nanos() as f64 / packets as f64)
    }
}

#[test]
#[ignore = "a benchmark: run `make bench-placement`"]
fn of_a_changing_mix() -> Result<()> {
    require_root!();
    let contenders = PLACEMENTS.map(Contender::new);
    let contenders = contenders.into_iter().collect::<Result<Vec<_>>>()?;
    let row = |name: &str, cells: [String; 5]| {
        println!(
            "cost: {name:<12}{}",
            cells.map(|c| format!("{c:>8}")).concat()
        );
    };
    row("ns a packet", PLACEMENTS.map(String::from));
    let mut whole_run = [0.0; PLACEMENTS.len()];
    for (name, mix) in MIXES {
        let mut means = [0.0; PLACEMENTS.len()];
        for turn in 0..TURNS {
            for at in (0..means.len()).map(|at| (at + turn) % PLACEMENTS.len()) {
                means[at] += contenders[at].take_turn(mix)? / TURNS as f64;
            }
        }
        for (all, mean) in whole_run.iter_mut().zip(means) {
            *all += mean;
        }
        row(name, means.map(|ns| format!("{ns:.0}")));
    }
    let best_fixed = whole_run[1..].iter().copied().fold(f64::MAX, f64::min);
    row(
        "to the best",
        whole_run.map(|ns| format!("{:.2}", ns / best_fixed)),
    );
    Ok(())
}
