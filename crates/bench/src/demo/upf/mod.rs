//! One subscriber's session from attach to detach, during which the UPF changes engines.

mod network;
mod peers;

use std::fmt::Display;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use twinpath_cli::table::grouped;
use twinpath_core::config::Placement;
use twinpath_lab::scaled;
use twinpath_upf::n4::{Count, Usage};
use twinpath_upf::status::UpfStatus;

use self::network::{CONFIG, GNBS, Network, PICTURE, SERVER, SUBSCRIBER};
use self::peers::{Arrival, Core, Gnb, Socket};
use super::screen::{Check, Screen, Style};
use crate::harness::PATIENCE;
use crate::harness::instance::Instance;
use crate::harness::interrupt::Interrupt;

/// Between two datagrams.
const STEP: Duration = Duration::from_millis(10);
/// In each spell of traffic.
const ECHOES: u64 = 300;
/// What the server sends the idle subscriber while each engine runs.
const PUSHES: u64 = 100;
/// Of IPv4 and UDP, which a URR counts too.
const HEADER_BYTES: u64 = 28;
/// While packets keep coming for an idle subscriber, the UPF pages again after this time.
const PAGING_SECONDS: u64 = 10;
const A: usize = 0;
const B: usize = 1;

/// Runs the demo, and fails unless all its checks hold. Call it before starting any thread: it
/// takes over signals.
pub fn run() -> Result<()> {
    let (screen, interrupt) = super::begin()?;
    let title = "twinpath demo upf: a subscriber's session, across a change of engine";
    screen.say(screen.paint(Style::Bold, title))?;
    screen.say(format!(
        "\n{PICTURE}\n\n\
         The hosts are network namespaces. The demo plays the SMF, the gNBs and the\n\
         server, on UDP sockets. The UPF is `twinpath run` on this:\n"
    ))?;
    screen.quote(CONFIG)?;

    let network = Network::build()?;
    Instance::with(&network.upf, CONFIG, &interrupt, |instance| {
        screen.say(format!(
            "\nIn another terminal: sudo twinpath upf sessions --name {}\n",
            instance.name
        ))?;
        let gnb = |at, teid| Gnb::new(network.radio.namespace(), GNBS[at], teid, &interrupt);
        let demo = Demo {
            core: Core::new(&network.upf, &interrupt)?,
            gnbs: [gnb(A, 0xa)?, gnb(B, 0xb)?],
            server: Socket::bind(network.server.namespace(), SERVER, &interrupt)?,
            sent: Usage::default(),
            echoed: 0,
            start: Instant::now(),
            due: Instant::now(),
            instance,
            screen: &screen,
            interrupt: &interrupt,
        };
        demo.play()
    })?;
    let passed = screen.paint(Style::Green, "The demo passed");
    screen.say(format!("\n{passed}, and leaves nothing behind."))
}

struct Demo<'a> {
    core: Core<'a>,
    gnbs: [Gnb<'a>; 2],
    server: Socket<'a>,
    /// By the subscriber and the server, as they count it themselves.
    sent: Usage,
    /// The subscriber's datagrams that came back unchanged.
    echoed: u64,
    start: Instant,
    /// When the latest step began.
    due: Instant,
    instance: &'a Instance,
    screen: &'a Screen,
    interrupt: &'a Interrupt,
}

/// Numbered, and of many sizes.
fn datagram(number: u64) -> Vec<u8> {
    number.to_be_bytes().repeat(1 + number as usize % 150)
}

fn count(count: &mut Count, payload: &[u8]) {
    count.packets += 1;
    count.bytes += HEADER_BYTES + payload.len() as u64;
}

fn figures(count: Count) -> String {
    format!(
        "{} packets, {} bytes",
        grouped(count.packets),
        grouped(count.bytes)
    )
}

impl Demo<'_> {
    fn play(mut self) -> Result<()> {
        self.attach()?;
        self.traffic(A)?;
        let [paged, in_order] = self.idle()?;
        self.traffic(A)?;
        let handed_over = self.hand_over()?;
        let [uplink, downlink] = self.detach()?;
        let [engines, echoed] = self.judge_traffic()?;
        self.screen.say("")?;
        self.screen.verdict(&[
            engines,
            echoed,
            paged,
            in_order,
            handed_over,
            uplink,
            downlink,
        ])
    }

    fn tell(&self, what: &str, text: impl Display) -> Result<()> {
        let seconds = self.start.elapsed().as_secs_f64();
        let what = self.screen.paint(Style::Bold, format!("{what:9}"));
        self.screen.say(format!("{seconds:5.1}s  {what} {text}"))
    }

    fn pause(&mut self) -> Result<()> {
        self.due = (self.due + STEP).max(Instant::now());
        self.interrupt.sleep_until(self.due)
    }

    fn attach(&mut self) -> Result<()> {
        self.core.ask(|smf, _| smf.associate())?;
        let response = self.core.ask(|smf, session| smf.establish(session))?;
        let established = self.core.session.established(&response);
        established.map_err(|cause| anyhow!("the UPF made no session: {cause:?}"))?;
        self.core
            .ask(|smf, session| smf.activate(session, self.gnbs[A].tunnel))?;
        let address = SUBSCRIBER.ip();
        self.tell(
            "attach",
            format!("the SMF sets up a session for {address}, at gNB a"),
        )
    }

    /// The subscriber sends datagrams through a gNB, and the server returns each.
    fn traffic(&mut self, gnb: usize) -> Result<()> {
        let before = self.echoed;
        for _ in 0..ECHOES {
            let payload = datagram(self.sent.uplink.packets);
            self.gnbs[gnb].send(&self.core.session, &payload)?;
            count(&mut self.sent.uplink, &payload);
            let (received, from) = self.server.receive()?;
            self.server.udp.send_to(&received, from)?;
            count(&mut self.sent.downlink, &received);
            self.echoed += u64::from(self.gnbs[gnb].receive()? == Arrival::Data(payload));
            self.pause()?;
        }
        let (echoed, name) = (self.echoed - before, ["a", "b"][gnb]);
        let engine = self.instance.control.status(0)?.placed.active;
        let style = if engine == "user" {
            Style::Magenta
        } else {
            Style::Cyan
        };
        let engine = self.screen.paint(style, format!("{engine} engine"));
        self.tell(
            "traffic",
            format!("{echoed} of {ECHOES} datagrams echoed via gNB {name}, in the {engine}"),
        )
    }

    /// The server sends datagrams from this number on. Gives how many the UPF holds then.
    ///
    /// Each is sent once the UPF holds the one before. XDP stands in for a worker that waits 20 ms
    /// for a CPU, and later packets would then overtake those in the worker's ring.
    fn push(&mut self, first: u64) -> Result<u64> {
        let mut held = 0;
        for number in first..first + PUSHES {
            let payload = datagram(number);
            self.server.udp.send_to(&payload, SUBSCRIBER)?;
            count(&mut self.sent.downlink, &payload);
            // The first packet is to be reported.
            while self.core.pagings.is_empty() {
                self.core.listen()?;
            }
            held = self.wait_until_held(number + 1)?;
        }
        Ok(held)
    }

    fn wait_until_held(&mut self, sent: u64) -> Result<u64> {
        let deadline = Instant::now() + scaled(PATIENCE);
        loop {
            self.pause()?;
            let in_time = Instant::now() < deadline;
            let upf = self
                .instance
                .control
                .counters()?
                .details
                .functions
                .get::<UpfStatus>()?;
            let held = upf.context("the instance has no UPF")?.buffered_packets;
            if held >= sent {
                return Ok(held);
            }
            ensure!(in_time, "the UPF holds only {held} of {sent} packets");
        }
    }

    fn idle(&mut self) -> Result<[Check; 2]> {
        self.core.ask(|smf, session| smf.idle(session))?;
        self.tell(
            "idle",
            "the radio is released, but the server goes on sending",
        )?;
        let since = Instant::now();
        let held = self.push(0)?;
        self.tell(
            "paging",
            format!("the UPF has told the SMF, and holds {held} packets"),
        )?;
        self.instance.control.set_placement(Placement::User, None)?;
        self.tell(
            "move",
            "from XDP to AF_XDP, with those packets still waiting",
        )?;
        let held = self.push(PUSHES)?;
        let early = self.gnbs[A].drain()?.len();

        self.core
            .ask(|smf, session| smf.activate(session, self.gnbs[A].tunnel))?;
        let (pushed, mut in_order) = (2 * PUSHES, 0);
        for number in early as u64..pushed {
            in_order += u64::from(self.gnbs[A].receive()? == Arrival::Data(datagram(number)));
        }
        self.tell(
            "wake",
            format!("the subscriber answers: {held} were held, {in_order} arrive in order"),
        )?;
        let pagings = self.core.pagings.len() as u64;
        let most = 1 + since.elapsed().as_secs() / PAGING_SECONDS;
        Ok([
            Check {
                claim: "the SMF was told to page",
                holds: (1..=most).contains(&pagings),
                evidence: format!("reports: {pagings}, for {pushed} packets"),
            },
            Check {
                claim: "held packets came in order",
                holds: early == 0 && in_order == pushed,
                evidence: format!("{in_order} of {pushed}, {early} too early"),
            },
        ])
    }

    fn hand_over(&mut self) -> Result<Check> {
        self.core
            .ask(|smf, session| smf.hand_over(session, self.gnbs[B].tunnel))?;
        let marked = self.gnbs[A].receive()? == Arrival::EndMarker;
        let last = if marked {
            "an end marker"
        } else {
            "a stray packet"
        };
        self.tell(
            "handover",
            format!("the downlink moves to gNB b, and gNB a gets {last}"),
        )?;
        self.traffic(B)?;
        let late = self.gnbs[A].drain()?.len();
        Ok(Check {
            claim: "the old tunnel was ended",
            holds: marked && late == 0,
            evidence: format!("{last}, then {late} packets"),
        })
    }

    fn detach(&mut self) -> Result<[Check; 2]> {
        let response = self.core.ask(|smf, session| smf.delete(session))?;
        let usage = response
            .usage
            .first()
            .context("the UPF reported no usage")?
            .usage;
        let [up, down] = [usage.uplink, usage.downlink].map(|count| grouped(count.bytes));
        self.tell(
            "detach",
            format!("the usage report has {up} bytes up and {down} down"),
        )?;
        let check = |claim, reported, sent| Check {
            claim,
            holds: reported == sent,
            evidence: format!("sent {}", figures(sent)),
        };
        Ok([
            check("uplink usage is exact", usage.uplink, self.sent.uplink),
            check(
                "downlink usage is exact",
                usage.downlink,
                self.sent.downlink,
            ),
        ])
    }

    fn judge_traffic(&self) -> Result<[Check; 2]> {
        let engines = self.instance.control.status(0)?.engines;
        let (sent, echoed) = (self.sent.uplink.packets, self.echoed);
        Ok([
            Check::both_engines(&engines),
            Check {
                claim: "every datagram came back",
                holds: echoed == sent,
                evidence: format!("{echoed} of {sent}, unchanged"),
            },
        ])
    }
}
