//! Where published measurements say that a mix of traffic is cheapest.
//!
//! The thresholds come from Parola, Procopio, Querio and Risso, "Comparing User Space and In-Kernel
//! Packet Processing for Edge Data Centers" (2023). Each is a band: a sign comes on at its first
//! value, and goes off only below its second.

use super::policy::{Choice, Figures, Setting};

type Band = (f64, f64);

/// The cores that the kernel engine would need. Below this a worker's core is not worth having.
const BUSY: Band = (0.5, 0.25);
/// The local share. Re-injection costs a packet some fifty times what the user engine saves one.
const LOCAL: Band = (0.02, 0.01);
/// The dropped share above which a firewall in XDP paid for itself.
pub const FLOOD: Band = (0.75, 0.65);
/// The share that is not dropped. An open socket makes a drop a fifth faster, and forwarding four
/// times slower.
const SURVIVORS: Band = (0.02, 0.01);
/// The rules in use, in caches. A drop over AF_XDP took 24 to 32 ns more than in XDP, and twinpath's
/// workers make that up from about 130,000 rules on, which fill eight caches of 1 MiB.
const COLD: Band = (8.0, 4.0);
/// Pass-through packets a second for each core: a split by queue won from 7.5 million on four.
const HEAVY: Band = (1_875_000.0, 1_500_000.0);
const MOST_CORES: u32 = 4;

/// What the traffic is like.
#[derive(Clone, Copy, Debug, Default)]
pub struct Signs {
    busy: bool,
    local: bool,
    pub flood: bool,
    survivors: bool,
    cold: bool,
    heavy: bool,
}

/// The finding that applies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finding {
    GenericXdp,
    Copies,
    Light,
    Local,
    LocalBesideHeavy,
    ColdRules,
    OnlyDrops,
    Flood,
    FloodWithoutFirewall,
    PassThrough,
}

/// Whether a sign that was `on` is on at `value`.
pub fn latch(on: bool, value: f64, (rise, fall): Band) -> bool {
    value >= if on { fall } else { rise }
}

impl Signs {
    /// `load` is in cores.
    pub fn next(self, setting: &Setting, now: &Figures, load: f64) -> Self {
        let caches = setting.cache_bytes * f64::from(setting.cores);
        let through = now.rate * now.through / f64::from(setting.cores.min(MOST_CORES));
        Self {
            busy: latch(self.busy, load, BUSY),
            local: latch(self.local, now.local, LOCAL),
            flood: latch(self.flood, now.dropped, FLOOD),
            survivors: latch(self.survivors, 1.0 - now.dropped, SURVIVORS),
            cold: latch(self.cold, now.rule_bytes / caches, COLD),
            heavy: latch(self.heavy, through, HEAVY),
        }
    }

    pub fn finding(self, setting: &Setting) -> Finding {
        match self {
            _ if !setting.native => Finding::GenericXdp,
            _ if !setting.zero_copy => Finding::Copies,
            _ if !self.busy => Finding::Light,
            _ if self.local && self.heavy && setting.steers => Finding::LocalBesideHeavy,
            _ if self.local => Finding::Local,
            _ if !self.flood => Finding::PassThrough,
            _ if self.cold => Finding::ColdRules,
            _ if !self.survivors => Finding::OnlyDrops,
            _ if setting.firewall_at_head => Finding::Flood,
            _ => Finding::FloodWithoutFirewall,
        }
    }
}

impl Finding {
    pub fn choice(self) -> Choice {
        match self {
            Self::GenericXdp | Self::Copies | Self::Light => Choice::Kernel,
            Self::Local | Self::FloodWithoutFirewall => Choice::Kernel,
            Self::OnlyDrops => Choice::KernelWithSockets,
            Self::PassThrough | Self::ColdRules => Choice::User,
            Self::Flood => Choice::Hybrid,
            Self::LocalBesideHeavy => Choice::Split,
        }
    }

    /// Whether the move is about speed, so that a measurement can overrule it.
    pub fn is_a_wager(self) -> bool {
        !matches!(self, Self::GenericXdp | Self::Copies | Self::Light)
    }

    pub fn words(self) -> &'static str {
        match self {
            Self::GenericXdp => {
                "generic XDP has no AF_XDP zero-copy, so the user engine would copy each packet"
            }
            Self::Copies => "without AF_XDP zero-copy, the user engine would copy each packet",
            Self::Light => "the traffic is too light to be worth a core",
            Self::Local => "local traffic is cheapest in XDP",
            Self::LocalBesideHeavy => "heavy pass-through traffic is worth queues of its own",
            Self::ColdRules => "the drop rules in use outgrow the cache, and workers prefetch them",
            Self::OnlyDrops => "nearly all is dropped, which is cheapest in XDP with sockets open",
            Self::Flood => "a flood is cheapest to drop in XDP, and the rest to send from workers",
            Self::FloodWithoutFirewall => "a flood is cheapest to drop in XDP",
            Self::PassThrough => "pass-through traffic is cheapest over zero-copy sockets",
        }
    }
}
