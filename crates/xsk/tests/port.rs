//! The plain API, on veth.

mod common;

use std::collections::BTreeSet;
use std::time::Duration;

use common::*;
use twinpath_lab::{Veth, scaled};
use twinpath_xsk::{Error, Hook, Interface, Mode, Port, Wait};

fn recv(port: &mut Port) -> Vec<u8> {
    let mut buffer = [0; 4096];
    let len = port.recv_timeout(&mut buffer, scaled(PATIENCE)).unwrap();
    buffer[..len.expect("no packet came")].to_vec()
}

/// Echoes many times more packets than `port` has frames.
fn echo(cable: &Cable, mut port: Port) {
    let wire = cable.far.port().unwrap();
    for serial in 0..300 {
        wire.send(&packet(serial)).unwrap();
        let received = recv(&mut port);
        port.send(&received).unwrap();
        expect(&wire, serial..serial + 1);
    }
    assert_eq!(port.recv_timeout(&mut [], Duration::ZERO).unwrap(), None);
}

#[test]
fn echoes_with_each_wait_hook_and_wakeup_setting() {
    with_cable(Veth::new(), |cable| {
        for wait in [Wait::Poll, Wait::Spin, Wait::BusyPoll] {
            for (hook, need_wakeup) in [
                (Hook::Native, true),
                (Hook::Native, false),
                (Hook::Generic, true),
            ] {
                // Each round also binds a queue that was closed just before.
                let options = rings(16).wait(wait).need_wakeup(need_wakeup);
                let port = Port::open_with("a", options, Some(hook)).unwrap();
                assert_eq!((port.mode(), port.hook()), (Mode::Copy, hook));
                echo(cable, port);
            }
        }
    });
}

#[test]
fn linux_gets_packets_only_once_the_port_is_closed() {
    with_cable(Veth::new(), |cable| {
        let (wire, linux) = (cable.far.port().unwrap(), cable.near.port().unwrap());
        let mut port = Port::open("a").unwrap();
        assert_eq!(port.hook(), Hook::Native);
        wire.send(&packet(0)).unwrap();
        assert_eq!(recv(&mut port), packet(0));
        drop(port);
        wire.send(&packet(1)).unwrap();
        expect(&linux, 1..2);
    });
}

#[test]
fn falls_back_to_generic_xdp() {
    with_cable(Veth::new(), |cable| {
        let lo = cable.near.namespace().link("lo").unwrap();
        lo.set_mtu(1500).unwrap();
        let error = Port::open_with("lo", rings(16), Some(Hook::Native)).unwrap_err();
        assert!(error.to_string().contains("allow generic XDP"), "{error}");

        let mut port = Port::open("lo").unwrap();
        assert_eq!((port.mode(), port.hook()), (Mode::Copy, Hook::Generic));
        port.send(&packet(0)).unwrap();
        assert_eq!(recv(&mut port), packet(0));
    });
}

#[test]
fn receives_from_every_queue() {
    with_cable(Veth::new().queues(4), |_| {
        let mut port = Port::open("a").unwrap();
        assert_eq!(port.sockets().count(), 4);
        // A packet arrives on the veth queue with the number of the one that it left by.
        let far = Interface::by_name("a-far").unwrap();
        let (umem, mut free) = umem(4);
        for queue in 0..4 {
            let mut tx = rings(4).bind_sender(&umem, &far, queue as u32).unwrap();
            transmit(&mut tx, load(&umem, &mut free, queue..queue + 1), &mut free);
        }
        let received: BTreeSet<_> = (0..4).map(|_| recv(&mut port)).collect();
        assert_eq!(received, (0..4).map(packet).collect());
    });
}

#[test]
fn takes_larger_frames_for_a_larger_mtu() {
    with_cable(Veth::new().mtu(3000), |cable| {
        let mut port = Port::open("a").unwrap();
        let mut large = packet(0);
        large.resize(3014, 7);
        cable.far.port().unwrap().send(&large).unwrap();
        assert_eq!(recv(&mut port), large);
    });
}

#[test]
fn a_wrong_length_loses_nothing() {
    with_cable(Veth::new(), |cable| {
        let (wire, mut port) = (cable.far.port().unwrap(), Port::open("a").unwrap());
        wire.send(&packet(0)).unwrap();
        let short = port.recv_timeout(&mut [0; 100], scaled(PATIENCE));
        assert!(
            matches!(
                short,
                Err(Error::TooLong {
                    len: 1514,
                    room: 100
                })
            ),
            "{short:?}"
        );
        assert_eq!(recv(&mut port), packet(0));

        assert!(matches!(port.send(&[0; 13]), Err(Error::Invalid { .. })));
        assert!(matches!(port.send(&[0; 1600]), Err(Error::TooLong { .. })));
        port.send(&packet(1)).unwrap();
        expect(&wire, 1..2);
    });
}

#[test]
fn reports_an_interface_that_is_down_or_gone() {
    with_cable(Veth::new(), |cable| {
        let mut port = Port::open("a").unwrap();
        cable.near.set_down().unwrap();
        let error = port.send(&packet(0)).unwrap_err();
        assert_eq!(
            error.to_string(),
            "a is down; bring it up with `ip link set a up`"
        );
        cable.near.clone().delete().unwrap();
        let gone = port.recv_timeout(&mut [0; 4096], scaled(PATIENCE));
        assert!(matches!(gone, Err(Error::Removed { .. })), "{gone:?}");
    });
}
