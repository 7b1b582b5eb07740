//! What it costs a queue's other traffic when a socket opens or closes. `make bench-sockets` runs it.
//!
//! Datagrams cross a cable to Linux at a steady rate, through an XDP program that lets
//! them pass. The socket is never put into the program's map, so all that they suffer is what the
//! driver does to the queue.

mod common;

use std::net::UdpSocket;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use common::*;
use twinpath_lab::{Link, Namespace, Nics, Veth, require_root};
use twinpath_xsk::{Interface, Redirect, UmemOptions};

const ROUNDS: usize = 9;
const INTERVAL: Duration = Duration::from_millis(1);
/// Traffic before and after each event. The kernel frees a closed socket's queue in its own time.
const MARGINS: [Duration; 2] = [Duration::from_millis(50), Duration::from_millis(700)];
const SILENCE: Duration = Duration::from_millis(200);
const RECEIVER: &str = "192.0.2.2:7";

#[test]
#[ignore = "a measurement: run `make bench-sockets`"]
fn opening_and_closing() {
    require_root!();
    let [far, near] = [(); 2].map(|()| Namespace::without_ipv6().unwrap());
    let nics = Nics::of_guest();
    let cable = nics.map(|nics| nics.connect(0, [(&far, "far"), (&near, "near")]).unwrap());
    let [sending, receiving] = match &cable {
        Some(cable) => cable.ends(),
        None => (Veth::new().connect(&far, "far", &near, "near").unwrap()).into(),
    };
    near.run(|| measure(&sending, &receiving));
}

fn measure(sending: &Link, receiving: &Link) {
    let interface = Interface::by_name(receiving.name()).unwrap();
    let _program = Redirect::attach(&interface, None).unwrap();
    for (link, address) in [(sending, "192.0.2.1/24"), (receiving, "192.0.2.2/24")] {
        link.wait_for_nic().unwrap();
        link.add_address(address).unwrap();
    }
    sending.add_neighbour("192.0.2.2", receiving.mac()).unwrap();
    let sender = sending.namespace().run(|| UdpSocket::bind("192.0.2.1:7"));
    let stream = Stream {
        sender: sender.unwrap(),
        receiver: UdpSocket::bind(RECEIVER).unwrap(),
    };
    stream.receiver.set_read_timeout(Some(SILENCE)).unwrap();
    enlarge_buffer(&stream.receiver);

    let (mut costs, mut mode) = ([const { Vec::new() }; 3], None);
    for _ in 0..ROUNDS {
        let queues = interface.rx_queues();
        let options = UmemOptions::new().suit(&interface);
        let (umem, mut free) = options.create(512 * queues).unwrap();
        let bind = |queue| {
            rings(512)
                .bind(&umem, &interface, queue, &mut free)
                .unwrap()
        };
        let mut sockets = Vec::new();
        costs[0].push(stream.around(|| ()));
        costs[1].push(stream.around(|| sockets.extend((0..queues).map(bind))));
        mode = Some(sockets[0].0.socket().mode());
        costs[2].push(stream.around(|| sockets.clear()));
    }
    let (driver, queues) = (interface.driver().unwrap(), interface.rx_queues());
    println!("\n{driver}, {}, {queues} queue(s)", mode.unwrap());
    println!("median (least to most) of {ROUNDS}: packets lost; longest gap in ms");
    for (event, costs) in ["nothing", "opening", "closing"].iter().zip(costs) {
        let lost = spread(costs.iter().map(|cost| cost.lost));
        let gap = spread(costs.iter().map(|cost| cost.gap.as_millis() as u64));
        println!("  {event}: {lost}; {gap}");
    }
}

fn spread(values: impl Iterator<Item = u64>) -> String {
    let mut values: Vec<_> = values.collect();
    values.sort_unstable();
    let [least, median, most] = [0, ROUNDS / 2, ROUNDS - 1].map(|at| values[at]);
    format!("{median} ({least} to {most})")
}

struct Stream {
    sender: UdpSocket,
    receiver: UdpSocket,
}

struct Cost {
    lost: u64,
    /// The longest time between two arrivals.
    gap: Duration,
}

impl Stream {
    fn around(&self, event: impl FnOnce()) -> Cost {
        let over = AtomicBool::new(false);
        thread::scope(|scope| {
            let sent = scope.spawn(|| self.send_until(&over));
            let arrivals = scope.spawn(|| self.receive_until(&over));
            thread::sleep(MARGINS[0]);
            event();
            thread::sleep(MARGINS[1]);
            over.store(true, Relaxed);
            let (sent, arrivals) = (sent.join().unwrap(), arrivals.join().unwrap());
            let gaps = arrivals.windows(2).map(|pair| pair[1] - pair[0]);
            Cost {
                lost: u64::from(sent).saturating_sub(arrivals.len() as u64),
                gap: gaps.max().expect("traffic gets through"),
            }
        })
    }

    fn send_until(&self, over: &AtomicBool) -> u32 {
        let (start, mut sent) = (Instant::now(), 0);
        while !over.load(Relaxed) {
            self.sender.send_to(&[0; 18], RECEIVER).unwrap();
            sent += 1;
            thread::sleep((INTERVAL * sent).saturating_sub(start.elapsed()));
        }
        sent
    }

    /// Goes on until the cable is silent.
    fn receive_until(&self, over: &AtomicBool) -> Vec<Instant> {
        let mut arrivals = Vec::new();
        loop {
            let last = over.load(Relaxed);
            match self.receiver.recv(&mut [0; 32]) {
                Ok(_) => arrivals.push(Instant::now()),
                Err(_) if last => return arrivals,
                Err(_) => {}
            }
        }
    }
}

/// So that a receiver that is kept waiting loses nothing itself.
fn enlarge_buffer(socket: &UdpSocket) {
    let bytes: libc::c_int = 64 << 20;
    let (value, len) = ((&raw const bytes).cast(), size_of_val(&bytes) as _);
    let (level, name) = (libc::SOL_SOCKET, libc::SO_RCVBUFFORCE);
    // SAFETY: the kernel reads one `int`.
    let result = unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, value, len) };
    assert_eq!(result, 0);
}
