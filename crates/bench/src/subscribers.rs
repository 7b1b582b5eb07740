//! The static sessions of the UPF's benchmarks. A session's number is its TEID both ways.

use std::net::Ipv4Addr;

use anyhow::Result;
use ipnet::Ipv4Net;
use twinpath_datapath::Dataplane;
use twinpath_upf::n4::{Buffered, Marks, Seid, UserPlane, Watch};
use twinpath_upf::plane::{Network, Plane, Settings};
use twinpath_upf::rules::{StaticSession, Subscriber, Tunnel};

pub const N3: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
pub const GNB: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);
pub const POOL: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(10, 0, 0, 0), 8);
pub const QFI: u8 = 9;
/// A packet in 8 ns, which no core reaches. Every packet is still charged.
const KBPS: u64 = 512_000_000;
/// A volume threshold that is compared with, and never reached.
const THRESHOLD_BYTES: u64 = 1 << 44;
pub const URR: u32 = 1;

pub fn address(number: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits(POOL.addr().to_bits() + number)
}

/// With the sessions 1 to `count`.
pub fn plane(dataplane: &Dataplane, count: u32) -> Result<Plane> {
    let settings = Settings {
        n3: vec![N3.into()],
        networks: vec![Network {
            pools: vec![POOL.into()],
            ..Network::default()
        }],
        max_sessions: count,
        ..Settings::default()
    };
    let mut plane = Plane::new(dataplane, &settings, None)?;
    let report = Marks {
        total: THRESHOLD_BYTES,
        ..Marks::NEVER
    };
    for number in 1..=count {
        let session = StaticSession {
            subscriber: Subscriber {
                ipv4: Some(address(number)),
                ipv6: None,
            },
            network: 0,
            local_teid: number,
            remote: Tunnel {
                address: GNB.into(),
                teid: number,
            },
            qfi: Some(QFI),
            uplink_kbps: KBPS,
            downlink_kbps: KBPS,
        };
        let seid = Seid(number.into());
        plane.install(seid, &session.into(), Buffered::Keep)?;
        plane.settle(seid);
        plane.watch(
            seid,
            URR,
            Watch {
                report,
                ..Watch::NONE
            },
        );
    }
    Ok(plane)
}

/// The same sessions, as a part of a configuration.
pub fn config(count: u32) -> String {
    format!(
        "[upf]\nn3 = '{N3}'\nue_pools = '{POOL}'\nmax_sessions = {count}\n\
         [[upf.session]]\nue = '{}'\nteid = 1\npeer = '{GNB}'\ncount = {count}\nqfi = {QFI}\n\
         uplink_kbps = {KBPS}\ndownlink_kbps = {KBPS}\n",
        address(1)
    )
}
