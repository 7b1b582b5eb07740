//! The control socket: a Unix socket that takes one line of JSON, and answers with one.

mod changes;
mod client;
mod listener;
mod paths;
mod server;
mod waiting;

use serde::{Deserialize, Serialize};

pub use self::client::Client;
pub(crate) use self::paths::Claim;
pub(crate) use self::server::{Inbox, Server};
use crate::activity::Activity;
use crate::backends::Which;
use crate::capture::{Feed, Wish};
use crate::changes::{Changed, Cursor, ListedBackend, RulesPage, Services, Ssh};
use crate::config::Placement;
use crate::explain::{Explanation, Probe};
use crate::plugin::{Action, Listing};
use crate::sessions::{self, Filter};
use crate::snapshot::Snapshot;
use crate::status::Status;
use crate::upf::{Page, Pick};

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "snake_case")]
pub(crate) enum Request {
    Status {
        /// How many of each firewall's rules to list.
        #[serde(default)]
        rules: usize,
    },
    Counters,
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
    Reload {
        /// It is rolled back unless `Confirm` comes within this time.
        confirm_seconds: Option<u32>,
        ssh: Option<Ssh>,
    },
    Confirm,
    AddRules {
        function: Option<String>,
        rules: Vec<String>,
        seconds: Option<u64>,
        ssh: Option<Ssh>,
    },
    RemoveRules {
        function: Option<String>,
        #[serde(default)]
        rules: Vec<String>,
        #[serde(default)]
        all: bool,
        ssh: Option<Ssh>,
    },
    ListRules {
        function: Option<String>,
        from: Option<Cursor>,
        limit: usize,
    },
    AddBackend {
        backend: Which,
        #[serde(flatten)]
        services: Services,
        weight: Option<u16>,
    },
    RemoveBackend {
        backend: Which,
        #[serde(flatten)]
        services: Services,
    },
    ListBackends,
    Sessions {
        #[serde(default)]
        filter: Filter,
        #[serde(default)]
        from: u64,
        limit: usize,
    },
    FlushSessions {
        filter: Filter,
    },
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
    DeleteUpfSession {
        pick: Pick,
    },
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "reply", rename_all = "snake_case")]
pub(crate) enum Reply {
    Status(Box<Status>),
    Activity(Box<Activity>),
    UpfSessions(Page),
    Sessions(sessions::Page),
    Flushed {
        sessions: usize,
    },
    Changed(Changed),
    Rules(RulesPage),
    Backends {
        backends: Vec<ListedBackend>,
    },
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
    Snapshot(Box<Snapshot>),
}

/// An instance's refusal, worded by it.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Refusal(String);
