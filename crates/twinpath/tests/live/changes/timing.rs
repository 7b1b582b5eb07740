//! What changes of routes and backends cost, beside the last release: `make bench-changes`.

use std::collections::BTreeSet;
use std::io::{self, BufReader};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener, TcpStream, UdpSocket};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use ipnet::IpNet;
use nix::sys::socket::{setsockopt, sockopt};
use twinpath_lab::{Namespace, Process};

use super::*;

const REPEATS: usize = 5;
const CHURN: Duration = Duration::from_secs(30);
/// No wait is longer.
const CUT_OFF: Duration = Duration::from_secs(120);

/// An instance of any release.
struct Running<'a>(&'a Path, Instance);

impl<'a> Running<'a> {
    fn start(program: &'a Path, net: &Network, config: &Config) -> Result<(Self, Duration)> {
        let (file, began) = (ConfigFile::new(config)?, Instant::now());
        let process = file.launch(net.host.command(program), &[])?;
        let mut it = Self(program, Instance { process, file });
        while it.time("placement").is_err() {
            ensure!(it.1.process.try_wait()?.is_none(), "it does not start");
            ensure!(began.elapsed() < CUT_OFF, "it takes too long to start");
            thread::sleep(Duration::from_millis(20));
        }
        Ok((it, began.elapsed()))
    }

    fn time(&self, words: &str) -> Result<Duration> {
        let began = Instant::now();
        succeed(Command::new(self.0).args(self.1.command(words).get_args()))?;
        Ok(began.elapsed())
    }

    /// Its CPU seconds so far, and its resident and peak MiB.
    fn usage(&self) -> Result<(f64, [u64; 2])> {
        let process = procfs::process::Process::new(self.1.process.id() as i32)?;
        let (stat, status) = (process.stat()?, process.status()?);
        let seconds = (stat.utime + stat.stime) as f64 / procfs::ticks_per_second() as f64;
        Ok((
            seconds,
            [status.vmrss, status.vmhwm].map(|it| it.unwrap_or(0) >> 10),
        ))
    }
}

fn programs() -> Result<[(&'static str, PathBuf); 2]> {
    let program = |name| anyhow::Ok(std::env::var(name)?.into());
    Ok([
        ("now", program("TWINPATH_PROGRAM")?),
        ("last release", program("TWINPATH_OLD_PROGRAM")?),
    ])
}

fn spread(mut times: Vec<Duration>) -> String {
    times.sort();
    let [least, median, most] =
        [0, times.len() / 2, times.len() - 1].map(|at| times[at].as_millis());
    format!("{median} ms ({least} to {most})")
}

/// Lengths roughly as on the Internet, and IPv6 clustered in the blocks of 40,000 holders.
fn full_table() -> Vec<IpNet> {
    let (mut rng, mut all) = (fastrand::Rng::with_seed(1), BTreeSet::new());
    let net = |address: IpAddr, length| IpNet::new_assert(address, length).trunc();
    while all.len() < 1_000_000 {
        let length = if rng.u8(..10) < 6 {
            24
        } else {
            rng.u8(16..24).max(rng.u8(16..24))
        };
        let address = Ipv4Addr::from_bits(rng.u32(11 << 24..192 << 24));
        all.extend((!address.is_loopback()).then(|| net(address.into(), length)));
    }
    let holders = Vec::from_iter((0..40_000).map(|_| rng.u32(0x2400_0000..0x2c10_0000)));
    while all.len() < 1_200_000 {
        let bits = u128::from(holders[rng.usize(..holders.len())]) << 16 | u128::from(rng.u16(..));
        let length = if rng.bool() { 48 } else { rng.u8(29..48) };
        all.insert(net(Ipv6Addr::from_bits(bits << 80).into(), length));
    }
    all.into_iter().collect()
}

fn ip_batch(
    host: &Namespace,
    write: impl FnOnce(&mut dyn FnMut(&str, IpNet) -> Result<()>) -> Result<()>,
) -> Result<()> {
    let mut ip = Process::spawn(
        host.command("ip")
            .args(["-batch", "-"])
            .stdin(Stdio::piped()),
    )?;
    let mut input = ip.stdin.take().expect("a pipe");
    write(&mut |verb, prefix| {
        let back = BACK[usize::from(prefix.addr().is_ipv6())];
        Ok(input.write_all(format!("route {verb} {prefix} via {back}2\n").as_bytes())?)
    })?;
    drop(input);
    ensure!(ip.wait_timeout(CUT_OFF)?.success());
    Ok(())
}

/// Withdraws a route or announces it again each millisecond, until `stops`.
fn churn(host: &Namespace, table: &[IpNet], stops: &AtomicBool) -> Result<()> {
    let (mut rng, began) = (fastrand::Rng::with_seed(2), Instant::now());
    ip_batch(host, |route| {
        let mut due = (1..).map(|it| began + Duration::from_millis(it));
        while !stops.load(Relaxed) {
            let some = BTreeSet::from_iter((0..50).map(|_| table[rng.usize(..table.len())]));
            for verb in ["del", "add"] {
                for (&prefix, due) in some.iter().zip(&mut due) {
                    thread::sleep(due.saturating_duration_since(Instant::now()));
                    route(verb, prefix)?;
                }
            }
        }
        Ok(())
    })
}

/// From before `ip route add blackhole` to the last echo, for a new server of this `number`.
fn blackhole_lag(net: &Network, number: u8) -> Result<Duration> {
    let address = format!("{}{number}", BACK[0]);
    net.server_link.add_address(&format!("{address}/24"))?;
    let server = format!("{address}:7");
    let _server = Servers::on(&net.servers, [(0, server.as_str())])?;
    let udp = net.udp(&server)?;
    udp.echo(16)?;
    let began = Instant::now();
    run(&net.host, &format!("ip route add blackhole {address}"))?;
    let mut lag = began.elapsed();
    while (udp.answers()? || udp.answers()?) && lag < CUT_OFF {
        lag = began.elapsed();
    }
    Ok(lag)
}

#[test]
#[ignore = "it measures: `make bench-changes`"]
fn what_routes_cost() -> Result<()> {
    let (net, table) = (Network::new()?, full_table());
    ip_batch(&net.host, |route| {
        table.iter().try_for_each(|&it| route("add", it))
    })?;
    let mut numbers = 20..;
    let mut lags = || {
        numbers
            .by_ref()
            .take(REPEATS)
            .map(|it| blackhole_lag(&net, it))
            .collect::<Result<_>>()
    };
    println!(
        "cost: a blackhole acts in Linux alone after {}",
        spread(lags()?)
    );
    for (release, program) in programs()? {
        for function in ["router", "firewall"] {
            let config = Config {
                rules: Vec::from_iter(
                    (function == "firewall").then(|| "drop udp to port 9".into()),
                ),
                ..Config::chain("kernel", &[function])
            };
            let (twinpath, start) = Running::start(&program, &net, &config)?;
            // A start reads the table more than once.
            thread::sleep(CHURN);
            let (stops, began, before) =
                (AtomicBool::new(false), Instant::now(), twinpath.usage()?.0);
            let lags = thread::scope(|scope| {
                let churning = scope.spawn(|| churn(&net.host, &table, &stops));
                let lags = lags();
                thread::sleep(CHURN.saturating_sub(began.elapsed()));
                stops.store(true, Relaxed);
                churning.join().expect("it does not panic").and(lags)
            })?;
            let (after, [resident, peak]) = twinpath.usage()?;
            println!(
                "cost: {release}, `{function}`: starts in {start:.1?}; a blackhole acts after {}; \
                 {:.1}% of a core; {resident} MiB, at most {peak}",
                spread(lags),
                (after - before) / began.elapsed().as_secs_f64() * 100.0
            );
        }
    }
    Ok(())
}

#[test]
#[ignore = "it measures: `make bench-changes`"]
fn what_backends_cost() -> Result<()> {
    let net = Network::new()?;
    let names = Vec::from_iter((0..126).map(|n| &*format!("v{n}").leak()));
    for name in &names {
        run(
            &net.host,
            &format!("ip link add {name} up type veth peer name w{name}"),
        )?;
    }
    for (services, backends, more_interfaces) in
        [(1, 10, 0), (1000, 10, 0), (1, 10, 126), (16_384, 3, 0)]
    {
        let service = |port| {
            let backends =
                Vec::from_iter((0..backends).map(|it| format!("{}{}:{port}", BACK[0], 2 + it)));
            format!(
                "[[balancer.service]]\naddress = '203.0.113.10:{port}'\nbackends = {backends:?}\n"
            )
        };
        let mut config = Config::balancer("kernel");
        config.tables = (1..=services).map(service).collect();
        let chain = config.interfaces[0].1.clone();
        (config.interfaces).extend(
            names[..more_interfaces]
                .iter()
                .map(|&it| (it, chain.clone())),
        );
        for (release, program) in programs()? {
            print!(
                "cost: {release}, {services} services on {} interfaces: ",
                config.interfaces.len()
            );
            let Ok((twinpath, start)) = Running::start(&program, &net, &config) else {
                println!("does not start");
                continue;
            };
            let [added, shared] = [99, 2].map(|it| format!("{}{it}", BACK[0]));
            let (mut add, mut drain) = (Vec::new(), Vec::new());
            for _ in 0..REPEATS {
                add.push(twinpath.time(&format!("backend add {added} --service 203.0.113.10:1"))?);
                twinpath.time(&format!("backend remove {added}"))?;
                drain.push(twinpath.time(&format!("backend drain {shared}"))?);
                twinpath.time(&format!("backend resume {shared}"))?;
            }
            let (add, drain, memory) = (spread(add), spread(drain), twinpath.usage()?.1[0]);
            println!("starts in {start:.1?}; add {add}; drain in all {drain}; {memory} MiB");
        }
    }
    Ok(())
}

/// Gbit/s of TCP from the client to a socket of the host.
fn local_bulk(net: &Network) -> Result<f64> {
    let listener = net.host.run(|| TcpListener::bind("192.0.2.1:0"))?;
    let address = listener.local_addr()?;
    let mut sender = net.client.run(|| TcpStream::connect(address))?;
    let (receiver, began) = (listener.accept()?.0, Instant::now());
    let sending = thread::spawn(move || {
        let chunk = vec![7; 1 << 18];
        while began.elapsed() < Duration::from_secs(1) && sender.write_all(&chunk).is_ok() {}
    });
    let bytes = io::copy(
        &mut BufReader::with_capacity(1 << 18, receiver),
        &mut io::sink(),
    )?;
    sending.join().expect("it does not panic");
    Ok(bytes as f64 * 8e-9 / began.elapsed().as_secs_f64())
}

/// Likewise of datagrams over IPv6, sent in bursts as QUIC does, with two bursts under way.
fn local_datagrams(net: &Network) -> Result<f64> {
    const SIZE: usize = 1400;
    const BURST: usize = 32;
    let receiver = net.host.run(|| UdpSocket::bind("[2001:db8:1::1]:0"))?;
    receiver.set_read_timeout(Some(PATIENCE))?;
    setsockopt(&receiver, sockopt::RcvBufForce, &(4 << 20))?;
    let sender = net.udp(&receiver.local_addr()?.to_string())?;
    setsockopt(&sender.0, sockopt::UdpGsoSegment, &(SIZE as i32))?;
    let (mut burst, mut bytes, began) = (vec![7; BURST * SIZE], 0, Instant::now());
    sender.send(&burst)?;
    while began.elapsed() < Duration::from_secs(1) {
        sender.send(&burst)?;
        for _ in 0..BURST {
            bytes += receiver.recv(&mut burst)?;
        }
    }
    Ok(bytes as f64 * 8e-9 / began.elapsed().as_secs_f64())
}

#[test]
#[ignore = "it measures: `make bench-changes`"]
fn bulk_for_the_host_through_a_worker() -> Result<()> {
    let (programs, config) = (programs()?, Config::chain("user", &["firewall"]));
    type Bulk = fn(&Network) -> Result<f64>;
    for (protocol, bulk) in [("TCP", local_bulk as Bulk), ("UDP", local_datagrams)] {
        let mut rates = [Vec::new(), Vec::new()];
        for _ in 0..REPEATS {
            for ((_, program), rates) in programs.iter().zip(&mut rates) {
                let net = Network::new()?;
                run(&net.host, "ethtool -K in0 gro on rx-udp-gro-forwarding on")?;
                let _running = Running::start(program, &net, &config)?;
                rates.push(bulk(&net)?);
            }
        }
        for ((release, _), mut rates) in programs.iter().zip(rates) {
            rates.sort_by(f64::total_cmp);
            let [least, median, most] = [0, REPEATS / 2, REPEATS - 1].map(|at| rates[at]);
            println!(
                "cost: {release}: local {protocol} {median:.1} Gbit/s ({least:.1} to {most:.1})"
            );
        }
    }
    Ok(())
}
