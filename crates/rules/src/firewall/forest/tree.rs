//! Grows one tree, and sheds the rules that do not fit in it.

use std::collections::HashMap;

use twinpath_datapath::layout;

use super::cut::{Chooser, Cut, narrow_group};
use super::shape::{Region, Shape};

const LEAF_RULES: usize = layout::FW_LEAF_RULES as usize;
/// Each rule of a node is checked against this many of the largest before it.
const SHADOWS: usize = 24;

/// The trees of one IP version, as they are stored.
pub struct Nodes {
    pub cells: Vec<layout::fw_cell>,
    /// The ids of each leaf's rules, leaf after leaf.
    pub leaves: Vec<u32>,
}

/// What to do about a node that cannot be cut within its allowance.
#[derive(Clone, Copy, PartialEq)]
pub enum WhenFull {
    GiveUp,
    Shed,
}

pub struct Tree<'a> {
    nodes: &'a mut Nodes,
    when_full: WhenFull,
    /// By id. A rule that is shed may stay in leaves that were already made:
    /// it is only found twice.
    shed: &'a mut [bool],
    leaves: HashMap<[u32; LEAF_RULES], layout::fw_cell>,
    chooser: Chooser,
    /// In copies of a rule, which measure both time and memory.
    pub spent: usize,
}

impl<'a> Tree<'a> {
    pub fn new(nodes: &'a mut Nodes, shed: &'a mut [bool], when_full: WhenFull) -> Self {
        Self {
            nodes,
            when_full,
            shed,
            leaves: HashMap::new(),
            chooser: Chooser::default(),
            spent: 0,
        }
    }

    /// The root, or `None` with the nodes as they were if the tree gave up.
    pub fn grow(&mut self, shapes: &[Shape], allowance: usize) -> Option<layout::fw_cell> {
        let (cells, leaves) = (self.nodes.cells.len(), self.nodes.leaves.len());
        let root = self.node(shapes.to_vec(), &Region::ALL, allowance, 0);
        if root.is_none() {
            self.nodes.cells.truncate(cells);
            self.nodes.leaves.truncate(leaves);
        }
        root
    }

    fn node(
        &mut self,
        mut shapes: Vec<Shape>,
        region: &Region,
        allowance: usize,
        depth: u32,
    ) -> Option<layout::fw_cell> {
        while shapes.len() > LEAF_RULES {
            let region = tighten(&mut shapes, region);
            if depth < layout::FW_TREE_DEPTH {
                if let Some(cut) = self.chooser.best(&shapes, &region, allowance) {
                    return self.branch(&cut, &shapes, &region, allowance, depth);
                }
            }
            if self.when_full == WhenFull::GiveUp {
                return None;
            }
            self.shed_some(&mut shapes, &region);
        }
        Some(self.leaf(&shapes))
    }

    /// Sheds the rules that are in the way of a good cut, or else the later half.
    fn shed_some(&mut self, shapes: &mut Vec<Shape>, region: &Region) {
        let mut keep = narrow_group(shapes, region);
        // So that every tree holds a rule.
        keep[0] = true;
        if keep.iter().all(|&kept| kept) {
            keep[LEAF_RULES.max(shapes.len() / 2)..].fill(false);
        }
        for (shape, kept) in shapes.iter().zip(keep) {
            self.shed[shape.id as usize] = !kept;
        }
        shapes.retain(|shape| !self.shed[shape.id as usize]);
    }

    fn leaf(&mut self, shapes: &[Shape]) -> layout::fw_cell {
        let ids = || shapes.iter().map(|shape| shape.id);
        let mut key = [u32::MAX; LEAF_RULES];
        key.iter_mut().zip(ids()).for_each(|(slot, id)| *slot = id);
        *self.leaves.entry(key).or_insert_with(|| {
            let first = self.nodes.leaves.len() as u32;
            self.nodes.leaves.extend(ids());
            layout::fw_cell {
                first,
                mask: 0,
                word: 0,
                shift: shapes.len() as u8,
            }
        })
    }

    fn branch(
        &mut self,
        cut: &Cut,
        shapes: &[Shape],
        region: &Region,
        allowance: usize,
        depth: u32,
    ) -> Option<layout::fw_cell> {
        let limit = self.spent + allowance;
        let runs = runs(cut, shapes);
        let first_cell = self.nodes.cells.len();
        let empty = self.leaf(&[]);
        self.nodes.cells.resize(first_cell + cut.cells(), empty);
        self.spent += cut.cost(runs.iter().map(|run| run.rules.len()).sum());

        let crowded = |run: &Run| Some(run.rules.len()).filter(|&rules| rules > LEAF_RULES);
        let mut waiting: usize = runs.iter().filter_map(crowded).sum();
        let mut built = HashMap::new();
        for run in runs.iter().filter(|run| !run.rules.is_empty()) {
            // Twice its share, as most children leave theirs to the next.
            let left = limit.saturating_sub(self.spent);
            let share = crowded(run).map_or(0, |rules| {
                waiting -= rules;
                left * 2 * rules / (waiting + 2 * rules)
            });

            let part = cut.part(region, run.first, run.last);
            let rules = run.rules.iter().map(|&index| &shapes[index as usize]);
            let rules = rules.filter(|shape| !self.shed[shape.id as usize]);
            let rules = unshadowed(rules.map(|shape| shape.within(&part)), SHADOWS);

            // A subtree serves other cells too if it never looks at where it is.
            let alike = rules.len() > LEAF_RULES && rules.iter().all(|r| cut.is_level(r, &part));
            let key = alike.then(|| rules.iter().map(|shape| shape.id).collect::<Vec<_>>());
            let child = match key.as_ref().and_then(|key| built.get(key)) {
                Some(&child) => child,
                None => self.node(rules, &part, share, depth + 1)?,
            };
            built.extend(key.map(|key| (key, child)));
            self.nodes.cells[first_cell + run.first..=first_cell + run.last].fill(child);
        }
        Some(cut.encode(first_cell as u32))
    }
}

/// Adjacent cells that no rule tells apart.
struct Run {
    first: usize,
    last: usize,
    /// Indices into the node's rules, in order.
    rules: Vec<u32>,
}

fn runs(cut: &Cut, shapes: &[Shape]) -> Vec<Run> {
    let mut edge = vec![false; cut.cells() + 1];
    for shape in shapes {
        let (first, last) = cut.span(shape);
        let (begins, ends) = cut.ragged(shape);
        edge[first] = true;
        edge[last + 1] = true;
        edge[first + 1] |= begins;
        edge[last] |= ends;
    }

    let mut runs = Vec::<Run>::new();
    let mut run_of_cell = Vec::with_capacity(cut.cells());
    for (cell, &edge) in edge[..cut.cells()].iter().enumerate() {
        match runs.last_mut() {
            Some(run) if !edge => run.last = cell,
            _ => runs.push(Run {
                first: cell,
                last: cell,
                rules: Vec::new(),
            }),
        }
        run_of_cell.push(runs.len() - 1);
    }
    for (index, shape) in shapes.iter().enumerate() {
        let (first, last) = cut.span(shape);
        for run in &mut runs[run_of_cell[first]..=run_of_cell[last]] {
            run.rules.push(index as u32);
        }
    }
    runs
}

/// Shrinks `region` to the rules, and takes from them what it then implies.
pub fn tighten(shapes: &mut [Shape], region: &Region) -> Region {
    let region = region.around(shapes);
    for shape in shapes {
        *shape = shape.within(&region);
    }
    region
}

/// Leaves out rules that lie inside one of the `shadows` largest before them.
pub fn unshadowed(shapes: impl Iterator<Item = Shape>, shadows: usize) -> Vec<Shape> {
    let mut kept = Vec::<Shape>::new();
    // Size and index in `kept`, the largest first.
    let mut largest = Vec::<(i32, usize)>::new();
    for shape in shapes {
        let size = shape.size();
        let mut as_large = largest.iter().take_while(|(other, _)| *other >= size);
        if as_large.any(|&(_, index)| kept[index].contains(&shape)) {
            continue;
        }
        let place = largest.partition_point(|&(other, _)| other >= size);
        if place < shadows {
            largest.truncate(shadows - 1);
            largest.insert(place, (size, kept.len()));
        }
        kept.push(shape);
    }
    kept
}
