//! One worker's loop: receive a batch, run the chain, send, refill. It allocates nothing.

use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tracing::error;
use twinpath_datapath::kernel::Progress;
use twinpath_datapath::user::{BATCH, Buffer, Chain, CpuSlot};
use twinpath_datapath::{Verdict, now_ns};
use twinpath_xsk::{Frame, Receiver};

use super::rest::Rest;
use super::{Line, RX_RING, Shared, TX_RING, lock, pool};

/// How soon to offer frames again to a device that was busy, or to look for frames to fill with.
const RETRY: Duration = Duration::from_micros(100);
/// After this many rounds, whatever was in a ring before them has been received.
const ROUNDS_TO_DRAIN: usize = RX_RING as usize / BATCH;

pub(super) struct Queue {
    pub port: u16,
    pub receiver: Receiver,
    pub progress: Progress,
}

/// The frames on their way out of one Tx queue.
struct Exit {
    frames: Vec<Frame>,
    port: usize,
    /// Which of the port's senders.
    sender: usize,
}

impl Exit {
    fn new(port: usize, sender: usize) -> Self {
        Self {
            frames: Vec::with_capacity(BATCH),
            port,
            sender,
        }
    }
}

pub(super) struct Worker<'a> {
    shared: &'a Shared,
    cpu_slot: CpuSlot,
    queues: Vec<Queue>,
    /// This worker's usual one for each port, and then those that functions can pick.
    exits: Vec<Exit>,
    /// By port: where in `exits` its Tx queues are.
    choices: Vec<Range<usize>>,
    /// The exits that have frames, here or in a Tx ring and not yet taken.
    unsent: Vec<usize>,
    batch: Vec<Frame>,
    for_linux: Vec<Frame>,
    free: Vec<Frame>,
}

impl<'a> Worker<'a> {
    pub fn new(shared: &'a Shared, cpu_slot: CpuSlot, number: usize, queues: Vec<Queue>) -> Self {
        let exits = (0..).zip(&shared.outlets).map(|(port, outlet)| {
            let own = queues.iter().find(|queue| queue.port == port);
            let own = own.map(|queue| queue.receiver.socket().queue() as usize);
            let sender = own.unwrap_or(number) % outlet.tx_queues.max(1);
            Exit::new(port.into(), sender)
        });
        let (mut exits, mut choices) = (exits.collect::<Vec<_>>(), Vec::new());
        for (port, outlet) in shared.outlets.iter().enumerate() {
            let first = exits.len();
            exits.extend((0..outlet.tx_queues).map(|sender| Exit::new(port, sender)));
            choices.push(first..exits.len());
        }
        let ports = shared.outlets.iter().filter(|it| it.tx_queues > 0).count();
        Self {
            unsent: Vec::with_capacity(exits.len()),
            exits,
            choices,
            batch: Vec::with_capacity(BATCH),
            for_linux: Vec::with_capacity(BATCH),
            free: Vec::with_capacity(pool::MOST_KEPT + BATCH + ports * TX_RING as usize),
            shared,
            cpu_slot,
            queues,
        }
    }

    pub fn run(mut self, line: &Line) {
        let mut rest = Rest::new(self.queues.iter().map(|queue| &queue.receiver));
        let mut chains: Arc<[Chain]> = Arc::new([]);
        let (mut request, mut rounds_to_answer) = (0, 0);
        loop {
            let latest = self.shared.request.load(Ordering::Acquire);
            if latest != request {
                if self.shared.stop.load(Ordering::Relaxed) {
                    return;
                }
                chains = lock(&self.shared.chains).clone();
                (request, rounds_to_answer) = (latest, ROUNDS_TO_DRAIN);
            }

            let (mut received, mut starved) = (0, false);
            for queue in 0..self.queues.len() {
                received += self.serve(queue, &chains);
                self.transmit();
                starved |= !self.refill(queue);
            }
            let receiving = self.queues.iter().map(|queue| queue.receiver.held());
            line.receiving.store(receiving.sum(), Ordering::Relaxed);
            line.free.store(self.free.len(), Ordering::Relaxed);
            if rounds_to_answer > 0 {
                rounds_to_answer = if received == 0 {
                    0
                } else {
                    rounds_to_answer - 1
                };
                if rounds_to_answer > 0 {
                    continue;
                }
                line.answered.store(request, Ordering::Release);
            }

            let timeout = (starved || !self.unsent.is_empty()).then_some(RETRY);
            let receivers = self.queues.iter().map(|queue| &queue.receiver);
            match rest.wait(receivers, Some(line.wake.as_fd()), timeout) {
                Ok(ready) if ready.event => drop(line.wake.read()),
                Ok(_) => {}
                Err(cause) => {
                    error!("a worker cannot wait for packets: {cause}");
                    std::thread::sleep(Duration::from_secs(1));
                }
            }
        }
    }

    /// Handles one batch of a queue, and gives its size.
    fn serve(&mut self, queue: usize, chains: &[Chain]) -> usize {
        let Queue {
            port,
            receiver,
            progress,
        } = &mut self.queues[queue];
        let count = receiver.recv(&mut self.batch, BATCH);
        if count > 0 {
            progress.took(count);
        }
        if count < BATCH {
            progress.level(|| receiver.pending() == 0);
        }
        if count == 0 {
            return 0;
        }
        let (umem, now_ns) = (&self.shared.umem, now_ns());
        let buffers = self.batch.iter_mut().map(|frame| Buffer {
            frame: frame.offset()..frame.offset() + frame.len(),
            memory: umem.chunk_mut(frame),
            missing: 0,
            now_ns,
        });
        let outcomes = self.cpu_slot.run_on(chains, *port, buffers);
        for (mut frame, outcome) in self.batch.drain(..).zip(outcomes) {
            let placed = frame.set_packet(outcome.frame.start, outcome.frame.len());
            placed.expect("the chain keeps a frame inside its chunk");
            let out = match outcome.verdict {
                Verdict::Bounce => *port,
                Verdict::Redirect => outcome.out_port,
                Verdict::Linux => {
                    self.for_linux.push(frame);
                    continue;
                }
                Verdict::Drop => {
                    self.free.push(frame);
                    continue;
                }
            };
            let mut out = usize::from(out);
            if let Some(queue) = outcome.tx_queue {
                out = self.choices[out]
                    .clone()
                    .nth(queue.into())
                    .unwrap_or_else(|| {
                        let outlet = &self.shared.outlets[out];
                        outlet.no_such_tx_queue.fetch_add(1, Ordering::Relaxed);
                        out
                    });
            }
            let exit = &mut self.exits[out];
            if exit.frames.is_empty() && !self.unsent.contains(&out) {
                self.unsent.push(out);
            }
            exit.frames.push(frame);
        }
        if !self.for_linux.is_empty() {
            let port = *port;
            self.reinject(port);
        }
        count
    }

    fn reinject(&mut self, port: u16) {
        let (outlet, umem) = (&self.shared.outlets[usize::from(port)], &self.shared.umem);
        let mut frames = [&[][..]; BATCH];
        for (bytes, frame) in frames.iter_mut().zip(&self.for_linux) {
            *bytes = umem.packet(frame);
        }
        let frames = &frames[..self.for_linux.len()];
        let lost =
            (outlet.tap.as_ref()).map_or(frames.len(), |it| it.write(frames, &outlet.trailer));
        if lost > 0 {
            outlet
                .reinject_failed
                .fetch_add(lost as u64, Ordering::Relaxed);
        }
        self.free.append(&mut self.for_linux);
    }

    /// Sends what waits. What a full Tx ring does not take is lost, as at any congested port.
    fn transmit(&mut self) {
        self.unsent.retain(|&exit| {
            let exit = &mut self.exits[exit];
            let outlet = &self.shared.outlets[exit.port];
            let Some(mut sender) = outlet.senders.get(exit.sender).map(lock) else {
                self.free.append(&mut exit.frames);
                return false;
            };
            sender.complete(&mut self.free);
            sender.send(&mut exit.frames);
            if !exit.frames.is_empty() {
                outlet
                    .tx_ring_full
                    .fetch_add(exit.frames.len() as u64, Ordering::Relaxed);
                self.free.append(&mut exit.frames);
            }
            // A port that is down or gone is not worth waking up for.
            sender.flush().is_ok() && sender.queued() > 0
        });
    }

    /// Gives a queue as many frames as it has delivered, and no more, so that one with a backlog
    /// does not starve the others. False if there were too few.
    fn refill(&mut self, queue: usize) -> bool {
        self.shared.pool.balance(&mut self.free);
        let receiver = &mut self.queues[queue].receiver;
        let wanted = RX_RING as usize - receiver.held();
        if wanted == 0 {
            return true;
        }
        let from = self.free.len().saturating_sub(wanted.min(BATCH));
        self.batch.extend(self.free.drain(from..));
        let filled = receiver.fill(&mut self.batch);
        self.free.append(&mut self.batch);
        filled == wanted
    }
}
