//! IEs that hold flags.
//!
//! Each release of the specification adds octets, so any length from one octet up is read. The
//! first octet is the lowest of the number.

use std::ops::{BitOr, BitOrAssign};

use super::{Fault, Ie, Reader};
use crate::IeType;

macro_rules! flags {
    ($(
        $(#[$doc:meta])* $name:ident[$octets:literal] = $kind:ident {
            $($(#[$flag_doc:meta])* $flag:ident = $bit:literal;)+
        }
    )+) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        pub struct $name(pub u32);

        impl $name {
            $($(#[$flag_doc])* pub const $flag: Self = Self($bit);)+

            /// Whether any of `flags` is set.
            pub fn has(self, flags: Self) -> bool {
                self.0 & flags.0 != 0
            }
        }

        impl BitOr for $name {
            type Output = Self;

            fn bitor(self, other: Self) -> Self {
                Self(self.0 | other.0)
            }
        }

        impl BitOrAssign for $name {
            fn bitor_assign(&mut self, other: Self) {
                self.0 |= other.0;
            }
        }

        impl Ie<'_> for $name {
            const TYPE: IeType = IeType::$kind;

            fn decode(value: &mut Reader) -> Result<Self, Fault> {
                decode(value, $octets).map(Self)
            }

            fn encode(&self, out: &mut Vec<u8>) {
                out.extend(&self.0.to_le_bytes()[..$octets]);
            }
        }
    )+};
}

fn decode(value: &mut Reader, known: usize) -> Result<u32, Fault> {
    let mut octets = [value.u8()?, 0, 0, 0];
    for octet in &mut octets[1..known] {
        *octet = value.u8().unwrap_or(0);
    }
    Ok(u32::from_le_bytes(octets))
}

flags! {
    /// What a FAR does (8.2.26).
    ApplyAction[2] = APPLY_ACTION {
        DROP = 0x01;
        FORW = 0x02;
        BUFF = 0x04;
        /// Notify the SMF of the first buffered packet.
        NOCP = 0x08;
        DUPL = 0x10;
    }

    /// A QER's gates, which are open unless flagged (8.2.7).
    GateStatus[1] = GATE_STATUS {
        DOWNLINK_CLOSED = 0x01;
        UPLINK_CLOSED = 0x04;
        /// A value for future use, to be read as closed.
        DOWNLINK_RESERVED = 0x02;
        /// A value for future use, to be read as closed.
        UPLINK_RESERVED = 0x08;
    }

    /// What a UPF can do (8.2.25).
    UpFunctionFeatures[4] = UP_FUNCTION_FEATURES {
        /// It chooses F-TEIDs.
        FTUP = 0x10;
        /// It takes PFD management.
        PFDM = 0x20;
        /// It sends end markers.
        EMPU = 0x0100;
        /// It follows a BAR's packet count.
        UDBC = 0x0400;
        /// It counts packets.
        MNOP = 0x10_0000;
        /// It reports, and stops traffic, when a quota's validity ends.
        VTIME = 0x0400_0000;
    }

    /// PFCPSEReq-Flags (8.2.136).
    EstablishmentFlags[1] = ESTABLISHMENT_FLAGS {
        /// The session is one that the UPF has lost.
        RESTI = 0x01;
    }

    /// PFCPSMReq-Flags (8.2.31).
    ModificationFlags[1] = MODIFICATION_FLAGS {
        /// Drop the buffered packets.
        DROBU = 0x01;
        /// Send end markers.
        SNDEM = 0x02;
        /// Query every URR.
        QAURR = 0x04;
    }

    /// PFCPSRRsp-Flags (8.2.32).
    ReportResponseFlags[1] = REPORT_RESPONSE_FLAGS {
        /// Drop the buffered packets.
        DROBU = 0x01;
    }

    /// What a session report holds (8.2.21).
    ReportType[1] = REPORT_TYPE {
        /// Downlink data.
        DLDR = 0x01;
        /// Usage.
        USAR = 0x02;
        /// An error indication.
        ERIR = 0x04;
    }

    /// What a URR measures (8.2.40).
    MeasurementMethod[1] = MEASUREMENT_METHOD {
        /// Time.
        DURAT = 0x01;
        /// Bytes.
        VOLUM = 0x02;
    }

    /// How a URR measures (8.2.68).
    MeasurementInformation[1] = MEASUREMENT_INFORMATION {
        /// Before QoS enforcement.
        MBQE = 0x01;
        /// Not at all, for now.
        INAM = 0x02;
        /// Time runs at once, not from the first packet.
        ISTM = 0x08;
        /// Packets as well as bytes.
        MNOP = 0x10;
    }

    /// Tells the two reports of a pair apart (8.2.59).
    UsageInformation[1] = USAGE_INFORMATION {
        /// After QoS enforcement.
        UAE = 0x04;
        /// Before QoS enforcement.
        UBE = 0x08;
    }

    /// When a URR is to report (8.2.19).
    ReportingTriggers[3] = REPORTING_TRIGGERS {
        /// Periodically.
        PERIO = 0x01;
        /// At the volume threshold.
        VOLTH = 0x02;
        /// At the time threshold.
        TIMTH = 0x04;
        /// At the start of traffic.
        START = 0x10;
        /// When the volume quota is used up.
        VOLQU = 0x0100;
        /// When the time quota is used up.
        TIMQU = 0x0200;
        /// When the quota's validity ends.
        QUVTI = 0x8000;
    }

    /// Why a URR reports (8.2.41).
    UsageReportTrigger[3] = USAGE_REPORT_TRIGGER {
        /// A period ended.
        PERIO = 0x01;
        /// The volume threshold was reached.
        VOLTH = 0x02;
        /// The time threshold was reached.
        TIMTH = 0x04;
        /// Traffic started.
        START = 0x10;
        /// The SMF asked.
        IMMER = 0x80;
        /// The volume quota is used up.
        VOLQU = 0x0100;
        /// The time quota is used up.
        TIMQU = 0x0200;
        /// The URR or its session ended.
        TERMR = 0x0800;
        /// The quota's validity ended.
        QUVTI = 0x08_0000;
    }
}
