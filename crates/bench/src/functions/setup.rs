//! Sets up sessions in a running instance, over a UDP socket, and sees what they take.

use std::net::{IpAddr, Ipv4Addr, SocketAddrV4, UdpSocket};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use twinpath_lab::{Namespace, scaled};
use twinpath_pfcp::Cause;
use twinpath_upf::rules::{Subscriber, Tunnel};
use twinpath_upf::smf::{Incoming, Shape, Smf, SmfSession};
use twinpath_upf::status::UpfStatus;

use super::report::Setup;
use crate::harness::host::{Host, roomy_socket};
use crate::harness::instance::Instance;
use crate::harness::interrupt::Interrupt;

const SMF: IpAddr = IpAddr::V4(Ipv4Addr::new(127, 0, 0, 4));
const N4: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(127, 0, 0, 7), 8805);
const N3: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1));
const GNB: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 2));
const POOL: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 0);
/// Requests that are sent before their responses are awaited.
const WINDOW: usize = 32;
const PATIENCE: Duration = Duration::from_secs(10);

fn session(number: u32) -> SmfSession {
    let ipv4 = Some(Ipv4Addr::from_bits(POOL.to_bits() + number));
    SmfSession {
        uplink_kbps: 100_000,
        downlink_kbps: 100_000,
        remote: Some(Tunnel {
            address: GNB,
            teid: number,
        }),
        ..SmfSession::new(Shape::Plain, number, Subscriber { ipv4, ipv6: None })
    }
}

/// Sends all `requests`, and fails unless all are accepted.
fn ask(socket: &UdpSocket, requests: &[Vec<u8>]) -> Result<()> {
    for request in requests {
        socket.send(request)?;
    }
    let mut buffer = [0; 2048];
    let mut awaited = requests.len();
    while awaited > 0 {
        let length = socket
            .recv(&mut buffer)
            .context("the UPF does not answer")?;
        // A heartbeat request has no cause.
        if let Some(cause) = Incoming::read(&buffer[..length])?.cause {
            ensure!(
                cause == Cause::ACCEPTED,
                "the UPF refused a request: {cause:?}"
            );
            awaited -= 1;
        }
    }
    Ok(())
}

/// Leaves out the tables, which are mapped from the kernel, and the program's text.
fn private_bytes(pid: u32) -> Result<u64> {
    let status = procfs::process::Process::new(pid.try_into()?)?.status()?;
    Ok(status.rssanon.context("Linux tells no RssAnon")? << 10)
}

/// The process's share is all its private memory: also what it needs without any session, and the
/// responses that it still keeps for repeated requests.
pub(super) fn sessions(count: u32) -> Result<Setup> {
    let interrupt = Interrupt::catch()?;
    let upf = Namespace::without_ipv6()?;
    upf.enable_forwarding()?;
    let _gnb = Host::new(&upf, "n3", &N3.to_string(), &GNB.to_string(), 24)?;
    let config = format!(
        "interface = [{{ name = 'n3', chain = ['upf'] }}]\n\
         dataplane = {{ placement = 'kernel' }}\n\
         upf = {{ n3 = '{N3}', n4 = '{}', ue_pools = '{POOL}/8', max_sessions = {count} }}\n",
        N4.ip()
    );
    let socket = roomy_socket(&upf, (SMF, N4.port()))?;
    socket.connect(N4)?;
    socket.set_read_timeout(Some(scaled(PATIENCE)))?;
    let mut smf = Smf::new(SMF, N3, SystemTime::now());

    Instance::with(&upf, &config, &interrupt, |instance| {
        ask(&socket, &[smf.associate()])?;
        let requests: Vec<_> = (1..=count).map(|n| smf.establish(&session(n))).collect();
        let start = Instant::now();
        for window in requests.chunks(WINDOW) {
            interrupt.check()?;
            ask(&socket, window)?;
        }
        let seconds = start.elapsed().as_secs_f64();

        let status = instance.control.status(0)?;
        let upf = status
            .details
            .functions
            .get::<UpfStatus>()?
            .context("the instance has no UPF")?;
        ensure!(
            upf.sessions == count as usize,
            "the UPF has {} of {count} sessions",
            upf.sessions
        );
        let each = |bytes: u64| bytes as f64 / f64::from(count);
        Ok(Setup {
            sessions: count,
            sessions_per_second: f64::from(count) / seconds,
            table_bytes_per_session: each(upf.bytes),
            process_bytes_per_session: each(private_bytes(status.pid)?),
        })
    })
}
