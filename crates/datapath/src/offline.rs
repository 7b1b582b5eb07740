//! Runs frames through a chain in either engine, with no interface.

use crate::user::{BATCH, Buffer, CpuSlot};
use crate::{
    Dataplane, Engine, FunctionInstance, PortOptions, Result, Verdict, egress, kernel, user,
};

/// The kernel runs no shorter frame.
const MIN_FRAME: usize = 14;
/// Nor one much longer. Functions see this much of a frame, and the rest is carried past them.
const MAX_FRAME: usize = 3072;
/// As XDP leaves in front of a frame.
const HEADROOM: usize = 192;

/// A frame, as a capture has it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Packet {
    /// From the Ethernet header on.
    pub bytes: Vec<u8>,
    /// How much longer it was on the wire.
    pub missing: u32,
    /// Its time, on a clock that starts near zero.
    pub now_ns: u64,
}

impl From<Vec<u8>> for Packet {
    fn from(bytes: Vec<u8>) -> Self {
        Self {
            bytes,
            ..Self::default()
        }
    }
}

enum Runner {
    Kernel {
        chain: kernel::Chain,
        port: kernel::PortMaps,
        _egress: Box<kernel::Egress>,
        /// If `chain` is a lower device's: those of the interfaces.
        _stacked: Vec<kernel::Chain>,
    },
    User {
        chains: Vec<user::Chain>,
        /// Which of them runs, or a lower device.
        port: u16,
        cpu_slot: CpuSlot,
    },
}

/// A chain that is fed by calls.
pub struct Offline(Runner);

impl Offline {
    /// With no routes: a packet that would leave by them gets [`Verdict::Bounce`], as it is.
    pub fn new(
        dataplane: &Dataplane,
        engine: Engine,
        functions: &[FunctionInstance],
    ) -> Result<Self> {
        let egress = egress::offline(dataplane)?;
        Self::with_egress(
            dataplane,
            engine,
            PortOptions::default(),
            functions,
            &egress,
        )
    }

    /// On a certain port, and with routes. The user engine takes the first worker's CPU slot.
    pub fn with_egress(
        dataplane: &Dataplane,
        engine: Engine,
        port: PortOptions,
        functions: &[FunctionInstance],
        egress: &FunctionInstance,
    ) -> Result<Self> {
        let options = PortOptions {
            replay: true,
            ..port
        };
        Ok(Self(match engine {
            Engine::Kernel => {
                let port = kernel::PortMaps::new(dataplane)?;
                let egress = kernel::Egress::with(dataplane, egress, options)?;
                let chain = kernel::Chain::load(dataplane, &port, options, functions, &egress)?;
                Runner::Kernel {
                    chain,
                    port,
                    _egress: egress.into(),
                    _stacked: Vec::new(),
                }
            }
            Engine::User => Runner::User {
                chains: vec![user::Chain::new(dataplane, options, functions, egress)?],
                port: 0,
                cpu_slot: CpuSlot::new(dataplane, 0),
            },
        }))
    }

    /// On the first lower device, beneath interfaces that have these `chains`.
    pub fn on_lower(
        dataplane: &Dataplane,
        engine: Engine,
        chains: &[Vec<FunctionInstance>],
        egress: &FunctionInstance,
    ) -> Result<Self> {
        let lowers = dataplane.lowers().expect("a dataplane with lower devices");
        let options = |index| PortOptions {
            index,
            replay: true,
            stacked: true,
            ..PortOptions::default()
        };
        let chains = (0..).zip(chains);
        if engine == Engine::User {
            let build =
                |(at, chain): (_, &Vec<_>)| user::Chain::new(dataplane, options(at), chain, egress);
            return Ok(Self(Runner::User {
                chains: chains.map(build).collect::<Result<_>>()?,
                port: lowers.port(0),
                cpu_slot: CpuSlot::new(dataplane, 0),
            }));
        }
        let port = kernel::PortMaps::new(dataplane)?;
        let egress = kernel::Egress::with(dataplane, egress, options(0))?;
        let mut stacked = Vec::new();
        for (at, functions) in chains {
            let chain = kernel::Chain::load(dataplane, &port, options(at), functions, &egress)?;
            chain.enter()?;
            stacked.push(chain);
        }
        Ok(Self(Runner::Kernel {
            chain: kernel::Chain::of_lower(dataplane, options(lowers.port(0)))?,
            port,
            _egress: egress.into(),
            _stacked: stacked,
        }))
    }

    /// The programs of a chain in the kernel engine.
    pub fn programs(&self) -> Vec<&kernel::Program> {
        match &self.0 {
            Runner::Kernel { chain, .. } => chain.programs().collect(),
            Runner::User { .. } => Vec::new(),
        }
    }

    /// Runs `packets` in their order, changes them as the chain does, and gives their verdicts.
    pub fn run(&mut self, packets: &mut [Packet]) -> Result<Vec<Verdict>> {
        let mut verdicts = Vec::with_capacity(packets.len());
        for batch in packets.chunks_mut(BATCH) {
            let mut heads: Vec<Packet> = batch.iter().map(head_of).collect();
            self.run_batch(&mut heads, &mut verdicts)?;
            for (packet, mut head) in batch.iter_mut().zip(heads) {
                match packet.bytes.len() {
                    short @ ..MIN_FRAME => head.bytes.truncate(short),
                    // Only a packet that was replaced, as by an ICMP error, loses that much.
                    _ if head.bytes.len() < MAX_FRAME / 2 => {}
                    _ => head.bytes.extend(packet.bytes.iter().skip(MAX_FRAME)),
                }
                packet.bytes = head.bytes;
            }
        }
        Ok(verdicts)
    }

    fn run_batch(&mut self, packets: &mut [Packet], verdicts: &mut Vec<Verdict>) -> Result<()> {
        match &mut self.0 {
            Runner::Kernel { chain, port, .. } => {
                for packet in packets {
                    port.set_replayed(packet.missing, packet.now_ns);
                    verdicts.push(chain.head().run(&mut packet.bytes, 1)?);
                }
            }
            Runner::User {
                chains,
                port,
                cpu_slot,
            } => {
                // Allocations of the exact size, so that a sanitizer sees an overrun.
                for packet in packets.iter_mut() {
                    packet.bytes = [&[0; HEADROOM][..], &packet.bytes].concat();
                }
                let buffers = packets.iter_mut().map(|packet| Buffer {
                    frame: HEADROOM..packet.bytes.len(),
                    memory: &mut packet.bytes,
                    missing: packet.missing,
                    now_ns: packet.now_ns,
                });
                for (outcome, packet) in cpu_slot.run_on(chains, *port, buffers).zip(packets) {
                    packet.bytes.truncate(outcome.frame.end);
                    packet.bytes.drain(..outcome.frame.start);
                    verdicts.push(outcome.verdict);
                }
            }
        }
        Ok(())
    }
}

/// The part of a packet that both engines can run.
fn head_of(packet: &Packet) -> Packet {
    let (head, rest) = packet.bytes.split_at(packet.bytes.len().min(MAX_FRAME));
    let mut bytes = head.to_vec();
    bytes.resize(head.len().max(MIN_FRAME), 0);
    // No IP packet is longer, and the C need not fear an overflow.
    let missing = (rest.len() + packet.missing as usize).min(0x10100) as u32;
    Packet {
        bytes,
        missing,
        now_ns: packet.now_ns,
    }
}
