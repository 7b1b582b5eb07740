//! The batch API, on veth.

mod common;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::collections::BTreeSet;
use std::io::Write;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use common::*;
use twinpath_lab::{Veth, scaled, wait_until};
use twinpath_xsk::{Interface, Mode, Redirect, Sender, UmemOptions, Wait, Waiter};

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: every call goes on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn forwards_between_ports_without_allocating_or_losing_a_frame() {
    with_cable(Veth::new(), |a| {
        let b = Cable::new(a.near.namespace(), "b", Veth::new());
        let (umem, mut free) = umem(128);
        let (mut rx, _) = rings(64).bind(&umem, &a.interface, 0, &mut free).unwrap();
        let mut tx = rings(16).bind_sender(&umem, &b.interface, 0).unwrap();
        assert!(tx.socket().shares_registration());
        let redirect = Redirect::attach(&a.interface, None).unwrap();
        redirect.insert(&rx).unwrap();

        let (source, sink) = (a.far.port().unwrap(), b.far.port().unwrap());
        let (mut waiter, mut batch) = (Waiter::new(), Vec::with_capacity(64));
        for burst in (0..1000).step_by(25).map(|first| first..first + 25) {
            burst
                .clone()
                .for_each(|serial| source.send(&packet(serial)).unwrap());
            let (allocations, mut completed) = (ALLOCATIONS.get(), 0);
            let deadline = Instant::now() + scaled(PATIENCE);
            while completed < burst.len() {
                assert!(Instant::now() < deadline, "stuck in {burst:?}");
                waiter.wait([&rx], None, Some(Duration::ZERO)).unwrap();
                rx.recv(&mut batch, 20);
                tx.send(&mut batch);
                tx.flush().unwrap();
                assert_eq!(free.len() + rx.held() + batch.len() + tx.in_flight(), 128);
                completed += tx.complete(&mut free);
                rx.fill(&mut free);
            }
            assert_eq!(ALLOCATIONS.get(), allocations);
            expect(&sink, burst);
        }

        // Get the kernel's frames back, to see that each chunk still has exactly one.
        let held = rx.held();
        (0..held).for_each(|serial| source.send(&packet(serial)).unwrap());
        free.extend(receive(&mut rx, held));
        let chunks: BTreeSet<_> = free.iter().map(|frame| umem.chunk_ptr(frame)).collect();
        assert_eq!((free.len(), chunks.len()), (128, 128));
    });
}

#[test]
fn halves_work_from_different_threads() {
    with_cable(Veth::new(), |cable| {
        let (umem, mut free) = umem(128);
        let (mut rx, mut tx) = rings(128)
            .bind(&umem, &cable.interface, 0, &mut free)
            .unwrap();
        let redirect = Redirect::attach(&cable.interface, None).unwrap();
        redirect.insert(&rx).unwrap();
        let (wire, (hand_over, batches)) = (cable.far.port().unwrap(), mpsc::channel());
        thread::scope(|scope| {
            scope
                .spawn(move || (0..10).for_each(|_| hand_over.send(receive(&mut rx, 10)).unwrap()));
            scope.spawn(|| {
                batches
                    .into_iter()
                    .for_each(|batch| transmit(&mut tx, batch, &mut free))
            });
            (0..100).for_each(|serial| wire.send(&packet(serial)).unwrap());
        });
        expect(&wire, 0..100);
        assert_eq!(free.len(), 100);
    });
}

#[test]
fn each_queue_has_its_own_socket_on_one_umem() {
    with_cable(Veth::new().queues(4), |cable| {
        let (near, far) = (&cable.interface, Interface::by_name("a-far").unwrap());
        assert_eq!(
            (near.rx_queues(), near.tx_queues(), near.mtu()),
            (4, 4, 1500)
        );
        assert_eq!((near.driver(), near.numa_node()), (Some("veth"), None));
        let (umem, mut free) = umem(64);
        let redirect = Redirect::attach(near, None).unwrap();
        let mut bind = |queue| {
            let (rx, _) = rings(8).bind(&umem, near, queue, &mut free).unwrap();
            redirect.insert(&rx).unwrap();
            (rx, rings(8).bind_sender(&umem, &far, queue).unwrap())
        };
        let mut queues = [0, 1, 2, 3].map(&mut bind);
        for (queue, (_, tx)) in queues.iter_mut().enumerate() {
            transmit(tx, load(&umem, &mut free, queue..queue + 1), &mut free);
        }
        for (queue, (rx, _)) in queues.iter_mut().enumerate() {
            assert_eq!(umem.packet(&receive(rx, 1)[0]), packet(queue));
            assert_eq!(rx.socket().shares_registration(), queue > 0);
        }

        let (linux, (rx, tx)) = (cable.near.port().unwrap(), &mut queues[2]);
        redirect.remove(rx).unwrap();
        transmit(tx, load(&umem, &mut free, 9..10), &mut free);
        expect(&linux, 9..10);
    });
}

#[test]
fn registers_again_when_it_cannot_share() {
    with_cable(Veth::new().queues(3), |a| {
        let b = Cable::new(a.near.namespace(), "b", Veth::new());
        let (umem, mut free) = umem(4);
        let mut bind = |options: twinpath_xsk::SocketOptions, cable: &Cable, queue| {
            let mut tx = options.bind_sender(&umem, &cable.interface, queue).unwrap();
            assert_eq!(tx.socket().mode(), Mode::Copy);
            let wire = cable.far.port().unwrap();
            transmit(&mut tx, load(&umem, &mut free, 0..2), &mut free);
            expect(&wire, 0..2);
            (tx.socket().shares_registration(), tx)
        };
        drop(bind(rings(4), a, 0));
        let (shares, _orphan) = bind(rings(4), &b, 0);
        assert!(!shares, "the owner was closed");
        b.near.delete().unwrap();
        let (shares, owner) = bind(rings(4), a, 0);
        assert!(!shares, "the owner's device is gone");
        assert!(
            !bind(rings(4).need_wakeup(false), a, 1).0,
            "sharers inherit need_wakeup"
        );
        let (shares, _heir) = bind(rings(4), a, 1);
        drop(owner);
        assert!(
            shares && bind(rings(4), a, 2).0,
            "a sharer can stand in for the owner"
        );
    });
}

#[test]
fn one_flush_sends_more_than_the_kernels_batch() {
    with_cable(Veth::new(), |cable| {
        let (umem, mut free) = umem(130);
        let mut tx = rings(128).bind_sender(&umem, &cable.interface, 0).unwrap();
        let (wire, mut frames) = (cable.far.port().unwrap(), load(&umem, &mut free, 0..130));
        assert_eq!(tx.send(&mut frames), 128);
        assert_eq!(umem.packet(&frames[0]), packet(128));
        assert_eq!((tx.queued(), tx.in_flight()), (128, 128));
        tx.flush().unwrap();
        assert_eq!(tx.queued(), 0);
        expect(&wire, 0..128);
    });
}

#[test]
fn frames_that_are_not_sent_come_back_and_are_counted() {
    with_cable(Veth::new(), |cable| {
        let (umem, mut free) = umem(3);
        let mut tx = rings(4).bind_sender(&umem, &cable.interface, 0).unwrap();
        let wire = cable.far.port().unwrap();
        let mut frames = load(&umem, &mut free, 0..3);
        frames[0].set_len(0).unwrap();
        frames[1].set_len(1700).unwrap();
        transmit(&mut tx, frames, &mut free);
        expect(&wire, 2..3);
        let statistics = tx.socket().statistics().unwrap();
        assert_eq!(
            (statistics.tx_invalid, statistics.tx_dropped, free.len()),
            (1, 1, 3)
        );
    });
}

#[test]
fn a_flush_stops_at_a_device_that_overflows() {
    with_cable(Veth::new(), |cable| {
        // After its first packet, the far end looks for no more until the test is long over.
        let stall = "mount -t sysfs sysfs /sys; cd /sys/class/net/a-far; \
                     echo 2 >napi_defer_hard_irqs; echo 1000000000000 >gro_flush_timeout";
        let mut shell = cable.far.namespace().command("unshare");
        assert!(
            shell
                .args(["-m", "sh", "-ec", stall])
                .status()
                .unwrap()
                .success()
        );
        let (umem, mut free) = umem(512);
        let mut tx = rings(512).bind_sender(&umem, &cable.interface, 0).unwrap();
        let (fd, bytes) = (tx.socket().as_raw_fd(), 16i32 << 20);
        let (option, value) = (libc::SO_SNDBUFFORCE, (&raw const bytes).cast());
        // SAFETY: the kernel reads the four bytes of `bytes`.
        let failed = unsafe { libc::setsockopt(fd, libc::SOL_SOCKET, option, value, 4) };
        assert_eq!(failed, 0);
        transmit(&mut tx, load(&umem, &mut free, 0..1), &mut free);

        assert_eq!(tx.send(&mut load(&umem, &mut free, 0..512)), 512);
        tx.flush().unwrap();
        let dropped = |tx: &Sender| tx.socket().statistics().unwrap().tx_dropped;
        // Older kernels do not show how far they have come.
        let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
        let version = release.split('.').map_while(|it| it.parse::<u32>().ok());
        if version.ge([6, 17]) {
            assert_eq!(dropped(&tx), 1);
            assert!(tx.queued() > 0);
        }
        let went_on = || tx.flush().is_ok() && dropped(&tx) > 1;
        assert!(wait_until(PATIENCE, went_on));
    });
}

#[test]
fn counts_packets_that_find_no_frame_or_no_room() {
    with_cable(Veth::new(), |cable| {
        let (umem, mut free) = umem(4);
        let options = rings(4).rx_ring(2);
        let (mut rx, _) = options
            .bind(&umem, &cable.interface, 0, &mut Vec::new())
            .unwrap();
        let redirect = Redirect::attach(&cable.interface, None).unwrap();
        redirect.insert(&rx).unwrap();
        let wire = cable.far.port().unwrap();
        wire.send(&packet(0)).unwrap();
        assert!(wait_until(PATIENCE, || rx
            .socket()
            .statistics()
            .unwrap()
            .rx_dropped
            == 1));
        assert_eq!(rx.fill(&mut free), 4);
        (0..5).for_each(|serial| wire.send(&packet(serial)).unwrap());
        assert!(wait_until(PATIENCE, || rx
            .socket()
            .statistics()
            .unwrap()
            .rx_ring_full
            == 3));
        assert_eq!(rx.pending(), 2);
    });
}

#[test]
fn a_header_can_be_added_in_the_headroom() {
    with_cable(Veth::new(), |cable| {
        let (umem, mut free) = UmemOptions::new()
            .frame_size(4096)
            .headroom(64)
            .create(4)
            .unwrap();
        let (mut rx, mut tx) = rings(4)
            .bind(&umem, &cable.interface, 0, &mut free)
            .unwrap();
        let redirect = Redirect::attach(&cable.interface, None).unwrap();
        redirect.insert(&rx).unwrap();
        let (wire, inner) = (cable.far.port().unwrap(), packet(5));
        wire.send(&inner).unwrap();

        let mut frames = receive(&mut rx, 1);
        let frame = &mut frames[0];
        assert_eq!(
            (frame.offset(), frame.len(), frame.size()),
            (320, inner.len(), 4096)
        );
        umem.chunk_mut(frame)[306..320].copy_from_slice(&inner[..14]);
        frame.set_packet(306, inner.len() + 14).unwrap();
        transmit(&mut tx, frames, &mut free);
        assert_eq!(
            wire.recv(PATIENCE).unwrap(),
            Some([&inner[..14], &inner].concat())
        );
        assert_eq!((free[0].offset(), free[0].len()), (320, 0));
    });
}

#[test]
fn each_wait_ends_on_a_timeout_an_event_or_a_packet() {
    for wait in [Wait::Poll, Wait::Spin, Wait::BusyPoll] {
        with_cable(Veth::new(), |a| {
            let b = Cable::new(a.near.namespace(), "b", Veth::new());
            let (umem, mut free) = umem(8);
            let receivers = [a, &b].map(|cable| {
                rings(4)
                    .wait(wait)
                    .bind(&umem, &cable.interface, 0, &mut free)
                    .unwrap()
                    .0
            });
            let redirect = Redirect::attach(&b.interface, None).unwrap();
            redirect.insert(&receivers[1]).unwrap();
            let (mut doorbell, event) = UnixStream::pair().unwrap();
            let mut waiter = Waiter::new();
            let mut ready = |event, timeout| {
                let ready = waiter.wait(&receivers, event, Some(timeout)).unwrap();
                (ready.packets, ready.event)
            };
            let (event, brief) = (Some(event.as_fd()), Duration::from_millis(20));

            let start = Instant::now();
            assert_eq!(ready(event, brief), (false, false), "{wait}");
            assert!(start.elapsed() >= brief);
            doorbell.write_all(&[1]).unwrap();
            assert_eq!(ready(event, scaled(PATIENCE)), (false, true), "{wait}");
            let wire = b.far.port().unwrap();
            thread::scope(|scope| {
                scope.spawn(|| {
                    thread::sleep(brief);
                    wire.send(&packet(0)).unwrap();
                });
                assert_eq!(ready(None, scaled(PATIENCE)), (true, false), "{wait}");
            });
            let heard = wait_until(PATIENCE, || ready(event, brief) == (true, true));
            assert!(heard, "{wait}: packets hide the event");
            assert_eq!(receivers[0].socket().napi_id(), None);
        });
    }
}

#[test]
fn a_frame_of_another_umem_never_reaches_the_kernel() {
    with_cable(Veth::new(), |cable| {
        let ((ours, mut free), (theirs, mut foreign)) = (umem(1), umem(1));
        let (mut rx, mut tx) = rings(4)
            .bind(&ours, &cable.interface, 0, &mut Vec::new())
            .unwrap();
        let mut mixed = load(&ours, &mut free, 0..1);
        mixed.extend(load(&theirs, &mut foreign, 1..2));
        assert!(catch_unwind(AssertUnwindSafe(|| tx.send(&mut mixed))).is_err());
        assert!(catch_unwind(AssertUnwindSafe(|| rx.fill(&mut mixed))).is_err());
        assert_eq!(
            (mixed.len(), tx.queued(), tx.in_flight(), rx.held()),
            (2, 0, 0, 0)
        );
    });
}
