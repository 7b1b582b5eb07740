//! The tables of the egress stage: routes, ports and neighbours.

use bytemuck::Zeroable;

use crate::function::EGRESS;
use crate::layout::{egress_hop, egress_limit, egress_port, egress_settings};
use crate::{Dataplane, Instance, Result};

/// An egress stage without routes, for a chain that has no interfaces.
pub fn offline(dataplane: &Dataplane) -> Result<Instance> {
    let mut arrays: Vec<_> = dataplane.plain_table(1)?.arrays("neighbours").collect();
    arrays.push(("hops".into(), dataplane.array::<egress_hop>(0)?.share()));
    arrays.push(("ports".into(), dataplane.array::<egress_port>(0)?.share()));
    arrays.push((
        "icmp_limit".into(),
        dataplane.array::<egress_limit>(0)?.share(),
    ));
    let settings = egress_settings {
        offline: 1,
        ..Zeroable::zeroed()
    };
    Instance::new(dataplane, &EGRESS, &settings, arrays)
}
