//! SDF filters, applications and PFD management.

use twinpath_pfcp::flow::FlowDescription;
use twinpath_pfcp::ie::{self, interface};
use twinpath_pfcp::{Builder, IeType, MessageType};
use twinpath_upf::rules::Tos;
use twinpath_upf::smf::{Shape, Smf, SmfSession};

use crate::rig::*;

fn from_ports(ports: impl IntoIterator<Item = u16>) -> Vec<FlowDescription> {
    let flow = |port| {
        format!("permit out 6 from any {port} to assigned")
            .parse()
            .unwrap()
    };
    ports.into_iter().map(flow).collect()
}

fn name_application(out: &mut Builder, pdr: u16, id: &str) {
    put_pdr(out, IeType::CREATE_PDR, pdr, interface::ACCESS, |out| {
        out.put(ie::ApplicationId(id.as_bytes()));
    });
}

fn remote_ports(rig: &Rig, ue: &SmfSession) -> Vec<u16> {
    let rules = rig.rules(ue);
    let filters = pdr(&rules, 9).filters.as_ref().unwrap();
    filters
        .iter()
        .map(|it| it.destination.ports.unwrap().first)
        .collect()
}

#[test]
fn port_lists_are_multiplied_out_and_stay_turned() {
    let mut rig = Rig::new();
    let mut ue = rig.establish(session(Shape::Plain, 1));
    rig.modify(&ue, |out| {
        put_pdr(out, IeType::CREATE_PDR, 9, interface::ACCESS, |out| {
            out.put(ie::SdfFilter {
                flow: "permit out 6 from any 80,443 to assigned 1-9,20-29"
                    .parse()
                    .ok(),
                tos: Some([0xff, 0xfc]),
                spi: Some(7),
                flow_label: Some(8),
                id: None,
            });
        });
    });
    rig.accept(|smf| smf.activate(&mut ue, gnb(1)));
    assert_eq!(remote_ports(&rig, &ue), [80, 80, 443, 443]);
    let last = pdr(&rig.rules(&ue), 9).filters.as_ref().unwrap()[3];
    assert_eq!(
        last.source.ports.map(|it| it.first..=it.last),
        Some(20..=29)
    );
    assert_eq!(
        (last.tos, last.spi, last.flow_label),
        (
            Some(Tos {
                value: 0xfc,
                mask: 0xfc
            }),
            Some(7),
            Some(8)
        )
    );

    rig.modify(&ue, |out| {
        put_pdr(out, IeType::UPDATE_PDR, 9, interface::ACCESS, |_| {})
    });
    assert_eq!(pdr(&rig.rules(&ue), 9).filters, None);
}

#[test]
fn pfds_reach_the_sessions_that_name_them() {
    let mut rig = Rig::with(|settings| {
        settings.applications.insert("web".into(), from_ports([80]));
    });
    let [web, game, _] = [1, 2, 3].map(|number| rig.establish(session(Shape::Plain, number)));
    rig.modify(&web, |out| name_application(out, 9, "web"));
    rig.refuse(73, |smf| {
        smf.modify(&game, |out| name_application(out, 9, "game"))
    });
    rig.accept(|smf| smf.define("game", &from_ports([7, 8])));
    rig.modify(&game, |out| name_application(out, 9, "game"));
    assert_eq!(remote_ports(&rig, &web), [80]);

    let installs = rig.node.plane().installs;
    rig.accept(|smf| smf.define("web", &from_ports([443])));
    assert_eq!(
        (remote_ports(&rig, &web), remote_ports(&rig, &game)),
        (vec![443], vec![7, 8])
    );
    assert_eq!(rig.node.plane().installs, installs + 1);

    let first = (rig.smf.clone(), rig.from);
    rig.become_smf(3, 0);
    rig.accept(Smf::associate);
    rig.accept(|smf| smf.define("game", &from_ports([9])));
    assert_eq!(remote_ports(&rig, &game), [7, 8]);

    (rig.smf, rig.from) = first;
    rig.accept(|_| Builder::new(MessageType::PFD_MANAGEMENT_REQUEST, None, 999).finish());
    rig.accept(|smf| smf.idle(&game));
    assert_eq!(
        (remote_ports(&rig, &web), remote_ports(&rig, &game)),
        (vec![80], vec![])
    );
}

#[test]
fn pfds_change_everywhere_or_nowhere() {
    let mut rig = Rig::with(|settings| settings.max_applications = 1);
    rig.accept(|smf| smf.define("web", &from_ports([80])));
    rig.refuse(75, |smf| smf.define("more", &from_ports([81])));
    let [first, second] = [1, 2].map(|number| rig.establish(session(Shape::Plain, number)));
    rig.modify(&first, |out| name_application(out, 9, "web"));
    rig.modify(&second, |out| {
        [9, 10]
            .into_iter()
            .for_each(|pdr| name_application(out, pdr, "web"))
    });
    rig.refuse(75, |smf| smf.define("web", &from_ports(0..129)));

    rig.node.plane_mut().no_room_for = Some(second.upf_seid);
    assert_eq!(
        rig.ask(|smf| smf.define("web", &from_ports([443])))
            .cause
            .unwrap()
            .0,
        75
    );
    rig.accept(|smf| smf.idle(&first));
    assert_eq!(
        [remote_ports(&rig, &first), remote_ports(&rig, &second)],
        [[80]; 2]
    );

    rig.node.plane_mut().no_room_for = None;
    rig.accept(|smf| smf.define("web", &from_ports(0..128)));
    rig.accept(|smf| smf.define("web", &[]));
    rig.accept(|smf| smf.define("more", &from_ports([81])));

    let mut by_name = Builder::new(MessageType::PFD_MANAGEMENT_REQUEST, None, 999);
    by_name.group(IeType::APPLICATION_PFDS, |out| {
        out.put(ie::ApplicationId(b"more"))
            .group(IeType::PFD_CONTEXT, |out| {
                out.raw(IeType::PFD_CONTENTS, b"\x04\0\0\x0bexample.org");
            });
    });
    assert_eq!(
        rig.refuse(76, |_| by_name.finish()).offending_ie,
        Some(IeType::PFD_CONTENTS)
    );
}
