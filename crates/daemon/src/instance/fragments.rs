//! Keeps the holder of early fragments supplied with the ports' chains.

use anyhow::Result;
use tracing::warn;
use twinpath_datapath::user::Chain;

use super::Instance;
use crate::fragments::{Holder, Inlet};

/// The holder, or why there is none until that has been said.
pub(super) type Fragments = Result<Holder, Option<anyhow::Error>>;

impl Instance {
    /// For whenever the chains or the egress stage have been replaced.
    pub(super) fn follow_fragments(&mut self) -> Result<()> {
        let inlets = self.interfaces().map(|(port, interface)| {
            let (options, egress) = (port.options, &self.routing.instance);
            let functions = self.functions.chain(&interface.chain);
            let chain = Chain::new(&self.dataplane, options, &functions, egress)?;
            let mut claims = (interface.chain.iter()).map(|name| &self.functions.get(name).claims);
            let inlet = Inlet {
                holds: claims.any(|it| it.may_read_ports()),
                chain: (chain.holding_nothing()).tapped(self.tap_of(options.index.into())),
                ifindex: port.ifindex,
                generic: options.generic,
            };
            Ok((options.index, inlet))
        });
        let inlets: crate::fragments::Inlets = inlets.collect::<Result<_>>()?;
        match &mut self.fragments {
            Ok(holder) => holder.set(inlets),
            Err(cause) => {
                if let Some(cause) = cause.take_if(|_| inlets.values().any(|it| it.holds)) {
                    warn!("fragments that come before their first may be lost: {cause:#}");
                }
            }
        }
        Ok(())
    }
}
