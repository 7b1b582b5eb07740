//! The requests that list sessions, and delete one.

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use twinpath_core::control::reply;
use twinpath_core::request::{self, Daemon};

use crate::running::{Pick, Upf};

#[derive(Debug, Serialize, Deserialize, strum::VariantNames)]
#[serde(tag = "command", rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Request {
    UpfSessions {
        pick: Pick,
        from: usize,
        limit: usize,
    },
    DeleteUpfSession {
        pick: Pick,
    },
}

impl request::Request for Request {
    fn may_overtake(&self) -> bool {
        true
    }

    fn answer(self: Box<Self>, daemon: &mut dyn Daemon) -> Result<Value> {
        let upf = daemon.running().0.get::<Upf>();
        let upf = upf.context("the instance has no UPF\nhelp: name another with `--name`")?;
        let page = match *self {
            Self::UpfSessions { pick, from, limit } => upf.sessions(pick, from, limit),
            Self::DeleteUpfSession { pick } => upf.delete_session(pick)?,
        };
        reply("upf_sessions", page)
    }
}
