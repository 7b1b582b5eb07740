//! A workload as the files that a user would write.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::json;

use super::Mode;
use crate::subscribers;
use crate::wire::workload::{BACKENDS, SERVICE};
use crate::wire::{Directions, Site, Steering, Workload};

const RULES_FILE: &str = "rules.txt";
const LEAST_SESSIONS: u32 = 1024;

/// What a workload needs of a configuration.
#[derive(Default)]
struct Parts {
    /// The same on every port.
    chain: &'static [&'static str],
    /// Further lines for each `[[interface]]`.
    interface: String,
    sections: String,
}

fn parts(workload: &Workload) -> Parts {
    let firewall = format!("[firewall]\nrules = ['include {RULES_FILE}']\n");
    let balancer = format!(
        "[[balancer.service]]\naddress = '{SERVICE}'\nprotocol = 'udp'\nbackends = {}\n",
        json!(BACKENDS)
    );
    let plain = |chain, sections: &str| Parts {
        chain,
        sections: sections.into(),
        ..Parts::default()
    };
    let demand = |key: &str, value: &u32| {
        let section = format!("[function.demand]\ntype = 'synthetic'\n{key} = {value}\n");
        plain(&["demand", "macswap"], &section)
    };
    match workload {
        Workload::Drop => plain(&["macswap"], "[macswap]\naction = 'drop'\n"),
        Workload::Macswap => plain(&["macswap"], ""),
        Workload::Cpu(checksums) => demand("checksums", checksums),
        Workload::Memory(kib) => demand("memory_kib", kib),
        Workload::Upf(_) => plain(&["upf"], &subscribers::config(Directions::SESSIONS)),
        Workload::Router => plain(&["router"], ""),
        Workload::Firewall(_) | Workload::Blocklist(_) => plain(&["firewall"], &firewall),
        Workload::Balancer(_) => plain(&["balancer"], &balancer),
        Workload::Local(steering) => Parts {
            interface: match steering {
                Steering::Off => "steering = 'off'",
                Steering::Queues => "steering = 'auto'",
                Steering::Flows => "steering = 'flows'",
            }
            .into(),
            ..plain(&["balancer"], &balancer)
        },
        Workload::Flood { .. } => plain(&["firewall", "balancer"], &(firewall + &balancer)),
    }
}

/// The configuration. Its strings and lists are written as JSON, which TOML reads alike.
pub fn text(workload: &Workload, mode: Mode, site: &Site) -> String {
    let parts = parts(workload);
    let sessions = workload.balanced().map_or(0, |clients| clients.flows);
    let cpus = match workload {
        Workload::Local(steering) => steering.divide(site.cpus).1,
        _ => site.cpus,
    };
    let mut text = format!(
        "dataplane = {{ placement = '{}', sockets = '{}', wait = '{}', cpus = {}, \
         max_sessions = {} }}\n",
        mode.placement(),
        mode.sockets(),
        mode.wait(),
        json!(cpus),
        (2 * sessions).max(LEAST_SESSIONS),
    );
    for port in site.ports {
        let (name, chain, more) = (json!(port.name()), json!(parts.chain), &parts.interface);
        text += &format!("[[interface]]\nname = {name}\nchain = {chain}\n{more}\n");
    }
    text + &parts.sections
}

/// Writes what the configuration includes.
pub fn write_rules(workload: &Workload, folder: &Path) -> Result<()> {
    let Some(blocked) = workload.blocked() else {
        return Ok(());
    };
    let path = folder.join(RULES_FILE);
    let write = || {
        let mut file = BufWriter::with_capacity(1 << 16, File::create(&path)?);
        for (from, to) in (0..blocked.flows).map(|flow| blocked.flow(flow)) {
            match workload {
                Workload::Blocklist(_) => writeln!(file, "{}", from.ip())?,
                _ => writeln!(
                    file,
                    "drop udp from {} port {} to {} port {}",
                    from.ip(),
                    from.port(),
                    to.ip(),
                    to.port()
                )?,
            }
        }
        file.flush()
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
