//! IEs that hold one number.

use std::time::{SystemTime, UNIX_EPOCH};

use super::{Fault, Ie, Reader};
use crate::{Cause, IeType};

macro_rules! numbers {
    ($($(#[$doc:meta])* $name:ident($int:ident $(& $mask:literal)?) = $kind:ident;)+) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub struct $name(pub $int);

        impl Ie<'_> for $name {
            const TYPE: IeType = IeType::$kind;

            fn decode(value: &mut Reader) -> Result<Self, Fault> {
                Ok(Self(value.$int()? $(& $mask)?))
            }

            fn encode(&self, out: &mut Vec<u8>) {
                out.extend(self.0.to_be_bytes());
            }
        }
    )+};
}

numbers! {
    PdrId(u16) = PDR_ID;
    FarId(u32) = FAR_ID;
    QerId(u32) = QER_ID;
    UrrId(u32) = URR_ID;
    BarId(u8) = BAR_ID;
    /// Of a PDR. The lowest wins.
    Precedence(u32) = PRECEDENCE;
    /// Where a packet comes from; see [`interface`].
    SourceInterface(u8 & 0x0f) = SOURCE_INTERFACE;
    /// Where a packet goes; see [`interface`].
    DestinationInterface(u8 & 0x0f) = DESTINATION_INTERFACE;
    /// 1 is IPv4, 2 IPv6, 3 both, 4 non-IP and 5 Ethernet.
    PdnType(u8 & 0x07) = PDN_TYPE;
    Qfi(u8 & 0x3f) = QFI;
    /// 1 asks for reflective QoS.
    Rqi(u8 & 0x01) = RQI;
    /// For the PDU session container.
    PagingPolicyIndicator(u8 & 0x07) = PAGING_POLICY_INDICATOR;
    /// How many packets to buffer.
    SuggestedBufferingPackets(u8) = SUGGESTED_BUFFERING_PACKETS_COUNT;
    /// When the sender last lost its sessions, as a [`time_stamp`].
    RecoveryTimeStamp(u32) = RECOVERY_TIME_STAMP;
    /// Of a measurement, as a [`time_stamp`].
    StartTime(u32) = START_TIME;
    /// Of a measurement, as a [`time_stamp`].
    EndTime(u32) = END_TIME;
    /// Seconds between periodic reports.
    MeasurementPeriod(u32) = MEASUREMENT_PERIOD;
    /// Seconds of use that call for a report.
    TimeThreshold(u32) = TIME_THRESHOLD;
    /// Seconds of use after which traffic stops.
    TimeQuota(u32) = TIME_QUOTA;
    /// Seconds for which a quota holds.
    QuotaValidityTime(u32) = QUOTA_VALIDITY_TIME;
    /// Seconds of use.
    DurationMeasurement(u32) = DURATION_MEASUREMENT;
    /// Counts the reports of one URR, from 0.
    UrSeqn(u32) = UR_SEQN;
    /// Ties usage reports to the query that asked for them.
    QueryUrrReference(u32) = QUERY_URR_REFERENCE;
}

/// The values of [`SourceInterface`] and [`DestinationInterface`].
pub mod interface {
    /// The radio side.
    pub const ACCESS: u8 = 0;
    /// The data network, or the next UPF towards it.
    pub const CORE: u8 = 1;
    /// SGi-LAN or N6-LAN.
    pub const LAN: u8 = 2;
    /// The SMF.
    pub const CP_FUNCTION: u8 = 3;
}

/// Seconds since 1900, which wrap in 2036 as they do in NTP.
pub fn time_stamp(time: SystemTime) -> u32 {
    const UNTIL_1970: u32 = 2_208_988_800;
    let since_1970 = time.duration_since(UNIX_EPOCH).unwrap_or_default();
    (since_1970.as_secs() as u32).wrapping_add(UNTIL_1970)
}

impl RecoveryTimeStamp {
    /// Holds across the wrap, for stamps that are less than 68 years apart.
    pub fn is_after(self, other: Self) -> bool {
        self.0.wrapping_sub(other.0) as i32 > 0
    }
}

impl Ie<'_> for Cause {
    const TYPE: IeType = IeType::CAUSE;

    fn decode(value: &mut Reader) -> Result<Self, Fault> {
        value.u8().map(Self)
    }

    fn encode(&self, out: &mut Vec<u8>) {
        out.push(self.0);
    }
}

/// The IE that a request was refused for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OffendingIe(pub IeType);

impl Ie<'_> for OffendingIe {
    const TYPE: IeType = IeType::OFFENDING_IE;

    fn decode(value: &mut Reader) -> Result<Self, Fault> {
        Ok(Self(IeType(value.u16()?)))
    }

    fn encode(&self, out: &mut Vec<u8>) {
        out.extend(self.0.0.to_be_bytes());
    }
}
