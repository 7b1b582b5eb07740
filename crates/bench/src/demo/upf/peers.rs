//! Those who talk to the UPF, each on an ordinary UDP socket.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4, UdpSocket};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use etherparse::{PacketBuilder, SlicedPacket, TransportSlice};
use twinpath_lab::{Namespace, scaled};
use twinpath_pfcp::Cause;
use twinpath_upf::rules::{Subscriber, Tunnel};
use twinpath_upf::smf::{Incoming, Shape, Smf, SmfSession};

use super::network::{N3, N4, SERVER, SMF, SUBSCRIBER};
use crate::gtpu::{self, Downlink};
use crate::harness::PATIENCE;
use crate::harness::host::roomy_socket;
use crate::harness::interrupt::Interrupt;

/// How long a signal may go unnoticed, and how long silence must last to count.
const MOMENT: Duration = Duration::from_millis(100);

/// A socket whose waits end with a signal.
pub struct Socket<'a> {
    pub udp: UdpSocket,
    interrupt: &'a Interrupt,
}

impl<'a> Socket<'a> {
    pub fn bind(
        namespace: &Namespace,
        address: SocketAddrV4,
        interrupt: &'a Interrupt,
    ) -> Result<Self> {
        let udp = roomy_socket(namespace, address)?;
        udp.set_read_timeout(Some(MOMENT))?;
        Ok(Self { udp, interrupt })
    }

    /// The next datagram, if it comes in a moment.
    fn poll(&self) -> Result<Option<(Vec<u8>, SocketAddr)>> {
        self.interrupt.check()?;
        let mut buffer = [0; 2048];
        match self.udp.recv_from(&mut buffer) {
            Ok((length, from)) => Ok(Some((buffer[..length].to_vec(), from))),
            Err(e) if matches!(e.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                Ok(None)
            }
            Err(error) => Err(error.into()),
        }
    }

    /// The next datagram, which must come.
    pub fn receive(&self) -> Result<(Vec<u8>, SocketAddr)> {
        let deadline = Instant::now() + scaled(PATIENCE);
        while Instant::now() < deadline {
            if let Some(datagram) = self.poll()? {
                return Ok(datagram);
            }
        }
        bail!("nothing arrived at {}", self.udp.local_addr()?)
    }
}

/// The SMF, with its one session.
pub struct Core<'a> {
    socket: Socket<'a>,
    smf: Smf,
    pub session: SmfSession,
    /// The UPF's reports of downlink data so far, by their sequence numbers: it may repeat one.
    pub pagings: BTreeSet<u32>,
}

impl<'a> Core<'a> {
    pub fn new(namespace: &Namespace, interrupt: &'a Interrupt) -> Result<Self> {
        let subscriber = Subscriber {
            ipv4: Some(*SUBSCRIBER.ip()),
            ipv6: None,
        };
        Ok(Self {
            socket: Socket::bind(namespace, SMF, interrupt)?,
            smf: Smf::new((*SMF.ip()).into(), N3.into(), SystemTime::now()),
            session: SmfSession::new(Shape::Plain, 1, subscriber),
            pagings: BTreeSet::new(),
        })
    }

    /// Sends a request, and gives the response that accepts it.
    pub fn ask(
        &mut self,
        request: impl FnOnce(&mut Smf, &mut SmfSession) -> Vec<u8>,
    ) -> Result<Incoming> {
        let request = request(&mut self.smf, &mut self.session);
        self.socket.udp.send_to(&request, N4)?;
        loop {
            let message = self.listen()?;
            if let Some(cause) = message.cause {
                ensure!(
                    cause == Cause::ACCEPTED,
                    "the UPF refused a request: {cause:?}"
                );
                return Ok(message);
            }
        }
    }

    /// The UPF's next message, which is answered if it is a request.
    pub fn listen(&mut self) -> Result<Incoming> {
        let message = Incoming::read(&self.socket.receive()?.0)?;
        if let Some(response) = self.smf.answer(&message, Some(&self.session)) {
            self.socket.udp.send_to(&response, N4)?;
        }
        if message.downlink_data.is_some() {
            self.pagings.insert(message.sequence);
        }
        Ok(message)
    }
}

/// What a gNB finds in the subscriber's tunnel.
#[derive(Debug, PartialEq, Eq)]
pub enum Arrival {
    /// The payload of a UDP datagram.
    Data(Vec<u8>),
    EndMarker,
}

/// A base station, which also plays the subscriber.
pub struct Gnb<'a> {
    socket: Socket<'a>,
    pub tunnel: Tunnel,
}

impl<'a> Gnb<'a> {
    pub fn new(
        namespace: &Namespace,
        address: Ipv4Addr,
        teid: u32,
        interrupt: &'a Interrupt,
    ) -> Result<Self> {
        Ok(Self {
            socket: Socket::bind(namespace, SocketAddrV4::new(address, gtpu::PORT), interrupt)?,
            tunnel: Tunnel {
                address: address.into(),
                teid,
            },
        })
    }

    /// Sends the server a datagram from the subscriber.
    pub fn send(&self, session: &SmfSession, payload: &[u8]) -> Result<()> {
        let mut packet = Vec::new();
        PacketBuilder::ipv4(SUBSCRIBER.ip().octets(), SERVER.ip().octets(), 64)
            .udp(SUBSCRIBER.port(), SERVER.port())
            .write(&mut packet, payload)?;
        let message = gtpu::uplink(session.uplink_teid, SmfSession::QFI, &packet);
        self.socket.udp.send_to(&message, (N3, gtpu::PORT))?;
        Ok(())
    }

    pub fn receive(&self) -> Result<Arrival> {
        loop {
            if let Some(arrival) = self.open(&self.socket.receive()?.0)? {
                return Ok(arrival);
            }
        }
    }

    /// All that arrives until there is silence.
    pub fn drain(&self) -> Result<Vec<Arrival>> {
        let mut arrivals = Vec::new();
        while let Some((message, _)) = self.socket.poll()? {
            arrivals.extend(self.open(&message)?);
        }
        Ok(arrivals)
    }

    fn open(&self, message: &[u8]) -> Result<Option<Arrival>> {
        let (teid, content) = gtpu::read(message).context("a gNB got malformed GTP-U")?;
        let arrival = match content {
            Downlink::Other => return Ok(None),
            Downlink::EndMarker => Arrival::EndMarker,
            Downlink::Packet(packet) => match SlicedPacket::from_ip(packet)?.transport {
                Some(TransportSlice::Udp(udp)) => Arrival::Data(udp.payload().to_vec()),
                _ => bail!("the subscriber got something other than UDP"),
            },
        };
        ensure!(
            teid == self.tunnel.teid,
            "a gNB got the unknown TEID {teid:#x}"
        );
        Ok(Some(arrival))
    }
}
