//! What a kind keeps in a running instance, beside its functions. The control thread calls it.

use std::any::Any;
use std::os::fd::BorrowedFd;

use anyhow::Result;
use twinpath_datapath::{Dataplane, PinnedState};
use twinpath_host::Settings;
use twinpath_host::store::Store;

use crate::config::Config;
use crate::control::Ssh;
use crate::function::{AsAny, Functions};
use crate::host::Host;

pub struct Start<'a> {
    pub dataplane: &'a Dataplane,
    pub store: &'a Store,
    pub config: &'a Config,
    /// No interface has its device yet.
    pub host: &'a Host<'a>,
    /// A worker's CPU slot that no worker has, if the kind [needs one](crate::kind::Kind::needs_cpu_slot).
    pub cpu_slot: usize,
}

/// The instance, as it runs now. During the start it has no functions yet.
pub struct Running<'a> {
    pub dataplane: &'a Dataplane,
    /// With only [the rebuilt sections](Config::rebuilt), as the file has them.
    pub config: &'a Config,
    pub functions: &'a Functions,
    pub host: Host<'a>,
    pub previous: Option<Previous<'a>>,
}

/// What ran before a reload that waits to be confirmed. XDP goes back to it if the process dies.
#[derive(Clone, Copy)]
pub struct Previous<'a> {
    pub config: &'a Config,
    pub functions: &'a Functions,
}

/// A configuration that is about to be compiled.
pub struct Next {
    pub config: Config,
    /// The functions that stay or that managers have built, whose sections are not built.
    pub built: Functions,
    pub warnings: Vec<String>,
}

/// A TUN device, through which Linux brings packets to a function.
pub struct SlowPath {
    pub ifindex: u32,
    /// The IPsec policy for which all of the function's packets go that way.
    pub yields_to: Option<String>,
}

/// A start or a change of the configuration calls [`prepare`](Self::prepare), [`arm`](Self::arm),
/// [`swap`](Self::swap), [`committed`](Self::committed) and [`reconcile`](Self::reconcile). If one
/// of the first three fails, it calls [`withdraw`](Self::withdraw). A start just ends.
///
/// A `Vec<String>` is of warnings, unless it says otherwise.
#[allow(unused_variables)]
pub trait Manager: AsAny {
    /// May edit or build its sections. No packet may notice.
    fn prepare(&mut self, now: &Running, next: &mut Next) -> Result<()> {
        Ok(())
    }

    /// Gives the `next` functions its state, or what a predecessor has [pinned](Self::pin), just
    /// before they meet packets.
    fn arm(&mut self, now: &Running, next: &Functions) -> Result<()> {
        Ok(())
    }

    /// Calls `swap`, which puts the next chains to work. On an error it has changed nothing.
    fn swap(&mut self, swap: &mut dyn FnMut() -> Result<()>) -> Result<Vec<String>> {
        swap().map(|()| Vec::new())
    }

    fn withdraw(&mut self, now: &Running) -> Result<()> {
        Ok(())
    }

    /// The new functions have all packets.
    fn committed(&mut self, now: &Running) {}

    /// What else must follow them. It is tried again each second until it succeeds.
    fn reconcile(&mut self, now: &Running) -> Result<()> {
        Ok(())
    }

    /// After a start, a reload or a confirmation. Unless it `is_confirmed`, a rollback may follow.
    fn settle(&mut self, now: &Running, is_confirmed: bool) -> Vec<String> {
        Vec::new()
    }

    /// Whether the functions cut off the host, or the `caller` who has put them to work.
    fn lockouts(&mut self, now: &Running, caller: Option<Ssh>) -> Vec<String> {
        Vec::new()
    }

    /// Changes what it may on the host, and warns of what it may not.
    fn set_up_host(&mut self, now: &Running, settings: &mut Settings) -> Vec<String> {
        Vec::new()
    }

    /// After a change of the devices. Gives the functions that are to replace those of their names.
    fn refit(&mut self, now: &Running) -> Result<Functions> {
        Ok(Functions::default())
    }

    /// A new egress stage has the packets of both engines.
    fn follow_egress(&mut self) {}

    /// After any change of the host, once the devices have been followed.
    fn follow_host(&mut self, now: &Running) {}

    /// For once a second. True asks for a look at the host. After an error the instance ends.
    fn tick(&mut self, now: &Running) -> Result<bool> {
        Ok(false)
    }

    /// Readable when [`Self::wake`] has work.
    fn fd(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// It is called even while the next configuration compiles, and also without cause.
    fn wake(&mut self, functions: &Functions) {}

    /// Adds its part to what the next process is to find.
    fn pin(&self, functions: &Functions, pinned: &mut PinnedState) {}

    /// For a stop that leaves nothing, before [`Kind::forget`](crate::kind::Kind::forget).
    fn detach(&mut self) {}

    /// Why the instance is not ready.
    fn faults(&self) -> Vec<String> {
        Vec::new()
    }

    /// A quick copy of its state, for [`Stats::live`](crate::stats::Stats::live).
    fn snapshot(&self) -> Option<Box<dyn Any + Send>> {
        None
    }

    fn slow_path(&self) -> Option<SlowPath> {
        None
    }
}

pub struct Managers(pub Vec<Box<dyn Manager>>);

impl Managers {
    pub fn get<T: Manager>(&mut self) -> Option<&mut T> {
        (self.0.iter_mut()).find_map(|it| (**it).as_any_mut().downcast_mut())
    }

    pub fn iter(&self) -> impl Iterator<Item = &dyn Manager> {
        self.0.iter().map(|it| &**it)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut dyn Manager> {
        self.0.iter_mut().map(|it| &mut **it)
    }

    /// Calls `swap` within each one's [`Manager::swap`].
    pub fn swap(&mut self, swap: &mut dyn FnMut() -> Result<()>) -> Result<Vec<String>> {
        fn nested(
            all: &mut [Box<dyn Manager>],
            swap: &mut dyn FnMut() -> Result<()>,
        ) -> Result<Vec<String>> {
            let Some((first, rest)) = all.split_first_mut() else {
                return swap().map(|()| Vec::new());
            };
            let mut inner = Vec::new();
            let own = first.swap(&mut || nested(rest, swap).map(|warnings| inner = warnings))?;
            Ok([own, inner].concat())
        }
        nested(&mut self.0, swap)
    }
}
