//! Ports that run out, that a cap withholds, and that are the host's.

use super::*;

fn nth(protocol: u8, host: u8, port: u16) -> Flow {
    flow(protocol, inside(host, port), remote(1, 80))
}

#[test]
fn an_exhausted_pool_refuses_new_flows_and_keeps_the_old() {
    let mut rig = Rig::new(Settings {
        ports: Some(2000..=2054),
        forwards: vec![forward(UDP, 2050, inside(9, 53))],
        ..settings()
    });
    // All are even, so the second half must do without their parity.
    let flows: Vec<_> = (0..54).map(|port| nth(UDP, 1, 2 * port)).collect();
    let seen: Vec<_> = flows.iter().map(|&flow| rig.connect(flow)).collect();
    let ports: BTreeSet<_> = seen.iter().map(|flow| flow.src.port()).collect();
    assert_eq!(ports, (2000..=2054).filter(|&port| port != 2050).collect());
    rig.drops(&data(nth(UDP, 2, 1)), "no_free_port");
    rig.connect(nth(TCP, 2, 1));
    for (&flow, &seen) in flows.iter().zip(&seen) {
        rig.back(flow, seen, 0);
    }
    rig.wait(320);
    rig.connect(nth(UDP, 2, 1));
}

#[test]
fn a_full_table_refuses_new_flows_and_gives_up_none_that_is_established() {
    let plan = Plan {
        max_sessions: 50,
        ..Plan::of([])
    };
    let mut rig = Rig::on(plan, settings());
    let flows = (0..50).map(|port| {
        flow(
            [TCP, UDP][usize::from(port % 2)],
            inside(1, 1),
            remote(1, port),
        )
    });
    let flows: Vec<_> = flows.map(|flow| (flow, rig.connect(flow))).collect();
    for port in 0..100 {
        rig.drops(&packet(nth(TCP, 2, port), SYN), "table_full");
    }
    // What they were offered is soon free again.
    rig.wait(2);
    assert_eq!(rig.mappings(), 2);
    for (flow, seen) in flows {
        rig.back(flow, seen, SYN | ACK);
    }
}

#[test]
fn answers_to_a_flood_of_syns_give_way() {
    let plan = Plan {
        max_sessions: 50,
        ..Plan::of([])
    };
    let mut rig = Rig::on(plan, settings());
    let own = nth(TCP, 1, 1);
    let seen = rig.connect(own);
    for port in 0..200 {
        let dst = remote(2, port);
        rig.back(Flow { dst, ..own }, Flow { dst, ..seen }, SYN);
        rig.out(Flow { dst, ..own }, Flow { dst, ..seen }, SYN | ACK);
    }
    rig.connect(nth(TCP, 2, 1));
    assert!(rig.ask(|nat, now| nat.tables().sessions.get(&own.into(), now).is_some()));
}

#[test]
fn the_cap_counts_live_mappings_of_one_host() {
    let mut rig = Rig::new(Settings {
        max_ports_per_host: Some(30),
        ..settings()
    });
    let fill = |rig: &mut Rig, protocol, host, first: u16| {
        let opens = |&port: &u16| rig.try_out(nth(protocol, host, port), SYN).is_some();
        (first..first + 40).filter(opens).count()
    };
    for port in 0..10 {
        rig.connect(nth(TCP, 1, port));
        rig.connect(nth(UDP, 1, port));
    }
    assert_eq!(fill(&mut rig, ICMP, 1, 100), 10);
    assert_eq!(rig.drops_by_reason(), [("host_at_cap", 30)].into());
    assert_eq!(fill(&mut rig, UDP, 2, 100), 30);
    // Another flow on a port that it has costs none.
    rig.connect(flow(UDP, inside(1, 0), remote(2, 80)));

    rig.wait(80);
    assert_eq!(fill(&mut rig, UDP, 1, 200), 10);
    // One of the UDP flows goes on, and one of the connections is closed.
    rig.wait(200);
    rig.open(nth(UDP, 1, 0));
    rig.try_out(nth(TCP, 1, 0), RST).unwrap();
    rig.wait(260);
    assert_eq!(fill(&mut rig, UDP, 1, 300), 20);
    rig.wait(7440);
    assert_eq!(fill(&mut rig, UDP, 1, 400), 30);
}

#[test]
fn on_an_address_of_the_host_it_takes_only_spare_ports() {
    let mut rig = Rig::new(settings());
    let set_spare = |rig: &Rig, ports: BTreeSet<u16>| {
        for nat in &rig.nats {
            nat.set_host(&[POOL[0]].into(), &ports);
        }
    };
    let spare = settings().shared_ports();
    set_spare(&rig, spare.clone());
    for port in 0..500 {
        for protocol in [TCP, UDP, ICMP] {
            assert!(spare.contains(&rig.open(nth(protocol, 1, port)).src.port()));
        }
    }
    let own = nth(UDP, 1, 0);
    let seen = rig.connect(own);
    let used: BTreeSet<_> = (0..500)
        .map(|p| rig.open(nth(UDP, 1, p)).src.port())
        .collect();
    let unused = *spare.difference(&used).next().unwrap();
    for port in [22, 2152, 40_000, unused] {
        for from in [remote(1, 80), inside(1, 0)] {
            rig.passes(&data(flow(UDP, from, (POOL[0], port))));
        }
    }

    // The host begins to listen on a port that is mapped. The flow goes on, and the rest is its own.
    set_spare(&rig, &spare - &[seen.src.port()].into());
    rig.back(own, seen, 0);
    rig.passes(&data(flow(UDP, remote(2, 80), seen.src)));
}
