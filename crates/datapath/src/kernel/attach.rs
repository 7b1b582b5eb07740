//! Attaches programs to interfaces. Each attachment ends with its handle, and unless it is pinned,
//! with the process.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Mutex;

use libbpf_rs::{ProgramHandle, TC_INGRESS, TcHook, TcHookBuilder, libbpf_sys as bpf};

use super::{Chain, Jump, Program, XdpMode};
use crate::bpf::release::tells_features;
use crate::bpf::syscall::own;
use crate::pins::Link;
use crate::{Error, Result};

// `NETDEV_XDP_ACT_*` in linux/netdev.h.
const NDO_XMIT: u64 = 1 << 2;
const XSK_ZEROCOPY: u64 = 1 << 3;

fn link(program: &Program, ifindex: u32, hook: u32, flags: u32, what: &str) -> Result<OwnedFd> {
    let options = bpf::bpf_link_create_opts {
        sz: size_of::<bpf::bpf_link_create_opts>() as _,
        flags,
        ..Default::default()
    };
    let program = program.as_fd().as_raw_fd();
    // SAFETY: the options are valid for the call.
    let result = unsafe { bpf::bpf_link_create(program, ifindex as i32, hook, &options) };
    own(result, || what.into())
}

/// The lasting XDP program on an interface, `engines/port.c`, and the chain that it leads to.
pub struct XdpLink {
    link: Link,
    to_chain: Jump,
    /// Until it has replaced the program of a release that attached its chains themselves.
    unattached: Mutex<Option<Program>>,
}

impl XdpLink {
    /// Attaches `chain`, unless another program is in the way. The link is pinned if the chain is.
    ///
    /// A link that a predecessor has left there is taken instead, and runs its old chain until
    /// [`Self::replace`]. If it is generic, a native one fails as with a driver that has no XDP.
    pub fn attach(chain: &Chain, ifindex: u32, mode: XdpMode) -> Result<Self> {
        let (pins, what) = (chain.pins.as_ref(), "attach the XDP program");
        if let Some(link) = pins.and_then(|pins| Link::inherit_xdp(pins, ifindex, mode)) {
            let what = what.into();
            return Self::inherit(link.map_err(|cause| Error::System { what, cause })?);
        }
        let flags = match mode {
            XdpMode::Native => bpf::XDP_FLAGS_DRV_MODE,
            XdpMode::Generic => bpf::XDP_FLAGS_SKB_MODE,
        };
        let (program, to_chain) = lasting_program()?;
        to_chain.point_to(chain.head())?;
        let fd = link(&program, ifindex, bpf::BPF_XDP, flags, what)?;
        if let Some(pins) = pins {
            pins.hold_jump_of(&program, to_chain.as_fd())?;
        }
        Ok(Self {
            link: Link::new(fd, pins)?,
            to_chain,
            unattached: Mutex::default(),
        })
    }

    fn inherit(link: Link) -> Result<Self> {
        let (unattached, to_chain) = match link.pinned_jump()? {
            Some(map) => (None, Jump::from(map)),
            None => lasting_program().map(|(program, jump)| (Some(program), jump))?,
        };
        Ok(Self {
            link,
            to_chain,
            unattached: unattached.into(),
        })
    }

    /// Swaps the chain between two packets. The driver hears nothing of it.
    pub fn replace(&self, head: &Program) -> Result<()> {
        self.to_chain.point_to(head)?;
        let mut unattached = self.unattached.lock().expect("nothing panics with it");
        if let Some((program, pins)) = unattached.as_ref().zip(self.link.pins()) {
            pins.hold_jump_of(program, self.to_chain.as_fd())?;
            self.link.replace(program, "replace the XDP program")?;
        }
        *unattached = None;
        self.link.adopt();
        Ok(())
    }
}

pub(crate) fn lasting_program() -> Result<(Program, Jump)> {
    let (object, jump) = (
        include_bytes!(concat!(env!("OUT_DIR"), "/port.bpf.o")),
        Jump::new()?,
    );
    let program = Program::load(
        "port",
        object,
        "tp_port",
        &[],
        &[("tp_chain", jump.as_fd())],
    )?;
    Ok((program, jump))
}

/// What a driver says it can do.
#[derive(Clone, Copy, Debug)]
pub struct XdpFeatures {
    /// It sends frames that native XDP gives it. A veth does only while its peer has GRO or XDP.
    pub takes_xdp_frames: bool,
    /// It has AF_XDP zero-copy.
    pub zero_copy: bool,
}

impl XdpFeatures {
    /// `None` if the driver has no native XDP, or the kernel does not say, as before Linux 6.3.
    pub fn of(ifindex: u32) -> Option<Self> {
        if !tells_features() {
            return None;
        }
        let mut options = bpf::bpf_xdp_query_opts {
            sz: size_of::<bpf::bpf_xdp_query_opts>() as _,
            ..Default::default()
        };
        // SAFETY: the options are valid for the call.
        let result = unsafe { bpf::bpf_xdp_query(ifindex as i32, 0, &mut options) };
        (result == 0 && options.feature_flags != 0).then_some(Self {
            takes_xdp_frames: options.feature_flags & NDO_XMIT != 0,
            zero_copy: options.feature_flags & XSK_ZEROCOPY != 0,
        })
    }
}

/// Whether the program with this id is twinpath's. `None` if this process may not look.
pub fn is_chain(id: u32) -> Option<bool> {
    let program = ProgramHandle::from_prog_id(id).ok()?;
    Some(program.name().as_encoded_bytes().starts_with(b"tp_"))
}

/// Makes the frames that are written to a TAP device arrive at another interface.
pub struct Reinjector {
    /// Without one it is a clsact filter, which goes with the device.
    link: Option<OwnedFd>,
    tap: u32,
}

impl Reinjector {
    /// Attaches to `tap` by TCX, or by clsact before Linux 6.6.
    pub fn attach(tap: u32, ifindex: u32) -> Result<Self> {
        let object = include_bytes!(concat!(env!("OUT_DIR"), "/reinject.bpf.o"));
        let constants = [(".rodata.settings", &ifindex.to_ne_bytes()[..])];
        let program = Program::load("reinject", object, "tp_reinject", &constants, &[])?;
        let what = "attach the program that hands packets to Linux";
        if let Ok(link) = link(&program, tap, bpf::BPF_TCX_INGRESS, 0, what) {
            return Ok(Self {
                link: Some(link),
                tap,
            });
        }
        (Self::filter(program.as_fd(), tap).create())
            .and_then(|mut hook| hook.attach())
            .map_err(|error| Error::System {
                what: format!("{what} (it needs the modules sch_ingress and cls_bpf)"),
                cause: io::Error::other(error),
            })?;
        Ok(Self { link: None, tap })
    }

    /// False if somebody has removed its filter. A link is beyond the reach of `tc`.
    pub fn is_attached(&self) -> bool {
        // A query ignores the descriptor.
        self.link.is_some() || Self::filter(io::stdin().as_fd(), self.tap).query().is_ok()
    }

    fn filter(program: BorrowedFd<'_>, tap: u32) -> TcHook {
        let mut builder = TcHookBuilder::new(program);
        builder.ifindex(tap as i32).handle(1).priority(1);
        builder.hook(TC_INGRESS)
    }
}
