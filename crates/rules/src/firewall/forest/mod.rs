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
use shape::Shape;
use tree::Nodes;

/// Allowances are in copies of a rule: about 200 ns each.
const TREE_ALLOWANCE: usize = 1_000_000;
const TREE_ALLOWANCE_PER_RULE: usize = 8;
/// Beyond either of these, no further tree is begun. The second counts the copies that are stored.
const FOREST_ALLOWANCE: usize = 32_000_000;
const FOREST_BOXES: usize = 4_000_000;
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
            if forest.roots.len() == layout::FW_MAX_TREES as usize
                || spent > FOREST_ALLOWANCE
                || forest.nodes.leaves.len() > FOREST_BOXES
            {
                return Err(first.id);
            }
            let shadows = (SHADOW_CHECKS / pending.len()).max(1);
            pending = tree::unshadowed(pending.into_iter(), shadows);
            let mut shed = vec![false; shapes.len()];
            let allowance = TREE_ALLOWANCE + TREE_ALLOWANCE_PER_RULE * pending.len();
            let (root, cost) = tree::grow(&mut forest.nodes, &mut shed, &pending, allowance);
            spent += cost;
            let first_kept = pending.iter().find(|shape| !shed[shape.id as usize]);
            forest
                .roots
                .extend(first_kept.map(|shape| (shape.id, root)));
            pending.retain(|shape| shed[shape.id as usize]);
        }
        forest.roots.sort_by_key(|&(first, _)| first);
        Ok(forest)
    }
}
