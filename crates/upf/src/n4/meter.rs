//! When a URR reports, and what (5.2.2).
//!
//! The data path only counts upwards. A meter remembers the counts at the last report, and
//! keeps the time.

use twinpath_pfcp::ie::{self, MeasurementInformation as Information, MeasurementMethod as Method};
use twinpath_pfcp::ie::{ReportingTriggers as Armed, UsageReportTrigger as Reason, Volume};
use twinpath_pfcp::{Builder, Error, Group};

use super::kept::codec::stored;
use super::{Count, Marks, Usage, Watch};

/// Whole seconds since the node started.
pub(super) type Second = u32;
pub(super) const NEVER: Second = Second::MAX;

/// The contents of a Create URR or an Update URR.
pub(super) struct Provision {
    pub information: Option<Information>,
    update: bool,
    method: Option<Method>,
    triggers: Option<Armed>,
    period: Option<ie::MeasurementPeriod>,
    volume_threshold: Option<ie::VolumeThreshold>,
    volume_quota: Option<ie::VolumeQuota>,
    time_threshold: Option<ie::TimeThreshold>,
    time_quota: Option<ie::TimeQuota>,
    validity: Option<ie::QuotaValidityTime>,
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

/// A timer that repeats. A period of 0 never ends.
#[derive(Clone, Copy, Default)]
struct Repeat {
    period: u32,
    began: Second,
}

impl Repeat {
    fn end(self) -> Second {
        match self.period {
            0 => NEVER,
            period => self.began.saturating_add(period),
        }
    }

    /// Keeps its phase however late it is asked.
    fn ended(&mut self, now: Second) -> bool {
        let ended = now >= self.end();
        if ended {
            self.began = now - (now - self.began) % self.period;
        }
        ended
    }
}

/// The state of online charging and of time measurement, which most URRs do without.
#[derive(Clone, Default)]
struct Charging {
    /// In terms of the cumulative counts.
    volume_quota: Option<Marks>,
    /// As granted, and in terms of `used`.
    time_quota: Option<(u32, u32)>,
    /// The exhaustion of each is dealt with.
    volume_spent: bool,
    time_spent: bool,
    validity: Repeat,
    time_threshold: u32,
    /// Seconds of use, in all and at the last report.
    used: u32,
    reported: u32,
    /// The clock runs, and `used` is as of this time.
    running: Option<Second>,
}

#[derive(Clone)]
pub(super) struct Meter {
    method: Method,
    information: Information,
    triggers: Armed,
    /// Why a report is owed.
    owed: Reason,
    sequence: u32,
    /// The time and the counts of the last report.
    since: Second,
    base: Usage,
    /// Counted from `base`.
    threshold: Marks,
    period: Repeat,
    /// There was traffic since the URR began, or since START was asked for.
    started: bool,
    charging: Option<Box<Charging>>,
}

stored! {
    Repeat { period, began }
    Charging {
        volume_quota, time_quota, volume_spent, time_spent, validity, time_threshold, used,
        reported, running
    }
    Meter {
        method, information, triggers, owed, sequence, since, base, threshold, period, started,
        charging
    }
}

impl Meter {
    pub fn new(base: Usage, now: Second) -> Self {
        Self {
            method: Method::default(),
            information: Information::default(),
            triggers: Armed::default(),
            owed: Reason::default(),
            sequence: 0,
            since: now,
            base,
            threshold: Marks::NEVER,
            period: Repeat::default(),
            started: false,
            charging: None,
        }
    }

    /// New thresholds and quotas apply to what was used since the last report (5.2.2.3.1).
    pub fn provide(&mut self, new: &Provision, usage: &Usage, now: Second) {
        self.keep_time(usage, now);
        let before = self.triggers;
        self.method = new.method.unwrap_or(self.method);
        self.information = new.information.unwrap_or(self.information);
        self.triggers = new.triggers.unwrap_or(before);
        let newly = Armed(self.triggers.0 & !before.0);
        if newly.has(Armed::START) && *usage == self.base {
            self.started = false;
        }
        if let Some(ie::VolumeThreshold(volume)) = new.volume_threshold {
            // A threshold of 0 would report without end.
            self.threshold = marks(volume, |bytes| bytes.filter(|&bytes| bytes != 0));
        }
        // free5GC repeats the period in every update, which must not put the report off.
        let period = new.period.map_or(self.period.period, |period| period.0);
        if period != self.period.period || newly.has(Armed::PERIO) {
            self.period = Repeat { period, began: now };
        }
        let charged = self.method.has(Method::DURAT)
            || self
                .triggers
                .has(Armed::VOLQU | Armed::TIMQU | Armed::TIMTH | Armed::QUVTI)
            || new.volume_quota.is_some()
            || new.time_quota.is_some();
        if charged || self.charging.is_some() {
            self.grant(new, Armed(before.0 & !self.triggers.0), usage, now);
        }
        self.keep_time(usage, now);
    }

    fn grant(&mut self, new: &Provision, withdrawn: Armed, usage: &Usage, now: Second) {
        let charging = self.charging.get_or_insert_default();
        if withdrawn.has(Armed::VOLQU) {
            charging.volume_quota = None;
        }
        if withdrawn.has(Armed::TIMQU) {
            charging.time_quota = None;
        }
        // free5GC grants nothing by asking for VOLQU and leaving the quota out.
        let asked = new.update && new.triggers.is_some_and(|it| it.has(Armed::VOLQU));
        let nothing = (asked && charging.volume_quota.is_none()).then_some(Marks::AT_ONCE);
        let volume = new.volume_quota.map(|quota| marks(quota.0, |bytes| bytes));
        if let Some(volume) = volume.or(nothing) {
            let quota = volume.after(&self.base);
            charging.volume_quota = Some(quota);
            // To report that nothing was granted and nothing used would only draw the same grant.
            charging.volume_spent = quota.reached(usage) && *usage == self.base;
        }
        // Open5GS renews a grant without repeating a time quota that is the same as before.
        let renewed = volume.and(charging.time_quota).map(|(granted, _)| granted);
        if let Some(granted) = new.time_quota.map(|quota| quota.0).or(renewed) {
            charging.time_quota = Some((granted, charging.reported.saturating_add(granted)));
            charging.time_spent = granted == 0;
        }
        if let Some(ie::TimeThreshold(seconds)) = new.time_threshold {
            charging.time_threshold = seconds;
        }
        if new.validity.is_some() || volume.is_some() || new.time_quota.is_some() {
            let period = new.validity.map_or(charging.validity.period, |it| it.0);
            charging.validity = Repeat { period, began: now };
        }
    }

    /// Time counts from the first packet, or at once with ISTM, and not while traffic is stopped.
    fn keep_time(&mut self, usage: &Usage, now: Second) {
        let Some(charging) = &mut self.charging else {
            return;
        };
        charging.used += charging
            .running
            .map_or(0, |since| now.saturating_sub(since));
        let begun = self.started || self.information.has(Information::ISTM);
        let paused = self.information.has(Information::INAM) || charging.stop().reached(usage);
        charging.running = (begun && !paused).then_some(now);
    }

    /// Notes the triggers that have fired.
    pub fn check(&mut self, usage: &Usage, now: Second) {
        let first = !self.started && *usage != self.base;
        self.started |= first;
        self.keep_time(usage, now);
        let mut fire = |fired, armed, reason| {
            if fired && self.triggers.has(armed) {
                self.owed |= reason;
            }
        };
        fire(first, Armed::START, Reason::START);
        fire(
            self.threshold.after(&self.base).reached(usage),
            Armed::VOLTH,
            Reason::VOLTH,
        );
        fire(self.period.ended(now), Armed::PERIO, Reason::PERIO);
        if let Some(it) = &mut self.charging {
            let volume_spent = it.volume_quota.is_some_and(|quota| quota.reached(usage));
            fire(
                volume_spent && !it.volume_spent,
                Armed::VOLQU,
                Reason::VOLQU,
            );
            fire(
                it.time_left() == Some(0) && !it.time_spent,
                Armed::TIMQU,
                Reason::TIMQU,
            );
            (it.volume_spent, it.time_spent) = (volume_spent, it.time_left() == Some(0));
            fire(it.until_threshold() == Some(0), Armed::TIMTH, Reason::TIMTH);
            fire(it.validity.ended(now), Armed::QUVTI, Reason::QUVTI);
        }
    }

    pub fn owes_report(&self) -> bool {
        self.owed != Reason::default()
    }

    /// What is owed already is not looked out for again.
    fn awaits(&self, armed: Armed, reason: Reason) -> bool {
        self.triggers.has(armed) && !self.owed.has(reason)
    }

    /// For after a `check`.
    pub fn watch(&self) -> Watch {
        let mut watch = Watch::NONE;
        if self.awaits(Armed::VOLTH, Reason::VOLTH) {
            watch.report = self.threshold.after(&self.base);
        }
        if !self.started && (self.triggers.has(Armed::START) || self.charging.is_some()) {
            let one_byte = Marks {
                total: 1,
                ..Marks::NEVER
            };
            watch.report = watch.report.min(one_byte.after(&self.base));
        }
        if let Some(charging) = &self.charging {
            let quota = charging.volume_quota.filter(|_| !charging.volume_spent);
            watch.report = watch.report.min(quota.unwrap_or(Marks::NEVER));
            watch.stop = charging.stop();
        }
        watch
    }

    /// When the next `check` is due, after one.
    pub fn deadline(&self) -> Second {
        let period = self
            .awaits(Armed::PERIO, Reason::PERIO)
            .then(|| self.period.end());
        let charging = self.charging.iter().flat_map(|it| {
            let after = |seconds: Option<u32>| Some(it.running?.saturating_add(seconds?));
            [
                after(it.time_left()),
                after(it.until_threshold()).filter(|_| self.awaits(Armed::TIMTH, Reason::TIMTH)),
                self.awaits(Armed::QUVTI, Reason::QUVTI)
                    .then(|| it.validity.end()),
            ]
        });
        charging.flatten().chain(period).min().unwrap_or(NEVER)
    }

    /// Reports for `reason` and for whatever is owed, and starts the next measurement.
    pub fn report(&mut self, urr: u32, reason: Reason, usage: &Usage, now: Second) -> Report {
        self.check(usage, now);
        let between = |count: fn(&Count) -> u64| {
            let uplink = count(&usage.uplink).saturating_sub(count(&self.base.uplink));
            let downlink = count(&usage.downlink).saturating_sub(count(&self.base.downlink));
            Volume {
                total: Some(uplink.saturating_add(downlink)),
                uplink: Some(uplink),
                downlink: Some(downlink),
            }
        };
        let mut volume = ie::VolumeMeasurement {
            bytes: between(|it| it.bytes),
            ..Default::default()
        };
        if self.information.has(Information::MNOP) {
            volume.packets = between(|it| it.packets);
        }
        let duration = self
            .charging
            .as_mut()
            .map(|it| it.used - std::mem::replace(&mut it.reported, it.used));
        let report = Report {
            urr,
            sequence: self.sequence,
            reason: reason | std::mem::take(&mut self.owed),
            start: self.since,
            end: now,
            volume: self.method.has(Method::VOLUM).then_some(volume),
            duration: duration.filter(|_| self.method.has(Method::DURAT)),
        };
        (self.sequence, self.since, self.base) = (self.sequence.wrapping_add(1), now, *usage);
        report
    }
}

impl Charging {
    fn time_left(&self) -> Option<u32> {
        self.time_quota
            .map(|(_, end)| end.saturating_sub(self.used))
    }

    fn until_threshold(&self) -> Option<u32> {
        let left = self
            .time_threshold
            .saturating_sub(self.used - self.reported);
        (self.time_threshold != 0).then_some(left)
    }

    fn stop(&self) -> Marks {
        match self.time_left() {
            Some(0) => Marks::AT_ONCE,
            _ => self.volume_quota.unwrap_or(Marks::NEVER),
        }
    }
}

fn marks(volume: Volume, accept: fn(Option<u64>) -> Option<u64>) -> Marks {
    let mark = |bytes| accept(bytes).unwrap_or(u64::MAX);
    Marks {
        total: mark(volume.total),
        uplink: mark(volume.uplink),
        downlink: mark(volume.downlink),
    }
}

impl Marks {
    const AT_ONCE: Self = Self {
        total: 0,
        ..Self::NEVER
    };

    /// These amounts on top of what `base` has counted.
    fn after(self, base: &Usage) -> Self {
        let (uplink, downlink) = (base.uplink.bytes, base.downlink.bytes);
        Self {
            total: self.total.saturating_add(uplink).saturating_add(downlink),
            uplink: self.uplink.saturating_add(uplink),
            downlink: self.downlink.saturating_add(downlink),
        }
    }

    fn min(self, other: Self) -> Self {
        Self {
            total: self.total.min(other.total),
            uplink: self.uplink.min(other.uplink),
            downlink: self.downlink.min(other.downlink),
        }
    }
}

/// The contents of a Usage Report.
pub(super) struct Report {
    urr: u32,
    sequence: u32,
    reason: Reason,
    start: Second,
    end: Second,
    volume: Option<ie::VolumeMeasurement>,
    duration: Option<u32>,
}

impl Report {
    /// `epoch` is the time stamp of second 0.
    pub fn write(&self, out: &mut Builder, epoch: u32) {
        out.put(ie::UrrId(self.urr))
            .put(ie::UrSeqn(self.sequence))
            .put(self.reason)
            .put(ie::StartTime(epoch.wrapping_add(self.start)))
            .put(ie::EndTime(epoch.wrapping_add(self.end)))
            .put_all(self.volume)
            .put_all(self.duration.map(ie::DurationMeasurement));
    }
}
