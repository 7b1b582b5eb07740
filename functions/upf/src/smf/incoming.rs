//! Reading what a UPF sends.

use twinpath_pfcp::ie::{self, FTeid};
use twinpath_pfcp::{Cause, Error, Group, HeaderError, IeType, Message, MessageType};

use crate::n4::{Count, Seid, Usage};
use crate::rules::Tunnel;

/// A response or a request from a UPF. Each type fills the fields that it has.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Incoming {
    pub kind: MessageType,
    /// The [`SmfSession::number`](super::SmfSession::number) that it is about, or 0.
    pub seid: u64,
    pub sequence: u32,
    /// Of a response.
    pub cause: Option<Cause>,
    /// Of a refusal.
    pub offending_ie: Option<IeType>,
    /// Of a refusal.
    pub failed_rule: Option<ie::FailedRule>,
    /// Of an establishment response.
    pub upf_seid: Option<Seid>,
    /// The tunnels that the UPF chose, by PDR id.
    pub created: Vec<(u16, Tunnel)>,
    /// Usage reports of any of the three kinds.
    pub usage: Vec<UsageReport>,
    /// The PDR and the QFI of a downlink data report.
    pub downlink_data: Option<(u16, Option<u8>)>,
    /// The tunnel of an error indication report.
    pub error_indication: Option<Tunnel>,
}

/// What a URR measured since its last report.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UsageReport {
    pub urr: u32,
    /// Counts its reports, from 0.
    pub sequence: u32,
    /// Why it reports.
    pub trigger: ie::UsageReportTrigger,
    /// What was not measured is 0.
    pub usage: Usage,
    /// Of a pair, the one that has what QERs dropped too.
    pub before_qos: bool,
    /// Seconds of use, if they were measured.
    pub duration: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ReadError {
    #[error(transparent)]
    Header(#[from] HeaderError),
    #[error(transparent)]
    Ie(#[from] Error),
}

impl Incoming {
    /// Reads the first message of a datagram.
    pub fn read(datagram: &[u8]) -> Result<Self, ReadError> {
        let (message, _) = Message::parse(datagram)?;
        let ies = message.ies()?;
        let created = ies
            .groups(IeType::CREATED_PDR)
            .map(|pdr| Ok((pdr?.require::<ie::PdrId>()?.0, tunnel(pdr?)?)));
        let usage = [
            IeType::USAGE_IN_MODIFICATION,
            IeType::USAGE_IN_DELETION,
            IeType::USAGE_IN_REPORT,
        ];
        let usage = usage.into_iter().flat_map(|kind| ies.groups(kind));
        Ok(Self {
            kind: message.kind,
            seid: message.seid.unwrap_or(0),
            sequence: message.sequence,
            cause: ies.get()?,
            offending_ie: ies.get()?.map(|ie::OffendingIe(kind)| kind),
            failed_rule: ies.get()?,
            upf_seid: ies.get()?.map(|ie::FSeid { seid, .. }| Seid(seid)),
            created: created.collect::<Result<_, Error>>()?,
            usage: usage
                .map(|report| usage_report(report?))
                .collect::<Result<_, _>>()?,
            downlink_data: ies
                .group(IeType::DOWNLINK_DATA_REPORT)?
                .map(downlink_data)
                .transpose()?,
            error_indication: ies
                .group(IeType::ERROR_INDICATION_REPORT)?
                .map(tunnel)
                .transpose()?,
        })
    }
}

fn tunnel(ies: Group) -> Result<Tunnel, Error> {
    let tunnel = match ies.require()? {
        FTeid::Given { teid, addresses } => addresses
            .iter()
            .next()
            .map(|address| Tunnel { address, teid }),
        FTeid::Choose { .. } => None,
    };
    tunnel.ok_or(Error::in_ie(
        Cause::IE_INCORRECT,
        IeType::F_TEID,
        "it has no address",
    ))
}

fn downlink_data(ies: Group) -> Result<(u16, Option<u8>), Error> {
    let service = ies.get::<ie::DownlinkDataService>()?;
    Ok((ies.require::<ie::PdrId>()?.0, service.and_then(|it| it.qfi)))
}

fn usage_report(ies: Group) -> Result<UsageReport, Error> {
    let ie::VolumeMeasurement { bytes, packets } = ies.get()?.unwrap_or_default();
    let count = |bytes: Option<u64>, packets: Option<u64>| Count {
        bytes: bytes.unwrap_or(0),
        packets: packets.unwrap_or(0),
    };
    Ok(UsageReport {
        urr: ies.require::<ie::UrrId>()?.0,
        sequence: ies.require::<ie::UrSeqn>()?.0,
        trigger: ies.require()?,
        usage: Usage {
            uplink: count(bytes.uplink, packets.uplink),
            downlink: count(bytes.downlink, packets.downlink),
        },
        before_qos: ies.get()? == Some(ie::UsageInformation::UBE),
        duration: ies.get()?.map(|ie::DurationMeasurement(seconds)| seconds),
    })
}
