//! A service's `shared`, which needs each of its backends to itself.

use std::collections::HashSet;

use twinpath_core::config::walk::{Item, Table, Walker};

use crate::service::{Mode, Service, Shared};

/// Over a balancer's shared services.
const MAX_BACKENDS: usize = 4096;

/// `place` is where to report a clash of a service that has no such key with one that has.
pub(super) fn read(
    walker: &mut Walker,
    (table, place): (&Table, Item),
    service: &Service,
    earlier: &[Service],
) -> Option<Shared> {
    let given = table.get("shared");
    let given = given.filter(|&item| walker.boolean(item) == Some(true));
    if let Some(item) = given {
        if service.mode != Mode::Dnat {
            let help =
                "remove it: under `snat` replies return to their node, and under `dsr` to none";
            walker.error(item.key_span(), "only the mode `dnat` has `shared`", help);
            return None;
        }
        let shared = earlier.iter().filter(|it| it.shared.is_some());
        let count = shared.chain([service]).map(|it| it.backends.len()).sum();
        walker.within(item, count, MAX_BACKENDS, "backends of shared services");
    }

    let own: HashSet<_> = service.backends.iter().map(|it| it.address).collect();
    let rivals = earlier.iter().filter(|other| {
        other.protocol == service.protocol && (given.is_some() || other.shared.is_some())
    });
    let mut members = rivals.flat_map(|it| it.backends.iter().map(|one| (it.address, one.address)));
    if let Some((other, backend)) = members.find(|(_, backend)| own.contains(backend)) {
        walker.error(
            given.unwrap_or(place).span(),
            format!(
                "{backend} is a backend of {other} too, and a shared service's must be its alone"
            ),
            "have the backend listen on another port for each service",
        );
    }
    given.map(|_| Shared::default())
}
