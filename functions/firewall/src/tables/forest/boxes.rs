//! Writes forests into the firewall's tables.

use twinpath_datapath::layout::{self, fw_box4, fw_box6, fw_cell, fw_ranges, fw_tree};
use twinpath_rules::rule::Rule;

use super::Forest;
use super::shape::{LANE_SHIFT, LANES, Shape};
use crate::tables::{Error, Family, Limit, Member, Tables};

/// Adds the trees of both IP versions, and returns the greater of their numbers.
pub fn compile(
    tables: &mut Tables<'_>,
    rules: &[Rule],
    members: &[Member],
) -> Result<usize, Error> {
    let v4 = Planted::new(Family::V4, rules, members, Vec::new())?;
    tables.settings.trees4 = v4.trees();
    let boxes = v4.boxes(|Shape { value, mask, .. }, ranges| fw_box4 {
        value: value[0] | value[2] >> 32,
        mask: mask[0] | mask[2] >> 32,
        ranges,
    });
    tables.add("fw_boxes4", &boxes)?;

    let v6 = Planted::new(Family::V6, rules, members, v4.forest.nodes.cells)?;
    tables.settings.trees6 = v6.trees();
    let boxes = v6.boxes(|&Shape { value, mask, .. }, ranges| fw_box6 {
        ranges,
        value,
        mask,
    });
    tables.add("fw_boxes6", &boxes)?;
    tables.add("fw_cells", &v6.forest.nodes.cells)?;
    Ok(v4.forest.roots.len().max(v6.forest.roots.len()))
}

/// What `rule` asks of the lanes of a packet, unless it is about the other IP version.
pub fn ranges(rule: &Rule, family: Family) -> Option<fw_ranges> {
    let ranges = Shape::new(rule, family, 0)?.ranges;
    Some(fw_ranges {
        low: pack(ranges.low, 0),
        high: pack(ranges.high, 0),
    })
}

fn pack(lanes: [u16; LANES], half_verdict: u16) -> u64 {
    let lanes = lanes.iter().zip(LANE_SHIFT);
    let lanes = lanes.map(|(&lane, shift)| u64::from(lane) << shift);
    lanes.sum::<u64>() | u64::from(half_verdict) << layout::FW_VERDICT_SHIFT
}

/// A forest, and its rules by id.
struct Planted {
    forest: Forest,
    shapes: Vec<Shape>,
    members: Vec<Member>,
}

impl Planted {
    fn new(
        family: Family,
        rules: &[Rule],
        all: &[Member],
        cells: Vec<fw_cell>,
    ) -> Result<Self, Error> {
        let (mut shapes, mut members) = (Vec::new(), Vec::new());
        for &member in all {
            if let Some(shape) = Shape::new(member.rule(rules), family, shapes.len() as u32) {
                shapes.push(shape);
                members.push(member);
            }
        }
        let forest = Forest::new(&shapes, cells, layout::FW_MAX_TREES as usize).map_err(|id| {
            Error::DoesNotFit {
                index: members[id as usize].index as usize,
                limit: Limit::Overlap,
            }
        })?;
        Ok(Self {
            forest,
            shapes,
            members,
        })
    }

    fn trees(&self) -> [fw_tree; layout::FW_MAX_TREES as usize] {
        std::array::from_fn(|tree| match self.forest.roots.get(tree) {
            Some(&(first, root)) => fw_tree {
                root,
                best: self.members[first as usize].verdict,
                unused: 0,
            },
            None => fw_tree {
                best: layout::FW_NO_MATCH,
                ..bytemuck::Zeroable::zeroed()
            },
        })
    }

    fn boxes<B>(&self, make: impl Fn(&Shape, fw_ranges) -> B) -> Vec<B> {
        let encode = |&id: &u32| {
            let (shape, verdict) = (&self.shapes[id as usize], self.members[id as usize].verdict);
            let low = pack(shape.ranges.low, (verdict >> 16) as u16);
            make(
                shape,
                fw_ranges {
                    low,
                    high: pack(shape.ranges.high, verdict as u16),
                },
            )
        };
        self.forest.nodes.leaves.iter().map(encode).collect()
    }
}
