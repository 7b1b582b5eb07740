//! IEs that hold amounts of traffic.

use super::{Fault, Ie, Reader, flag};
use crate::IeType;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Volume {
    pub total: Option<u64>,
    pub uplink: Option<u64>,
    pub downlink: Option<u64>,
}

impl Volume {
    fn decode(value: &mut Reader, flags: u8) -> Result<Self, Fault> {
        Ok(Self {
            total: value.flagged(flags & 1, Reader::u64)?,
            uplink: value.flagged(flags & 2, Reader::u64)?,
            downlink: value.flagged(flags & 4, Reader::u64)?,
        })
    }

    fn flags(&self) -> u8 {
        flag(&self.total, 1) | flag(&self.uplink, 2) | flag(&self.downlink, 4)
    }

    fn encode(&self, out: &mut Vec<u8>) {
        let present = [self.total, self.uplink, self.downlink]
            .into_iter()
            .flatten();
        out.extend(present.flat_map(u64::to_be_bytes));
    }
}

macro_rules! volumes {
    ($($(#[$doc:meta])* $name:ident = $kind:ident;)+) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub struct $name(pub Volume);

        impl Ie<'_> for $name {
            const TYPE: IeType = IeType::$kind;

            fn decode(value: &mut Reader) -> Result<Self, Fault> {
                let flags = value.u8()?;
                Volume::decode(value, flags).map(Self)
            }

            fn encode(&self, out: &mut Vec<u8>) {
                out.push(self.0.flags());
                self.0.encode(out);
            }
        }
    )+};
}

volumes! {
    /// Bytes that call for a report (8.2.13).
    VolumeThreshold = VOLUME_THRESHOLD;
    /// Bytes after which traffic stops (8.2.50).
    VolumeQuota = VOLUME_QUOTA;
}

/// The traffic since the last report (8.2.44).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct VolumeMeasurement {
    /// Of the inner IP packets.
    pub bytes: Volume,
    /// Present if the URR asked.
    pub packets: Volume,
}

impl Ie<'_> for VolumeMeasurement {
    const TYPE: IeType = IeType::VOLUME_MEASUREMENT;

    fn decode(value: &mut Reader) -> Result<Self, Fault> {
        let flags = value.u8()?;
        Ok(Self {
            bytes: Volume::decode(value, flags)?,
            packets: Volume::decode(value, flags >> 3)?,
        })
    }

    fn encode(&self, out: &mut Vec<u8>) {
        out.push(self.bytes.flags() | (self.packets.flags() << 3));
        self.bytes.encode(out);
        self.packets.encode(out);
    }
}
