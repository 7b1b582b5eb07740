//! An edge host whose firewall and load balancer move between the engines under live traffic.

mod backend;
mod client;
mod flood;
mod judge;
mod network;
mod tally;

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use twinpath_cli::table::grouped;
use twinpath_core::config::Placement;
use twinpath_core::status::Status;
use twinpath_lab::wait_until;

use self::client::{Datagrams, Requests, Streams};
use self::flood::Flood;
use self::judge::Sample;
use self::network::{BACKEND_NAMES, CONFIG, Network, PICTURE};
use self::tally::SharedTally;
use super::pace::{STEPS_PER_SECOND, Traffic};
use super::screen::{Screen, Style};
use crate::harness::PATIENCE;
use crate::harness::instance::Instance;
use crate::harness::interrupt::Interrupt;

/// The firewall has one.
const RULES: usize = 1;
const MAX_SECONDS_IN_AN_ENGINE: u64 = 3;

const HEADING: &str = "                     packets run in     flood  requests
  time  placement   kernel     user   dropped    served   lost";

/// Runs the demo with `seconds` of traffic, and fails unless all its checks hold. Call it before
/// starting any thread, and exit afterwards: it takes over signals, and its servers stay.
pub fn run(seconds: u64) -> Result<()> {
    let (screen, interrupt) = super::begin()?;
    let title = "twinpath demo: one chain, two engines, and a move between them";
    screen.say(screen.paint(Style::Bold, title))?;
    screen.say(format!(
        "\n{PICTURE}\n\n\
         Each host is a network namespace. The edge runs `twinpath run` on this:\n"
    ))?;
    screen.quote(CONFIG)?;

    let demo = Demo {
        network: Network::build()?,
        tally: SharedTally::default(),
        screen,
        interrupt,
    };
    Instance::with(&demo.network.edge, CONFIG, &demo.interrupt, |instance| {
        demo.introduce(instance)?;
        let traffic = demo.start_traffic()?;
        demo.move_chains(instance, seconds)?;
        traffic.finish()?;
        demo.judge(instance)
    })?;
    let passed = demo.screen.paint(Style::Green, "The demo passed");
    demo.screen
        .say(format!("\n{passed}, and leaves nothing behind."))
}

struct Demo {
    network: Network,
    tally: SharedTally,
    screen: Screen,
    interrupt: Interrupt,
}

impl Demo {
    fn introduce(&self, instance: &Instance) -> Result<()> {
        self.screen.say(format!(
            "\nThe client holds {streams} TCP connections open and checks their data. Each second it\n\
             also makes {STEPS_PER_SECOND} HTTP requests and sends {datagrams} numbered datagrams, beside a flood\n\
             of {flood} packets. These rates are paced: this is no benchmark.\n\
             For more, in another terminal: sudo twinpath status --name {name}\n",
            streams = client::STREAMS,
            datagrams = grouped(client::DATAGRAMS_PER_SECOND),
            flood = grouped(flood::PACKETS_PER_SECOND),
            name = instance.name,
        ))
    }

    fn start_traffic(&self) -> Result<Traffic> {
        let (network, tally) = (&self.network, || self.tally.clone());
        for (host, name) in network.backends.iter().zip(BACKEND_NAMES) {
            backend::start(host.namespace(), name, tally())?;
        }
        let (client, flooder) = (network.client.namespace(), &network.flooder);
        let mut traffic = Traffic::default();
        traffic.add(client, Streams::open(client, tally())?);
        traffic.add(client, Requests(tally()));
        traffic.add(client, Datagrams::open(client, tally())?);
        traffic.add(flooder.namespace(), Flood::open(flooder, tally())?);
        Ok(traffic)
    }

    fn move_chains(&self, instance: &Instance, seconds: u64) -> Result<()> {
        self.screen.say(self.screen.paint(Style::Bold, HEADING))?;
        let stay = (seconds / 6).clamp(1, MAX_SECONDS_IN_AN_ENGINE);
        let mut before = Sample::default();
        for second in 0..seconds {
            let end = Instant::now() + Duration::from_secs(1);
            let mut note = "";
            if second > 0 && second % stay == 0 {
                let placement;
                (placement, note) = match second / stay % 2 {
                    0 => (Placement::Kernel, "   moved to XDP"),
                    _ => (Placement::User, "   moved to AF_XDP"),
                };
                instance.control.set_placement(placement, None)?;
            }
            self.interrupt.sleep_until(end)?;
            let status = instance.control.status(RULES)?;
            let now = Sample::new(&status, self.tally.read());
            let row = self.row(second + 1, &status.placed.active, &before, &now);
            self.screen.say(row + note)?;
            before = now;
        }
        Ok(())
    }

    /// What happened between two samples.
    fn row(&self, second: u64, active: &str, before: &Sample, now: &Sample) -> String {
        let cell = |width: usize, style, count: fn(&Sample) -> u64| {
            let count = count(now).saturating_sub(count(before));
            let text = format!("{:>width$}", grouped(count));
            match (count, style) {
                (0, _) => self.screen.paint(Style::Dim, text),
                (_, Some(style)) => self.screen.paint(style, text),
                (_, None) => text,
            }
        };
        let (kernel, user) = (Style::Cyan, Style::Magenta);
        let style = if active == "user" { user } else { kernel };
        [
            format!("{second:>5}s  "),
            self.screen.paint(style, format!("{active:9}")),
            cell(9, Some(kernel), |s| s.engines.kernel.verdicts.packets),
            cell(9, Some(user), |s| s.engines.user.verdicts.packets),
            cell(10, None, |s| s.firewall_hits),
            cell(10, None, |s| s.hosts.requests()),
            cell(7, Some(Style::Red), |s| s.hosts.lost()),
        ]
        .concat()
    }

    fn judge(&self, instance: &Instance) -> Result<()> {
        // Nothing answers the flood, so only the count tells when it has all arrived. If that
        // never comes, a check says so.
        let _ = wait_until(PATIENCE, || {
            let status = instance.control.status(RULES).ok();
            let sample = status.map(|status| Sample::new(&status, self.tally.read()));
            sample.is_none_or(|s| {
                s.firewall_hits >= s.hosts.flood_sent || s.hosts.flood_at_backends > 0
            })
        });
        let status = instance.control.status(RULES)?;
        let checks = Sample::new(&status, self.tally.read()).checks();
        self.screen.say("")?;
        let verdict = self.screen.verdict(&checks);
        verdict.map_err(|error| anyhow!("{error:#}{}", losses(&status)))
    }
}

/// The instance's own account of the packets that it did not deliver, a line for each cause.
fn losses(status: &Status) -> String {
    let causes = status.details.drops.iter().chain(&status.details.lost);
    causes
        .map(|(cause, &count)| format!("\n  dropped by {cause}: {}", grouped(count)))
        .collect()
}
