//! What a session costs the node. It has a process to itself, so that resident memory tells.

use std::net::{IpAddr, Ipv4Addr};
use std::time::{Duration, Instant, SystemTime};

use twinpath_upf::n4::*;
use twinpath_upf::rules::{Rules, Subscriber, Tunnel};
use twinpath_upf::smf::{Shape, Smf, SmfSession};

struct Nowhere;

impl UserPlane for Nowhere {
    fn install(&mut self, _: Seid, _: &Rules, _: Buffered) -> Result<(), NoResources> {
        Ok(())
    }
    fn remove(&mut self, _: Seid) {}
    fn usage(&mut self, _: Seid, _: u32) -> Usage {
        Usage::default()
    }
    fn dropped(&mut self, _: Seid, _: u32) -> Usage {
        Usage::default()
    }
    fn watch(&mut self, _: Seid, _: u32, _: Watch) {}
    fn settle(&mut self, _: Seid) {}
    fn end_marker(&mut self, _: Tunnel, _: Option<u8>) {}
}

fn resident_bytes() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix("RssAnon:"));
    line.unwrap()
        .trim_end_matches("kB")
        .trim()
        .parse::<usize>()
        .unwrap()
        << 10
}

#[test]
fn a_plain_session_takes_under_700_bytes() {
    const SESSIONS: u32 = 200_000;
    let (ours, theirs) = (IpAddr::from([192, 0, 2, 1]), IpAddr::from([192, 0, 2, 2]));
    let settings = Settings {
        n3: ours.into(),
        ..Settings::default()
    };
    let mut now = Instant::now();
    let mut node = Node::new(settings, Nowhere, now, SystemTime::now()).unwrap();
    let mut smf = Smf::new(theirs, ours, SystemTime::now());
    node.receive((theirs, 8805).into(), ours, &smf.associate(), now);

    let before = resident_bytes();
    for number in 1..=SESSIONS {
        let ipv4 = Some(Ipv4Addr::from_bits((10 << 24) + number));
        let mut session = SmfSession::new(Shape::Plain, number, Subscriber { ipv4, ipv6: None });
        session.remote = Some(Tunnel {
            address: theirs,
            teid: number,
        });
        // Slowly, or the responses that are kept for 15 s would count too.
        now += Duration::from_millis(100);
        node.receive((theirs, 8805).into(), ours, &smf.establish(&session), now);
        node.outgoing().for_each(drop);
    }
    assert_eq!(node.session_count(), SESSIONS as usize);
    let each = (resident_bytes() - before) / SESSIONS as usize;
    assert!(each < 700, "{each} bytes");
}
