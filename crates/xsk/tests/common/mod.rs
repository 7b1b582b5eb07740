//! Cables and packets for the tests.
#![allow(dead_code, reason = "each test file uses a part")]

use std::time::Duration;

use twinpath_lab::{Link, Namespace, Veth, wait_until};
use twinpath_xsk::{Frame, Interface, Receiver, Sender, SocketOptions, Umem, UmemOptions};

pub const PATIENCE: Duration = Duration::from_secs(5);

/// A veth pair in a quiet namespace: sockets go on `near`, and `far` plays the network.
pub struct Cable {
    pub near: Link,
    pub far: Link,
    pub interface: Interface,
}

impl Cable {
    pub fn new(namespace: &Namespace, name: &str, veth: Veth) -> Self {
        let far = format!("{name}-far");
        let (near, far) = veth.connect(namespace, name, namespace, &far).unwrap();
        let interface = namespace.run(|| Interface::by_name(name)).unwrap();
        Self {
            near,
            far,
            interface,
        }
    }
}

/// Runs `test` inside a new namespace, with a cable named `a`.
pub fn with_cable(veth: Veth, test: impl FnOnce(&Cable)) {
    twinpath_lab::require_root!();
    let namespace = Namespace::without_ipv6().unwrap();
    let cable = Cable::new(&namespace, "a", veth);
    namespace.run(|| test(&cable));
}

/// A broadcast of the EtherType for local experiments. `serial` decides its length and bytes.
pub fn packet(serial: usize) -> Vec<u8> {
    let mut packet = vec![
        0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 2, 0, 0, 0, 0, 1, 0x88, 0xb5,
    ];
    packet.extend((serial as u32).to_be_bytes());
    let len = 1514 - serial * 97 % 1455;
    packet.extend((packet.len()..len).map(|at| (at + serial) as u8));
    packet
}

pub fn umem(frames: u32) -> (Umem, Vec<Frame>) {
    UmemOptions::new().create(frames).unwrap()
}

pub fn rings(size: u32) -> SocketOptions {
    SocketOptions::new()
        .rx_ring(size)
        .fill_ring(size)
        .tx_ring(size)
}

/// Frames from `free` that hold the packets `serials`.
pub fn load(umem: &Umem, free: &mut Vec<Frame>, serials: std::ops::Range<usize>) -> Vec<Frame> {
    let load = |serial| {
        let mut frame = free.pop().unwrap();
        umem.write(&mut frame, &packet(serial)).unwrap();
        frame
    };
    serials.map(load).collect()
}

pub fn receive(rx: &mut Receiver, count: usize) -> Vec<Frame> {
    let came = wait_until(PATIENCE, || rx.pending() >= count);
    assert!(came, "{} of {count} packets came", rx.pending());
    let mut frames = Vec::new();
    assert_eq!(rx.recv(&mut frames, count), count);
    frames
}

/// Sends all of `frames`, and waits for them to come back to `free`.
pub fn transmit(tx: &mut Sender, mut frames: Vec<Frame>, free: &mut Vec<Frame>) {
    let done = wait_until(PATIENCE, || {
        tx.send(&mut frames);
        tx.flush().unwrap();
        tx.complete(free);
        frames.is_empty() && tx.in_flight() == 0
    });
    assert!(
        done,
        "{} unsent, {} in flight",
        frames.len(),
        tx.in_flight()
    );
}

pub fn expect(wire: &twinpath_lab::PacketPort, serials: std::ops::Range<usize>) {
    for serial in serials {
        assert_eq!(
            wire.recv(PATIENCE).unwrap(),
            Some(packet(serial)),
            "packet {serial}"
        );
    }
}
