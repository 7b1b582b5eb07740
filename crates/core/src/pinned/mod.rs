//! What an instance keeps in a bpffs, so that forwarding outlives its process.
//!
//! This module decides what is to become of a folder of pins. `pins` in the data path has
//! the pins themselves, and `instance/pinned.rs` the steps of an adoption.

mod bpffs;
pub mod folder;

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail};
use tracing::{info, warn};
use twinpath_datapath::Dataplane;
use twinpath_datapath::pins::{FORMAT, Found, Pins};
use twinpath_linux::NamespaceId;

pub use self::bpffs::{CURE, Outlook, outlook};
use self::folder::{Folder, Mark};
use crate::config::{Config, OnStop};

/// Has `dataplane` pinned if that can be, with what a predecessor has left.
pub fn pin(dataplane: &mut Dataplane, config: &Config) -> Result<()> {
    let name = &config.name;
    let pins = match open(config)? {
        Ok(pins) => pins,
        Err(obstacle) if config.dataplane.on_stop == OnStop::Keep => {
            return Err(obstacle.context("`on_stop = \"keep\"` needs pins"));
        }
        Err(obstacle) => {
            let obstacle = format!("{obstacle:#}").replace("\nhelp: ", "; ");
            warn!("nothing is pinned, so forwarding ends with this process: {obstacle}");
            return Ok(());
        }
    };
    let path = pins.folder().display().to_string();
    let repaired = dataplane.pin_in(pins).map_err(|cause| {
        anyhow!(
            "cannot adopt what is pinned in {path}: {cause}\nhelp: {}",
            remove(name)
        )
    })?;
    match dataplane.is_adopting() {
        true => info!("adopting what is pinned in {path}"),
        false => info!("pinning in {path}"),
    }
    if repaired > 0 {
        info!("freed the locks and records that a killed process held: {repaired}");
    }
    if let Outlook::Mortal(why) = outlook(&config.dataplane.pin_dir, name) {
        warn!("{why}; {CURE}");
    }
    Ok(())
}

fn remove(name: &str) -> String {
    format!("`twinpath detach --name {name}` removes it, and ends its connections")
}

/// The inner error is why the instance cannot pin, and the outer why it must not start.
fn open(config: &Config) -> Result<Result<Arc<Pins>>> {
    let name = &config.name;
    let folder = Folder::of(&config.dataplane.pin_dir, name);
    let lock = match folder.make() {
        Ok(lock) => lock,
        Err(obstacle) => return Ok(Err(obstacle)),
    };
    let (links, here) = (folder.links()?, NamespaceId::current()?);
    let forwards = links.iter().any(Found::forwards);
    // An interface takes its link along into another namespace, as into a pod's successor.
    let is_foreign = folder.namespace().is_some_and(|its| its != here);
    if forwards && is_foreign && !links.iter().any(Found::is_here) {
        return Ok(Err(anyhow!(
            "{folder} is of an instance that still forwards in another network namespace\n\
             help: choose another `name` or `pin_dir`; or {}",
            remove(name)
        )));
    }
    let format = folder.mark(Mark::Format);
    let adopts = format == Some(FORMAT.to_string());
    if let Some(format) = format.filter(|_| forwards && !adopts) {
        bail!(
            "{folder} has format version {}, and this twinpath adopts only version {FORMAT}\n\
             help: run the release that left it; or {}",
            format.escape_debug(),
            remove(name)
        );
    }
    if !adopts {
        folder.clear(links)?;
    }
    let state_dir = std::path::absolute(&config.dataplane.state_dir)?;
    match folder.mark(Mark::StateDir) {
        // It stays until the adoption is complete.
        Some(old) => warn_of_move(Path::new(&old), &state_dir, name),
        None => folder.set_mark(Mark::StateDir, state_dir)?,
    }
    folder.set_mark(Mark::Namespace, here.to_string())?;
    folder.set_mark(Mark::Format, FORMAT.to_string())?;
    let pins = Pins::new(folder.path(), lock, adopts);
    Ok(Ok(pins.with_context(|| format!("cannot use {folder}"))?))
}

fn warn_of_move(old: &Path, new: &Path, name: &str) {
    let real = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.into());
    if real(old) != real(new) {
        let [old, new] = [old, new].map(|it| it.join(name).display().to_string());
        warn!(
            "`state_dir` has changed, so any added rules and backends, PFCP sessions and original \
             host settings that are still in {old} are not restored; to have the rules, backends \
             and settings back, stop with SIGUSR2, move the files to {new}, and start again"
        );
    }
}

/// For the end of a start: tells `detach` and the next process where its files are.
pub fn mark_state_dir(config: &Config) -> Result<()> {
    let state_dir = std::path::absolute(&config.dataplane.state_dir)?;
    Folder::of(&config.dataplane.pin_dir, &config.name).set_mark(Mark::StateDir, state_dir)
}

/// A cure for each instance that has no process, and programs in this network namespace.
pub fn left_here() -> Vec<String> {
    let is_here = |it: &Folder| it.links().is_ok_and(|all| all.iter().any(Found::is_here));
    let all = Folder::all().into_iter();
    let cure = |folder: Folder| {
        let name = folder.name();
        format!(
            "the stopped instance `{name}` still forwards in this network namespace, \
             pinned in {folder}; {}",
            remove(name)
        )
    };
    all.filter(|it| is_here(it) && it.is_left())
        .map(cure)
        .collect()
}

/// What an instance without a process still does, if anything, in words that follow "but".
pub fn remains(name: &str) -> Option<String> {
    Folder::search(name).iter().find_map(remains_in)
}

/// For a start that has failed.
pub fn tell_of_remains(name: &str, pin_dir: &Path) {
    if let Some(remains) = remains_in(&Folder::of(pin_dir, name)) {
        warn!("the instance `{name}` does not start, but {remains}");
    }
}

fn remains_in(folder: &Folder) -> Option<String> {
    let links = folder.links().ok()?;
    let interfaces = match links.iter().filter(|link| link.forwards()).count() {
        0 => return None,
        1 => "1 interface".into(),
        count => format!("{count} interfaces"),
    };
    Some(format!(
        "its programs still forward on {interfaces}, pinned in {folder}"
    ))
}
