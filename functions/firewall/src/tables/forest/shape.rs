//! A rule as a box in the space of packets, and the parts of that space.

use ipnet::IpNet;
use twinpath_datapath::layout;
use twinpath_rules::rule::{Endpoint, Protocol, Rule};

use crate::tables::Family;

/// The halves of the source address, then of the destination.
pub const WORDS: usize = 4;
/// Source port or ICMP type, destination port, protocol, kind of header.
pub const LANES: usize = 4;
/// Words, then lanes.
pub const FIELDS: usize = WORDS + LANES;

/// Where each lane starts in the last word of the key.
pub const LANE_SHIFT: [u32; LANES] = [
    layout::FW_LANE_SPORT,
    layout::FW_LANE_DPORT,
    layout::FW_LANE_PROTOCOL,
    layout::FW_LANE_HEADER,
];

/// An inclusive range in each lane.
#[derive(Clone, Copy)]
pub struct Ranges {
    pub low: [u16; LANES],
    pub high: [u16; LANES],
}

impl Ranges {
    const ALL: Self = Self {
        low: [0; LANES],
        high: [u16::MAX, u16::MAX, u8::MAX as u16, 3],
    };

    pub fn set(&mut self, lane: usize, low: u16, high: u16) {
        (self.low[lane], self.high[lane]) = (low, high);
    }

    fn within(&self, other: &Self) -> Self {
        Self {
            low: std::array::from_fn(|lane| self.low[lane].max(other.low[lane])),
            high: std::array::from_fn(|lane| self.high[lane].min(other.high[lane])),
        }
    }
}

/// The packets of one IP version that a rule matches.
#[derive(Clone, Copy)]
pub struct Shape {
    pub value: [u64; WORDS],
    pub mask: [u64; WORDS],
    pub ranges: Ranges,
    /// The rule's place among the shapes of its forest.
    pub id: u32,
}

impl Shape {
    /// `None` if the rule is about the other IP version.
    pub fn new(rule: &Rule, family: Family, id: u32) -> Option<Self> {
        let (source, source_mask) = address(&rule.from, family)?;
        let (destination, destination_mask) = address(&rule.to, family)?;

        let mut ranges = Ranges::ALL;
        let mut header = None;
        for (lane, end) in [rule.from, rule.to].iter().enumerate() {
            if let Some(ports) = end.ports {
                ranges.set(lane, ports.first, ports.last);
                header = Some(layout::FW_HEADER_PORTS as u16);
            }
        }
        if let Some(icmp_type) = rule.icmp_type {
            ranges.set(0, icmp_type.into(), icmp_type.into());
            header = Some(layout::FW_HEADER_ICMP as u16);
        }
        let protocol = match (rule.protocol, family) {
            (Protocol::Any, _) => None,
            (Protocol::Icmp, Family::V4) => Some(1),
            (Protocol::Icmp, Family::V6) => Some(58),
            (Protocol::Number(number), _) => Some(number.into()),
        };
        for (lane, only) in [(2, protocol), (3, header)] {
            if let Some(only) = only {
                ranges.set(lane, only, only);
            }
        }

        let words = |a: u128, b: u128| [(a >> 64) as u64, a as u64, (b >> 64) as u64, b as u64];
        (0..LANES)
            .all(|lane| ranges.low[lane] <= ranges.high[lane])
            .then(|| Self {
                value: words(source, destination),
                mask: words(source_mask, destination_mask),
                ranges,
                id,
            })
    }

    /// What is left to test of this rule for a packet in `region`.
    pub fn within(&self, region: &Region) -> Self {
        Self {
            mask: std::array::from_fn(|word| self.mask[word] & !region.decided[word]),
            ranges: self.ranges.within(&region.ranges),
            ..*self
        }
    }

    pub fn contains(&self, other: &Self) -> bool {
        let mut outside = 0;
        for word in 0..WORDS {
            let differs = self.value[word] ^ other.value[word];
            outside |= self.mask[word] & (differs | !other.mask[word]);
        }
        outside == 0
            && (0..LANES).fold(true, |inside, lane| {
                inside
                    & (self.ranges.low[lane] <= other.ranges.low[lane])
                    & (self.ranges.high[lane] >= other.ranges.high[lane])
            })
    }

    /// The logarithm of the volume, plus a constant.
    pub fn size(&self) -> i32 {
        let fixed: u32 = self.mask.iter().map(|mask| mask.count_ones()).sum();
        let volume: u64 = (0..LANES)
            .map(|lane| u64::from(self.ranges.high[lane] - self.ranges.low[lane]) + 1)
            .product();
        (volume * 4).ilog2() as i32 - fixed as i32
    }

    /// Whether every packet in `region` passes this rule's test of `field`.
    /// The shape is one that [`Shape::within`] returned.
    pub fn fills(&self, region: &Region, field: usize) -> bool {
        match field.checked_sub(WORDS) {
            None => self.mask[field] & !region.decided[field] == 0,
            Some(lane) => {
                self.ranges.low[lane] <= region.ranges.low[lane]
                    && self.ranges.high[lane] >= region.ranges.high[lane]
            }
        }
    }
}

/// The address and its mask, from the top bit down.
fn address(end: &Endpoint, family: Family) -> Option<(u128, u128)> {
    match (end.net, family) {
        (None, _) => Some((0, 0)),
        (Some(IpNet::V4(net)), Family::V4) => Some((
            u128::from(net.network().to_bits()) << 96,
            u128::from(net.netmask().to_bits()) << 96,
        )),
        (Some(IpNet::V6(net)), Family::V6) => {
            Some((net.network().to_bits(), net.netmask().to_bits()))
        }
        _ => None,
    }
}

/// What a node may assume of a packet. One that reaches the node and breaks the
/// assumption matches none of the node's rules, so it may end in any leaf.
#[derive(Clone, Copy)]
pub struct Region {
    /// Address bits in which the packet agrees with every rule of the node.
    pub decided: [u64; WORDS],
    pub ranges: Ranges,
}

impl Region {
    pub const ALL: Self = Self {
        decided: [0; WORDS],
        ranges: Ranges::ALL,
    };

    /// The smallest part of this region that holds all of `shapes`.
    pub fn around(&self, shapes: &[Shape]) -> Self {
        let Some(first) = shapes.first() else {
            return *self;
        };
        let mut common = first.mask;
        let mut hull = first.ranges;
        for shape in shapes {
            for (word, common) in common.iter_mut().enumerate() {
                *common &= shape.mask[word] & !(shape.value[word] ^ first.value[word]);
            }
            for lane in 0..LANES {
                hull.low[lane] = hull.low[lane].min(shape.ranges.low[lane]);
                hull.high[lane] = hull.high[lane].max(shape.ranges.high[lane]);
            }
        }
        Self {
            decided: std::array::from_fn(|word| self.decided[word] | common[word]),
            ranges: hull,
        }
    }
}
