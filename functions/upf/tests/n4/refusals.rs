//! Each refusal has its cause, and changes nothing.

use twinpath_pfcp::ie::{self, ApplyAction, FTeid, FailedRule, interface};
use twinpath_pfcp::{Builder, IeType, MessageType};
use twinpath_upf::n4::{NoResources, Seid, StaticError};
use twinpath_upf::rules::{Rules, StaticSession};
use twinpath_upf::smf::{Shape, Smf, SmfSession};

use crate::group;
use crate::rig::*;

type Fill = fn(&mut Builder);

fn with_pdi(out: &mut Builder, pdi: impl FnOnce(&mut Builder) -> &mut Builder) {
    put_pdr(out, IeType::CREATE_PDR, 9, interface::ACCESS, |out| {
        pdi(out);
    });
}

/// A sound change comes first, and must not take effect either.
fn spoilt(
    rig: &mut Rig,
    ue: &SmfSession,
    cause: u8,
    fill: impl FnOnce(&mut Builder),
) -> (Option<IeType>, Option<FailedRule>) {
    let response = rig.refuse(cause, |smf| {
        smf.modify(ue, |out| {
            group!(out, UPDATE_FAR, ie::FarId(1), ApplyAction::DROP);
            fill(out.put(ie::ModificationFlags::DROBU | ie::ModificationFlags::QAURR));
        })
    });
    assert_eq!(response.usage, []);
    (response.offending_ie, response.failed_rule)
}

#[test]
fn bad_ies() {
    let mut rig = Rig::new();
    let ue = rig.establish(session(Shape::Plain, 1));
    let cases: [(u8, u16, Fill); 9] = [
        (66, 108, |out| group!(out, CREATE_FAR, ApplyAction::DROP)),
        (66, 44, |out| group!(out, CREATE_FAR, ie::FarId(9))),
        (66, 2, |out| group!(out, CREATE_PDR, ie::PdrId(9))),
        (66, 25, |out| group!(out, CREATE_QER, ie::QerId(9))),
        (68, 21, |out| {
            with_pdi(out, |out| out.raw(IeType::F_TEID, &[1, 0, 0]))
        }),
        (69, 21, |out| {
            with_pdi(out, |out| {
                out.put(FTeid::Given {
                    teid: 0,
                    addresses: N3.into(),
                })
            })
        }),
        (69, 23, |out| {
            with_pdi(out, |out| {
                out.raw(IeType::SDF_FILTER, b"\x01\0\0\x06permit")
            })
        }),
        (69, 44, |out| {
            group!(
                out,
                CREATE_FAR,
                ie::FarId(9),
                ApplyAction::DROP | ApplyAction::FORW
            )
        }),
        (71, 21, |out| {
            with_pdi(out, |out| {
                out.put(FTeid::Choose {
                    ipv4: false,
                    ipv6: true,
                    id: None,
                })
            })
        }),
    ];
    for (cause, ie, fill) in cases {
        assert_eq!(spoilt(&mut rig, &ue, cause, fill), (Some(IeType(ie)), None));
    }
    let mut bare = Builder::new(MessageType::SESSION_ESTABLISHMENT_REQUEST, Some(0), 999);
    bare.put(ie::NodeId::Address(rig.from.ip()));
    assert_eq!(
        rig.refuse(66, |_| bare.finish()).offending_ie,
        Some(IeType::F_SEID)
    );
    assert_eq!(rig.node.counters().refused[&66], 5);
}

#[test]
fn bad_rules() {
    use FailedRule::*;
    fn address(address: &str, prefix_length: Option<u8>) -> ie::UeIpAddress {
        let addresses = address.parse::<std::net::IpAddr>().unwrap().into();
        ie::UeIpAddress {
            addresses,
            prefix_length,
            ..Default::default()
        }
    }
    let mut rig = Rig::new();
    let ue = rig.establish(session(Shape::Plain, 1));
    let cases: [(FailedRule, Fill); 14] = [
        (Far(2), |out| put_dropping_far(out, 2)),
        (Far(9), |out| group!(out, UPDATE_FAR, ie::FarId(9))),
        (Far(2), |out| {
            group!(
                out,
                UPDATE_FAR,
                ie::FarId(2),
                ApplyAction::FORW | ApplyAction::DUPL
            )
        }),
        (Qer(9), |out| group!(out, REMOVE_QER, ie::QerId(9))),
        (Urr(9), |out| group!(out, QUERY_URR, ie::UrrId(9))),
        (Bar(1), |out| group!(out, REMOVE_BAR, ie::BarId(1))),
        (Pdr(9), |out| group!(out, UPDATE_PDR, ie::PdrId(9))),
        (Pdr(1), |out| {
            group!(out, UPDATE_PDR, ie::PdrId(1), ie::QerId(9))
        }),
        (Pdr(1), |out| {
            group!(out, UPDATE_PDR, ie::PdrId(1), ie::UrrId(9))
        }),
        (Pdr(2), |out| group!(out, REMOVE_FAR, ie::FarId(2))),
        (Pdr(1), |out| {
            with_pdi(out, |out| out.put(address("198.18.9.9", None)))
        }),
        (Pdr(9), |out| {
            with_pdi(out, |out| out.put(address("2001:db8::", Some(56))))
        }),
        (Pdr(9), |out| {
            with_pdi(out, |out| {
                out.put(ie::UeIpAddress {
                    choose: true,
                    ..Default::default()
                })
            })
        }),
        (Pdr(9), |out| {
            with_pdi(out, |out| {
                out.put(ie::SdfFilter {
                    id: Some(1),
                    ..Default::default()
                })
            })
        }),
    ];
    for (rule, fill) in cases {
        assert_eq!(spoilt(&mut rig, &ue, 73, fill), (None, Some(rule)));
    }
}

#[test]
fn limits_are_exact() {
    use FailedRule::*;
    let mut rig = Rig::new();
    let ue = rig.establish(session(Shape::Plain, 1));
    type Create = fn(&mut Builder, u32);
    let kinds: [(u32, u32, FailedRule, Create); 4] = [
        (3, 64, Far(65), put_dropping_far),
        (3, 64, Pdr(65), |out, id| {
            put_pdr(out, IeType::CREATE_PDR, id as u16, interface::CORE, |_| {})
        }),
        (2, 32, Qer(33), |out, id| {
            group!(out, CREATE_QER, ie::QerId(id), ie::GateStatus(0))
        }),
        (2, 32, Urr(33), |out, id| {
            group!(
                out,
                CREATE_URR,
                ie::UrrId(id),
                ie::MeasurementMethod::VOLUM,
                ie::ReportingTriggers(0)
            )
        }),
    ];
    for (first, limit, rule, create) in kinds {
        let up_to = |out: &mut Builder, last| (first..=last).for_each(|id| create(out, id));
        assert_eq!(
            spoilt(&mut rig, &ue, 73, |out| up_to(out, limit + 1)).1,
            Some(rule)
        );
        rig.modify(&ue, |out| up_to(out, limit));
    }

    let name = |out: &mut Builder, qers, urrs| {
        out.group(IeType::UPDATE_PDR, |out| {
            out.put(ie::PdrId(3))
                .put_all((1..=qers).map(ie::QerId))
                .put_all((1..=urrs).map(ie::UrrId));
        });
    };
    rig.modify(&ue, |out| name(out, 4, 8));
    spoilt(&mut rig, &ue, 73, |out| name(out, 5, 8));
    spoilt(&mut rig, &ue, 73, |out| name(out, 4, 9));

    let filter = |out: &mut Builder, pdr, ports: usize| {
        let list = vec!["1"; ports].join(",");
        let flow = format!("permit out 6 from any {list} to any {list}")
            .parse()
            .ok();
        put_pdr(out, IeType::UPDATE_PDR, pdr, interface::CORE, |out| {
            out.put(ie::SdfFilter {
                flow,
                ..Default::default()
            });
        });
    };
    spoilt(&mut rig, &ue, 73, |out| filter(out, 3, 10_000));
    rig.modify(&ue, |out| filter(out, 3, 16));
    assert_eq!(
        spoilt(&mut rig, &ue, 73, |out| filter(out, 4, 1)).1,
        Some(Pdr(4))
    );
    assert_eq!(rig.accept(|smf| smf.delete(&ue)).usage.len(), 8);
}

fn fixed(number: u32, local_teid: u32) -> Rules {
    Rules::from(StaticSession {
        subscriber: session(Shape::Plain, number).subscriber,
        network: 0,
        local_teid,
        remote: gnb(number),
        qfi: Some(9),
        uplink_kbps: 0,
        downlink_kbps: 0,
    })
}

#[test]
fn teids_and_addresses_have_one_owner() {
    let mut rig = Rig::new();
    let seid = rig.node.add_static(fixed(1, 2)).unwrap();
    let rule = |rig: &mut Rig, ue: SmfSession| rig.refuse(73, |smf| smf.establish(&ue)).failed_rule;
    assert_eq!(
        rule(&mut rig, session(Shape::Plain, 1)),
        Some(FailedRule::Pdr(1))
    );
    assert_eq!(
        rule(&mut rig, session(Shape::Plain, 2)),
        Some(FailedRule::Pdr(2))
    );
    rig.refuse(65, |smf| {
        smf.delete(&SmfSession {
            upf_seid: seid,
            ..session(Shape::Plain, 1)
        })
    });

    let dual = |number, address: &str| {
        let mut ue = session(Shape::Plain, number);
        ue.subscriber.ipv6 = address.parse().ok();
        ue
    };
    let ue = rig.establish(dual(3, "2001:db8:0:1::1"));
    let first = (rig.smf.clone(), rig.from);
    rig.become_smf(3, 0);
    rig.accept(Smf::associate);
    rule(&mut rig, dual(4, "2001:db8:0:1::2"));
    rig.establish(dual(4, "2001:db8:0:2::1"));
    (rig.smf, rig.from) = first;

    assert_eq!(
        rig.node.add_static(fixed(5, 3)),
        Err(StaticError::TeidTaken(3))
    );
    assert_eq!(
        rig.node.add_static(fixed(3, 5)),
        Err(StaticError::AddressTaken)
    );
    assert_eq!(rig.node.add_static(fixed(5, 0)), Err(StaticError::ZeroTeid));
    rig.modify(&ue, |out| group!(out, REMOVE_PDR, ie::PdrId(2)));
    rig.node.add_static(fixed(5, 3)).unwrap();
}

#[test]
fn owners_are_found_across_new_settings() {
    let mut rig = Rig::with(|settings| settings.networks = vec![Default::default()]);
    let fixed_seid = rig.node.add_static(fixed(1, 1)).unwrap();
    let ue = rig.establish(session(Shape::Plain, 2));
    let address = ue.subscriber.addresses().next().unwrap();

    let mut settings = rig.node.settings().clone();
    settings.networks.push(twinpath_upf::n4::Network {
        instance: "late".into(),
        pools: vec![address.into()],
    });
    rig.node.reconfigure(settings).unwrap();
    let found = rig.node.session_with_address(address);
    assert_eq!(found.unwrap().seid, ue.upf_seid);
    assert_eq!(rig.node.session_with_teid(1).unwrap().seid, fixed_seid);
    assert_eq!(rig.node.sessions_from(1).count(), 1);

    rig.node.remove_static(fixed_seid);
    rig.node.remove_static(ue.upf_seid);
    assert!(rig.node.session_with_teid(1).is_none());
    rig.accept(|smf| smf.delete(&ue));
    assert!(rig.node.session_with_address(address).is_none());
}

#[test]
fn a_full_node_or_data_path() {
    let mut rig = Rig::with(|settings| settings.max_sessions = 1);
    rig.node.plane_mut().no_room_for = Some(Seid(1));
    rig.refuse(75, |smf| smf.establish(&session(Shape::Plain, 1)));
    assert_eq!(rig.node.add_static(fixed(1, 1)), Err(NoResources.into()));

    rig.node.plane_mut().no_room_for = None;
    let mut ue = rig.establish(SmfSession {
        remote: Some(gnb(1)),
        ..session(Shape::Plain, 1)
    });
    rig.refuse(75, |smf| smf.establish(&session(Shape::Plain, 2)));
    assert_eq!(
        rig.node.add_static(fixed(2, 2)),
        Err(StaticError::TooMany(1))
    );

    rig.node.plane_mut().no_room_for = Some(Seid(1));
    rig.traffic(&ue, 1, 100, 0);
    rig.refuse(75, |smf| smf.hand_over(&mut ue, gnb(2)));
    rig.refuse(75, |smf| smf.query_usage(&ue));
    assert_eq!(
        rig.accept(|smf| smf.delete(&ue)).usage[0]
            .usage
            .uplink
            .bytes,
        100
    );
}
