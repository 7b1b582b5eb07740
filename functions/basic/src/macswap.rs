//! Swaps a frame's Ethernet addresses.

use anyhow::Result;
use twinpath_core::claims::Claims;
use twinpath_core::config::choice::Choices;
use twinpath_core::config::walk::Walker;
use twinpath_core::function::{Build, Function, Section};
use twinpath_core::kind::{Kind, Parse};
use twinpath_datapath::{self as datapath, Dataplane, FunctionInstance, built_in, layout};

/// What `macswap` does with a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MacswapAction {
    /// Swaps its addresses, and sends it back.
    Tx,
    /// Swaps them, and drops it.
    Drop,
    /// Leaves it as it is.
    Pass,
}

const ACTIONS: Choices<MacswapAction> = Choices {
    what: "an action of macswap",
    words: &[
        ("tx", MacswapAction::Tx),
        ("drop", MacswapAction::Drop),
        ("pass", MacswapAction::Pass),
    ],
    unavailable: &[],
};

pub fn macswap(dataplane: &Dataplane, action: MacswapAction) -> datapath::Result<FunctionInstance> {
    let verdict = match action {
        MacswapAction::Tx => layout::TP_BOUNCE,
        MacswapAction::Drop => layout::TP_DROP,
        MacswapAction::Pass => layout::TP_NEXT,
    };
    let settings = layout::macswap_settings {
        verdict: verdict.into(),
    };
    FunctionInstance::without_arrays(dataplane, &built_in::MACSWAP, &settings)
}

pub struct MacswapKind;

impl Kind for MacswapKind {
    fn name(&self) -> &str {
        "macswap"
    }

    fn parse(&self, walker: &mut Walker, section: &Parse) -> Option<Box<dyn Section>> {
        walker.check_keys(section.table, &["action"]);
        let action = walker.choice(section.table.get("action"), &ACTIONS);
        Some(Box::new(action.unwrap_or(MacswapAction::Tx)))
    }
}

impl Section for MacswapAction {
    fn claims(&self) -> Claims {
        Claims::Nothing
    }

    fn build(&self, build: &Build) -> Result<Box<dyn Function>> {
        Ok(Box::new(macswap(build.dataplane, *self)?))
    }
}
