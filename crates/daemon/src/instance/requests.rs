//! Answers the requests that need the control thread.

use anyhow::{Result, bail};
use twinpath_core::config::{Interface, Placement};
use twinpath_rules::diagnostic::quote;

use super::Instance;
use crate::control::{Call, Reply, Request};

impl Instance {
    pub(super) fn answer(&mut self, call: Call) -> Reply {
        let reply = match call {
            Call::Snapshot => Ok(Reply::Snapshot(Box::new(self.snapshot()))),
            Call::Functions => Ok(Reply::Functions(self.functions.clone())),
            Call::Own(request) => self.answer_own(request),
            Call::Function(request) => request.answer(self).map(Reply::Function),
        };
        reply.unwrap_or_else(Reply::from)
    }

    fn answer_own(&mut self, request: Request) -> Result<Reply> {
        let done = |warnings| Reply::Done { warnings };
        Ok(match request {
            Request::SetPlacement {
                placement,
                interface,
            } => {
                self.set_placement(placement, interface.as_deref())?;
                done(Vec::new())
            }
            Request::Reload {
                confirm_seconds,
                ssh,
            } => done(self.reload_for(ssh, confirm_seconds)?),
            Request::Confirm => done(self.confirm()?),
            Request::Capture(wish) => Reply::Capturing {
                feed: Box::new(self.start_capture(&wish)?),
            },
            Request::Explain(probe) => Reply::Explanation(Box::new(self.explain(&probe)?)),
            other => bail!("{other:?} is for the client's thread"),
        })
    }

    fn set_placement(&mut self, placement: Placement, only: Option<&str>) -> Result<()> {
        let names = self.interfaces().map(|(_, it)| it.name.as_str());
        if let Some(only) = only.filter(|only| names.clone().all(|name| name != *only)) {
            let known: Vec<_> = names.map(quote).collect();
            bail!(
                "the instance has no interface {}\nhelp: it has {}",
                quote(only),
                known.join(", ")
            );
        }
        drop(names);
        let is_named = |it: &Interface| !it.is_vacant() && only.is_none_or(|only| only == it.name);
        let named = Vec::from_iter(self.config.interfaces.iter().map(is_named));
        let placements: Vec<_> = (named.iter().zip(&self.ports))
            .map(|(&named, port)| if named { placement } else { port.placement })
            .collect();
        // It has overtaken a change of the devices.
        if self.following.due.close_sockets {
            self.close_sockets()?;
        }
        self.prepare_placements(&placements)?;
        for port in (0..named.len()).filter(|&port| named[port]) {
            self.confirmed_commit.keep_placement(port, placement);
        }
        self.place(&placements)
    }
}
