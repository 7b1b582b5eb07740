//! PFCP sessions that come, carry a datagram each way, and go. The client is the base station.

use std::collections::VecDeque;
use std::net::{Ipv4Addr, SocketAddrV4, UdpSocket};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{anyhow, bail, ensure};
use twinpath_lab::scaled;
use twinpath_pfcp::Cause;
use twinpath_testkit::gtpu::{Gtpu, uplink_container};
use twinpath_testkit::packet;
use twinpath_upf::rules::{Subscriber, Tunnel};
use twinpath_upf::smf::{Incoming, Shape, Smf, SmfSession};

use super::load::Actor;
use crate::fixture::*;

pub const CONFIG: &str = "[upf]\nn3 = \"192.0.2.1\"\nn4 = \"127.0.0.7\"\n\
                          ue_pools = \"198.18.0.0/16\"\nmax_sessions = 1000\n";
const SMF: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 4);
const GNB: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);
const SHAPES: [Shape; 3] = [Shape::Plain, Shape::Open5gs, Shape::Free5gc];
/// At once.
const SESSIONS: usize = 100;

pub struct Subscribers {
    smf: Smf,
    n4: UdpSocket,
    n3: UdpSocket,
    sessions: VecDeque<SmfSession>,
    made: u32,
    resent: u64,
}

impl Subscribers {
    pub fn associate(net: &Network) -> Result<Self> {
        let n4 = net.host.run(|| UdpSocket::bind((SMF, 8805)))?;
        n4.connect("127.0.0.7:8805")?;
        n4.set_read_timeout(Some(scaled(PATIENCE)))?;
        let n3 = net.client.run(|| UdpSocket::bind((GNB, 2152)))?;
        n3.set_read_timeout(Some(Duration::from_secs(1)))?;
        let mut all = Self {
            smf: Smf::new(SMF.into(), HOST[0].parse()?, SystemTime::now()),
            n4,
            n3,
            sessions: VecDeque::new(),
            made: 0,
            resent: 0,
        };
        all.ask(Smf::associate)?;
        Ok(all)
    }

    /// Gives the response, which must accept the request.
    fn ask(&mut self, request: impl FnOnce(&mut Smf) -> Vec<u8>) -> Result<Incoming> {
        self.n4.send(&request(&mut self.smf))?;
        loop {
            let mut buffer = [0; 2048];
            let length = self.n4.recv(&mut buffer)?;
            let message = Incoming::read(&buffer[..length])?;
            if let Some(answer) = self.smf.answer(&message, None) {
                self.n4.send(&answer)?;
            } else if let Some(cause) = message.cause {
                ensure!(cause == Cause::ACCEPTED, "the UPF refused: {cause:?}");
                return Ok(message);
            }
        }
    }

    /// The flood may fill a cable, so a datagram can be lost. The books show where.
    fn echo(&mut self, session: &SmfSession) -> Result<()> {
        let server: SocketAddrV4 = BACKENDS[0][0].parse()?;
        let mark = fastrand::u64(..).to_be_bytes();
        let packet = packet::udp((address(session.number), 40_000), server, &mark).packet();
        let container = uplink_container(SmfSession::QFI);
        let uplink = Gtpu::pdu(session.uplink_teid, &[container], &packet).bytes();

        let deadline = Instant::now() + scaled(PATIENCE);
        while Instant::now() < deadline {
            self.n3.send_to(&uplink, (HOST[0], 2152))?;
            let mut reply = [0; 2048];
            while let Ok(length) = self.n3.recv(&mut reply) {
                if reply[..length - 1].ends_with(&mark) {
                    ensure!(
                        reply[4..8] == session.number.to_be_bytes(),
                        "it took another tunnel"
                    );
                    return Ok(());
                }
            }
            self.resent += 1;
        }
        bail!("session {} carries nothing", session.number)
    }
}

fn address(number: u32) -> Ipv4Addr {
    Ipv4Addr::new(
        198,
        18,
        (number / 250 % 250) as u8,
        (number % 250 + 1) as u8,
    )
}

impl Actor for Subscribers {
    const PACE: Duration = Duration::from_millis(20);

    fn step(&mut self) -> Result<()> {
        self.made += 1;
        let subscriber = Subscriber {
            ipv4: Some(address(self.made)),
            ipv6: None,
        };
        let shape = SHAPES[self.made as usize % SHAPES.len()];
        let mut session = SmfSession::new(shape, self.made, subscriber);
        let response = self.ask(|smf| smf.establish(&session))?;
        (session.established(&response)).map_err(|cause| anyhow!("no session: {cause:?}"))?;
        let tunnel = Tunnel {
            address: GNB.into(),
            teid: self.made,
        };
        self.ask(|smf| smf.activate(&mut session, tunnel))?;
        self.echo(&session)?;
        self.sessions.push_back(session);
        if self.sessions.len() > SESSIONS {
            let oldest = self.sessions.pop_front().expect("there are some");
            self.echo(&oldest)?;
            self.ask(|smf| smf.delete(&oldest))?;
        }
        Ok(())
    }

    fn finish(mut self, steps: u64) -> Result<String> {
        while let Some(session) = self.sessions.pop_front() {
            self.ask(|smf| smf.delete(&session))?;
        }
        let resent = self.resent;
        Ok(format!(
            "all {steps} sessions came, carried data and went; {resent} datagrams were sent again"
        ))
    }
}
