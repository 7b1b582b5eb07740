//! How long sessions and mappings last, with no process to end them.

use super::*;

/// A mapping outlives its sessions by less than this.
const SLACK: u32 = 16;

#[test]
fn a_flow_lasts_as_the_rfcs_ask_and_its_port_little_longer() {
    let open = [(true, SYN), (false, SYN | ACK), (true, ACK)];
    let then = |more: &[(bool, u8)]| [&open, more].concat();
    let lives = [
        (UDP, vec![(true, 0)], 300),
        (UDP, then(&[]), 300),
        (ICMP, then(&[]), 60),
        (TCP, vec![(true, SYN)], 240),
        (TCP, then(&[]), 7440),
        (TCP, then(&[(true, FIN | ACK), (false, ACK)]), 7440),
        (TCP, then(&[(true, FIN | ACK), (false, FIN | ACK)]), 240),
        (TCP, then(&[(false, RST)]), 240),
    ];
    let mut rig = Rig::new(settings());
    for (protocol, packets, life) in lives {
        let flow = flow(protocol, inside(1, 5000), remote(1, 80));
        let seen = rig.open(flow);
        for &(outwards, flags) in &packets {
            match outwards {
                true => rig.out(flow, seen, flags),
                false => rig.back(flow, seen, flags),
            }
        }
        rig.wait(life);
        assert_eq!((rig.sessions(), rig.mappings()), (1, 1), "{packets:?}");
        rig.wait(1);
        assert_eq!(rig.sessions(), 0, "{packets:?}");
        rig.wait(SLACK);
        assert_eq!(rig.mappings(), 0, "{packets:?}");
    }
}

#[test]
fn a_mapping_lasts_as_long_as_the_longest_of_its_flows() {
    let mut rig = Rig::new(settings());
    let to = |protocol, peer| flow(protocol, inside(1, 5000), remote(peer, 80));
    let seen = rig.connect(to(UDP, 1));
    for _ in 0..10 {
        rig.wait(290);
        rig.out(to(UDP, 1), seen, 0);
    }
    assert_eq!(rig.connect(to(UDP, 2)).src, seen.src);

    let [kept, closed] = [1, 2].map(|peer| rig.connect(to(TCP, peer)));
    rig.back(to(TCP, 2), closed, RST);
    rig.back(to(TCP, 2), closed, RST);
    rig.wait(7000);
    assert_eq!(rig.mappings(), 1);
    assert_eq!(rig.connect(to(TCP, 2)), closed);
    rig.out(to(TCP, 1), kept, RST);
    rig.out(to(TCP, 2), closed, RST);
    // The same ends may connect again, from either side.
    rig.back(to(TCP, 2), closed, SYN);
    rig.out(to(TCP, 2), closed, SYN | ACK);
    rig.back(to(TCP, 2), closed, ACK);
    rig.out(to(TCP, 2), closed, ACK);
    rig.wait(7440);
    rig.back(to(TCP, 2), closed, RST);
    rig.wait(241 + SLACK);
    assert_eq!(rig.mappings(), 0);
}

#[test]
fn strangers_and_errors_neither_renew_a_mapping_nor_end_it() {
    let mut rig = Rig::new(settings());
    let own = flow(UDP, inside(1, 5000), remote(1, 80));
    let seen = rig.connect(own);
    let from = |flow: Flow| error(Problem::Unreachable, own.dst.ip(), &data(flow), 28);
    for _ in 0..3 {
        rig.wait(100);
        rig.translates(&from(seen), &from(own));
        let dst = remote(2, 80);
        rig.back(Flow { dst, ..own }, Flow { dst, ..seen }, 0);
        assert_eq!(rig.sessions(), 1);
    }
    rig.wait(1 + SLACK);
    rig.drops(&data(seen.reverse()), "no_mapping");
}
