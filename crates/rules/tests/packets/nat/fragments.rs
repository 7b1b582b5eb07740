//! Fragments: their order, and their ids.

use twinpath_rules::nat::first_has_passed;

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

        // One that comes in early is handed over, to be sent again.
        let (sent, arrived) = (replies(seen, 2), replies(own, 2));
        assert_eq!(rig.send_frame(sent[1].frame()).0, Verdict::Drop);
        let pop = |nat: &Nat, _| Some(nat.tables().early_fragments.lock().unwrap().pop()?.packet);
        assert_eq!((rig.ask(pop), rig.ask(pop)), (Some(sent[1].packet()), None));
        let is_due = |rig: &Rig| {
            let (early, now) = (sent[1].packet(), seconds(rig.now_ns));
            rig.agreed(|side| first_has_passed(side.dataplane.first_fragments(), &early, now))
        };
        assert!(!is_due(&rig));
        rig.translates(&sent[0], &arrived[0]);
        assert!(is_due(&rig));
        rig.translates(&sent[1], &arrived[1]);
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
