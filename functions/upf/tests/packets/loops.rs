//! An SGW-U and a PGW-U in one instance, with tunnels from one to the other.

use std::net::IpAddr;

use twinpath_upf::n4::Seid;
use twinpath_upf::plane::{PortRole, Settings};
use twinpath_upf::rules::Rules;

use crate::buffering::idle;
use crate::build::*;
use crate::rig::{Fate::*, *};
use crate::tunnels::relay;

const SGW: Seid = Seid(2);
const PGW_TEID: u32 = 0x3003;

/// Gives the rules of the SGW-U, and those of the PGW-U.
fn install(rig: &mut Rig, s5: IpAddr) -> (Rules, Rules) {
    let (sgw, mut pgw) = (relay(s5), session_of(&[UE, UE_V6], PGW_TEID));
    pgw.fars[DOWNLINK].tunnel = Some(tunnel(s5, TEID + 1));
    rig.install(&pgw);
    rig.install_as(SGW, &sgw);
    (sgw, pgw)
}

/// The first port is for N3, and the second is not.
fn two_ports() -> Settings {
    let n6 = PortRole {
        n3: false,
        is_strictest: false,
        ..PortRole::default()
    };
    Settings {
        ports: vec![PortRole::default(), n6],
        ..settings()
    }
}

fn to_base_station(packet: &[u8]) -> Fate {
    Tunnel(Tunnelled::to(GNB, downlink(packet).gtpu))
}

#[test]
fn a_packet_passes_both_without_the_slow_path() {
    both(|rig| {
        for (s5, length) in [N3, N3_V6]
            .into_iter()
            .flat_map(|it| [(it, 60), (it, 1500)])
        {
            install(rig, s5);
            for (ue, server) in [(UE, SERVER), (UE_V6, SERVER_V6)] {
                let [up, down] =
                    [(ue, server), (server, ue)].map(|(from, to)| numbered(from, to, length, 1));
                assert_eq!(rig.up(&up), Plain(up));
                assert_eq!(rig.down(&down), to_base_station(&down));
            }
        }
        assert_eq!(rig.up(&data(SERVER, SERVER)), Dropped("forged_source"));
        assert_eq!(rig.up(&data(UE, GNB)), Dropped("forbidden_destination"));
        assert_eq!(rig.poll(), []);
    });
}

#[test]
fn what_the_sgw_u_buffers_comes_from_a_port_that_is_not_for_n3() {
    with(&two_ports(), |rig| {
        rig.port.index = 1;
        let (sgw, _) = install(rig, N3);
        rig.install_as(SGW, &idle(sgw.clone()));
        let packets = [1, 2, 3].map(|number| numbered(SERVER, UE, 100, number));
        for packet in &packets {
            assert_eq!(rig.down(packet), Punted);
        }
        assert_eq!(rig.events().len(), 1);
        rig.install_as(SGW, &sgw);
        assert_eq!(rig.poll(), packets.map(|it| to_base_station(&it)));
    });
}

#[test]
fn no_loop_leads_past_the_strictest_chain_or_goes_on_for_ever() {
    let mut settings = two_ports();
    settings.ports[1].n3 = true;
    with(&settings, |rig| {
        rig.port.index = 1;
        let (mut sgw, mut pgw) = install(rig, N3);
        assert_eq!(rig.up(&data(UE, SERVER)), Punted);

        sgw.fars[DOWNLINK].tunnel = Some(tunnel(N3, TEID + 1));
        rig.install_as(SGW, &sgw);
        assert_eq!(rig.down(&data(SERVER, UE)), Punted);

        pgw.fars[DOWNLINK].tunnel = Some(tunnel(N3, PGW_TEID));
        rig.install(&pgw);
        assert_eq!(rig.down(&data(UE, UE)), Dropped("forbidden_destination"));
    });
}
