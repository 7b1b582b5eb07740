//! The kernel engine: a chain's BPF build, loaded and attached.

mod attach;
mod clsact;
mod front;
mod load;
mod outbound;
mod port;
mod tc;

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use libbpf_rs::libbpf_sys as bpf;

pub(crate) use attach::lasting_program;
pub use attach::{Reinjector, XdpFeatures, XdpLink, is_chain};
pub use clsact::is_own_filter;
pub use front::{Deadline, Front, FrontKind};
pub use outbound::{Outbound, uplink_bypass};
pub use port::{Dispatch, MAX_QUEUES, PortMaps, Progress, QUEUE_FRAMES, Selector, Takeovers};
pub use tc::{TcHook, TcPlace, remove_links};

use crate::bpf::syscall::{MapShape, create_map, set, set_fd};
pub use crate::bpf::{Program, XdpMode, has_metadata, wait_for_programs};
use crate::function::NOTHING;
use crate::jump::Jump;
use crate::pins;
use crate::{Dataplane, FunctionInstance, PortOptions, Result};

/// Frames that can wait in the CPU map.
const AFRESH_QUEUE: u32 = 4096;

/// The egress stage, which all ports' chains end in.
pub struct Egress {
    jump: Jump,
    /// To the last step at TC egress.
    ipsec: Jump,
    /// The first instance. The programs at TC need only those arrays that its successors share.
    tables: Box<FunctionInstance>,
    options: PortOptions,
    /// A CPU map, whose one entry is a kernel thread, and so is made only for a veth.
    afresh: OwnedFd,
    afresh_started: AtomicBool,
}

impl Egress {
    pub fn new(dataplane: &Dataplane, instance: &FunctionInstance) -> Result<Self> {
        Self::with(dataplane, instance, PortOptions::default())
    }

    /// Likewise, for a chain that takes its time from a capture if `options` say so.
    pub(crate) fn with(
        dataplane: &Dataplane,
        instance: &FunctionInstance,
        options: PortOptions,
    ) -> Result<Self> {
        let shape = MapShape {
            kind: bpf::BPF_MAP_TYPE_CPUMAP,
            ..MapShape::default()
        };
        let egress = Self {
            afresh: create_map(c"tp_afresh", &shape, || "create a CPU map".into())?,
            afresh_started: AtomicBool::new(false),
            jump: Jump::new()?.lasting(dataplane.pins())?,
            ipsec: Jump::new()?.lasting(dataplane.pins())?,
            tables: instance.clone().into(),
            options,
        };
        egress.replace(dataplane, instance)?;
        Ok(egress)
    }

    /// Loads `instance`, and sends every packet from now on through it.
    pub fn replace(&self, dataplane: &Dataplane, instance: &FunctionInstance) -> Result<Program> {
        let stage = dataplane.stage(self.options, true);
        let maps = [("tp_afresh", self.afresh.as_fd())];
        let program = load::stage(dataplane, instance, "tp_link", &stage, &maps)?;
        self.follow_ipsec(dataplane, instance)?;
        self.jump.point_to(&program)?;
        Ok(program)
    }

    fn serve_veth(&self) -> Result<()> {
        if !self.afresh_started.load(Ordering::Relaxed) {
            set(
                self.afresh.as_fd(),
                0,
                AFRESH_QUEUE,
                "start a CPU map's thread",
            )?;
            self.afresh_started.store(true, Ordering::Relaxed);
        }
        Ok(())
    }
}

/// One port's chain. Dropping it cuts the chain apart, so detach or replace it, and
/// [`wait_for_programs`], first.
pub struct Chain {
    /// From the last to the head.
    programs: Vec<Program>,
    jumps: Vec<Jump>,
    /// By [`FrontKind`].
    fronts: Box<[Option<Front>; 2]>,
    /// For its link.
    pins: Option<Arc<pins::Pins>>,
    /// Of a bond or a VLAN: where the lower devices look for its head.
    entrance: Option<(Arc<Jump>, u16)>,
}

impl Chain {
    /// Loads a program for each of `functions`, and joins them.
    pub fn load(
        dataplane: &Dataplane,
        port: &PortMaps,
        options: PortOptions,
        functions: &[FunctionInstance],
        egress: &Egress,
    ) -> Result<Self> {
        if options.veth && !options.replay {
            egress.serve_veth()?;
        }
        let stand_in;
        let functions = if functions.is_empty() {
            stand_in = [FunctionInstance::without_arrays(dataplane, &NOTHING, &())?];
            &stand_in
        } else {
            // The first function in Rust hands every packet over.
            let mut parts = functions.split_inclusive(FunctionInstance::is_rust);
            parts.next().expect("there is a function")
        };
        let (mut programs, mut jumps) = (Vec::new(), Vec::new());
        for (position, instance) in functions.iter().enumerate().rev() {
            let next = Jump::new()?.lasting(dataplane.pins())?;
            let jumps_to = [
                ("tp_next", next.as_fd()),
                ("tp_egress", egress.jump.as_fd()),
            ];
            let maps = [&jumps_to[..], &port.maps()].concat();
            let mut stage = dataplane.stage(options, programs.is_empty());
            // A lower device moves the head of the frame after the chain has left it.
            if has_metadata() && !options.stacked {
                stage.flags |= crate::layout::TP_STAGE_METADATA;
            }
            let entry = if position == 0 { "tp_head" } else { "tp_link" };
            let program = load::stage(dataplane, instance, entry, &stage, &maps)?;
            if let Some(following) = programs.last() {
                next.point_to(following)?;
            }
            programs.push(program);
            jumps.push(next);
        }
        let lowers = dataplane.lowers().filter(|_| options.stacked);
        Ok(Self {
            pins: dataplane.pins().cloned(),
            programs,
            jumps,
            fronts: Default::default(),
            entrance: lowers.map(|lowers| (lowers.chains.clone(), options.index)),
        })
    }

    /// One that passes all to Linux, and costs the verifier nothing. It cannot [enter](Self::enter).
    pub fn passing(dataplane: &Dataplane) -> Result<Self> {
        let object = include_bytes!(concat!(env!("OUT_DIR"), "/pass.bpf.o"));
        Ok(Self {
            pins: dataplane.pins().cloned(),
            programs: vec![Program::load("pass", object, "tp_pass", &[], &[])?],
            jumps: Vec::new(),
            fronts: Default::default(),
            entrance: None,
        })
    }

    /// For a bond or a VLAN, instead of attaching it: has its lower devices run it from now on.
    pub fn enter(&self) -> Result<()> {
        let (chains, interface) = self.entrance.as_ref().expect("a stacked interface's chain");
        let what = "give a bond or a VLAN its chain";
        set_fd(
            chains.as_fd(),
            (*interface).into(),
            self.head().as_fd(),
            what,
        )
    }

    /// The program of the lower device that is the port `options.index`. It leads to the chains
    /// that have [entered](Self::enter).
    pub fn of_lower(dataplane: &Dataplane, options: PortOptions) -> Result<Self> {
        let lowers = dataplane.lowers().expect("a dataplane with lower devices");
        Ok(Self {
            pins: dataplane.pins().cloned(),
            programs: vec![lowers.program(dataplane, options)?],
            jumps: Vec::new(),
            fronts: Default::default(),
            entrance: None,
        })
    }

    /// The program to attach.
    pub fn head(&self) -> &Program {
        let front = self.fronts.iter().flatten().last();
        front.map_or(self.first(), |it| &it.program)
    }

    /// That of its first function.
    fn first(&self) -> &Program {
        self.programs.last().expect("an empty chain has a stand-in")
    }

    /// All of its programs, in the order of the functions.
    pub fn programs(&self) -> impl Iterator<Item = &Program> {
        self.programs.iter().rev()
    }
}
