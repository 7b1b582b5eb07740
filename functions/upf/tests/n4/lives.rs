//! Sessions from establishment to deletion, as each SMF runs them.

use twinpath_lab::{require_program, require_shared};
use twinpath_pfcp::ie::{self, ApplyAction, FTeid, ModificationFlags, interface};
use twinpath_pfcp::{Builder, Cause, IeType, MessageType};
use twinpath_upf::n4::{Event, Seid};
use twinpath_upf::rules::{Action, Interface, Tunnel};
use twinpath_upf::smf::{Shape, SmfSession};

use crate::group;
use crate::rig::*;

pub fn choose(id: Option<u8>) -> FTeid {
    FTeid::Choose {
        ipv4: true,
        ipv6: true,
        id,
    }
}

fn header(tunnel: Tunnel) -> ie::OuterHeaderCreation {
    ie::OuterHeaderCreation::GtpU {
        teid: tunnel.teid,
        addresses: tunnel.address.into(),
    }
}

pub fn forward(out: &mut Builder, far: u32, destination: u8, tunnel: Tunnel) {
    out.group(IeType::UPDATE_FAR, |out| {
        out.put(ie::FarId(far)).put(ApplyAction::FORW);
        let destination = ie::DestinationInterface(destination);
        group!(
            out,
            UPDATE_FORWARDING_PARAMETERS,
            destination,
            header(tunnel),
            ModificationFlags::SNDEM
        );
    });
}

fn live(shape: Shape) {
    let mut rig = Rig::new();
    let mut ue = session(shape, 7);
    (ue.uplink_kbps, ue.downlink_kbps) = (1000, 2000);
    let mut ue = rig.establish(ue);
    let seid = ue.upf_seid;
    let rules = rig.rules(&ue);
    let id = rules.pdrs.iter().find(|pdr| pdr.teid.is_none()).unwrap().id;
    let far = |rig: &Rig, ue: &SmfSession| {
        let rules = rig.rules(ue);
        *rules.far(pdr(&rules, id))
    };
    let (downlink, uplink) = (pdr(&rules, id), pdr(&rules, id + 1));
    assert_eq!(rules.subscriber, ue.subscriber);
    assert_eq!(
        (uplink.teid, uplink.source),
        (Some(ue.uplink_teid), Interface::Access)
    );
    assert!(uplink.remove_tunnel && downlink.ipv4 && !rules.far(uplink).buffers());
    assert!(far(&rig, &ue).buffers());
    let qfi = (shape != Shape::Open5gs4g).then_some(1);
    assert_eq!(rules.marking(downlink).map(|it| it.qfi), qfi);
    let ambr = rules.qers[usize::from(*uplink.qers.last().unwrap())];
    assert_eq!((ambr.uplink_kbps, ambr.downlink_kbps), (1000, 2000));

    rig.accept(|smf| smf.activate(&mut ue, gnb(100)));
    assert_eq!(far(&rig, &ue).tunnel, Some(gnb(100)));
    assert!(!far(&rig, &ue).buffers());
    assert_eq!(rig.rules(&ue).pdrs, rules.pdrs);

    let data = Event::DownlinkData { seid, pdr: id, qfi };
    for teid in [101, 102] {
        assert_eq!(rig.event(data), []);
        rig.accept(|smf| smf.idle(&ue));
        let [report] = rig.event(data).try_into().unwrap();
        assert_eq!((report.seid, report.downlink_data), (7, Some((id, qfi))));
        rig.accept(|smf| smf.query_usage(&ue));
        assert_eq!(rig.event(data), []);
        rig.accept(|smf| smf.activate(&mut ue, gnb(teid)));
    }

    rig.accept(|smf| smf.hand_over(&mut ue, gnb(200)));
    rig.accept(|smf| smf.hand_over(&mut ue, gnb(200)));
    assert_eq!(rig.node.plane().end_markers, [(gnb(102), qfi)]);

    assert_eq!(rig.event(Event::ErrorIndication(gnb(102))), []);
    for _ in 0..2 {
        let [report] = rig
            .event(Event::ErrorIndication(gnb(200)))
            .try_into()
            .unwrap();
        assert_eq!(report.error_indication, Some(gnb(200)));
        assert_eq!(rig.event(Event::ErrorIndication(gnb(200))), []);
        rig.wait(3);
    }

    rig.traffic(&ue, 1, 300, 400);
    let last = rig.accept(|smf| smf.delete(&ue));
    let reports = last.usage.iter().filter(|it| !it.before_qos);
    assert_eq!((last.seid, reports.count()), (7, rules.urrs.len()));
    assert_eq!(last.usage[0].trigger, ie::UsageReportTrigger::TERMR);
    let usage = last.usage[0].usage;
    assert_eq!((usage.uplink.bytes, usage.downlink.bytes), (300, 400));
    assert!(rig.node.plane().sessions.is_empty() && rig.node.plane().urrs.is_empty());

    // Its address, TEID and slot are free again; its SEID is not.
    let again = rig.establish(session(shape, 7));
    assert_eq!(again.upf_seid.slot(), seid.slot());
    assert_eq!(rig.refuse(65, |smf| smf.delete(&ue)).seid, 0);
    assert_eq!(rig.event(Event::ErrorIndication(gnb(200))), []);
}

#[test]
fn open5gs() {
    live(Shape::Open5gs);
}

#[test]
fn open5gs_over_sxb() {
    live(Shape::Open5gs4g);
}

#[test]
fn free5gc() {
    live(Shape::Free5gc);
}

#[test]
fn open5gs_router_solicitations() {
    let mut rig = Rig::new();
    let mut ue = session(Shape::Open5gs, 1);
    ue.subscriber.ipv6 = "2001:db8:0:1::1".parse().ok();
    let response = rig.accept(|smf| smf.establish(&ue));
    ue.established(&response).unwrap();
    let [(2, uplink), (3, from_smf), (4, solicitations)] = response.created[..] else {
        panic!("{response:?}");
    };
    assert!(uplink == solicitations && uplink != from_smf && uplink.address == N3);

    let rules = rig.rules(&ue);
    assert_eq!(rules.subscriber, ue.subscriber);
    assert_eq!(
        Vec::from_iter(rules.pdrs.iter().map(|pdr| pdr.id)),
        [3, 4, 1, 2]
    );
    assert_eq!(Vec::from_iter(rules.teids()), [from_smf.teid, uplink.teid]);
    let filter = pdr(&rules, 4).filters.as_ref().unwrap()[0];
    assert_eq!((filter.protocol, filter.source.prefix), (Some(58), None));
    assert_eq!(filter.destination.prefix, "ff02::2/128".parse().ok());
    assert_eq!(
        rules.far(pdr(&rules, 4)).destination,
        Interface::ControlPlane
    );
    assert_eq!(rules.marking(pdr(&rules, 4)), None);
    assert_eq!(rules.marking(pdr(&rules, 3)).unwrap().qfi, 1);

    let listed = serde_json::to_value(rig.node.session(ue.upf_seid)).unwrap();
    assert_eq!(listed["smf"], "192.0.2.2:8805");
    assert_eq!(
        listed["pdrs"][1]["filters"][0]["destination"]["prefix"],
        "ff02::2/128"
    );
}

#[test]
fn open5gs_dedicated_flow() {
    let mut rig = Rig::new();
    let mut ue = rig.establish(session(Shape::Open5gs, 1));
    rig.accept(|smf| smf.activate(&mut ue, gnb(100)));
    let before = rig.rules(&ue);
    let filter = |text: &str| ie::SdfFilter {
        flow: text.parse().ok(),
        id: Some(1),
        ..Default::default()
    };
    let created = rig.modify(&ue, |out| {
        out.group(IeType::CREATE_PDR, |out| {
            out.put(ie::PdrId(6))
                .put(ie::Precedence(1))
                .put(ie::FarId(5))
                .put(ie::QerId(2));
            group!(
                out,
                PDI,
                ie::SourceInterface(interface::ACCESS),
                choose(Some(5)),
                ie::Qfi(2),
                filter("")
            );
        });
        out.group(IeType::CREATE_PDR, |out| {
            out.put(ie::PdrId(5))
                .put(ie::Precedence(1))
                .put(ie::FarId(4))
                .put(ie::QerId(2));
            let filter = filter("permit out 17 from 203.0.113.1 5060 to assigned");
            group!(out, PDI, ie::SourceInterface(interface::CORE), filter);
        });
        group!(
            out,
            CREATE_FAR,
            ie::FarId(4),
            ApplyAction::BUFF | ApplyAction::NOCP,
            ie::BarId(1)
        );
        group!(out, CREATE_FAR, ie::FarId(5), ApplyAction::FORW);
        group!(
            out,
            CREATE_QER,
            ie::QerId(2),
            ie::GateStatus::UPLINK_CLOSED,
            ie::Qfi(2)
        );
    });
    assert_eq!(
        created.created,
        [(
            6,
            Tunnel {
                address: N3,
                teid: ue.uplink_teid
            }
        )]
    );
    assert!(!rig.rules(&ue).qers[1].uplink_open && rig.rules(&ue).qers[1].downlink_open);

    // The uplink follows a change to the filter that it names, and keeps the rest of its PDI.
    rig.modify(&ue, |out| {
        out.group(IeType::UPDATE_PDR, |out| {
            let filter = filter("permit out 17 from 203.0.113.1 5061 to assigned");
            group!(
                out.put(ie::PdrId(5)),
                PDI,
                ie::SourceInterface(interface::CORE),
                filter
            );
        });
        out.group(IeType::UPDATE_PDR, |out| {
            group!(
                out.put(ie::PdrId(6)),
                PDI,
                ie::SourceInterface(interface::ACCESS),
                filter("")
            );
        });
        forward(out, 4, interface::ACCESS, gnb(100));
    });
    let rules = rig.rules(&ue);
    let [down, up] = [5, 6].map(|id| pdr(&rules, id).filters.as_ref().unwrap()[0]);
    assert_eq!(down.source.ports.unwrap().first, 5061);
    assert_eq!((up.source, up.destination), (down.destination, down.source));
    assert_eq!(
        (pdr(&rules, 6).teid, pdr(&rules, 6).qfis),
        (Some(ue.uplink_teid), 1 << 2)
    );
    assert_eq!(rules.far(pdr(&rules, 6)).destination, Interface::Core);

    rig.modify(&ue, |out| {
        forward(out, 1, interface::ACCESS, gnb(200));
        forward(out, 4, interface::ACCESS, gnb(200));
    });
    assert_eq!(
        rig.node.plane().end_markers,
        [2, 1].map(|qfi| (gnb(100), Some(qfi)))
    );

    rig.modify(&ue, |out| {
        group!(out, REMOVE_QER, ie::QerId(2));
        for id in [4, 5] {
            group!(out, REMOVE_FAR, ie::FarId(id));
            group!(out, REMOVE_PDR, ie::PdrId(id as u16 + 1));
        }
        forward(out, 1, interface::ACCESS, gnb(100));
    });
    assert_eq!(rig.rules(&ue), before);
}

#[test]
fn open5gs_over_sxa() {
    let mut rig = Rig::new();
    let mut request = Builder::new(MessageType::SESSION_ESTABLISHMENT_REQUEST, Some(0), 99);
    let address = rig.from.ip();
    request.put(ie::NodeId::Address(address)).put(ie::FSeid {
        seid: 1,
        addresses: address.into(),
    });
    for (id, source) in [(1, interface::CORE), (2, interface::ACCESS)] {
        request.group(IeType::CREATE_PDR, |out| {
            out.put(ie::PdrId(id)).put(ie::FarId(id.into()));
            group!(out, PDI, ie::SourceInterface(source), choose(None));
        });
        group!(
            request,
            CREATE_FAR,
            ie::FarId(id.into()),
            ApplyAction::BUFF | ApplyAction::NOCP,
            ie::BarId(1)
        );
    }
    group!(request, CREATE_BAR, ie::BarId(1));
    let response = rig.accept(|_| request.finish());
    let mut ue = session(Shape::Open5gs4g, 1);
    ue.established(&response).unwrap();
    assert_ne!(response.created[0].1, response.created[1].1);

    rig.modify(&ue, |out| {
        for id in [1, 2] {
            group!(
                out,
                UPDATE_PDR,
                ie::PdrId(id),
                ie::OuterHeaderRemoval {
                    description: 6,
                    container: false
                }
            );
        }
        forward(out, 1, interface::ACCESS, gnb(1));
        forward(out, 2, interface::CORE, gnb(2));
        group!(
            out,
            UPDATE_BAR,
            ie::BarId(1),
            ie::SuggestedBufferingPackets(9)
        );
        out.put(ModificationFlags::DROBU);
    });
    let rules = rig.rules(&ue);
    assert_eq!(
        (rules.subscriber, rules.buffer_packets),
        (Default::default(), Some(9))
    );
    for (id, tunnel) in response.created {
        let pdr = pdr(&rules, id);
        assert!(pdr.remove_tunnel && pdr.teid == Some(tunnel.teid));
        assert_eq!(rules.far(pdr).tunnel, Some(gnb(id.into())));
    }
    assert_eq!(
        (
            rig.node.plane().discards,
            rig.node.plane().end_markers.len()
        ),
        (1, 0)
    );
    assert_eq!(rig.accept(|smf| smf.delete(&ue)).usage, []);
}

#[test]
fn the_captured_free5gc_requests_are_accepted() {
    let (capture, program) = (
        require_shared!("captures/free5gc.pcap"),
        require_program!("tshark"),
    );
    let requests = tshark(
        &program,
        &capture,
        "pfcp.msg_type in {5, 50, 52}",
        "udp.payload",
    );
    assert_eq!(requests.len(), 3);
    let mut rig = Rig::unassociated(|_| {});
    for hex in requests {
        let octet = |at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap();
        let request: Vec<_> = (0..hex.len()).step_by(2).map(octet).collect();
        assert_eq!(rig.send(&request)[0].cause, Some(Cause::ACCEPTED));
    }
    let rules = rig.node.session(Seid(1)).unwrap().rules;
    assert_eq!(rules.subscriber.ipv4, Some([60, 60, 0, 1].into()));
    let (uplink, downlink) = (pdr(rules, 1), pdr(rules, 2));
    assert_eq!(
        (uplink.teid, rules.far(uplink).destination),
        (Some(1), Interface::Core)
    );
    assert!(downlink.ipv4 && downlink.source == Interface::Core);
    let tunnel = Tunnel {
        address: [10, 200, 200, 1].into(),
        teid: 1,
    };
    assert_eq!(
        (rules.far(downlink).action, rules.far(downlink).tunnel),
        (Action::Forward, Some(tunnel))
    );
}
