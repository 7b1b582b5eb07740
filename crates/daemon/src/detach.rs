//! Removes all that a stopped or killed instance has left.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use twinpath_core::config::{self, Config};
use twinpath_core::control::{Claim, Client};
use twinpath_core::kind::kinds;
use twinpath_core::pinned::folder::{Folder, Mark};
use twinpath_datapath::kernel::{self, TcHook, TcPlace};
use twinpath_datapath::pins;
use twinpath_host::Links;
use twinpath_host::netlink::Netlink;
use twinpath_host::store::Store;
use twinpath_host::undo_log::UndoLog;

#[derive(Debug, Default)]
pub struct Detached {
    /// The pins that it has removed, if there were any.
    pub folder: Option<PathBuf>,
    /// On how many interfaces they still forwarded.
    pub interfaces: usize,
    pub warnings: Vec<String>,
}

fn is_running(name: &str) -> String {
    format!("the instance `{name}` is running\nhelp: stop it first")
}

fn find(name: &str, config: Option<&Config>) -> Result<Option<Folder>> {
    let named = config.map(|it| Folder::of(&it.dataplane.pin_dir, name));
    let mut folders = named.map_or_else(|| Folder::search(name), |it| vec![it]);
    folders.retain(Folder::exists);
    if let [first, second, ..] = &folders[..] {
        bail!(
            "both {first} and {second} are of an instance named `{name}`\n\
             help: give the configuration of the one that is to go, with `-c FILE`"
        );
    }
    Ok(folders.pop())
}

/// Detaches the instance `name`, whatever the format of its pins. Without its `config`, it looks
/// for them in every bpffs.
pub fn detach(name: &str, config: Option<&Config>) -> Result<Detached> {
    ensure!(!Client::new(name).is_answered(), is_running(name));
    // It may be starting.
    let _claim =
        Claim::take(name).map_err(|cause| match cause.downcast_ref::<std::io::Error>() {
            Some(_) => cause,
            None => anyhow::anyhow!(is_running(name)),
        })?;
    let default = config::Dataplane::default();
    let state_dir = &config.map_or(&default, |it| &it.dataplane).state_dir;
    let Some(folder) = find(name, config)? else {
        restore(name, state_dir);
        return Ok(Detached::default());
    };
    let lock = folder
        .lock()
        .with_context(|| format!("cannot use {folder}"))?;
    let _lock = lock.with_context(|| is_running(name))?;
    let state_dir = folder
        .mark(Mark::StateDir)
        .map_or(state_dir.clone(), PathBuf::from);

    let unlink = || {
        let links = folder.links().map_err(|cause| {
            anyhow::anyhow!("{cause:#}\nhelp: run this with sudo, or as the instance's user")
        })?;
        let interfaces = links.iter().filter(|link| link.forwards()).count();
        kernel::remove_links(links)?;
        remove_shared_filters(name, &Links::dump(&Netlink::open()?)?, |_| false)?;
        kernel::wait_for_programs()?;
        anyhow::Ok(interfaces)
    };
    let whole = || unlink().inspect(|_| restore(name, &state_dir));
    let mut detached = Detached::default();
    let done = match folder.namespace() {
        Some(namespace) => namespace.visit(whole),
        None => Some(whole()),
    };
    detached.interfaces = match done {
        Some(interfaces) => interfaces?,
        None => {
            // The undo log's entries for another namespace stay.
            let interfaces = whole()?;
            detached.warnings.extend((interfaces > 0).then(|| {
                "the instance ran in a network namespace that this process cannot enter; \
                 to restore its host settings, run `twinpath detach -c FILE` in there"
                    .into()
            }));
            interfaces
        }
    };
    pins::remove_folder(folder.path())?;
    detached.folder = Some(folder.path().into());
    Ok(detached)
}

/// Removes the instance's clsact filters from the interfaces that are not its ports, unless they are
/// `in_use`. Unlike a link, such a filter has no pin to be found by.
pub(crate) fn remove_shared_filters(
    name: &str,
    links: &Links,
    in_use: impl Fn(u32) -> bool,
) -> Result<()> {
    let mut others = links.iter().filter(|link| !in_use(link.ifindex));
    Ok(others.try_for_each(|link| TcHook::remove_stale(link.ifindex, &[TcPlace::Shared(name)]))?)
}

/// Undoes the changes to this namespace that are in the instance's undo log.
fn restore(name: &str, state_dir: &Path) {
    let store = Store::new(state_dir, name);
    crate::guard::remove(name);
    kinds().for_each(|kind| kind.forget(&store));
    crate::confirmed_commit::forget(&store);
    crate::last_good::forget(&store);
    UndoLog::open(&store).keep(false);
}
