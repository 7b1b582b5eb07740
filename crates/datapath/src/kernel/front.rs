//! Small programs before a chain's head, which come and go without loading the chain again: a
//! fallback, and before that a tap.

use std::os::fd::AsFd;
use std::sync::atomic::Ordering;

use super::{Chain, Jump, Program};
use crate::tap::Tap;
use crate::{Array, Dataplane, PortOptions, Result};

/// When chains give way to those before them, whether a process runs or not.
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

/// Like a chain, it must outlive the packets that are in it.
pub struct Front {
    pub(super) program: Program,
    ahead: Jump,
    /// A fallback's way to the previous chain, and that chain's own jumps.
    _back: Vec<Jump>,
}

#[derive(Clone, Copy)]
pub enum FrontKind {
    Fallback,
    Tap,
}

impl Front {
    /// One that copies the packets that the chain decides to `tap`.
    pub fn tap(dataplane: &Dataplane, options: PortOptions, tap: &Tap) -> Result<Self> {
        let ahead = Jump::new()?.lasting(dataplane.pins())?;
        Ok(Self {
            program: tap.program(dataplane, options, &ahead)?,
            ahead,
            _back: Vec::new(),
        })
    }

    /// One that from `deadline` on leads to `previous`, or without one to Linux.
    pub fn fallback(
        dataplane: &Dataplane,
        deadline: &Deadline,
        previous: Option<Chain>,
    ) -> Result<Self> {
        let jump = || Jump::new()?.lasting(dataplane.pins());
        let (ahead, back) = (jump()?, jump()?);
        let object = include_bytes!(concat!(env!("OUT_DIR"), "/fallback.bpf.o"));
        let maps = [
            ("tp_chain", ahead.as_fd()),
            ("tp_previous", back.as_fd()),
            ("tp_deadline", deadline.0.fd()),
        ];
        let program = Program::load("fallback", object, "tp_fallback", &[], &maps)?;
        let mut jumps = Vec::new();
        if let Some(previous) = previous {
            back.point_to(previous.head())?;
            jumps = previous.jumps;
        }
        jumps.push(back);
        Ok(Self {
            program,
            ahead,
            _back: jumps,
        })
    }
}

impl Chain {
    /// Exchanges its front of that kind with `front`, even if it fails. That may change its head.
    pub fn swap_front(&mut self, kind: FrontKind, front: &mut Option<Front>) -> Result<()> {
        std::mem::swap(&mut self.fronts[kind as usize], front);
        let mut behind = self.first();
        for front in self.fronts.iter().flatten() {
            front.ahead.point_to(behind)?;
            behind = &front.program;
        }
        Ok(())
    }
}
