//! Settings that are one word out of a few. A file, the command line and JSON spell them alike.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use twinpath_rules::diagnostic::{quote, suggest};

/// A word that is none of the choices.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}; {help}")]
pub struct UnknownChoice {
    pub message: String,
    pub help: String,
}

/// The words for a setting.
pub struct Choices<T: 'static> {
    /// What is chosen, with its article.
    pub what: &'static str,
    pub words: &'static [(&'static str, T)],
    /// Words that are no slip, but that this version cannot honour.
    pub unavailable: &'static [&'static str],
}

impl<T: Copy> Choices<T> {
    pub fn parse(&self, word: &str) -> Result<T, UnknownChoice> {
        let is_word = |choice: &str| choice.eq_ignore_ascii_case(word.trim());
        if let Some((_, value)) = self.words.iter().find(|(choice, _)| is_word(choice)) {
            return Ok(*value);
        }
        let message = match self.unavailable.iter().any(|choice| is_word(choice)) {
            true => format!("{} is not available in this version", quote(word)),
            false => format!("{} is not {}", quote(word), self.what),
        };
        let choices: Vec<_> = self.words.iter().map(|(choice, _)| *choice).collect();
        let help = suggest(word, &choices);
        Err(UnknownChoice { message, help })
    }
}

macro_rules! choice {
    (
        $(#[$doc:meta])*
        $name:ident, $what:literal, unavailable: $unavailable:expr,
        { $($(#[$variant_doc:meta])* $variant:ident = $word:literal,)+ }
    ) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        pub enum $name {
            $($(#[$variant_doc])* #[serde(rename = $word)] $variant,)+
        }

        impl $name {
            pub const CHOICES: Choices<Self> = Choices {
                what: $what,
                words: &[$(($word, Self::$variant),)+],
                unavailable: &$unavailable,
            };
        }

        impl FromStr for $name {
            type Err = UnknownChoice;

            fn from_str(word: &str) -> Result<Self, UnknownChoice> {
                Self::CHOICES.parse(word)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self { $(Self::$variant => $word,)+ })
            }
        }
    };
}

choice! {
    /// Which engine runs a chain.
    Placement, "a placement", unavailable: [], {
        /// Chosen from what the NIC can do, and what the traffic is.
        Auto = "auto",
        /// XDP.
        Kernel = "kernel",
        /// Workers on AF_XDP sockets.
        User = "user",
        /// The firewall at the head drops in XDP, and the workers do the rest.
        Hybrid = "hybrid",
        /// XDP for local traffic, and the workers for what passes through.
        Split = "split",
    }
}

impl Placement {
    pub fn words() -> impl Iterator<Item = &'static str> {
        Self::CHOICES.words.iter().map(|(word, _)| *word)
    }
}

choice! {
    /// How a worker waits for packets.
    Wait, "a way to wait", unavailable: [], {
        /// Chosen by twinpath; an idle worker sleeps.
        Auto = "auto",
        /// Asleep in `poll`.
        Poll = "poll",
        /// Spinning on the ring.
        Spin = "spin",
        /// Driving the NIC's queue by preferred busy polling.
        BusyPoll = "busy-poll",
    }
}

choice! {
    /// What a NIC is made to steer under `split`.
    Steering, "a choice for steering", unavailable: [], {
        /// Local and pass-through traffic, if it can.
        Auto = "auto",
        /// Those, and each busy local flow to its application's CPU.
        Flows = "flows",
        /// Nothing: the NIC is left alone.
        Off = "off",
    }
}

choice! {
    /// Where the chain of a bond or a VLAN device is attached.
    Attach, "a place to attach", unavailable: [], {
        /// To the ports beneath it, where that is known to be safe.
        Auto = "auto",
        /// Likewise, and a veth's peer that cannot be examined is taken to show its tags.
        Ports = "ports",
        /// To the device itself.
        Device = "device",
    }
}

choice! {
    /// When AF_XDP sockets are open.
    Sockets, "a choice for sockets", unavailable: [], {
        /// They may close while the chain is in the kernel.
        Auto = "auto",
        /// Always.
        Open = "open",
    }
}

choice! {
    /// What becomes of the programs when the process is told to stop.
    OnStop, "a choice for `on_stop`", unavailable: [], {
        /// They go, and the host is as it was.
        Detach = "detach",
        /// The kernel engine goes on forwarding.
        Keep = "keep",
    }
}

choice! {
    /// Who routes on a host that has policy rules or VRFs.
    PolicyRules, "a choice for policy rules", unavailable: [], {
        /// Linux does.
        Linux = "linux",
        /// The fast path does, by the main table.
        Ignore = "ignore",
    }
}

choice! {
    /// Who forwards what would meet the host's netfilter rules, qdiscs or tc filters.
    HostFilterMode, "a choice for the host's filters", unavailable: [], {
        /// Linux does, so they hold.
        Linux = "linux",
        /// The fast path does, and bypasses them.
        Ignore = "ignore",
    }
}
