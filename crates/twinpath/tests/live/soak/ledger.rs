//! Sets twinpath's counts of packets and frames against Linux's.
//!
//! Packet sockets count what each machine's stack sends and gets. XDP and AF_XDP go round them.

use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, ensure};
use twinpath_core::status::Counts;
use twinpath_lab::Link;
use twinpath_linux::LinkSocket;

use super::say;
use crate::fixture::*;

/// One interface.
struct Meter {
    link: Link,
    /// For what arrives, and for that and what leaves. They are never read.
    sockets: [LinkSocket; 2],
    counts: [i64; 2],
}

impl Meter {
    fn new(link: &Link) -> Result<Self> {
        let open =
            |outgoing| (link.namespace()).run(|| LinkSocket::open(link.index(), outgoing, 0));
        let sockets = [open(false)?, open(true)?];
        Ok(Self {
            link: link.clone(),
            sockets,
            counts: [0; 2],
        })
    }

    /// What its stack has got and sent, and what its driver could not send.
    fn read(&mut self) -> Result<[i64; 3]> {
        for (socket, count) in self.sockets.iter().zip(&mut self.counts) {
            *count += i64::from(socket.take_count()?);
        }
        let table =
            (self.link.namespace()).run(|| fs::read_to_string("/proc/thread-self/net/dev"))?;
        let name = format!("{}:", self.link.name());
        let row = table
            .lines()
            .find_map(|it| it.trim_start().strip_prefix(&name));
        let dropped = row.and_then(|row| row.split_whitespace().nth(11));
        let [got, both] = self.counts;
        Ok([
            got,
            both - got,
            dropped.context("it has no counters")?.parse()?,
        ])
    }
}

/// Counts by name.
type Page = std::collections::BTreeMap<String, i64>;

pub struct Ledger {
    /// The client's and the servers', then the host's two.
    meters: Vec<Meter>,
    opening: Page,
}

impl Ledger {
    pub fn open(net: &Network, twinpath: &Instance) -> Result<Self> {
        let links = [&net.client_link, &net.server_link, &net.in0, &net.out0];
        let mut ledger = Self {
            meters: links.into_iter().map(Meter::new).collect::<Result<_>>()?,
            opening: Page::new(),
        };
        ledger.opening = ledger.at_rest(twinpath)?;
        Ok(ledger)
    }

    fn read(&mut self, twinpath: &Instance) -> Result<Page> {
        let mut page = Page::new();
        let mut add = |name: &str, count| *page.entry(name.into()).or_default() += count;
        for (at, meter) in self.meters.iter_mut().enumerate() {
            let names = match at < 2 {
                true => ["received", "sent", "full inward"],
                false => ["to Linux", "from Linux", "full outward"],
            };
            for (name, count) in names.into_iter().zip(meter.read()?) {
                add(name, count);
            }
        }
        let status = twinpath.status()?;
        for engine in [status.engines.kernel, status.engines.user] {
            add("decided", engine.verdicts.packets as i64);
            add("dropped", engine.verdicts.dropped as i64);
        }
        let mut add_all = |kind: &str, counts: &Counts| {
            for (name, &count) in counts {
                add(&format!("{kind} {name}"), count as i64);
            }
        };
        add_all("drop", &status.details.drops);
        add_all("lost", &status.details.lost);
        add(
            "errors",
            *status
                .details
                .events
                .get("egress.icmp_errors_sent")
                .unwrap_or(&0) as i64,
        );
        Ok(page)
    }

    /// A reading that no packet has disturbed.
    fn at_rest(&mut self, twinpath: &Instance) -> Result<Page> {
        let mut last = self.read(twinpath)?;
        eventually("the network is quiet", || {
            thread::sleep(Duration::from_millis(20));
            let now = self.read(twinpath)?;
            Ok(std::mem::replace(&mut last, now) == last)
        })?;
        Ok(last)
    }

    /// Every packet that was sent has arrived, or is in some count of drops.
    pub fn close(&mut self, twinpath: &Instance) -> Result<()> {
        let mut period = Period(Page::new());
        // A worker may be late with its last packets.
        let balanced = eventually("the books balance", || {
            period.0 = self.at_rest(twinpath)?;
            for (name, count) in &mut period.0 {
                *count -= self.opening.get(name).unwrap_or(&0);
            }
            Ok(period.missing() == [0; 3])
        });
        period.report();
        let [before, reasons, after] = period.missing();
        balanced.with_context(|| {
            format!("{before} packets are missing before their verdict and {after} after it, and {reasons} drops have no reason")
        })
    }
}

struct Period(Page);

impl Period {
    fn sum(&self, start: &str, end: &str) -> i64 {
        let named = |(name, _): &(&String, _)| name.starts_with(start) && name.ends_with(end);
        self.0.iter().filter(named).map(|(_, count)| count).sum()
    }

    /// In sockets, before the verdict and after it. The driver counts `tx_dropped` too.
    fn lost(&self) -> [i64; 2] {
        let reasons = [
            ["rx_ring_full", "rx_no_buffer"],
            ["tx_ring_full", "reinject_failed"],
        ];
        reasons.map(|it| it.iter().map(|end| self.sum("lost ", end)).sum())
    }

    /// Before their verdicts, among the reasons, and after their verdicts.
    fn missing(&self) -> [i64; 3] {
        let (of, [early, late]) = (|name: &str| self.0[name], self.lost());
        let on_their_way = of("decided") - of("dropped") + of("errors") + of("from Linux");
        [
            of("sent") - of("full inward") - early - of("decided"),
            of("dropped") - self.sum("drop ", ""),
            on_their_way - late - of("full outward") - of("to Linux") - of("received"),
        ]
    }

    fn report(&self) {
        let of = |name: &str| self.0[name];
        let text = format!(
            "{} sent = {} received + {} dropped + {} lost in sockets + {} at full cables + {} unaccounted",
            of("sent") + of("from Linux") + of("errors"),
            of("received") + of("to Linux"),
            self.sum("drop ", ""),
            self.lost().iter().sum::<i64>(),
            self.sum("full ", ""),
            self.missing().iter().sum::<i64>(),
        );
        say("packets", text);
        for (name, count) in self.0.iter().filter(|(_, count)| **count > 0) {
            if name.starts_with("drop ") || name.starts_with("lost ") {
                say("", format!("{count} {name}"));
            }
        }
    }
}

/// Every frame of the UMEM is somewhere, and once.
pub fn count_frames(twinpath: &Instance) -> Result<()> {
    let mut text = String::new();
    let whole = eventually("every frame is found", || {
        let frames = twinpath.status()?.details.frames;
        let it = frames.context("the sockets are closed")?;
        text = format!(
            "{} in the UMEM: {} free, {} to receive into, {} sent and not yet taken back",
            it.total, it.free, it.receiving, it.sending
        );
        ensure!(it.receiving > 0, "no socket has frames");
        Ok(it.total == it.free + it.receiving + it.sending)
    });
    say("frames", text);
    whole
}
