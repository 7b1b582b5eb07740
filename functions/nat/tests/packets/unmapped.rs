//! Protocols of which only the address is translated.

use super::*;

const IP_IN_IP: u8 = 4;
const GRE: u8 = 47;
const ESP: u8 = 50;
const SCTP: u8 = 132;

/// SCTP's two ports are the same, so this does for either direction.
fn raw(protocol: u8, from: IpAddr, to: IpAddr) -> Ip {
    Ip::new(from, to, protocol, vec![1; 48])
}

#[test]
fn a_tunnel_passes_both_ways_with_its_fragments_and_errors() {
    let mut rig = Rig::new(settings());
    let (host, pool, peer) = (inside(1, 0).ip(), POOL[0].into(), remote(1, 0).ip());
    for protocol in [IP_IN_IP, GRE, ESP, SCTP] {
        let [sent, left] = [host, pool].map(|from| raw(protocol, from, peer));
        let [came, arrived] = [pool, host].map(|to| raw(protocol, peer, to));
        rig.passes(&came);
        for (from, to) in [(&sent, &left), (&came, &arrived)] {
            rig.translates(from, to);
            for (from, to) in from.fragments(9, 24).iter().zip(to.fragments(9, 24)) {
                rig.translates(from, &to);
            }
        }
        let refusal = |sender, about| error(Problem::Unreachable, sender, about, 999);
        rig.translates(&refusal(peer, &left), &refusal(peer, &sent));
        rig.translates(&refusal(host, &arrived), &refusal(pool, &came));
        rig.passes(&raw(protocol, remote(2, 0).ip(), pool));
    }
    assert_eq!((rig.sessions(), rig.mappings()), (4, 0));
}

#[test]
fn a_peer_has_one_tunnel_with_an_address_until_that_falls_silent() {
    let mut rig = Rig::new(settings());
    let [first, second] = [1, 2].map(|host| inside(host, 0).ip());
    let [peer, other] = [1, 2].map(|host| remote(host, 0).ip());
    let exchange = |rig: &mut Rig, host, peer| {
        for _ in 0..2 {
            rig.translates(&raw(GRE, host, peer), &raw(GRE, POOL[0].into(), peer));
            rig.translates(&raw(GRE, peer, POOL[0].into()), &raw(GRE, peer, host));
        }
    };
    exchange(&mut rig, first, peer);
    rig.drops(&raw(GRE, second, peer), "peer_in_use");
    exchange(&mut rig, second, other);
    let timeout = u64::from(settings().timeouts.udp) * 1_000_000_000;
    rig.now_ns += timeout - 2_000_000_000;
    rig.drops(&raw(GRE, second, peer), "peer_in_use");
    rig.now_ns += 4_000_000_000;
    exchange(&mut rig, second, peer);
}
