//! Fragments: their order, and their ids.

use super::*;

fn pieces(flow: Flow, flags: u8, id: u16) -> Vec<Ip> {
    match flow.protocol {
        ICMP => packet(flow, flags).fragments(id, 40),
        _ => of_length(flow, 140).fragments(id, 40),
    }
}

#[test]
fn fragments_pass_in_any_order() {
    let mut rig = Rig::new(settings());
    let mut id = 0;
    for protocol in [TCP, UDP, ICMP] {
        let own = flow(protocol, inside(1, 5000), remote(1, 80));
        let seen = rig.connect(own);
        for order in [[0, 1, 2], [2, 1, 0], [1, 0, 2]] {
            id += 1;
            let (sent, left) = (pieces(own, ACK, id), pieces(seen, ACK, id));
            for at in order {
                rig.translates(&sent[at], &left[at]);
            }
        }
        let replies = |flow: Flow, id| pieces(flow.reverse(), SYN | ACK, id);
        for (sent, arrived) in replies(seen, 1).iter().zip(replies(own, 1)) {
            rig.translates(sent, &arrived);
        }
    }
    assert_eq!(rig.count("fragments_renumbered"), 0);
}

#[test]
fn hosts_behind_one_address_do_not_share_an_id() {
    let mut rig = Rig::new(settings());
    let flows = (1..=20).map(|host| flow(UDP, inside(host, 5000), remote(1, 80)));
    let flows: Vec<_> = flows.map(|own| (own, rig.open(own))).collect();
    let mut ids = Vec::new();
    for (own, _) in &flows {
        let (_, frame) = rig.send_frame(pieces(*own, 0, 7)[2].frame());
        ids.push(u16::from_be_bytes([frame[L3 + 4], frame[L3 + 5]]));
    }
    assert_eq!((ids[0], BTreeSet::from_iter(&ids).len()), (7, 20));
    for at in 0..3 {
        for (&(own, seen), &id) in flows.iter().zip(&ids) {
            rig.translates(&pieces(own, 0, 7)[at], &pieces(seen, 0, id)[at]);
        }
    }
}
