//! Programs on the TCX hooks, which announce nothing.
//!
//! Twinpath's own have names that begin with `tp_`, but to learn a name takes CAP_SYS_ADMIN.
//! Without it, they are those whose link this process holds or any instance has pinned.

use std::collections::HashSet;
use std::os::fd::{AsFd, AsRawFd};
use std::path::{Path, PathBuf};
use std::{fs, io};

use libbpf_rs::{Link, ProgramHandle, libbpf_sys as bpf};
use twinpath_linux::bpf::query_tcx;

use super::Kind;
use super::facts::{Filter, Side};
use crate::Links;

pub(super) struct Tcx {
    /// Has a folder of pins for each instance.
    pins: PathBuf,
    /// The links that the last reading found to be twinpath's.
    ours: HashSet<u32>,
}

impl Tcx {
    pub fn new(pin_dir: &Path) -> Self {
        Self {
            pins: pin_dir.join("twinpath"),
            ours: HashSet::new(),
        }
    }

    pub fn read(&mut self, links: &Links) -> io::Result<Vec<Filter>> {
        let hooks = [
            (bpf::BPF_TCX_INGRESS, Side::Arriving, "ingress"),
            (bpf::BPF_TCX_EGRESS, Side::Leaving, "egress"),
        ];
        let (mut filters, mut ours) = (Vec::new(), HashSet::new());
        let mut at_hand = None;
        for (link, (hook, side, place)) in links.iter().flat_map(|it| hooks.map(|hook| (it, hook)))
        {
            for attached in query_tcx(link.ifindex, hook)? {
                let name = name_of(attached.program);
                let is_ours = match &name {
                    Some(name) => name.starts_with("tp_"),
                    None if attached.link == 0 => false,
                    None if self.ours.contains(&attached.link) => true,
                    // One that is younger than the list is worth a new list.
                    None => {
                        let last = |ids: &HashSet<u32>| ids.iter().max() < Some(&attached.link);
                        at_hand.take_if(|ids| last(ids));
                        (at_hand.get_or_insert_with(|| self.links_at_hand()))
                            .contains(&attached.link)
                    }
                };
                if is_ours {
                    ours.insert(attached.link);
                // It may have no name and no link at hand because it has just gone.
                } else if query_tcx(link.ifindex, hook)?.contains(&attached) {
                    let name = name.map_or(attached.program.to_string(), |name| {
                        name.escape_debug().to_string()
                    });
                    let what = format!("the TCX program {name} on the {place}");
                    filters.push(Filter::on(link, side, Kind::TcFilter, &what));
                }
            }
        }
        self.ours = ours;
        Ok(filters)
    }

    fn links_at_hand(&self) -> HashSet<u32> {
        let entries = |folder: &Path| {
            let entries = fs::read_dir(folder).into_iter().flatten().flatten();
            entries.map(|entry| entry.path())
        };
        let link_id = |fdinfo: PathBuf| {
            let text = fs::read_to_string(fdinfo).ok()?;
            let id = text.lines().find_map(|it| it.strip_prefix("link_id:"))?;
            id.trim().parse::<u32>().ok()
        };
        let fdinfo = Path::new("/proc/self/fdinfo");
        let pins = entries(&self.pins).flat_map(|instance| entries(&instance.join("links")));
        let pinned = pins.filter_map(|pin| {
            let link = Link::open(pin).ok()?;
            link_id(fdinfo.join(link.as_fd().as_raw_fd().to_string()))
        });
        entries(fdinfo).filter_map(link_id).chain(pinned).collect()
    }
}

fn name_of(id: u32) -> Option<String> {
    let program = ProgramHandle::from_prog_id(id).ok()?;
    Some(program.name().to_string_lossy().into_owned())
}
