//! Host settings that twinpath changes, and puts back.

use std::io;
use std::os::unix::net::UnixDatagram;

use anyhow::{Context, Result, anyhow};
use tracing::{info, warn};

use super::{Family, Link, ethtool, links, shell_word, sysctl};

/// Logs each change that is made through it, and undoes them all, last first,
/// when it is dropped. Use and drop it in one network namespace.
#[derive(Debug, Default)]
pub struct Settings {
    changes: Vec<Change>,
}

#[derive(Debug)]
struct Change {
    /// Not the name, which may pass to another interface.
    ifindex: u32,
    setting: Setting,
    old: i32,
    new: i32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Setting {
    Sysctl(Family, &'static str),
    RxVlanOffload,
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
        self.set(link, Setting::Sysctl(family, name), value)
    }

    /// Sets whether the NIC takes VLAN tags out of received frames, which hides
    /// them from XDP. An error gives the command that would do it.
    pub fn rx_vlan_offload(&mut self, link: &Link, on: bool) -> Result<()> {
        self.set(link, Setting::RxVlanOffload, on.into())
    }

    fn set(&mut self, link: &Link, setting: Setting, new: i32) -> Result<()> {
        let Link {
            ifindex, ref name, ..
        } = *link;
        let old = setting
            .read(name)
            .with_context(|| format!("cannot read {}", setting.label(name)))?;
        if old == new {
            return Ok(());
        }
        setting.write(name, new)?;
        info!(
            "changed {} from {} to {}",
            setting.label(name),
            setting.show(old),
            setting.show(new)
        );
        self.changes.push(Change {
            ifindex,
            setting,
            old,
            new,
        });
        Ok(())
    }
}

impl Drop for Settings {
    fn drop(&mut self) {
        for change in self.changes.iter().rev() {
            if let Err(error) = change.undo() {
                warn!("{error:#}");
            }
        }
    }
}

impl Change {
    fn undo(&self) -> Result<()> {
        let Self {
            ifindex,
            setting,
            old,
            new,
        } = *self;
        let name = links::name_of(ifindex)
            .with_context(|| format!("cannot find interface {ifindex} to restore it"))?;
        // An interface that has gone took its settings along.
        let Some(name) = name else { return Ok(()) };
        let label = setting.label(&name);
        let now = setting
            .read(&name)
            .with_context(|| format!("cannot read {label} to restore it"))?;
        if now == new {
            setting.write(&name, old)?;
            info!(
                "restored {label} from {} to {}",
                setting.show(new),
                setting.show(old)
            );
        } else {
            info!(
                "left {label} at {}, as something else has changed it",
                setting.show(now)
            );
        }
        Ok(())
    }
}

impl Setting {
    fn read(self, interface: &str) -> io::Result<i32> {
        match self {
            Self::Sysctl(family, name) => sysctl::read(&sysctl::key(family, interface, name)),
            Self::RxVlanOffload => {
                ethtool::rx_vlan_offload(UnixDatagram::unbound()?, interface).map(i32::from)
            }
        }
    }

    fn write(self, interface: &str, value: i32) -> Result<()> {
        let shown = self.show(value);
        let (result, command) = match self {
            Self::Sysctl(family, name) => {
                let key = sysctl::key(family, interface, name);
                (
                    sysctl::write(&key, value),
                    format!("sysctl -w {}={shown}", shell_word(&key)),
                )
            }
            Self::RxVlanOffload => (
                UnixDatagram::unbound()
                    .and_then(|socket| ethtool::set_rx_vlan_offload(socket, interface, value != 0)),
                format!(
                    "ethtool -K {} rx-vlan-offload {shown}",
                    shell_word(interface)
                ),
            ),
        };
        result.map_err(|error| {
            anyhow!(
                "cannot set {} to {shown}: {error}\nhelp: as root in this network namespace, run `{command}`",
                self.label(interface)
            )
        })
    }

    fn label(self, interface: &str) -> String {
        let interface = interface.escape_debug().to_string();
        match self {
            Self::Sysctl(family, name) => sysctl::key(family, &interface, name),
            Self::RxVlanOffload => format!("rx-vlan-offload of {interface}"),
        }
    }

    fn show(self, value: i32) -> String {
        match (self, value) {
            (Self::Sysctl(..), _) => value.to_string(),
            (Self::RxVlanOffload, 0) => "off".to_owned(),
            (Self::RxVlanOffload, _) => "on".to_owned(),
        }
    }
}
