//! Grows one tree, and sheds the rules that do not fit in it.
//!
//! Costs and allowances are in copies of a rule, which measure both time and memory.

use std::collections::HashMap;

use twinpath_datapath::layout::{self, fw_cell};

use super::cut::{Chooser, Cut, SMALL_LEAF, narrow_group};
use super::shape::{Region, Shape};

const LARGEST_LEAF: usize = layout::FW_LEAF_RULES as usize;
/// Each rule of a node is checked against this many of the largest before it.
const SHADOWS: usize = 24;
/// During an attempt, a node whose share is spent may still make this many copies of each rule.
const OVERDRAFT: usize = 8;

/// The trees of one IP version, as they are stored.
pub struct Nodes {
    pub cells: Vec<fw_cell>,
    /// The ids of each leaf's rules, leaf after leaf.
    pub leaves: Vec<u32>,
}

/// Where a node is, and what it may cost with all that is below it.
#[derive(Clone, Copy)]
struct Site {
    region: Region,
    allowance: usize,
    depth: u32,
}

struct Tree<'a> {
    nodes: &'a mut Nodes,
    /// By id. A rule that is shed may stay in leaves that were already made: it is found twice.
    shed: &'a mut [bool],
    leaves: HashMap<Vec<u32>, fw_cell>,
    chooser: Chooser,
    spent: usize,
    /// During an attempt to shed nothing, the `spent` at which it fails.
    attempt: Option<usize>,
    /// By failed attempts. At `patience`, no more are made.
    wasted: usize,
    patience: usize,
}

/// Adds a tree, and marks in `shed` the rules that it leaves out. Returns its root and its cost.
pub fn grow(
    nodes: &mut Nodes,
    shed: &mut [bool],
    shapes: &[Shape],
    allowance: usize,
) -> (fw_cell, usize) {
    let mut tree = Tree {
        nodes,
        shed,
        leaves: HashMap::new(),
        chooser: Chooser::default(),
        spent: 0,
        attempt: None,
        wasted: 0,
        patience: 4 * allowance,
    };
    let site = Site {
        region: Region::ALL,
        allowance,
        depth: 0,
    };
    let root = tree
        .node(shapes.to_vec(), site)
        .expect("only an attempt can fail");
    (root, tree.spent + tree.wasted)
}

impl Tree<'_> {
    /// Sheds from the top down, and only where an attempt shows that it must.
    fn node(&mut self, mut shapes: Vec<Shape>, site: Site) -> Option<fw_cell> {
        if self.attempt.is_none() && shapes.len() > LARGEST_LEAF {
            if let Some(cell) = self.attempt(&shapes, site) {
                return Some(cell);
            }
            let region = tighten(&mut shapes, &site.region);
            let narrow = narrow_group(&shapes, &region);
            self.shed_unless(&mut shapes, |index| narrow[index]);
        }
        while shapes.len() > SMALL_LEAF {
            let site = Site {
                region: tighten(&mut shapes, &site.region),
                ..site
            };
            let left = self
                .attempt
                .map_or(0, |limit| limit.saturating_sub(self.spent));
            let allowance = site.allowance.max(left.min(shapes.len() * OVERDRAFT));
            if let Some(cut) = self
                .chooser
                .best(&shapes, &site.region, allowance, site.depth)
            {
                return self.branch(&cut, &shapes, site);
            } else if shapes.len() <= LARGEST_LEAF {
                break;
            } else if self.attempt.is_some() {
                return None;
            }
            let half = LARGEST_LEAF.max(shapes.len() / 2);
            self.shed_unless(&mut shapes, |index| index < half);
        }
        Some(self.leaf(&shapes))
    }

    /// A subtree with all of `shapes`, or nothing.
    fn attempt(&mut self, shapes: &[Shape], site: Site) -> Option<fw_cell> {
        if self.wasted >= self.patience {
            return None;
        }
        let (cells, leaves, spent) = (self.nodes.cells.len(), self.nodes.leaves.len(), self.spent);
        self.attempt = Some(spent + 2 * site.allowance);
        let cell = self.node(shapes.to_vec(), site);
        self.attempt = None;
        if cell.is_none() {
            self.nodes.cells.truncate(cells);
            self.nodes.leaves.truncate(leaves);
            self.wasted += std::mem::replace(&mut self.spent, spent) - spent;
        }
        cell
    }

    fn shed_unless(&mut self, shapes: &mut Vec<Shape>, keep: impl Fn(usize) -> bool) {
        for (index, shape) in shapes.iter().enumerate() {
            self.shed[shape.id as usize] = !keep(index);
        }
        shapes.retain(|shape| !self.shed[shape.id as usize]);
    }

    fn leaf(&mut self, shapes: &[Shape]) -> fw_cell {
        let (ids, stored) = (ids(shapes), &mut self.nodes.leaves);
        // A failed attempt may have taken back a leaf that is still remembered.
        let intact = |cell: &&fw_cell| {
            stored
                .get(cell.first as usize..)
                .is_some_and(|rest| rest.starts_with(&ids))
        };
        if let Some(&cell) = self.leaves.get(&ids).filter(intact) {
            return cell;
        }
        let cell = fw_cell {
            first: stored.len() as u32,
            mask: 0,
            word: 0,
            shift: ids.len() as u8,
        };
        stored.extend(&ids);
        self.leaves.insert(ids, cell);
        cell
    }

    fn branch(&mut self, cut: &Cut, shapes: &[Shape], site: Site) -> Option<fw_cell> {
        let limit = self.spent + site.allowance;
        let runs = runs(cut, shapes);
        let first_cell = self.nodes.cells.len();
        let empty = self.leaf(&[]);
        self.nodes.cells.resize(first_cell + cut.cells(), empty);
        self.spent += cut.cost(runs.iter().map(|run| run.rules.len()).sum());

        let crowded = |run: &Run| Some(run.rules.len()).filter(|&rules| rules > SMALL_LEAF);
        let mut waiting: usize = runs.iter().filter_map(crowded).sum();
        let mut built = HashMap::new();
        for run in runs.iter().filter(|run| !run.rules.is_empty()) {
            // Twice its share, as most children leave theirs to the next.
            let left = limit.saturating_sub(self.spent);
            let allowance = crowded(run).map_or(0, |rules| {
                waiting -= rules;
                left * 2 * rules / (waiting + 2 * rules)
            });

            let region = cut.part(&site.region, run.first, run.last);
            let rules = run.rules.iter().map(|&index| &shapes[index as usize]);
            let rules = rules.filter(|shape| !self.shed[shape.id as usize]);
            let rules = unshadowed(rules.map(|shape| shape.within(&region)), SHADOWS);

            // A subtree serves other cells too if it never looks at where it is.
            let level = rules.iter().all(|shape| cut.is_level(shape, &region));
            let key = (level && rules.len() > SMALL_LEAF).then(|| ids(&rules));
            let child = match key.as_ref().and_then(|key| built.get(key)) {
                Some(&child) => child,
                None => self.node(
                    rules,
                    Site {
                        region,
                        allowance,
                        depth: site.depth + 1,
                    },
                )?,
            };
            built.extend(key.map(|key| (key, child)));
            self.nodes.cells[first_cell + run.first..=first_cell + run.last].fill(child);
        }
        Some(cut.encode(first_cell as u32))
    }
}

fn ids(shapes: &[Shape]) -> Vec<u32> {
    shapes.iter().map(|shape| shape.id).collect()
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
fn tighten(shapes: &mut [Shape], region: &Region) -> Region {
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
