//! Plays what SMFs and base stations sent in captures of real cores, and compares what the UPF
//! says with what the captured one said.
//!
//! The captures lack the data network's side. A packet comes from there whenever the captured UPF
//! shows that it had one. Some lack the bulk traffic too, so thresholds are never reached.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::process::Command;
use std::time::{Duration, Instant, SystemTime};

use etherparse::{SlicedPacket, TransportSlice};
use twinpath_datapath::{Dataplane, Memory};
use twinpath_lab::{require_program, require_shared};
use twinpath_pfcp::ie::{RecoveryTimeStamp, UsageReportTrigger};
use twinpath_pfcp::{Builder, Cause, Message, MessageType as Kind, PORT};
use twinpath_upf::n4::{self, Node, Seid};
use twinpath_upf::plane::{Plane, Settings};
use twinpath_upf::rules::{Endpoint, Filter, Tunnel};
use twinpath_upf::smf::Incoming;

use crate::build::*;
use crate::captures::{addresses, frames};
use crate::rig::{Fate, MS, SLOW_WORKER, Sent, settings, tunnel};

/// The N4 and N3 addresses of a captured UPF.
type Addresses = (IpAddr, IpAddr);

const UPF: Addresses = (v4(127, 0, 0, 7), v4(10, 200, 0, 1));
const SGW_U: Addresses = (v4(127, 0, 0, 6), v4(10, 200, 0, 6));
const FREE5GC_UPF: Addresses = (v4(127, 0, 0, 8), UPF.1);

struct Datagram {
    time: Duration,
    from: SocketAddr,
    to: SocketAddr,
    bytes: Vec<u8>,
}

/// What a UPF has said. Sessions go by the SMF's SEID.
#[derive(Default)]
struct Transcript {
    answers: Vec<Answer>,
    pagings: Vec<(u64, (u16, Option<u8>))>,
    errors: Vec<(u64, Tunnel)>,
    end_markers: Vec<(Tunnel, Option<u8>)>,
}

#[derive(Debug, PartialEq)]
struct Answer {
    to: (Kind, u32, u64),
    cause: Option<Cause>,
    created_pdrs: Vec<u16>,
    /// Of a deletion: the URR, the trigger, and the bytes each way if they can be compared.
    usage: Vec<(u32, UsageReportTrigger, Option<[u64; 2]>)>,
}

fn qfi(gtpu: &Gtpu) -> Option<u8> {
    let container = gtpu.extensions.iter().find(|(kind, _)| *kind == 0x85);
    container.map(|(_, content)| content[1] & 0x3f)
}

impl Transcript {
    fn note_answer(&mut self, it: &Incoming, with_bytes: bool) {
        let is_deletion = it.kind == Kind::SESSION_DELETION_RESPONSE;
        let usage = it.usage.iter().filter(|it| is_deletion && !it.before_qos);
        // Open5GS writes the volume of a message's last report into all of them.
        let last = it.usage.last().map(|it| it.urr).filter(|_| with_bytes);
        let usage = usage.map(|it| {
            let bytes = [it.usage.uplink.bytes, it.usage.downlink.bytes];
            (it.urr, it.trigger, (last == Some(it.urr)).then_some(bytes))
        });
        self.answers.push(Answer {
            to: (it.kind, it.sequence, it.seid),
            cause: it.cause,
            created_pdrs: it.created.iter().map(|it| it.0).collect(),
            usage: usage.collect(),
        });
    }

    fn note_report(&mut self, it: &Incoming) {
        (self.pagings).extend(it.downlink_data.map(|data| (it.seid, data)));
        (self.errors).extend(it.error_indication.map(|tunnel| (it.seid, tunnel)));
    }

    fn note_gtpu(&mut self, peer: IpAddr, gtpu: &Gtpu) {
        if gtpu.kind == 254 {
            self.end_markers.push((tunnel(peer, gtpu.teid), qfi(gtpu)));
        }
    }
}

struct Player {
    dataplane: Dataplane,
    addresses: Addresses,
    node: Node<Plane>,
    wire: Sent,
    start: Instant,
    time: Duration,
    /// The captured UPF's.
    stamp: Option<RecoveryTimeStamp>,
    /// Ours, by the SMF's SEID and by the captured UPF's TEID.
    seids: HashMap<u64, Seid>,
    teids: HashMap<u32, u32>,
    /// The sessions that have had a packet which is in no capture.
    called: HashSet<u64>,
    has_all_traffic: bool,
    /// Ours, that the captured UPF has yet to send.
    pdus: Vec<(IpAddr, Gtpu)>,
    ours: Transcript,
    theirs: Transcript,
}

fn node(dataplane: &Dataplane, (n4, n3): Addresses, now: Instant) -> Node<Plane> {
    let for_plane = Settings {
        n3: vec![n3],
        n4: vec![n4],
        ..settings()
    };
    let for_node = n4::Settings {
        n3: n3.into(),
        n4: vec![n4],
        heartbeat: None,
        ..n4::Settings::default()
    };
    let plane = Plane::new(dataplane, &for_plane, Some(SLOW_WORKER)).unwrap();
    Node::new(for_node, plane, now, SystemTime::now()).unwrap()
}

impl Player {
    fn new(addresses: Addresses, has_all_traffic: bool) -> Self {
        let dataplane = Dataplane::repeatable(Memory::Private, 1, SLOW_WORKER + 1).unwrap();
        let start = Instant::now();
        Self {
            node: node(&dataplane, addresses, start),
            dataplane,
            addresses,
            wire: Sent::default(),
            start,
            time: Duration::ZERO,
            stamp: None,
            seids: HashMap::new(),
            teids: HashMap::new(),
            called: HashSet::new(),
            has_all_traffic,
            pdus: Vec::new(),
            ours: Transcript::default(),
            theirs: Transcript::default(),
        }
    }

    fn now_ns(&self) -> u64 {
        1000 * MS + self.time.as_nanos() as u64
    }

    /// Lets the UPF finish, and accepts its reports. Gives its answer, if there is one.
    fn settle(&mut self) -> Option<Incoming> {
        let (now, now_ns, mut answer) = (self.start + self.time, self.now_ns(), None);
        self.node.tick(now);
        self.node.plane_mut().poll(now_ns, &mut self.wire);
        while let Some(event) = self.node.plane_mut().next_event() {
            self.node.event(event, now);
        }
        for sent in Vec::from_iter(self.node.outgoing()) {
            let message = Incoming::read(&sent.bytes).unwrap();
            if message.kind == Kind::SESSION_REPORT_REQUEST {
                self.ours.note_report(&message);
                let mut reply = Builder::new(message.kind.response(), Some(0), message.sequence);
                reply.put(Cause::ACCEPTED);
                self.node.receive(sent.to, sent.from, &reply.finish(), now);
            } else {
                answer = Some(message);
            }
        }
        for fate in self.wire.all.drain(..) {
            if let Fate::Tunnel(sent) = fate {
                self.ours.note_gtpu(sent.peer.ip(), &sent.gtpu);
                self.pdus.push((sent.peer.ip(), sent.gtpu));
            }
        }
        answer
    }

    /// `answer` is the captured UPF's, if the capture has it.
    fn request(&mut self, request: &Datagram, answer: Option<&[u8]>) {
        let stamp = answer.and_then(|it| Message::parse(it).ok()?.0.ies().ok()?.get().ok()?);
        if stamp.is_some_and(|new| self.stamp.replace(new).is_some_and(|old| old != new)) {
            self.node = node(&self.dataplane, self.addresses, self.start + self.time);
            self.teids.clear();
        }
        let theirs = answer.map(|it| Incoming::read(it).unwrap());
        let mut bytes = request.bytes.clone();
        if let (52 | 54, Some(theirs)) = (bytes[1], &theirs) {
            bytes[4..12].copy_from_slice(&self.seids[&theirs.seid].0.to_be_bytes());
        }
        (self.node).receive(
            request.from,
            self.addresses.0,
            &bytes,
            self.start + self.time,
        );
        let ours = self.settle().expect("an answer");
        if let Some(seid) = ours.upf_seid {
            self.seids.insert(ours.seid, seid);
        }
        let Some(theirs) = theirs else {
            assert!(
                ours.cause.is_none_or(|it| it == Cause::ACCEPTED),
                "{ours:?}"
            );
            return;
        };
        let teids = theirs.created.iter().zip(&ours.created);
        (self.teids).extend(teids.map(|(theirs, ours)| (theirs.1.teid, ours.1.teid)));
        let with_bytes = self.has_all_traffic && !self.called.contains(&ours.seid);
        self.ours.note_answer(&ours, with_bytes);
        self.theirs.note_answer(&theirs, with_bytes);
    }

    fn take_gtpu(&mut self, datagram: &Datagram) {
        let mut gtpu = Gtpu::parse(&datagram.bytes);
        gtpu.teid = self.teids.get(&gtpu.teid).copied().unwrap_or(gtpu.teid);
        let (now_ns, local) = (self.now_ns(), (self.addresses.1, None));
        let plane = self.node.plane_mut();
        plane.receive(now_ns, local, datagram.from, &gtpu.bytes(), &mut self.wire);
        self.settle();
    }

    fn take_from_network(&mut self, packet: &[u8]) {
        let now_ns = self.now_ns();
        (self.node.plane_mut()).receive_plain(now_ns, None, packet, &mut self.wire);
        self.settle();
    }

    /// Makes up the packet that the captured UPF reports, unless that came in a tunnel.
    fn follow_report(&mut self, datagram: &Datagram) {
        let report = Incoming::read(&datagram.bytes).unwrap();
        self.theirs.note_report(&report);
        let is_news = self.theirs.pagings.len() > self.ours.pagings.len();
        let Some((id, _)) = report.downlink_data.filter(|_| is_news) else {
            return;
        };
        let rules = self.node.session(self.seids[&report.seid]).unwrap().rules;
        let filters = &rules.pdrs.iter().find(|it| it.id == id).unwrap().filters;
        let filter = filters.as_ref().map_or(Filter::default(), |all| all[0]);
        let end = |end: Endpoint, any| {
            let address = end.prefix.map_or(any, |it| it.addr());
            (address, end.ports.map_or(9, |it| it.first))
        };
        let ue = rules.subscriber.addresses().next().unwrap();
        let packet = udp(end(filter.source, SERVER), end(filter.destination, ue), &[]);
        let protocol = filter.protocol.unwrap_or(17).into();
        self.called.insert(report.seid);
        self.take_from_network(&edit(&packet, |ip| ip.protocol = protocol));
    }

    /// We must send the same G-PDU, at the latest once its payload has come from the network.
    fn follow_gtpu(&mut self, datagram: &Datagram) {
        let (peer, theirs) = (datagram.to.ip(), Gtpu::parse(&datagram.bytes));
        self.theirs.note_gtpu(peer, &theirs);
        if theirs.kind != 255 {
            return;
        }
        // Open5GS leaves the container off a router advertisement.
        let find = |pdus: &[(IpAddr, Gtpu)]| {
            pdus.iter().position(|(to, ours)| {
                (*to, ours.teid, &ours.payload) == (peer, theirs.teid, &theirs.payload)
                    && qfi(&theirs).is_none_or(|it| qfi(ours) == Some(it))
            })
        };
        if find(&self.pdus).is_none() {
            self.take_from_network(&theirs.payload);
        }
        let (_, destination) = addresses(&SlicedPacket::from_ip(&theirs.payload).unwrap());
        match find(&self.pdus) {
            Some(at) => _ = self.pdus.remove(at),
            // It is behind a framed route, which we do not announce.
            None if destination == v4(10, 77, 0, 5) => {}
            None => panic!("{theirs:02x?} for {peer} is missing at {:?}", self.time),
        }
    }

    fn play(&mut self, capture: &[Datagram]) {
        let (n4, n3) = self.addresses;
        let is_report = |it: &Datagram| (it.from, it.bytes[1]) == ((n4, PORT).into(), 56);
        let mut followed = HashSet::new();
        for (at, it) in capture.iter().enumerate() {
            self.time = self.time.max(it.time - capture[0].time);
            let (is_pfcp, kind) = (it.to.port() == PORT, Kind(it.bytes[1]));
            if is_pfcp && it.to.ip() == n4 && matches!(kind.0, 1 | 5 | 50 | 52 | 54) {
                let sequence = |bytes| Message::parse(bytes).unwrap().0.sequence;
                let answer = (at..capture.len()).find(|&later| {
                    let Datagram { from, bytes, .. } = &capture[later];
                    (*from, bytes[1]) == (it.to, kind.response().0)
                        && sequence(bytes) == sequence(&it.bytes)
                });
                // A report about its session has crossed the request, and so came first.
                for later in at..answer.filter(|_| kind.0 == 52).unwrap_or(at) {
                    let seid = |at: usize| &capture[at].bytes[4..12];
                    if is_report(&capture[later])
                        && answer.map(seid) == Some(seid(later))
                        && followed.insert(later)
                    {
                        self.follow_report(&capture[later]);
                    }
                }
                self.request(it, answer.map(|at| &*capture[at].bytes));
            } else if is_report(it) && followed.insert(at) {
                self.follow_report(it);
            } else if !is_pfcp && it.to.ip() == n3 {
                self.take_gtpu(it);
            } else if !is_pfcp && it.from.ip() == n3 {
                self.follow_gtpu(it);
            }
        }
        self.time += Duration::from_secs(1);
        self.settle();
    }
}

/// Plays a capture against each of its UPFs. `amend` corrects what the captured one said.
fn check(name: &str, upfs: &[Addresses], has_all_traffic: bool, amend: fn(&mut Transcript)) {
    let path = require_shared!(&format!("captures/cores/{name}.pcap.gz"));
    let mut gzip = Command::new(require_program!("gzip"));
    let file = gzip.arg("-dc").arg(path).output().unwrap().stdout;
    let capture = Vec::from_iter(frames(&file).into_iter().map(|(time, frame)| {
        let sliced = SlicedPacket::from_ethernet(&frame).unwrap();
        let (from, to) = addresses(&sliced);
        let Some(TransportSlice::Udp(udp)) = sliced.transport else {
            panic!("not UDP: {frame:02x?}");
        };
        Datagram {
            time,
            from: (from, udp.source_port()).into(),
            to: (to, udp.destination_port()).into(),
            bytes: udp.payload().into(),
        }
    }));
    for &upf in upfs {
        let mut player = Player::new(upf, has_all_traffic);
        player.play(&capture);
        let (ours, mut theirs) = (player.ours, player.theirs);
        amend(&mut theirs);
        assert!(theirs.answers.len() > 20);
        for (ours, theirs) in ours.answers.iter().zip(&theirs.answers) {
            assert_eq!(ours, theirs);
        }
        assert_eq!(ours.pagings, theirs.pagings);
        assert_eq!(ours.errors, theirs.errors);
        assert_eq!(ours.end_markers, theirs.end_markers);
    }
}

#[test]
fn open5gs_attach() {
    check("open5gs-attach", &[UPF, SGW_U], true, |_| {});
}

#[test]
fn open5gs_handover() {
    check("open5gs-handover", &[UPF, SGW_U], true, |_| {});
}

#[test]
fn open5gs_registration() {
    check("open5gs-registration", &[UPF], true, |_| {});
}

#[test]
fn open5gs_slice() {
    check("open5gs-slice", &[UPF], true, |_| {});
}

#[test]
fn open5gs_vonr() {
    check("open5gs-vonr", &[UPF], true, |_| {});
}

#[test]
fn open5gs_handsets() {
    check("open5gs-handsets", &[UPF], false, |_| {});
}

#[test]
fn open5gs_outages() {
    check("open5gs-outages", &[UPF], false, |_| {});
}

/// The captured UPF is an earlier twinpath, which refused a rule and marked no end marker.
#[test]
fn free5gc() {
    check("free5gc", &[FREE5GC_UPF], false, |theirs| {
        let mut causes = theirs.answers.iter_mut().map(|it| &mut it.cause);
        let refusal = causes.find(|it| **it == Some(Cause::RULE_FAILURE));
        *refusal.unwrap() = Some(Cause::ACCEPTED);
        (theirs.end_markers.iter_mut()).for_each(|it| it.1 = Some(1));
    });
}
