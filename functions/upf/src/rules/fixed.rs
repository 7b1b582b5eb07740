//! Sessions that come from the configuration.

use super::{Action, Far, Indices, Interface, NetworkIndex, Pdr, Qer, Rules};
use super::{Subscriber, Tunnel, Urr};

/// A session that needs no SMF. Its [`Rules`] have a PDR and a FAR each way, QER 1 and URR 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StaticSession {
    /// At least one address.
    pub subscriber: Subscriber,
    pub network: NetworkIndex,
    /// Of the uplink tunnel; not 0.
    pub local_teid: u32,
    /// The downlink tunnel.
    pub remote: Tunnel,
    /// Marks the downlink, 1 to 63. 4G has none.
    pub qfi: Option<u8>,
    /// In units of 1000 bit/s; 0 is no limit.
    pub uplink_kbps: u64,
    /// As `uplink_kbps`.
    pub downlink_kbps: u64,
}

impl From<StaticSession> for Rules {
    fn from(session: StaticSession) -> Self {
        let pdr = |far: u8, source, teid: Option<u32>| Pdr {
            id: u16::from(far) + 1,
            precedence: 255,
            source,
            teid,
            network: session.network,
            ipv4: session.subscriber.ipv4.is_some(),
            ipv6: session.subscriber.ipv6.is_some(),
            qfis: 0,
            filters: None,
            remove_tunnel: teid.is_some(),
            remove_container: false,
            far,
            qers: Indices::new(&[0]).expect("one index fits"),
            urrs: Indices::new(&[0]).expect("one index fits"),
        };
        let far = |id, destination, tunnel| Far {
            id,
            action: Action::Forward,
            notify: false,
            destination,
            network: session.network,
            tunnel,
            dscp: None,
        };
        Self {
            subscriber: session.subscriber,
            network: session.network,
            buffer_packets: None,
            pdrs: Box::new([
                pdr(0, Interface::Access, Some(session.local_teid)),
                pdr(1, Interface::Core, None),
            ]),
            fars: Box::new([
                far(1, Interface::Core, None),
                far(2, Interface::Access, Some(session.remote)),
            ]),
            qers: Box::new([Qer {
                id: 1,
                uplink_open: true,
                downlink_open: true,
                uplink_kbps: session.uplink_kbps,
                downlink_kbps: session.downlink_kbps,
                qfi: session.qfi,
                rqi: false,
                ppi: None,
            }]),
            urrs: Box::new([Urr {
                id: 1,
                before_qos: false,
                inactive: false,
            }]),
        }
    }
}
