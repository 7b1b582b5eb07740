//! Which tunnels and which network a session gets.

use twinpath_pfcp::IeType;
use twinpath_pfcp::ie::{self, ApplyAction, interface};
use twinpath_upf::n4::{Event, Network};
use twinpath_upf::rules::Tunnel;
use twinpath_upf::smf::{Shape, Smf, SmfSession};

use crate::group;
use crate::lives::choose;
use crate::rig::*;

#[test]
fn ipv6_transport_and_marking() {
    let n3 = "2001:db8::1".parse().unwrap();
    let mut rig = Rig::with(|settings| settings.n3 = std::net::IpAddr::V6(n3).into());
    let mut ue = session(Shape::Open5gs, 1);
    let response = rig.accept(|smf| smf.establish(&ue));
    assert_eq!(response.created[0].1.address, n3);
    ue.established(&response).unwrap();
    let addresses = ie::Addresses {
        ipv4: Some([198, 51, 100, 2].into()),
        ipv6: "2001:db8::2".parse().ok(),
    };
    rig.modify(&ue, |out| {
        out.group(IeType::UPDATE_FAR, |out| {
            let marking = ie::TransportLevelMarking {
                value: 46 << 2,
                mask: 0xfc,
            };
            let header = ie::OuterHeaderCreation::GtpU { teid: 1, addresses };
            group!(
                out.put(ie::FarId(1)),
                UPDATE_FORWARDING_PARAMETERS,
                header,
                marking
            );
        });
        group!(
            out,
            UPDATE_QER,
            ie::QerId(1),
            ie::Rqi(1),
            ie::PagingPolicyIndicator(3)
        );
    });
    let rules = rig.rules(&ue);
    assert_eq!(
        rules.fars[0].tunnel.unwrap().address,
        addresses.ipv6.unwrap()
    );
    assert_eq!(
        (rules.fars[0].dscp, rules.qers[0].rqi, rules.qers[0].ppi),
        (Some(46), true, Some(3))
    );
}

#[test]
fn networks_by_instance_then_pool_then_default() {
    let mut rig = Rig::with(|settings| {
        let networks = [
            ("", "198.19.0.0/24"),
            ("ims", "198.18.0.0/30"),
            ("corp.test", "198.18.0.0/29"),
        ];
        settings.networks = Vec::from(networks.map(|(instance, pool)| Network {
            instance: instance.into(),
            pools: vec![pool.parse().unwrap()],
        }));
    });
    let on = |network: &str, number| SmfSession {
        network: network.into(),
        ..session(Shape::Open5gs, number)
    };
    for (name, number, expected) in [
        ("IMS", 1, 1),
        ("corp.test", 1, 2),
        ("other", 5, 2),
        ("", 9, 0),
        ("ims", 10, 1),
    ] {
        let mut ue = rig.establish(on(name, number));
        rig.accept(|smf| smf.activate(&mut ue, gnb(number)));
        let rules = rig.rules(&ue);
        let networks = [rules.network, pdr(&rules, 1).network, rules.fars[1].network];
        assert_eq!(networks, [expected; 3], "{name}");
    }
    // Only pools that overlap let two sessions have one address.
    rig.become_smf(3, 0);
    rig.accept(Smf::associate);
    for (name, number) in [("ims", 1), ("ims", 5), ("corp.test", 9)] {
        rig.refuse(73, |smf| smf.establish(&on(name, number)));
    }
}

/// Adds an uplink PDR whose TEID the UPF chooses, with a FAR of the same id. Gives that F-TEID.
fn add_chosen(
    rig: &mut Rig,
    ue: &SmfSession,
    id: u16,
    choose_id: u8,
    (from, to): (u8, u8),
) -> Tunnel {
    let response = rig.modify(ue, |out| {
        out.group(IeType::CREATE_PDR, |out| {
            out.put(ie::PdrId(id)).put(ie::FarId(id.into()));
            group!(out, PDI, ie::SourceInterface(from), choose(Some(choose_id)));
        });
        out.group(IeType::CREATE_FAR, |out| {
            out.put(ie::FarId(id.into())).put(ApplyAction::FORW);
            group!(out, FORWARDING_PARAMETERS, ie::DestinationInterface(to));
        });
    });
    response.created[0].1
}

#[test]
fn a_new_flow_of_a_restored_session_shares_its_tunnel() {
    use interface::{ACCESS, CORE};
    let mut rig = Rig::new();
    let mut restored = session(Shape::Plain, 1);
    let response = rig.accept(|smf| {
        smf.establish_with(&restored, |out| _ = out.put(ie::EstablishmentFlags::RESTI))
    });
    restored.established(&response).unwrap();
    let mut teid =
        |id, choose_id, to| add_chosen(&mut rig, &restored, id, choose_id, (ACCESS, to)).teid;
    // Indirect forwarding needs a tunnel of its own, and one id alone can be the lost one.
    assert_ne!(teid(5, 10, ACCESS), 1);
    assert_eq!([teid(6, 5, CORE), teid(7, 5, CORE)], [1, 1]);
    assert_ne!(teid(8, 6, CORE), 1);

    let fresh = rig.establish(session(Shape::Plain, 2));
    assert_ne!(add_chosen(&mut rig, &fresh, 6, 5, (ACCESS, CORE)).teid, 2);
}

#[test]
fn the_source_interface_picks_the_address_of_a_tunnel() {
    use interface::{ACCESS, CORE};
    let n9 = std::net::IpAddr::from([203, 0, 113, 9]);
    let mut rig = Rig::with(|settings| settings.n9 = n9.into());
    let ue = rig.establish(session(Shape::Plain, 1));
    assert_eq!(add_chosen(&mut rig, &ue, 5, 1, (ACCESS, CORE)).address, N3);
    assert_eq!(add_chosen(&mut rig, &ue, 6, 2, (CORE, ACCESS)).address, n9);
}

#[test]
fn an_error_indication_is_reported_for_an_idle_tunnel_and_for_each_new_one() {
    let mut rig = Rig::new();
    let [mut earlier, mut ue] = [1, 2].map(|number| rig.establish(session(Shape::Open5gs, number)));
    let reported = |rig: &mut Rig| {
        let reports = rig.event(Event::ErrorIndication(gnb(9)));
        assert!(reports.iter().all(|it| it.error_indication == Some(gnb(9))));
        Vec::from_iter(reports.iter().map(|it| it.seid))
    };
    rig.accept(|smf| smf.activate(&mut earlier, gnb(9)));
    rig.accept(|smf| smf.idle(&earlier));
    // The base station gives out the same TEID each time, and no time passes.
    for is_idle in [false, true, true, false] {
        rig.accept(|smf| smf.activate(&mut ue, gnb(9)));
        if is_idle {
            rig.accept(|smf| smf.idle(&ue));
        }
        assert_eq!(reported(&mut rig), [2]);
        rig.accept(|smf| smf.idle(&ue));
        assert!(reported(&mut rig).is_empty());
    }
    rig.accept(|smf| smf.delete(&ue));
    assert_eq!(reported(&mut rig), [1]);
}
