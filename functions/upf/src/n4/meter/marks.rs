//! Thresholds and quotas, as marks on the cumulative counts.

use twinpath_pfcp::ie::Volume;

use crate::n4::{Marks, Usage};

impl Marks {
    pub(super) const AT_ONCE: Self = Self {
        total: 0,
        ..Self::NEVER
    };

    /// `accept` may leave an amount out.
    pub(super) fn of(volume: Volume, accept: fn(Option<u64>) -> Option<u64>) -> Self {
        let mark = |bytes| accept(bytes).unwrap_or(u64::MAX);
        Self {
            total: mark(volume.total),
            uplink: mark(volume.uplink),
            downlink: mark(volume.downlink),
        }
    }

    /// These amounts on top of what `base` has counted.
    pub(super) fn after(self, base: &Usage) -> Self {
        let (uplink, downlink) = (base.uplink.bytes, base.downlink.bytes);
        Self {
            total: self.total.saturating_add(uplink).saturating_add(downlink),
            uplink: self.uplink.saturating_add(uplink),
            downlink: self.downlink.saturating_add(downlink),
        }
    }

    pub(super) fn min(self, other: Self) -> Self {
        Self {
            total: self.total.min(other.total),
            uplink: self.uplink.min(other.uplink),
            downlink: self.downlink.min(other.downlink),
        }
    }
}
