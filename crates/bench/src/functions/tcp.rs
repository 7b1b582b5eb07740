//! TCP through the balancer and NAT, which follow its sequence numbers.
//!
//! *Streams* are full-size segments from the clients of established connections. *Visits* are
//! connections without data, each from the port of one that has closed. The baseline is that of the
//! UDP workloads, which tracks no state.

use anyhow::Result;
use etherparse::TcpHeader;
use fastrand::Rng;
use twinpath_balancer::service::Mode;
use twinpath_datapath::FunctionInstance;
use twinpath_datapath::layout::{BENCH_FIELDS_OFFSET, BENCH_HEAD_SIZE, bench_subscriber};
use twinpath_datapath::user::BATCH;

use super::contest::CHUNK;
use super::sessions::Opener;
use super::traffic::{self, Flow};
use super::{Bench, balancer, moving, nat};

/// Each side's first byte of data, which is also what the other acknowledges.
const FIRST_BYTE: u32 = 0x1234_5678;
const MSS: usize = 1448;
/// A stream's segments are any of its first so many, which is about a megabyte.
const SEGMENTS: u32 = 724;
const FIELDS: usize = BENCH_FIELDS_OFFSET as usize;

#[derive(Clone, Copy, PartialEq)]
enum Segment {
    Syn,
    SynAck,
    Ack,
    Fin,
    /// The stream's nth.
    Data(u32),
}

impl Segment {
    fn frame(self, flow: Flow) -> Vec<u8> {
        let mut tcp = TcpHeader::new(flow.src.port(), flow.dst.port(), FIRST_BYTE, u16::MAX);
        (tcp.ack, tcp.acknowledgment_number) = (self != Self::Syn, FIRST_BYTE);
        let mut payload = &[0; MSS][..0];
        match self {
            Self::Syn | Self::SynAck => (tcp.syn, tcp.sequence_number) = (true, FIRST_BYTE - 1),
            Self::Ack => {}
            Self::Fin => tcp.fin = true,
            Self::Data(nth) => {
                tcp.psh = nth % 4 == 0;
                (tcp.sequence_number, payload) = (FIRST_BYTE + nth * MSS as u32, &[0; MSS])
            }
        }
        let mut frame = Vec::with_capacity(CHUNK);
        flow.headers()
            .tcp_header(tcp)
            .write(&mut frame, payload)
            .expect("a small packet, into memory");
        frame.resize(frame.len().max(BENCH_HEAD_SIZE as usize), 0);
        frame
    }

    fn varying(self, flow: Flow) -> bench_subscriber {
        moving::varying(&self.frame(flow), FIELDS)
    }
}

/// Shakes hands for each of `flows`, and gives it with its replies' flow.
fn connect(
    bench: &Bench<'_>,
    function: &FunctionInstance,
    flows: &[Flow],
) -> Result<Vec<(Flow, Option<Flow>)>> {
    let mut opener = Opener::new(bench, function)?;
    let mut pass = |segment: Segment, flow| opener.pass(&segment.frame(flow));
    let connect = |&flow: &Flow| {
        let reply = pass(Segment::Syn, flow)?;
        if let Some(reply) = reply {
            pass(Segment::SynAck, reply)?;
        }
        pass(Segment::Ack, flow)?;
        // Without replies, only data that moves shows that a connection is established.
        pass(Segment::Data(45), flow)?;
        pass(Segment::Data(90), flow)?;
        Ok((flow, reply))
    };
    flows.iter().map(connect).collect()
}

/// A batch of connections takes each step together, so no segment follows its own predecessor.
fn visits(connections: &[(Flow, Option<Flow>)], rng: &mut Rng) -> Vec<bench_subscriber> {
    use Segment::{Ack, Fin, Syn, SynAck};
    let steps = [
        (Fin, false),
        (Fin, true),
        (Syn, false),
        (SynAck, true),
        (Ack, false),
    ];
    let mut connections = connections.to_vec();
    rng.shuffle(&mut connections);
    let mut sequence = Vec::new();
    for batch in connections.chunks(BATCH) {
        for (segment, is_reply) in steps {
            let flows = batch
                .iter()
                .filter_map(|it| if is_reply { it.1 } else { Some(it.0) });
            sequence.extend(flows.map(|flow| segment.varying(flow)));
        }
    }
    sequence
}

fn time(
    bench: &mut Bench<'_>,
    workload: &'static str,
    function: &FunctionInstance,
    flows: &[Flow],
) -> Result<()> {
    let connections = connect(bench, function, flows)?;
    let yardstick = balancer::yardstick(bench, flows)?;
    let rng = &mut Rng::with_seed(2);
    let streams = traffic::shuffled(flows.len(), |at| flows[at], rng).into_iter();
    let streams = streams.map(|flow| Segment::Data(rng.u32(..SEGMENTS)).varying(flow));
    for (traffic, like, sequence) in [
        ("streams", Segment::Data(0), Vec::from_iter(streams)),
        ("visits", Segment::Ack, visits(&connections, rng)),
    ] {
        let frame = (&like.frame(flows[0])[..], FIELDS);
        let repeats =
            bench.time_moving(std::slice::from_ref(function), frame, &sequence, &yardstick)?;
        bench.record(workload, [flows.len(); 2], traffic, repeats)?;
    }
    Ok(())
}

/// Through the balancer in this mode, or else through NAT.
pub(super) fn connections(
    bench: &mut Bench<'_>,
    workload: &'static str,
    mode: Option<Mode>,
    entries: usize,
) -> Result<()> {
    // New sessions need free records.
    let (rng, room) = (&mut Rng::with_seed(6), 2 * entries);
    if let Some(mode) = mode {
        let balancer = balancer::compile(&bench.dataplane, mode, room)?;
        let flows = balancer::clients(entries, rng);
        time(bench, workload, balancer.instance(), &flows)
    } else {
        let nat = nat::compile(&bench.dataplane, room)?;
        time(bench, workload, nat.instance(), &nat::hosts(entries, rng))
    }
}
