//! Associations, heartbeats, restarts, and messages that are lost or repeated.

use std::time::Duration;

use twinpath_pfcp::{Builder, Cause, MessageType, ie};
use twinpath_upf::n4::Event;
use twinpath_upf::smf::{Shape, Smf, SmfSession};

use crate::rig::*;

#[test]
fn golden_responses() {
    let mut rig = Rig::unassociated(|_| {});
    let node_id = [0, 60, 0, 5, 0, 192, 0, 2, 1];
    let stamp = [0, 96, 0, 4, 0xe8, 0xfe, 0x6f, 0x80];
    let accepted = [0, 19, 0, 1, 1];
    let features = [0, 43, 0, 4, 0x30, 0x05, 0x10, 0x04];
    let f_seid = [0, 57, 0, 13, 2, 0, 0, 0, 0, 0, 0, 0, 1, 192, 0, 2, 1];
    let requests = [
        rig.smf.heartbeat(),
        rig.smf.associate(),
        rig.smf.establish(&session(Shape::Plain, 9)),
    ];
    let responses = [
        [&[0x20, 2, 0, 12, 0, 0, 1, 0][..], &stamp].concat(),
        [
            &[0x20, 6, 0, 34, 0, 0, 2, 0][..],
            &node_id,
            &stamp,
            &accepted,
            &features,
        ]
        .concat(),
        [
            &[0x21, 51, 0, 43, 0, 0, 0, 0, 0, 0, 0, 9, 0, 0, 3, 0][..],
            &node_id,
            &accepted,
            &f_seid,
        ]
        .concat(),
    ];
    for (request, response) in requests.iter().zip(responses) {
        assert_eq!(rig.exchange(request), [response]);
    }
    assert_eq!(
        rig.exchange(&[0x40, 1, 0, 4, 0, 0, 7, 0]),
        [[0x20, 11, 0, 4, 0, 0, 7, 0]]
    );
    assert_eq!(rig.send(&[0x40, 11, 0, 4, 0, 0, 7, 0]), []);
}

#[test]
fn each_smf_has_its_own_sessions() {
    let mut rig = Rig::with(|settings| settings.max_peers = 2);
    let first = rig.establish(session(Shape::Open5gs, 1));

    let mut impostor = rig.smf.clone();
    rig.become_smf(3, 0);
    rig.refuse(72, |_| impostor.establish(&session(Shape::Plain, 2)));
    rig.refuse(72, |_| impostor.release());
    rig.refuse(72, |smf| smf.delete(&first));
    rig.accept(Smf::associate);
    rig.refuse(65, |smf| smf.delete(&first));
    rig.refuse(65, |smf| smf.idle(&first));
    rig.establish(session(Shape::Free5gc, 2));

    let third = ie::NodeId::Address(rig.from.ip());
    for (kind, cause) in [(7, 1), (14, 76)] {
        let mut request = Builder::new(MessageType(kind), None, 1);
        request.put(third.clone());
        assert_eq!(rig.ask(|_| request.finish()).cause, Some(Cause(cause)));
    }

    rig.become_smf(4, 0);
    rig.refuse(75, Smf::associate);
    rig.become_smf(3, 0);
    rig.accept(Smf::release);
    assert_eq!(
        Vec::from_iter(rig.node.plane().sessions.keys()),
        [&first.upf_seid]
    );
    assert_eq!(
        Vec::from_iter(rig.node.peers().map(|peer| peer.sessions)),
        [1]
    );
    rig.refuse(72, |smf| smf.establish(&session(Shape::Plain, 3)));
}

#[test]
fn a_restart_ends_the_sessions_and_the_memory_of_requests() {
    let mut rig = Rig::new();
    rig.establish(session(Shape::Plain, 1));
    for (started, notice) in [
        (5, Smf::associate as fn(&mut Smf) -> _),
        (10, Smf::heartbeat),
    ] {
        rig.become_smf(2, started);
        rig.ask(notice);
        assert_eq!(rig.node.session_count(), 0);
        // These are the very bytes that the SMF sent in its last life.
        rig.establish(session(Shape::Plain, 1));
        assert_eq!(rig.node.plane().sessions.len(), 1);
    }
    rig.become_smf(2, 5);
    rig.ask(Smf::heartbeat);
    assert_eq!(
        (rig.node.session_count(), rig.node.counters().peer_restarts),
        (1, 2)
    );
}

#[test]
fn sessions_outlive_a_new_association_until_they_are_claimed() {
    let mut rig = Rig::new();
    let [kept, forgotten] = [1, 2].map(|number| rig.establish(session(Shape::Free5gc, number)));
    rig.accept(Smf::associate);
    rig.accept(|smf| smf.idle(&kept));
    // Only their TEIDs are the same.
    let twin = |number| SmfSession {
        subscriber: session(Shape::Free5gc, number + 10).subscriber,
        ..session(Shape::Free5gc, number)
    };
    rig.refuse(73, |smf| smf.establish(&twin(1)));
    rig.establish(twin(2));
    assert_eq!(rig.node.session_count(), 2);
    rig.refuse(65, |smf| smf.delete(&forgotten));
    rig.refuse(73, |smf| smf.establish(&forgotten));
}

#[test]
fn a_silent_smf_is_probed_and_keeps_its_sessions() {
    let mut rig = Rig::with(|settings| settings.heartbeat = Some(Duration::from_secs(30)));
    rig.establish(session(Shape::Plain, 1));
    assert_eq!(rig.wait(29), []);
    assert_eq!(rig.wait(10).len(), 1);

    let probes = rig.wait_silently(40);
    assert_eq!(probes, vec![probes[0].clone(); 4]);
    assert_eq!(probes[0].kind, MessageType::HEARTBEAT_REQUEST);
    let peer = rig.node.peers().next().unwrap();
    assert_eq!(
        (
            peer.reachable,
            peer.sessions,
            rig.node.counters().unanswered
        ),
        (false, 1, 1)
    );

    rig.become_smf(2, 60);
    rig.wait(30);
    let peer = rig.node.peers().next().unwrap();
    assert_eq!((peer.reachable, peer.sessions), (true, 0));
}

#[test]
fn a_repeated_request_is_answered_again_and_not_carried_out() {
    let mut rig = Rig::new();
    let mut ue = session(Shape::Open5gs, 1);
    let establish = rig.smf.establish(&ue);
    let established = rig.send(&establish);
    ue.established(&established[0]).unwrap();
    rig.traffic(&ue, 1, 0, 500);
    let delete = rig.smf.delete(&ue);
    let deleted = rig.send(&delete);

    rig.wait(14);
    assert_eq!(
        (rig.send(&establish), rig.send(&delete)),
        (established, deleted)
    );
    assert_eq!(
        (rig.node.plane().installs, rig.node.counters().duplicates),
        (1, 2)
    );
    rig.wait(2);
    assert_eq!(rig.send(&delete)[0].cause, Some(Cause::NO_SUCH_SESSION));
}

#[test]
fn a_report_is_repeated_until_its_smf_answers() {
    let mut rig = Rig::new();
    let ue = rig.establish(session(Shape::Open5gs, 1));
    rig.node.event(
        Event::DownlinkData {
            seid: ue.upf_seid,
            pdr: 1,
            qfi: None,
        },
        rig.now,
    );
    let [first, second] = rig.wait_silently(3).try_into().unwrap();
    assert_eq!(first, second);

    let mut answer = Builder::new(
        MessageType::SESSION_REPORT_RESPONSE,
        Some(ue.upf_seid.0),
        first.sequence,
    );
    answer
        .put(Cause::ACCEPTED)
        .put(ie::ReportResponseFlags::DROBU);
    let answer = answer.finish();
    rig.node
        .receive(([192, 0, 2, 9], 8805).into(), N4, &answer, rig.now);
    assert_eq!(rig.wait_silently(3), [first]);
    assert_eq!(rig.send(&answer), []);
    assert_eq!(rig.wait_silently(60), []);
    assert_eq!((rig.node.plane().discards, rig.node.deadline()), (1, None));
}

#[test]
fn strangers_get_few_answers_and_outsiders_none() {
    let mut rig = Rig::with(|settings| settings.peers = vec!["192.0.2.0/29".parse().unwrap()]);
    let associated = (rig.smf.clone(), rig.from);
    rig.become_smf(8, 0);
    let request = rig.smf.associate();
    assert_eq!(
        (rig.send(&request), rig.node.counters().forbidden),
        (vec![], 1)
    );

    rig.become_smf(7, 0);
    let requests = [
        rig.smf.heartbeat(),
        rig.smf.release(),
        vec![0x40, 1, 0, 4, 0, 0, 7, 0],
    ];
    for _ in 0..2 {
        rig.wait(1);
        let answers = requests
            .iter()
            .cycle()
            .take(600)
            .map(|request| rig.send(request).len());
        assert_eq!(answers.sum::<usize>(), 100);
    }
    (rig.smf, rig.from) = associated;
    rig.ask(Smf::heartbeat);
    rig.refuse(65, |smf| smf.delete(&session(Shape::Plain, 1)));
}

#[test]
fn messages_can_share_a_datagram() {
    let mut rig = Rig::new();
    let mut both = [1, 2]
        .map(|number| rig.smf.establish(&session(Shape::Plain, number)))
        .concat();
    both[0] |= 0x04;
    assert_eq!(rig.send(&both).len(), 2);
    assert_eq!(rig.node.session_count(), 2);
}
