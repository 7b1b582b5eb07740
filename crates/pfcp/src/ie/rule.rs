//! The remaining parts of PDRs, FARs and QERs, and reports about them.

use std::fmt;

use super::{Fault, Ie, Reader, flag};
use crate::IeType;

/// The headers that a PDR takes off (8.2.64).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OuterHeaderRemoval {
    pub description: u8,
    /// The PDU session container does not go on into the next tunnel.
    pub container: bool,
}

impl OuterHeaderRemoval {
    /// GTP-U, UDP and IPv4.
    pub const GTPU_IPV4: u8 = 0;
    /// GTP-U, UDP and IPv6.
    pub const GTPU_IPV6: u8 = 1;
    /// GTP-U, UDP and either.
    pub const GTPU_IP: u8 = 6;
}

impl Ie<'_> for OuterHeaderRemoval {
    const TYPE: IeType = IeType::OUTER_HEADER_REMOVAL;

    fn decode(value: &mut Reader) -> Result<Self, Fault> {
        Ok(Self {
            description: value.u8()?,
            container: value.u8().is_ok_and(|flags| flags & 1 != 0),
        })
    }

    fn encode(&self, out: &mut Vec<u8>) {
        out.push(self.description);
        out.extend(self.container.then_some(1));
    }
}

/// The type of service or traffic class to send with (8.2.12).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TransportLevelMarking {
    /// The whole octet, with the DSCP in its high six bits.
    pub value: u8,
    /// The bits that count.
    pub mask: u8,
}

impl Ie<'_> for TransportLevelMarking {
    const TYPE: IeType = IeType::TRANSPORT_LEVEL_MARKING;

    fn decode(value: &mut Reader) -> Result<Self, Fault> {
        let [value, mask] = value.array()?;
        Ok(Self { value, mask })
    }

    fn encode(&self, out: &mut Vec<u8>) {
        out.extend([self.value, self.mask]);
    }
}

/// Maximum bit rates, in units of 1000 bit/s (8.2.8).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mbr {
    /// 40 bits. More is written as the most that fits.
    pub uplink_kbps: u64,
    /// As `uplink_kbps`.
    pub downlink_kbps: u64,
}

impl Ie<'_> for Mbr {
    const TYPE: IeType = IeType::MBR;

    fn decode(value: &mut Reader) -> Result<Self, Fault> {
        Ok(Self {
            uplink_kbps: value.uint(5)?,
            downlink_kbps: value.uint(5)?,
        })
    }

    fn encode(&self, out: &mut Vec<u8>) {
        for kbps in [self.uplink_kbps, self.downlink_kbps] {
            out.extend(&kbps.min((1 << 40) - 1).to_be_bytes()[3..]);
        }
    }
}

/// About the packet that a downlink data report is for (8.2.27).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DownlinkDataService {
    /// The paging policy indication: the packet's DSCP.
    pub ppi: Option<u8>,
    /// Its QoS flow.
    pub qfi: Option<u8>,
}

impl Ie<'_> for DownlinkDataService {
    const TYPE: IeType = IeType::DOWNLINK_DATA_SERVICE_INFORMATION;

    fn decode(value: &mut Reader) -> Result<Self, Fault> {
        let flags = value.u8()?;
        let six_bits = |value: &mut Reader| Ok(value.u8()? & 0x3f);
        Ok(Self {
            ppi: value.flagged(flags & 1, six_bits)?,
            qfi: value.flagged(flags & 2, six_bits)?,
        })
    }

    fn encode(&self, out: &mut Vec<u8>) {
        out.push(flag(&self.ppi, 1) | flag(&self.qfi, 2));
        out.extend(self.ppi.into_iter().chain(self.qfi));
    }
}

/// The rule that a request was refused for (8.2.80).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FailedRule {
    Pdr(u16),
    Far(u32),
    Qer(u32),
    Urr(u32),
    Bar(u8),
}

impl FailedRule {
    /// The kind's number and name, the octets of its ids, and the id.
    fn parts(self) -> (u8, &'static str, usize, u32) {
        match self {
            Self::Pdr(id) => (0, "PDR", 2, id.into()),
            Self::Far(id) => (1, "FAR", 4, id),
            Self::Qer(id) => (2, "QER", 4, id),
            Self::Urr(id) => (3, "URR", 4, id),
            Self::Bar(id) => (4, "BAR", 1, id.into()),
        }
    }
}

impl Ie<'_> for FailedRule {
    const TYPE: IeType = IeType::FAILED_RULE_ID;

    fn decode(value: &mut Reader) -> Result<Self, Fault> {
        match value.u8()? & 0x1f {
            0 => value.u16().map(Self::Pdr),
            1 => value.u32().map(Self::Far),
            2 => value.u32().map(Self::Qer),
            3 => value.u32().map(Self::Urr),
            4 => value.u8().map(Self::Bar),
            _ => Err(Fault::Incorrect("the kind of rule is unknown")),
        }
    }

    fn encode(&self, out: &mut Vec<u8>) {
        let (kind, _, octets, id) = self.parts();
        out.push(kind);
        out.extend(&id.to_be_bytes()[4 - octets..]);
    }
}

impl fmt::Display for FailedRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (_, name, _, id) = self.parts();
        write!(f, "{name} {id}")
    }
}
