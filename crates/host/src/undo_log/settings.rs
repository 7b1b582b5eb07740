//! Host settings that twinpath changes, and puts back.

#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::os::unix::net::UnixDatagram;
use std::{fs, io};

use anyhow::{Context, Result, anyhow};
use serde::{Deserialize, Serialize};
use tracing::{info, warn};
use twinpath_linux::ethtool::{self, Offload};
use twinpath_linux::sysfs::{self, Sysfs};
use twinpath_linux::{Family, Link, link_name, shell_word, sysctl};

use crate::undo_log::{self, UndoEntry};

/// Records and logs each change that is made through it, and undoes them all, last first,
/// when it is dropped. Use and drop it in one network namespace.
#[derive(Debug, Default)]
pub struct Settings {
    changes: Vec<(Change, UndoEntry)>,
}

/// A setting of an interface, with its value before and after.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Change {
    /// Not the name, which may pass to another interface.
    ifindex: u32,
    setting: Setting,
    old: String,
    new: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Setting {
    Sysctl(Family, Cow<'static, str>),
    RxVlanOffload,
    /// A file of the interface's folder in sysfs.
    Attribute(Cow<'static, str>),
    /// The CPUs that may take an interrupt.
    Affinity(u32),
}

impl Settings {
    /// Sets `net.FAMILY.conf.LINK.NAME`. An error gives the command that would do it.
    pub fn sysctl(
        &mut self,
        link: &Link,
        family: Family,
        name: &'static str,
        value: i32,
    ) -> Result<()> {
        self.set(
            link,
            Setting::Sysctl(family, name.into()),
            value.to_string(),
        )
    }

    /// Sets whether the NIC takes VLAN tags out of received frames, which hides
    /// them from XDP. An error gives the command that would do it.
    pub fn rx_vlan_offload(&mut self, link: &Link, on: bool) -> Result<()> {
        self.set(link, Setting::RxVlanOffload, on_or_off(on))
    }

    /// Sets `/sys/class/net/LINK/NAME`. An error gives the command that would do it.
    pub fn attribute(&mut self, link: &Link, name: &'static str, value: u32) -> Result<()> {
        self.set(link, Setting::Attribute(name.into()), value.to_string())
    }

    /// Has `cpu` take an interrupt of `link`. An error gives the command that would do it.
    pub fn affinity(&mut self, link: &Link, irq: u32, cpu: usize) -> Result<()> {
        self.set(link, Setting::Affinity(irq), cpu.to_string())
    }

    /// Undoes now the changes to one interface.
    pub fn restore(&mut self, ifindex: u32) {
        let all = std::mem::take(&mut self.changes).into_iter();
        let (changes, others) = all.partition(|(change, _)| change.ifindex == ifindex);
        self.changes = others;
        drop(Self { changes });
    }

    fn set(&mut self, link: &Link, setting: Setting, new: String) -> Result<()> {
        let Link {
            ifindex, ref name, ..
        } = *link;
        let old = setting
            .read(name)
            .with_context(|| format!("cannot read {}", setting.label(name)))?;
        if old == new {
            return Ok(());
        }
        let same = |(it, _): &(Change, _)| it.ifindex == ifindex && it.setting == setting;
        let earlier = self.changes.iter().rposition(same);
        let earlier = earlier.filter(|&at| self.changes[at].0.new == old);
        let change = Change {
            ifindex,
            setting: setting.clone(),
            old: earlier.map_or(&old, |at| &self.changes[at].0.old).clone(),
            new: new.clone(),
        };
        let entry = UndoEntry::new(undo_log::Change::Setting(change.clone()));
        setting.write(name, &new)?;
        info!("changed {} from {old} to {new}", setting.label(name));
        match earlier {
            Some(at) => self.changes[at] = (change, entry),
            None => self.changes.push((change, entry)),
        }
        Ok(())
    }
}

impl Drop for Settings {
    fn drop(&mut self) {
        for (change, entry) in self.changes.drain(..).rev() {
            entry.settle(|| change.undo().unwrap_or_else(|error| warn!("{error:#}")));
        }
    }
}

impl Change {
    /// Whether the kernel engine needs it. The others are for workers, and without them cost time.
    pub fn lasts(&self) -> bool {
        !matches!(self.setting, Setting::Attribute(_) | Setting::Affinity(_))
    }

    /// Whether it has Linux take sources that it would refuse. Only a stored undo log has such
    /// changes.
    pub fn loosens(&self) -> bool {
        matches!(&self.setting, Setting::Sysctl(_, name) if name == "accept_local" || name == "rp_filter")
    }

    /// Leaves the setting alone if something else has changed it.
    pub fn undo(&self) -> Result<()> {
        let Self {
            ifindex,
            ref setting,
            ref old,
            ref new,
        } = *self;
        let name = link_name(ifindex)
            .with_context(|| format!("cannot find interface {ifindex} to restore it"))?;
        // An interface that has gone took its settings along.
        let Some(name) = name else { return Ok(()) };
        let label = setting.label(&name);
        let now = setting
            .read(&name)
            .with_context(|| format!("cannot read {label} to restore it"))?;
        if now == *new {
            setting.write(&name, old)?;
            info!("restored {label} from {new} to {old}");
        } else if now != *old {
            info!("left {label} at {now}, as something else has changed it");
        }
        Ok(())
    }
}

fn on_or_off(on: bool) -> String {
    if on { "on" } else { "off" }.to_owned()
}

fn affinity_file(irq: u32) -> String {
    format!("/proc/irq/{irq}/smp_affinity_list")
}

impl Setting {
    fn read(&self, interface: &str) -> io::Result<String> {
        match self {
            Self::Sysctl(family, name) => {
                sysctl::read(&sysctl::key(*family, interface, name)).map(|value| value.to_string())
            }
            Self::RxVlanOffload => {
                ethtool::rx_vlan_offload(UnixDatagram::unbound()?, interface).map(on_or_off)
            }
            Self::Attribute(name) => {
                sysfs::read(&Sysfs::open()?.interface(interface).join(&**name))
            }
            Self::Affinity(irq) => sysfs::read(affinity_file(*irq).as_ref()),
        }
    }

    fn write(&self, interface: &str, value: &str) -> Result<()> {
        let (result, command) = match self {
            Self::Sysctl(family, name) => {
                let key = sysctl::key(*family, interface, name);
                (
                    sysctl::write(&key, value.parse()?),
                    format!("sysctl -w {}={value}", shell_word(&key)),
                )
            }
            Self::RxVlanOffload => (
                UnixDatagram::unbound().and_then(|socket| {
                    ethtool::set_offload(socket, interface, Offload::RxVlan, value == "on")
                }),
                format!(
                    "ethtool -K {} rx-vlan-offload {value}",
                    shell_word(interface)
                ),
            ),
            Self::Attribute(name) => (
                Sysfs::open()
                    .and_then(|sys| fs::write(sys.interface(interface).join(&**name), value)),
                format!(
                    "echo {value} > {}",
                    shell_word(&format!("/sys/class/net/{interface}/{name}"))
                ),
            ),
            Self::Affinity(irq) => (
                fs::write(affinity_file(*irq), value),
                format!("echo {value} > {}", affinity_file(*irq)),
            ),
        };
        result.map_err(|error| {
            anyhow!(
                "cannot set {} to {value}: {error}\nhelp: as root in this network namespace, run `{command}`",
                self.label(interface)
            )
        })
    }

    fn label(&self, interface: &str) -> String {
        let interface = interface.escape_debug().to_string();
        match self {
            Self::Sysctl(family, name) => sysctl::key(*family, &interface, name),
            Self::RxVlanOffload => format!("rx-vlan-offload of {interface}"),
            Self::Attribute(name) => format!("{name} of {interface}"),
            Self::Affinity(irq) => format!("the CPUs of interrupt {irq} of {interface}"),
        }
    }
}
