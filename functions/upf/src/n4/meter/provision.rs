//! What an SMF asks of a URR.

use twinpath_pfcp::ie::{
    self, MeasurementInformation as Information, MeasurementMethod as Method,
    ReportingTriggers as Armed,
};
use twinpath_pfcp::{Error, Group};

/// The contents of a Create URR or an Update URR.
pub(in crate::n4) struct Provision {
    pub information: Option<Information>,
    pub(super) update: bool,
    pub(super) method: Option<Method>,
    pub(super) triggers: Option<Armed>,
    pub(super) period: Option<ie::MeasurementPeriod>,
    pub(super) volume_threshold: Option<ie::VolumeThreshold>,
    pub(super) volume_quota: Option<ie::VolumeQuota>,
    pub(super) time_threshold: Option<ie::TimeThreshold>,
    pub(super) time_quota: Option<ie::TimeQuota>,
    pub(super) validity: Option<ie::QuotaValidityTime>,
}

impl Provision {
    pub fn read(ies: Group, update: bool) -> Result<Self, Error> {
        Ok(Self {
            update,
            information: ies.get()?,
            method: ies.get()?,
            triggers: ies.get()?,
            period: ies.get()?,
            volume_threshold: ies.get()?,
            volume_quota: ies.get()?,
            time_threshold: ies.get()?,
            time_quota: ies.get()?,
            // free5GC sends junk here when it does not mean to use it.
            validity: ies.get().unwrap_or(None),
        })
    }
}
