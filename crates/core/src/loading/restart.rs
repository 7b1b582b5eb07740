//! Tells the changes that a reload can make from those that need a restart.

use twinpath_rules::diagnostic::quote;

use crate::config::{Config, Interface};
use crate::kind::kinds;

impl Config {
    /// The keys that differ in `new` and cannot be reloaded. Empty if a reload will do.
    ///
    /// `wait` and `cpus` count only where they change what some interface gets.
    pub fn needs_restart(&self, new: &Config) -> Vec<String> {
        let (was, is) = (&self.dataplane, &new.dataplane);
        let fixed = [
            ("name", self.name != new.name),
            ("dataplane.sockets", was.sockets != is.sockets),
            (
                "dataplane.max_sessions",
                was.max_sessions != is.max_sessions,
            ),
            ("dataplane.pin_dir", was.pin_dir != is.pin_dir),
            ("dataplane.state_dir", was.state_dir != is.state_dir),
            ("metrics", self.metrics != new.metrics),
        ];
        let changed = fixed.into_iter().filter(|(_, changed)| *changed);
        let mut keys: Vec<_> = changed.map(|(key, _)| key.to_owned()).collect();
        keys.extend(
            kinds()
                .flat_map(|it| it.needs_restart(self, new))
                .map(str::to_owned),
        );

        for before in &self.interfaces {
            let name = &before.name;
            let Some(after) = new.interface(name) else {
                continue;
            };
            let mut note = |key, inherited| {
                let key = match inherited {
                    true => format!("dataplane.{key}"),
                    false => format!("{key} of interface {name}"),
                };
                if !keys.contains(&key) {
                    keys.push(key);
                }
            };
            if before.wait != after.wait {
                note("wait", before.wait == was.wait && after.wait == is.wait);
            }
            if before.attach != after.attach {
                note("attach", false);
            }
            if before.cpus != after.cpus {
                note("cpus", before.cpus == was.cpus && after.cpus == is.cpus);
            }
        }
        keys
    }

    /// The interface that Linux calls `name`.
    pub fn interface(&self, name: &str) -> Option<&Interface> {
        self.interfaces.iter().find(|found| found.name == name)
    }

    /// Its place among the interfaces. The error lists them.
    pub fn port_of(&self, name: &str) -> anyhow::Result<usize> {
        let is_it = |it: &Interface| !it.is_vacant() && it.name == name;
        self.interfaces.iter().position(is_it).ok_or_else(|| {
            let known = self.interfaces.iter().filter(|it| !it.is_vacant());
            let known: Vec<_> = known.map(|it| quote(&it.name)).collect();
            anyhow::anyhow!(
                "the configuration has no interface {}\nhelp: it has {}",
                quote(name),
                known.join(", ")
            )
        })
    }
}
