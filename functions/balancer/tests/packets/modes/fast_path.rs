//! The short cut of `session_fast_path.h`, against the whole way, which a tagged frame takes.

use fastrand::Rng;
use twinpath_datapath::{Flow, seconds};

use super::*;
use crate::frames::*;
use crate::network::Version::V4;
use crate::twin::{Side, TIMEOUTS, Twin, sized};

fn state_and_expiry(twin: &Twin, request: Flow) -> Option<(u32, u32)> {
    let entry = |side: &Side| side.sessions.get(&request.into(), seconds(twin.now_ns));
    twin.agreed(|side| entry(side).map(|entry| (entry.state(), entry.expiry())))
}

#[test]
fn the_short_cut_leaves_packets_and_sessions_as_the_whole_way_does() {
    const FLAGS: [u8; 10] = [ACK, ACK, ACK, ACK, ACK, ACK, SYN, SYN | ACK, FIN | ACK, RST];
    let mut rng = Rng::with_seed(1);
    for mode in [Mode::Dnat, Mode::Snat, Mode::Dsr] {
        let [mut plain, mut tagged] = [(); 2].map(|()| plan(services_in(mode, &[1, 2])).start());
        for _ in 0..sized(3000) {
            let request = V4.request([TCP, UDP][rng.usize(..2)], rng.u16(1000..1004));
            let reply = plain.session(request).map(|inside| inside.reverse());
            let flow = reply.filter(|_| rng.bool()).unwrap_or(request);
            let mut packet = segment(flow, FLAGS[rng.usize(..FLAGS.len())], b"?");
            if flow.protocol == UDP && rng.bool() {
                packet = packet.with_checksum(0);
            }
            let (verdict, frame) = plain.send_frame(packet.frame());
            let (expected, whole) = tagged.send_frame(packet.with(|ip| ip.tags = 1).frame());
            assert_eq!(verdict, expected, "{packet:?}");
            assert!(whole.ends_with(&frame[L3..]), "{packet:?}");
            let [after, expected] = [&plain, &tagged].map(|it| state_and_expiry(it, request));
            assert_eq!(after, expected, "{packet:?}");

            let pause = match rng.u8(..100) {
                0 => TIMEOUTS.udp,
                1..30 => 1,
                _ => 0,
            };
            plain.wait(pause);
            tagged.wait(pause);
        }
    }
}

#[test]
fn a_reply_to_port_zero_is_not_taken_for_direct_return() {
    let mut services = services_in(Mode::Dsr, &[2]);
    services.iter_mut().for_each(|it| it.address.set_port(81));
    services.extend(services_in(Mode::Dnat, &[1]));
    let mut twin = plan(services).start();
    let (request, inside) = (V4.request(UDP, 0), V4.to_backend(V4.request(UDP, 0), 1));
    for _ in 0..3 {
        twin.translates(&data(request), &data(inside));
        twin.translates(&data(inside.reverse()), &data(request.reverse()));
    }
}
