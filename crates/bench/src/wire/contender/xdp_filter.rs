//! `xdp-filter`, of xdp-tools, with a list of blocked sources.
//!
//! Its table is compiled to hold 10,000 addresses, and its command takes one a call. So the
//! installed program that `xdp-filter load --features ipv4` would choose is loaded from here, with
//! a larger table and unchanged code, and is given the entries that `xdp-filter ip --mode src`
//! would write.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use libbpf_rs::{MapCore, MapFlags, Object, ObjectBuilder};
use twinpath_datapath::bench::wire::Attached;
use twinpath_linux::bpf::never_pin;

use super::{Running, Site, attach, skip};
use crate::wire::{Workload, network};

/// The least of its variants that knows addresses. It allows what is not listed.
const PROGRAM: &str = "xdpfilt_alw_ip";
const TABLE: &str = "filter_ipv4";
/// An entry's flag that has it match the source. The higher bits count hits.
const MATCHES_SOURCE: u64 = 1;

struct XdpFilter {
    links: Vec<(Attached, &'static str)>,
    enlarged_from: Option<u32>,
}

pub fn start(workload: &Workload, site: &Site) -> Result<Box<dyn Running>> {
    workload.check()?;
    let (Workload::Blocklist(sources), Some(blocked)) = (*workload, workload.blocked()) else {
        bail!("xdp-filter can only block addresses");
    };
    let (object, room) = load(&find()?, sources)?;
    let table = object.maps().find(|map| map.name() == TABLE);
    let table = table.context("its table is gone")?;
    let values = vec![MATCHES_SOURCE.to_ne_bytes().to_vec(); libbpf_rs::num_possible_cpus()?];
    for flow in 0..sources {
        if flow % 4096 == 0 {
            site.interrupt.check()?;
        }
        let address = blocked.flow(flow).0.ip().octets();
        table.update_percpu(&address, &values, MapFlags::NO_EXIST)?;
    }
    // What it fails to drop then comes back, and fails the trial.
    network::route(site)?;
    let program = object.progs().find(|program| program.name() == PROGRAM);
    let program = program.with_context(|| format!("its file has no {PROGRAM}"))?;
    let links = site.ports.iter().map(|port| attach(&program, port));
    Ok(Box::new(XdpFilter {
        links: links.collect::<Result<_>>()?,
        enlarged_from: (sources > room).then_some(room),
    }))
}

/// Looks where libxdp is told to, or else where distributions put its programs.
fn find() -> Result<PathBuf> {
    let multiarch = format!("/usr/lib/{}-linux-gnu/bpf", env::consts::ARCH);
    let usual = [
        &multiarch,
        "/usr/lib64/bpf",
        "/usr/lib/bpf",
        "/usr/local/lib/bpf",
    ];
    let folders: Vec<PathBuf> = match env::var_os("LIBXDP_OBJECT_PATH") {
        Some(folders) => env::split_paths(&folders).collect(),
        None => usual.map(PathBuf::from).into(),
    };
    let mut files = folders.iter().map(|it| it.join(format!("{PROGRAM}.o")));
    (files.find(|file| file.is_file()))
        .ok_or_else(|| skip("xdp-filter is not installed; Debian has it in xdp-tools"))
}

/// Also gives the number of entries that the table was made for.
fn load(file: &Path, entries: u32) -> Result<(Object, u32)> {
    let mut object = (ObjectBuilder::default().open_file(file))
        .with_context(|| format!("cannot read {}", file.display()))?;
    let mut room = None;
    for mut map in object.maps_mut() {
        // Its maps ask to be pinned by name, and would be shared with the machine's own xdp-filter.
        never_pin(&mut map).context("cannot keep its maps from being pinned")?;
        if map.name() == TABLE {
            let own = *room.insert(map.max_entries());
            map.set_max_entries(own.max(entries))?;
        }
    }
    let room = room.ok_or_else(|| skip(format!("this version has no table {TABLE}")))?;
    match object.load() {
        Ok(object) => Ok((object, room)),
        Err(error) => Err(skip(format!("it does not load here: {error:#}"))),
    }
}

impl Running for XdpFilter {
    fn mode(&self) -> String {
        self.links[0].1.into()
    }

    fn notes(&self) -> Vec<String> {
        let note = |room| format!("its table was enlarged, from {room} addresses");
        self.enlarged_from.map(note).into_iter().collect()
    }
}
