//! A function's table of connections, as `twinpath sessions` and the watch for pressure see it.

use std::collections::HashMap;
use std::hash::Hash;
use std::net::SocketAddr;

use twinpath_datapath::{Entry, Flow, Table};
use twinpath_rules::rule::Protocol;

use crate::status::Resource;

/// The most sessions by which shares are estimated.
const SAMPLE: usize = 1 << 14;
/// A client or service with a smaller share is not named.
const NOTABLE_PERCENT: usize = 5;

#[allow(unused_variables)]
pub trait Sessions {
    fn table(&self) -> &Table;

    /// The name of the table, if several functions share it. Otherwise it has its function's.
    fn shared_as(&self) -> Option<&'static str> {
        None
    }

    /// What can run out, each with the counters of the flows that it has evicted or refused.
    fn resources(&self) -> &'static [(Resource, &'static [&'static str])];

    /// The entries that have given way in a full table, which no counter has.
    fn evicted(&self) -> u64 {
        self.table().evicted()
    }

    /// Who holds most of a resource, in words. `None` if nobody holds any of it.
    fn culprits(&self, resource: Resource, now: u32) -> Option<String> {
        shares(&sample(self.table(), now, |_| true))
    }

    /// Where a session's packets go, if they are wrapped and no reply is ever seen.
    fn tunnel_of(&self, entry: &Entry) -> Option<SocketAddr> {
        None
    }

    /// Ends these, and counts them.
    fn end(&self, entries: &mut dyn Iterator<Item = Entry>, now: u32) -> usize {
        entries.filter(|entry| self.table().remove(entry)).count()
    }
}

/// An even sample of the flows that are `wanted`.
pub fn sample(table: &Table, now: u32, wanted: impl Fn(&Entry) -> bool) -> Vec<Flow> {
    let flows = table.entries(now).filter(wanted);
    fastrand::choose_multiple(flows.map(|it| it.key().into()), SAMPLE)
}

pub fn commonest<T: Eq + Hash>(all: impl Iterator<Item = T>) -> Option<(T, usize)> {
    let mut counts = HashMap::new();
    all.for_each(|it| *counts.entry(it).or_default() += 1);
    counts.into_iter().max_by_key(|it| it.1)
}

/// The client and the service with the most of `flows`, the larger share first.
pub fn shares(flows: &[Flow]) -> Option<String> {
    let (client, from) = commonest(flows.iter().map(|it| it.src.ip()))?;
    let mut shares = vec![(from, format!("from {client}"))];
    // A mapping has no destination.
    let served = flows.iter().filter(|it| !it.dst.ip().is_unspecified());
    if let Some(((protocol, service), to)) = commonest(served.map(|it| (it.protocol, it.dst))) {
        shares.push((to, format!("to {} {service}", Protocol::Number(protocol))));
    }
    shares.sort_by_key(|(count, _)| std::cmp::Reverse(*count));
    let notable = shares.into_iter().filter_map(|(count, who)| {
        let percent = count * 100 / flows.len();
        (percent >= NOTABLE_PERCENT).then(|| format!("{who} ({percent}%)"))
    });
    Some(match Vec::from_iter(notable).join(" and ") {
        none if none.is_empty() => "many clients' flows to many services".into(),
        some => format!("flows {some}"),
    })
}
