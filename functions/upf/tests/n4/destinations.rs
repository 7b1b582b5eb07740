//! Where the node's own requests go.

use std::net::SocketAddr;
use std::time::Duration;

use twinpath_pfcp::{Cause, ie};
use twinpath_upf::smf::{Incoming, Shape, Smf, SmfSession};

use crate::outages::{charged, cross_threshold, response};
use crate::rig::*;

fn at(host: u8, port: u16) -> SocketAddr {
    ([192, 0, 2, host], port).into()
}

/// The one datagram that is sent within this time, and where to.
#[track_caller]
fn next(rig: &mut Rig, seconds: u64) -> (SocketAddr, Incoming) {
    rig.now += Duration::from_secs(seconds);
    rig.node.tick(rig.now);
    let [sent] = Vec::from_iter(rig.node.outgoing()).try_into().unwrap();
    (sent.to, Incoming::read(&sent.bytes).unwrap())
}

fn answer(rig: &mut Rig, (from, report): &(SocketAddr, Incoming), cause: Cause) {
    (rig.node).receive(*from, N4, &response(report, cause).finish(), rig.now);
}

fn from_another_port(heartbeat: Option<Duration>) -> (Rig, SmfSession) {
    let mut rig = Rig::unassociated(|settings| settings.heartbeat = heartbeat);
    rig.from = at(2, 40_000);
    rig.accept(Smf::associate);
    let ue = rig.establish(charged(1));
    (rig, ue)
}

#[test]
fn a_report_goes_to_port_8805_of_the_f_seid() {
    let (mut rig, ue) = from_another_port(None);
    for host in [2, 7, 2] {
        let addresses = at(host, 0).ip().into();
        rig.modify(&ue, |out| _ = out.put(ie::FSeid { seid: 1, addresses }));
        cross_threshold(&mut rig, &ue);
        let report = next(&mut rig, 0);
        assert_eq!(report.0, at(host, 8805));
        answer(&mut rig, &report, Cause::ACCEPTED);
        assert_eq!(rig.wait(5), []);
    }
}

#[test]
fn an_smf_that_is_not_there_is_found_where_it_came_from() {
    let (mut rig, ue) = from_another_port(None);
    cross_threshold(&mut rig, &ue);
    let first = next(&mut rig, 0);
    answer(&mut rig, &first, Cause::NO_SUCH_SESSION);
    let second = next(&mut rig, 3);
    assert_eq!(second, (rig.from, first.1));
    answer(&mut rig, &second, Cause::ACCEPTED);
    cross_threshold(&mut rig, &ue);
    assert_eq!(next(&mut rig, 0).0, rig.from);
}

#[test]
fn another_node_on_the_smfs_host_ends_none_of_its_sessions() {
    let (mut rig, _) = from_another_port(Some(Duration::from_secs(30)));
    let (to, heartbeat) = next(&mut rig, 30);
    assert_eq!(to, at(2, 8805));
    let answer = Smf::new(to.ip(), N3, wall(9)).answer(&heartbeat, None);
    rig.node.receive(to, N4, &answer.unwrap(), rig.now);
    assert_eq!(
        (next(&mut rig, 3).0, rig.node.session_count()),
        (rig.from, 1)
    );

    // Once it is an SMF of ours, it is sent nothing of the other's.
    let (mut rig, ue) = from_another_port(None);
    rig.from = at(2, 8805);
    rig.smf = Smf::new(at(3, 0).ip(), N3, wall(9));
    rig.accept(Smf::associate);
    rig.establish(session(Shape::Plain, 2));
    cross_threshold(&mut rig, &ue);
    assert_eq!([0, 3].map(|it| next(&mut rig, it).0), [at(2, 40_000); 2]);
}
