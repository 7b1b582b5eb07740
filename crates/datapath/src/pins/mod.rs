//! Pins in a bpffs, by which the kernel engine outlives the process.
//!
//! ```text
//! links/ID    every XDP and TCX link
//! jumps/ID    the program array of the lasting XDP program with that id, which leads to its chain
//! runs/N/     the program arrays of one process, which the kernel would empty with its last user
//! arrays/ID   what the pinned state names
//! manifest    the pinned state's names and notes, as JSON in an array
//! ```
//!
//! Programs, and the maps that only they need, are held by the links and the program arrays. Each
//! object is pinned before a packet can reach it and unpinned after, so the process may die
//! between any two steps.

mod link;
mod manifest;

use std::ffi::CString;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard};

use libbpf_rs::libbpf_sys as bpf;

pub(crate) use self::link::Link;
pub use self::link::{Found, find_links};
use crate::bpf::syscall::own;
use crate::bpf::{Program, wait_for_programs};
use crate::error::check;
use crate::{Error, Result};

/// Of the folder, the manifest, and the tables' bytes. The tests in `tests/packets/pinned.rs`
/// say when it must rise.
pub const FORMAT: u32 = 1;

const LINKS: &str = "links";
const JUMPS: &str = "jumps";
const RUNS: &str = "runs";
/// In a run's folder: some link may lead to its programs.
const LIVE: &str = "live";

/// An instance's folder. Unless it is [left](Self::leave), dropping it removes the folder, or
/// during an adoption only what this process has added.
pub struct Pins {
    folder: PathBuf,
    run: PathBuf,
    count: AtomicU64,
    left: AtomicBool,
    adopting: AtomicBool,
    /// The predecessor's links that nothing has taken yet.
    inherited: Mutex<Vec<Found>>,
    /// The manifest as it is pinned.
    published: Mutex<String>,
    _lock: File,
}

fn failed(verb: &str, path: &Path) -> impl FnOnce(io::Error) -> Error + use<> {
    let what = format!("{verb} {}", path.display());
    |cause| Error::System { what, cause }
}

fn c_path(path: &Path) -> Result<CString> {
    CString::new(path.as_os_str().as_bytes()).map_err(|error| failed("use", path)(error.into()))
}

fn pin(fd: BorrowedFd<'_>, path: &Path) -> Result<()> {
    let name = c_path(path)?;
    // SAFETY: the path is a C string.
    let result = unsafe { bpf::bpf_obj_pin(fd.as_raw_fd(), name.as_ptr()) };
    check(result, || format!("pin {}", path.display())).map(drop)
}

fn open(path: &Path) -> Result<OwnedFd> {
    let name = c_path(path)?;
    // SAFETY: the path is a C string.
    let result = unsafe { bpf::bpf_obj_get(name.as_ptr()) };
    own(result, || format!("open {}", path.display()))
}

/// A folder that does not exist is empty.
fn list(folder: &Path) -> Result<Vec<PathBuf>> {
    let paths = fs::read_dir(folder).and_then(|all| all.map(|it| Ok(it?.path())).collect());
    match paths {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        paths => paths.map_err(failed("read", folder)),
    }
}

fn make(folder: &Path) -> Result<()> {
    fs::create_dir_all(folder).map_err(failed("make", folder))
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("nothing panics with it")
}

impl Pins {
    /// Takes `folder`, which `lock` makes this process's alone. If it is `adopting`, the folder has
    /// what a predecessor left in this [`FORMAT`].
    pub fn new(folder: &Path, lock: File, adopting: bool) -> Result<Arc<Self>> {
        let mut last = 0;
        for run in list(&folder.join(RUNS))? {
            let number = run.file_name().and_then(|it| it.to_str()?.parse().ok());
            last = last.max(number.unwrap_or(0u64));
            // So that starts which are killed again and again take no more and more memory.
            if !run.join(LIVE).exists() {
                fs::remove_dir_all(&run).map_err(failed("remove", &run))?;
            }
        }
        let run = folder.join(RUNS).join((last + 1).to_string());
        make(&run)?;
        make(&folder.join(LINKS))?;
        make(&folder.join(JUMPS))?;
        let links = find_links(folder)?;
        let used = links
            .iter()
            .map(Found::jump_path)
            .collect::<Result<Vec<_>>>()?;
        // One that a kill has left without its link would keep a chain's tables in memory.
        for jump in list(&folder.join(JUMPS))? {
            if !used.contains(&jump) {
                fs::remove_file(&jump).map_err(failed("remove", &jump))?;
            }
        }
        Ok(Arc::new(Self {
            inherited: Mutex::new(links),
            folder: folder.into(),
            run,
            count: AtomicU64::new(0),
            left: AtomicBool::new(false),
            adopting: AtomicBool::new(adopting),
            published: Mutex::default(),
            _lock: lock,
        }))
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Whether a predecessor's programs may still have packets.
    pub fn is_adopting(&self) -> bool {
        self.adopting.load(SeqCst)
    }

    /// From now on, what is dropped stays attached and pinned.
    pub fn leave(&self) {
        self.left.store(true, SeqCst);
    }

    /// Whether that is so.
    pub fn is_left(&self) -> bool {
        self.left.load(SeqCst)
    }

    /// Runs `swap`, which is to put this process's programs into the inherited links that it has
    /// taken, and then removes all else of its predecessors. If that fails, all is left as it is.
    pub fn take_over<E: From<Error>>(
        &self,
        swap: impl FnOnce() -> Result<(), E>,
        remove_links: fn(Vec<Found>) -> Result<()>,
    ) -> Result<(), E> {
        self.go_live()?;
        self.leave();
        swap()?;
        remove_links(std::mem::take(&mut *locked(&self.inherited)))?;
        wait_for_programs()?;
        for run in list(&self.folder.join(RUNS))? {
            if run != self.run {
                fs::remove_dir_all(&run).map_err(failed("remove", &run))?;
            }
        }
        self.adopting.store(false, SeqCst);
        self.left.store(false, SeqCst);
        Ok(())
    }

    /// Pins a map that only this process's programs use.
    pub(crate) fn hold(self: &Arc<Self>, map: BorrowedFd<'_>) -> Result<Pin> {
        let path = self.run.join(self.count.fetch_add(1, SeqCst).to_string());
        pin(map, &path)?;
        let pins = self.clone();
        Ok(Pin { pins, path })
    }

    /// Pins the program array of a lasting XDP program, until the link that has that goes.
    pub(crate) fn hold_jump_of(&self, program: &Program, map: BorrowedFd<'_>) -> Result<()> {
        let path = self
            .folder
            .join(JUMPS)
            .join(program.describe()?.id.to_string());
        match path.exists() {
            true => Ok(()),
            false => pin(map, &path),
        }
    }

    /// For before a link gets a program of this process.
    fn go_live(&self) -> Result<()> {
        make(&self.run.join(LIVE))
    }
}

impl Drop for Pins {
    fn drop(&mut self) {
        // What cannot be removed, the next start or `detach` finds.
        if self.is_left() {
        } else if self.is_adopting() {
            let _ = fs::remove_dir_all(&self.run);
        } else {
            let _ = remove_folder(&self.folder);
        }
    }
}

/// Removed when it is dropped, unless its pins are left.
pub(crate) struct Pin {
    pins: Arc<Pins>,
    path: PathBuf,
}

impl Drop for Pin {
    fn drop(&mut self) {
        if !self.pins.is_left() {
            let _ = fs::remove_file(&self.path);
        }
    }
}

/// Removes an instance's folder, whose links must be off their interfaces. The link that names its
/// format goes first, so that nobody adopts the half that a kill may leave.
pub fn remove_folder(folder: &Path) -> Result<()> {
    let _ = fs::remove_file(folder.join("format"));
    fs::remove_dir_all(folder).map_err(failed("remove", folder))?;
    let user = nix::unistd::geteuid().as_raw();
    // The one above goes if it is empty, unless it was made for a service's user.
    let is_own = |parent: &&Path| parent.metadata().is_ok_and(|it| it.uid() == user);
    let _ = folder.parent().filter(is_own).map(fs::remove_dir);
    Ok(())
}
