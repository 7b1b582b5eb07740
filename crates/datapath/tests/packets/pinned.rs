//! The tables as another process finds them.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::sync::atomic::Ordering::Relaxed;

use twinpath_balancer::service::Mode;
use twinpath_balancer::tables::Balancer;
use twinpath_datapath::layout::{TP_ASSURED, tp_seed};
use twinpath_datapath::pins::FORMAT;
use twinpath_datapath::{Dataplane, Engine, Flow, FunctionInstance, Inserted, PinnedState, Table};
use twinpath_firewall::tables::{self as firewall, Tracking};
use twinpath_nat::tables::{Nat, Tables};
use twinpath_rules::rule::Action;

use crate::frames::*;
use crate::network::Version::{V4, V6};
use crate::network::*;
use crate::twin::{Plan, TIMEOUTS};

const CAPACITY: u32 = 16;
/// A table that a predecessor need not have left, and so has a sample of its own.
const DEFERRED: &str = "deferred";

/// Sends `packets` through a function, and lists every word of its tables that is not zero.
fn sample(
    title: &str,
    function: impl Fn(&Dataplane, &mut PinnedState) -> FunctionInstance,
    packets: impl IntoIterator<Item = Ip>,
) -> String {
    let (plan, mut pinned) = (Plan::of([]), PinnedState::default());
    let mut twin = if title == DEFERRED {
        plan.routed()
    } else {
        plan
    }
    .start();
    let mut seed = tp_seed { key: [0; 10] };
    for (word, n) in seed.key.iter_mut().zip(1..) {
        *word = u64::wrapping_mul(n, 0x9e37_79b9_7f4a_7c15);
    }
    twin.set_chain(|side| {
        side.dataplane.pin_into(&mut pinned);
        let instance = function(&side.dataplane, &mut pinned);
        for (_, head) in pinned.tables().filter_map(|(_, it)| it.arrays("").next()) {
            head.write(0, &seed);
        }
        vec![instance]
    });
    for packet in packets {
        twin.send_frame(packet.frame());
    }
    let mut text = format!("# {title}\n");
    let tables = pinned.tables();
    let tables = tables.filter(|(name, _)| (*name == DEFERRED) == (title == DEFERRED));
    for (name, array) in tables.flat_map(|(name, table)| table.arrays(name)) {
        write!(text, "{name} {}", array.bytes()).unwrap();
        let words = array.words().iter().map(|it| it.load(Relaxed)).enumerate();
        for (at, word) in words.filter(|(at, word)| *word != *seed.key.get(*at).unwrap_or(&0)) {
            if word != 0 {
                write!(text, " {at}={word:x}").unwrap();
            }
        }
        text.push('\n');
    }
    if let Some(note) = pinned.note::<(u32, [[u64; 2]; 2])>("balancer/f") {
        writeln!(text, "balancer/f {note:?}").unwrap();
    }
    text
}

/// A flow of each kind, of which the TCP ones close, and a fragmented datagram of each version.
fn requests() -> Vec<Ip> {
    let flows = kinds().map(|(v, protocol)| v.request(protocol, 1000));
    let whole = flows.flat_map(|flow| [SYN, ACK, FIN | ACK].map(|flags| segment(flow, flags, b"")));
    let fragments = VERSIONS.map(|v| of_length(v.request(UDP, 1000), 300).fragments(7, 96));
    whole.chain(fragments.into_iter().flatten()).collect()
}

fn balancer(title: &str, mode: Mode, backend: u8) -> String {
    let mut services = services(&[backend]);
    for service in services.iter_mut().filter(|_| mode != Mode::Dnat) {
        let version = VERSIONS[usize::from(service.address.is_ipv6())];
        (service.mode, service.sources) = (mode, vec![version.host(CLIENTS, OWN)]);
    }
    let function = |dataplane: &Dataplane, pinned: &mut PinnedState| {
        let (table, past) = Balancer::restore(dataplane, "f", CAPACITY).unwrap();
        let it =
            Balancer::compile_with(dataplane, &services, TIMEOUTS, 61_000..=61_000, table, past);
        it.inspect(|it| it.pin_into("f", pinned))
            .unwrap()
            .instance()
            .clone()
    };
    sample(title, function, requests())
}

fn nat() -> String {
    let function = |dataplane: &Dataplane, pinned: &mut PinnedState| {
        let mut settings = crate::nat::settings();
        (settings.ports, settings.max_ports_per_host) = (Some(2000..=2000), Some(1));
        let tables = Tables::restore(dataplane, "f", CAPACITY).unwrap();
        let nat = Nat::compile(dataplane, settings, &["eth0"], tables).unwrap();
        nat.set_host(&BTreeSet::new(), &BTreeSet::new());
        nat.tables().pin_into("f", pinned);
        nat.instance().clone()
    };
    let (inside, far) = (|host| V4.host(BACKENDS, host), V4.host(CLIENTS, 1));
    let packets = [
        segment(flow(TCP, (inside(1), 1000), (far, 80)), SYN, b""),
        data(flow(UDP, (inside(2), 1000), (far, 53))),
        ping(inside(3), far),
    ];
    sample("nat", function, packets)
}

fn firewall() -> String {
    let function = |dataplane: &Dataplane, pinned: &mut PinnedState| {
        let connections = dataplane.session_table(CAPACITY).unwrap();
        pinned.put_table("connections", &connections);
        let (rules, opens) = (["allow established".parse().unwrap()], true);
        let tracking = Some(Tracking {
            connections,
            opens,
            timeouts: Default::default(),
        });
        let firewall = firewall::compile_with(dataplane, Action::Allow, &rules, tracking);
        firewall.unwrap().instance().clone()
    };
    let replies = kinds().map(|(v, it)| segment(v.request(it, 1000).reverse(), SYN | ACK, b""));
    let pings = VERSIONS.map(|v| ping(v.host(CLIENTS, 1), v.host(FAR, 1)));
    sample(
        "firewall",
        function,
        requests().into_iter().chain(replies).chain(pings),
    )
}

/// The sample of a format that has been released never changes.
#[test]
fn the_tables_hold_the_bytes_that_their_format_promises() {
    let balancers = [Mode::Dnat, Mode::Snat, Mode::Dsr];
    let balancers = balancers.map(|mode| balancer(&format!("balancer, {mode:?}"), mode, 1));
    assert_sample("", &[balancers.concat(), nat(), firewall()].concat());
    assert_sample("-deferred", &balancer(DEFERRED, Mode::Snat, NEIGHBOURS + 1));
}

/// Releases differ in when they make a record assured. Each understands records of both kinds.
fn without_assured_bit(sample: &str) -> Vec<String> {
    let word = |text: &str| {
        let (at, word) = text.split_once('=')?;
        let word = u64::from_str_radix(word, 16).ok()? & !(u64::from(TP_ASSURED) << 28);
        (at.parse::<usize>().ok()? % 8 == 0).then(|| format!("{at}={word:x}"))
    };
    let line = |line: &str| match line.contains("_records ") {
        true => Vec::from_iter(line.split(' ').map(|it| word(it).unwrap_or(it.into()))).join(" "),
        false => line.into(),
    };
    sample.lines().map(line).collect()
}

/// A predecessor need not have left these either.
#[test]
fn so_do_the_sequence_numbers() {
    let mut twin = crate::twin::balancing(&[1]).start();
    let [open, reset] = [1000, 1001].map(|port| V4.request(TCP, port));
    for (request, flags, sequence) in [(open, FIN | ACK, 0x4000_0000), (reset, RST, 0x101)] {
        let reply = V4.to_backend(request, 1).reverse();
        for packet in [
            numbered(request, SYN, [0x100, 0], b""),
            numbered(reply, SYN | ACK, [0x200, 0x101], b"hello"),
            numbered(request, ACK, [0x101, 0x201], b""),
            numbered(request, flags, [sequence, 0x201], b""),
        ] {
            twin.send_frame(packet.frame());
        }
    }
    twin.reload(services(&[2]));
    assert_sample(
        "-tcp",
        &twin.agreed(|side| {
            let mut pinned = PinnedState::default();
            pinned.put_table("sessions", &side.sessions);
            let words = &pinned.array("sessions/tcp").unwrap().words()[..8];
            format!("{words:x?}\n")
        }),
    );
}

fn assert_sample(part: &str, found: &str) {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/packets/pinned");
    let path = format!("{folder}/format-{FORMAT}{part}.txt");
    let promised = std::fs::read_to_string(&path).unwrap_or_default();
    assert!(
        without_assured_bit(found) == without_assured_bit(&promised),
        "a process would adopt tables that it does not understand: raise `pins::FORMAT`, and give \
         the new version a sample beside {path}, with these lines:\n{found}"
    );
}

#[test]
fn a_table_of_another_size_catches_up_and_the_established_go_first() {
    let dataplane = Dataplane::offline(Engine::User).unwrap();
    let session = |port| -> [Flow; 2] {
        let request = V6.request(TCP, port);
        [request, V6.to_backend(request, 1).reverse()]
    };
    let insert = |table: &Table, port, state| {
        let inserted = table.insert(session(port).map(Into::into), state, 100, 1);
        assert_eq!(inserted, Inserted::Yes);
    };
    let find = |table: &Table, port, side: usize| table.get(&session(port)[side].into(), 1);
    let [old, large, small] = [100, 1000, 20].map(|size| dataplane.session_table(size).unwrap());
    (0..50).for_each(|port| insert(&old, port, u32::from(port >= 40) * TP_ASSURED));
    assert!(old.release_key(&find(&old, 0, 0).unwrap()));

    assert_eq!(large.catch_up_with(&old, 1), 0);
    assert!(find(&large, 0, 0).is_none() && find(&large, 0, 1).is_some());
    // Meanwhile one is established, and another opens.
    assert!(old.remove(&find(&old, 1, 0).unwrap()));
    insert(&old, 1, TP_ASSURED);
    insert(&old, 50, 0);
    assert_eq!(
        (large.catch_up_with(&old, 1), large.entries(1).count()),
        (0, 51)
    );
    assert_eq!(find(&large, 1, 1).unwrap().state(), TP_ASSURED);

    small.catch_up_with(&old, 1);
    assert_eq!(small.entries(1).count(), 20);
    assert!((40..50).all(|port| find(&small, port, 0).is_some()));
}
