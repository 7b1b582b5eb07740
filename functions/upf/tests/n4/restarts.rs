//! A node that is made again from its records.

use std::time::Duration;

use twinpath_pfcp::ie::{
    self, MeasurementMethod as Method, ReportingTriggers as Armed, UsageReportTrigger as Reason,
    interface,
};
use twinpath_pfcp::{Cause, IeType};
use twinpath_upf::n4::*;
use twinpath_upf::rules::Rules;
use twinpath_upf::smf::{Incoming, Shape, Smf, SmfSession};

use crate::group;
use crate::outages::{charged, cross_threshold};
use crate::rig::*;

const SECRET: [u64; 2] = [1, 2];

/// With the SEID of its SMF.
type Listed = (Seid, Option<u64>, Rules);

/// A rig whose node can be killed.
struct Mortal {
    rig: Rig,
    records: Vec<Vec<u8>>,
    born: std::time::Instant,
}

impl Mortal {
    fn new() -> Self {
        let mut rig = Rig::unassociated(|_| {});
        rig.node.resume(SECRET, None::<Vec<u8>>, rig.now).unwrap();
        rig.accept(Smf::associate);
        let (records, born) = (Vec::new(), rig.now);
        Self { rig, records, born }
    }

    fn note(&mut self) {
        let mut record = Vec::new();
        if self.rig.node.changes(&mut record) {
            self.records.push(record);
        }
    }

    /// Replaces the records by a snapshot, with `meanwhile` between its steps.
    fn compact(&mut self, mut meanwhile: impl FnMut(&mut Rig)) {
        self.note();
        self.records.clear();
        let (mut snapshot, mut record) = (SnapshotCursor::default(), Vec::new());
        while self.rig.node.snapshot(&mut snapshot, &mut record) {
            self.records.push(std::mem::take(&mut record));
            meanwhile(&mut self.rig);
            self.note();
        }
    }

    fn resume(&mut self) -> Result<(), Unfit> {
        let (settings, plane) = (self.rig.node.settings(), self.rig.node.plane());
        self.rig.node = Node::new(settings.clone(), plane.clone(), self.born, wall(0)).unwrap();
        self.rig.node.resume(SECRET, &self.records, self.rig.now)
    }

    /// Gives what the new node sends at once.
    fn restart_after(&mut self, seconds: u64) -> Vec<Incoming> {
        self.note();
        let before = self.state();
        self.rig.now += Duration::from_secs(seconds);
        self.resume().unwrap();
        assert_eq!(self.state(), before);
        self.rig.wait_silently(0)
    }

    fn state(&self) -> (Vec<PeerInfo>, Vec<Listed>) {
        self.rig.check_listing();
        let sessions = self.rig.node.sessions();
        let sessions = sessions.map(|it| (it.seid, it.smf_seid, it.rules.clone()));
        // A new process finds that out for itself.
        let reachable = true;
        let peers = self.rig.node.peers().map(|it| PeerInfo { reachable, ..it });
        (peers.collect(), sessions.collect())
    }

    /// Traffic that no process hears of.
    fn count(&mut self, session: &SmfSession, urr: u32, bytes: u64) {
        let urrs = &mut self.rig.node.plane_mut().urrs;
        urrs.get_mut(&(session.upf_seid, urr))
            .unwrap()
            .0
            .uplink
            .bytes += bytes;
    }
}

/// The UR-SEQN, trigger and uplink bytes of the only report.
#[track_caller]
fn only(messages: &[Incoming]) -> (u32, Reason, u64) {
    let reports: Vec<_> = messages.iter().flat_map(|it| &it.usage).collect();
    let [report] = reports.try_into().unwrap();
    (report.sequence, report.trigger, report.usage.uplink.bytes)
}

#[test]
fn usage_is_reported_once_whenever_the_node_dies() {
    let mut it = Mortal::new();
    let ue = it.rig.establish(SmfSession {
        threshold_bytes: 1000,
        ..session(Shape::Plain, 1)
    });
    assert_eq!(
        only(&it.rig.traffic(&ue, 1, 1001, 0)),
        (0, Reason::VOLTH, 1001)
    );
    it.count(&ue, 1, 600);
    assert_eq!(it.restart_after(1), []);
    it.count(&ue, 1, 600);
    let unanswered = it.restart_after(1);
    assert_eq!(only(&unanswered), (1, Reason::VOLTH, 1200));

    it.count(&ue, 1, 7);
    it.compact(|_| {});
    assert_eq!(it.restart_after(60), unanswered);
    it.rig.answer(unanswered.clone());
    assert_eq!(it.restart_after(1), []);
    let next = it.rig.traffic(&ue, 1, 1000, 0);
    assert_eq!(only(&next), (2, Reason::VOLTH, 1007));
    assert_eq!(next[0].sequence, (unanswered[0].sequence + 1) & 0xff_ffff);
}

#[test]
fn an_outage_of_the_smf_and_a_restart_lose_no_usage() {
    let mut it = Mortal::new();
    let all = [1, 2, 3].map(|number| it.rig.establish(charged(number)));
    for _ in 0..2 {
        all.iter().for_each(|ue| cross_threshold(&mut it.rig, ue));
        it.rig.wait_silently(100);
    }
    it.rig.node.remove(all[2].upf_seid, it.rig.now);
    it.compact(|_| {});
    let sent = it.restart_after(100);
    let reports = it.rig.answer(sent).into_iter();
    let reports = reports.map(|it| {
        (
            it.seid,
            it.usage[0].sequence,
            it.usage[0].usage.uplink.bytes,
        )
    });
    let mut reports = Vec::from_iter(reports);
    reports.sort_unstable();
    let expected = [1, 2, 3].map(|seid| [(seid, 0, 1000), (seid, 1, 1000)]);
    assert_eq!(reports, expected.as_flattened());
}

#[test]
fn what_counts_towards_a_threshold_outlives_the_node() {
    let mut it = Mortal::new();
    let ue = it.rig.establish(charged(1));
    it.count(&ue, 1, 600);
    it.rig.accept(|smf| smf.query_usage(&ue));
    it.restart_after(1);
    assert_eq!(
        only(&it.rig.traffic(&ue, 1, 400, 0)),
        (1, Reason::VOLTH, 400)
    );
}

#[test]
fn a_repeated_request_gets_the_same_answer() {
    let mut it = Mortal::new();
    let ue = it.rig.establish(session(Shape::Free5gc, 1));
    it.count(&ue, 1, 500);
    let requests = [
        it.rig.smf.establish(&session(Shape::Open5gs, 2)),
        it.rig.smf.delete(&ue),
    ];
    let ask = |rig: &mut Rig| requests.each_ref().map(|request| rig.exchange(request));
    let answers = ask(&mut it.rig);
    it.restart_after(5);
    assert_eq!(ask(&mut it.rig), answers);
    it.compact(|_| {});
    it.restart_after(5);
    assert_eq!(ask(&mut it.rig), answers);

    // The slot is used again, and the SEID is not.
    let successor = it.rig.establish(session(Shape::Plain, 3)).upf_seid;
    assert!(successor.slot() == ue.upf_seid.slot() && successor != ue.upf_seid);
    it.restart_after(6);
    assert_eq!(
        it.rig.send(&requests[1])[0].cause,
        Some(Cause::NO_SUCH_SESSION)
    );
}

#[test]
fn a_snapshot_has_what_changes_while_it_is_taken() {
    let mut it = Mortal::new();
    let mut number = 0;
    let mut establish = |rig: &mut Rig| {
        number += 1;
        rig.now += Duration::from_millis(1);
        let mut ue = session(Shape::Plain, number);
        let request = rig.smf.establish(&ue);
        rig.node.receive(rig.from, N4, &request, rig.now);
        let answer = rig.node.outgoing().next().unwrap().bytes;
        ue.established(&Incoming::read(&answer).unwrap()).unwrap();
        (ue, request)
    };
    let mut all: Vec<_> = (0..1000).map(|_| establish(&mut it.rig)).collect();
    it.compact(|rig| {
        for at in [0, all.len() / 2, all.len() - 3] {
            let (gone, _) = all.remove(at);
            rig.accept(|smf| smf.delete(&gone));
        }
        rig.accept(|smf| smf.idle(&all[0].0));
        all.push(establish(rig));
    });
    assert!(it.records.len() > 16);
    it.restart_after(0);
    for (_, request) in &all {
        it.rig.node.receive(it.rig.from, N4, request, it.rig.now);
    }
    assert_eq!(it.rig.node.counters().duplicates, all.len() as u64);

    it.rig.node.outgoing().for_each(drop);
    it.rig.accept(Smf::release);
    it.restart_after(0);
    assert_eq!(it.state(), Default::default());
}

/// Has some of all that records can hold. Gives the sessions that are left.
fn live(it: &mut Mortal) -> [SmfSession; 2] {
    let rig = &mut it.rig;
    let flow = "permit out 17 from 2001:db8::/32 5-7 to assigned".parse();
    rig.accept(|smf| smf.define("game", &[flow.unwrap()]));
    let mut first = session(Shape::Free5gc, 1);
    first.subscriber.ipv6 = "2001:db8:1::1".parse().ok();
    let [mut first, gone, second] = [first, session(Shape::Plain, 3), session(Shape::Plain, 2)]
        .map(|session| rig.establish(session));
    rig.accept(|smf| smf.delete(&gone));
    rig.accept(|smf| smf.activate(&mut first, gnb(7)));
    rig.modify(&second, |out| {
        put_pdr(out, IeType::CREATE_PDR, 9, interface::CORE, |out| {
            out.put(ie::ApplicationId(b"game"));
        });
        let (method, period) = (Method::VOLUM | Method::DURAT, ie::MeasurementPeriod(10));
        let (at_once, quota) = (ie::MeasurementInformation::ISTM, ie::TimeQuota(100));
        group!(
            out,
            CREATE_URR,
            ie::UrrId(9),
            method,
            Armed::PERIO,
            period,
            at_once,
            quota
        );
    });
    assert_eq!(rig.wait_silently(10).len(), 1);
    [first, second]
}

/// `records_v1` is what `live` left in the first release, as lines of hexadecimal.
#[test]
fn records_of_version_1_make_the_same_node() {
    let mut it = Mortal::new();
    let [_, second] = live(&mut it);
    it.note();
    let byte = |pair| u8::from_str_radix(std::str::from_utf8(pair).unwrap(), 16).unwrap();
    let lines = include_str!("records_v1").lines();
    it.records = (lines.map(|line| line.as_bytes().chunks(2).map(byte).collect())).collect();

    let repeated = it.restart_after(2);
    assert_eq!(only(&repeated), (0, Reason::PERIO, 0));
    it.rig.answer(repeated);
    // The cache's hash is part of the format: this is the SMF's first request again.
    let first = Smf::new(it.rig.from.ip(), N3, wall(0)).associate();
    it.rig.exchange(&first);
    assert_eq!(it.rig.node.counters().duplicates, 1);
    // The period keeps its phase, time has run meanwhile, and the application is known.
    assert_eq!(it.rig.wait(7), []);
    assert_eq!(it.rig.wait(1)[0].usage[0].duration, Some(10));
    let before = it.rig.rules(&second);
    it.rig.modify(&second, |_| {});
    assert_eq!(it.rig.rules(&second), before);

    // Records of the present version may follow, or replace them.
    it.restart_after(0);
    it.compact(|_| {});
    it.restart_after(0);

    it.records[0].pop();
    it.records.truncate(1);
    assert_eq!(it.resume(), Err(Unfit::Damaged));
}
