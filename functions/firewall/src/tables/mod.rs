//! Compiles firewall rules into the tables that `firewall.c` searches.
//!
//! `functions/firewall/README.md` describes the structures and their bounds.

pub mod added;
mod cache;
mod exact;
mod forest;
mod hot;
mod lines;
mod lists;
mod perfect;
mod ranked;
mod tracking;
mod trial;

use twinpath_datapath::built_in::FIREWALL;
use twinpath_datapath::layout::{self, fw_settings};
use twinpath_datapath::{Array, Dataplane, FunctionInstance, trie};
use twinpath_rules::rule::{Action, Rule};

use added::Added;
use exact::Exact;
use hot::Offloading;
pub use hot::{HotRules, MAX_HOT_RULES, Small};
use ranked::Ranked;
pub use tracking::Tracking;

/// The most rules in a firewall. Any number of them may be exact 5-tuples.
pub const MAX_RULES: usize = twinpath_rules::load::MAX_RULES;
/// The most rules that name only a source prefix, and the most that name only a destination.
pub const MAX_PREFIX_RULES: usize = trie::MAX_PREFIXES;
/// The most rules of any other kind.
pub const MAX_RANGE_RULES: usize = 1_000_000;

const _: () = assert!(MAX_RULES << layout::FW_RANK_SHIFT <= trie::MAX_VALUE as usize);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{limit}\nhelp: {}", limit.help())]
    DoesNotFit {
        /// The first rule that did not fit.
        index: usize,
        limit: Limit,
    },
    /// A table could not be allocated.
    #[error(transparent)]
    Datapath(#[from] twinpath_datapath::Error),
}

/// A bound on a firewall's rules.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Limit {
    #[error("a firewall holds at most {MAX_RULES} rules")]
    Rules,
    #[error(
        "a firewall holds at most {MAX_PREFIX_RULES} source prefixes, and as many destinations"
    )]
    Prefixes,
    #[error("a firewall holds at most {MAX_RANGE_RULES} rules besides 5-tuples and bare prefixes")]
    Ranges,
    /// The number and size of the decision trees.
    #[error("the rules overlap in too many ways to be searched in bounded time")]
    Overlap,
}

impl Limit {
    /// What would work.
    pub fn help(self) -> &'static str {
        match self {
            Self::Rules | Self::Prefixes | Self::Ranges => {
                "merge neighbouring rules, or chain a second firewall for the rest"
            }
            Self::Overlap => {
                "use longer prefixes or narrower port ranges, or chain a second firewall for the rest"
            }
        }
    }
}

/// How many rules went into each structure.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// Exact 5-tuples.
    pub exact: usize,
    /// Rules that name only a source or only a destination prefix.
    pub prefixes: usize,
    /// The others.
    pub ranges: usize,
    /// The most trees that a packet may have to search for those.
    pub trees: usize,
}

/// A rule that has decided packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hit {
    /// Its place in the rules that were compiled.
    pub index: usize,
    pub rule: Rule,
    /// How many, in both engines.
    pub packets: u64,
}

/// Compiled rules, and their hit counters.
pub struct Firewall {
    instance: FunctionInstance,
    counts: Counts,
    exact: Exact,
    ranked: Ranked,
    offloading: Offloading,
    searched_bytes: usize,
    len: usize,
    established: bool,
    added: Added,
    /// What its instance has of the tables of connections and fragments, and of the added rules.
    shared_bytes: usize,
    tracking: Option<Tracking>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Family {
    V4,
    V6,
}

/// A rule, by its index, and the word that the tables give for it.
#[derive(Clone, Copy)]
struct Member {
    index: u32,
    verdict: u32,
}

impl Member {
    fn rule(self, rules: &[Rule]) -> &Rule {
        &rules[self.index as usize]
    }
}

/// The rules of each structure, in their order.
#[derive(Default)]
struct Members {
    exact4: Vec<Member>,
    exact6: Vec<Member>,
    sources: Vec<Member>,
    destinations: Vec<Member>,
    ranges: Vec<Member>,
    /// Only the first can match.
    established: Option<Member>,
    /// The indices of all but the exact rules.
    ranked: Vec<u32>,
}

impl Members {
    fn sort(rules: &[Rule]) -> Result<Self, Error> {
        if rules.len() > MAX_RULES {
            return Err(Error::DoesNotFit {
                index: MAX_RULES,
                limit: Limit::Rules,
            });
        }
        let mut all = Self::default();
        for (index, rule) in (0..).zip(rules) {
            let drops = if rule.action == Action::Drop {
                layout::FW_DROPS
            } else {
                0
            };
            let verdict = (all.ranked.len() as u32) << layout::FW_RANK_SHIFT | drops;
            if let Some(flow) = exact::flow(rule) {
                let members = if flow.src.is_ipv4() {
                    &mut all.exact4
                } else {
                    &mut all.exact6
                };
                members.push(Member { index, verdict });
                continue;
            }
            let verdict = verdict | layout::FW_RANKED;
            all.ranked.push(index);
            if rule.established {
                all.established.get_or_insert(Member { index, verdict });
                continue;
            }
            let (members, room, limit) = match (lists::prefix(rule), rule.from.net) {
                (Some(_), Some(_)) => (&mut all.sources, MAX_PREFIX_RULES, Limit::Prefixes),
                (Some(_), None) => (&mut all.destinations, MAX_PREFIX_RULES, Limit::Prefixes),
                (None, _) => (&mut all.ranges, MAX_RANGE_RULES, Limit::Ranges),
            };
            if members.len() == room {
                return Err(Error::DoesNotFit {
                    index: index as usize,
                    limit,
                });
            }
            members.push(Member { index, verdict });
        }
        Ok(all)
    }
}

/// The settings and the named arrays of an instance, as each structure adds its own.
struct Tables<'a> {
    dataplane: &'a Dataplane,
    settings: fw_settings,
    arrays: Vec<(&'static str, Array)>,
    /// Those that are not this firewall's alone.
    shared: Vec<(String, Array)>,
}

impl Tables<'_> {
    fn add<T: bytemuck::Pod>(&mut self, name: &'static str, elements: &[T]) -> Result<(), Error> {
        self.arrays.push((name, self.dataplane.array_of(elements)?));
        Ok(())
    }
}

/// Compiles `rules`, of which the first that matches a packet decides it.
pub fn compile(dataplane: &Dataplane, default: Action, rules: &[Rule]) -> Result<Firewall, Error> {
    compile_with(dataplane, default, rules, None)
}

/// Likewise. Without `tracking`, `allow established` matches nothing.
pub fn compile_with(
    dataplane: &Dataplane,
    default: Action,
    rules: &[Rule],
    tracking: Option<Tracking>,
) -> Result<Firewall, Error> {
    let none = Added::with_room(dataplane, 0)?;
    compile_behind(dataplane, default, rules, tracking, &none)
}

/// Likewise, for the packets that no rule of `added` matches.
pub fn compile_behind(
    dataplane: &Dataplane,
    default: Action,
    rules: &[Rule],
    tracking: Option<Tracking>,
    added: &Added,
) -> Result<Firewall, Error> {
    build(dataplane, default, rules, tracking, added, false)
}

fn build(
    dataplane: &Dataplane,
    default: Action,
    rules: &[Rule],
    tracking: Option<Tracking>,
    added: &Added,
    is_prefilter: bool,
) -> Result<Firewall, Error> {
    let members = Members::sort(rules)?;
    let mut tables = Tables {
        dataplane,
        settings: bytemuck::Zeroable::zeroed(),
        arrays: Vec::new(),
        shared: (added.arrays().into_iter())
            .chain(dataplane.fragment_arrays())
            .collect(),
    };

    // The trees come first, as only they can still refuse.
    let trees = forest::compile(&mut tables, rules, &members.ranges)?;
    let listed = lists::compile(&mut tables, rules, &members)?;
    let exact = Exact::compile(&mut tables, rules, &members.exact4, &members.exact6)?;
    let searched_bytes = tables.arrays.iter().map(|(_, array)| array.bytes()).sum();
    // A prefilter is there for floods.
    cache::compile(&mut tables, trees > 0 && !is_prefilter)?;
    let ranked = Ranked::compile(&mut tables, rules, &members.ranked, listed)?;
    let offloading = Offloading::new(&mut tables, rules)?;
    tracking::compile(&mut tables, tracking.as_ref(), members.established)?;

    let Tables {
        mut settings,
        arrays,
        shared,
        ..
    } = tables;
    let best = |members: &[Member]| members.first().map_or(layout::FW_NO_MATCH, |m| m.verdict);
    settings.best_source = best(&members.sources);
    settings.best_destination = best(&members.destinations);
    settings.best_tree = best(&members.ranges);
    settings.best_ranked = settings
        .best_source
        .min(settings.best_destination)
        .min(settings.best_tree);
    settings.default_drops = (default == Action::Drop).into();
    let otherwise = rules.iter().find(|it| it.matches_all());
    settings.drops_unreadable = (otherwise.map_or(default, |it| it.action) == Action::Drop).into();
    let drops_any = default == Action::Drop || rules.iter().any(|it| it.action == Action::Drop);
    settings.drops_any = drops_any.into();
    settings.is_prefilter = is_prefilter.into();

    let counts = Counts {
        exact: members.exact4.len() + members.exact6.len(),
        prefixes: members.sources.len() + members.destinations.len(),
        ranges: members.ranges.len(),
        trees,
    };
    let shared_bytes = shared.iter().map(|(_, array)| array.bytes()).sum();
    let own = arrays.into_iter().map(|(name, array)| (name.into(), array));
    let instance = FunctionInstance::new(dataplane, &FIREWALL, &settings, own.chain(shared))?;
    Ok(Firewall {
        instance,
        counts,
        exact,
        ranked,
        offloading,
        searched_bytes,
        len: rules.len(),
        established: members.established.is_some(),
        added: added.clone(),
        shared_bytes,
        tracking,
    })
}

impl Firewall {
    /// What goes into a chain.
    pub fn instance(&self) -> &FunctionInstance {
        &self.instance
    }

    /// The number of rules, with those that can never be the first to match.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the default decides every packet.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn counts(&self) -> Counts {
        self.counts
    }

    /// Whether one of its rules is `allow established`.
    pub fn allows_established(&self) -> bool {
        self.established
    }

    /// What it was compiled with.
    pub fn tracking(&self) -> Option<&Tracking> {
        self.tracking.as_ref()
    }

    /// The rules that come before its own.
    pub fn added(&self) -> &Added {
        &self.added
    }

    /// All the memory that it holds, but for the connections and the added rules.
    pub fn bytes(&self) -> usize {
        self.instance.bytes() - self.shared_bytes + self.ranked.private_bytes()
    }

    /// The part of it that lookups range over.
    pub fn searched_bytes(&self) -> usize {
        self.searched_bytes
    }

    /// The rules that have been hit, in no order. It reads every counter.
    pub fn hits(&self) -> impl Iterator<Item = Hit> {
        let offloaded = self.offloading.hits().clone();
        let hits = self.exact.hits().chain(self.ranked.hits());
        hits.map(move |hit| Hit {
            packets: hit.packets + offloaded.get(&hit.index).unwrap_or(&0),
            ..hit
        })
    }
}
