//! The NATs in a running instance.

use anyhow::Result;
use tracing::error;
use twinpath_core::function::Functions;
use twinpath_core::manager::{Manager, Running};
use twinpath_host::Settings;

use crate::sharing::Sharing;
use crate::tables::Nat;

impl Manager for Sharing {
    fn arm(&mut self, now: &Running, next: &Functions) -> Result<()> {
        self.start(next, now.host.links, now.host.routes)
    }

    /// The host's ports may have been divided for the next NATs already.
    fn withdraw(&mut self, now: &Running) -> Result<()> {
        self.arm(now, now.functions)
    }

    fn set_up_host(&mut self, now: &Running, _: &mut Settings) -> Vec<String> {
        [self.warnings(), &untranslated_subscribers(now)].concat()
    }

    fn follow_host(&mut self, now: &Running) {
        if let Err(cause) = self.follow(now.functions, now.host.links, now.host.routes) {
            error!("NAT cannot follow the host's ports: {cause:#}");
        }
    }

    fn tick(&mut self, now: &Running) -> Result<bool> {
        self.follow_host(now);
        Ok(false)
    }
}

/// Only the host tells which interface the base stations are behind.
fn untranslated_subscribers(now: &Running) -> Vec<String> {
    let function = |name: &String| now.functions.get(name);
    let wrong = now.host.ports.iter().filter_map(|port| {
        let mut chain = port.chain.iter().enumerate();
        let (at, tunnels) =
            chain.find_map(|(at, it)| Some((at, function(it).claims.tunnels()?)))?;
        let mut own = now.host.links.get(port.ifindex)?.addresses.iter();
        own.find(|own| tunnels.ends.contains(&own.net.addr()))?;
        let nat = (port.chain[..at].iter()).find(|it| function(it).downcast::<Nat>().is_some())?;
        let (interface, unwrapper) = (port.name, &port.chain[at]);
        Some(format!(
            "{interface} has the N3 address, and `{nat}` before `{unwrapper}`, so subscribers' \
             packets leave untranslated; put `{nat}` after `{unwrapper}` there"
        ))
    });
    wrong.collect()
}
