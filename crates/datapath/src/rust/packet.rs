//! A safe view of a batch, for a function in Rust.

use std::marker::PhantomData;
use std::net::IpAddr;
use std::ops::Range;
use std::{ptr, slice};

use super::Stage;
use super::resume::arrived;
use crate::BATCH;
use crate::entry::{tp_batch, tp_frame};
use crate::layout::{self, tp_flow, tp_headers};

const TCP: u8 = 6;
const UDP: u8 = 17;
const SCTP: u8 = 132;
const UDP_HEADER: usize = 8;
const TCP_HEADER: usize = 20;

const FRAGMENT: u32 = layout::TP_FIRST_FRAGMENT | layout::TP_LATER_FRAGMENT;

#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Next,
    Bounce,
    /// With the place of the reason among the stage's counters.
    Drop(u16),
    /// The parser has counted it.
    Malformed,
    Panicked,
}

struct Slot {
    frame: *mut tp_frame,
    fate: Fate,
}

/// What all packets of a batch share.
#[derive(Clone, Copy)]
struct Context<'a> {
    stage: &'a Stage,
    raw: *mut tp_batch,
    cpu_slot: usize,
}

/// The frames that have reached a stage. Their fates take effect in [`Self::finish`].
pub(super) struct Frames<'a> {
    pub cpu_slot: usize,
    context: Context<'a>,
    slots: [Slot; BATCH],
    count: usize,
}

impl<'a> Frames<'a> {
    /// # Safety
    /// `raw`, its CPU slot and its active frames, which are parsed, are the caller's alone for `'a`.
    pub unsafe fn new(stage: &'a Stage, raw: *mut tp_batch) -> Self {
        // SAFETY: as the caller promises.
        let (active, count, cpu_slot) = unsafe {
            (
                (*raw).active,
                (*raw).active_count,
                (*(*raw).cpu_slot).number,
            )
        };
        let (cpu_slot, fate) = (cpu_slot as usize, Fate::Next);
        Self {
            cpu_slot,
            context: Context {
                stage,
                raw,
                cpu_slot,
            },
            // The frames are inside the batch, and so must be reached by way of `raw`.
            slots: active.map(|frame| Slot {
                frame: raw.with_addr(frame.addr()).cast(),
                fate,
            }),
            count: count as usize,
        }
    }

    pub fn batch(&mut self) -> Batch<'_> {
        Batch {
            context: self.context,
            slots: &mut self.slots[..self.count],
        }
    }

    pub fn drop_all(&mut self) {
        for slot in &mut self.slots[..self.count] {
            if slot.fate != Fate::Malformed {
                slot.fate = Fate::Panicked;
            }
        }
    }

    /// Gives every frame its verdict, and leaves active those that go on.
    pub fn finish(self) {
        let Context {
            stage,
            raw,
            cpu_slot,
        } = self.context;
        let (mut active, mut kept) = ([ptr::null_mut(); BATCH], 0);
        for &Slot { frame, fate } in &self.slots[..self.count] {
            let verdict = match fate {
                Fate::Next => {
                    active[kept] = frame;
                    kept += 1;
                    layout::TP_NEXT
                }
                Fate::Bounce => layout::TP_BOUNCE,
                Fate::Malformed => layout::TP_DROP,
                Fate::Drop(reason) => {
                    stage.tallies[usize::from(reason)].add(cpu_slot, 1);
                    layout::TP_DROP
                }
                Fate::Panicked => {
                    stage.panicked.add(cpu_slot, 1);
                    layout::TP_DROP
                }
            };
            // SAFETY: the frame is ours, by the promise to `new`.
            unsafe { (*frame).verdict = verdict };
        }
        // SAFETY: so is the batch.
        unsafe { ((*raw).active, (*raw).active_count) = (active, kept as u32) };
    }
}

/// Up to [`BATCH`] packets from one port.
pub struct Batch<'a> {
    context: Context<'a>,
    slots: &'a mut [Slot],
}

impl Batch<'_> {
    /// Those that are still on their way along the chain, in order.
    #[inline]
    pub fn packets(&mut self) -> impl Iterator<Item = Packet<'_>> {
        let context = self.context;
        let open = self.slots.iter_mut().filter(|slot| slot.fate == Fate::Next);
        open.map(move |slot| Packet {
            context,
            slot,
            bytes: PhantomData,
        })
    }

    /// Adds to the stage's `counter`th counter.
    #[inline]
    pub fn count(&self, counter: u16, amount: u64) {
        self.context.count(counter, amount);
    }
}

impl Context<'_> {
    #[inline]
    fn count(&self, counter: u16, amount: u64) {
        self.stage.tallies[usize::from(counter)].add(self.cpu_slot, amount);
    }
}

/// What the parser found in an IP packet.
#[derive(Clone, Copy, Debug)]
pub struct FiveTuple {
    pub src: IpAddr,
    pub dst: IpAddr,
    /// The IP protocol number.
    pub protocol: u8,
    /// Theirs, where the protocol has ports and they are known.
    pub ports: Option<(u16, u16)>,
}

#[derive(Clone, Copy)]
struct Checksum {
    at: usize,
    value: u16,
    protocol: u8,
}

/// One frame of a [`Batch`].
pub struct Packet<'a> {
    context: Context<'a>,
    slot: &'a mut Slot,
    bytes: PhantomData<&'a mut [u8]>,
}

impl Packet<'_> {
    #[inline]
    fn frame(&self) -> &tp_frame {
        // SAFETY: no other slot has this frame, and `self` has the slot to itself.
        unsafe { &*self.slot.frame }
    }

    #[inline]
    fn frame_mut(&mut self) -> &mut tp_frame {
        // SAFETY: as in `frame`.
        unsafe { &mut *self.slot.frame }
    }

    #[inline]
    fn headers(&self) -> &tp_headers {
        &self.frame().packet.headers
    }

    /// From the Ethernet header on.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        let &tp_frame { start, end, .. } = self.frame();
        // SAFETY: a frame's bytes are in a buffer that nothing else uses during the batch.
        unsafe { slice::from_raw_parts(start, end.addr() - start.addr()) }
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        let &tp_frame { start, end, .. } = self.frame();
        // SAFETY: as in `bytes`.
        unsafe { slice::from_raw_parts_mut(start, end.addr() - start.addr()) }
    }

    /// When it arrived, by the clock of the chain.
    #[inline]
    pub fn now_ns(&self) -> u64 {
        self.frame().packet.now_ns
    }

    /// Whether it is a part of a larger IP packet.
    #[inline]
    pub fn is_fragment(&self) -> bool {
        self.headers().flags & FRAGMENT != 0
    }

    /// `None` if it is not IP.
    #[inline]
    pub fn flow(&self) -> Option<FiveTuple> {
        let flow = &self.headers().flow;
        let [a, b, c, d, protocol, family, _, known] = flow.word();
        let has_ports = known != 0 && matches!(protocol, TCP | UDP | SCTP);
        (family != 0).then(|| FiveTuple {
            src: flow.address(flow.src),
            dst: flow.address(flow.dst),
            protocol,
            ports: has_ports.then(|| (u16::from_be_bytes([a, b]), u16::from_be_bytes([c, d]))),
        })
    }

    /// The protocol of the header at `l4`, if there is one.
    #[inline]
    fn transport(&self) -> Option<u8> {
        let headers = self.headers();
        let (protocol, family) = kind(&headers.flow);
        (family != 0 && headers.flags & layout::TP_LATER_FRAGMENT == 0).then_some(protocol)
    }

    /// What follows the IP headers, as far as the frame has it.
    #[inline]
    fn segment(&self) -> Range<usize> {
        let headers = self.headers();
        let end = match kind(&headers.flow) {
            (_, 0) => 0,
            _ => self.bytes().len().min(headers.end as usize),
        };
        usize::from(headers.l4).min(end)..end
    }

    #[inline]
    fn payload_range(&self) -> Range<usize> {
        let Range { start, end } = self.segment();
        let (header, length) = match (self.transport(), &self.bytes()[start..end]) {
            (Some(TCP), segment) => {
                let words = segment.get(12).map_or(0, |byte| usize::from(byte >> 4));
                (TCP_HEADER.max(words * 4), usize::MAX)
            }
            (Some(UDP), &[_, _, _, _, high, low, ..]) => {
                (UDP_HEADER, u16::from_be_bytes([high, low]).into())
            }
            (Some(UDP), _) => (UDP_HEADER, 0),
            _ => (0, usize::MAX),
        };
        let length = length.min(end - start);
        start + header.min(length)..start + length
    }

    /// What follows the TCP or UDP header, or else the IP headers.
    #[inline]
    pub fn payload(&self) -> &[u8] {
        &self.bytes()[self.payload_range()]
    }

    /// The checksum of the header at `l4`, if `protocol` is TCP or UDP.
    fn checksum(&self, protocol: u8) -> Option<Checksum> {
        let within = match protocol {
            TCP => 16,
            UDP => 6,
            _ => return None,
        };
        let at = usize::from(self.headers().l4) + within;
        let value = u16::from_be_bytes(*self.bytes().get(at..)?.first_chunk()?);
        Some(Checksum {
            at,
            value,
            protocol,
        })
    }

    fn set_checksum(&mut self, Checksum { at, protocol, .. }: Checksum, sum: u16) {
        // RFC 768: a real zero is sent as ones.
        let is_zero = sum == 0xffff && protocol == UDP;
        let value = if is_zero { sum } else { !sum };
        self.bytes_mut()[at..at + 2].copy_from_slice(&value.to_be_bytes());
    }

    /// Does what the sender left to a NIC, so that a change starts from a true checksum.
    fn complete_checksum(&mut self) {
        let packet = &mut self.frame_mut().packet;
        let flags = packet.headers.flags;
        if flags & layout::TP_PARTIAL_CHECKSUM == 0 {
            return;
        }
        packet.headers.flags &= !layout::TP_PARTIAL_CHECKSUM;
        let (protocol, _) = match flags & layout::TP_IP_IN_IP {
            0 => kind(&packet.headers.flow),
            _ => kind(arrived(packet)),
        };
        if let Some(checksum) = self.checksum(protocol) {
            self.set_checksum(checksum, sum(&self.bytes()[self.segment()]));
        }
    }

    /// Changes the payload, and mends the checksum of TCP or UDP.
    pub fn edit_payload<T>(&mut self, edit: impl FnOnce(&mut [u8]) -> T) -> T {
        self.complete_checksum();
        let range = self.payload_range();
        // Under any other protocol the payload begins with the header, and its ports or type.
        if self.transport().is_some_and(|it| !matches!(it, TCP | UDP)) {
            return self.edit_bytes(|frame| edit(&mut frame[range]));
        }
        let checksum = self.transport().and_then(|it| self.checksum(it));
        let payload = &mut self.bytes_mut()[range];
        // UDP may do without one.
        let Some(checksum) = checksum.filter(|it| it.value != 0 || it.protocol == TCP) else {
            return edit(payload);
        };
        let before = sum(payload);
        let result = edit(payload);
        // RFC 1624, equation 3.
        let parts = [!checksum.value, !before, sum(payload)];
        self.set_checksum(checksum, fold(parts.map(u64::from).iter().sum()));
        result
    }

    /// Changes any of the bytes, and parses them again. It mends no checksum.
    pub fn edit_bytes<T>(&mut self, edit: impl FnOnce(&mut [u8]) -> T) -> T {
        self.complete_checksum();
        let before = *self.headers();
        let result = edit(self.bytes_mut());
        match self.parse() {
            true => self.follow_change(&before),
            false => {
                self.frame_mut().packet.headers = bytemuck::Zeroable::zeroed();
                self.slot.fate = Fate::Malformed;
            }
        }
        result
    }

    /// False if the frame is malformed, and has been counted as such.
    fn parse(&mut self) -> bool {
        if self.slot.fate == Fate::Malformed {
            return false;
        }
        let (parser, raw) = (self.context.stage.parser.native(), self.context.raw);
        // SAFETY: the batch is ours, and `Frames` has a copy of its list. The parser touches only
        // the frames on that list, of which `self` has the one to itself.
        unsafe {
            (*self.slot.frame).verdict = layout::TP_NEXT;
            ((*raw).active[0], (*raw).active_count) = (self.slot.frame, 1);
            (*parser.function).run.expect("every stage runs")(&parser, raw);
            (*raw).active_count == 1
        }
    }

    /// Has a packet of another flow leave by the routes.
    fn follow_change(&mut self, before: &tp_headers) {
        let packet = &mut self.frame_mut().packet;
        let tp_headers { flow, flags, .. } = packet.headers;
        if kind(&flow).1 == 0 || bytemuck::bytes_of(&flow) == bytemuck::bytes_of(&before.flow) {
            return;
        }
        packet.headers.flags |= layout::TP_REWRITTEN;
        if kind(&flow) != kind(&before.flow) {
            packet.headers.flags |= layout::TP_TUNNELLED;
            self.complete_checksum();
        } else if flags & (layout::TP_REWRITTEN | layout::TP_VIA) == 0 {
            *arrived(packet) = before.flow;
        }
    }

    /// As `tp_set_tx_queue`.
    #[inline]
    pub fn set_tx_queue(&mut self, queue: u16) {
        self.frame_mut().tx_queue = u32::from(queue) + 1;
    }

    /// Adds to the stage's `counter`th counter.
    #[inline]
    pub fn count(&self, counter: u16, amount: u64) {
        self.context.count(counter, amount);
    }

    /// Drops it, and counts that in the stage's `reason`th counter.
    #[inline]
    pub fn discard(self, reason: u16) {
        let known = self.context.stage.tallies.get(usize::from(reason));
        assert!(
            known.is_some_and(|it| it.drops),
            "the reason is another function's"
        );
        self.decide(Fate::Drop(reason));
    }

    /// Sends it out of the port that it came in by, as it is.
    #[inline]
    pub fn send_back(self) {
        self.decide(Fate::Bounce);
    }

    #[inline]
    fn decide(self, fate: Fate) {
        if self.slot.fate == Fate::Next {
            self.slot.fate = fate;
        }
    }
}

/// Its protocol and its family.
#[inline]
fn kind(flow: &tp_flow) -> (u8, u8) {
    let [.., protocol, family, _, _] = flow.word();
    (protocol, family)
}

fn fold(mut sum: u64) -> u16 {
    while sum > 0xffff {
        sum = (sum & 0xffff) + (sum >> 16);
    }
    sum as u16
}

/// The Internet checksum's sum: RFC 1071.
fn sum(bytes: &[u8]) -> u16 {
    let pairs = bytes.chunks_exact(2);
    let odd = pairs
        .remainder()
        .first()
        .map_or(0, |&it| u64::from(it) << 8);
    let words = pairs.map(|it| u64::from(u16::from_be_bytes([it[0], it[1]])));
    fold(words.sum::<u64>() + odd)
}
