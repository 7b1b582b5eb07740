//! The requests that change backends, and list them.

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use twinpath_core::control::{done, labelled, reply};
use twinpath_core::function::Sections;
use twinpath_core::manager::Running;
use twinpath_core::request::{self, Daemon};

use crate::backends::Which;
use crate::edits::{Edits, ListedBackend, Services};
use crate::manager::Balancers;
use crate::tables::Balancer;

#[derive(Debug, Serialize, Deserialize, strum::VariantNames)]
#[serde(tag = "command", rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Request {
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
    ListBackends {
        backend: Option<Which>,
    },
    Drain {
        backend: Which,
        on: bool,
    },
}

/// The reply to [`Request::ListBackends`].
#[derive(Serialize, Deserialize)]
pub struct Listing {
    pub backends: Vec<ListedBackend>,
}

fn balancers(daemon: &mut dyn Daemon) -> Result<(&mut Balancers, Running<'_>)> {
    let (managers, now) = daemon.running();
    Ok((managers.get().context("it has not started")?, now))
}

impl request::Request for Request {
    fn may_overtake(&self) -> bool {
        matches!(self, Self::Drain { .. } | Self::ListBackends { .. })
    }

    fn may_defer(&self) -> bool {
        matches!(self, Self::AddBackend { .. } | Self::RemoveBackend { .. })
    }

    fn answer(self: Box<Self>, daemon: &mut dyn Daemon) -> Result<Value> {
        match *self {
            Self::AddBackend {
                backend,
                services,
                weight,
            } => done(edit(daemon, |it, file| {
                it.add(file, backend, &services, weight)
            })?),
            Self::RemoveBackend { backend, services } => done(edit(daemon, |it, file| {
                it.remove(file, backend, &services)
            })?),
            Self::ListBackends { backend } => {
                let (own, now) = balancers(daemon)?;
                let edits = own.running_edits.as_ref().unwrap_or(&own.edits);
                let backends = edits.list(&now.config.functions, backend).collect();
                reply("backends", Listing { backends })
            }
            Self::Drain { backend, on } => {
                let (own, now) = balancers(daemon)?;
                let warnings = own.backends.drain(now.functions, backend, on)?;
                daemon.pin_state();
                done(warnings)
            }
        }
    }
}

/// Changes the backends, and gives warnings.
fn edit(
    daemon: &mut dyn Daemon,
    change: impl Fn(&mut Edits, &Sections) -> Result<Vec<String>>,
) -> Result<Vec<String>> {
    let is_busy = daemon.is_busy();
    let (own, now) = balancers(daemon)?;
    let mut edits = own.edits.clone();
    let mut warnings = change(&mut edits, &now.config.functions)?;
    if !edits.differ(&own.edits) {
        return Ok(labelled(warnings));
    }
    let before = std::mem::replace(&mut own.edits, edits);
    let mut applied = Vec::new();
    if is_busy {
        // It holds even if the edit that is under way fails.
        (own.running_edits.iter_mut()).for_each(|it| _ = change(it, &now.config.functions));
        own.backends.hold_back(&now, &own.edits);
        daemon.afterwards(Box::new(ApplyEdits));
        warnings.push(
            "another change is under way; an added backend gets flows only after it, but a \
             removed one is out from now on"
                .into(),
        );
    } else {
        applied = apply(daemon, before)?;
    }
    warnings.extend(balancers(daemon)?.0.edits.save());
    Ok([labelled(warnings), applied].concat())
}

/// Puts the configuration that runs to work again. After an error the edits are as `before`.
fn apply(daemon: &mut dyn Daemon, before: Edits) -> Result<Vec<String>> {
    let (own, now) = balancers(daemon)?;
    own.running_edits = Some(before);
    let names = now.functions.of::<Balancer>().map(|(name, _)| name.clone());
    let names = Vec::from_iter(names);
    let applied = daemon.apply_again(&names, "the backends have changed");
    let (own, now) = balancers(daemon)?;
    if let Some(before) = own.running_edits.take().filter(|_| applied.is_err()) {
        own.edits = before;
    }
    if own.backends.holds_some_back() {
        own.backends.hold_back(&now, &own.edits);
    }
    applied
}

/// For edits that were made amid another change.
struct ApplyEdits;

impl request::Request for ApplyEdits {
    fn answer(self: Box<Self>, daemon: &mut dyn Daemon) -> Result<Value> {
        let edits = balancers(daemon)?.0.edits.clone();
        done(apply(daemon, edits)?)
    }
}
