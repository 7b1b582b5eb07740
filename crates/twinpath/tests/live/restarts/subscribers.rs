//! An SMF whose sessions come and go, and one subscriber who keeps sending.

use std::collections::{BTreeMap, VecDeque};
use std::fs;
use std::net::{Ipv4Addr, UdpSocket};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, ensure};
use twinpath_lab::{Signal, require_root, scaled};
use twinpath_testkit::gtpu::Gtpu;
use twinpath_testkit::packet;
use twinpath_upf::rules::{Subscriber, Tunnel};
use twinpath_upf::smf::{Incoming, Shape, Smf, SmfSession, UsageReport};
use twinpath_upf::status::UpfStatus;

use super::traffic::{Loss, Repeating, Stream};
use crate::fixture::*;

const UPF: [u8; 4] = [192, 0, 2, 1];
/// The SMF and the base station.
const CLIENT: [u8; 4] = [192, 0, 2, 2];
const SERVER: [u8; 4] = [198, 51, 100, 2];
const PORT: u16 = 7008;
/// Of each of the subscriber's packets.
const BYTES: u64 = 36;
const RETRANSMISSION: Duration = Duration::from_millis(50);

/// `config`, with a UPF at the end of the clients' chain.
pub fn with_upf(mut config: Config, max_sessions: u32) -> Config {
    let (_, chain) = &mut config.interfaces[0];
    *chain = chain.replace(']', ", 'upf']").replace("[, ", "[");
    config.tables += &format!(
        "[upf]\nn3 = '192.0.2.1'\nn4 = '192.0.2.1'\nue_pools = ['10.0.0.0/8']\n\
         max_sessions = {max_sessions}\n"
    );
    config
}

fn session(shape: Shape, number: u32) -> SmfSession {
    let ipv4 = Some(Ipv4Addr::from_bits((10 << 24) + number));
    let mut session = SmfSession::new(shape, number, Subscriber { ipv4, ipv6: None });
    session.remote = Some(Tunnel {
        address: CLIENT.into(),
        teid: number,
    });
    session
}

pub struct Core {
    smf: Smf,
    socket: UdpSocket,
    /// The answer to a heartbeat, from its recovery time stamp on.
    stamp: Vec<u8>,
    lasting: SmfSession,
    /// The lasting session's, by UR-SEQN.
    reports: BTreeMap<u32, UsageReport>,
    others: VecDeque<SmfSession>,
    established: u32,
}

impl Core {
    const MOST: usize = 100;

    fn associate(net: &Network) -> Result<Self> {
        let socket = net
            .client
            .run(|| UdpSocket::bind((Ipv4Addr::from(CLIENT), 8805)))?;
        socket.set_read_timeout(Some(RETRANSMISSION))?;
        let mut core = Self {
            smf: Smf::new(CLIENT.into(), UPF.into(), SystemTime::now()),
            socket,
            stamp: Vec::new(),
            lasting: session(Shape::Plain, 1),
            reports: BTreeMap::new(),
            others: VecDeque::new(),
            established: 1,
        };
        core.ask(Smf::associate)?;
        core.stamp = core.stamp()?;
        Ok(core)
    }

    /// Gives the subscriber's uplink too.
    pub fn start(net: &Network) -> Result<(Repeating<Self>, Repeating<Stream>)> {
        let mut core = Self::associate(net)?;
        // So that a report is often under way when the process dies.
        core.lasting.threshold_bytes = 10 * BYTES;
        let lasting = core.lasting.clone();
        core.lasting = core.establish(lasting)?;
        let uplink = Stream::between(net, "192.0.2.1:2152", "198.51.100.2:7008", |number| {
            let packet = packet::udp(([10, 0, 0, 1], PORT), (SERVER, PORT), number);
            Gtpu::pdu(1, &[], &packet.packet()).bytes()
        })?;
        Ok((
            Repeating::start(core, Duration::from_millis(2), Self::step),
            uplink,
        ))
    }

    fn send(&self, datagram: &[u8]) {
        // What a full ring refuses is sent again.
        let _ = self.socket.send_to(datagram, (Ipv4Addr::from(UPF), 8805));
    }

    /// Takes a datagram, unless none comes in time, and answers it if it is a request.
    fn receive(&mut self) -> Result<Option<(Incoming, Vec<u8>)>> {
        let mut buffer = [0; 2048];
        while let Ok(length) = self.socket.recv(&mut buffer) {
            let message = Incoming::read(&buffer[..length])?;
            for report in message.usage.iter().filter(|_| message.seid == 1) {
                let earlier = self.reports.insert(report.sequence, *report);
                ensure!(
                    earlier.is_none_or(|it| it == *report),
                    "{earlier:?}, {report:?}"
                );
            }
            match self.smf.answer(&message, Some(&self.lasting)) {
                Some(answer) => self.send(&answer),
                None => return Ok(Some((message, buffer[..length].to_vec()))),
            }
        }
        Ok(None)
    }

    /// Repeats a request until it is answered. It must not be refused.
    fn ask(&mut self, request: impl FnOnce(&mut Smf) -> Vec<u8>) -> Result<(Incoming, Vec<u8>)> {
        let (request, start) = (request(&mut self.smf), Instant::now());
        let sequence = twinpath_pfcp::Message::parse(&request)?.0.sequence;
        while start.elapsed() < scaled(3 * PATIENCE) {
            self.send(&request);
            while let Some((answer, bytes)) = self.receive()? {
                ensure!(answer.cause.is_none_or(|it| it.0 == 1), "{answer:?}");
                if answer.sequence == sequence {
                    return Ok((answer, bytes));
                }
            }
        }
        anyhow::bail!("the UPF does not answer")
    }

    fn stamp(&mut self) -> Result<Vec<u8>> {
        Ok(self.ask(Smf::heartbeat)?.1.split_off(8))
    }

    fn establish(&mut self, mut session: SmfSession) -> Result<SmfSession> {
        let (answer, _) = self.ask(|smf| smf.establish(&session))?;
        session.established(&answer).ok().context("it is refused")?;
        Ok(session)
    }

    fn step(&mut self) -> Result<()> {
        self.established += 1;
        let shape = [Shape::Open5gs, Shape::Free5gc][self.established as usize % 2];
        let new = self.establish(session(shape, self.established))?;
        self.others.push_back(new);
        let any = self.others[fastrand::usize(..self.others.len())].clone();
        self.ask(|smf| smf.idle(&any))?;
        if self.others.len() > Self::MOST {
            let oldest = self.others.pop_front().expect("there are many");
            self.ask(|smf| smf.delete(&oldest))?;
        }
        ensure!(self.stamp()? == self.stamp, "the UPF shows a restart");
        Ok(())
    }
}

impl Repeating<Core> {
    /// Deletes every session, and checks the usage against what became of the uplink. Gives the
    /// number of sessions that there have been.
    pub fn finish(mut self, twinpath: &Instance, uplink: &Loss) -> Result<u32> {
        let mut core = self.end()?;
        let lasting = core.lasting.clone();
        for session in std::mem::take(&mut core.others).iter().chain([&lasting]) {
            core.ask(|smf| smf.delete(session))?;
        }
        assert_eq!(sessions(twinpath)?, 0);
        eventually("every report has come", || {
            core.receive()?;
            Ok(core
                .reports
                .keys()
                .copied()
                .eq(0..core.reports.len() as u32))
        })?;
        // A killed worker may have counted a packet that it never sent.
        let bytes: u64 = core.reports.values().map(|it| it.usage.uplink.bytes).sum();
        let due = (uplink.sent - uplink.lost as u64) * BYTES..=uplink.sent * BYTES;
        assert!(due.contains(&bytes), "{bytes} bytes, and not {due:?}");
        Ok(core.established)
    }
}

fn sessions(twinpath: &Instance) -> Result<usize> {
    Ok(twinpath
        .status()?
        .details
        .functions
        .get::<UpfStatus>()?
        .context("it has no UPF")?
        .sessions)
}

fn anonymous_bytes(twinpath: &Instance) -> Result<u64> {
    let status = fs::read_to_string(format!("/proc/{}/status", twinpath.status()?.pid))?;
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix("RssAnon:"));
    let number = line.and_then(|line| line.split_whitespace().next());
    Ok(number.context("no RssAnon")?.parse::<u64>()? << 10)
}

/// Gives sessions a second, and the longest time in which no answer came.
fn set_up(core: &mut Core, count: u32) -> Result<(f64, Duration)> {
    const WINDOW: u32 = 64;
    core.socket.set_read_timeout(Some(PATIENCE))?;
    let (start, mut longest) = (Instant::now(), Duration::ZERO);
    for number in 1..=count + WINDOW {
        if number <= count {
            let request = core.smf.establish(&session(Shape::Plain, number));
            core.send(&request);
        }
        if number > WINDOW {
            let waiting = Instant::now();
            let (answer, _) = core.receive()?.context("an answer is lost")?;
            ensure!(answer.upf_seid.is_some(), "{answer:?}");
            longest = longest.max(waiting.elapsed());
        }
    }
    Ok((f64::from(count) / start.elapsed().as_secs_f64(), longest))
}

#[test]
#[ignore = "a measurement: as root, run `cargo test --workspace --test live -- --ignored --nocapture what_keeping`"]
fn what_keeping_pfcp_sessions_costs() -> Result<()> {
    require_root!();
    for count in [100_000, 1_000_000] {
        for journalled in [false, true] {
            let (bpffs, net) = (Bpffs::new()?, Network::new()?);
            let mut config = with_upf(Config::chain("kernel", &[]), count);
            match journalled {
                true => config = bpffs.pinning(config, "detach"),
                false => config.dataplane += "pin_dir = 'no bpffs'",
            }
            let mut twinpath = Instance::start(&net.host, &config)?;
            let (mut core, before) = (Core::associate(&net)?, anonymous_bytes(&twinpath)?);
            let (rate, longest) = set_up(&mut core, count)?;
            let bytes = (anonymous_bytes(&twinpath)? - before) / u64::from(count);
            println!(
                "{count} sessions, journal {journalled}: {rate:.0} a second, longest wait \
                 {longest:.0?}, {bytes} bytes each in the process"
            );
            if journalled {
                twinpath.stop(Signal::SIGKILL)?;
                let journal = format!("state/{}/pfcp-sessions", twinpath.file.name);
                let bytes = fs::metadata(twinpath.file.beside(&journal))?.len() / u64::from(count);
                twinpath.restart(&net.host)?;
                assert_eq!(sessions(&twinpath)?, count as usize);
                let log = twinpath.log();
                let line = log.lines().find(|line| line.contains("restored PFCP"));
                println!(
                    "  {bytes} bytes each in the journal; {}",
                    line.unwrap_or("")
                );
            }
        }
    }
    Ok(())
}
