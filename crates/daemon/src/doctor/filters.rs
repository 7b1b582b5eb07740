//! The checks of what would make Linux forward in twinpath's place.

use twinpath_host::Link;
use twinpath_host::filters::{Crossing, FAMILIES, HostFilters, Kind, Listing, Summary};

use super::Level::{Note, Unknown, Warning};
use super::{Seen, ok};

/// `privileged` is whether this process could read what an instance can.
pub(super) fn of_interface(host: &HostFilters, link: &Link, privileged: bool) -> Seen {
    let mut listing = Listing::default();
    let crossing = Crossing {
        devices: vec![link],
        name: &link.name,
        arriving: FAMILIES.into(),
        leaving: FAMILIES.into(),
        // That has checks of its own.
        routed: Vec::new(),
        tunnels: false,
    };
    listing.add_filters(host, &crossing, false);
    let filters = listing.finish();
    let found = Vec::from_iter(Summary::all(&filters).map(|it| match it.kind() {
        Kind::Unreadable => it.names(),
        kind => format!("{} ({})", kind.subject(), it.names()),
    }));
    let found = found.join(", and ");
    match filters.first() {
        None => ok("no netfilter rule, shaper or tc filter is in a forwarded packet's way"),
        Some(it) if it.kind == Kind::Unreadable && !privileged => {
            Unknown.with(found, "run this with sudo")
        }
        Some(it) => Warning.with(
            format!(
                "under the default of `host_filters`, Linux would forward in twinpath's place, \
                 which is slower: {found}"
            ),
            &it.help,
        ),
    }
}

pub(super) fn ipsec(host: &HostFilters, privileged: bool) -> Seen {
    if !privileged {
        return Unknown.with(
            "to read the policies takes CAP_NET_ADMIN",
            "run this with sudo",
        );
    }
    let mut listing = Listing::default();
    listing.add_policies(host.policies().iter(), "");
    let policies = listing.finish();
    let Some(summary) = Summary::all(&policies).next() else {
        return ok("no policy");
    };
    let names = summary.names();
    Note.with(
        format!("Linux would forward what these policies cover: {names}"),
        summary.help(),
    )
}
