//! The time in which a configuration must be confirmed, and what takes its place if it is not.

use std::cell::OnceCell;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use tracing::warn;
use twinpath_core::config::{Config, Placement, Sources};
use twinpath_core::function::Functions;
use twinpath_core::loading;
use twinpath_core::manager::Previous;
use twinpath_core::status::{Then, Unconfirmed};
use twinpath_datapath::kernel::Deadline;
use twinpath_datapath::{Dataplane, now_ns};
use twinpath_host::store::{Format, Journal, Store};

/// A day.
pub const MAX_CONFIRM_SECONDS: u32 = 86_400;
const SECOND_NS: u64 = 1_000_000_000;
/// For how long past the deadline XDP leaves it to the process to act.
const GRACE_SECONDS: u64 = 5;
/// Likewise while it compiles, which for the most rules takes far less than this.
const BUSY_GRACE_SECONDS: u64 = 120;
/// The time to confirm, if the mark does not tell it.
const UNKNOWN_SECONDS: u32 = 300;
/// There while a configuration waits, so that the next process knows.
const MARK: Format = Format {
    file: "unconfirmed.json",
    version: 1,
};

/// Beside the mark of a reload: the files of the configuration that ran before it.
const PREVIOUS: Format = Format {
    file: "previous-config",
    version: 1,
};

#[derive(Serialize, Deserialize)]
struct Mark {
    seconds: u32,
}

/// A configuration that has run.
#[derive(Clone)]
pub(crate) struct Generation {
    /// With only its rebuilt sections.
    pub config: Config,
    /// All of them, as they were compiled.
    pub functions: Functions,
    /// By port, as the file and commands have set them.
    pub placements: Vec<Placement>,
}

#[derive(Clone)]
pub(crate) struct Pending {
    seconds: u32,
    deadline_ns: u64,
    /// None if nothing ran before.
    pub previous: Option<Generation>,
    /// An earlier process has left it.
    pub inherited: bool,
    /// After a rollback that failed: when to try again.
    retry_ns: Option<u64>,
}

/// A `reload --confirm` whose chains do not have the packets yet.
struct Staged {
    /// The wait of the configuration that does.
    earlier: Option<Pending>,
    running: Generation,
}

pub(crate) struct ConfirmedCommit {
    store: Store,
    pending: Option<Pending>,
    staged: Option<Staged>,
    /// How many configurations have been confirmed.
    pub confirmed: u64,
    /// The mark or the previous configuration may be stored.
    stored: bool,
    previous: Journal,
    /// Why it lacks the previous configuration.
    failure: Option<String>,
    deadline: OnceCell<Deadline>,
    /// The chains that are loaded meanwhile need nothing to fall back to.
    pub rolling_back: bool,
}

/// The configuration to start with: `config`, unless the last process has ended while a reload
/// waited. Then it is the one from before that reload.
pub(crate) fn to_start_with(config: Config, confirm: Option<u32>) -> Config {
    let store = Store::new(&config.dataplane.state_dir, &config.name);
    if confirm.is_some() || !store.has(MARK) || !store.has(PREVIOUS) {
        return config;
    }
    let restore = || {
        loading::load_copies(Sources::from_records(
            store.records(PREVIOUS)?.context("it is empty")?,
        )?)
    };
    let path = store.path(PREVIOUS);
    match restore() {
        Ok(previous) => {
            warn!(
                "the last reload was not confirmed, so the configuration from before it starts, \
                 from {}; `twinpath reload` reads the files, and `twinpath detach` has the next \
                 start do so",
                path.display()
            );
            previous
        }
        Err(cause) => {
            warn!("cannot roll back to {}: {cause:#}", path.display());
            config
        }
    }
}

impl ConfirmedCommit {
    /// That of a start. Its time runs from [`Self::wind`] on.
    pub fn load(store: &Store, config: &Config, confirm: Option<u32>) -> Self {
        let mark = store.load::<Mark>(MARK).inspect_err(|it| warn!("{it:#}"));
        let left = match mark {
            Ok(mark) => mark.map(|it| it.seconds),
            // A folder that cannot be entered says nothing of a wait.
            Err(_) => store.has(MARK).then_some(UNKNOWN_SECONDS),
        };
        let stored = left.is_some() || store.has(PREVIOUS);
        let left = left.filter(|_| !config.sources.restored);
        if left.is_some() && confirm.is_none() {
            warn!("the last process ended before its configuration was confirmed");
        }
        let pending = confirm.or(left).map(|seconds| Pending {
            seconds,
            deadline_ns: now_ns() + u64::from(seconds) * SECOND_NS,
            previous: None,
            inherited: confirm.is_none(),
            retry_ns: None,
        });
        Self {
            store: store.clone(),
            pending,
            staged: None,
            confirmed: 0,
            stored,
            previous: store.journal(PREVIOUS, None),
            failure: None,
            deadline: OnceCell::new(),
            rolling_back: false,
        }
    }

    pub fn pending(&self) -> Option<&Pending> {
        self.pending.as_ref()
    }

    pub fn previous(&self) -> Option<Previous<'_>> {
        let Generation {
            config, functions, ..
        } = self.pending()?.previous.as_ref()?;
        Some(Previous { config, functions })
    }

    /// Whether the change under way leaves what the chains fall back to as it is.
    pub fn keeps_fallbacks(&self) -> bool {
        self.staged.is_none() && !self.rolling_back
    }

    pub fn rolling_back_to(&self) -> Option<&Generation> {
        (self.pending()?.previous.as_ref()).filter(|_| self.rolling_back)
    }

    /// Gives the one before.
    pub fn replace(&mut self, pending: Option<Pending>) -> Option<Pending> {
        let had = self
            .pending
            .as_ref()
            .is_some_and(|it| it.previous.is_some());
        let previous = pending.as_ref().and_then(|it| it.previous.as_ref());
        if let Some(previous) = previous.filter(|_| !had || self.failure.is_some()) {
            self.store_previous(&previous.config.sources);
        }
        if let Some(Pending { seconds, .. }) = pending {
            if !self.store.save(MARK, &Mark { seconds }) {
                self.store.touch(MARK);
            }
        } else if self.stored {
            self.store.remove(MARK);
        }
        if previous.is_none() && self.stored {
            self.previous.clear();
            self.failure = None;
        }
        self.stored = pending.is_some();
        std::mem::replace(&mut self.pending, pending)
    }

    fn store_previous(&mut self, sources: &Sources) {
        self.failure = match sources.store(&mut self.previous) {
            Ok(true) => None,
            Ok(false) => Some("`twinpath status` says why".into()),
            Err(cause) => Some(cause.to_string()),
        };
    }

    /// A placement that is set by command outlasts a rollback.
    pub fn keep_placement(&mut self, port: usize, placement: Placement) {
        let staged = self
            .staged
            .as_mut()
            .map(|it| (it.earlier.as_mut(), &mut it.running));
        let (earlier, running) = staged.unzip();
        let waits = self.pending.iter_mut().chain(earlier.flatten());
        for previous in waits.filter_map(|it| it.previous.as_mut()).chain(running) {
            // It lacks the interfaces that have been added since.
            let had = previous.config.interfaces.get(port);
            if had.is_some_and(|it| !it.is_vacant()) {
                previous.placements[port] = placement;
            }
        }
    }

    /// Ends it for this process, and leaves it for the next.
    pub fn pass_on(&mut self) {
        (self.pending, self.stored) = (None, false);
    }

    /// Begins one for a reload. If one is under way, its previous generation stays.
    /// [`Self::commit`] or [`Self::withdraw`] must follow.
    pub fn begin(&mut self, seconds: u32, running: Generation) {
        let earlier = self.pending.as_ref();
        let earlier = self.replace(Some(Pending {
            seconds,
            deadline_ns: now_ns() + u64::from(seconds) * SECOND_NS,
            previous: earlier.map_or(Some(running.clone()), |it| it.previous.clone()),
            inherited: earlier.is_some_and(|it| it.inherited),
            retry_ns: None,
        }));
        self.staged = Some(Staged { earlier, running });
    }

    /// For when a change has the packets.
    pub fn commit(&mut self) {
        self.staged = None;
    }

    /// For when a reload has failed.
    pub fn withdraw(&mut self) {
        if let Some(staged) = self.staged.take() {
            self.replace(staged.earlier);
        }
    }

    /// Ends the wait of the configuration that has the packets. A staged one now falls back to that.
    /// Another wait `is_coming` if a `reload --confirm` is under way.
    pub fn confirm(&mut self, is_coming: bool) -> Result<()> {
        ensure!(
            !self.rolling_back,
            "it is too late: the configuration is being rolled back\n\
             help: `twinpath reload --confirm SECONDS` loads it again"
        );
        let waits = (self.staged.as_ref()).map_or(&self.pending, |it| &it.earlier);
        ensure!(
            waits.is_some() || !is_coming,
            "nothing waits to be confirmed yet, as the reload is still under way\n\
             help: confirm once `twinpath reload` has returned"
        );
        if let Some((staged, pending)) = self.staged.as_mut().zip(self.pending.as_mut()) {
            staged.earlier = None;
            (pending.previous, pending.inherited) = (Some(staged.running.clone()), false);
            let sources = staged.running.config.sources.clone();
            self.store_previous(&sources);
        } else {
            ensure!(
                self.replace(None).is_some(),
                "nothing waits to be confirmed\n\
                 help: if something did, it has been confirmed or rolled back, as the log says"
            );
        }
        self.confirmed += 1;
        Ok(())
    }

    /// Gives the configuration, which now holds, its whole time.
    pub fn wind(&mut self) {
        let pending = self.pending.clone().map(|it| Pending {
            deadline_ns: now_ns() + u64::from(it.seconds) * SECOND_NS,
            ..it
        });
        self.replace(pending);
    }

    pub fn is_due(&self) -> bool {
        let due = |it: &Pending| it.retry_ns.unwrap_or(it.deadline_ns) <= now_ns();
        self.pending.as_ref().is_some_and(due)
    }

    /// For a rollback that has failed. XDP falls back by itself, until one succeeds.
    pub fn retry_later(&mut self) {
        if let Some(pending) = &mut self.pending {
            pending.retry_ns = Some(now_ns() + GRACE_SECONDS * SECOND_NS);
        }
    }

    /// For the chains that are loaded while it lasts.
    pub fn deadline(&self, dataplane: &Dataplane) -> Result<&Deadline> {
        if let Some(deadline) = self.deadline.get() {
            return Ok(deadline);
        }
        let deadline = Deadline::new(dataplane)?;
        deadline.set(self.fallback_ns(true));
        Ok(self.deadline.get_or_init(|| deadline))
    }

    /// Tells XDP when to fall back, should the process die. If that is `busy`, it may be long in
    /// looking at the clock again.
    pub fn arm(&self, busy: bool) {
        self.deadline
            .get()
            .inspect(|it| it.set(self.fallback_ns(busy)));
    }

    fn fallback_ns(&self, busy: bool) -> Option<u64> {
        let pending = self.pending.as_ref()?;
        let grace = match (pending.retry_ns, busy) {
            (Some(_), _) => 0,
            (None, true) => BUSY_GRACE_SECONDS,
            (None, false) => GRACE_SECONDS,
        };
        Some(pending.deadline_ns.max(now_ns()) + grace * SECOND_NS)
    }

    /// What waits, and what the next process would get wrong.
    pub fn warnings(&self) -> Vec<String> {
        let unsaved = self.store.is_behind(MARK).then(|| {
            let harm = match self.pending {
                Some(_) => "the wait cannot be stored, so the next `run` may not keep to it",
                None => "the end of the wait cannot be stored, so the next `run` may wait again",
            };
            format!("{harm}; `twinpath status` says why")
        });
        // That of a staged reload is for its own caller to hear of.
        let waits = (self.status().filter(|_| self.staged.is_none())).map(|it| it.to_string());
        let uncopied = self.failure.as_ref().map(|cause| {
            format!("the configuration from before cannot be stored, so the next `run` could not roll back to it: {cause}")
        });
        waits.into_iter().chain(unsaved).chain(uncopied).collect()
    }

    pub fn status(&self) -> Option<Unconfirmed> {
        self.pending.as_ref().map(|it| Unconfirmed {
            seconds_left: it.deadline_ns.saturating_sub(now_ns()).div_ceil(SECOND_NS),
            then: match it.previous {
                Some(_) => Then::RollBack,
                None => Then::Detach,
            },
        })
    }
}

/// For once an instance has detached.
pub(crate) fn forget(store: &Store) {
    store.remove(MARK);
    store.journal(PREVIOUS, None).clear();
}
