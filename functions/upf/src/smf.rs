//! A small SMF for demos, benchmarks and tests, with no I/O.
//!
//! It builds requests and reads what a UPF sends. It does not retransmit.

mod incoming;
mod shape;

use std::net::IpAddr;
use std::time::SystemTime;

use twinpath_pfcp::flow::FlowDescription;
use twinpath_pfcp::ie::{self, ApplyAction, ModificationFlags};
use twinpath_pfcp::{Builder, Cause, IeType, MessageType as Kind};

use crate::n4::Seid;
use crate::rules::{Subscriber, Tunnel};
pub use incoming::{Incoming, ReadError, UsageReport};

/// Whose way of laying out a session to follow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    /// Four PDRs, two of them for router solicitations. The UPF chooses the TEIDs, and the
    /// downlink is buffered until [`Smf::activate`].
    Open5gs,
    /// The same over Sxb, without QFIs.
    Open5gs4g,
    /// Two PDRs, each with two QERs and two URRs. The SMF chooses the TEID.
    Free5gc,
    /// The least that is of use: two PDRs, two FARs, a QER and a URR. The SMF chooses the TEID.
    Plain,
}

#[derive(Clone, Debug)]
pub struct SmfSession {
    /// The layout of its rules.
    pub shape: Shape,
    /// Not 0. It is the SMF's SEID, and the TEID where the SMF chooses that.
    pub number: u32,
    pub subscriber: Subscriber,
    /// The network instance: DNS labels of up to 63 octets, with dots between.
    pub network: String,
    /// Of the session's QER, in units of 1000 bit/s; 0 is no limit.
    pub uplink_kbps: u64,
    /// As `uplink_kbps`.
    pub downlink_kbps: u64,
    /// The volume that calls for a usage report.
    pub threshold_bytes: u64,
    /// The downlink tunnel: for the establishment if it is known by then, and kept up to date.
    pub remote: Option<Tunnel>,
    /// The UPF's name for the session, once [`SmfSession::established`].
    pub upf_seid: Seid,
    /// The uplink TEID, once [`SmfSession::established`].
    pub uplink_teid: u32,
}

impl SmfSession {
    /// The QoS flow of every session but [`Shape::Open5gs4g`].
    pub const QFI: u8 = 1;

    /// A session on the network `internet`, with no limits, that reports every 100 MiB.
    pub fn new(shape: Shape, number: u32, subscriber: Subscriber) -> Self {
        Self {
            shape,
            number,
            subscriber,
            network: "internet".into(),
            uplink_kbps: 0,
            downlink_kbps: 0,
            threshold_bytes: 100 << 20,
            remote: None,
            upf_seid: Seid(0),
            uplink_teid: number,
        }
    }

    /// Learns from the establishment response. The error is the cause of a refusal.
    pub fn established(&mut self, response: &Incoming) -> Result<(), Cause> {
        let cause = response.cause.unwrap_or(Cause::REJECTED);
        self.upf_seid = response
            .upf_seid
            .filter(|_| cause == Cause::ACCEPTED)
            .ok_or(cause)?;
        let uplink = response
            .created
            .iter()
            .find(|(pdr, _)| *pdr == self.pdr_id(shape::UPLINK));
        self.uplink_teid = uplink.map_or(self.number, |(_, tunnel)| tunnel.teid);
        Ok(())
    }
}

/// The SMF's end of one association. Each method returns a datagram for the UPF.
#[derive(Clone, Debug)]
pub struct Smf {
    address: IpAddr,
    n3: IpAddr,
    recovery: ie::RecoveryTimeStamp,
    sequence: u32,
}

impl Smf {
    /// An SMF at `address`, for a UPF whose tunnels end at `n3`.
    pub fn new(address: IpAddr, n3: IpAddr, started: SystemTime) -> Self {
        let recovery = ie::RecoveryTimeStamp(ie::time_stamp(started));
        Self {
            address,
            n3,
            recovery,
            sequence: 0,
        }
    }

    fn request(
        &mut self,
        kind: Kind,
        seid: Option<u64>,
        fill: impl FnOnce(&Self, &mut Builder),
    ) -> Vec<u8> {
        self.sequence = self.sequence.wrapping_add(1);
        let mut request = Builder::new(kind, seid, self.sequence);
        fill(self, &mut request);
        request.finish()
    }

    fn node_id(&self) -> ie::NodeId {
        ie::NodeId::Address(self.address)
    }

    fn f_seid(&self, session: &SmfSession) -> ie::FSeid {
        ie::FSeid {
            seid: session.number.into(),
            addresses: self.address.into(),
        }
    }

    pub fn associate(&mut self) -> Vec<u8> {
        self.request(Kind::ASSOCIATION_SETUP_REQUEST, None, |smf, out| {
            out.put(smf.node_id()).put(smf.recovery);
        })
    }

    pub fn release(&mut self) -> Vec<u8> {
        self.request(Kind::ASSOCIATION_RELEASE_REQUEST, None, |smf, out| {
            out.put(smf.node_id());
        })
    }

    pub fn heartbeat(&mut self) -> Vec<u8> {
        self.request(Kind::HEARTBEAT_REQUEST, None, |smf, out| {
            out.put(smf.recovery);
        })
    }

    /// A PFD Management Request. With no flows it deletes the application.
    pub fn define(&mut self, application: &str, flows: &[FlowDescription]) -> Vec<u8> {
        self.request(Kind::PFD_MANAGEMENT_REQUEST, None, |_, out| {
            out.group(IeType::APPLICATION_PFDS, |out| {
                out.put(ie::ApplicationId(application.as_bytes()));
                if !flows.is_empty() {
                    out.group(IeType::PFD_CONTEXT, |out| {
                        out.put(ie::PfdContents {
                            flows: flows.to_vec(),
                            inspects_payload: false,
                        });
                    });
                }
            });
        })
    }

    pub fn establish(&mut self, session: &SmfSession) -> Vec<u8> {
        self.establish_with(session, |_| {})
    }

    /// The same, with whatever `fill` adds.
    pub fn establish_with(
        &mut self,
        session: &SmfSession,
        fill: impl FnOnce(&mut Builder),
    ) -> Vec<u8> {
        self.request(Kind::SESSION_ESTABLISHMENT_REQUEST, Some(0), |smf, out| {
            out.put(smf.node_id()).put(smf.f_seid(session));
            session.create_rules(smf, out);
            fill(out);
        })
    }

    /// A Session Modification Request with whatever `fill` adds.
    pub fn modify(&mut self, session: &SmfSession, fill: impl FnOnce(&mut Builder)) -> Vec<u8> {
        let seid = Some(session.upf_seid.0);
        self.request(Kind::SESSION_MODIFICATION_REQUEST, seid, |smf, out| {
            if session.shape == Shape::Free5gc {
                out.put(smf.f_seid(session));
            }
            fill(out);
        })
    }

    /// Sends the downlink into a tunnel, after the establishment or an idle period.
    pub fn activate(&mut self, session: &mut SmfSession, remote: Tunnel) -> Vec<u8> {
        session.remote = Some(remote);
        self.modify(session, |out| {
            session.update_downlink(out, ApplyAction::FORW, None)
        })
    }

    /// Moves the downlink to another tunnel, with an end marker in the old one.
    pub fn hand_over(&mut self, session: &mut SmfSession, remote: Tunnel) -> Vec<u8> {
        session.remote = Some(remote);
        let flags = Some(ModificationFlags::SNDEM);
        self.modify(session, |out| {
            session.update_downlink(out, ApplyAction::FORW, flags)
        })
    }

    /// Has the downlink buffered, and its first packet reported.
    pub fn idle(&mut self, session: &SmfSession) -> Vec<u8> {
        let action = ApplyAction::BUFF | ApplyAction::NOCP;
        self.modify(session, |out| session.update_downlink(out, action, None))
    }

    /// Asks for a report from URR 1, which every shape has.
    pub fn query_usage(&mut self, session: &SmfSession) -> Vec<u8> {
        self.modify(session, |out| {
            out.group(IeType::QUERY_URR, |out| {
                out.put(ie::UrrId(1));
            });
        })
    }

    pub fn delete(&mut self, session: &SmfSession) -> Vec<u8> {
        self.request(
            Kind::SESSION_DELETION_REQUEST,
            Some(session.upf_seid.0),
            |_, _| {},
        )
    }

    /// The response to a heartbeat, or to a report about `session`. Nothing else needs one.
    pub fn answer(&self, request: &Incoming, session: Option<&SmfSession>) -> Option<Vec<u8>> {
        let start = |seid| Builder::new(request.kind.response(), seid, request.sequence);
        let mut response;
        match request.kind {
            Kind::HEARTBEAT_REQUEST => {
                response = start(None);
                response.put(self.recovery);
            }
            Kind::SESSION_REPORT_REQUEST => {
                response = start(Some(session.map_or(0, |session| session.upf_seid.0)));
                response.put(session.map_or(Cause::NO_SUCH_SESSION, |_| Cause::ACCEPTED));
            }
            _ => return None,
        }
        Some(response.finish())
    }
}
