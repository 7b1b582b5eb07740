//! Decision trees for the rules that are neither exact nor a bare prefix.
//!
//! Rules that are narrow in different fields multiply in one tree, and add up
//! in two. So each tree takes what it can within an allowance, and leaves the
//! rest to the next.

mod boxes;
mod cut;
mod shape;
mod tree;

use twinpath_datapath::layout;

pub use boxes::compile;
use shape::{Region, Shape};
use tree::{Nodes, Tree, WhenFull};

/// Allowances are in copies of a rule: about 100 ns, and at most 80 bytes.
const TREE_ALLOWANCE: usize = 500_000;
const TREE_ALLOWANCE_PER_RULE: usize = 8;
/// After this much, no further tree is begun.
const FOREST_ALLOWANCE: usize = 40_000_000;
/// Checks that may go into finding hidden rules before each tree.
const SHADOW_CHECKS: usize = 4_000_000;

/// The trees of one IP version.
struct Forest {
    nodes: Nodes,
    /// The id of each tree's first rule, in rising order, and its root.
    roots: Vec<(u32, layout::fw_cell)>,
}

impl Forest {
    /// `shapes` have the ids 0, 1, and so on, and their cells go after `cells`. The error is the
    /// id of the first that did not fit.
    fn new(shapes: &[Shape], cells: Vec<layout::fw_cell>) -> Result<Self, u32> {
        let mut forest = Self {
            nodes: Nodes {
                cells,
                leaves: Vec::new(),
            },
            roots: Vec::new(),
        };
        let mut pending = shapes.to_vec();
        let mut spent = 0;
        while let Some(first) = pending.first() {
            if forest.roots.len() == layout::FW_MAX_TREES as usize || spent > FOREST_ALLOWANCE {
                return Err(first.id);
            }
            let shadows = (SHADOW_CHECKS / pending.len()).max(1);
            pending = tree::unshadowed(pending.into_iter(), shadows);
            let mut shed = vec![false; shapes.len()];
            spent += forest.plant(&pending, &mut shed);
            pending.retain(|shape| shed[shape.id as usize]);
        }
        forest.roots.sort_by_key(|&(first, _)| first);
        Ok(forest)
    }

    /// Adds a tree with all of `shapes`, or else with those that go together
    /// best, and marks the others in `shed`. Returns what that cost.
    fn plant(&mut self, shapes: &[Shape], shed: &mut [bool]) -> usize {
        let allowance = TREE_ALLOWANCE + TREE_ALLOWANCE_PER_RULE * shapes.len();
        let mut whole = Tree::new(&mut self.nodes, shed, WhenFull::GiveUp);
        let (root, spent) = (whole.grow(shapes, allowance), whole.spent);
        if let Some(root) = root {
            self.roots.push((shapes[0].id, root));
            return spent;
        }

        let mut group = shapes.to_vec();
        let region = tree::tighten(&mut group, &Region::ALL);
        for (shape, narrow) in shapes.iter().zip(cut::narrow_group(&group, &region)) {
            shed[shape.id as usize] = !narrow;
        }
        group = shapes
            .iter()
            .filter(|shape| !shed[shape.id as usize])
            .copied()
            .collect();
        let mut partial = Tree::new(&mut self.nodes, shed, WhenFull::Shed);
        self.roots.extend(
            partial
                .grow(&group, allowance)
                .map(|root| (group[0].id, root)),
        );
        spent + partial.spent
    }
}
