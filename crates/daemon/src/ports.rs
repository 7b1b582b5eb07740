//! An interface with twinpath's program on it.

mod device;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use anyhow::{Context, Result, anyhow, ensure};
use twinpath_core::config::{self, Placement};
use twinpath_datapath::PortOptions;
use twinpath_datapath::kernel::{self, Dispatch, Front, FrontKind, XdpFeatures};
use twinpath_host::{Link, LinkKind, Links};

pub(crate) use self::device::{Attached, Handover, News};
use self::device::{Hold, Seen};
use crate::classes::Classes;
use crate::mix::Mix;
use crate::watch::Watch;

/// Finds those of the interfaces that exist, and refuses any that cannot be a port.
pub(crate) fn resolve(links: &Links, all: &[config::Interface]) -> Result<Vec<Option<Link>>> {
    let mut found: Vec<Option<Link>> = Vec::new();
    for interface in all {
        let link = links.answering_to(&interface.name);
        if let Some(link) = link {
            check(link)?;
            if found.iter().flatten().any(|it| it.ifindex == link.ifindex) {
                return Err(configured_twice(&link.name));
            }
        }
        found.push(link.cloned());
    }
    Ok(found)
}

/// Refuses a device that cannot be a port.
pub(crate) fn check(link: &Link) -> Result<()> {
    ensure!(
        link.ethernet,
        "{} is not an Ethernet interface\nhelp: name the port that its packets arrive at",
        link.name
    );
    Ok(())
}

pub(crate) fn configured_twice(name: &str) -> anyhow::Error {
    anyhow!("{name} is configured twice, under two of its names\nhelp: remove one")
}

/// The error for a device that has another program.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct InTheWay(String);

/// The indexes of those whose driver puts a header of its own before each frame that XDP sends.
pub(crate) fn needing_headroom(links: &[Link]) -> Vec<u32> {
    let virtio = |link: &&Link| {
        twinpath_xsk::Interface::by_name(&link.name)
            .is_ok_and(|interface| interface.driver() == Some("virtio_net"))
    };
    links
        .iter()
        .filter(virtio)
        .map(|link| link.ifindex)
        .collect()
}

/// Detaches when it is dropped.
pub(crate) struct Port {
    /// `None` while it has no device.
    link: Option<Hold>,
    /// `None` until it has had one. It has one without a device too, so that a fault shows at once.
    chain: Option<kernel::Chain>,
    seen: Seen,
    pub maps: Arc<kernel::PortMaps>,
    pub name: String,
    /// Zero while it has no device.
    pub ifindex: u32,
    pub queues: u32,
    pub options: PortOptions,
    /// What was asked for.
    pub placement: Placement,
    /// What holds, which is never `auto`.
    pub active: Placement,
    /// How often that has changed.
    pub moves: u64,
    /// What it comes to in XDP.
    pub dispatch: Dispatch,
    /// The workers leave out its first function, which XDP runs.
    pub skips_first: bool,
    pub classes: Classes,
    pub mix: Mix,
    pub watch: Watch,
    /// Whether its sockets get zero-copy, once that is known.
    pub zero_copy: Option<bool>,
    /// Packets for which a function picked a Tx queue that it lacks.
    pub no_such_tx_queue: Arc<AtomicU64>,
}

impl Port {
    /// One that has no device and no name yet.
    pub fn absent(maps: kernel::PortMaps, options: PortOptions) -> Self {
        Self {
            link: None,
            chain: None,
            seen: Seen::default(),
            maps: maps.into(),
            name: String::new(),
            ifindex: 0,
            queues: 1,
            options,
            placement: Placement::Kernel,
            active: Placement::Kernel,
            moves: 0,
            dispatch: Dispatch::Kernel,
            skips_first: false,
            classes: Classes::default(),
            mix: Mix::new(),
            watch: Watch::default(),
            zero_copy: Some(false),
            no_such_tx_queue: Arc::default(),
        }
    }

    /// Puts its chain into a link that it has inherited, which until now ran a predecessor's.
    pub fn take_over(&self) -> Result<()> {
        self.run(&self.chain)
    }

    /// Puts `chain` in the place of the one that runs, and leaves that one in `chain`.
    pub fn swap(&mut self, chain: &mut Option<kernel::Chain>) -> Result<()> {
        self.run(chain)?;
        std::mem::swap(&mut self.chain, chain);
        Ok(())
    }

    /// Likewise for a front of the chain that runs.
    pub fn swap_front(&mut self, kind: FrontKind, front: &mut Option<Front>) -> Result<()> {
        let mut exchange = || {
            (self.chain.iter_mut()).try_for_each(|it| it.swap_front(kind, front))?;
            self.run(&self.chain)
        };
        exchange().inspect_err(|_| drop(exchange()))
    }

    fn run(&self, chain: &Option<kernel::Chain>) -> Result<()> {
        let (Some(link), Some(chain)) = (&self.link, chain) else {
            return Ok(());
        };
        (link.replace(chain)).with_context(|| format!("on {}", self.name))
    }

    /// Whether its device has its program, and so is the one for its sockets.
    pub fn has_program(&self) -> bool {
        matches!(self.link, Some(Hold::Xdp(_)))
    }

    pub fn has(&self, link: &Link) -> bool {
        self.ifindex == link.ifindex
    }

    pub fn is_gone(&self) -> bool {
        self.link.is_none()
    }

    /// Whether frames that native XDP sends out of this port get anywhere, if Linux says.
    pub fn takes_xdp_frames(&self) -> Option<bool> {
        match self.options.generic {
            // That is for each of its lower devices to say.
            _ if self.options.stacked => Some(true),
            true => Some(false),
            false => XdpFeatures::of(self.ifindex).map(|can| can.takes_xdp_frames),
        }
    }
}

/// How to be rid of the program that is in the way. `ip` cannot remove one of twinpath's.
fn cures_for_program(link: &Link) -> Vec<String> {
    let (name, is_ours) = (&link.name, link.xdp_program.and_then(kernel::is_chain));
    let mut cures = Vec::new();
    if is_ours != Some(false) {
        cures = twinpath_core::pinned::left_here();
        cures.push(
            "if another twinpath instance runs there, stop it; \
             `twinpath detach --name NAME` removes what it leaves"
                .into(),
        );
    }
    if is_ours != Some(true) {
        cures.push(format!(
            "if the program is not twinpath's, stop what attached it, \
             or remove it with `ip link set dev {name} xdp off`"
        ));
    }
    cures
}

/// The kernel gives little more than a number for a failed attachment.
fn explain(link: &Link, error: &twinpath_datapath::Error) -> anyhow::Error {
    let Link { name, mtu, .. } = link;
    let veth = link.kind == LinkKind::Veth;
    match error.errno() {
        Some(libc::EBUSY | libc::EEXIST) => {
            let program = link
                .xdp_program
                .map(|id| format!(" (id {id})"))
                .unwrap_or_default();
            anyhow!(InTheWay(format!(
                "{name} already has an XDP program{program}, or a bond or bridge above it has\n\
                 help: {}",
                cures_for_program(link).join("\nhelp: ")
            )))
        }
        Some(libc::ERANGE) if veth => anyhow!(
            "the MTU of {name}'s peer is too large for XDP (its own is {mtu})\n\
             help: lower both to 3498 or less, as with `ip link set dev {name} mtu 1500`"
        ),
        Some(libc::ERANGE | libc::EINVAL) if *mtu > 1500 => anyhow!(
            "the MTU of {name}, {mtu}, is too large for XDP in its driver\n\
             help: most take about 3000; lower it, as with `ip link set dev {name} mtu 1500`"
        ),
        Some(libc::ENOSPC) if veth => anyhow!(
            "{name} has fewer receive queues than its peer has transmit queues\n\
             help: make them equal with `ethtool -L`"
        ),
        _ => anyhow!(
            "{name}: {error}\nhelp: the driver may give its reason in `dmesg`; \
             common ones are LRO being on and too many queues"
        ),
    }
}
