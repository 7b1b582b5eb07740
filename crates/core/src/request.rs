//! The requests that a kind of function takes from the control socket.

use anyhow::Result;
use serde::de::DeserializeOwned;
use serde_json::Value;
use strum::VariantNames;

use crate::function::Functions;
use crate::manager::{Managers, Running};

/// The requests of one kind of function.
pub trait Request: Send {
    /// Whether it may be answered while the next configuration compiles. It may not if it changes
    /// the chains, or a table that is being copied.
    fn may_overtake(&self) -> bool {
        false
    }

    /// Whether it is answered then all the same once it has waited, and leaves the rest of its work
    /// for [afterwards](Daemon::afterwards).
    fn may_defer(&self) -> bool {
        false
    }

    /// Whether it walks a table, and so is for [`Self::read`].
    fn only_reads(&self) -> bool {
        false
    }

    /// Answers on the client's thread.
    fn read(&self, _: &Functions) -> Result<Value> {
        anyhow::bail!("this request is for the control thread")
    }

    /// Answers on the control thread, so it must be quick.
    fn answer(self: Box<Self>, daemon: &mut dyn Daemon) -> Result<Value>;
}

/// What a [`Request`] can have of the instance.
pub trait Daemon {
    fn running(&mut self) -> (&mut Managers, Running<'_>);

    /// Likewise, with a call that returns once no packet is in a chain that it entered before.
    fn running_with_wait(&mut self) -> (&mut Managers, Running<'_>, Box<dyn Fn() + '_>);

    /// Builds the rebuilt sections of these `names` again, and puts them to work. `done` is for the
    /// log. Gives [labelled](crate::control::labelled) warnings.
    fn apply_again(&mut self, names: &[String], done: &str) -> Result<Vec<String>>;

    /// Whether another change is under way, so that nothing can be applied.
    fn is_busy(&self) -> bool;

    /// Has `request` answered once that change is over. The log gets its error.
    fn afterwards(&mut self, request: Box<dyn Request>);

    /// Brings what the next process would find up to date.
    fn pin_state(&mut self);
}

/// What a kind takes from the control socket.
pub struct Requests {
    pub commands: &'static [&'static str],
    pub parse: fn(&str) -> serde_json::Result<Box<dyn Request>>,
}

impl Requests {
    /// `R` has a variant for each command.
    pub fn of<R: Request + DeserializeOwned + VariantNames + 'static>() -> Self {
        Self {
            commands: R::VARIANTS,
            parse: |line| Ok(Box::new(serde_json::from_str::<R>(line)?)),
        }
    }
}
