//! The program that learns which CPU sends which flow.

use std::collections::HashSet;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;

use twinpath_datapath::{Flow, FlowSampler};
use twinpath_lab::require_root;

use super::{cpus, network, pin};
use crate::fixture::*;

/// One in 32 is sampled, so a flow is missed once in 10^11 runs.
const PACKETS: usize = 800;

#[test]
fn it_sees_data_with_its_cpu_and_no_bare_acknowledgements() -> Result<()> {
    require_root!();
    let net = network()?;
    let sampler = net.host.run(|| FlowSampler::attach(net.in0.index()))?;
    let mut due = HashSet::new();
    for (cpu, client) in cpus()
        .into_iter()
        .cycle()
        .zip(["192.0.2.2:7", "[2001:db8:1::2]:7"])
    {
        let listener = net.client.run(|| TcpListener::bind(client))?;
        let connect = || {
            let near = net.host.run(|| TcpStream::connect(client))?;
            anyhow::Ok([near, listener.accept()?.0])
        };
        let send = || {
            pin(cpu)?;
            let udp = Udp::connect(&net.host, client)?.0;
            let _sink = net.client.run(|| std::net::UdpSocket::bind(client))?;
            let ([sending, sink], [receiving, source]) = (connect()?, connect()?);
            for _ in 0..PACKETS {
                udp.send(b"data")?;
                for (mut from, mut to) in [(&sending, &sink), (&source, &receiving)] {
                    from.set_nodelay(true)?;
                    from.write_all(b"data")?;
                    to.read_exact(&mut [0; 4])?;
                }
            }
            anyhow::Ok([(17, udp.local_addr()?), (6, sending.local_addr()?)])
        };
        for (protocol, src) in thread::scope(|scope| scope.spawn(send).join().unwrap())? {
            let dst = client.parse()?;
            due.insert((Flow { protocol, src, dst }, cpu));
        }
    }
    let samples: Vec<_> = sampler.take().collect();
    assert!(samples.len() < 4 * PACKETS / 8, "{} samples", samples.len());
    assert_eq!(HashSet::from_iter(samples), due);
    assert_eq!(sampler.take().count(), 0);
    Ok(())
}
