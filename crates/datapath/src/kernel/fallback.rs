//! A chain that gives way to the one before it when its time is up, whether a process runs or not.

use std::os::fd::AsFd;
use std::sync::atomic::Ordering;

use super::{Chain, Jump, Program};
use crate::{Array, Dataplane, Result};

/// That time, for any number of chains.
#[derive(Clone)]
pub struct Deadline(Array);

impl Deadline {
    /// One that never comes.
    pub fn new(dataplane: &Dataplane) -> Result<Self> {
        dataplane.array_of(&[u64::MAX]).map(Self)
    }

    /// By the clock of [`now_ns`](crate::now_ns); `None` is never.
    pub fn set(&self, ns: Option<u64>) {
        self.0.words()[0].store(ns.unwrap_or(u64::MAX), Ordering::Relaxed);
    }
}

impl Chain {
    /// Gives it a new head, which from `deadline` on leads to `previous`, or without one to Linux.
    pub fn fall_back(
        &mut self,
        dataplane: &Dataplane,
        deadline: &Deadline,
        previous: Option<Self>,
    ) -> Result<()> {
        let jump = || Jump::new()?.lasting(dataplane.pins());
        let (ahead, back) = (jump()?, jump()?);
        ahead.point_to(self.head())?;
        if let Some(previous) = previous {
            back.point_to(previous.head())?;
            self.jumps.extend(previous.jumps);
        }
        let object = include_bytes!(concat!(env!("OUT_DIR"), "/fallback.bpf.o"));
        let maps = [
            ("tp_chain", ahead.as_fd()),
            ("tp_previous", back.as_fd()),
            ("tp_deadline", deadline.0.fd()),
        ];
        let head = Program::load("fallback", object, "tp_fallback", &[], &maps)?;
        self.programs.push(head);
        self.jumps.extend([ahead, back]);
        Ok(())
    }
}
