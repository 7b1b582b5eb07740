//! What veth cannot show, on two NICs that are cabled together, up, and otherwise idle.
//!
//! `make test-vm` runs it on emulated NICs. On others, `TWINPATH_XSK_NICS="eth0 eth1 zero-copy"`
//! names them, and the mode that both should get.

mod common;

use std::env;

use common::*;
use twinpath_lab::{Namespace, Veth, require_nics, require_root, scaled, wait_until};
use twinpath_xsk::{Frame, Interface, Mode, Port, Redirect, UmemOptions, Wait, Waiter};

#[test]
fn two_cabled_nics() {
    if let Ok(setting) = env::var("TWINPATH_XSK_NICS") {
        return use_nics(&setting);
    }
    let nics = require_nics!();
    let namespace = Namespace::without_ipv6().unwrap();
    let _cable = nics
        .connect(0, [(&namespace, "a"), (&namespace, "b")])
        .unwrap();
    namespace.run(|| use_nics(&format!("a b {}", nics.sockets)));
}

fn use_nics(setting: &str) {
    require_root!();
    let (a, b, mode) = match setting.split(' ').collect::<Vec<_>>()[..] {
        [a, b, "zero-copy"] => (a, b, Mode::ZeroCopy),
        [a, b, "copy"] => (a, b, Mode::Copy),
        _ => panic!("TWINPATH_XSK_NICS is {setting:?}: use \"NIC NIC zero-copy|copy\""),
    };
    for wait in [Wait::Poll, Wait::Spin, Wait::BusyPoll] {
        for need_wakeup in [true, false] {
            exchange([a, b], mode, wait, need_wakeup);
        }
    }
    forward_beside_veth([a, b], mode);
    small_frames_cut_no_packet(a, b);
}

/// A driver that cannot fill a 2048-byte frame under zero-copy must get copy mode.
fn small_frames_cut_no_packet(a: &str, b: &str) {
    let (mut port, b) = (Port::open(a).unwrap(), Interface::by_name(b).unwrap());
    let redirect = Redirect::attach(&b, None).unwrap();
    let (umem, mut free) = umem(512);
    let (mut rx, _) = rings(512).bind(&umem, &b, 0, &mut free).unwrap();
    redirect.insert(&rx).unwrap();
    let mut waiter = Waiter::new();
    let linked = wait_until(PATIENCE, || {
        port.send(&packet(0)).is_ok()
            && waiter
                .wait([&rx], None, Some(PATIENCE / 10))
                .unwrap()
                .packets
    });
    assert!(linked, "nothing gets through");
    assert_eq!(umem.packet(&receive(&mut rx, 1)[0]), packet(0));
    println!("2048-byte frames: {}", rx.socket().mode());
}

/// Sends more packets than a ring holds, from one NIC to the other.
fn exchange(names: [&str; 2], mode: Mode, wait: Wait, need_wakeup: bool) {
    let options = rings(512).wait(wait).need_wakeup(need_wakeup);
    let [mut a, mut b] = names.map(|name| Port::open_with(name, options, None).unwrap());
    assert_eq!((a.mode(), b.mode()), (mode, mode));
    let mut buffer = [0; 4096];
    // Binding may reset a NIC, and the link takes a while to come back.
    let linked = wait_until(PATIENCE, || {
        a.send(&packet(9999)).is_ok()
            && b.recv_timeout(&mut buffer, PATIENCE / 10)
                .unwrap()
                .is_some()
    });
    assert!(linked, "nothing gets through");
    for burst in (0..1200).step_by(40).map(|first| first..first + 40) {
        burst
            .clone()
            .for_each(|serial| a.send(&packet(serial)).unwrap());
        let mut next = || {
            let len = b.recv_timeout(&mut buffer, scaled(PATIENCE)).unwrap();
            len.map(|len| buffer[..len].to_vec())
        };
        let mut packets = std::iter::from_fn(&mut next).filter(|got| *got != packet(9999));
        for serial in burst {
            assert_eq!(
                packets.next(),
                Some(packet(serial)),
                "{wait}: packet {serial}"
            );
        }
    }
    let napi = b.sockets().next().unwrap().napi_id();
    println!(
        "{mode}, {} XDP, {wait}, need_wakeup {need_wakeup}: NAPI {napi:?}",
        b.hook()
    );
}

/// Whichever binds first, each device of one UMEM gets its own best mode.
fn forward_beside_veth(names: [&str; 2], mode: Mode) {
    let namespace = Namespace::without_ipv6().unwrap();
    let veth = Cable::new(&namespace, "v", Veth::new().queues(2));
    let [a, b] = names.map(|name| Interface::by_name(name).unwrap());
    let [_program, redirect] = [&a, &b].map(|nic| Redirect::attach(nic, None).unwrap());
    let (umem, mut free) = UmemOptions::new().suit(&a).suit(&b).create(2048).unwrap();
    let on_veth = |queue| namespace.run(|| rings(64).bind_sender(&umem, &veth.interface, queue));

    let before = on_veth(0).unwrap();
    let (_, mut tx) = rings(512).bind(&umem, &a, 0, &mut free).unwrap();
    let (mut rx, _) = rings(512).bind(&umem, &b, 0, &mut free).unwrap();
    let mut after = on_veth(1).unwrap();
    redirect.insert(&rx).unwrap();
    let sockets = [before.socket(), tx.socket(), rx.socket(), after.socket()];
    assert_eq!(
        sockets.map(|socket| socket.mode()),
        [Mode::Copy, mode, mode, Mode::Copy]
    );
    let shares = sockets.map(|socket| socket.shares_registration());
    assert_eq!(shares, [false, mode == Mode::Copy, true, true]);

    let mut waiter = Waiter::new();
    let linked = wait_until(PATIENCE, || {
        tx.send(&mut load(&umem, &mut free, 0..1));
        tx.flush().is_ok()
            && waiter
                .wait([&rx], None, Some(PATIENCE / 10))
                .unwrap()
                .packets
    });
    assert!(linked, "nothing gets through");
    let mut outgoing = load(&umem, &mut free, 1..51);
    assert_eq!(tx.send(&mut outgoing), 50);
    let mut frames: Vec<Frame> = Vec::new();
    let came = wait_until(PATIENCE, || {
        tx.flush().unwrap();
        rx.recv(&mut frames, 64);
        frames.retain(|frame| umem.packet(frame) != packet(0));
        frames.len() == 50
    });
    assert!(came, "{} of 50 packets came", frames.len());
    let wire = veth.far.port().unwrap();
    transmit(&mut after, frames, &mut free);
    expect(&wire, 1..51);
    println!("{} on {}", a.driver().unwrap_or("no driver"), umem.pages());
}
