//! The daemon's end of the control socket, and its own requests. The functions add theirs.

mod listener;
mod server;

use serde::{Deserialize, Serialize};
use twinpath_core::config::Placement;
use twinpath_core::control::Ssh;
use twinpath_core::function::Functions;
use twinpath_core::request;
use twinpath_core::status::Status;

pub(crate) use self::server::{Inbox, Server};
use crate::activity::Activity;
use crate::capture::{Feed, Wish};
use crate::explain::{Explanation, Probe};
use crate::sessions::{self, Filter};
use crate::snapshot::Snapshot;

#[derive(Debug, Serialize, Deserialize, strum::VariantNames)]
#[serde(tag = "command", rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Request {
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
}

/// What the control thread is asked.
pub(crate) enum Call {
    Snapshot,
    Functions,
    Own(Request),
    Function(Box<dyn request::Request>),
}

#[derive(Debug, Serialize)]
#[serde(tag = "reply", rename_all = "snake_case")]
pub(crate) enum Reply {
    Status(Box<Status>),
    Activity(Box<Activity>),
    Sessions(sessions::Page),
    Flushed {
        sessions: usize,
    },
    Explanation(Box<Explanation>),
    /// pcapng follows it.
    Capturing {
        #[serde(skip)]
        feed: Box<Feed>,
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
    /// Likewise.
    #[serde(skip)]
    Functions(Functions),
    #[serde(untagged)]
    Function(serde_json::Value),
}

impl From<anyhow::Error> for Reply {
    fn from(cause: anyhow::Error) -> Self {
        Self::Error {
            message: twinpath_core::error_text(&cause),
        }
    }
}
