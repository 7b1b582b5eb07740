//! The control code's end of `c/core/early.h`: fragments that have come before their first.

use std::os::fd::{AsFd, BorrowedFd};

use bytemuck::Zeroable;

use crate::doorbell::Writer;
use crate::function::INGRESS;
use crate::layout::{tp_addr, tp_flow, tp_punt_ring, tp_punt_slot};
use crate::{Array, ArrayMut, Dataplane, FunctionInstance, Memory, Punt, Punts, Result, Table};

/// The fragments that fit into the ring.
pub const SLOTS: u32 = 256;
const LEASES: &str = "tp_early_leases";

/// The user engine's first stage.
pub(crate) fn ingress(dataplane: &Dataplane) -> Result<FunctionInstance> {
    fn unused<T: bytemuck::Pod>(name: &str) -> Result<(String, Array)> {
        Ok((name.into(), ArrayMut::<T>::new(Memory::Private, 1)?.share()))
    }
    let early = match &dataplane.early {
        Some(writer) => writer.arrays.clone(),
        None => vec![
            unused::<tp_punt_ring>("tp_early_ring")?,
            unused::<tp_punt_slot>("tp_early_slots")?,
            unused::<u64>(LEASES)?,
        ],
    };
    let arrays = dataplane.fragment_arrays().chain(early);
    let mut instance = FunctionInstance::new(dataplane, &INGRESS, &(), arrays)?;
    instance.doorbell = dataplane.early.as_ref().map(|it| it.doorbell.clone());
    Ok(instance)
}

/// The reader of the ring. Its descriptor is as that of [`Punts`].
pub struct EarlyFragments {
    punts: Punts,
    leases: Array,
    firsts: Table,
}

impl EarlyFragments {
    /// For the chains that are made on `dataplane` from now on, once it has restored its tables.
    pub fn new(dataplane: &mut Dataplane) -> Result<Self> {
        let punts = Punts::new(dataplane, SLOTS)?;
        let leases = dataplane.array::<u64>(dataplane.port_count())?.share();
        let ring = punts.ring();
        let arrays = ring.arrays("tp_early").into_iter();
        let arrays = arrays.chain([(LEASES.into(), leases.clone())]).collect();
        dataplane.early = Some(std::sync::Arc::new(Writer {
            doorbell: ring.doorbell,
            arrays,
        }));
        Ok(Self {
            punts,
            leases,
            firsts: dataplane.fragments.clone(),
        })
    }

    /// Has the engines hand over those of `port` before the second `end`. Others go on as they are.
    pub fn lease(&self, port: u16, end: u32) {
        self.leases.write(port.into(), &u64::from(end));
    }

    /// The oldest, whose `packet` is a whole frame.
    pub fn pop(&mut self) -> Option<Punt> {
        self.punts.pop()
    }

    /// Whether the parser would now know its ports.
    pub fn first_has_passed(&self, fragment: &Punt, now: u32) -> bool {
        let [word, l3] = fragment.note;
        let ip = &fragment.packet[l3 as usize..];
        let (start, size) = if ip[0] >> 4 == 4 { (12, 4) } else { (8, 16) };
        let [src, dst] = [start, start + size].map(|at| {
            let mut address = tp_addr::zeroed();
            bytemuck::bytes_of_mut(&mut address)[..size].copy_from_slice(&ip[at..at + size]);
            address
        });
        let key = tp_flow::new(src, dst, word.to_ne_bytes());
        self.firsts.get(&key, now).is_some()
    }
}

impl AsFd for EarlyFragments {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.punts.as_fd()
    }
}
