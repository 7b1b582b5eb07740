//! When a URR reports, and what (5.2.2).
//!
//! The data path only counts upwards. A meter remembers the counts at the last report, and
//! keeps the time.

mod charging;
mod marks;
mod provision;
mod report;

use twinpath_pfcp::ie::{
    self, MeasurementInformation as Information, MeasurementMethod as Method,
    ReportingTriggers as Armed, UsageReportTrigger as Reason,
};

use self::charging::Charging;
pub(super) use self::provision::Provision;
pub(super) use self::report::Report;
use super::stored::codec::{get, stored};
use super::{Count, Marks, Seid, Usage, UserPlane, Watch};

/// Whole seconds since the node started.
pub(super) type Second = u32;
pub(super) const NEVER: Second = Second::MAX;

/// A URR's counters.
#[derive(Default)]
pub(super) struct Reading {
    pub usage: Usage,
    dropped: Usage,
}

impl Reading {
    pub fn take(plane: &mut impl UserPlane, seid: Seid, urr: u32) -> Self {
        Self {
            usage: plane.usage(seid, urr),
            dropped: plane.dropped(seid, urr),
        }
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

/// What reports leave for the next, beyond `base`. For many URRs it is all zero.
#[derive(Clone, Copy, Default, PartialEq)]
struct Carry {
    /// Reported for other reasons since the thresholds were applied, which counts towards them.
    uplink_bytes: u64,
    downlink_bytes: u64,
    seconds: u32,
    /// The `base` of what QERs have dropped.
    dropped: Usage,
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
    /// Counted from `base`, less what is carried.
    threshold: Marks,
    period: Repeat,
    /// There was traffic since the URR began, or since START was asked for.
    started: bool,
    charging: Option<Box<Charging>>,
    carry: Option<Box<Carry>>,
}

stored! {
    Repeat { period, began }
    Charging {
        volume_quota, time_quota, volume_spent, time_spent, validity, time_threshold, used,
        reported, running
    }
    Meter {
        method, information, triggers, owed, sequence, since, base, threshold, period, started,
        charging, carry
    }
    Carry { uplink_bytes, downlink_bytes, seconds, dropped }
}

impl Meter {
    pub fn new(base: &Reading, now: Second) -> Self {
        let mut meter = Self {
            method: Method::default(),
            information: Information::default(),
            triggers: Armed::default(),
            owed: Reason::default(),
            sequence: 0,
            since: now,
            base: base.usage,
            threshold: Marks::NEVER,
            period: Repeat::default(),
            started: false,
            charging: None,
            carry: None,
        };
        meter.change_carry(|carry| carry.dropped = base.dropped);
        meter
    }

    /// Reads one of version 1 of the records.
    pub fn get_v1(input: &mut &[u8]) -> Option<Self> {
        Some(Self {
            method: get(input)?,
            information: get(input)?,
            triggers: get(input)?,
            owed: get(input)?,
            sequence: get(input)?,
            since: get(input)?,
            base: get(input)?,
            threshold: get(input)?,
            period: get(input)?,
            started: get(input)?,
            charging: get(input)?,
            carry: None,
        })
    }

    fn carry(&self) -> Carry {
        self.carry.as_deref().copied().unwrap_or_default()
    }

    fn change_carry(&mut self, change: impl FnOnce(&mut Carry)) {
        let mut carry = self.carry();
        change(&mut carry);
        self.carry = (carry != Carry::default()).then(|| Box::new(carry));
    }

    /// In terms of the cumulative counts.
    fn volume_threshold(&self) -> Marks {
        let (carry, mut from) = (self.carry(), self.base);
        from.uplink.bytes = from.uplink.bytes.saturating_sub(carry.uplink_bytes);
        from.downlink.bytes = from.downlink.bytes.saturating_sub(carry.downlink_bytes);
        self.threshold.after(&from)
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
            self.threshold = Marks::of(volume, |bytes| bytes.filter(|&bytes| bytes != 0));
        }
        // Open5GS renews a grant without repeating thresholds that are the same as before.
        let renewed = new.volume_quota.is_some() || new.time_quota.is_some();
        self.change_carry(|carry| {
            if renewed || new.volume_threshold.is_some() || newly.has(Armed::VOLTH) {
                (carry.uplink_bytes, carry.downlink_bytes) = (0, 0);
            }
            if renewed || new.time_threshold.is_some() || newly.has(Armed::TIMTH) {
                carry.seconds = 0;
            }
        });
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
            let withdrawn = Armed(before.0 & !self.triggers.0);
            (self.charging.get_or_insert_default()).grant(new, withdrawn, &self.base, usage, now);
        }
        self.keep_time(usage, now);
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
        let (threshold, carried) = (self.volume_threshold(), self.carry().seconds);
        let mut fire = |fired, armed, reason| {
            if fired && self.triggers.has(armed) {
                self.owed |= reason;
            }
        };
        fire(first, Armed::START, Reason::START);
        fire(threshold.reached(usage), Armed::VOLTH, Reason::VOLTH);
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
            fire(
                it.until_threshold(carried) == Some(0),
                Armed::TIMTH,
                Reason::TIMTH,
            );
            if it.validity.ended(now) && self.triggers.has(Armed::QUVTI) {
                self.owed |= Reason::QUVTI;
                it.discard_quotas();
            }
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
            watch.report = self.volume_threshold();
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
                after(it.until_threshold(self.carry().seconds))
                    .filter(|_| self.awaits(Armed::TIMTH, Reason::TIMTH)),
                self.awaits(Armed::QUVTI, Reason::QUVTI)
                    .then(|| it.validity.end()),
            ]
        });
        charging.flatten().chain(period).min().unwrap_or(NEVER)
    }

    /// Whether a report would have anything but zeros.
    pub fn has_usage(&self, reading: &Reading, now: Second) -> bool {
        !self
            .clone()
            .report(0, Reason::IMMER, reading, now)
            .is_empty()
    }

    /// Reports for `reason` and for whatever is owed, and starts the next measurement.
    pub fn report(&mut self, urr: u32, reason: Reason, reading: &Reading, now: Second) -> Report {
        self.check(&reading.usage, now);
        let reason = reason | std::mem::take(&mut self.owed);
        let mut report = Report {
            urr,
            sequence: self.sequence,
            reason,
            start: self.since,
            end: now,
            volume: self.method.has(Method::VOLUM).then(Usage::default),
            before_qos: None,
            has_packets: self.information.has(Information::MNOP),
            duration: self.method.has(Method::DURAT).then_some(0),
        };
        // START alone measures nothing. free5GC would take a volume that is left out to be that of
        // the report before it, so there are zeros.
        if reason != Reason::START {
            self.measure(&mut report, reading);
        }
        self.sequence = self.sequence.wrapping_add(report.ie_count() as u32);
        report
    }

    fn measure(&mut self, report: &mut Report, reading: &Reading) {
        let usage = since(&reading.usage, &self.base);
        let dropped = since(&reading.dropped, &self.carry().dropped);
        let seconds = (self.charging.as_mut()).map_or(0, |it| {
            it.used - std::mem::replace(&mut it.reported, it.used)
        });
        report.volume = report.volume.and(Some(usage));
        report.duration = report.duration.and(Some(seconds));
        if self.information.has(Information::MBQE) {
            report.before_qos = report.volume.map(|usage| usage.plus(dropped));
        }
        // Reaching one threshold applies them all again. Other reports count towards them.
        let again = (report.reason).has(Reason::VOLTH | Reason::TIMTH | Reason::TERMR);
        let [volume, time] = [Armed::VOLTH, Armed::TIMTH].map(|it| self.triggers.has(it) && !again);
        self.change_carry(|carry| {
            let sum = |carried: u64, bytes| u64::from(volume) * carried.saturating_add(bytes);
            *carry = Carry {
                uplink_bytes: sum(carry.uplink_bytes, usage.uplink.bytes),
                downlink_bytes: sum(carry.downlink_bytes, usage.downlink.bytes),
                seconds: u32::from(time) * carry.seconds.saturating_add(seconds),
                dropped: reading.dropped,
            };
        });
        (self.since, self.base) = (report.end, reading.usage);
    }
}

fn since(now: &Usage, base: &Usage) -> Usage {
    let between = |now: Count, base: Count| Count {
        bytes: now.bytes.saturating_sub(base.bytes),
        packets: now.packets.saturating_sub(base.packets),
    };
    Usage {
        uplink: between(now.uplink, base.uplink),
        downlink: between(now.downlink, base.downlink),
    }
}
