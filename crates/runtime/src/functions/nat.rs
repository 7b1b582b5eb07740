//! A NAT's section, compiled.

use anyhow::Result;
use twinpath_datapath::Dataplane;
use twinpath_rules::nat::{Nat, Settings, Tables};

use super::{Function, Functions, Kind};
use crate::config::Config;

pub(super) fn compile(
    dataplane: &Dataplane,
    name: &str,
    settings: Settings,
    config: &Config,
    old: Option<&Kind>,
) -> Result<Function> {
    let tables = match old {
        Some(Kind::Nat(old)) => old.tables().clone(),
        _ => Tables::restore(dataplane, name, config.dataplane.max_sessions)?,
    };
    let interfaces: Vec<_> = config.interfaces.iter().map(|it| &*it.name).collect();
    let nat = Nat::compile(dataplane, settings, &interfaces, tables)?;
    Ok(Function {
        instance: nat.instance().clone(),
        kind: Kind::Nat(Box::new(nat)),
    })
}

/// For `check`.
pub(super) fn describe(nat: &Settings) -> String {
    let fixed = (!nat.addresses.is_empty()).then(|| format!("a pool of {}", nat.addresses.len()));
    let named = nat.interfaces.iter();
    let named = named.map(|it| format!("the address of {}", it.escape_debug()));
    let pool = Vec::from_iter(fixed.into_iter().chain(named)).join(" and ");
    match nat.forwards.len() + nat.interface_forwards.len() {
        1 => format!("{pool}, 1 forward"),
        forwards => format!("{pool}, {forwards} forwards"),
    }
}

impl Functions {
    pub fn nats(&self) -> impl Iterator<Item = &Nat> {
        self.0.values().filter_map(|function| match &function.kind {
            Kind::Nat(nat) => Some(&**nat),
            _ => None,
        })
    }
}
