//! Sends streams over AF_XDP from one core, and counts in XDP what comes back.
//!
//! A veth's ring holds 256 packets, which is a fraction of a millisecond, and dropping at it costs
//! the sender a system call a packet. So the generator never overruns that ring. Packets that are
//! due wait in a backlog as deep as a NIC's ring, and are lost when that overflows. It also tells
//! who is the limit: the device if its ring is full, and otherwise the generator.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use hdrhistogram::Histogram;
use nix::sys::socket::{setsockopt, sockopt};
use nix::time::ClockId;
use twinpath_datapath::bench::wire::{Attached, Sink};
use twinpath_datapath::layout::SINK_DELAYS;
use twinpath_datapath::monotonic_ns;
use twinpath_lab::{Link, Mac};
use twinpath_xsk::{Frame, Interface, Mode, Receiver, Sender, SocketOptions, Umem, UmemOptions};

use super::contender::attach;
use super::frames::Frames;
use super::stream::{Fate, Stream};
use super::testbed::Layout;
use super::tuning::{Tuning, driver_of};
use crate::harness::cpu::{self, clock_ns};
use crate::harness::interrupt::Interrupt;

const BATCH: u64 = 64;
const RING: u32 = 2048;
/// A veth's ring, less what its reader may have taken and not yet marked as free.
const VETH_WINDOW: usize = 256 - 32;
const BACKLOG: f64 = 2048.0;
/// A longer pause of the generator is not made up for: the burst would be no fault of the device.
const STALL_NS: u64 = 500_000;
/// How long the backlog may take to leave once the time is up.
const GRACE_NS: u64 = 50_000_000;
/// Between two bursts, when another program needs the generator's core.
const NAP: Duration = Duration::from_micros(50);
/// What has not come back after such a silence is lost.
const SILENCE: Duration = Duration::from_millis(30);

#[derive(Clone, Copy, Debug)]
pub struct Offer {
    /// Packets a second; `None` for as many as can be sent.
    pub rate: Option<f64>,
    pub time: Duration,
}

/// What was sent, and what came back.
#[derive(Clone, Debug, Default)]
pub struct Tally {
    /// From the first packet to the last.
    pub seconds: f64,
    /// The packets that left.
    pub sent: u64,
    /// Those of them that should come back.
    pub expected: u64,
    /// Packets that were due, and found the device's queue full.
    pub refused: u64,
    /// Packets that were due, and that the generator was too slow for.
    pub missed: u64,
    /// The expected packets that came back.
    pub received: u64,
    /// Those of them that came after a later one of their flow.
    pub reordered: u64,
    /// Packets that came back and should not have.
    pub strays: u64,
    /// Frames that the generator did not send.
    pub foreign: u64,
    /// The share of the time in which the device's queue was full.
    pub blocked: f64,
    /// The share of the time in which other programs had the generator's core.
    pub disturbed: f64,
    /// The share of that core that receiving took, where that is known.
    pub sink_load: f64,
    /// The round trips of a sample of the packets, in nanoseconds.
    pub delays: Option<Histogram<u64>>,
}

struct TxQueue {
    tx: Sender,
    /// Under zero-copy, the queue receives only while a fill ring has frames.
    _rx: Receiver,
    window: usize,
    batch: Vec<Frame>,
}

struct Transmitter {
    frames: Frames,
    /// For each port, `queues` of them.
    tx_queues: Vec<TxQueue>,
    queues: usize,
    umem: Umem,
    free: Vec<Frame>,
}

pub(super) struct Generator {
    transmitter: Option<Transmitter>,
    _attached: Vec<Attached>,
    sink: Sink,
    tuning: Tuning,
    ports: Vec<Link>,
    queues: u32,
    cpu: usize,
    trial: u8,
    takes_all: bool,
    /// Whether it leaves its core to others while little is due.
    pub naps: bool,
}

impl Generator {
    /// Starts to count on `ports`. If it `takes_all`, Linux gets nothing that arrives there.
    pub fn new(ports: Vec<Link>, layout: &Layout, takes_all: bool) -> Result<Self> {
        let cpu = cpu::available()?[0];
        let sink = Sink::new()?;
        sink.begin(0, takes_all);
        let mut tuning = Tuning::default();
        let mut attached = Vec::new();
        for port in &ports {
            tuning.thread_veth(port, &[cpu], layout.moderation_us)?;
            attached.push(attach(sink.program(), port)?.0);
        }
        // Attaching a program resets many NICs.
        ports.iter().try_for_each(Link::wait_for_carrier)?;
        Ok(Self {
            transmitter: None,
            _attached: attached,
            sink,
            tuning,
            ports,
            queues: layout.queues,
            cpu,
            trial: 0,
            takes_all,
            naps: false,
        })
    }

    pub fn ports(&self) -> &[Link] {
        &self.ports
    }

    /// Gets ready to send `streams` to the stations at the other ends of the ports.
    pub fn aim(&mut self, streams: &[Stream], peers: &[Mac]) -> Result<()> {
        let own = self.ports.iter().map(Link::mac);
        let macs: Vec<_> = own.zip(peers.iter().copied()).collect();
        let frames = Frames::new(streams, &macs)?;
        for stream in streams.iter().filter(|stream| stream.weight > 0) {
            let port = &self.ports[stream.port];
            ensure!(
                stream.size <= port.mtu()? as usize + 18,
                "frames of {} bytes exceed the MTU of {}",
                stream.size,
                port.name()
            );
        }
        match &mut self.transmitter {
            Some(transmitter) => transmitter.frames = frames,
            None if frames.is_empty() => {}
            None => self.transmitter = Some(Transmitter::new(&self.ports, self.queues, frames)?),
        }
        Ok(())
    }

    /// Sends, calls `sent`, and waits for the last packets to come back.
    pub fn run<T>(
        &mut self,
        offer: Offer,
        interrupt: &Interrupt,
        sent: impl FnOnce() -> Result<T>,
    ) -> Result<(Tally, T)> {
        self.trial = self.trial.wrapping_add(1);
        self.sink.begin(self.trial, self.takes_all);
        let (before, sink_before_ns) = (self.sink.totals(), self.tuning.driver_ns());
        let start = Instant::now();
        let transmitter = self.transmitter.as_mut();
        let transmitter = transmitter.filter(|it| offer.rate != Some(0.0) && !it.frames.is_empty());
        let mut tally = match transmitter {
            Some(transmitter) => {
                let (stop, cpu, trial) = (&AtomicBool::new(false), self.cpu, self.trial);
                let naps = self.naps;
                thread::scope(|scope| {
                    let sender = scope.spawn(move || {
                        cpu::pin(&[cpu])?;
                        transmitter.send(offer, trial, naps, stop)
                    });
                    let mut waited = Ok(());
                    while waited.is_ok() && !sender.is_finished() {
                        let left = offer.time.saturating_sub(start.elapsed());
                        let nap = left.clamp(Duration::from_millis(1), Duration::from_millis(200));
                        waited = interrupt.sleep_until(Instant::now() + nap);
                    }
                    stop.store(true, Relaxed);
                    waited.and(sender.join().expect("the generator does not panic"))
                })?
            }
            None => {
                interrupt.sleep_until(start + offer.time)?;
                Tally {
                    seconds: start.elapsed().as_secs_f64(),
                    ..Tally::default()
                }
            }
        };
        tally.foreign = self.sink.totals().unstamped - before.unstamped;
        let sink_ns = self.tuning.driver_ns().saturating_sub(sink_before_ns);
        tally.sink_load = sink_ns as f64 / 1e9 / tally.seconds;
        tally.disturbed = (tally.disturbed - tally.sink_load).max(0.0);
        let result = sent()?;

        settle(interrupt, tally.expected, || {
            Ok(self.sink.totals().received - before.received)
        })?;
        let after = self.sink.totals();
        tally.received = after.received - before.received;
        tally.reordered = after.reordered - before.reordered;
        tally.strays = after.strays - before.strays;
        let mut delays = Histogram::new(3)?;
        self.sink.delays().try_for_each(|ns| delays.record(ns))?;
        tally.delays = (!delays.is_empty()).then_some(delays);
        Ok((tally, result))
    }
}

/// Waits until `count` has reached `expected` or has stopped, and gives it.
pub(super) fn settle(
    interrupt: &Interrupt,
    expected: u64,
    mut count: impl FnMut() -> Result<u64>,
) -> Result<u64> {
    let start = Instant::now();
    let (mut last, mut changed) = (count()?, start);
    // RFC 2544 23 waits for two seconds.
    while last < expected && changed.elapsed() < SILENCE && start.elapsed().as_secs() < 2 {
        interrupt.sleep_until(Instant::now() + SILENCE / 6)?;
        let now = count()?;
        if now != last {
            (last, changed) = (now, Instant::now());
        }
    }
    Ok(last)
}

impl Transmitter {
    fn new(ports: &[Link], queues: u32, frames: Frames) -> Result<Self> {
        let find = |port: &Link| port.namespace().run(|| Interface::by_name(port.name()));
        let interfaces = ports.iter().map(find).collect::<Result<Vec<_>, _>>()?;
        let memory = interfaces
            .iter()
            .fold(UmemOptions::new(), UmemOptions::suit);
        // A NIC spreads flows over the device's queues. A veth keeps the sender's.
        let all_veths = ports.iter().all(|port| driver_of(port) == "veth");
        let fewest = interfaces.iter().map(Interface::rx_queues).min();
        let (queues, window, fill) = match all_veths {
            true => (queues.min(fewest.unwrap_or(1)), VETH_WINDOW, 1),
            false => (1, RING as usize, RING),
        };
        let (umem, mut free) =
            memory.create(ports.len() as u32 * queues * (window as u32 + fill))?;
        let mut tx_queues = Vec::new();
        for (port, interface) in ports.iter().zip(&interfaces) {
            for queue in 0..queues {
                let options = SocketOptions::new().fill_ring(fill).tx_ring(RING);
                let bind = || options.bind(&umem, interface, queue, &mut free);
                let (rx, tx) = port.namespace().run(bind)?;
                if tx.socket().mode() == Mode::Copy {
                    setsockopt(tx.socket(), sockopt::SndBufForce, &(16 << 20))
                        .context("cannot enlarge the generator's send buffer")?;
                }
                tx_queues.push(TxQueue {
                    tx,
                    _rx: rx,
                    window,
                    batch: Vec::with_capacity(BATCH as usize),
                });
            }
            port.wait_for_carrier()?;
        }
        Ok(Self {
            frames,
            tx_queues,
            queues: queues as usize,
            umem,
            free,
        })
    }

    fn send(&mut self, offer: Offer, trial: u8, naps: bool, stop: &AtomicBool) -> Result<Tally> {
        let mut tally = Tally::default();
        let per_ns = offer.rate.map(|rate| rate / 1e9);
        let packets = offer.rate.unwrap_or(4e6) * offer.time.as_secs_f64();
        let mut sampler = Sampler::new(packets);
        let cpu_start = clock_ns(ClockId::CLOCK_THREAD_CPUTIME_ID);
        let start = monotonic_ns();
        let end = start + offer.time.as_nanos() as u64;
        let (mut now, mut blocked_ns, mut blocked) = (start, 0, false);
        let (mut backlog, mut refused, mut missed) = (0.0, 0.0, 0.0);
        while !stop.load(Relaxed) && (now < end || backlog >= 1.0 && now < end + GRACE_NS) {
            let last = now;
            now = monotonic_ns();
            let step = now.min(end) - last.min(end);
            blocked_ns += if blocked { step.min(STALL_NS) } else { 0 };
            let mut count = BATCH;
            if let Some(per_ns) = per_ns {
                // At a low rate, a stall may have cost less than a batch.
                let due = step as f64 * per_ns;
                let kept = due.min((STALL_NS as f64 * per_ns).max(BATCH as f64));
                let excess = (backlog + kept - BACKLOG).max(0.0);
                *if blocked { &mut refused } else { &mut missed } += excess;
                missed += due - kept;
                backlog += kept - excess;
                count = count.min(backlog as u64);
            }
            // A packet's delay counts from when it was due.
            let due_ns = |nth: u64| match per_ns {
                Some(per_ns) => now - ((backlog - 1.0 - nth as f64) / per_ns) as u64,
                None => now,
            };
            let sent = self.burst(count, trial, &mut tally, |nth| {
                sampler.picks().then(|| due_ns(nth) as u32)
            })?;
            blocked = sent < count;
            backlog = (backlog - sent as f64).max(0.0);
            if naps && sent < BATCH {
                thread::sleep(NAP);
            }
        }
        let cpu_ns = clock_ns(ClockId::CLOCK_THREAD_CPUTIME_ID) - cpu_start;
        while self
            .tx_queues
            .iter()
            .any(|tx_queue| tx_queue.tx.queued() > 0)
            && monotonic_ns() < now + GRACE_NS
        {
            self.burst(0, trial, &mut tally, |_| None)?;
        }
        let elapsed_ns = (now - start).max(1) as f64;
        Ok(Tally {
            seconds: elapsed_ns / 1e9,
            refused: (refused + backlog) as u64,
            missed: missed as u64,
            blocked: blocked_ns as f64 / elapsed_ns,
            disturbed: 1.0 - cpu_ns as f64 / elapsed_ns,
            ..tally
        })
    }

    /// Sends up to `count` packets, as far as the device has room, and gives their number.
    fn burst(
        &mut self,
        count: u64,
        trial: u8,
        tally: &mut Tally,
        mut time: impl FnMut(u64) -> Option<u32>,
    ) -> Result<u64> {
        for tx_queue in &mut self.tx_queues {
            tx_queue.tx.complete(&mut self.free);
        }
        let mut sent = 0;
        while sent < count {
            let (stream, flow) = self.frames.peek();
            let tx_queue =
                &mut self.tx_queues[stream.port * self.queues + flow as usize % self.queues];
            if tx_queue.tx.in_flight() + tx_queue.batch.len() == tx_queue.window {
                break;
            }
            let Some(mut frame) = self.free.pop() else {
                break;
            };
            tally.expected += u64::from(stream.fate == Fate::Pass);
            let offset = frame.offset();
            let room = &mut self.umem.chunk_mut(&mut frame)[offset..];
            let len = self.frames.write(room, trial, time(sent));
            frame.set_len(len)?;
            tx_queue.batch.push(frame);
            sent += 1;
        }
        for tx_queue in &mut self.tx_queues {
            tx_queue.tx.send(&mut tx_queue.batch);
            tx_queue.tx.flush()?;
        }
        tally.sent += sent;
        Ok(sent)
    }
}

/// Picks the packets to time: at random, and about as many as the sink has room for.
struct Sampler {
    random: fastrand::Rng,
    longest_gap: u64,
    left: u64,
}

impl Sampler {
    fn new(packets: f64) -> Self {
        Self {
            random: fastrand::Rng::new(),
            longest_gap: (2.0 * packets / f64::from(SINK_DELAYS)) as u64,
            left: 0,
        }
    }

    #[inline]
    fn picks(&mut self) -> bool {
        let picked = self.left == 0;
        self.left = match picked {
            true => self.random.u64(..=self.longest_gap),
            false => self.left - 1,
        };
        picked
    }
}
