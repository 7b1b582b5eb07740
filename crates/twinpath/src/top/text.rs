//! The words and tables of `top`. Figures come first in a row, as a narrow screen cuts its end off.

use twinpath_cli::table::{Table, grouped, rate};
use twinpath_core::kind::kinds;
use twinpath_core::status::Fill;
use twinpath_daemon::activity::Activity;

const BAR_CELLS: usize = 10;

/// Control characters are shown, not sent to the terminal. [`Table`] does the same.
pub fn harmless(text: &str) -> String {
    let escape = |c: char| match c.is_control() {
        true => c.escape_default().to_string(),
        false => c.to_string(),
    };
    text.chars().map(escape).collect()
}

pub fn title(activity: &Activity) -> String {
    let (name, up) = (harmless(&activity.name), activity.uptime_seconds);
    let (hours, minutes, seconds) = (up / 3600, up / 60 % 60, up % 60);
    format!("instance {name}, up {hours}:{minutes:02}:{seconds:02}")
}

pub fn placement(Activity { placed, .. }: &Activity) -> String {
    let (asked, active, reason) = (&placed.placement, &placed.active, &placed.reason);
    harmless(&format!("placement {asked}, active {active}: {reason}"))
}

/// Each is a line of titles and at least one row. The more important come first.
pub fn sections(activity: &Activity) -> Vec<String> {
    let all = [engines, interfaces, drops, tables].map(|make| make(activity));
    let theirs = kinds().filter_map(|it| it.show_activity(&activity.functions));
    all.into_iter()
        .chain(theirs)
        .filter(|it| it.lines().count() > 1)
        .collect()
}

fn engines(Activity { engines, .. }: &Activity) -> String {
    let mut table = Table::new([
        "engine",
        ">packets/s",
        ">dropped/s",
        ">passed/s",
        ">forwarded/s",
        ">via Linux/s",
    ]);
    for (name, it) in [("kernel", engines.kernel), ("user", engines.user)] {
        table.row([
            &name,
            &rate(it.packets_per_second),
            &rate(it.dropped_per_second),
            &rate(it.passed_per_second),
            &rate(it.forwarded_per_second),
            &rate(it.via_linux_per_second),
        ]);
    }
    table.to_string()
}

fn interfaces(activity: &Activity) -> String {
    let mut table = Table::new(["interface", ">kernel/s", ">user/s", ">dropped/s", "active"]);
    for it in &activity.interfaces {
        let (kernel, user) = (it.engines.kernel, it.engines.user);
        let link = if it.up { "" } else { " (no link)" };
        table.row([
            &it.name,
            &rate(kernel.packets_per_second),
            &rate(user.packets_per_second),
            &rate(kernel.dropped_per_second + user.dropped_per_second),
            &format!("{}{link}", it.placed.active),
        ]);
    }
    table.to_string()
}

fn drops(activity: &Activity) -> String {
    let drops = activity.drops_per_second.iter().map(|it| (it, ""));
    let lost = activity.lost_per_second.iter();
    let mut all: Vec<_> = drops
        .chain(lost.map(|it| (it, " (lost in a socket)")))
        .collect();
    all.sort_by(|((_, a), _), ((_, b), _)| b.total_cmp(a));
    let mut table = Table::new([">dropped/s", "reason"]);
    for ((reason, &packets), remark) in all {
        table.row([&rate(packets), &format!("{reason}{remark}")]);
    }
    table.to_string()
}

fn tables(activity: &Activity) -> String {
    let share = |it: &Fill| (it.entries as f64 / it.max_entries.max(1) as f64).min(1.0);
    let mut all = Vec::from_iter(&activity.tables);
    all.sort_by(|a, b| share(b).total_cmp(&share(a)));
    let mut table = Table::new(["table", ">full", "", ">entries", ">of"]);
    for it in all {
        let bar = "#".repeat((share(it) * BAR_CELLS as f64).round() as usize);
        table.row([
            &format!("{}.{}", it.function, it.table),
            &format!("{:.0}%", share(it) * 100.0),
            &format!("[{bar:BAR_CELLS$}]"),
            &grouped(it.entries),
            &grouped(it.max_entries),
        ]);
    }
    table.to_string()
}
