//! The control socket: a Unix socket that takes one line of JSON, and answers with one.
//!
//! A request has its name in `command`, and a reply in `reply`.

mod caller;
mod client;
mod paths;
mod waiting;

use anyhow::Result;
use serde::Serialize;
use serde_json::{Value, json};

pub use self::caller::Ssh;
pub use self::client::Client;
pub use self::paths::Claim;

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
