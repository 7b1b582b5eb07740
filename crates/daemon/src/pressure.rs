//! Notices a table, a pool of ports or a cap that evicts or refuses flows, and logs once who fills it.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use tracing::{info, warn};
use twinpath_core::function::Functions;
use twinpath_core::status::{Pressure, Resource};
use twinpath_datapath::{Dataplane, now_ns, seconds};

/// Pressure is over once no flow has been evicted or refused for this long.
const CALM: Duration = Duration::from_secs(60);

/// A table's name, and what it can run out of.
type Key = (String, Resource);

/// Each resource of `functions`, with the flows that it has evicted or refused so far.
fn losses(dataplane: &Dataplane, functions: &Functions) -> BTreeMap<Key, u64> {
    let mut losses = BTreeMap::new();
    for (name, function, sessions) in functions.sessions() {
        let ports = 0..dataplane.port_count() as u16;
        let counters = Vec::from_iter(ports.flat_map(|port| function.instance.counters(port)));
        for &(resource, names) in sessions.resources() {
            let evicted = if resource == Resource::Table {
                sessions.evicted()
            } else {
                0
            };
            let counted = counters.iter().filter(|it| names.contains(&it.name));
            *losses.entry((name.into(), resource)).or_insert(evicted) +=
                counted.map(|it| it.value).sum::<u64>();
        }
    }
    losses
}

/// All that can come under pressure.
pub(crate) fn resources(functions: &Functions) -> std::collections::BTreeSet<Key> {
    let each = functions.sessions().flat_map(|(name, _, sessions)| {
        (sessions.resources().iter()).map(move |&(resource, _)| (name.into(), resource))
    });
    each.collect()
}

struct Episode {
    last_loss: Instant,
    filled_by: Arc<OnceLock<String>>,
}

/// It reads only counters. A thread of its own walks a table, once for each time of pressure.
#[derive(Default)]
pub(crate) struct PressureWatch {
    losses: BTreeMap<Key, u64>,
    episodes: BTreeMap<Key, Episode>,
}

impl PressureWatch {
    /// What a predecessor has lost is no news.
    pub fn new(dataplane: &Dataplane, functions: &Functions) -> Self {
        Self {
            losses: losses(dataplane, functions),
            episodes: BTreeMap::new(),
        }
    }

    pub fn tick(&mut self, dataplane: &Dataplane, functions: &Functions) {
        let before = std::mem::replace(&mut self.losses, losses(dataplane, functions));
        for (key, count) in &self.losses {
            if count > before.get(key).unwrap_or(&0) {
                let episode = self.episodes.entry(key.clone());
                let episode = episode.or_insert_with(|| begin(key.clone(), functions.clone()));
                episode.last_loss = Instant::now();
            }
        }
        self.episodes.retain(|key @ (name, resource), episode| {
            let is_over = episode.last_loss.elapsed() >= CALM;
            if is_over {
                info!("the pressure on the {resource} of `{name}` is over");
            }
            !is_over && self.losses.contains_key(key)
        });
    }

    pub fn status(&self) -> Vec<Pressure> {
        let pressure = |((function, resource), episode): (&Key, &Episode)| Pressure {
            function: function.clone(),
            resource: *resource,
            filled_by: episode.filled_by.get().cloned(),
        };
        self.episodes.iter().map(pressure).collect()
    }
}

fn begin((function, resource): Key, functions: Functions) -> Episode {
    let filled_by = Arc::new(OnceLock::new());
    let mut pressure = Pressure {
        function,
        resource,
        filled_by: None,
    };
    let (found, plain) = (filled_by.clone(), pressure.to_string());
    let count = move || {
        pressure.filled_by = culprits(&functions, &pressure.function, resource);
        warn!("{pressure}");
        pressure.filled_by.map(|who| found.set(who));
    };
    if let Err(cause) = thread::Builder::new().name("pressure".into()).spawn(count) {
        warn!("{plain}; cannot count who fills it: {cause}");
    }
    Episode {
        last_loss: Instant::now(),
        filled_by,
    }
}

/// None if nobody holds any of it.
fn culprits(functions: &Functions, name: &str, resource: Resource) -> Option<String> {
    let (_, _, sessions) = functions.sessions().find(|(other, ..)| *other == name)?;
    sessions.culprits(resource, seconds(now_ns()))
}
