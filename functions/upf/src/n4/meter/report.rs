//! The Usage Report IE (7.5.8.3).

use twinpath_pfcp::ie::{self, UsageInformation, UsageReportTrigger, Volume};
use twinpath_pfcp::{Builder, IeType};

use super::Second;
use crate::n4::Usage;

/// What a URR has measured between two times.
pub(in crate::n4) struct Report {
    pub(super) urr: u32,
    pub(super) sequence: u32,
    pub(super) reason: UsageReportTrigger,
    pub(super) start: Second,
    pub(super) end: Second,
    pub(super) volume: Option<Usage>,
    /// Goes in a second IE, with the next sequence number (5.2.2.3.1).
    pub(super) before_qos: Option<Usage>,
    pub(super) has_packets: bool,
    pub(super) duration: Option<u32>,
}

impl std::fmt::Display for Report {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let Usage { uplink, downlink } = self.volume.unwrap_or_default();
        let seconds = self.duration.unwrap_or(0);
        write!(
            f,
            "URR {}, {} bytes up, {} bytes down, {seconds} s",
            self.urr, uplink.bytes, downlink.bytes
        )
    }
}

impl Report {
    pub fn ie_count(&self) -> usize {
        1 + usize::from(self.before_qos.is_some())
    }

    /// Whether all that it has measured is zero.
    pub fn is_empty(&self) -> bool {
        let volume = self.before_qos.or(self.volume).unwrap_or_default();
        volume == Usage::default() && self.duration.unwrap_or(0) == 0
    }

    /// Adds its IEs, of type `kind`. `epoch` is the time stamp of second 0.
    pub fn write(
        &self,
        out: &mut Builder,
        kind: IeType,
        epoch: u32,
        query: Option<ie::QueryUrrReference>,
    ) {
        let after = (
            self.volume,
            self.before_qos.and(Some(UsageInformation::UAE)),
        );
        let before = (self.before_qos, Some(UsageInformation::UBE));
        for (nth, (volume, information)) in (0..).zip([after, before]).take(self.ie_count()) {
            out.group(kind, |out| {
                out.put(ie::UrrId(self.urr))
                    .put(ie::UrSeqn(self.sequence.wrapping_add(nth)))
                    .put(self.reason)
                    .put(ie::StartTime(epoch.wrapping_add(self.start)))
                    .put(ie::EndTime(epoch.wrapping_add(self.end)))
                    .put_all(volume.map(|usage| self.measurement(usage)))
                    .put_all(self.duration.map(ie::DurationMeasurement))
                    .put_all(information)
                    .put_all(query);
            });
        }
    }

    fn measurement(&self, Usage { uplink, downlink }: Usage) -> ie::VolumeMeasurement {
        let volume = |uplink: u64, downlink| Volume {
            total: Some(uplink.saturating_add(downlink)),
            uplink: Some(uplink),
            downlink: Some(downlink),
        };
        ie::VolumeMeasurement {
            bytes: volume(uplink.bytes, downlink.bytes),
            packets: match self.has_packets {
                true => volume(uplink.packets, downlink.packets),
                false => Volume::default(),
            },
        }
    }
}
