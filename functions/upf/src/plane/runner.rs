//! Runs one packet through the native chain, for the slow path.

use bytemuck::Zeroable;
use twinpath_datapath::layout::{self, upf_note, upf_slow_request};
use twinpath_datapath::user::{Buffer, Chain, CpuSlot};
use twinpath_datapath::{Array, Dataplane, FunctionInstance, PortOptions, Result, Verdict, egress};

const ETHERNET: usize = 14;
/// For the longest tunnel header, and for whatever follows `upf`.
const HEADROOM: usize = 256;

/// An IP packet as it came, and what it takes to run it again.
pub(super) struct SlowRequest {
    pub packet: Vec<u8>,
    /// `None` if the host itself sent it.
    pub port: Option<u16>,
    pub network: u16,
    /// It has paid its bit rates.
    pub policed: bool,
}

/// The slow path's instance of `upf`, with each port's followers.
pub(super) struct Chains {
    upf: FunctionInstance,
    pub followers: Vec<Vec<FunctionInstance>>,
    by_port: Vec<Chain>,
    alone: Chain,
}

impl Chains {
    pub fn new(
        dataplane: &Dataplane,
        upf: FunctionInstance,
        followers: &[Vec<FunctionInstance>],
    ) -> Result<Self> {
        let egress = egress::for_linux(dataplane)?;
        let chain = |index: usize, rest: &[FunctionInstance]| {
            let port = PortOptions {
                index: index as u16,
                ..PortOptions::default()
            };
            let functions = [std::slice::from_ref(&upf), rest].concat();
            Chain::new(dataplane, port, &functions, &egress)
        };
        let ports = 0..dataplane.port_count();
        let by_port = ports.map(|port| chain(port, followers.get(port).map_or(&[], Vec::as_slice)));
        Ok(Self {
            by_port: by_port.collect::<Result<_>>()?,
            alone: chain(0, &[])?,
            followers: followers.to_vec(),
            upf,
        })
    }

    pub fn with(&self, dataplane: &Dataplane, followers: &[Vec<FunctionInstance>]) -> Result<Self> {
        Self::new(dataplane, self.upf.clone(), followers)
    }
}

pub(super) struct Runner {
    pub chains: Chains,
    cpu_slot: CpuSlot,
    request: Array,
    memory: Vec<u8>,
}

impl Runner {
    pub fn new(chains: Chains, cpu_slot: CpuSlot, request: Array) -> Self {
        Self {
            chains,
            cpu_slot,
            request,
            memory: Vec::new(),
        }
    }

    /// What `upf` says of the packet, and the IP packet to send. `None` if it is dropped.
    pub fn run(&mut self, request: &SlowRequest, now_ns: u64) -> Option<(upf_note, &[u8])> {
        let ether_type: u16 = match request.packet.first()? >> 4 {
            4 => 0x0800,
            _ => 0x86dd,
        };
        self.memory.clear();
        self.memory.resize(HEADROOM + ETHERNET - 2, 0);
        self.memory.extend(ether_type.to_be_bytes());
        self.memory.extend(&request.packet);
        let raw = upf_slow_request {
            network: request.network.into(),
            policed: request.policed.into(),
            note: upf_note::zeroed(),
        };
        self.request.write(0, &raw);
        let chain = request
            .port
            .and_then(|port| self.chains.by_port.get(usize::from(port)));
        let buffer = Buffer {
            frame: HEADROOM..self.memory.len(),
            memory: &mut self.memory,
            missing: 0,
            now_ns,
        };
        let outcome = self
            .cpu_slot
            .run(chain.unwrap_or(&self.chains.alone), [buffer])
            .next()?;
        let note = self.request.read::<upf_slow_request>(0).note;
        let lives =
            outcome.verdict != Verdict::Drop || u32::from(note.kind) == layout::UPF_NOTE_QUEUED;
        lives.then(|| (note, &self.memory[outcome.frame][ETHERNET..]))
    }
}
