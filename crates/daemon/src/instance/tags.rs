//! Keeps VLAN tags in the frames, where XDP and sockets see them.
//!
//! A tag that a NIC has stripped travels beside its frame. XDP takes that frame for an untagged
//! one, and a socket loses the tag for good.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::net::UnixDatagram;

use anyhow::Result;
use tracing::warn;
use twinpath_host::{Link, ethtool};

use super::Instance;
use crate::ports::Port;
use crate::stacks;

#[derive(Default)]
pub(super) struct Tags {
    /// The devices on which twinpath keeps `rx-vlan-offload` off.
    shown: BTreeSet<u32>,
    /// By the device of each interface that carries VLANs for Linux: why it hides their tags.
    hidden: BTreeMap<u32, Option<String>>,
}

impl Instance {
    /// Turns a device's stripping of tags off, and keeps it so.
    pub(super) fn show_tags(&mut self, link: &Link) -> Result<()> {
        self.tags.shown.remove(&link.ifindex);
        self.settings.rx_vlan_offload(link, false)?;
        self.tags.shown.insert(link.ifindex);
        Ok(())
    }

    /// For whenever Linux announces a device, as it does a change of offloads.
    pub(super) fn mend_tags(&mut self) {
        for ifindex in self.tags.shown.clone() {
            let is_ours = self.all_ports().iter().any(|it| it.ifindex == ifindex);
            let Some(link) = self.routing.links().get(ifindex).filter(|_| is_ours) else {
                self.tags.shown.remove(&ifindex);
                continue;
            };
            let strips = |socket| ethtool::rx_vlan_offload(socket, &link.name);
            if UnixDatagram::unbound().and_then(strips).unwrap_or(false) {
                let (name, link) = (&link.name, link.clone());
                warn!("{name}: rx-vlan-offload has been turned on, and hides VLAN tags from XDP");
                (self.show_tags(&link)).unwrap_or_else(|error| warn!("{error:#}"));
            }
        }
    }

    /// For a change of the host. The lower devices see to their own.
    pub(super) fn follow_tags(&mut self) {
        let mut judged = std::mem::take(&mut self.tags.hidden);
        for at in 0..self.ports.len() {
            let (port, links) = (&self.ports[at], self.routing.links());
            let Some(link) = links.get(port.ifindex).filter(|_| port.has_program()) else {
                continue;
            };
            let (link, has_vlans) = (link.clone(), links.has_vlans_above(link));
            if (has_vlans || links.passes_frames_on(&link))
                && !self.tags.shown.contains(&link.ifindex)
            {
                // Where that matters, the reason below tells of a failure.
                let _ = self.show_tags(&link);
            }
            if has_vlans {
                let why = judged.remove(&link.ifindex).unwrap_or_else(|| {
                    let why = stacks::hides_tags(&link, self.config.interfaces[at].attach)?;
                    warn!("{} stays in the kernel engine, as {why}", link.name);
                    Some(why)
                });
                self.tags.hidden.insert(link.ifindex, why);
            }
        }
    }

    /// For a reload: looks again at the devices that hide tags.
    pub(super) fn review_tags(&mut self) {
        self.tags.hidden.retain(|_, why| why.is_none());
        self.follow_tags();
    }

    /// Why the port's frames must not go to a socket, which would lose their tags.
    pub(super) fn hidden_tags(&self, port: &Port) -> Option<&str> {
        self.tags.hidden.get(&port.ifindex)?.as_deref()
    }
}
