//! When to follow the advice, and when to go back. It has no clock and does no I/O: the next state
//! is a function of the last and of one sample.

use super::advice::{Finding, Signs};

/// The figures follow a step to two thirds within this many seconds.
const SMOOTHING: f64 = 0.2;
/// For how many seconds other advice must hold: under a flood, for light traffic, and otherwise.
const FLOOD_DWELL: f64 = 0.3;
const LIGHT_DWELL: f64 = 5.0;
const DWELL: f64 = 2.0;
/// After a move, the seconds that are left out, and those that are then measured.
const SETTLING: f64 = 0.5;
const TRIAL: f64 = 1.5;
/// A move is undone if a packet then costs this many times as much.
const WORSE: f64 = 1.1;
/// The seconds before such a move is tried again. They double with each failure.
const FIRST_VETO: f64 = 60.0;
const LONGEST_VETO: f64 = 3600.0;
/// Two mixes are alike if no share differs by more.
const ALIKE: f64 = 0.15;

/// Where the chains run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Choice {
    Kernel,
    KernelWithSockets,
    User,
    Hybrid,
    Split,
}

const CHOICES: usize = Choice::Split as usize + 1;

/// What the interfaces and their chains allow.
#[derive(Clone, Copy, Debug)]
pub struct Setting {
    pub native: bool,
    pub zero_copy: bool,
    pub steers: bool,
    pub firewall_at_head: bool,
    /// That the queues spread over.
    pub cores: u32,
    /// Of one core.
    pub cache_bytes: f64,
}

/// What happened in a stretch of time.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sample {
    pub seconds: f64,
    pub dropped: f64,
    pub through: f64,
    pub local: f64,
    pub cpu_seconds: f64,
    /// The memory that packets have lately touched: of firewalls, and of all functions.
    pub rule_bytes: f64,
    pub table_bytes: f64,
}

/// A sample, in the terms of the advice.
#[derive(Clone, Copy, Debug, Default)]
pub struct Figures {
    /// Packets a second, and three shares of them.
    pub rate: f64,
    pub dropped: f64,
    pub through: f64,
    pub local: f64,
    /// CPU seconds a packet.
    pub cost: f64,
    pub rule_bytes: f64,
    pub table_bytes: f64,
}

impl Sample {
    /// `weight` of itself, and all of `next`.
    fn plus(&self, weight: f64, next: &Self) -> Self {
        Self {
            seconds: self.seconds * weight + next.seconds,
            dropped: self.dropped * weight + next.dropped,
            through: self.through * weight + next.through,
            local: self.local * weight + next.local,
            cpu_seconds: self.cpu_seconds * weight + next.cpu_seconds,
            ..*next
        }
    }

    /// With the packets of another port in the same time.
    pub fn beside(self, other: Self) -> Self {
        Self {
            seconds: self.seconds,
            ..self.plus(1.0, &other)
        }
    }

    /// The recent past, once `next` has happened.
    pub fn fading_into(&self, next: &Self) -> Self {
        self.plus((-next.seconds / SMOOTHING).exp(), next)
    }

    pub fn figures(&self) -> Figures {
        let packets = self.dropped + self.through + self.local;
        let ratio = |a: f64, b: f64| if b > 0.0 { a / b } else { 0.0 };
        Figures {
            rate: ratio(packets, self.seconds),
            dropped: ratio(self.dropped, packets),
            through: ratio(self.through, packets),
            local: ratio(self.local, packets),
            cost: ratio(self.cpu_seconds, packets),
            rule_bytes: self.rule_bytes,
            table_bytes: self.table_bytes,
        }
    }
}

impl Figures {
    fn has_the_mix_of(&self, other: &Self) -> bool {
        let gaps = [
            self.dropped - other.dropped,
            self.through - other.through,
            self.local - other.local,
        ];
        gaps.iter().all(|gap| gap.abs() <= ALIKE)
    }
}

/// A move that made things worse.
#[derive(Clone, Copy, Debug)]
pub struct Veto {
    pub choice: Choice,
    pub before: Figures,
    pub cost: f64,
    seconds: f64,
    seconds_left: f64,
}

impl Veto {
    /// Twice the load may well pay for a core that did not before.
    fn holds(&self, now: &Figures) -> bool {
        self.seconds_left > 0.0
            && now.has_the_mix_of(&self.before)
            && now.rate < 2.0 * self.before.rate
    }
}

/// Why the choice is what it is.
#[derive(Clone, Copy, Debug)]
pub enum Why {
    Advised(Finding, Figures),
    Measured(Veto, Figures),
}

/// Other advice has held for `since`.
#[derive(Clone, Copy, Debug)]
struct Leaning {
    to: Choice,
    since: Sample,
}

/// A move is being measured against what came before it. Other advice only suspends that.
#[derive(Clone, Copy, Debug)]
struct Trial {
    from: Choice,
    before: Figures,
    age: f64,
    since: Sample,
}

#[derive(Clone, Copy, Debug)]
pub struct State {
    pub choice: Choice,
    pub why: Why,
    recent: Sample,
    signs: Signs,
    /// A packet's cost when it was last in the kernel engine.
    kernel_cost: f64,
    leaning: Option<Leaning>,
    trial: Option<Trial>,
    vetoes: [Option<Veto>; CHOICES],
}

impl Default for State {
    fn default() -> Self {
        Self {
            choice: Choice::Kernel,
            why: Why::Advised(Finding::Light, Figures::default()),
            recent: Sample::default(),
            signs: Signs::default(),
            kernel_cost: 0.0,
            leaning: None,
            trial: None,
            vetoes: [None; CHOICES],
        }
    }
}

impl State {
    /// The state after `sample`, which was taken under this one's choice.
    pub fn next(mut self, setting: &Setting, sample: &Sample) -> Self {
        self.recent = self.recent.fading_into(sample);
        let now = self.recent.figures();
        if matches!(self.choice, Choice::Kernel | Choice::KernelWithSockets) {
            self.kernel_cost = now.cost;
        }
        // A spinning worker takes its core at any load, so its own time tells nothing of that.
        let load = now.rate * self.kernel_cost;
        self.signs = self.signs.next(setting, &now, load);
        for veto in self.vetoes.iter_mut().flatten() {
            veto.seconds_left -= sample.seconds;
        }

        let finding = self.signs.finding(setting);
        let (wanted, why) = self.overrule(finding, now);
        if wanted == self.choice {
            (self.why, self.leaning) = (why, None);
            self.judge(sample)
        } else {
            self.lean(wanted, why, finding, sample)
        }
    }

    /// Whether sockets that are open now cost time, and are not about to be needed.
    pub fn wants_sockets_closed(&self) -> bool {
        let idle = matches!(self.why, Why::Advised(finding, _) if !finding.is_a_wager());
        self.choice == Choice::Kernel && self.leaning.is_none() && !idle
    }

    /// The advice, unless it has been tried on such traffic. Then the kernel, unless that has too.
    fn overrule(&self, finding: Finding, now: Figures) -> (Choice, Why) {
        let veto = |choice: Choice| {
            self.vetoes[choice as usize].filter(|veto| finding.is_a_wager() && veto.holds(&now))
        };
        match (veto(finding.choice()), veto(Choice::Kernel)) {
            (None, _) => (finding.choice(), Why::Advised(finding, now)),
            (Some(veto), None) => (Choice::Kernel, Why::Measured(veto, now)),
            (Some(veto), Some(_)) => (self.choice, Why::Measured(veto, now)),
        }
    }

    fn lean(mut self, to: Choice, why: Why, finding: Finding, sample: &Sample) -> Self {
        let since = match self.leaning {
            Some(it) if it.to == to => it.since.plus(1.0, sample),
            _ => *sample,
        };
        let dwell = match finding {
            Finding::Light => LIGHT_DWELL,
            _ if !finding.is_a_wager() => 0.0,
            _ if self.signs.flood => FLOOD_DWELL,
            _ => DWELL,
        };
        self.leaning = (since.seconds < dwell).then_some(Leaning { to, since });
        if self.leaning.is_none() {
            self.trial = finding.is_a_wager().then(|| Trial {
                from: self.choice,
                before: since.figures(),
                age: 0.0,
                since: Sample::default(),
            });
            (self.choice, self.why) = (to, why);
        }
        self
    }

    fn judge(mut self, sample: &Sample) -> Self {
        let Some(trial) = &mut self.trial else {
            return self;
        };
        if trial.age >= SETTLING {
            trial.since = trial.since.plus(1.0, sample);
        }
        trial.age += sample.seconds;
        if trial.since.seconds < TRIAL {
            return self;
        }
        let (from, before, after) = (trial.from, trial.before, trial.since.figures());
        self.trial = None;
        let last = self.vetoes[self.choice as usize].take();
        if after.has_the_mix_of(&before) && after.cost > WORSE * before.cost {
            let seconds = last.map_or(FIRST_VETO, |last| LONGEST_VETO.min(2.0 * last.seconds));
            let veto = Veto {
                choice: self.choice,
                before,
                cost: after.cost,
                seconds,
                seconds_left: seconds,
            };
            self.vetoes[self.choice as usize] = Some(veto);
            (self.choice, self.why) = (from, Why::Measured(veto, after));
        }
        self
    }
}
