//! Direct server return.

use twinpath_balancer::service::Mode;
use twinpath_datapath::{Flow, Verdict};

use super::*;
use crate::frames::*;
use crate::twin::{TIMEOUTS, Twin};

/// Services of both IP versions, with one backend.
fn through(backend: IpAddr) -> Plan {
    let mut services = services_in(Mode::Dsr, &[1]);
    for service in &mut services {
        service.sources = vec![source(version(backend))];
        service.backends[0].address.set_ip(backend);
    }
    plan(services)
}

/// `inner` after a hop, in a tunnel to `backend`, with no flow label.
fn wrapped(inner: &Ip, backend: IpAddr) -> Ip {
    let protocol = if inner.src.is_ipv4() { 4 } else { 41 };
    let packet = inner.with(|ip| ip.ttl -= 1).packet();
    Ip::new(source(version(backend)), backend, protocol, packet).with(|outer| {
        outer.tags = inner.tags;
        outer.traffic_class = inner.traffic_class;
        outer.dont_fragment = inner.dont_fragment || inner.src.is_ipv6();
    })
}

/// Gives the outer header's flow label, or its identification.
#[track_caller]
pub fn wraps(twin: &mut Twin, inner: &Ip, backend: IpAddr) -> u32 {
    let (verdict, mut frame) = twin.send_frame(inner.frame());
    let (mut expected, ip) = (wrapped(inner, backend), &mut frame[L3 + 4 * inner.tags..]);
    let label = if backend.is_ipv4() {
        let id = u16::from_be_bytes([ip[4], ip[5]]);
        let (offset, more) = (0, false);
        expected.fragment = Some(Fragment { id, offset, more });
        id.into()
    } else {
        let first = u32::from_be_bytes(ip[..4].try_into().unwrap());
        ip[..4].copy_from_slice(&(first & !0xfffff).to_be_bytes());
        first & 0xfffff
    };
    assert_eq!((verdict, frame), (Verdict::Bounce, expected.frame()));
    label
}

fn backends() -> [IpAddr; 2] {
    VERSIONS.map(|v| v.host(BACKENDS, 1))
}

#[test]
fn either_version_travels_in_either_with_its_tags_dscp_and_ecn() {
    for backend in backends() {
        let mut twin = through(backend).start();
        for (v, protocol) in kinds() {
            let packet = data(v.request(protocol, 1000));
            let mut labels = Vec::new();
            // The last takes the short cut, if it is UDP and IPv4 all through.
            for (tags, traffic_class) in [(0, 0), (1, 0xb9), (2, 0x03), (0, 0xb9)] {
                let packet = packet.with(|ip| (ip.tags, ip.traffic_class) = (tags, traffic_class));
                labels.push(wraps(&mut twin, &packet, backend));
            }
            labels.push(wraps(&mut twin, &data(v.request(protocol, 1001)), backend));
            labels.dedup();
            assert_eq!(labels.len(), if backend.is_ipv4() { 1 } else { 2 });
            // What the backend sends from its own address is none of the session's.
            let stray = flow(protocol, (v.host(BACKENDS, 1), 0), (packet.src, 1000));
            twin.passes(&data(stray));
        }
    }
}

#[test]
fn fragments_are_wrapped_one_by_one_and_may_be_fragmented_again() {
    for (v, protocol) in kinds() {
        let backend = v.host(BACKENDS, 1);
        let mut twin = through(backend).start();
        let pieces = of_length(v.request(protocol, 1000), 300).fragments(7, 96);
        let wrap = |piece| wraps(&mut twin, piece, backend);
        let labels: Vec<_> = pieces.iter().map(wrap).collect();
        match v {
            Version::V4 => assert_eq!(labels, [1, 2, 3]),
            Version::V6 => assert_eq!(labels, [labels[0]; 3]),
        }
    }
}

#[test]
fn a_checksum_that_was_left_to_a_nic_is_done() {
    for backend in backends() {
        let mut twin = Plan {
            veth: true,
            ..through(backend)
        }
        .start();
        for (v, protocol) in kinds() {
            let whole = data(v.request(protocol, 1000));
            let expected = twin.send_frame(whole.frame());
            let addresses = [whole.src, whole.dst].map(|address| match address {
                IpAddr::V4(address) => address.octets().to_vec(),
                IpAddr::V6(address) => address.octets().to_vec(),
            });
            let sum = etherparse::checksum::Sum16BitWords::new()
                .add_slice(&addresses.concat())
                .add_4bytes([0, protocol, 0, whole.payload.len() as u8]);
            let partial = whole.with_checksum(u16::from_be(!sum.ones_complement()));
            assert_eq!(twin.send_frame(partial.frame()), expected);
        }
    }
}

/// What this host answers, out of the port that `about` came in by.
fn answer(problem: Problem, about: &Ip) -> Ip {
    let v = version(about.src);
    let quote = if v == Version::V4 {
        576 - 28
    } else {
        1280 - 48
    };
    error(problem, source(v), about, quote).with(|ip| {
        ip.macs.reverse();
        ip.tags = about.tags;
        ip.traffic_class = if v == Version::V4 { 0xc0 } else { 0 };
    })
}

#[test]
fn the_client_hears_of_the_tunnels_mtu_and_of_its_ttl() {
    for (backend, mtu) in backends().into_iter().zip([1480, 1460]) {
        let mut twin = through(backend).routed().start();
        for (v, protocol) in kinds() {
            let request = v.request(protocol, 1000);
            let (verdict, frame) = twin.send_frame(of_length(request, mtu).frame());
            assert_eq!((verdict, frame.len()), (Verdict::Redirect, L3 + 1500));
            assert_eq!(frame[..6], mac(BACKENDS, 1));

            let long = of_length(request, mtu + 1).with(|ip| ip.tags = 1);
            let hopped = long.with(|ip| ip.ttl -= 1);
            let too_big = answer(Problem::TooBig(mtu as u32), &hopped);
            twin.expect(&long, Verdict::Bounce, &too_big);

            let spent = data(request).with(|ip| ip.ttl = 1);
            let exceeded = answer(Problem::TimeExceeded, &spent);
            twin.expect(&spent, Verdict::Bounce, &exceeded);
        }
    }
    let mut twin = through(backends()[0]).routed().start();
    let long = of_length(Version::V4.request(UDP, 1000), 1500).with(|ip| ip.dont_fragment = false);
    assert_eq!(twin.send_frame(long.frame()).0, Verdict::Linux);
    assert_eq!(twin.count("slow_to_fragment"), 1);
}

#[test]
fn a_routers_complaint_about_the_tunnel_is_passed_to_the_client() {
    for (backend, overhead) in backends().into_iter().zip([20, 40]) {
        let mut twin = through(backend).start();
        let router = version(backend).host(FAR, 9);
        for (v, protocol) in kinds() {
            let inner = of_length(v.request(protocol, 1000), 1450);
            let complaint = |to| error(Problem::TooBig(1400), router, &wrapped(&inner, to), 500);
            twin.passes(&complaint(backend));
            wraps(&mut twin, &inner, backend);
            twin.passes(&complaint(router));

            let (problem, hopped) = (
                Problem::TooBig(1400 - overhead),
                inner.with(|ip| ip.ttl -= 1),
            );
            let relayed = error(problem, inner.dst, &hopped, 500 - overhead as usize);
            twin.translates(&complaint(backend), &relayed);
        }
    }
}

#[test]
fn an_error_about_a_reply_reaches_the_backend_that_sent_it() {
    let mut twin = plan(services_in(Mode::Dsr, &[1, 2, 3])).start();
    let mut flows = Vec::new();
    for (v, protocol) in kinds() {
        for request in (1000..1008).map(|port| v.request(protocol, port)) {
            let reply = data(request.reverse());
            let complaint = error(Problem::TooBig(1300), v.host(FAR, 9), &reply, 500);
            // As at a balancer that does not have the connection.
            let early = twin.send_frame(complaint.frame());
            assert_eq!(twin.session(request), None);
            twin.send_frame(data(request).frame());
            let backend = twin.session(request).unwrap().dst.ip();
            assert_eq!(twin.send_frame(complaint.frame()), early);
            wraps(&mut twin, &complaint, backend);
            wraps(&mut twin, &data(request), backend);
            flows.extend((protocol == TCP).then_some((complaint, backend)));
        }
    }
    // The session knows better than the hash.
    twin.reload(services_in(Mode::Dsr, &[4]));
    for (complaint, backend) in flows {
        wraps(&mut twin, &complaint, backend);
    }
}

#[test]
fn a_session_ages_by_what_the_client_sends() {
    let lives: [(_, &[u8], _); 9] = [
        (TCP, &[SYN, SYN], 30),
        (TCP, &[ACK], 30),
        (TCP, &[SYN, ACK], 240),
        (TCP, &[ACK, ACK], 240),
        (TCP, &[SYN, ACK, FIN | ACK, ACK, ACK], 30),
        (TCP, &[SYN, ACK, FIN | ACK, SYN, ACK], 240),
        (TCP, &[SYN, ACK, RST], 10),
        (UDP, &[0], 30),
        (UDP, &[0, 0], TIMEOUTS.udp),
    ];
    let mut twin = plan(services_in(Mode::Dsr, &[1])).start();
    for v in VERSIONS {
        for (protocol, packets, life) in lives {
            let request = v.request(protocol, 1000);
            for &flags in packets {
                wraps(
                    &mut twin,
                    &segment(request, flags, b""),
                    v.host(BACKENDS, 1),
                );
            }
            twin.wait(life);
            assert_eq!(twin.session_count(), 1, "{packets:?}");
            twin.wait(1);
            assert_eq!(twin.session_count(), 0, "{packets:?}");
        }
    }
}

#[test]
fn one_client_port_may_reach_one_backend_through_two_services() {
    let mut services = services_in(Mode::Dsr, &[1]);
    let second = |flow: Flow| Flow {
        dst: (flow.dst.ip(), 81).into(),
        ..flow
    };
    for mut service in services.clone() {
        service.address.set_port(81);
        services.push(service);
    }
    let mut twin = plan(services).start();
    for (v, protocol) in kinds() {
        let first = v.request(protocol, 1000);
        for request in [first, second(first), first, second(first)] {
            wraps(&mut twin, &data(request), v.host(BACKENDS, 1));
        }
    }
    assert_eq!(twin.count("sessions_opened"), 8);
}
