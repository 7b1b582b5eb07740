//! Each refusal names its cause and its cure.

mod common;

use std::fmt::Debug;
use std::thread;

use common::*;
use twinpath_lab::Veth;
use twinpath_xsk::{Hook, Interface, Mode, Port, Redirect, Result, Wait};

#[track_caller]
fn says<T: Debug>(result: Result<T>, parts: &[&str]) {
    let message = result.unwrap_err().to_string();
    for part in parts {
        assert!(message.contains(part), "{part:?} is not in: {message}");
    }
}

/// Runs `test` on a thread that has only the capabilities numbered in `kept`.
fn with_capabilities(kept: &[u32], test: impl FnOnce() + Send) {
    const VERSION_3: u32 = 0x2008_0522;
    let bits: u32 = kept.iter().map(|number| 1 << number).sum();
    thread::scope(|scope| {
        scope.spawn(|| {
            let (mut header, sets) = ([VERSION_3, 0], [bits, bits, 0, 0, 0, 0]);
            // SAFETY: the arrays have the layout of `capset`'s two arguments.
            let status = unsafe { libc::syscall(libc::SYS_capset, &mut header, &sets) };
            assert_eq!(status, 0);
            test();
        });
    });
}

#[test]
fn no_such_interface() {
    for name in [
        "",
        "nowhere0",
        "lo:1",
        "lo\0",
        "a-name-that-is-far-too-long",
    ] {
        says(
            Interface::by_name(name),
            &["there is no interface", "ip link"],
        );
    }
    says(Interface::by_name("\x1b[2J"), &["\\u{1b}[2J"]);
}

#[test]
fn missing_capabilities() {
    const CAP_NET_RAW: u32 = 13;
    const CAP_IPC_LOCK: u32 = 14;
    with_cable(Veth::new(), |Cable { interface, .. }| {
        let (umem, _) = umem(1024);
        with_capabilities(&[], || {
            says(rings(4).bind_sender(&umem, interface, 0), &["CAP_NET_RAW"]);
            says(
                Redirect::attach(interface, None),
                &["CAP_BPF and CAP_NET_ADMIN"],
            );
        });
        with_capabilities(&[CAP_NET_RAW, CAP_IPC_LOCK], || {
            let busy = rings(4).wait(Wait::BusyPoll);
            says(
                busy.bind_sender(&umem, interface, 0),
                &["busy polling", "CAP_NET_ADMIN"],
            );
        });
        // The other tests keep CAP_IPC_LOCK, which lifts the limit.
        let limit = libc::rlimit {
            rlim_cur: 1 << 20,
            rlim_max: 1 << 20,
        };
        // SAFETY: the kernel reads one `rlimit`.
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_MEMLOCK, &limit) }, 0);
        with_capabilities(&[CAP_NET_RAW], || {
            let cure = ["2048 KiB", "1024 KiB", "ulimit -l", "CAP_IPC_LOCK"];
            says(rings(4).bind_sender(&umem, interface, 0), &cure);
        });
    });
}

#[test]
fn a_refused_bind_keeps_the_frames() {
    with_cable(Veth::new().queues(2), |Cable { interface, .. }| {
        let (umem, mut free) = umem(8);
        let zero_copy = rings(4).mode(Some(Mode::ZeroCopy));
        says(
            zero_copy.bind(&umem, interface, 0, &mut free),
            &["refuses zero-copy", "copy mode"],
        );
        says(
            rings(4).bind(&umem, interface, 2, &mut free),
            &["no queue 2", "ethtool -L a"],
        );
        says(
            rings(3).bind(&umem, interface, 0, &mut free),
            &["cannot be 3", "power of two"],
        );
        let _first = rings(4).bind_sender(&umem, interface, 1).unwrap();
        says(
            rings(4).bind(&umem, interface, 1, &mut free),
            &["queue 1 of a has another"],
        );
        assert_eq!(free.len(), 8);
    });
}

#[test]
fn another_program_at_either_hook() {
    with_cable(Veth::new(), |Cable { interface, .. }| {
        for hook in [Hook::Native, Hook::Generic] {
            let _first = Redirect::attach(interface, Some(hook)).unwrap();
            says(
                Port::open("a"),
                &["another XDP program", "ip link set a xdp off"],
            );
        }
    });
}

#[test]
fn a_socket_of_another_interface() {
    with_cable(Veth::new(), |Cable { interface, .. }| {
        let (umem, mut free) = umem(4);
        let (rx, _) = rings(4).bind(&umem, interface, 0, &mut free).unwrap();
        let redirect = Redirect::attach(&Interface::by_name("a-far").unwrap(), None).unwrap();
        says(redirect.insert(&rx), &["the program's interface"]);
    });
}

#[test]
fn an_mtu_too_large() {
    with_cable(Veth::new().mtu(3000), |Cable { interface, .. }| {
        let (umem, mut free) = umem(4);
        let cure = ["is 3000", "ip link set a mtu 1770", "4096-byte frames"];
        says(rings(4).bind(&umem, interface, 0, &mut free), &cure);
    });
    with_cable(Veth::new().mtu(9000), |_| {
        says(Port::open("a"), &["is 9000", "ip link set a mtu 3818"]);
    });
}
