//! The sysctls that decide whether Linux forwards a packet.

use anyhow::Result;
pub use twinpath_datapath::egress::RpFilter;

use crate::{Family, Link, sysctl};

/// Those of one interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Settings {
    /// By family.
    pub forwards: [bool; 2],
    pub rp_filter: RpFilter,
}

impl Settings {
    pub const CLOSED: Self = Self {
        forwards: [false; 2],
        rp_filter: RpFilter::Strict,
    };

    pub fn read(link: &Link) -> Result<Self> {
        Ok(Self {
            forwards: [
                sysctl::forwarding(link, Family::V4)?,
                sysctl::forwarding(link, Family::V6)?,
            ],
            rp_filter: match sysctl::rp_filter(link)? {
                0 => RpFilter::Off,
                1 => RpFilter::Strict,
                _ => RpFilter::Loose,
            },
        })
    }
}
