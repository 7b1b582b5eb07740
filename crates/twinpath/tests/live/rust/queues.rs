//! Functions pick Tx queues. A veth's frame arrives on the queue of the number that it left by.

use twinpath_testkit::gtpu::{Gtpu, uplink_container};

use super::*;

const QUEUES: usize = 4;

/// The frames that each of a link's queues has received.
fn arrivals(link: &Link) -> Result<[u64; QUEUES]> {
    let statistics = run(link.namespace(), &format!("ethtool -S {}", link.name()))?;
    Ok(std::array::from_fn(|queue| {
        let name = format!("rx_queue_{queue}_xdp_packets: ");
        let mut lines = statistics.lines();
        let count = lines.find_map(|line| line.trim().strip_prefix(&name)?.parse().ok());
        count.expect("a veth counts for each queue")
    }))
}

/// The queue on which the answer to a frame arrives.
fn answered_on(far: &Link, frame: &[u8]) -> Result<usize> {
    let (wire, before) = (far.port()?, arrivals(far)?);
    wire.send(frame)?;
    assert!(wire.recv(PATIENCE)?.is_some(), "no answer came");
    let mut queue = None;
    eventually("the frame is counted", || {
        let mut counts = arrivals(far)?.into_iter().zip(before);
        queue = counts.position(|(is, was)| is != was);
        Ok(queue.is_some())
    })?;
    Ok(queue.unwrap())
}

fn link() -> Result<(Link, Link)> {
    let (far, near) = silent_link(Veth::new().queues(QUEUES as u32))?;
    far.accept_xdp_tx()?;
    Ok((far, near))
}

#[test]
fn a_rust_function_picks_one() -> Result<()> {
    require_root!();
    require_program!("ethtool");
    let (far, near) = link()?;
    let mut config = config("user", &["probe", "macswap"]);
    config.interfaces.truncate(1);
    let twinpath = start(near.namespace(), &config)?;
    let to = |payload: &[u8]| answered_on(&far, &datagram([far.mac(), near.mac()], 1, payload));
    let usual = to(b"no choice")?;
    for placement in ["user", "kernel"] {
        twinpath.place(placement)?;
        for queue in 0..QUEUES {
            assert_eq!(to(&[b"queue", &[queue as u8][..]].concat())?, queue);
            assert_eq!(to(b"no choice")?, usual);
        }
        assert_eq!(to(b"queue\x04")?, usual);
    }
    twinpath.wait_for_count("in0.no_such_tx_queue", 2)
}

fn upf(chain: &[&str], queues: &str) -> Config {
    let mut config = Config::chain("user", chain);
    config.interfaces.truncate(1);
    config.tables = format!(
        "{PROBES}[upf]\nn3 = '192.0.2.1'\nue_pools = ['198.18.0.0/16']\nmax_sessions = 16\n\
         tx_queue_by_qfi = {queues}\n"
    );
    for qfi in 1..=4 {
        config.tables += &format!(
            "[[upf.session]]\nue = '198.18.0.{qfi}'\nteid = {qfi}\npeer = '192.0.2.2'\nqfi = {qfi}\n"
        );
    }
    config
}

#[test]
fn the_upf_picks_by_qfi() -> Result<()> {
    require_root!();
    require_program!("ethtool");
    let (far, near) = link()?;
    near.add_address("192.0.2.1/24")?;
    near.add_neighbour("192.0.2.2", far.mac())?;
    near.namespace().enable_forwarding()?;
    near.namespace().add_route("0.0.0.0/0", "192.0.2.2")?;
    let config = upf(&["upf"], "{ 1 = 3, 2 = 0, 3 = 1, 4 = 2 }");
    let twinpath = start(near.namespace(), &config)?;

    let macs = [far.mac(), near.mac()];
    // ICMP takes the UPF's long way, and UDP its short cut.
    let packet = |from, to, icmp| {
        let (mut frame, payload) = (Vec::new(), [0; 1400]);
        let ip = PacketBuilder::ethernet2(macs[0], macs[1]).ipv4(from, to, 64);
        match icmp {
            true => ip.icmpv4_echo_request(1, 1).write(&mut frame, &payload),
            false => ip.udp(4000, 4000).write(&mut frame, &payload),
        }
        .map(|()| frame)
    };
    let server = [203, 0, 113, 1];
    let down = |qfi, icmp| answered_on(&far, &packet(server, [198, 18, 0, qfi], icmp)?);
    let up = |qfi: u8, icmp| {
        let inner = &packet([198, 18, 0, qfi], server, icmp)?[14..];
        let gtpu = Gtpu::pdu(qfi.into(), &[uplink_container(qfi)], inner);
        answered_on(&far, &datagram(macs, 2152, &gtpu.bytes()))
    };
    for (qfi, queue) in (1..).zip([3, 0, 1, 2]) {
        for icmp in [false, true] {
            assert_eq!([down(qfi, icmp)?, up(qfi, icmp)?], [queue; 2], "QFI {qfi}");
        }
    }

    twinpath.reload(&upf(&["upf", "probe"], "{ 1 = 2, 2 = 1 }"))?;
    assert_eq!([down(1, false)?, down(2, false)?], [2, 1]);
    // In XDP it picks none. It leaves room in front of its tunnel to hand the packet over.
    twinpath.place("kernel")?;
    down(1, false)?;
    up(1, false)?;
    twinpath.wait_for_count("probe.udp", 4)?;
    assert_eq!(twinpath.status()?.details.drops, Default::default());
    Ok(())
}

#[test]
fn a_wrong_map_is_refused() -> Result<()> {
    for (queues, said) in [
        ("{ 64 = 1 }", "`64` is not a QFI"),
        ("{ 1 = 1, 01 = 2 }", "`01` is not a QFI"),
        ("{ 1 = 1024 }", "out of range"),
        ("[1]", "takes a table"),
    ] {
        let file = ConfigFile::new(&upf(&["upf"], queues))?;
        let mut check = probe::program(None);
        check
            .args(["check", "-c"])
            .arg(file.beside("twinpath.toml"));
        assert_fails(&check.output()?, &[said]);
    }
    Ok(())
}
