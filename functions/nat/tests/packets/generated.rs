//! Generated and damaged frames, through tables that are too small for them.

use fastrand::Rng;
use twinpath_datapath::Packet;

use super::*;
use crate::chain::damage;
use crate::twin::sized;

/// Among few enough hosts and ports that they meet one another's sessions.
fn generate(rng: &mut Rng) -> Vec<Ip> {
    let mut end = || match rng.u8(..3) {
        0 => inside(rng.u8(1..5), rng.u16(..8)),
        1 => remote(rng.u8(1..3), rng.u16(..2)),
        _ => (POOL[0], rng.u16(1999..2011)).into(),
    };
    let (src, dst) = (end(), end());
    let flow = flow(rng.choice([TCP, UDP, ICMP]).unwrap(), src, dst);
    let flags = [SYN, SYN | ACK, ACK, ACK, FIN | ACK, RST];
    let mut ip = packet(flow, rng.choice(flags).unwrap());
    if rng.u8(..6) == 0 {
        ip = error(Problem::Unreachable, ip.dst, &ip, rng.usize(..80));
    }
    ip.extras = vec![1; rng.usize(..12).saturating_sub(9)];
    if rng.u8(..6) > 0 {
        return vec![ip];
    }
    let mut pieces = ip.fragments(rng.u16(..20), 24);
    rng.shuffle(&mut pieces);
    pieces
}

#[test]
fn the_engines_agree_and_no_inside_address_gets_out() {
    let plan = Plan {
        max_sessions: 40,
        ..Plan::of([])
    };
    let settings = Settings {
        ports: Some(2000..=2006),
        max_ports_per_host: Some(8),
        forwards: vec![forward(UDP, 1999, inside(1, 0))],
        ..settings()
    };
    let mut rig = Rig::on(plan, settings.clone());
    let (rng, mut packets) = (&mut Rng::with_seed(1), Vec::new());
    for _ in 0..sized(60_000).max(15_000) {
        for ip in generate(rng) {
            rig.now_ns += 200_000_000;
            packets.push(Packet {
                bytes: if rng.bool() {
                    ip.frame()
                } else {
                    damage(rng, &ip)
                },
                missing: 0,
                now_ns: rig.now_ns,
            });
        }
    }
    for (verdict, frame) in rig.run(&packets) {
        let address = |at| Ipv4Addr::from(<[u8; 4]>::try_from(&frame[L3 + at..][..4]).unwrap());
        let (src, dst) = (address(12), address(16));
        let routable = !matches!(dst.octets()[0], 0 | 127 | 224..);
        let leaves = routable && dst != POOL[0] && !settings.is_inside(dst);
        if verdict != Verdict::Drop && frame[12..14] == [8, 0] && leaves {
            assert!(!settings.is_inside(src), "{frame:02x?}");
        }
    }
    assert!(rig.sessions() > 0 && rig.mappings() > 0);
    assert!(rig.ask(|nat, _| nat.tables().sessions.evicted()) > 0);
    for reached in [
        "ports_reclaimed",
        "no_free_port",
        "host_at_cap",
        "untranslatable",
        "bad_icmp_error",
        "icmp_errors_translated",
        "hairpinned",
        "fragments_renumbered",
    ] {
        assert!(rig.count(reached) > 0, "no frame reached {reached}");
    }
}
