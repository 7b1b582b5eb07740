//! A URR's quotas and its clock (5.2.2.2.1).

use twinpath_pfcp::ie::{self, ReportingTriggers as Armed};

use super::{NEVER, Provision, Repeat, Second};
use crate::n4::{Marks, Usage};

/// The state of online charging and of time measurement, which most URRs do without.
#[derive(Clone, Default)]
pub(super) struct Charging {
    /// In terms of the cumulative counts.
    pub volume_quota: Option<Marks>,
    /// As granted, and in terms of `used`.
    pub time_quota: Option<(u32, u32)>,
    /// The exhaustion of each is dealt with.
    pub volume_spent: bool,
    pub time_spent: bool,
    pub validity: Repeat,
    pub time_threshold: u32,
    /// Seconds of use, in all and at the last report.
    pub used: u32,
    pub reported: u32,
    /// The clock runs, and `used` is as of this time.
    pub running: Option<Second>,
}

impl Charging {
    /// `base` is what the last report had counted.
    pub fn grant(
        &mut self,
        new: &Provision,
        withdrawn: Armed,
        base: &Usage,
        usage: &Usage,
        now: Second,
    ) {
        if withdrawn.has(Armed::VOLQU) {
            self.volume_quota = None;
        }
        if withdrawn.has(Armed::TIMQU) {
            self.time_quota = None;
        }
        // free5GC grants nothing by asking for VOLQU and leaving the quota out.
        let asked = new.update && new.triggers.is_some_and(|it| it.has(Armed::VOLQU));
        let nothing = (asked && self.volume_quota.is_none()).then_some(Marks::AT_ONCE);
        let volume = new
            .volume_quota
            .map(|quota| Marks::of(quota.0, |bytes| bytes));
        if let Some(volume) = volume.or(nothing) {
            let quota = volume.after(base);
            self.volume_quota = Some(quota);
            // To report that nothing was granted and nothing used would only draw the same grant.
            self.volume_spent = quota.reached(usage) && usage == base;
        }
        // Open5GS renews a grant without repeating a time quota that is the same as before.
        let renewed = volume.and(self.time_quota).map(|(granted, _)| granted);
        if let Some(granted) = new.time_quota.map(|quota| quota.0).or(renewed) {
            self.time_quota = Some((granted, self.reported.saturating_add(granted)));
            self.time_spent = granted == 0;
        }
        if let Some(ie::TimeThreshold(seconds)) = new.time_threshold {
            self.time_threshold = seconds;
        }
        if new.validity.is_some() || volume.is_some() || new.time_quota.is_some() {
            let period = new.validity.map_or(self.validity.period, |it| it.0);
            self.validity = Repeat { period, began: now };
        }
    }

    pub fn time_left(&self) -> Option<u32> {
        self.time_quota
            .map(|(_, end)| end.saturating_sub(self.used))
    }

    pub fn until_threshold(&self, carried: u32) -> Option<u32> {
        let used = carried.saturating_add(self.used - self.reported);
        (self.time_threshold != 0).then_some(self.time_threshold.saturating_sub(used))
    }

    /// 5.2.2.2.1: traffic stops until the next grant, which starts the validity time again.
    pub fn discard_quotas(&mut self) {
        if let Some(quota) = &mut self.volume_quota {
            (*quota, self.volume_spent) = (Marks::AT_ONCE, true);
        }
        if let Some((_, end)) = &mut self.time_quota {
            (*end, self.time_spent) = (self.used, true);
        }
        if self.volume_quota.is_some() || self.time_quota.is_some() {
            (self.validity.began, self.running) = (NEVER, None);
        }
    }

    pub fn stop(&self) -> Marks {
        match self.time_left() {
            Some(0) => Marks::AT_ONCE,
            _ => self.volume_quota.unwrap_or(Marks::NEVER),
        }
    }
}
