//! The network changes under a UPF. The client is its base station.

use std::net::{Ipv4Addr, UdpSocket};

use twinpath_lab::{Signal, require_root};
use twinpath_testkit::gtpu::Gtpu;
use twinpath_testkit::packet;

use crate::fixture::*;

in_both_placements!(tunnels_follow_the_mtu);

const UE: [u8; 4] = [198, 18, 0, 2];

/// With one static session, and so a base station of the IP version `family`.
fn start(
    net: &Network,
    placement: &'static str,
    family: usize,
    more: &str,
) -> Result<(Instance, UdpSocket)> {
    let (n3, peer) = (HOST[family], format!("{}2", FRONT[family]));
    let mut config = Config::chain(placement, &["upf"]);
    config.tables = format!(
        "[upf]\nn3 = {n3:?}\nmax_sessions = 10\n{more}\nue_pools = \"198.18.0.0/16\"\n\
         [[upf.session]]\nue = \"198.18.0.2\"\nteid = 1\npeer = {peer:?}\n"
    );
    let gnb = net.client.run(|| UdpSocket::bind((peer, 2152)))?;
    gnb.set_read_timeout(Some(PATIENCE / 100))?;
    gnb.connect((n3, 2152))?;
    net.warm()?;
    Ok((Instance::start(&net.host, &config)?, gnb))
}

/// Over IPv6 only the sender may fragment, so the UPF must know when to.
fn tunnels_follow_the_mtu(placement: &'static str) -> Result<()> {
    let net = Network::new()?;
    let (twinpath, gnb) = start(&net, placement, 1, "")?;
    net.in0.set_mtu(1300)?;
    twinpath.wait_for_log("in0: its MTU is now 1300")?;
    twinpath.catch_up()?;
    Udp::connect(&net.servers, "198.18.0.2:7")?.send(&[7; 1300])?;
    eventually("the datagram arrives", || {
        let mut got = [0; 2000];
        Ok((gnb.recv(&mut got)).is_ok_and(|length| got[..length].ends_with(&[7; 1300])))
    })
}

fn send_uplink(gnb: &UdpSocket, to: Ipv4Addr, payload: &[u8]) -> Result<()> {
    let packet = packet::udp((UE, 7), (to, 7), payload).packet();
    gnb.send(&Gtpu::pdu(1, &[], &packet).bytes())?;
    Ok(())
}

#[test]
fn without_a_process_subscribers_are_kept_from_a_new_address() -> Result<()> {
    require_root!();
    let net = Network::new()?;
    let (mut twinpath, gnb) = start(&net, "kernel", 0, "")?;
    let wire = net.server_link.port()?;
    twinpath.process.signal(Signal::SIGSTOP)?;
    let socket = (|| {
        net.out0.add_address("198.51.100.9/24")?;
        let socket = net.host.run(|| UdpSocket::bind("198.51.100.9:7"))?;
        // Linux would not forward this, so its arrival shows that XDP has asked for the route.
        net.host.set_sysctl("net.ipv4.conf.all.rp_filter", "1")?;
        net.host.add_route("198.19.0.0/16", "198.51.100.2")?;
        net.host.add_route("198.18.0.2/32", "198.51.100.2")?;
        eventually("the new route is followed", || {
            send_uplink(&gnb, [198, 19, 0, 1].into(), b"far away")?;
            let frame = wire.recv_matching(PATIENCE / 100, |it| it.ends_with(b"far away"))?;
            Ok(frame.is_some())
        })?;
        send_uplink(&gnb, [198, 51, 100, 9].into(), b"let me in")?;
        anyhow::Ok(socket)
    })();
    twinpath.process.signal(Signal::SIGCONT)?;
    let socket = socket?;
    twinpath.wait_for_count("egress.subscriber_to_host", 1)?;
    socket.set_nonblocking(true)?;
    assert!(socket.recv(&mut [0; 16]).is_err());
    Ok(())
}

#[test]
fn without_a_process_a_gateway_is_followed_and_never_forgotten() -> Result<()> {
    require_root!();
    let net = Network::new()?;
    let macs = [[2, 0, 0, 0, 0, 10], [2, 0, 0, 0, 0, 11]];
    net.out0.add_neighbour("198.51.100.10", macs[0])?;
    let network = "[[upf.network]]\nname = \"ims\"\ngateway = \"198.51.100.10\"";
    let (mut twinpath, gnb) = start(&net, "kernel", 0, network)?;
    let wire = net.server_link.port()?;
    let wait_for = |mac: [u8; 6]| {
        eventually("the gateway gets the uplink", || {
            let mark = fastrand::u64(..).to_be_bytes();
            send_uplink(&gnb, [203, 0, 113, 5].into(), &mark)?;
            let frame = wire.recv_matching(PATIENCE / 100, |it| it.ends_with(&mark))?;
            Ok(frame.is_some_and(|it| it.starts_with(&mac)))
        })
    };
    wait_for(macs[0])?;
    twinpath.process.signal(Signal::SIGSTOP)?;
    let followed = (|| {
        net.out0.add_neighbour("198.51.100.10", macs[1])?;
        wait_for(macs[1])?;
        net.out0.flush_neighbours()?;
        wait_for(macs[0])
    })();
    twinpath.process.signal(Signal::SIGCONT)?;
    followed
}
