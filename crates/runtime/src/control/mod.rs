//! The control socket: a Unix socket that takes one line of JSON, and answers with one.

mod client;
mod paths;
mod server;

use serde::{Deserialize, Serialize};

pub use self::client::Client;
pub(crate) use self::paths::Claim;
pub(crate) use self::server::{Inbox, Server};
use crate::activity::Activity;
use crate::backends::Which;
use crate::capture::{Feed, Wish};
use crate::config::Placement;
use crate::explain::{Explanation, Probe};
use crate::outside::{Action, Listing};
use crate::status::Status;
use crate::survey::Survey;
use crate::upf::{Page, Pick};

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "snake_case")]
pub(crate) enum Request {
    Status {
        /// How many of each firewall's rules to list.
        #[serde(default)]
        rules: usize,
    },
    Activity {
        milliseconds: u64,
        /// Of rules, and of backends.
        limit: usize,
    },
    SetPlacement {
        placement: Placement,
        /// All by default.
        #[serde(default)]
        interface: Option<String>,
    },
    Explain(Probe),
    Capture(Wish),
    Reload,
    Drain {
        backend: Which,
        on: bool,
    },
    Table {
        table: String,
        action: Action,
    },
    UpfSessions {
        pick: Pick,
        from: usize,
        limit: usize,
    },
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "reply", rename_all = "snake_case")]
pub(crate) enum Reply {
    Status(Box<Status>),
    Activity(Box<Activity>),
    UpfSessions(Page),
    Table(Listing),
    Explanation(Box<Explanation>),
    /// pcapng follows it.
    Capturing {
        #[serde(skip)]
        feed: Option<Box<Feed>>,
    },
    Done {
        warnings: Vec<String>,
    },
    Error {
        message: String,
    },
    /// From the control thread to the client's, which makes the reply of it.
    #[serde(skip)]
    Survey(Box<Survey>),
}

/// An instance's refusal, worded by it.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Refusal(String);
