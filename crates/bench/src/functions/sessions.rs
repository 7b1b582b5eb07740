//! Opens sessions as their first packets would, in an order of their own.
//!
//! Records lie in the order in which they were made, so packets that came in that order again would
//! find each next one fetched.

use std::net::SocketAddrV4;

use anyhow::{Context, Result, bail};
use etherparse::{NetSlice, SlicedPacket, TransportSlice};
use twinpath_datapath::user::{self, Buffer, CpuSlot};
use twinpath_datapath::{FunctionInstance, Verdict, now_ns};

use super::Bench;
use super::contest::{CHUNK, HEADROOM};
use super::traffic::Flow;

pub(super) struct Opener(CpuSlot, user::Chain, Vec<FunctionInstance>);

impl Opener {
    pub fn new(bench: &Bench<'_>, function: &FunctionInstance) -> Result<Self> {
        Self::of_chain(bench, vec![function.clone()])
    }

    pub fn of_chain(bench: &Bench<'_>, functions: Vec<FunctionInstance>) -> Result<Self> {
        let chain = bench.user_chain(&functions)?;
        Ok(Self(CpuSlot::new(&bench.dataplane, 0), chain, functions))
    }

    /// Passes a packet, and gives the flow of its replies. Under direct return there is none.
    pub fn pass(&mut self, frame: &[u8]) -> Result<Option<Flow>> {
        let (mut memory, place) = ([0; CHUNK], HEADROOM..HEADROOM + frame.len());
        memory[place.clone()].copy_from_slice(frame);
        let buffer = Buffer {
            memory: &mut memory,
            frame: place,
            missing: 0,
            now_ns: now_ns(),
        };
        let outcome = self.0.run(&self.1, [buffer]).next();
        let outcome = outcome.context("the user engine gave no verdict")?;
        if outcome.verdict == Verdict::Drop {
            let mut counters = self.2.iter().flat_map(|it| it.counters(0));
            let reason = counters.find(|it| it.drops && it.value > 0);
            bail!(
                "a session did not open: {}",
                reason.map_or("egress", |it| it.name)
            );
        }
        let sent = SlicedPacket::from_ethernet(&memory[outcome.frame])?;
        let ports = match sent.transport {
            Some(TransportSlice::Tcp(it)) => [it.source_port(), it.destination_port()],
            Some(TransportSlice::Udp(it)) => [it.source_port(), it.destination_port()],
            _ => return Ok(None),
        };
        let Some(NetSlice::Ipv4(ip)) = sent.net else {
            return Ok(None);
        };
        Ok(Some(Flow {
            src: SocketAddrV4::new(ip.header().destination_addr(), ports[1]),
            dst: SocketAddrV4::new(ip.header().source_addr(), ports[0]),
        }))
    }

    /// Each of `flows` sends a datagram, and has it answered.
    pub fn exchange(mut self, flows: &[Flow]) -> Result<()> {
        for flow in flows {
            if let Some(reply) = self.pass(&flow.frame(&[]))? {
                self.pass(&reply.frame(&[]))?;
            }
        }
        Ok(())
    }
}
