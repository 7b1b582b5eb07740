//! What stands in the way of an instance on this host. It only reads.
//!
//! The field names are those of the JSON, and are kept.

mod filters;
mod instances;
mod interface;
mod machine;

use std::path::Path;

use anyhow::Result;
use serde::Serialize;
use twinpath_host::filters::HostFilters;
use twinpath_host::{self as host, Capability, Mirror};
use twinpath_linux::Tap;

use crate::stacks;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    Ok,
    /// It costs some speed, or matters to some chains.
    Note,
    /// It costs much speed, or may lose packets.
    Warning,
    /// An instance cannot run.
    Problem,
    /// This process cannot see it.
    Unknown,
}

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    /// What was checked.
    pub check: &'static str,
    pub level: Level,
    pub found: String,
    /// What would help; there unless the level is `ok`.
    pub cure: Option<String>,
}

#[derive(Clone, Debug, Serialize)]
pub struct InterfaceReport {
    pub name: String,
    /// As `ethtool -i` names it.
    pub driver: Option<String>,
    /// In the order of the checks.
    pub findings: Vec<Finding>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Report {
    /// Those that concern no one interface.
    pub host: Vec<Finding>,
    /// By index.
    pub interfaces: Vec<InterfaceReport>,
}

/// A finding before it is named.
struct Seen(Level, String, Option<String>);

fn ok(found: impl Into<String>) -> Seen {
    Seen(Level::Ok, found.into(), None)
}

impl Level {
    fn with(self, found: impl Into<String>, cure: impl Into<String>) -> Seen {
        Seen(self, found.into(), Some(cure.into()))
    }
}

fn named(checks: impl IntoIterator<Item = (&'static str, Seen)>) -> Vec<Finding> {
    let finding = |(check, Seen(level, found, cure))| Finding {
        check,
        level,
        found,
        cure,
    };
    checks.into_iter().map(finding).collect()
}

/// Examines the host, and `only` with the ports beneath it, or else
/// every Ethernet interface of this network namespace.
pub fn examine(only: Option<&str>, pin_dir: &Path) -> Result<Report> {
    let mirror = Mirror::new()?;
    let links = mirror.links();
    let chosen = match only {
        Some(name) => {
            let link = links.named(name)?;
            let beneath = stacks::beneath(links, link).and_then(Result::ok);
            [vec![link], beneath.unwrap_or_default()].concat()
        }
        None => links
            .iter()
            .filter(|link| link.ethernet && !Tap::is_one(link))
            .collect(),
    };
    let kernel = host::Kernel::running()?;
    let host_filters = HostFilters::start(pin_dir)?;
    let privileged = host::privileges()?.has(Capability::NetAdmin);
    let examine = |link| {
        let mut report = interface::examine(links, link, &kernel)?;
        let filters = filters::of_interface(&host_filters, link, privileged);
        report.findings.extend(named([("host_filters", filters)]));
        Ok(report)
    };
    let mut host = machine::examine(&kernel, mirror.policy(), pin_dir)?;
    host.extend(named([(
        "ipsec",
        filters::ipsec(&host_filters, privileged),
    )]));
    host.extend(instances::examine());
    Ok(Report {
        host,
        interfaces: chosen.into_iter().map(examine).collect::<Result<_>>()?,
    })
}
