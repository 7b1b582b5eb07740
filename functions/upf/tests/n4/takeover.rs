//! Sessions that end without their SMF's asking.

use twinpath_pfcp::ie::UsageReportTrigger;
use twinpath_upf::smf::{Incoming, Shape, Smf, SmfSession};

use crate::rig::*;

/// Another session for the address of session `old`.
fn successor(number: u32, old: u32) -> SmfSession {
    SmfSession {
        number,
        ..session(Shape::Open5gs, old)
    }
}

#[track_caller]
fn assert_last_report(report: &Incoming, smf_seid: u64, bytes: u64) {
    let [usage] = report.usage[..] else {
        panic!("{report:?}");
    };
    assert_eq!(
        (report.seid, usage.trigger, usage.usage.downlink.bytes),
        (smf_seid, UsageReportTrigger::TERMR, bytes)
    );
}

#[test]
fn a_new_session_takes_an_address_from_its_own_smfs_alone() {
    let mut rig = Rig::with(|settings| settings.max_sessions = 1);
    let old = rig.establish(session(Shape::Open5gs, 1));
    rig.traffic(&old, 1, 0, 500);
    let request = rig.smf.establish(&successor(2, 1));
    let [response, report] = rig.send(&request).try_into().unwrap();
    assert_last_report(&report, 1, 500);
    rig.answer(vec![report]);
    let address = old.subscriber.addresses().next().unwrap();
    let owner = rig.node.session_with_address(address).unwrap();
    assert_eq!(Some(owner.seid), response.upf_seid);
    rig.refuse(65, |smf| smf.delete(&old));
    assert_eq!(rig.node.counters().sessions_replaced, 1);

    rig.become_smf(3, 0);
    rig.accept(Smf::associate);
    rig.refuse(73, |smf| smf.establish(&successor(3, 1)));
}

#[test]
fn a_forgotten_session_is_not_charged_to_the_next_holder_of_its_seid() {
    let mut rig = Rig::new();
    let old = rig.establish(session(Shape::Open5gs, 1));
    rig.traffic(&old, 1, 0, 500);
    rig.establish(successor(1, 7));
    rig.establish(successor(2, 1));
    assert_eq!(
        (rig.wait(5), rig.node.counters().reports_withheld),
        (vec![], 1)
    );
}

#[test]
fn a_session_that_the_operator_ends_reports_until_it_is_answered() {
    let mut rig = Rig::new();
    let ue = rig.establish(session(Shape::Open5gs, 1));
    rig.traffic(&ue, 1, 0, 500);
    assert!(rig.node.remove(ue.upf_seid, rig.now) && !rig.node.remove(ue.upf_seid, rig.now));
    assert!(rig.node.plane().sessions.is_empty());
    rig.wait_silently(100);
    let [report] = rig.wait(100).try_into().unwrap();
    assert_last_report(&report, 1, 500);
}
