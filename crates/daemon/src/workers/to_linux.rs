//! A port's way from the workers to Linux: a TAP device, and the program on it.

use std::os::unix::net::UnixDatagram;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::Result;
use tracing::{info, warn};
use twinpath_datapath::kernel::Reinjector;
use twinpath_datapath::user;
use twinpath_host::{Tap, TapFault};
use twinpath_linux::ethtool::{self, Offload};

use super::lock;
use crate::ports::Port;

pub(super) struct ToLinux {
    tap: Tap,
    /// The port has GRO on, so that the host's rules expect merged segments.
    merges: AtomicBool,
    /// And merged datagrams, by `rx-udp-gro-forwarding`.
    merges_udp: AtomicBool,
    /// The workers never take this lock.
    state: Mutex<State>,
}

struct State {
    name: String,
    ifindex: u32,
    reinjector: Reinjector,
    /// Why the last mending failed, so that this is logged once.
    failure: Option<String>,
}

fn make(port: &Port) -> Result<(Tap, State)> {
    let tap = Tap::new()?;
    let (name, ifindex) = (tap.name().to_owned(), tap.ifindex());
    let state = State {
        reinjector: Reinjector::attach(ifindex, port.ifindex)?,
        name,
        ifindex,
        failure: None,
    };
    let (name, through) = (&port.name, &state.name);
    info!("{name}: packets for Linux leave the user engine through {through}");
    Ok((tap, state))
}

impl ToLinux {
    pub fn new(port: &Port) -> Result<Self> {
        let (tap, state) = make(port)?;
        let (state, merges, merges_udp) = (Mutex::new(state), false.into(), false.into());
        let it = Self {
            tap,
            merges,
            merges_udp,
            state,
        };
        it.follow_gro(port);
        Ok(it)
    }

    fn follow_gro(&self, port: &Port) {
        let ask = |socket: UnixDatagram| {
            let udp = ethtool::feature(&socket, &port.name, "rx-udp-gro-forwarding")?;
            Ok((ethtool::offload(&socket, &port.name, Offload::Gro)?, udp.on))
        };
        let (gro, udp) = UnixDatagram::unbound().and_then(ask).unwrap_or_default();
        self.merges.store(gro, Relaxed);
        (self.merges_udp).store(udp && self.tap.takes_udp_segments(), Relaxed);
    }

    /// Gives how many of up to a batch of `frames` were lost. With a `trailer`, generic XDP meets
    /// them again, and so none are merged.
    pub fn write(&self, frames: &[&[u8]], trailer: &[u8]) -> usize {
        if !trailer.is_empty() || !self.merges.load(Relaxed) {
            return (frames
                .iter()
                .filter(|it| self.tap.write(it, trailer).is_err()))
            .count();
        }
        let mut lost = 0;
        user::merge(frames, self.merges_udp.load(Relaxed), |parts, count| {
            lost += self.tap.write_offloaded(parts).map_or(count, |()| 0);
        });
        lost
    }

    /// Undoes whatever somebody has done to the device, while the workers go on writing. It also
    /// follows the port's GRO.
    pub fn mend(&self, port: &Port) {
        self.follow_gro(port);
        let mut state = lock(&self.state);
        let unhooked = || (!state.reinjector.is_attached()).then_some("has lost its program");
        let fault = Tap::fault(state.ifindex).or_else(|| unhooked().map(TapFault::Lost));
        let Some(fault) = fault else { return };
        let (TapFault::Changed(what) | TapFault::Lost(what)) = fault;
        if state.failure.is_none() {
            let (name, port) = (&state.name, &port.name);
            warn!("{name} {what}; the workers of {port} reach Linux through it, so it is put back");
        }
        let mended = match fault {
            TapFault::Changed(_) => Tap::reset(state.ifindex),
            TapFault::Lost(_) => make(port).and_then(|(tap, new)| {
                self.tap.redirect_to(tap)?;
                *state = new;
                Ok(())
            }),
        };
        let failure = mended.err().map(|cause| format!("{cause:#}"));
        if let Some(cause) = failure.as_ref().filter(|_| failure != state.failure) {
            warn!(
                "what the workers of {} have for Linux is lost: {cause}",
                port.name
            );
        }
        state.failure = failure;
    }
}
