//! The control socket: a Unix socket that takes one line of JSON, and answers with one.
//!
//! A request has its name in `command`, and a reply in `reply`.

mod caller;
mod client;
mod paths;
mod waiting;

use anyhow::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use strum::VariantNames;

pub use self::caller::Ssh;
pub use self::client::Client;
pub use self::paths::Claim;
use crate::function::{Functions, Managers, Running};

/// The requests of one kind of function.
pub trait Request: Send {
    /// Whether it may be answered while the next configuration compiles. It may not if it changes
    /// the chains, or a table that is being copied.
    fn may_overtake(&self) -> bool {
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

    /// Builds the rebuilt sections again, and puts them to work. `done` is for the log. Gives
    /// [labelled] warnings.
    fn apply_again(&mut self, done: &str) -> Result<Vec<String>>;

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

/// A reply with the fields of `body`.
pub fn reply(name: &str, body: impl Serialize) -> Result<Value> {
    let mut reply = serde_json::to_value(body)?;
    reply["reply"] = name.into();
    Ok(reply)
}

/// The reply that [`Client::order`] expects.
pub fn done(warnings: Vec<String>) -> Result<Value> {
    reply("done", json!({"warnings": warnings}))
}

/// As a reply has them.
pub fn labelled(warnings: Vec<String>) -> Vec<String> {
    (warnings.into_iter().map(|text| format!("warning: {text}"))).collect()
}

/// The warning for a change that a file of the instance's state lacks.
pub const NOT_STORED: &str =
    "this holds, but cannot be stored, so a restart would undo it; `twinpath status` says why";

/// An instance's refusal, worded by it.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Refusal(String);
