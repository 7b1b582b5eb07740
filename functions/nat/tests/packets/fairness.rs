//! One inside host cannot shut the others out of the table or the pool.

use super::*;

const ROOM: u16 = 2048;
const HOG: u8 = 66;

fn small_table(settings: Settings) -> Rig {
    let plan = Plan {
        max_sessions: ROOM.into(),
        ..Plan::of([])
    };
    Rig::on(plan, settings)
}

fn small_pool(max_ports_per_host: Option<u16>) -> Rig {
    Rig::new(Settings {
        ports: Some(2000..=2511),
        max_ports_per_host,
        ..settings()
    })
}

fn try_connect(rig: &mut Rig, flow: Flow) -> Option<(Flow, Flow)> {
    let seen = rig.try_out(flow, SYN)?;
    rig.back(flow, seen, SYN | ACK);
    rig.out(flow, seen, ACK);
    Some((flow, seen))
}

#[test]
fn a_scan_takes_its_own_room_and_ports() {
    let from_one_port = |nth| flow(TCP, inside(HOG, 40_000), remote(1, nth));
    let from_many = |nth| flow(TCP, inside(HOG, nth), remote(1, nth));
    let capped = Settings {
        max_ports_per_host: Some(60_000),
        ..settings()
    };
    let rigs = [
        (small_table(settings()), from_one_port as fn(u16) -> Flow),
        (small_table(settings()), from_many),
        (small_table(capped), from_many),
        (small_pool(None), from_many),
    ];
    for (mut rig, probe) in rigs {
        let mut scanned = 0..;
        let mut scan = |rig: &mut Rig, count| {
            for nth in scanned.by_ref().take(count) {
                rig.open(probe(nth));
            }
        };
        scan(&mut rig, ROOM.into());
        let flows = (0..3).map(|port| flow(TCP, inside(1, port), remote(2, 80)));
        let flows = Vec::from_iter(flows.map(|flow| (flow, rig.open(flow))));
        scan(&mut rig, ROOM.into());
        for (flow, seen) in flows {
            rig.back(flow, seen, SYN | ACK);
            let dst = remote(3, 80);
            assert_eq!(rig.open(Flow { dst, ..flow }).src, seen.src);
        }
    }
}

#[test]
fn a_resolver_s_answered_questions_give_their_ports_up() {
    // With a cap, each must return its ticket too.
    for cap in [None, Some(700)] {
        let mut rig = small_pool(cap);
        let call = flow(UDP, inside(HOG, 9999), remote(1, 53));
        let call_seen = rig.connect(call);
        for round in 0..30 {
            let waiting = flow(UDP, inside(HOG, 5000 + round), remote(1, 53));
            let waiting_seen = rig.open(waiting);
            for port in round * 50..(round + 1) * 50 {
                let question = flow(UDP, inside(HOG, port), remote(1, 53));
                let seen = rig.open(question);
                rig.back(question, seen, 0);
            }
            rig.back(waiting, waiting_seen, 0);
            rig.wait(1);
        }
        assert!(rig.count("ports_reclaimed") > 1000);
        for port in 0..20 {
            rig.connect(flow(UDP, inside(1, port), remote(1, 53)));
        }
        rig.back(call, call_seen, 0);
    }
}

#[test]
fn closed_connections_give_their_ports_up() {
    let mut rig = small_pool(None);
    for port in 0..1000 {
        let flow = flow(TCP, inside(HOG, port), remote(1, 80));
        let seen = rig.connect(flow);
        rig.out(flow, seen, FIN | ACK);
        rig.back(flow, seen, FIN | ACK);
    }
}

#[test]
fn established_flows_of_one_host_leave_room_and_ports_for_the_others() {
    let capped = Settings {
        max_ports_per_host: Some(60_000),
        ..settings()
    };
    let rigs = [
        (small_table(settings()), ROOM + 500, "table_full"),
        (small_table(capped), ROOM + 500, "table_full"),
        (small_pool(None), 700, "no_free_port"),
    ];
    for (mut rig, count, reason) in rigs {
        let flows = (0..count).map(|port| flow(TCP, inside(HOG, port), remote(1, 80)));
        let held = Vec::from_iter(flows.filter_map(|it| try_connect(&mut rig, it)));
        assert!(rig.count(reason) > 100, "{reason}");
        for host in 1..=4 {
            rig.connect(flow(TCP, inside(host, 1000), remote(1, 80)));
        }
        for (flow, seen) in held {
            rig.back(flow, seen, ACK);
        }
    }
}
