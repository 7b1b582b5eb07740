//! Generated TCP connections through conntrack and through twinpath. What Linux delivers, twinpath
//! must deliver.

use std::net::SocketAddr;
use std::time::Duration;

use fastrand::Rng;
use twinpath_lab::{require_program, scaled};

use super::conversations::*;
use super::differential::{Job, balancer, pool, source_nat, surplus};
use super::nft;
use super::packets::{ACK, Datagram, FIN, RST, SYN};
use crate::fixture::*;

in_both_placements!(what_conntrack_delivers_is_delivered);

const STATEFUL: &str = "table inet host { chain forward {
    type filter hook forward priority 0; policy drop
    udp dport 9 accept
    ct state established accept
    ct state new iifname in0 accept
}; }";

const CONVERSATIONS: u16 = 96;
const BURST: usize = 32;
/// Longer than the firewall and the balancer keep a closed session.
const REST: Duration = Duration::from_secs(12);

#[derive(Clone, Copy)]
struct Segment {
    side: usize,
    flags: u8,
    numbers: [u32; 2],
    length: usize,
    /// No end has sent it.
    is_stray: bool,
}

/// Writes what passes the host of the connections from one port.
struct Author {
    rng: Rng,
    next: [u32; 2],
    segments: Vec<Segment>,
}

impl Author {
    fn make(&mut self, side: usize, flags: u8, length: usize) -> Segment {
        let ack = self.next[1 - side] * u32::from(flags & ACK != 0);
        let numbers = [self.next[side], ack];
        let span = length as u32 + u32::from(flags & (SYN | FIN) != 0);
        self.next[side] = self.next[side].wrapping_add(span);
        Segment {
            side,
            flags,
            numbers,
            length,
            is_stray: false,
        }
    }

    /// Some are lost behind the host, and come again.
    fn send(&mut self, side: usize, flags: u8, length: usize) {
        let segment = self.make(side, flags, length);
        let times = 1 + usize::from(self.rng.u8(..6) == 0);
        self.segments.extend([segment].repeat(times));
    }

    /// What is lost before the host comes again after the rest, as if it were late.
    fn flight(&mut self, side: usize) {
        let mut flight = Vec::new();
        for _ in 0..self.rng.usize(1..5) {
            let length = self.rng.usize(1..900);
            flight.push(self.make(side, ACK, length));
        }
        if self.rng.bool() {
            self.rng.shuffle(&mut flight);
        }
        self.segments.extend(flight);
        self.send(1 - side, ACK, 0);
    }

    fn stray(&mut self) {
        let side = self.rng.usize(..2);
        let kinds = [RST, RST, RST | ACK, FIN | ACK, SYN, SYN | ACK, ACK];
        let flags = self.rng.choice(kinds).unwrap();
        let misses = [self.rng.u32(..), 100_000u32.wrapping_neg(), 100_000, 1000];
        // Within the window, the ends would take anything but a RST for true.
        let miss = misses[self.rng.usize(..3 + usize::from(flags == RST))];
        self.segments.push(Segment {
            side,
            flags,
            numbers: [self.next[side].wrapping_add(miss), self.rng.u32(..)],
            length: 0,
            is_stray: true,
        });
        // RFC 5961: only a RST outside the window is met with silence.
        if flags & RST == 0 || miss == 1000 {
            self.send(1 - side, ACK, 0);
        }
    }

    /// Leaves it open.
    fn connect(&mut self) {
        // Near the ends of twinpath's blocks, and of all numbers.
        let ends = [0, 0xffff_f000, 0xf000];
        self.next = [(); 2].map(|()| self.rng.u32(..) | self.rng.choice(ends).unwrap());
        self.send(CLIENT, SYN, 0);
        self.send(SERVERS, SYN | ACK, 0);
        self.send(CLIENT, ACK, 0);
        for _ in 0..self.rng.usize(..6) {
            match self.rng.usize(..3) {
                side @ (CLIENT | SERVERS) => self.flight(side),
                _ => self.stray(),
            }
        }
    }

    fn end(&mut self) {
        let side = self.rng.usize(..2);
        match self.rng.u8(..5) {
            0 => self.send(side, RST, 0),
            // Both ends forget it, after a FIN or without.
            1 => self.send(side, FIN | ACK, 0),
            2 => {}
            _ => {
                self.send(side, FIN | ACK, 0);
                self.flight(1 - side);
                self.send(1 - side, FIN | ACK, 0);
                self.send(side, ACK, 0);
            }
        }
    }
}

struct Conversation {
    ends: [SocketAddr; 2],
    /// Before the rest, and after it.
    acts: [Vec<Segment>; 2],
}

impl Conversation {
    fn generate(seed: u16, services: bool) -> Self {
        let mut author = Author {
            rng: Rng::with_seed(seed.into()),
            next: [0; 2],
            segments: Vec::new(),
        };
        for _ in 0..author.rng.usize(..3) {
            author.connect();
            author.end();
        }
        author.connect();
        author.stray();
        let before = std::mem::take(&mut author.segments);
        author.flight(SERVERS);
        author.end();

        let rng = &mut author.rng;
        let (family, port) = (rng.usize(..3) / 2, rng.choice(PORTS).unwrap());
        let [from, to] = [INSIDE, if services { PUBLIC } else { OUTSIDE }]
            .map(|subnet| address(subnet, family, rng.choice(HOSTS).unwrap()));
        Self {
            ends: [(from, 20_000 + seed).into(), (to, port).into()],
            acts: [before, author.segments],
        }
    }
}

/// One host, and what has come out of it.
struct Run {
    stage: Stage,
    /// The ends of each conversation, as its server learned them from the last SYN.
    accepted: Vec<Option<(SocketAddr, SocketAddr)>>,
    delivered: Vec<String>,
}

impl Run {
    fn new() -> Result<Self> {
        Ok(Self {
            stage: Stage::new()?,
            accepted: vec![None; CONVERSATIONS.into()],
            delivered: Vec::new(),
        })
    }

    fn play(&mut self, conversations: &[Conversation], act: usize) -> Result<()> {
        self.stage.settle()?;
        let rounds = conversations.iter().map(|it| it.acts[act].len()).max();
        for round in 0..rounds.unwrap_or(0) {
            let due = conversations.iter().enumerate();
            let due = due.filter_map(|(at, it)| Some((at, it.ends, *it.acts[act].get(round)?)));
            for burst in Vec::from_iter(due).chunks(BURST) {
                self.exchange(burst, &format!("segment {round} of act {act}"))?;
            }
        }
        Ok(())
    }

    fn exchange(&mut self, burst: &[(usize, [SocketAddr; 2], Segment)], name: &str) -> Result<()> {
        let mut sent = Vec::new();
        for &(at, [client, server], segment) in burst {
            let (from, to) = match (segment.side, self.accepted[at]) {
                (CLIENT, _) => (client, server),
                (_, Some((client, server))) => (server, client),
                _ => continue,
            };
            let data = vec![7; segment.length];
            let packet = Datagram::tcp(from, to, segment.numbers, segment.flags, &data);
            self.stage.send(segment.side, &packet)?;
            sent.push((at, segment, packet));
        }
        self.stage.settle()?;
        // The markers may have taken a quicker path than a segment that is no stray.
        if self.stage.heard.len() < sent.iter().filter(|it| !it.1.is_stray).count() {
            std::thread::sleep(scaled(Duration::from_millis(10)));
            self.stage.settle()?;
        }
        for (side, packet) in std::mem::take(&mut self.stage.heard) {
            let same = |it: &Datagram| it.body.get(4..14) == packet.body.get(4..14);
            let Some((at, segment, _)) = sent.iter().find(|it| same(&it.2)) else {
                continue;
            };
            let is_true = segment.side == CLIENT && !segment.is_stray;
            if is_true && segment.flags == SYN {
                self.accepted[*at] = Some(packet.ends());
            }
            // From another port, the server would not know it.
            if side != segment.side && (!is_true || self.accepted[*at] == Some(packet.ends())) {
                let packet = packet.describe(&pool());
                (self.delivered).push(format!("conversation {at}, {name}: {packet}"));
            }
        }
        Ok(())
    }
}

fn firewall(placement: &'static str) -> Job {
    let [v4, v6] = prefixes(INSIDE);
    let rules = format!(
        "'allow established', 'allow udp to port 9', 'allow from {v4}', 'allow from {v6}', 'drop tcp'"
    );
    Job::without_translation(Config {
        tables: format!("[firewall]\nrules = [{rules}]\n"),
        ..Config::chain(placement, &["firewall", "router"])
    })
}

fn what_conntrack_delivers_is_delivered(placement: &'static str) -> Result<()> {
    require_program!("nft");
    let jobs = [
        ("firewall", firewall(placement)),
        ("nat", source_nat(placement)),
        ("dnat", balancer(placement, false)),
        ("snat", balancer(placement, true)),
    ];
    let mut all = Vec::new();
    for ((name, job), nth) in jobs.into_iter().zip(0..) {
        let seeds = nth * CONVERSATIONS..(nth + 1) * CONVERSATIONS;
        let generate = |seed| Conversation::generate(seed, !job.prerouting.is_empty());
        let conversations = Vec::from_iter(seeds.map(generate));
        let (mut plain, mut ours) = (Run::new()?, Run::new()?);
        job.give_to_linux(&plain.stage.net.host)?;
        nft(&plain.stage.net.host, STATEFUL)?;
        let twinpath = Instance::start(&ours.stage.net.host, &job.config)?;
        ours.stage.settle()?;
        twinpath.catch_up()?;
        plain.play(&conversations, 0)?;
        ours.play(&conversations, 0)?;
        all.push((name, twinpath, conversations, plain, ours));
    }
    std::thread::sleep(REST);

    let mut lost = Vec::new();
    for (name, _twinpath, conversations, plain, ours) in &mut all {
        plain.play(conversations, 1)?;
        ours.play(conversations, 1)?;
        let segments = conversations.iter().flat_map(|it| it.acts.concat());
        let sent = segments.filter(|it| !it.is_stray).count();
        let (due, got) = (&plain.delivered, &ours.delivered);
        println!(
            "{name}: {sent} sent without the strays, {} due, {} came",
            due.len(),
            got.len()
        );
        assert!(due.len() > sent * 9 / 10, "{name}: conntrack is no measure");
        lost.extend(surplus(due, got).iter().map(|it| format!("{name}: {it}")));
    }
    assert!(
        lost.is_empty(),
        "only Linux delivered:\n{}",
        lost.join("\n")
    );
    Ok(())
}
