//! Usage reports.

use twinpath_pfcp::ie::{
    self, MeasurementInformation as Information, MeasurementMethod as Method,
    ReportingTriggers as Armed, UsageReportTrigger as Reason,
};
use twinpath_pfcp::{Builder, IeType};
use twinpath_upf::n4::{Count, Usage};
use twinpath_upf::smf::{Incoming, Shape, SmfSession, UsageReport};

use crate::group;
use crate::rig::*;

const URR: u32 = 9;

fn total(bytes: u64) -> ie::Volume {
    ie::Volume {
        total: Some(bytes),
        ..Default::default()
    }
}

fn put_urr(
    out: &mut Builder,
    id: u32,
    triggers: Armed,
    more: impl FnOnce(&mut Builder) -> &mut Builder,
) {
    out.group(IeType::CREATE_URR, |out| {
        more(
            out.put(ie::UrrId(id))
                .put(Method::VOLUM | Method::DURAT)
                .put(triggers),
        );
    });
}

fn with_urr(triggers: Armed, more: impl FnOnce(&mut Builder) -> &mut Builder) -> (Rig, SmfSession) {
    let mut rig = Rig::new();
    let ue = rig.establish(session(Shape::Plain, 1));
    rig.modify(&ue, |out| put_urr(out, URR, triggers, more));
    (rig, ue)
}

#[track_caller]
fn only(messages: Vec<Incoming>) -> UsageReport {
    let [message] = messages.try_into().unwrap();
    let [report] = message.usage.try_into().unwrap();
    report
}

#[track_caller]
fn brief(messages: Vec<Incoming>) -> (Reason, u64, u64) {
    let report = only(messages);
    (
        report.trigger,
        report.usage.uplink.bytes,
        report.usage.downlink.bytes,
    )
}

fn grant(rig: &mut Rig, ue: &SmfSession, bytes: u64) {
    let quota = ie::VolumeQuota(total(bytes));
    rig.modify(ue, |out| group!(out, UPDATE_URR, ie::UrrId(URR), quota));
}

#[test]
fn thresholds_report_and_start_again() {
    let mut rig = Rig::new();
    let ue = rig.establish(SmfSession {
        threshold_bytes: 1000,
        ..session(Shape::Free5gc, 1)
    });
    for sequence in 0..3 {
        assert_eq!(rig.traffic(&ue, 2, 999, 999), []);
        let report = only(rig.traffic(&ue, 2, 0, 1));
        assert_eq!(
            (report.urr, report.sequence, report.trigger),
            (2, sequence, Reason::VOLTH)
        );
        let (up, down) = (report.usage.uplink, report.usage.downlink);
        assert_eq!(
            [up.bytes, up.packets, down.bytes, down.packets],
            [999, 1, 1000, 2]
        );
    }
    // A threshold that is lowered below the usage so far reports after the response.
    rig.traffic(&ue, 2, 500, 0);
    let request = rig.smf.modify(&ue, |out| {
        group!(
            out,
            UPDATE_URR,
            ie::UrrId(2),
            ie::VolumeThreshold(total(100))
        )
    });
    let mut sent = rig.send(&request);
    assert_eq!(brief(sent.split_off(1)), (Reason::VOLTH, 500, 0));
}

#[test]
fn a_quota_stops_traffic_until_the_next_grant() {
    let (mut rig, ue) = with_urr(Armed::VOLQU | Armed::VOLTH, |out| {
        out.put(ie::VolumeQuota(total(1000)))
            .put(ie::VolumeThreshold(total(800)))
    });
    assert_eq!(
        brief(rig.traffic(&ue, URR, 400, 400)),
        (Reason::VOLTH, 400, 400)
    );
    assert_eq!(
        brief(rig.traffic(&ue, URR, 0, 200)),
        (Reason::VOLQU, 0, 200)
    );
    assert!(rig.is_stopped(&ue, URR));

    rig.modify(&ue, |out| {
        group!(out, UPDATE_URR, ie::UrrId(URR), ie::VolumeQuota(total(0)))
    });
    assert!(rig.is_stopped(&ue, URR));
    rig.modify(&ue, |out| {
        group!(out, UPDATE_URR, ie::UrrId(URR), ie::VolumeQuota(total(300)))
    });
    assert_eq!(rig.traffic(&ue, URR, 299, 0), []);
    assert_eq!(brief(rig.traffic(&ue, URR, 1, 0)), (Reason::VOLQU, 300, 0));

    rig.modify(&ue, |out| {
        group!(out, UPDATE_URR, ie::UrrId(URR), Armed::VOLTH)
    });
    assert!(!rig.is_stopped(&ue, URR));
}

#[test]
fn free5gc_online_charging() {
    let (mut rig, ue) = with_urr(Armed::START | Armed::PERIO, |out| {
        out.put(ie::QuotaValidityTime(1))
    });
    assert_eq!(rig.wait(5), []);
    assert_eq!(brief(rig.traffic(&ue, URR, 60, 0)), (Reason::START, 0, 0));
    assert_eq!(rig.traffic(&ue, URR, 0, 0), []);
    let grant = rig.smf.modify(&ue, |out| {
        group!(out, UPDATE_URR, ie::UrrId(URR), Armed::START | Armed::VOLQU)
    });
    assert_eq!(brief(rig.send(&grant).split_off(1)), (Reason::VOLQU, 60, 0));
    assert!(rig.is_stopped(&ue, URR));
}

#[test]
fn periods_keep_their_phase() {
    let (mut rig, ue) = with_urr(Armed::PERIO, |out| out.put(ie::MeasurementPeriod(10)));
    for bytes in [100, 0, 300] {
        rig.traffic(&ue, URR, bytes, 0);
        assert_eq!(rig.wait(9), []);
        rig.modify(&ue, |out| {
            group!(out, UPDATE_URR, ie::UrrId(URR), ie::MeasurementPeriod(10))
        });
        assert_eq!(brief(rig.wait(1)), (Reason::PERIO, bytes, 0));
    }
    rig.accept(|smf| smf.delete(&ue));
    assert_eq!((rig.wait(20), rig.node.deadline()), (vec![], None));
}

#[test]
fn time_counts_from_the_first_packet() {
    let (mut rig, ue) = with_urr(Armed::TIMTH | Armed::TIMQU, |out| {
        out.put(ie::TimeThreshold(6)).put(ie::TimeQuota(10))
    });
    assert_eq!(rig.wait(100), []);
    for _ in 0..2 {
        assert_eq!(rig.traffic(&ue, URR, 1, 0), []);
        for (seconds, reason) in [(6, Reason::TIMTH), (4, Reason::TIMQU)] {
            assert_eq!(rig.wait(seconds - 1), []);
            assert!(!rig.is_stopped(&ue, URR));
            let report = only(rig.wait(1));
            assert_eq!(
                (report.trigger, report.duration),
                (reason, Some(seconds as u32))
            );
        }
        assert!(rig.is_stopped(&ue, URR));
        assert_eq!(rig.wait(100), []);
        // Open5GS does not repeat the time quota in a new grant.
        grant(&mut rig, &ue, 1000);
    }
}

#[test]
fn time_counts_at_once_and_pauses_when_asked() {
    let (mut rig, ue) = with_urr(Armed::QUVTI, |out| {
        out.put(Information::ISTM).put(ie::QuotaValidityTime(20))
    });
    rig.wait(5);
    let paused = Information::ISTM | Information::INAM;
    rig.modify(&ue, |out| group!(out, UPDATE_URR, ie::UrrId(URR), paused));
    assert!(rig.rules(&ue).urrs[1].inactive);
    assert_eq!(rig.wait(14), []);
    let report = only(rig.wait(1));
    assert_eq!((report.trigger, report.duration), (Reason::QUVTI, Some(5)));
}

#[test]
fn queries_and_removals_lose_and_repeat_nothing() {
    let (mut rig, ue) = with_urr(Armed::default(), |out| out);
    rig.traffic(&ue, 1, 10, 0);
    rig.traffic(&ue, URR, 20, 0);
    assert_eq!(
        brief(vec![rig.accept(|smf| smf.query_usage(&ue))]),
        (Reason::IMMER, 10, 0)
    );
    let all = rig.modify(&ue, |out| {
        out.put(ie::ModificationFlags::QAURR)
            .put(ie::QueryUrrReference(5));
    });
    assert_eq!(
        Vec::from_iter(all.usage.iter().map(|it| it.usage.uplink.bytes)),
        [0, 20]
    );

    rig.traffic(&ue, 1, 30, 0);
    let replaced = rig.modify(&ue, |out| {
        put_urr(out, 1, Armed::default(), |out| out);
        group!(out, REMOVE_URR, ie::UrrId(1));
    });
    assert_eq!(brief(vec![replaced]), (Reason::TERMR, 30, 0));
    assert_eq!(*pdr(&rig.rules(&ue), 1).urrs, [1]);

    rig.traffic(&ue, 1, 40, 0);
    let removed = only(vec![
        rig.modify(&ue, |out| group!(out, REMOVE_URR, ie::UrrId(1))),
    ]);
    assert_eq!((removed.sequence, removed.usage.uplink.bytes), (0, 40));
    assert!(pdr(&rig.rules(&ue), 1).urrs.is_empty());
}

#[test]
fn many_reports_are_split_and_paced() {
    let mut rig = Rig::new();
    for number in 1..=300 {
        let ue = rig.establish(session(Shape::Plain, number));
        rig.modify(&ue, |out| {
            for id in 2..11 {
                put_urr(out, id, Armed::PERIO, |out| {
                    out.put(ie::MeasurementPeriod(10))
                });
            }
        });
    }
    let burst = rig.wait_silently(10);
    assert_eq!(burst.len(), 128);
    let all = rig.answer(burst);
    assert!(all.iter().all(|message| message.usage.len() <= 8));
    assert_eq!(
        all.iter().map(|message| message.usage.len()).sum::<usize>(),
        300 * 9
    );
}

#[test]
fn a_report_for_another_reason_counts_towards_the_thresholds() {
    let (mut rig, ue) = with_urr(Armed::VOLTH | Armed::TIMTH | Armed::PERIO, |out| {
        out.put(ie::VolumeThreshold(total(1000)))
            .put(ie::TimeThreshold(25))
            .put(ie::MeasurementPeriod(10))
    });
    let query = |out: &mut Builder| group!(out, QUERY_URR, ie::UrrId(URR));
    rig.traffic(&ue, URR, 300, 0);
    rig.modify(&ue, query);
    rig.traffic(&ue, URR, 0, 400);
    assert_eq!(brief(rig.wait(10)), (Reason::PERIO, 0, 400));
    assert_eq!(rig.traffic(&ue, URR, 299, 0), []);
    assert_eq!(brief(rig.traffic(&ue, URR, 1, 0)), (Reason::VOLTH, 300, 0));

    // Then both apply in full again.
    assert_eq!(rig.traffic(&ue, URR, 999, 0), []);
    assert!(
        rig.wait(24)
            .into_iter()
            .all(|it| only(vec![it]).trigger == Reason::PERIO)
    );
    let report = only(rig.wait(1));
    assert_eq!((report.trigger, report.duration), (Reason::TIMTH, Some(5)));

    // So does one that comes with a query.
    rig.traffic(&ue, URR, 900, 0);
    rig.modify(&ue, |out| {
        query(out);
        group!(
            out,
            UPDATE_URR,
            ie::UrrId(URR),
            ie::VolumeThreshold(total(1000))
        );
    });
    assert_eq!(rig.traffic(&ue, URR, 999, 0), []);
}

#[test]
fn measuring_before_qos_gives_a_pair_of_reports() {
    let mut rig = Rig::new();
    let ue = rig.establish(session(Shape::Free5gc, 1));
    for round in 1..=2 {
        rig.traffic(&ue, 1, 100, 0);
        let (bytes, packets) = (30 * round, round);
        let dropped = Usage {
            uplink: Count { bytes, packets },
            ..Usage::default()
        };
        (rig.node.plane_mut().dropped).insert((ue.upf_seid, 1), dropped);
        let pair = rig.accept(|smf| smf.query_usage(&ue)).usage.into_iter();
        let pair = pair.map(|it| (it.sequence, it.before_qos, it.usage.uplink.bytes));
        let first = 2 * (round as u32 - 1);
        assert_eq!(
            Vec::from_iter(pair),
            [(first, false, 100), (first + 1, true, 130)]
        );
    }
}

#[test]
fn an_expired_quota_stops_traffic_until_the_next_grant() {
    let (mut rig, ue) = with_urr(Armed::VOLQU | Armed::QUVTI, |out| {
        out.put(ie::VolumeQuota(total(1000)))
            .put(ie::QuotaValidityTime(20))
    });
    for _ in 0..2 {
        assert_eq!(rig.wait(19), []);
        rig.traffic(&ue, URR, 10, 0);
        assert_eq!(brief(rig.wait(1)), (Reason::QUVTI, 10, 0));
        assert!(rig.is_stopped(&ue, URR));
        assert_eq!(rig.wait(50), []);
        grant(&mut rig, &ue, 1000);
    }
}

#[test]
fn rules_that_free5gc_leaves_behind_report_and_give_way() {
    let mut rig = Rig::new();
    let ue = rig.establish(session(Shape::Free5gc, 1));
    for id in 10..110 {
        let added = rig.modify(&ue, |out| {
            put_urr(out, id, Armed::default(), |out| out);
            group!(out, CREATE_QER, ie::QerId(id), ie::GateStatus(0));
            out.group(IeType::CREATE_PDR, |out| {
                out.put(ie::PdrId(9)).put(ie::FarId(1)).put(ie::QerId(id));
                out.put_all([2, id].map(ie::UrrId));
                group!(out, PDI, ie::SourceInterface(ie::interface::CORE));
            });
        });
        assert_eq!(added.usage, []);
        rig.traffic(&ue, id, 0, id.into());
        let removed = rig.modify(&ue, |out| group!(out, REMOVE_PDR, ie::PdrId(9)));
        assert_eq!(brief(vec![removed]), (Reason::TERMR, 0, id.into()));
    }
    // The latest can be named again, and the SMF may go on asking about the others.
    rig.modify(&ue, |out| {
        group!(out, UPDATE_PDR, ie::PdrId(1), ie::QerId(80), ie::UrrId(80));
        group!(out, QUERY_URR, ie::UrrId(10));
        group!(out, UPDATE_URR, ie::UrrId(11));
        group!(out, REMOVE_QER, ie::QerId(10));
    });
    let last = rig.accept(|smf| smf.delete(&ue)).usage;
    assert_eq!(Vec::from_iter(last.iter().map(|it| it.urr)), [1, 1, 2, 80]);
}
