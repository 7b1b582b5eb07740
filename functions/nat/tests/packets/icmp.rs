//! ICMP errors, in both directions and round a hairpin.

use super::*;
use crate::network::{OWN, mac, port_mac};

#[test]
fn an_error_is_translated_with_its_quote_in_either_direction() {
    let mut rig = Rig::new(settings());
    for protocol in [TCP, UDP, ICMP] {
        let own = flow(protocol, inside(1, 5000), remote(1, 80));
        let seen = rig.connect(own);
        for (options, length) in [(0, 28), (0, 500), (2, 36)] {
            let about = |problem, sender: SocketAddr, flow, flags| {
                let quoted = packet(flow, flags).with(|ip| ip.extras = vec![1; options]);
                error(problem, sender.ip(), &quoted, length)
            };
            for problem in [Problem::TimeExceeded, Problem::TooBig(1300)] {
                for router in [remote(1, 0), remote(7, 0)] {
                    rig.translates(
                        &about(problem, router, seen, ACK),
                        &about(problem, router, own, ACK),
                    );
                }
                for router in [inside(1, 0), inside(7, 0)] {
                    rig.translates(
                        &about(problem, router, own.reverse(), SYN | ACK),
                        &about(problem, seen.src, seen.reverse(), SYN | ACK),
                    );
                }
            }
        }
    }
    assert_eq!(rig.count("icmp_errors_translated"), 72);
}

fn unreachable(about: Flow) -> Ip {
    error(Problem::Unreachable, about.dst.ip(), &data(about), 100)
}

#[test]
fn an_error_follows_a_forward_and_a_hairpin() {
    let server = inside(9, 53);
    let mut rig = Rig::new(Settings {
        forwards: vec![forward(UDP, 53, server)],
        ..settings()
    });
    let seen = rig.open(flow(UDP, inside(1, 5000), remote(1, 80))).src;
    for (client, as_seen) in [(remote(2, 9), remote(2, 9)), (inside(1, 5000), seen)] {
        let (asked, served) = (flow(UDP, client, (POOL[0], 53)), flow(UDP, as_seen, server));
        rig.out(asked, served, 0);
        rig.translates(&unreachable(served), &unreachable(asked));
        rig.translates(
            &unreachable(asked.reverse()),
            &unreachable(served.reverse()),
        );
    }
}

#[test]
fn an_error_that_is_damaged_or_about_nothing_goes_nowhere() {
    let mut rig = Rig::new(settings());
    let own = flow(UDP, inside(1, 5000), remote(1, 80));
    let seen = rig.connect(own);
    let damaged = unreachable(seen).with(|ip| ip.payload[2] ^= 1);
    rig.drops(&damaged, "bad_icmp_error");
    let mut quote = data(seen).packet();
    quote[10] ^= 1;
    let bad_quote = icmp(seen.dst.ip(), seen.src.ip(), [3, 3], 0, &quote);
    rig.drops(&bad_quote, "bad_icmp_error");

    let unmapped = flow(UDP, (POOL[0], seen.src.port() ^ 1), own.dst);
    rig.drops(&unreachable(unmapped), "no_mapping");
    rig.drops(
        &unreachable(flow(UDP, own.dst, inside(1, 5001))),
        "no_mapping",
    );
    // The host's own ping.
    rig.passes(&packet(flow(ICMP, own.dst, seen.src), SYN | ACK));
}

#[test]
fn the_error_for_a_spent_ttl_quotes_the_packet_as_it_was_sent() {
    let mut rig = Rig::on(Plan::of([]).routed(), settings());
    for protocol in [TCP, UDP, ICMP] {
        let sent = packet(flow(protocol, inside(1, 5000), remote(1, 80)), SYN);
        let sent = sent.with(|ip| ip.ttl = 1);
        let answer = error(Problem::TimeExceeded, V4.host(CLIENTS, OWN), &sent, 548).with(|ip| {
            ip.macs = [mac(CLIENTS, 1), port_mac(0)];
            ip.traffic_class = 0xc0;
        });
        rig.expect(&sent, Verdict::Bounce, &answer);
    }
}
