//! The UPF's workloads: packets of 512 bytes, each of a random session, all forwarded.

use std::iter::repeat_with;
use std::net::{Ipv4Addr, SocketAddrV4};

use anyhow::{Result, ensure};
use fastrand::Rng;
use twinpath_datapath::bench::{self, Driver, LAP, SINGLES};
use twinpath_datapath::layout::{BENCH_FIELDS_OFFSET, bench_subscriber};
use twinpath_datapath::{Dataplane, Verdict};
use twinpath_upf::n4::{Count, Seid, UserPlane};
use twinpath_upf::plane::Plane;

use super::Bench;
use super::contest::Effort;
use super::moving;
use super::traffic::{self, Flow};
use crate::gtpu;
use crate::subscribers::{GNB, N3, POOL, QFI, URR, address, plane};

/// Of the subscriber's IP packet.
const PACKET_BYTES: usize = 512;
const PAYLOAD: [u8; PACKET_BYTES - 28] = [0; PACKET_BYTES - 28];
pub(super) const SERVER: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(203, 0, 113, 2), 443);
const BASELINE_ENTRIES: usize = 1000;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Direction {
    Uplink,
    Downlink,
}

impl Direction {
    /// The frame that each session's fields are written into, and where they go.
    pub fn frame(self) -> (Vec<u8>, usize) {
        let packet = |src: Ipv4Addr, dst: Ipv4Addr, payload: &[u8]| {
            let [src, dst] = [src, dst].map(|it| SocketAddrV4::new(it, gtpu::PORT));
            Flow { src, dst }.frame(payload)
        };
        let plain = packet(*SERVER.ip(), POOL.addr(), &PAYLOAD);
        let frame = match self {
            Self::Downlink => plain.clone(),
            Self::Uplink => packet(
                GNB,
                N3,
                &gtpu::uplink(0, QFI, &plain[plain.len() - PACKET_BYTES..]),
            ),
        };
        let fields_offset = BENCH_FIELDS_OFFSET as usize + frame.len() - plain.len();
        (frame, fields_offset)
    }

    /// Gives the packet of the subscriber with a number.
    pub fn subscribers(self) -> impl Fn(u32) -> bench_subscriber {
        let (frame, fields_offset) = self.frame();
        let plain = moving::varying(&frame, fields_offset);
        move |number| {
            let subscriber = SocketAddrV4::new(address(number), 40_000);
            let (src, dst) = match self {
                Self::Uplink => (subscriber, SERVER),
                Self::Downlink => (SERVER, subscriber),
            };
            bench_subscriber {
                fields: Flow { src, dst }.fields_with(PAYLOAD.len()),
                teid_be: number.to_be(),
                ..plain
            }
        }
    }
}

/// The baseline firewall on its own traffic, and the empty program that is subtracted from it.
fn yardstick(dataplane: &Dataplane) -> Result<[Driver; 2]> {
    let rng = &mut Rng::with_seed(2);
    let flows: Vec<_> = repeat_with(|| Flow::random(rng))
        .take(BASELINE_ENTRIES)
        .collect();
    let keys: Vec<_> = flows.iter().map(Flow::baseline_key).collect();
    let sequence = dataplane.array_of(&traffic::sequence(&flows, &mut Rng::with_seed(1)))?;
    let drive = |program| Driver::new(dataplane, &program, &traffic::frame(), &sequence);
    let baseline = drive(bench::baseline_firewall(&keys, Verdict::Drop)?)?;
    ensure!(
        baseline.run(1)? == Verdict::Drop,
        "the baseline gave a wrong verdict"
    );
    Ok([baseline, drive(bench::empty()?)?])
}

pub(super) fn sessions(
    bench: &mut Bench<'_>,
    workload: &'static str,
    direction: Direction,
    count: usize,
) -> Result<()> {
    let dataplane = &bench.dataplane;
    let mut plane = plane(dataplane, count as u32)?;
    let (frame, fields_offset) = direction.frame();
    let numbered = direction.subscribers();
    let subscriber = |at| numbered(at as u32 + 1);
    let sequence = traffic::shuffled(count, subscriber, &mut Rng::with_seed(1));
    let figures = bench.time_moving(
        std::slice::from_ref(plane.instance()),
        (&frame, fields_offset),
        &sequence,
        &yardstick(dataplane)?,
    )?;
    // In a turn the kernel's driver runs one packet more, to read the clock.
    let Effort {
        repeats,
        rounds,
        laps,
    } = bench.effort;
    check_usage(
        &mut plane,
        direction,
        count,
        sequence.len() + repeats * rounds * (laps * (2 * LAP + SINGLES) + 1),
    )?;
    bench.record(workload, [count; 2], "hits", figures)
}

fn check_usage(plane: &mut Plane, direction: Direction, sessions: usize, run: usize) -> Result<()> {
    let mut counted = 0;
    for number in 1..=sessions as u64 {
        let usage = plane.usage(Seid(number), URR);
        let (this, other) = match direction {
            Direction::Uplink => (usage.uplink, usage.downlink),
            Direction::Downlink => (usage.downlink, usage.uplink),
        };
        ensure!(
            this.packets > 0
                && this.bytes == this.packets * PACKET_BYTES as u64
                && other == Count::default(),
            "the URR of session {number} has counted wrongly: {usage:?}"
        );
        counted += this.packets;
    }
    ensure!(
        counted == run as u64,
        "the URRs counted {counted} packets, but {run} were run"
    );
    Ok(())
}
