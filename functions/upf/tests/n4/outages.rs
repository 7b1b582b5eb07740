//! Reports for an SMF that is away, slow or busy.

use std::collections::{BTreeMap, BTreeSet};

use twinpath_pfcp::{Builder, Cause, IeType, MessageType, ie};
use twinpath_upf::n4::Event;
use twinpath_upf::smf::{Incoming, Shape, Smf, SmfSession};

use crate::group;
use crate::rig::*;

pub fn charged(number: u32) -> SmfSession {
    SmfSession {
        threshold_bytes: 1000,
        ..session(Shape::Plain, number)
    }
}

/// Traffic whose report is left for the test to answer.
pub fn cross_threshold(rig: &mut Rig, ue: &SmfSession) {
    let (usage, _) = rig
        .node
        .plane_mut()
        .urrs
        .get_mut(&(ue.upf_seid, 1))
        .unwrap();
    usage.uplink.bytes += 1000;
    rig.node.event(Event::Usage(ue.upf_seid), rig.now);
}

fn call(ue: &SmfSession, qfi: u8) -> Event {
    let (seid, qfi) = (ue.upf_seid, Some(qfi));
    Event::DownlinkData { seid, pdr: 1, qfi }
}

pub fn response(report: &Incoming, cause: Cause) -> Builder {
    let mut response = Builder::new(
        MessageType::SESSION_REPORT_RESPONSE,
        Some(0),
        report.sequence,
    );
    response.put(cause);
    response
}

#[test]
fn every_byte_is_reported_once_however_long_the_outage() {
    let mut rig = Rig::new();
    let all = Vec::from_iter((1..=300).map(|number| rig.establish(charged(number))));
    for round in 0..10 {
        all.iter().for_each(|ue| cross_threshold(&mut rig, ue));
        let lost = rig.wait_silently(600);
        // Once it is known to be silent, it is sent one report at a time.
        assert_eq!(lost.len() == 200, round > 0, "{}", lost.len());
    }
    let mut bytes = BTreeMap::new();
    for message in rig.wait(3) {
        let (sequence, sum) = bytes.entry(message.seid).or_insert((0, 0));
        let [report] = message.usage.try_into().unwrap();
        assert_eq!(report.sequence, *sequence);
        (*sequence, *sum) = (*sequence + 1, *sum + report.usage.uplink.bytes);
    }
    assert_eq!(Vec::from_iter(bytes.values().map(|it| it.1)), [10_000; 300]);
    assert_eq!(rig.wait(60), []);
}

#[test]
fn an_unanswered_report_comes_again_before_the_answer_to_a_deletion() {
    let mut rig = Rig::new();
    let all = [1, 2].map(|number| rig.establish(charged(number)));
    all.iter().for_each(|ue| cross_threshold(&mut rig, ue));
    let lost = rig.wait_silently(60);
    let deletion = rig.smf.delete(&all[1]);
    let [again, deleted] = rig.send(&deletion).try_into().unwrap();
    assert_eq!(again, lost[1]);
    assert_eq!(
        (
            deleted.usage[0].sequence,
            deleted.usage[0].usage.uplink.bytes
        ),
        (1, 0)
    );
}

#[test]
fn a_congested_smf_gets_the_usage_later() {
    let mut rig = Rig::new();
    let ue = rig.establish(charged(1));
    cross_threshold(&mut rig, &ue);
    let [first] = rig.wait_silently(0).try_into().unwrap();
    assert_eq!(rig.send(&response(&first, Cause::CONGESTION).finish()), []);
    assert_eq!(rig.wait(2), []);
    let [second] = rig.wait(60).try_into().unwrap();
    assert!(second.usage == first.usage && second.sequence != first.sequence);
}

#[test]
fn a_restarted_smf_gets_no_report_of_its_last_life() {
    let mut rig = Rig::new();
    for ue in [1, 2, 3].map(|number| rig.establish(charged(number))) {
        cross_threshold(&mut rig, &ue);
        rig.wait_silently(60);
    }
    rig.become_smf(2, 500);
    rig.accept(Smf::associate);
    assert_eq!(rig.wait(60), []);
}

#[test]
fn paging_is_paced_goes_first_and_outlasts_an_outage() {
    let mut rig = Rig::new();
    let idle = Vec::from_iter((1..=300).map(|it| rig.establish(session(Shape::Open5gs, it))));
    let busy = rig.establish(charged(301));
    idle[..200]
        .iter()
        .for_each(|ue| rig.node.event(call(ue, 1), rig.now));
    cross_threshold(&mut rig, &busy);
    idle[200..]
        .iter()
        .for_each(|ue| rig.node.event(call(ue, 1), rig.now));
    let burst = rig.wait_silently(0);
    assert_eq!(burst.len(), 128);
    let all = rig.answer(burst);
    assert_eq!((all.len(), all[300].seid), (301, 301));

    // Their packets wait in the buffers for a minute.
    for (outage, expected) in [(30, 300), (90, 0)] {
        rig.wait(10);
        idle.iter()
            .for_each(|ue| rig.node.event(call(ue, 1), rig.now));
        rig.wait_silently(outage);
        let paged = BTreeSet::from_iter(rig.wait(3).iter().map(|it| it.seid));
        assert_eq!(paged.len(), expected);
    }
    assert_eq!(rig.event(call(&idle[0], 1)).len(), 1);
}

#[test]
fn each_flow_is_reported_and_again_while_its_packets_come() {
    let mut rig = Rig::new();
    let ue = rig.establish(session(Shape::Open5gs, 1));
    for second in 0..=20 {
        for qfi in [1, 2] {
            let reported =
                Vec::from_iter(rig.event(call(&ue, qfi)).iter().map(|it| it.downlink_data));
            let expected = (second % 10 == 0).then_some(Some((1, Some(qfi))));
            assert_eq!(reported, Vec::from_iter(expected));
        }
        assert_eq!(rig.wait(1), []);
    }
    assert_eq!(rig.wait(60), []);
}

#[test]
fn the_answer_to_a_report_may_update_the_bar() {
    let mut rig = Rig::new();
    let ue = rig.establish(session(Shape::Open5gs, 1));
    for (bar, expected) in [(2, None), (1, Some(7))] {
        rig.node.event(call(&ue, bar), rig.now);
        let mut answer = response(&rig.wait_silently(0)[0], Cause::ACCEPTED);
        answer.group(IeType::UPDATE_BAR_IN_RESPONSE, |out| {
            out.put(ie::BarId(bar))
                .put(ie::SuggestedBufferingPackets(7));
        });
        rig.send(&answer.finish());
        rig.modify(&ue, |out| group!(out, QUERY_URR, ie::UrrId(1)));
        assert_eq!(rig.rules(&ue).buffer_packets, expected);
    }
    assert_eq!(rig.node.plane().discards, 0);
}
