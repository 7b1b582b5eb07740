//! Where control sockets are. They are files, so that any network namespace reaches them.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use nix::fcntl::{Flock, FlockArg};
use nix::unistd::{AccessFlags, Uid, access};

use crate::config::check_name;

const SYSTEM: &str = "/run/twinpath";
/// For an owner who may not write to [`SYSTEM`]. The user's id follows.
const PERSONAL: &str = "/tmp/twinpath-";

fn personal() -> PathBuf {
    format!("{PERSONAL}{}", Uid::effective()).into()
}

/// Anyone can make a folder in /tmp, so one counts only if it is its namesake's and private.
fn is_personal(folder: &Path) -> bool {
    folder.symlink_metadata().is_ok_and(|found| {
        found.is_dir()
            && found.mode() & 0o077 == 0
            && folder == Path::new(&format!("{PERSONAL}{}", found.uid()))
    })
}

/// Where sockets may be, the likeliest place first. Root looks at everybody's.
fn folders() -> Vec<PathBuf> {
    let mut folders = vec![personal()];
    if Uid::effective().is_root() {
        folders = fs::read_dir("/tmp")
            .into_iter()
            .flatten()
            .flatten()
            .map(|e| e.path())
            .collect();
        folders.retain(|folder| folder.to_string_lossy().starts_with(PERSONAL));
    }
    folders.retain(|folder| is_personal(folder));
    folders.insert(0, SYSTEM.into());
    folders
}

/// Where the socket of the instance `name` may be.
pub(super) fn candidates(name: &str) -> impl Iterator<Item = PathBuf> {
    folders()
        .into_iter()
        .map(move |folder| folder.join(format!("{name}.sock")))
}

/// The names of the instances that this user can reach.
pub(super) fn running() -> Vec<String> {
    let files = folders()
        .into_iter()
        .flat_map(fs::read_dir)
        .flatten()
        .flatten();
    let named = files.filter_map(|file| {
        let name = file.file_name().to_str()?.strip_suffix(".sock")?.to_owned();
        (check_name(&name).is_ok() && UnixStream::connect(file.path()).is_ok()).then_some(name)
    });
    named.collect()
}

fn make_folder(folder: &Path, mode: u32) -> io::Result<()> {
    match DirBuilder::new().mode(mode).create(folder) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
        _ => Ok(()),
    }
}

fn own_folder() -> Result<PathBuf> {
    let system = Path::new(SYSTEM);
    if make_folder(system, 0o755).is_ok() && access(system, AccessFlags::W_OK).is_ok() {
        return Ok(system.into());
    }
    let folder = personal();
    make_folder(&folder, 0o700).with_context(|| format!("cannot make {}", folder.display()))?;
    ensure!(
        is_personal(&folder),
        "{} is not a private folder of this user\nhelp: remove it, or make {SYSTEM} writable",
        folder.display()
    );
    Ok(folder)
}

/// The sole right to an instance's name. It ends with the process, however that ends.
pub struct Claim {
    _lock: Flock<File>,
    lock_path: PathBuf,
    pub socket: PathBuf,
}

impl Claim {
    pub fn take(name: &str) -> Result<Self> {
        let folder = own_folder()?;
        let lock_path = folder.join(format!("{name}.lock"));
        let failed = || format!("cannot lock {}", lock_path.display());
        let mut options = OpenOptions::new();
        options.read(true).write(true).create(true).mode(0o600);
        // Root comes here too, and the folder may be the service's.
        options.custom_flags(libc::O_NOFOLLOW);
        loop {
            let file = options.open(&lock_path).with_context(failed)?;
            let mut lock = match Flock::lock(file, FlockArg::LockExclusiveNonblock) {
                Ok(lock) => lock,
                Err((mut file, _)) => {
                    let mut pid = String::new();
                    file.read_to_string(&mut pid).with_context(failed)?;
                    bail!(
                        "an instance named `{name}` is already running, as process {pid}\n\
                         help: `twinpath reload --name {name}` applies a changed configuration; \
                         to run a second instance, give it another `name`"
                    );
                }
            };
            // An instance that was stopping may have removed the file since it was opened.
            if lock.metadata().with_context(failed)?.nlink() > 0 {
                lock.set_len(0)
                    .and_then(|()| write!(lock, "{}", std::process::id()))
                    .with_context(failed)?;
                let socket = folder.join(format!("{name}.sock"));
                return Ok(Self {
                    _lock: lock,
                    lock_path,
                    socket,
                });
            }
        }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        // Neither file stands in anybody's way if it stays.
        let _ = fs::remove_file(&self.socket);
        let _ = fs::remove_file(&self.lock_path);
    }
}
