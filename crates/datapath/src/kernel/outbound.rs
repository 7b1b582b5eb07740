//! The programs at TC: what follows Linux's forwarding, and the tc_redirect past it.

use std::os::fd::AsFd;

use super::{Egress, Jump, Program, load};
use crate::layout::TP_STAGE_NO_LINK_HEADER;
use crate::{Dataplane, FunctionInstance, PortOptions, Result};

const POSTROUTING: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/postrouting.bpf.o"));
const IPSEC: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/ipsec_out.bpf.o"));
const UPLINK: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/uplink.bpf.o"));

/// The programs for what Linux sends out of an interface. Dropping it cuts them apart, as it does a
/// [`Chain`](super::Chain).
pub struct Outbound {
    /// From the last to the head.
    programs: Vec<Program>,
    _jumps: Vec<Jump>,
}

impl Outbound {
    /// Loads the head, which makes the translations that `egress` has deferred, and after it the
    /// `outbound` steps of `functions`, from the last to the first. `ethernet` is false for an
    /// interface whose packets have no link header.
    pub fn load(
        dataplane: &Dataplane,
        egress: &Egress,
        options: PortOptions,
        ethernet: bool,
        functions: &[FunctionInstance],
    ) -> Result<Self> {
        let steps = (functions.iter())
            .filter_map(|instance| Some((instance, instance.function.outbound?, "tp_out_link")));
        let (mut programs, mut jumps) = (Vec::new(), Vec::new());
        for (instance, object, entry) in
            steps.chain([(&*egress.tables, POSTROUTING, "tp_postrouting")])
        {
            let next = Jump::new()?.lasting(dataplane.pins())?;
            let mut stage = dataplane.stage(options, programs.is_empty());
            if !ethernet {
                stage.flags |= TP_STAGE_NO_LINK_HEADER;
            }
            let maps = [
                ("tp_next", next.as_fd()),
                ("tp_ipsec", egress.ipsec.as_fd()),
            ];
            let program = load::stage_of(dataplane, instance, object, entry, &stage, &maps)?;
            if let Some(following) = programs.last() {
                next.point_to(following)?;
            }
            programs.push(program);
            jumps.push(next);
        }
        Ok(Self {
            programs,
            _jumps: jumps,
        })
    }

    /// The program to attach.
    pub fn head(&self) -> &Program {
        self.programs.last().expect("there is one at least")
    }

    pub fn programs(&self) -> &[Program] {
        &self.programs
    }
}

impl Egress {
    /// The program for a port's TC ingress hook, which carries out this stage's tc_redirects.
    pub fn tc_redirect(&self, dataplane: &Dataplane) -> Result<Program> {
        let stage = dataplane.stage(self.options, true);
        let (tables, entry) = (&self.tables, "tp_tc_redirect");
        load::stage_of(dataplane, tables, POSTROUTING, entry, &stage, &[])
    }

    /// Has what is translated at TC egress meet the IPsec policies of `instance`, if it has any.
    pub(super) fn follow_ipsec(
        &self,
        dataplane: &Dataplane,
        instance: &FunctionInstance,
    ) -> Result<()> {
        if !crate::egress::has_ipsec(instance) {
            self.ipsec.clear();
            return Ok(());
        }
        let stage = dataplane.stage(self.options, true);
        let itself = self.ipsec.as_fd();
        let maps = [("tp_next", itself), ("tp_ipsec", itself)];
        let program = load::stage_of(dataplane, instance, IPSEC, "tp_out_link", &stage, &maps)?;
        self.ipsec.point_to(&program)
    }
}

/// The program for the TC ingress hook of the UPF's TUN device, with the tables of an egress `stage`.
pub fn uplink_bypass(dataplane: &Dataplane, stage: &FunctionInstance) -> Result<Program> {
    let options = dataplane.stage(PortOptions::default(), true);
    load::stage_of(dataplane, stage, UPLINK, "tp_uplink", &options, &[])
}
