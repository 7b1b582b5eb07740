//! The timeouts of connection tracking. The rest of it is in `conntrack/session.h`.

use crate::layout::session_timeouts;

/// Until a client has shown that it is real.
const OPENING_SECONDS: u32 = 30;
/// RFC 5382, REQ-5.
const HALF_CLOSED_SECONDS: u32 = 240;
const CLOSED_SECONDS: u32 = 10;
/// RFC 5508, REQ-2.
const ICMP_SECONDS: u32 = 60;

/// How long a session may be silent, in seconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Timeouts {
    /// An established TCP connection.
    pub tcp: u32,
    /// A UDP flow that has had a reply.
    pub udp: u32,
}

impl Default for Timeouts {
    /// RFC 5382, REQ-5: two hours and four minutes, so that default keep-alives arrive in time.
    /// RFC 4787, REQ-5.
    fn default() -> Self {
        Self {
            tcp: 7440,
            udp: 120,
        }
    }
}

impl session_timeouts {
    /// From the seconds that established TCP and answered UDP may be silent. No other state of a
    /// protocol lasts longer, and protocols without timeouts of their own have UDP's.
    pub fn new(tcp: u32, udp: u32) -> Self {
        Self {
            tcp,
            udp,
            tcp_opening: tcp.min(OPENING_SECONDS),
            udp_opening: udp.min(OPENING_SECONDS),
            tcp_half_closed: tcp.min(HALF_CLOSED_SECONDS),
            tcp_closed: tcp.min(CLOSED_SECONDS),
            icmp: ICMP_SECONDS,
            other: udp,
            ..bytemuck::Zeroable::zeroed()
        }
    }
}
