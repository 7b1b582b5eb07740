//! The ways in which an instance can run a chain.

use serde::{Deserialize, Serialize};
use twinpath_core::config::{Placement, Sockets, Wait};

/// The six modes of Parola, Procopio, Querio and Risso, and the two that use both engines.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    /// In the kernel.
    Xdp,
    /// In workers that spin.
    AfXdp,
    /// In workers that sleep.
    AfXdpPoll,
    /// In workers that run the driver.
    AfXdpSysc,
    /// In the kernel, with sockets open.
    XdpSk,
    /// In the kernel, with workers that run the driver.
    XdpSkSysc,
    /// The firewall in the kernel, and the rest in workers.
    Hybrid,
    /// Local traffic in the kernel, and the rest in workers.
    Split,
}

impl Mode {
    /// Every mode, the published ones first.
    pub const ALL: [Self; 8] = [
        Self::Xdp,
        Self::AfXdp,
        Self::AfXdpPoll,
        Self::AfXdpSysc,
        Self::XdpSk,
        Self::XdpSkSysc,
        Self::Hybrid,
        Self::Split,
    ];
    /// Those that apply to any chain.
    pub const PUBLISHED: &[Self] = Self::ALL.split_at(6).0;

    /// What selects it on the command line.
    pub fn word(self) -> &'static str {
        match self {
            Self::Xdp => "xdp",
            Self::AfXdp => "af-xdp",
            Self::AfXdpPoll => "af-xdp-poll",
            Self::AfXdpSysc => "af-xdp-sysc",
            Self::XdpSk => "xdp-sk",
            Self::XdpSkSysc => "xdp-sk-sysc",
            Self::Hybrid => "hybrid",
            Self::Split => "split",
        }
    }

    /// What results call an instance in this mode.
    pub fn contender(self) -> String {
        format!("twinpath {}", self.word())
    }

    /// Its `placement`.
    pub fn placement(self) -> Placement {
        match self {
            Self::Xdp | Self::XdpSk | Self::XdpSkSysc => Placement::Kernel,
            Self::AfXdp | Self::AfXdpPoll | Self::AfXdpSysc => Placement::User,
            Self::Hybrid => Placement::Hybrid,
            Self::Split => Placement::Split,
        }
    }

    /// Its `sockets`.
    pub fn sockets(self) -> Sockets {
        match self {
            Self::XdpSk | Self::XdpSkSysc => Sockets::Open,
            _ => Sockets::Auto,
        }
    }

    /// Its `wait`.
    pub fn wait(self) -> Wait {
        match self {
            Self::Xdp | Self::Hybrid | Self::Split => Wait::Auto,
            Self::AfXdp => Wait::Spin,
            Self::AfXdpPoll | Self::XdpSk => Wait::Poll,
            Self::AfXdpSysc | Self::XdpSkSysc => Wait::BusyPoll,
        }
    }
}
