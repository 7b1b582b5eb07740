//! The `outbound` steps of a chain, for what Linux sends out of its port.

use std::os::fd::AsFd;

use super::{Jump, Program, load};
use crate::{Dataplane, Instance, PortOptions, Result};

/// One port's outbound programs. Dropping it cuts them apart, as it does a [`Chain`](super::Chain).
pub struct Outbound {
    /// From the last to the head.
    programs: Vec<Program>,
    _jumps: Vec<Jump>,
}

impl Outbound {
    /// Loads those of `functions` that have the step, to run from the chain's last to its first.
    /// `None` if none has.
    pub fn load(
        dataplane: &Dataplane,
        options: PortOptions,
        functions: &[Instance],
    ) -> Result<Option<Self>> {
        let steps: Vec<_> = (functions.iter())
            .filter_map(|instance| Some((instance, instance.function.outbound?)))
            .collect();
        let (mut programs, mut jumps) = (Vec::new(), Vec::new());
        for (count, &(instance, object)) in (1..).zip(&steps) {
            let next = Jump::new()?.lasting(dataplane)?;
            let stage = dataplane.stage(options, programs.is_empty());
            let entry = match count == steps.len() {
                true => "tp_out_head",
                false => "tp_out_link",
            };
            let maps = [("tp_next", next.as_fd())];
            let program = load::stage_of(dataplane, instance, object, entry, &stage, &maps)?;
            if let Some(following) = programs.last() {
                next.point_to(following)?;
            }
            programs.push(program);
            jumps.push(next);
        }
        Ok((!programs.is_empty()).then_some(Self {
            programs,
            _jumps: jumps,
        }))
    }

    /// The program to attach.
    pub fn head(&self) -> &Program {
        self.programs.last().expect("there is one at least")
    }
}
