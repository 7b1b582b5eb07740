//! Learns which CPU sends which flow, by sampling at TC egress.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::ptr::null;

use bytemuck::Zeroable;
use libbpf_rs::libbpf_sys as bpf;

use crate::bpf::syscall::own;
use crate::kernel::{Program, TcHook, TcPlace};
use crate::layout::{TP_FLOW_SAMPLES, tp_flow_sample};
use crate::{Flow, Result};

/// Samples the TCP and UDP data that Linux sends out of an interface, until it is dropped.
pub struct FlowSampler {
    _hook: TcHook,
    samples: OwnedFd,
}

impl FlowSampler {
    /// It sees packets after a chain has translated them.
    pub fn attach(ifindex: u32) -> Result<Self> {
        let (kind, name) = (bpf::BPF_MAP_TYPE_QUEUE, c"tp_samples".as_ptr());
        let size = size_of::<tp_flow_sample>() as u32;
        // SAFETY: the name is a C string, and the options may be null.
        let result = unsafe { bpf::bpf_map_create(kind, name, 0, size, TP_FLOW_SAMPLES, null()) };
        let samples = own(result, || "create a queue for samples".into())?;
        let object = include_bytes!(concat!(env!("OUT_DIR"), "/sampler.bpf.o"));
        let maps = [("tp_samples", samples.as_fd())];
        let program = Program::load("sampler", object, "tp_sample", &[], &maps)?;
        Ok(Self {
            _hook: TcHook::attach(&program, ifindex, TcPlace::AfterEgress)?,
            samples,
        })
    }

    /// The latest samples since the last call: a flow as it left, and the CPU that sent it.
    pub fn take(&self) -> impl Iterator<Item = (Flow, usize)> {
        (0..TP_FLOW_SAMPLES).map_while(|_| {
            let mut sample = tp_flow_sample::zeroed();
            let (fd, value) = (self.samples.as_raw_fd(), (&raw mut sample).cast());
            // SAFETY: a queue takes no key, and its values have the size of `sample`.
            let result = unsafe { bpf::bpf_map_lookup_and_delete_elem(fd, null(), value) };
            (result == 0).then(|| (sample.flow.into(), sample.cpu as usize))
        })
    }
}
