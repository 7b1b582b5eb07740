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

/// Puts the configuration that runs to work again, with the backends as `change` leaves them.
fn edit(
    daemon: &mut dyn Daemon,
    change: impl FnOnce(&mut Edits, &Sections) -> Result<Vec<String>>,
) -> Result<Vec<String>> {
    let (own, now) = balancers(daemon)?;
    let mut edits = own.edits.clone();
    let mut warnings = labelled(change(&mut edits, &now.config.functions)?);
    if !edits.differ(&own.edits) {
        return Ok(warnings);
    }
    own.running_edits = Some(std::mem::replace(&mut own.edits, edits));
    let names = now.functions.of::<Balancer>().map(|(name, _)| name.clone());
    let names = Vec::from_iter(names);
    let applied = daemon.apply_again(&names, "the backends have changed");
    let (own, _) = balancers(daemon)?;
    if let Some(before) = own.running_edits.take().filter(|_| applied.is_err()) {
        own.edits = before;
    } else {
        warnings.extend(labelled(Vec::from_iter(own.edits.save())));
    }
    Ok([warnings, applied?].concat())
}
