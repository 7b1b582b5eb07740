//! What egress does about the host's filters and devices, and what it gives Linux.

use std::sync::Mutex;

use ipnet::IpNet;
use twinpath_datapath::egress::{
    self, Arrival, Device, Direction, EgressPort, Host, IpsecPolicy, Obstacles, RpFilter, Upper,
};
use twinpath_datapath::kernel::{self, Outbound};
use twinpath_datapath::{Flow, Verdict};
use twinpath_nat::tables::{Nat, Tables};

use super::*;
use crate::frames::*;
use crate::network::Version::{V4, V6};
use crate::twin::{Side, Twin};

/// A backend whose MAC address is not known.
const COLD: u8 = NEIGHBOURS + 1;
const MACVLAN: [u8; 6] = [0, 0, 0x5e, 0, 1, 51];

fn on_host(chain: Vec<Stage>, port: fn(&mut EgressPort), host: fn(&mut Host)) -> Twin {
    let routes = Some(port);
    let plan = Plan::of(chain);
    Plan {
        routes,
        host,
        ..plan
    }
    .start()
}

fn balancer(mode: Mode, backend: u8) -> Vec<Stage> {
    vec![Stage::Balancer(services_in(mode, &[backend]))]
}

fn between(v: Version, from: (u8, u8), to: (u8, u8)) -> Flow {
    flow(
        UDP,
        (v.host(from.0, from.1), 1000),
        (v.host(to.0, to.1), 53),
    )
}

fn filtered(port: &mut EgressPort) {
    port.device.arrival = [Arrival::Filtered; 2];
}

#[track_caller]
fn goes_to_linux(twin: &mut Twin, input: &Ip, seen: &Ip, counter: &str) {
    let before = twin.count(counter);
    twin.expect(input, Verdict::Linux, seen);
    assert_eq!(twin.count(counter), before + 1, "{counter}");
}

#[track_caller]
fn is_sent(twin: &mut Twin, ip: &Ip) {
    let (verdict, _) = twin.send_frame(ip.frame());
    assert!(
        matches!(verdict, Verdict::Redirect | Verdict::Bounce),
        "{verdict:?}: {ip:?}"
    );
}

/// Gives the packet of a frame that asks TC to send it by `port`.
#[track_caller]
fn is_redirected_at_tc(twin: &mut Twin, ip: &Ip, port: u16) -> Vec<u8> {
    let (verdict, frame) = twin.send_frame(ip.frame());
    let request = [&1500u16.to_ne_bytes()[..], &ifindex(port).to_ne_bytes()].concat();
    assert_eq!((verdict, &frame[6..12]), (Verdict::Linux, &request[..]));
    assert_ne!(frame[..6], port_mac(0));
    frame[L3..].to_vec()
}

#[test]
fn linux_sees_the_new_destination_and_the_old_source() {
    for mode in [Mode::Dnat, Mode::Snat, Mode::Dsr] {
        let mut twin = on_host(balancer(mode, 1), filtered, |_| ());
        for (v, protocol) in kinds() {
            let request = v.request(protocol, 1000);
            let mut seen = v.to_backend(request, 1);
            if mode == Mode::Dsr {
                seen.dst.set_port(request.dst.port());
            }
            let pieces = |flow| of_length(flow, 300).fragments(7, 96);
            let fragments = pieces(request).into_iter().zip(pieces(seen));
            for (input, seen) in fragments.chain([(data(request), data(seen))]) {
                goes_to_linux(&mut twin, &input, &seen, "slow_host_filter");
            }
            if mode == Mode::Dsr {
                continue;
            }
            let sent = twin.session(request).unwrap();
            let (reply, seen_reply) = (data(sent.reverse()), data(seen.reverse()));
            goes_to_linux(&mut twin, &reply, &seen_reply, "slow_host_filter");
            let refusal = |flow| error(Problem::Unreachable, seen.dst.ip(), &data(flow), 999);
            goes_to_linux(
                &mut twin,
                &refusal(sent),
                &refusal(seen),
                "slow_host_filter",
            );
        }
    }
}

#[test]
fn an_egress_chain_has_linux_forward_what_is_wrapped_and_no_more() {
    let chain = |port: &mut EgressPort| port.device.filters_tunnels = true;
    let mut wraps = on_host(balancer(Mode::Dsr, 1), chain, |_| ());
    let mut translates = on_host(balancer(Mode::Dnat, 1), chain, |_| ());
    for (v, protocol) in kinds() {
        let request = v.request(protocol, 1000);
        let mut seen = v.to_backend(request, 1);
        seen.dst.set_port(request.dst.port());
        goes_to_linux(&mut wraps, &data(request), &data(seen), "slow_host_filter");
        is_sent(&mut translates, &data(request));
    }
}

#[test]
fn linux_can_tell_a_visit_to_a_backend_from_the_service_s_flow() {
    let mut twin = on_host(balancer(Mode::Dnat, 1), filtered, |_| ());
    for (v, protocol) in kinds() {
        let request = v.request(protocol, 1000);
        let visit = v.to_backend(request, 1);
        for flow in [request, visit] {
            twin.send_frame(segment(flow, SYN, b"").frame());
        }
        let shown = twin.session(visit).unwrap();
        assert_ne!(shown, visit);
        for flags in [SYN | ACK, ACK, ACK] {
            let reply = segment(shown.reverse(), flags, b"");
            goes_to_linux(&mut twin, &reply, &reply, "slow_host_filter");
        }
    }
}

#[test]
fn a_source_that_nothing_would_translate_later_is_not_let_out() {
    let no_hook = |host: &mut Host| host.unhooked = vec![ifindex(1)];
    let mut twin = on_host(balancer(Mode::Snat, COLD), |_| (), no_hook);
    twin.drops(&data(V4.request(UDP, 1000)), "no_slow_path");
}

#[test]
fn each_ip_version_has_its_own_filters_and_forwarding() {
    let only_ipv6: [fn(&mut EgressPort); 2] = [
        |port| port.device.arrival[1] = Arrival::Filtered,
        |port| port.device.arrival[1] = Arrival::Closed,
    ];
    for port in only_ipv6 {
        let mut twin = on_host(vec![Stage::Router], port, |_| ());
        is_sent(&mut twin, &data(between(V4, (CLIENTS, 1), (FAR, 1))));
        // Even the error about its TTL is for Linux to send, or not.
        let ip = data(between(V6, (CLIENTS, 1), (FAR, 1))).with(|ip| ip.ttl = 1);
        goes_to_linux(&mut twin, &ip, &ip, "slow_host_filter");
    }
}

#[test]
fn a_qdisc_gets_only_what_leaves_by_its_port() {
    let shaped = |port: &mut EgressPort| port.device.shaped = [true; 2];
    let mut twin = on_host(vec![Stage::Router], shaped, |_| ());
    for v in VERSIONS {
        is_sent(&mut twin, &data(between(v, (CLIENTS, 1), (FAR, 1))));
        let back = data(between(v, (CLIENTS, 1), (CLIENTS, 2)));
        goes_to_linux(&mut twin, &back, &back, "slow_host_filter");
    }
}

#[test]
fn ignored_filters_do_not_get_a_packet_whose_neighbour_is_unknown() {
    let ignored = |port: &mut EgressPort| port.device.arrival = [Arrival::Ignored; 2];
    let mut twin = on_host(balancer(Mode::Snat, COLD), ignored, |_| ());
    for (v, protocol) in kinds() {
        let request = v.request(protocol, 1000);
        let expected = data(v.to_backend(request, COLD)).with(|ip| ip.ttl -= 1);
        let tagged = data(request).with(|ip| ip.tags = 1);
        assert_eq!(
            is_redirected_at_tc(&mut twin, &tagged, 1),
            expected.packet()
        );
    }
    assert_eq!(twin.count("resolved_past_filters"), 4);
}

#[test]
fn a_tunnel_never_meets_linux_s_check_of_its_source() {
    let closed = |port: &mut EgressPort| port.device.arrival = [Arrival::Closed; 2];
    for port in [|_: &mut EgressPort| (), closed] {
        let mut twin = on_host(balancer(Mode::Dsr, COLD), port, |_| ());
        for v in VERSIONS {
            let inner = data(v.request(UDP, 1000));
            let outer = is_redirected_at_tc(&mut twin, &inner, 1);
            assert!(outer.ends_with(&inner.with(|ip| ip.ttl -= 1).packet()));
        }
    }
}

#[test]
fn a_forged_source_is_left_to_linux_to_drop() {
    let modes: [(fn(&mut EgressPort), _); 3] = [
        (|_| (), [true, true, true]),
        (
            |port| port.device.rp_filter = RpFilter::Loose,
            [true, true, false],
        ),
        (
            |port| port.device.rp_filter = RpFilter::Strict,
            [true, false, false],
        ),
    ];
    for (port, passes) in modes {
        let mut chain = balancer(Mode::Snat, 1);
        chain.push(Stage::Router);
        let mut twin = on_host(chain, port, |_| ());
        let sources = [(CLIENTS, 1), (FAR, 1), (NO_ROUTE, 1), (SERVICES, 9)];
        for (from, passes) in sources.into_iter().zip(passes.into_iter().chain([false])) {
            let routed = between(V4, from, (BACKENDS, 1));
            let request = flow(UDP, routed.src, V4.request(UDP, 0).dst);
            // The second of a flow finds the session that the first has left.
            for (sent, seen) in [(routed, routed), (request, V4.to_backend(request, 1))].repeat(2) {
                match passes {
                    true => is_sent(&mut twin, &data(sent)),
                    false => goes_to_linux(&mut twin, &data(sent), &data(seen), "slow_rp_filter"),
                }
            }
            is_sent(&mut twin, &data(between(V6, from, (BACKENDS, 1))));
        }
    }
}

#[test]
fn a_tunnel_does_not_hide_a_forged_source() {
    let strict = |port: &mut EgressPort| port.device.rp_filter = RpFilter::Strict;
    let mut twin = on_host(balancer(Mode::Dsr, 1), strict, |_| ());
    let request = V4.request(UDP, 1000);
    is_sent(&mut twin, &data(request));
    for forged in [V4.host(FAR, 1), [224, 0, 0, 5].into()] {
        twin.drops(&data(flow(UDP, (forged, 1), request.dst)), "rp_filter");
    }
}

fn policy(direction: Direction, source: IpNet, destination: IpNet) -> IpsecPolicy {
    let [all, _] = IpsecPolicy::catch_all(direction, "");
    IpsecPolicy {
        source,
        destination,
        ..all
    }
}

fn for_each_version(host: &mut Host, policies: impl Fn(Version) -> Vec<IpsecPolicy>) {
    host.policies = lasting(VERSIONS.into_iter().flat_map(policies).collect());
}

/// A `Host` borrows its policies. LeakSanitizer accepts what a static still reaches.
fn lasting(policies: Vec<IpsecPolicy>) -> &'static [IpsecPolicy] {
    static ALL: Mutex<Vec<&[IpsecPolicy]>> = Mutex::new(Vec::new());
    let policies = &*policies.leak();
    ALL.lock().unwrap().push(policies);
    policies
}

#[test]
fn the_first_ipsec_policy_that_selects_a_packet_decides() {
    let host = |host: &mut Host| {
        for_each_version(host, |v| {
            let [clients, far] = [CLIENTS, FAR].map(|it| v.network(it));
            let dns_to_one = IpsecPolicy {
                protocol: UDP,
                destination_port: (53, u16::MAX),
                protects: false,
                ..policy(Direction::Out, clients, v.host(FAR, 2).into())
            };
            vec![
                dns_to_one,
                policy(Direction::Out, clients, far),
                policy(Direction::Forward, far, clients),
                policy(Direction::In, clients, v.network(BACKENDS)),
            ]
        })
    };
    let mut twin = on_host(vec![Stage::Router], |_| (), host);
    for v in VERSIONS {
        let bypassed = between(v, (CLIENTS, 1), (FAR, 2));
        for clear in [
            bypassed,
            between(v, (CLIENTS, 1), (BACKENDS, 1)),
            between(v, (BACKENDS, 1), (FAR, 1)),
        ] {
            is_sent(&mut twin, &data(clear));
        }
        for ip in [
            data(between(v, (CLIENTS, 1), (FAR, 1))),
            data(between(v, (FAR, 1), (CLIENTS, 1))),
            data(flow(TCP, bypassed.src, bypassed.dst)),
            data(flow(UDP, bypassed.src, (bypassed.dst.ip(), 54))),
            of_length(bypassed, 300).fragments(9, 96).remove(1),
        ] {
            goes_to_linux(&mut twin, &ip, &ip, "slow_ipsec");
        }
    }
}

#[test]
fn no_translation_takes_a_packet_past_an_ipsec_policy() {
    // Clients 1, 2 and 3 have a policy for the packet as it arrives, as Linux has it, and none.
    let host = |host: &mut Host| {
        for_each_version(host, |v| {
            let client = |number| v.host(CLIENTS, number).into();
            vec![
                policy(Direction::In, client(1), v.network(SERVICES)),
                policy(Direction::Out, client(2), v.network(BACKENDS)),
                policy(Direction::Out, source(v).into(), v.host(BACKENDS, 2).into()),
            ]
        })
    };
    let from = |v: Version, client| flow(UDP, (v.host(CLIENTS, client), 1), v.request(UDP, 0).dst);
    for mode in [Mode::Dnat, Mode::Snat, Mode::Dsr] {
        let mut twin = on_host(balancer(mode, 1), |_| (), host);
        for v in VERSIONS {
            twin.drops(&data(from(v, 1)), "ipsec_required");
            if mode != Mode::Dsr {
                let seen = data(v.to_backend(from(v, 2), 1));
                goes_to_linux(&mut twin, &data(from(v, 2)), &seen, "slow_ipsec");
            }
            is_sent(&mut twin, &data(from(v, 3)));
        }
    }
    // Backend 2 has a policy for what the packet becomes.
    for mode in [Mode::Snat, Mode::Dsr] {
        let mut twin = on_host(balancer(mode, 2), |_| (), host);
        twin.drops(&data(from(V4, 3)), "ipsec_required");
    }
}

fn add_policies(twin: &Twin, old: &[IpsecPolicy], new: &[IpsecPolicy]) {
    let new = Obstacles {
        policies: &IpsecPolicy::added(old, new),
        ..Obstacles::default()
    };
    (twin.sides.iter()).for_each(|side| egress::tighten(&side.egress, &new));
}

#[test]
fn a_new_ipsec_policy_holds_before_the_stage_is_made_anew() {
    let ignored = |port: &mut EgressPort| port.device.arrival = [Arrival::Ignored; 2];
    let mut chain = balancer(Mode::Dsr, 1);
    chain.push(Stage::Router);
    let mut twin = on_host(chain, ignored, |_| ());
    let client = |v: Version, number| v.host(CLIENTS, number).into();
    let far = |v, from, to| data(between(v, (CLIENTS, from), (FAR, to)));
    let served =
        |v: Version, from| data(flow(UDP, (v.host(CLIENTS, from), 1), v.request(UDP, 0).dst));
    for v in VERSIONS {
        let exception = IpsecPolicy {
            protects: false,
            ..policy(Direction::Forward, client(v, 2), v.network(FAR))
        };
        let new = [
            policy(Direction::Out, client(v, 1), v.host(FAR, 1).into()),
            policy(Direction::In, client(v, 1), v.network(SERVICES)),
        ];
        is_sent(&mut twin, &served(v, 1));
        add_policies(&twin, &[exception], &new);
        twin.drops(&served(v, 1), "ipsec_required");
        for ip in [far(v, 1, 1), far(v, 2, 2)] {
            goes_to_linux(&mut twin, &ip, &ip, "slow_ipsec");
        }
        for ip in [far(v, 1, 2), far(v, 3, 1), served(v, 3)] {
            is_sent(&mut twin, &ip);
        }
    }
    // More than it has room for.
    let many = (100..200).map(|it| policy(Direction::Out, client(V4, it), V4.network(FAR)));
    add_policies(&twin, &[], &Vec::from_iter(many));
    for ip in (100..200).map(|from| far(V4, from, 1)) {
        goes_to_linux(&mut twin, &ip, &ip, "slow_ipsec");
    }
}

#[test]
fn a_frame_for_a_macvlan_is_forwarded_by_that_device_s_rules() {
    let host = |host: &mut Host| {
        let upper = |last, is_direct, arrival| Upper {
            port: 0,
            device: Device {
                mac: [0, 0, 0x5e, 0, 1, last],
                ifindex: u32::from(last),
                arrival: [arrival; 2],
                ..Device::default()
            },
            is_direct,
        };
        host.uppers = vec![
            upper(53, false, Arrival::Open),
            upper(52, true, Arrival::Filtered),
            upper(MACVLAN[5], true, Arrival::Open),
        ];
    };
    let mut twin = on_host(balancer(Mode::Snat, 1), |_| (), host);
    for v in VERSIONS {
        let to = |flow, last| {
            data(flow).with(|ip| {
                ip.macs[0] = MACVLAN;
                ip.macs[0][5] = last;
            })
        };
        let request = v.request(UDP, 1000);
        is_sent(&mut twin, &to(request, MACVLAN[5]));
        for (last, counter) in [
            (52, "slow_host_filter"),
            (53, "slow_no_port"),
            (54, "slow_no_port"),
        ] {
            let seen = to(v.to_backend(request, 1), last);
            goes_to_linux(&mut twin, &to(request, last), &seen, counter);
        }
    }
}

#[test]
fn what_no_service_takes_does_not_go_back_to_its_router() {
    // Each of these has a service on port 80. The first is routed back by the port's own gateway.
    let addresses = |v: Version| [UPSTREAM, SERVICES, FAR, CLIENTS].map(|it| v.host(it, 1));
    let services = VERSIONS
        .into_iter()
        .flat_map(|v| addresses(v).map(|it| service(flow(UDP, (it, 0), (it, 80)), [v.backend(1)])));
    let balancer = Stage::Balancer(services.collect());
    for chain in [vec![balancer.clone()], vec![balancer, Stage::Router]] {
        let routes = chain.len() > 1;
        let mut twin = on_host(chain, |_| (), |_| ());
        for v in VERSIONS {
            let client = v.host(CLIENTS, 2);
            let to = |address, protocol, port| data(flow(protocol, (client, 1), (address, port)));
            let [routed, own, behind, beside] = addresses(v);
            is_sent(&mut twin, &to(routed, UDP, 80));
            for ip in [
                to(routed, UDP, 81),
                to(routed, TCP, 80),
                ping(client, routed),
            ] {
                twin.drops(&ip, "no_service");
            }
            twin.passes(&to(own, UDP, 81));
            for address in [behind, beside, v.host(UPSTREAM, 2)] {
                match routes {
                    true => is_sent(&mut twin, &to(address, UDP, 81)),
                    false => twin.passes(&to(address, UDP, 81)),
                }
            }
        }
    }
}

#[test]
fn the_programs_at_tc_take_less_than_half_of_the_verifier_s_budget() {
    twinpath_lab::require_root!();
    let ipsec = |host: &mut Host| {
        host.policies = lasting(IpsecPolicy::catch_all(Direction::Out, "").into())
    };
    let plan = Plan {
        routes: Some(filtered),
        host: ipsec,
        action_lines: 64,
        ..Plan::of(balancer(Mode::Snat, 1))
    };
    let twin = plan.start();
    let Side {
        dataplane,
        egress,
        functions,
        ..
    } = &twin.sides[0];
    let tables = Tables::restore(dataplane, "nat", 1 << 16).unwrap();
    let nat = Nat::compile(dataplane, crate::nat::settings(), &["eth0"], tables).unwrap();
    let functions = [nat.instance().clone(), functions[0].clone()];
    let stage = kernel::Egress::new(dataplane, egress).unwrap();
    let load = |ethernet, functions| {
        Outbound::load(dataplane, &stage, Default::default(), ethernet, functions).unwrap()
    };
    let outbound = [load(true, &functions[..]), load(false, &[])];
    let others = [
        stage.tc_redirect(dataplane),
        stage.replace(dataplane, egress),
        kernel::uplink_bypass(dataplane, egress),
    ];
    let others = others.map(Result::unwrap);
    let programs = outbound.iter().flat_map(Outbound::programs).chain(&others);
    let costs = Vec::from_iter(programs.map(|it| it.verified_instructions().unwrap()));
    println!("verified instructions: {costs:?}");
    assert!(costs.iter().all(|&cost| cost < 500_000), "{costs:?}");
}
