//! The traffic of a UPF's subscribers.

use std::net::SocketAddrV4;

use serde::{Deserialize, Serialize};

use super::{Fate, Stream, Tunnel, Vary};
use crate::subscribers::{self, GNB, N3, QFI};

/// On the wire, as it reaches the UPF.
const FRAME_BYTES: usize = 512;

/// The ways in which packets cross a UPF. The base station is on the first cable, and the data
/// network on the last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Directions {
    /// Out of tunnels, on one cable.
    Uplink,
    /// Into tunnels, on one cable.
    Downlink,
    /// As many of each, on two cables.
    Both,
}

impl Directions {
    /// Each has one flow in each direction.
    pub(crate) const SESSIONS: u32 = 8000;

    pub(crate) fn cables(self) -> usize {
        1 + usize::from(self == Self::Both)
    }

    /// Flow 0 is that of session 1.
    pub(crate) fn streams(self) -> Vec<Stream> {
        let subscriber = SocketAddrV4::new(subscribers::address(1), 40_000);
        let uplink = Stream {
            size: FRAME_BYTES,
            flows: Self::SESSIONS,
            source: subscriber,
            tunnel: Some(Tunnel {
                source: GNB,
                destination: N3,
                teid: 1,
                qfi: QFI,
            }),
            ..Stream::new(Fate::Pass)
        };
        let downlink = Stream {
            port: self.cables() - 1,
            source: uplink.destination,
            destination: subscriber,
            vary: Vary::Destination,
            tunnel: None,
            ..uplink
        };
        match self {
            Self::Uplink => vec![uplink],
            Self::Downlink => vec![downlink],
            Self::Both => vec![uplink, downlink],
        }
    }
}
