//! Links that are pinned if their instance is, and those that a predecessor has left.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::{fs, io};

use libbpf_rs::libbpf_sys as bpf;

use super::{JUMPS, LINKS, Pins, failed, list, locked, open, pin};
use crate::Result;
use crate::bpf::{Program, XdpMode};
use crate::error::check;

fn describe(link: BorrowedFd<'_>) -> Result<bpf::bpf_link_info> {
    let mut info = bpf::bpf_link_info::default();
    let mut size = size_of_val(&info) as u32;
    // SAFETY: `info` has that size, and asks for none of the arrays.
    let result = unsafe { bpf::bpf_link_get_info_by_fd(link.as_raw_fd(), &mut info, &mut size) };
    check(result, || "describe a BPF link".into()).map(|_| info)
}

/// Removing the pin alone would detach it only some time later.
fn remove(link: BorrowedFd<'_>, path: &Path) -> Result<()> {
    let jump = jump_path(link, path)?;
    // SAFETY: it takes no pointer. It fails only for a kind of link that goes with its pin.
    unsafe { bpf::bpf_link_detach(link.as_raw_fd()) };
    // Only an XDP link has one.
    let _ = fs::remove_file(jump);
    fs::remove_file(path).map_err(failed("remove", path))
}

/// Where the program of the link that is pinned at `path` would have its program array.
fn jump_path(link: BorrowedFd<'_>, path: &Path) -> Result<PathBuf> {
    let folder = path.ancestors().nth(2).expect("it is in a folder of links");
    Ok(folder.join(JUMPS).join(describe(link)?.prog_id.to_string()))
}

/// The mode in which an interface of this namespace runs the program with that id.
fn mode_of(ifindex: u32, program: u32) -> Option<XdpMode> {
    let mut options = bpf::bpf_xdp_query_opts {
        sz: size_of::<bpf::bpf_xdp_query_opts>() as _,
        ..Default::default()
    };
    // SAFETY: the options are valid for the call. A failure leaves their ids at zero.
    unsafe { bpf::bpf_xdp_query(ifindex as i32, 0, &mut options) };
    let native = (options.drv_prog_id == program).then_some(XdpMode::Native);
    native.or((options.skb_prog_id == program).then_some(XdpMode::Generic))
}

/// A link that an instance has pinned.
pub struct Found {
    fd: OwnedFd,
    path: PathBuf,
    is_xdp: bool,
    /// In whichever namespace the interface is; zero if it has gone.
    pub(crate) ifindex: u32,
    /// There for an XDP link in this namespace.
    pub(crate) mode: Option<XdpMode>,
}

impl Found {
    fn at(path: PathBuf) -> Result<Self> {
        let fd = open(&path)?;
        let info = describe(fd.as_fd())?;
        // SAFETY: any bytes are a number. A TCX link has its interface in the same place.
        let ifindex = unsafe { info.__bindgen_anon_1.xdp.ifindex };
        let is_xdp = info.type_ == bpf::BPF_LINK_TYPE_XDP;
        let here = || mode_of(ifindex, info.prog_id);
        Ok(Self {
            mode: (is_xdp && ifindex != 0).then(here).flatten(),
            fd,
            path,
            is_xdp,
            ifindex,
        })
    }

    /// Whether it is the XDP link of an interface that still exists.
    pub fn forwards(&self) -> bool {
        self.is_xdp && self.ifindex != 0
    }

    /// Whether that interface is in this thread's network namespace.
    pub fn is_here(&self) -> bool {
        self.mode.is_some()
    }

    pub(crate) fn jump_path(&self) -> Result<PathBuf> {
        jump_path(self.fd.as_fd(), &self.path)
    }

    pub(crate) fn remove(self) -> Result<()> {
        remove(self.fd.as_fd(), &self.path)
    }
}

/// The links in an instance's folder. Every format has them in the same place.
pub fn find_links(folder: &Path) -> Result<Vec<Found>> {
    list(&folder.join(LINKS))?
        .into_iter()
        .map(Found::at)
        .collect()
}

/// Detaches when it is dropped, unless its pins are left or it still runs a predecessor's program.
pub(crate) struct Link {
    fd: OwnedFd,
    pin: Option<(Arc<Pins>, PathBuf)>,
    inherited: AtomicBool,
}

impl Link {
    /// Takes a link that has just been made.
    pub fn new(fd: OwnedFd, pins: Option<&Arc<Pins>>) -> Result<Self> {
        let pinned = |pins: &Arc<Pins>| -> Result<_> {
            let id = describe(fd.as_fd())?.id;
            let path = pins.folder.join(LINKS).join(id.to_string());
            pins.go_live()?;
            pin(fd.as_fd(), &path)?;
            Ok((pins.clone(), path))
        };
        Ok(Self {
            pin: pins.map(pinned).transpose()?,
            fd,
            inherited: AtomicBool::new(false),
        })
    }

    fn inherit(pins: &Arc<Pins>, Found { fd, path, .. }: Found) -> Self {
        Self {
            fd,
            pin: Some((pins.clone(), path)),
            inherited: AtomicBool::new(true),
        }
    }

    /// A predecessor's XDP link on an interface of this namespace. One in another mode is an error.
    pub fn inherit_xdp(pins: &Arc<Pins>, ifindex: u32, mode: XdpMode) -> Option<io::Result<Self>> {
        let mut all = locked(&pins.inherited);
        let at = (all.iter()).position(|it| it.is_here() && it.ifindex == ifindex)?;
        Some(match all[at].mode == Some(mode) {
            true => Ok(Self::inherit(pins, all.swap_remove(at))),
            false => Err(io::Error::from_raw_os_error(libc::EOPNOTSUPP)),
        })
    }

    /// Its TCX link there, on that side.
    pub fn inherit_tcx(pins: &Arc<Pins>, ifindex: u32, side: bpf::bpf_attach_type) -> Option<Self> {
        let mut all = locked(&pins.inherited);
        let is_it = |it: &Found| !it.is_xdp && it.ifindex == ifindex && runs_here(it, side);
        let at = all.iter().position(is_it)?;
        Some(Self::inherit(pins, all.swap_remove(at)))
    }

    /// Swaps the program between two packets.
    pub fn replace(&self, program: &Program, what: &str) -> Result<()> {
        let program = program.as_fd().as_raw_fd();
        // SAFETY: the options may be null.
        let result =
            unsafe { bpf::bpf_link_update(self.fd.as_raw_fd(), program, std::ptr::null()) };
        check(result, || what.into())?;
        self.adopt();
        Ok(())
    }

    /// For when it leads to this process's programs.
    pub fn adopt(&self) {
        self.inherited.store(false, SeqCst);
    }

    pub fn pins(&self) -> Option<&Pins> {
        self.pin.as_ref().map(|(pins, _)| &**pins)
    }

    /// What [`Pins::hold_jump_of`] has pinned for its program.
    pub fn pinned_jump(&self) -> Result<Option<OwnedFd>> {
        let path = self
            .pin
            .as_ref()
            .map(|(_, path)| jump_path(self.fd.as_fd(), path));
        let path = path.transpose()?.filter(|it| it.exists());
        path.as_deref().map(open).transpose()
    }
}

/// Whether a TCX link is on the interface that has its index in this namespace.
fn runs_here(link: &Found, side: bpf::bpf_attach_type) -> bool {
    /// `BPF_MPROG_MAX` in the kernel.
    const MOST: usize = 64;
    let mut programs = [0; MOST];
    let mut options = bpf::bpf_prog_query_opts {
        sz: size_of::<bpf::bpf_prog_query_opts>() as _,
        prog_ids: programs.as_mut_ptr(),
        ..Default::default()
    };
    options.__bindgen_anon_1.count = MOST as u32;
    // SAFETY: the options are valid for the call, and have room for as many ids as they say.
    unsafe { bpf::bpf_prog_query_opts(link.ifindex as i32, side, &mut options) };
    describe(link.fd.as_fd()).is_ok_and(|info| programs.contains(&info.prog_id))
}

impl Drop for Link {
    fn drop(&mut self) {
        match &self.pin {
            Some((pins, path)) if self.inherited.load(SeqCst) => {
                locked(&pins.inherited).extend(Found::at(path.clone()));
            }
            Some((pins, path)) if !pins.is_left() => _ = remove(self.fd.as_fd(), path),
            _ => {}
        }
    }
}
