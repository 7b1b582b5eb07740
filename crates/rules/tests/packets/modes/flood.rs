//! A flood of SYNs, in every mode.

use twinpath_datapath::{Flow, Verdict};
use twinpath_rules::service::Mode;

use super::*;
use crate::frames::*;
use crate::twin::{Twin, sized};

const ROOM: u16 = 50;

/// The backend answers, as it does any SYN. Gives the flow as the session has it.
#[track_caller]
fn syn(twin: &mut Twin, mode: Mode, request: Flow) -> Flow {
    let sent = twin.send_frame(segment(request, SYN, b"").frame());
    assert_eq!(sent.0, Verdict::Bounce, "{:?}", twin.drops_by_reason());
    let inside = twin.session(request).unwrap();
    if mode != Mode::Dsr {
        let [back, out] = [inside, request].map(|flow| segment(flow.reverse(), SYN | ACK, b""));
        twin.translates(&back, &out);
    }
    inside
}

/// Real clients come one by one during the flood, until they have nine tenths of the room.
fn withstand(plan: Plan, mode: Mode, v: Version) -> Twin {
    let (mut twin, mut real) = (plan.start(), Vec::new());
    let burst = sized(20) as u16 + 2;
    for nth in 0..ROOM * 9 / 10 {
        let request = v.request(TCP, 1000 + nth);
        real.push((request, syn(&mut twin, mode, request)));
        twin.send_frame(data(request).frame());
        for port in nth * burst..(nth + 1) * burst {
            syn(
                &mut twin,
                mode,
                flow(TCP, (v.host(FAR, 1), port), request.dst),
            );
        }
        twin.wait((nth % 8 == 0).into());
    }
    for (request, inside) in real {
        assert_eq!(twin.session(request), Some(inside));
    }
    twin
}

#[test]
fn a_flood_that_fills_the_table_evicts_no_connection_and_keeps_none_out() {
    for mode in [Mode::Dnat, Mode::Snat, Mode::Dsr] {
        for v in VERSIONS {
            let plan = Plan {
                max_sessions: ROOM.into(),
                ..plan(services_in(mode, &[1, 2]))
            };
            let twin = withstand(plan, mode, v);
            assert!(twin.agreed(|side| side.sessions.evicted()) > u64::from(ROOM));
        }
    }
}

#[test]
fn nor_does_one_that_takes_all_ports() {
    for v in VERSIONS {
        let plan = Plan {
            source_ports: 2000..=2059,
            ..plan(services_in(Mode::Snat, &[1]))
        };
        let twin = withstand(plan, Mode::Snat, v);
        assert!(twin.count("source_ports_reclaimed") > u64::from(ROOM));
    }
}
