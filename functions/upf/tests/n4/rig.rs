//! A node, an SMF and a clock. When a test ends, tshark reads all that the node sent.

use std::collections::BTreeSet;
use std::io::Write;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use twinpath_lab::require_program;
use twinpath_pfcp::ie::{self, ApplyAction};
use twinpath_pfcp::{Builder, Cause, IeType};
use twinpath_upf::n4::*;
use twinpath_upf::rules::{Pdr, Rules, Subscriber, Tunnel};
use twinpath_upf::smf::{Incoming, Shape, Smf, SmfSession};

use crate::plane::Recorder;

pub const N4: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1));
pub const N3: IpAddr = IpAddr::V4(Ipv4Addr::new(198, 51, 100, 1));

/// A time of day, some seconds into the test.
pub fn wall(seconds: u64) -> SystemTime {
    UNIX_EPOCH + Duration::from_secs(1_700_000_000 + seconds)
}

pub fn gnb(teid: u32) -> Tunnel {
    Tunnel {
        address: [198, 51, 100, 2].into(),
        teid,
    }
}

pub fn session(shape: Shape, number: u32) -> SmfSession {
    let ipv4 = Some(Ipv4Addr::from_bits(0xc612_0000 + number));
    SmfSession::new(shape, number, Subscriber { ipv4, ipv6: None })
}

pub fn pdr(rules: &Rules, id: u16) -> &Pdr {
    rules.pdrs.iter().find(|pdr| pdr.id == id).unwrap()
}

/// Adds a grouped IE of plain ones.
#[macro_export]
macro_rules! group {
    ($out:expr, $kind:ident $(, $ie:expr)*) => {{
        $out.group(twinpath_pfcp::IeType::$kind, |out| { $(out.put($ie);)* });
    }};
}

/// A PDR with precedence 10 that uses FAR 1.
pub fn put_pdr(
    out: &mut Builder,
    kind: IeType,
    id: u16,
    source: u8,
    pdi: impl FnOnce(&mut Builder),
) {
    out.group(kind, |out| {
        out.put(ie::PdrId(id))
            .put(ie::Precedence(10))
            .put(ie::FarId(1));
        out.group(IeType::PDI, |out| pdi(out.put(ie::SourceInterface(source))));
    });
}

pub fn put_dropping_far(out: &mut Builder, id: u32) {
    group!(out, CREATE_FAR, ie::FarId(id), ApplyAction::DROP);
}

pub struct Rig {
    pub node: Node<Recorder>,
    pub smf: Smf,
    pub from: SocketAddr,
    pub now: Instant,
    seen: BTreeSet<Vec<u8>>,
}

impl Rig {
    pub fn new() -> Self {
        Self::with(|_| {})
    }

    pub fn with(change: impl FnOnce(&mut Settings)) -> Self {
        let mut rig = Self::unassociated(change);
        rig.accept(Smf::associate);
        rig
    }

    pub fn unassociated(change: impl FnOnce(&mut Settings)) -> Self {
        let mut settings = Settings {
            n4: vec![N4],
            n3: N3.into(),
            recovery: wall(0),
            heartbeat: None,
            ..Settings::default()
        };
        change(&mut settings);
        let now = Instant::now();
        let from = SocketAddr::from(([192, 0, 2, 2], 8805));
        Self {
            node: Node::new(settings, Recorder::default(), now, wall(0)).unwrap(),
            smf: Smf::new(from.ip(), N3, wall(0)),
            from,
            now,
            seen: BTreeSet::new(),
        }
    }

    /// From now on, speak as an SMF on that host, which started at that second.
    pub fn become_smf(&mut self, host: u8, started: u64) {
        self.from = ([192, 0, 2, host], 8805).into();
        self.smf = Smf::new(self.from.ip(), N3, wall(started));
    }

    fn sent(&mut self) -> Vec<Vec<u8>> {
        assert_eq!(self.node.plane().unsettled, None);
        let sent: Vec<_> = self.node.outgoing().collect();
        assert!(sent.iter().all(|it| (it.from, it.to) == (N4, self.from)));
        self.seen.extend(sent.iter().map(|it| it.bytes.clone()));
        sent.into_iter().map(|it| it.bytes).collect()
    }

    fn read_sent(&mut self) -> Vec<Incoming> {
        self.sent()
            .iter()
            .map(|bytes| Incoming::read(bytes).unwrap())
            .collect()
    }

    pub fn exchange(&mut self, datagram: &[u8]) -> Vec<Vec<u8>> {
        self.node.receive(self.from, N4, datagram, self.now);
        self.sent()
    }

    pub fn send(&mut self, datagram: &[u8]) -> Vec<Incoming> {
        self.node.receive(self.from, N4, datagram, self.now);
        self.read_sent()
    }

    #[track_caller]
    pub fn ask(&mut self, request: impl FnOnce(&mut Smf) -> Vec<u8>) -> Incoming {
        let request = request(&mut self.smf);
        let [response] = self.send(&request).try_into().unwrap();
        assert_eq!(response.kind.0, request[1] + 1);
        if response.cause == Some(Cause::ACCEPTED) {
            self.seen.insert(request);
        }
        response
    }

    #[track_caller]
    pub fn accept(&mut self, request: impl FnOnce(&mut Smf) -> Vec<u8>) -> Incoming {
        let response = self.ask(request);
        assert_eq!(
            response.cause,
            Some(Cause::ACCEPTED),
            "{:?}",
            self.node.counters().last_refusal
        );
        response
    }

    /// Also checks that nothing changed.
    #[track_caller]
    pub fn refuse(&mut self, cause: u8, request: impl FnOnce(&mut Smf) -> Vec<u8>) -> Incoming {
        let before = self.node.plane().clone();
        let response = self.ask(request);
        assert_eq!(
            response.cause,
            Some(Cause(cause)),
            "{:?}",
            self.node.counters().last_refusal
        );
        assert_eq!(*self.node.plane(), before);
        self.check_listing();
        response
    }

    #[track_caller]
    pub fn check_listing(&self) {
        let listed = self.node.sessions().map(|it| (it.seid, it.rules.clone()));
        assert_eq!(self.node.plane().sessions, listed.collect());
    }

    #[track_caller]
    pub fn establish(&mut self, mut session: SmfSession) -> SmfSession {
        let response = self.accept(|smf| smf.establish(&session));
        assert_eq!(response.seid, u64::from(session.number));
        session.established(&response).unwrap();
        session
    }

    #[track_caller]
    pub fn modify(&mut self, session: &SmfSession, fill: impl FnOnce(&mut Builder)) -> Incoming {
        self.accept(|smf| smf.modify(session, fill))
    }

    pub fn rules(&self, session: &SmfSession) -> Rules {
        self.check_listing();
        self.node.session(session.upf_seid).unwrap().rules.clone()
    }

    /// Answers the node's requests, and those that follow from the answers. Returns them all.
    pub fn answer(&mut self, mut requests: Vec<Incoming>) -> Vec<Incoming> {
        let mut done = 0;
        while let Some(request) = requests.get(done) {
            let answer = self
                .smf
                .answer(request, Some(&session(Shape::Plain, 1)))
                .unwrap();
            requests.extend(self.send(&answer));
            done += 1;
        }
        requests
    }

    pub fn event(&mut self, event: Event) -> Vec<Incoming> {
        self.node.event(event, self.now);
        let requests = self.read_sent();
        self.answer(requests)
    }

    /// Ticks at each deadline and at no other time. Answers nothing.
    pub fn wait_silently(&mut self, seconds: u64) -> Vec<Incoming> {
        let end = self.now + Duration::from_secs(seconds);
        for ticks in 0.. {
            assert!(ticks < 1000, "the deadline does not move on");
            let Some(deadline) = self.node.deadline().filter(|&at| at <= end) else {
                break;
            };
            self.now = self.now.max(deadline);
            self.node.tick(self.now);
        }
        self.now = end;
        self.read_sent()
    }

    pub fn wait(&mut self, seconds: u64) -> Vec<Incoming> {
        let mut all = Vec::new();
        for _ in 0..seconds {
            let requests = self.wait_silently(1);
            all.extend(self.answer(requests));
        }
        all
    }

    pub fn is_stopped(&self, session: &SmfSession, urr: u32) -> bool {
        let (usage, watch) = self.node.plane().urrs[&(session.upf_seid, urr)];
        watch.stop.reached(&usage)
    }

    /// A packet of each size that is not 0 meets one URR.
    pub fn traffic(
        &mut self,
        session: &SmfSession,
        urr: u32,
        uplink: u64,
        downlink: u64,
    ) -> Vec<Incoming> {
        assert!(!self.is_stopped(session, urr));
        let (usage, watch) = self
            .node
            .plane_mut()
            .urrs
            .get_mut(&(session.upf_seid, urr))
            .unwrap();
        for (count, bytes) in [(&mut usage.uplink, uplink), (&mut usage.downlink, downlink)] {
            count.bytes += bytes;
            count.packets += u64::from(bytes != 0);
        }
        if watch.report.reached(usage) {
            self.event(Event::Usage(session.upf_seid))
        } else {
            Vec::new()
        }
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        if !std::thread::panicking() && !self.seen.is_empty() {
            dissect(&self.seen);
        }
    }
}

/// One line for each packet that passes the filter.
pub fn tshark(program: &Path, capture: &Path, filter: &str, field: &str) -> Vec<String> {
    let mut command = Command::new(program);
    command
        .arg("-nr")
        .arg(capture)
        .args(["-Y", filter, "-Tfields", "-e", field]);
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8_lossy(&output.stdout)
        .lines()
        .map(String::from)
        .collect()
}

fn dissect(datagrams: &BTreeSet<Vec<u8>>) {
    const RAW_IPV4: u32 = 228;
    let program = require_program!("tshark");
    let mut pcap = [0xa1b2_c3d4, 0x0002_0004, 0, 0, 1 << 17, RAW_IPV4]
        .map(u32::to_be_bytes)
        .concat();
    for payload in datagrams {
        let length = payload.len() as u32 + 28;
        let record = [0, 0, length, length];
        let ip = [
            0x4500_0000 | length,
            0,
            0x4011_0000,
            0xc000_0201,
            0xc000_0202,
        ];
        let udp = [(8805 << 16) | 8805, (length - 20) << 16];
        pcap.extend(
            record
                .into_iter()
                .chain(ip)
                .chain(udp)
                .flat_map(u32::to_be_bytes),
        );
        pcap.extend(payload);
    }
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(&pcap).unwrap();
    let sound = "pfcp && !_ws.malformed && !_ws.expert";
    let sound: BTreeSet<_> = tshark(&program, file.path(), sound, "frame.number")
        .into_iter()
        .collect();
    for (payload, number) in datagrams.iter().zip(1..) {
        assert!(
            sound.contains(&format!("{number}")),
            "tshark objects to {payload:02x?}"
        );
    }
}
