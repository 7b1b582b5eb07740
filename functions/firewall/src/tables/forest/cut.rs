//! Chooses the bits on which a node branches.

use twinpath_datapath::layout;

use super::shape::{FIELDS, LANE_SHIFT, Region, Shape, WORDS};

/// A step down a tree takes about as long as testing this many rules, so a cut must save more.
pub const SMALL_LEAF: usize = 5;
/// A cell's mask has 16 bits.
const MAX_WIDTH: u32 = 16;
/// Rules looked at to find where an address starts to tell them apart.
const SAMPLE: usize = 64;
/// A group may have this many copies for each of its rules, and this many for each cell.
const GROUP_COPIES: (usize, usize) = (4, 2);
/// Cells that take the memory of one copy of a rule.
const CELLS_PER_COPY: usize = 4;

/// `width` adjacent bits of one field, which select one of `1 << width` cells.
#[derive(Clone, Copy)]
pub struct Cut {
    field: usize,
    shift: u32,
    width: u32,
}

impl Cut {
    pub fn cells(&self) -> usize {
        1 << self.width
    }

    /// In copies of a rule.
    pub fn cost(&self, copies: usize) -> usize {
        copies + self.cells() / CELLS_PER_COPY
    }

    /// Whether a rule treats all values of the cut's bits in `part` alike.
    pub fn is_level(&self, shape: &Shape, part: &Region) -> bool {
        self.field < WORDS || shape.fills(part, self.field)
    }

    /// The first and last cell that a rule of the node reaches.
    pub fn span(&self, shape: &Shape) -> (usize, usize) {
        let (low, high) = match self.field.checked_sub(WORDS) {
            None => {
                let (value, mask) = (shape.value[self.field], shape.mask[self.field]);
                (value & mask, value | !mask)
            }
            Some(lane) => (
                shape.ranges.low[lane].into(),
                shape.ranges.high[lane].into(),
            ),
        };
        let cell = |key: u64| (key >> self.shift) as usize & (self.cells() - 1);
        (cell(low), cell(high))
    }

    /// The part of `region` in the cells from `first` to `last`.
    pub fn part(&self, region: &Region, first: usize, last: usize) -> Region {
        let mut part = *region;
        match self.field.checked_sub(WORDS) {
            None => part.decided[self.field] |= (self.cells() as u64 - 1) << self.shift,
            Some(lane) => {
                let (low, high) = (region.ranges.low[lane], region.ranges.high[lane]);
                let top = self.shift + self.width;
                let base = usize::from(low) >> top << top;
                let start = base + (first << self.shift);
                let end = base + ((last + 1) << self.shift) - 1;
                part.ranges
                    .set(lane, low.max(start as u16), high.min(end as u16));
            }
        }
        part
    }

    /// Whether a rule begins, and whether it ends, in the middle of a cell.
    /// Such a cell is unlike its neighbours even if it has the same rules.
    pub fn ragged(&self, shape: &Shape) -> (bool, bool) {
        let Some(lane) = self.field.checked_sub(WORDS) else {
            return (false, false);
        };
        let inner = ((1u32 << self.shift) - 1) as u16;
        (
            shape.ranges.low[lane] & inner != 0,
            shape.ranges.high[lane] & inner != inner,
        )
    }

    /// The cell that makes this cut, with its children from `first` on.
    pub fn encode(&self, first: u32) -> layout::fw_cell {
        let lane_shift = self.field.checked_sub(WORDS).map(|lane| LANE_SHIFT[lane]);
        layout::fw_cell {
            first,
            mask: (self.cells() - 1) as u16,
            word: self.field.min(WORDS) as u8,
            shift: (self.shift + lane_shift.unwrap_or(0)) as u8,
        }
    }

    /// Whether a rule has tests of this field left in the cells that it fills.
    fn leaves_open(&self, shape: &Shape) -> bool {
        if self.field < WORDS {
            return shape.mask[self.field] & !((self.cells() as u64 - 1) << self.shift) != 0;
        }
        let (first, last) = self.span(shape);
        last - first < 2 && self.ragged(shape) != (false, false)
    }

    /// The widest cut of `field` worth trying, if the rules differ in it.
    fn widest(field: usize, shapes: &[Shape], region: &Region) -> Option<Self> {
        let (top, room) = match field.checked_sub(WORDS) {
            None => address_window(field, shapes)?,
            Some(_) if shapes.iter().all(|shape| shape.fills(region, field)) => return None,
            Some(lane) => {
                let top = (region.ranges.low[lane] ^ region.ranges.high[lane]).ilog2() + 1;
                (top, top)
            }
        };
        let width = (shapes.len().ilog2() + 3).min(MAX_WIDTH).min(room);
        Some(Self {
            field,
            shift: top - width,
            width,
        })
    }

    fn narrowed(&self, bits: u32) -> Self {
        Self {
            field: self.field,
            shift: self.shift + bits,
            width: self.width - bits,
        }
    }
}

/// The bit above the best window in an address word, and the bits usable below.
///
/// Leaves test whole rules, so a window may start anywhere. It starts where
/// the rules first divide well, past whatever most of them have in common.
fn address_window(word: usize, shapes: &[Shape]) -> Option<(u32, u32)> {
    let tested = shapes.iter().fold(0, |bits, shape| bits | shape.mask[word]);
    if tested == 0 {
        return None;
    }
    let sample = || shapes.iter().step_by(shapes.len().div_ceil(SAMPLE));
    let ones = |shape: &Shape| shape.mask[word] & shape.value[word];
    let zeros = |shape: &Shape| shape.mask[word] & !shape.value[word];
    let (any_ones, any_zeros) = sample().fold((0, 0), |(any_ones, any_zeros), shape| {
        (any_ones | ones(shape), any_zeros | zeros(shape))
    });

    let mut minority = [0; 64];
    let mut disputed = any_ones & any_zeros;
    while disputed != 0 {
        let bit = disputed.ilog2();
        disputed ^= 1 << bit;
        let (one, zero) = sample().fold((0, 0), |(one, zero), shape| {
            (
                one + (ones(shape) >> bit & 1),
                zero + (zeros(shape) >> bit & 1),
            )
        });
        minority[bit as usize] = one.min(zero);
    }
    let top = match minority.iter().max() {
        Some(&best) if best > 0 => minority.iter().rposition(|&count| count * 2 >= best)? as u32,
        // Nested prefixes: only their lengths tell them apart.
        _ => tested.ilog2(),
    };
    Some((top + 1, (tested << (63 - top)).leading_ones()))
}

/// What a cut would do to a node.
struct Estimate {
    /// Rules in the cell that a rule lands in, on average. A rule counts for
    /// less as its tests are used up: with none left it hides all after it.
    crowd: f32,
    /// In copies of a rule.
    cost: usize,
}

/// Buffers for estimates, kept from node to node.
#[derive(Default)]
pub struct Chooser {
    /// For each rule, one over the number of fields it has left to test.
    share: Vec<f32>,
    cells: Vec<Tally>,
}

#[derive(Clone, Copy, Default)]
struct Tally {
    /// Each of these three holds the change from the cell before.
    weight: f32,
    presence: f32,
    rules: i32,
    /// The cell may be unlike the one before.
    edge: bool,
}

impl Chooser {
    /// The cut that does most to thin out `shapes` for at most `allowance`, unless a leaf is
    /// quicker to search.
    pub fn best(
        &mut self,
        shapes: &[Shape],
        region: &Region,
        allowance: usize,
        depth: u32,
    ) -> Option<Cut> {
        if depth == layout::FW_TREE_DEPTH {
            return None;
        }
        self.share.clear();
        self.share.extend(shapes.iter().map(|shape| {
            let open = (0..FIELDS).filter(|&field| !shape.fills(region, field));
            1.0 / open.count().max(1) as f32
        }));

        // Copies are dearer the more rules are left and the less there is to spend. They are cheaper
        // towards the greatest depth, where small steps would not arrive. The factors were fitted
        // to the shapes of rule set in the tests, and are not critical.
        let rules = shapes.len() as f32;
        let wealth = (allowance as f32 / rules).max(2.0);
        let leeway = 1.0 - depth as f32 / layout::FW_TREE_DEPTH as f32;
        let thrift = (0.4 * (rules / 2.0).ln() / wealth.ln()).min(0.6) * leeway;

        let mut best = None;
        let mut best_score = f32::MAX;
        for widest in (0..FIELDS).filter_map(|field| Cut::widest(field, shapes, region)) {
            let mut field_score = f32::MAX;
            for cut in (0..widest.width)
                .step_by(2)
                .map(|bits| widest.narrowed(bits))
            {
                let Estimate { crowd, cost } = self.estimate(&cut, shapes, region);
                if cost > allowance {
                    continue;
                }
                let score = (crowd + 0.5).ln() + thrift * (cost as f32 / rules).ln();
                if score > field_score {
                    break;
                }
                field_score = score;
                if score < best_score {
                    (best, best_score) = (Some((cut, crowd)), score);
                }
            }
        }
        let (cut, crowd) = best?;
        let could_be_leaf = shapes.len() <= layout::FW_LEAF_RULES as usize;
        (!could_be_leaf || crowd + SMALL_LEAF as f32 <= rules).then_some(cut)
    }

    fn estimate(&mut self, cut: &Cut, shapes: &[Shape], region: &Region) -> Estimate {
        self.cells.clear();
        self.cells.resize(cut.cells() + 1, Tally::default());
        for (shape, share) in shapes.iter().zip(&self.share) {
            let (first, last) = cut.span(shape);
            let closes = !shape.fills(region, cut.field) && !cut.leaves_open(shape);
            let weight = if closes { 1.0 - share * 0.75 } else { 1.0 };
            let presence = 1.0 / (last + 1 - first) as f32;
            for (cell, sign) in [(first, 1), (last + 1, -1)] {
                let tally = &mut self.cells[cell];
                tally.weight += weight * sign as f32;
                tally.presence += presence * sign as f32;
                tally.rules += sign;
                tally.edge = true;
            }
            let (begins, ends) = cut.ragged(shape);
            self.cells[first + 1].edge |= begins;
            self.cells[last].edge |= ends;
        }

        let mut running = Tally::default();
        let (mut crowd, mut copies) = (0.0, 0);
        for tally in &self.cells[..cut.cells()] {
            running.weight += tally.weight;
            running.presence += tally.presence;
            running.rules += tally.rules;
            crowd += running.weight * running.presence;
            copies += if tally.edge {
                running.rules as usize
            } else {
                0
            };
        }
        Estimate {
            crowd: (crowd / shapes.len() as f32).max(0.0),
            cost: cut.cost(copies),
        }
    }
}

/// Says for each rule whether it belongs to the largest group that one cut
/// separates with few copies. The others do better in a tree of their own.
pub fn narrow_group(shapes: &[Shape], region: &Region) -> Vec<bool> {
    let mut best = (0.0, vec![true; shapes.len()]);
    for widest in (0..FIELDS).filter_map(|field| Cut::widest(field, shapes, region)) {
        let spans = || shapes.iter().map(|shape| widest.span(shape));
        let length = |(first, last): (usize, usize)| last + 1 - first;

        // Take the narrowest rules, by powers of two, for as long as the copies are few.
        let mut by_length = [(0, 0); MAX_WIDTH as usize + 1];
        for span in spans() {
            let (rules, copies) = &mut by_length[length(span).ilog2() as usize];
            (*rules, *copies) = (*rules + 1, *copies + length(span));
        }
        let (mut room, mut classes) = (widest.cells() * GROUP_COPIES.1, 0);
        for (rules, copies) in &by_length[..widest.width as usize] {
            let Some(left) = (room + rules * GROUP_COPIES.0).checked_sub(*copies) else {
                break;
            };
            (room, classes) = (left, classes + 1);
        }
        let narrow = |span| length(span) < 1 << classes;

        // Rules that start in one cell have not been separated.
        let mut starts = vec![0u32; widest.cells()];
        for (first, _) in spans().filter(|&span| narrow(span)) {
            starts[first] += 1;
        }
        let separated: f32 = starts.iter().map(|&rules| (rules as f32).powf(0.75)).sum();
        if separated > best.0 {
            best = (separated, spans().map(narrow).collect());
        }
    }
    best.1
}
