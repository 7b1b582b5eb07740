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

pub use boxes::{compile, ranges};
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
    fn new(shapes: &[Shape], cells: Vec<layout::fw_cell>, max_trees: usize) -> Result<Self, u32> {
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
            if forest.roots.len() == max_trees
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tables::Family;
    use twinpath_rules::rule::{Action, Endpoint, Ports, Protocol, Rule};

    #[test]
    fn crossing_strips_take_a_tree_each_or_the_first_left_over_is_named() {
        let strip = |id: u16| {
            let ports = Some(Ports {
                first: id * 7,
                last: id * 7 + 1,
            });
            let mut ends = [Endpoint { net: None, ports }, Endpoint::default()];
            ends.rotate_left(usize::from(id % 3 == 2));
            let [from, to] = ends;
            let rule = Rule {
                action: Action::Drop,
                protocol: Protocol::Any,
                from,
                to,
                icmp_type: None,
                established: false,
            };
            Shape::new(&rule, Family::V4, id.into()).unwrap()
        };
        let shapes: Vec<_> = (0..9000).map(strip).collect();
        let forest = Forest::new(&shapes, Vec::new(), 2).unwrap();
        assert_eq!(
            forest.roots.iter().map(|root| root.0).collect::<Vec<_>>(),
            [0, 2]
        );
        assert_eq!(Forest::new(&shapes, Vec::new(), 1).err(), Some(2));
    }
}
