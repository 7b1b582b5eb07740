//! Linux's local, main and default tables, flattened into one on which a plain
//! longest-prefix match gives the answer that Linux gives a forwarded packet.

mod entry;
mod rib;

use std::iter::successors;
use std::sync::Arc;

use immutable_chunkmap::map::Map;
use immutable_chunkmap::set::Set;
use ipnet::IpNet;

pub(crate) use self::entry::Notice;
use self::entry::{Rivals, Table};
pub(crate) use self::rib::{Dumped, Rib};
use crate::nexthops::NextHop;

/// How many prefixes a change copies, while a clone shares them.
const CHUNK: usize = 64;

/// What becomes of packets for a prefix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route<'a> {
    /// The destinations, with no host bits set.
    pub prefix: IpNet,
    pub target: &'a Target,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    /// To this host: a local, broadcast or anycast address.
    Local,
    /// Only Linux can tell or do it: rejecting routes, multicast, link-local
    /// addresses, tunnels, and routes that depend on the TOS or the source.
    Linux,
    /// Out by one of these, of which there is at least one.
    Via(Vec<NextHop>),
}

impl Target {
    pub fn hops(&self) -> &[NextHop] {
        match self {
            Self::Via(hops) => hops,
            _ => &[],
        }
    }
}

/// The table at one time. Where no route matches, Linux has none. A clone costs next to nothing.
///
/// All lists are sorted, so that a prefix comes right before those that it contains.
#[derive(Clone, Default)]
pub struct Routes {
    all: Map<IpNet, Arc<Rivals>, CHUNK>,
    /// Those that lead to this host.
    local: Set<IpNet, CHUNK>,
}

impl Routes {
    /// How many prefixes Linux has routes for, with dead and hidden ones.
    pub fn count(&self) -> usize {
        self.all.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = Route<'_>> {
        flatten(self.all.into_iter())
    }

    /// The routes that hold all of `prefix`, and then those within it.
    pub fn overlapping(&self, prefix: IpNet) -> impl Iterator<Item = Route<'_>> {
        let prefix = prefix.trunc();
        let within = self.all.range(prefix..);
        let within = within.take_while(move |(it, _)| prefix.contains(*it));
        flatten(self.holding(prefix.supernet()).chain(within))
    }

    /// The longest route that holds all of `prefix`.
    pub fn route_to(&self, prefix: IpNet) -> Option<Route<'_>> {
        flatten(self.holding(Some(prefix.trunc()))).last()
    }

    /// The prefixes that lead to this host.
    pub fn local(&self) -> impl Iterator<Item = IpNet> {
        let is_local = |it: &IpNet| self.route_to(*it).map(|it| it.target) == Some(&Target::Local);
        self.local.into_iter().copied().filter(is_local)
    }

    /// Whether `prefix` itself has a route to this host, though it may be hidden.
    pub fn may_be_local(&self, prefix: IpNet) -> bool {
        self.local.contains(&prefix)
    }

    fn holding(&self, prefix: Option<IpNet>) -> impl Iterator<Item = (&IpNet, &Arc<Rivals>)> {
        let known = successors(prefix, IpNet::supernet).filter_map(|it| self.all.get_full(&it));
        Vec::from_iter(known).into_iter().rev()
    }
}

/// Takes out what an earlier table hides.
fn flatten<'a>(
    sorted: impl Iterator<Item = (&'a IpNet, &'a Arc<Rivals>)>,
) -> impl Iterator<Item = Route<'a>> {
    let mut enclosing: Vec<(IpNet, Table)> = Vec::new();
    sorted.filter_map(move |(&prefix, rivals)| {
        let (table, target) = rivals.chosen()?;
        while (enclosing.last()).is_some_and(|(outer, _)| !outer.contains(&prefix)) {
            enclosing.pop();
        }
        match (enclosing.last(), table, prefix) {
            // IPv4 keeps these two tables in one trie, where the longer prefix
            // wins, until the rules are first touched. From then on the local
            // table wins, and nothing shows which is the case.
            (Some((_, Table::Local)), Table::Main, IpNet::V4(_)) => Some(Route {
                prefix,
                target: &Target::Linux,
            }),
            // A match in an earlier table ends the search, however short it is.
            (Some(&(_, outer)), ..) if outer < table => None,
            _ => {
                enclosing.push((prefix, table));
                Some(Route { prefix, target })
            }
        }
    })
}
