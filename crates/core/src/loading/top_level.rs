//! The top level of the file, `[dataplane]` and `[[interface]]`.

use std::path::Path;

use toml::Spanned;
use toml::de::DeValue;
use twinpath_datapath::kernel::MAX_QUEUES;
use twinpath_rules::diagnostic::{Diagnostic, quote};

use super::functions::{Functions, with_own_section};
use crate::config::walk::{Item, Table, Walker};
use crate::config::{Attach, OnStop, Steering, check_name, metrics};
use crate::config::{
    Config, Dataplane, HostFilterMode, Interface, MAX_INTERFACES, Placement, PolicyRules, Sockets,
    Wait,
};
use crate::kind::kinds;

const MAX_SESSIONS: u32 = 16_000_000;
const MAX_CPU: u32 = libc::CPU_SETSIZE as u32 - 1;

pub fn config(walker: &mut Walker, root: &Spanned<DeValue>) -> Config {
    let root = walker.open_table(Item::root(root)).unwrap_or_default();
    let keys = ["name", "dataplane", "interface"].into_iter();
    let keys = keys.chain(with_own_section().map(|kind| kind.name()));
    let keys = Vec::from_iter(keys.chain(["function", "metrics"]));
    walker.check_keys(&root, &keys);

    let name = root.get("name").and_then(|item| name(walker, item));
    let dataplane = root
        .get("dataplane")
        .and_then(|item| dataplane(walker, item));
    let dataplane = dataplane.unwrap_or_default();
    let mut functions = Functions::find(walker, &root);
    let interfaces = interfaces(walker, &root, &dataplane, &mut functions);
    let mut config = Config {
        name: name.unwrap_or("default").to_owned(),
        functions: functions.read(walker, &interfaces),
        metrics: root.get("metrics").and_then(|it| metrics::read(walker, it)),
        dataplane,
        interfaces,
        sources: Default::default(),
    };
    kinds().for_each(|kind| kind.fit(walker, &root, &mut config));
    config
}

fn name<'a>(walker: &mut Walker, item: Item<'a>) -> Option<&'a str> {
    let name = walker.string(item)?;
    if let Err(error) = check_name(name) {
        walker
            .report
            .add(walker.document.locate(item.span(), error));
    }
    Some(name)
}

fn dataplane(walker: &mut Walker, item: Item) -> Option<Dataplane> {
    let keys = [
        "placement",
        "wait",
        "sockets",
        "cpus",
        "max_sessions",
        "on_stop",
        "pin_dir",
        "state_dir",
        "policy_rules",
        "host_filters",
    ];
    let table = walker.table(item, &keys)?;
    let placement = walker.choice(table.get("placement"), &Placement::CHOICES);
    let wait = walker.choice(table.get("wait"), &Wait::CHOICES);
    let sockets = walker.choice(table.get("sockets"), &Sockets::CHOICES);
    let cpus = cpus(walker, &table);
    let max_sessions = table.get("max_sessions");
    let max_sessions = max_sessions.and_then(|item| walker.integer(item, 1..=MAX_SESSIONS));
    let on_stop = walker.choice(table.get("on_stop"), &OnStop::CHOICES);
    let pin_dir = table
        .get("pin_dir")
        .and_then(|item| folder_name(walker, item));
    let state_dir = table
        .get("state_dir")
        .and_then(|item| folder_name(walker, item));
    let policy_rules = walker.choice(table.get("policy_rules"), &PolicyRules::CHOICES);
    let host_filters = walker.choice(table.get("host_filters"), &HostFilterMode::CHOICES);

    let directory = walker.document.path().parent().unwrap_or(Path::new(""));
    // `run` may be given a relative path, and a reload must find the same folders.
    let folder = |path| {
        let path = directory.join(path);
        std::path::absolute(&path).unwrap_or(path)
    };
    let default = Dataplane::default();
    Some(Dataplane {
        placement: placement.unwrap_or(default.placement),
        wait: wait.unwrap_or(default.wait),
        cpus: cpus.unwrap_or(default.cpus),
        sockets: sockets.unwrap_or(default.sockets),
        max_sessions: max_sessions.unwrap_or(default.max_sessions),
        on_stop: on_stop.unwrap_or(default.on_stop),
        pin_dir: pin_dir.map_or(default.pin_dir, folder),
        state_dir: state_dir.map_or(default.state_dir, folder),
        policy_rules: policy_rules.unwrap_or(default.policy_rules),
        host_filters: host_filters.unwrap_or(default.host_filters),
    })
}

fn folder_name<'i>(walker: &mut Walker, item: Item<'i>) -> Option<&'i str> {
    let name = walker.string(item)?;
    if name.is_empty() {
        let help = "name a folder, or leave the key out for the default";
        walker.error(item.span(), "the folder's name is empty", help);
    }
    Some(name)
}

fn cpus(walker: &mut Walker, table: &Table) -> Option<Vec<usize>> {
    let mut cpus = Vec::new();
    for item in walker.list(Some(table.get("cpus")?)) {
        match walker.integer(item, 0..=MAX_CPU).map(|cpu| cpu as usize) {
            Some(cpu) if cpus.contains(&cpu) => {
                walker.error(
                    item.span(),
                    format!("CPU {cpu} is listed twice"),
                    "remove one",
                );
            }
            cpu => cpus.extend(cpu),
        }
    }
    Some(cpus)
}

fn interfaces(
    walker: &mut Walker,
    root: &Table,
    dataplane: &Dataplane,
    functions: &mut Functions,
) -> Vec<Interface> {
    let list = root.get("interface");
    if list.is_none_or(|list| list.is_empty_list()) {
        let message = format!("{} names no interface", walker.document.path().display());
        let help = "add a section `[[interface]]`, and below it `name = \"eth0\"`";
        walker.report.add(Diagnostic::error(message, help));
    }
    let mut interfaces = Vec::new();
    for (count, item) in (1..).zip(walker.list(list)) {
        if !walker.within(item, count, MAX_INTERFACES, "interfaces") {
            break;
        }
        let keys = [
            "name",
            "chain",
            "placement",
            "wait",
            "cpus",
            "steering",
            "pass_through_queue",
            "attach",
        ];
        let Some(table) = walker.table(item, &keys) else {
            continue;
        };
        let name = interface_name(walker, &table, &interfaces);
        let chain = functions.chain(walker, table.get("chain"));
        let placement = walker.choice(table.get("placement"), &Placement::CHOICES);
        let wait = walker.choice(table.get("wait"), &Wait::CHOICES);
        let cpus = cpus(walker, &table);
        let steering = walker.choice(table.get("steering"), &Steering::CHOICES);
        let queue = table.get("pass_through_queue");
        let queue = queue.and_then(|item| walker.integer(item, 1..=MAX_QUEUES - 1));
        let attach = walker.choice(table.get("attach"), &Attach::CHOICES);
        interfaces.extend(name.map(|name| Interface {
            name: name.to_owned(),
            chain,
            placement: placement.unwrap_or(dataplane.placement),
            wait: wait.unwrap_or(dataplane.wait),
            cpus: cpus.unwrap_or_else(|| dataplane.cpus.clone()),
            steering: steering.unwrap_or(Steering::Auto),
            pass_through_queue: queue.map(|queue| queue as u16),
            attach: attach.unwrap_or(Attach::Auto),
        }));
    }
    interfaces
}

fn interface_name<'a>(
    walker: &mut Walker,
    table: &Table<'a>,
    earlier: &[Interface],
) -> Option<&'a str> {
    let item = walker.required(table, "name", "eth0")?;
    let name = walker.string(item)?;
    // What the kernel's `dev_valid_name` refuses, and control characters.
    let forbidden = |c: char| matches!(c, '/' | ':') || c.is_whitespace() || c.is_control();
    if matches!(name, "" | "." | "..") || name.len() >= libc::IFNAMSIZ || name.contains(forbidden) {
        walker.error(
            item.span(),
            format!("{} cannot be the name of an interface", quote(name)),
            "use a name that `ip link` shows: 1 to 15 bytes, without `/`, `:` or spaces",
        );
    } else if earlier.iter().any(|interface| interface.name == name) {
        walker.error(
            item.span(),
            format!("the interface {} appears twice", quote(name)),
            "keep one `[[interface]]` for it, with all its functions in one chain",
        );
    }
    Some(name)
}
