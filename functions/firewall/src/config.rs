//! A firewall's section.

use twinpath_core::config::MAX_IDLE_SECONDS;
use twinpath_core::config::choice::Choices;
use twinpath_core::config::files::Disk;
use twinpath_core::config::walk::Walker;
use twinpath_core::kind::Parse;
use twinpath_rules::load::Loader;
use twinpath_rules::rule::Action;
use twinpath_rules::set::RuleSet;

const IDLE_KEYS: [&str; 2] = ["tcp_idle_seconds", "udp_idle_seconds"];

const ACTIONS: Choices<Action> = Choices {
    what: "a firewall's default",
    words: &[("allow", Action::Allow), ("drop", Action::Drop)],
    unavailable: &[],
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    /// For a packet that no rule matches.
    pub default: Action,
    /// With every `include` expanded.
    pub rules: RuleSet,
    /// How long an established TCP connection may be silent. It holds for all firewalls.
    pub tcp_idle_seconds: Option<u32>,
    /// The same for a flow of another protocol that has had a reply.
    pub udp_idle_seconds: Option<u32>,
}

pub(crate) fn read(walker: &mut Walker, &Parse { table, earlier, .. }: &Parse) -> Settings {
    walker.check_keys(table, &[["default", "rules"], IDLE_KEYS].concat());
    let [tcp_idle_seconds, udp_idle_seconds] = [0, 1].map(|at| {
        let item = table.get(IDLE_KEYS[at])?;
        let seconds = walker.integer(item, 1..=MAX_IDLE_SECONDS)?;
        let mut others = earlier.of::<Settings>();
        let first = others.find_map(|(_, it)| [it.tcp_idle_seconds, it.udp_idle_seconds][at]);
        if let Some(first) = first.filter(|&first| first != seconds) {
            let message = format!("another firewall has `{} = {first}`", item.key);
            let help = "all firewalls share their connections, so set it in one of them";
            walker.error(item.span(), message, help);
        }
        Some(seconds)
    });
    let default = walker.choice(table.get("default"), &ACTIONS);
    let items = walker.list(table.get("rules")).into_iter();
    let lines: Vec<_> = items
        .filter_map(|item| Some((item.span(), walker.string(item)?)))
        .collect();

    let mut loader = Loader::new(&Disk, walker.report);
    for (span, line) in lines {
        loader.add(walker.document, span, line);
    }
    Settings {
        default: default.unwrap_or(Action::Allow),
        rules: loader.finish(),
        tcp_idle_seconds,
        udp_idle_seconds,
    }
}
