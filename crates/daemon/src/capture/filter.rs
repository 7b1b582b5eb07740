//! Picks packets by a firewall of one rule.

use anyhow::{Context, Result, anyhow};
use twinpath_core::kind::kinds;
use twinpath_datapath::tap::Tapped;
use twinpath_datapath::{Dataplane, Engine, Offline, Packet, Verdict};
use twinpath_rules::rule::Rule;

pub(super) struct Filter {
    /// Drops what matches, and what is malformed.
    firewall: Offline,
    /// Drops only the latter.
    parser: Offline,
}

impl Filter {
    pub fn new(text: &str) -> Result<Self> {
        let rule = format!("drop {text}").parse::<Rule>();
        let rule = rule.map_err(|fault| anyhow!("in the filter, read as a rule:\n{fault}"))?;
        let dataplane = Dataplane::offline(Engine::User)?;
        let dropper = kinds().find_map(|it| it.matcher(&dataplane, rule));
        let dropper = dropper.context("no function of this program matches rules")??;
        Ok(Self {
            firewall: Offline::new(&dataplane, Engine::User, &[dropper])?,
            parser: Offline::new(&dataplane, Engine::User, &[])?,
        })
    }

    /// Leaves those that match.
    pub fn apply(&mut self, packets: &mut Vec<Tapped>) -> Result<()> {
        keep(&mut self.firewall, packets, true)?;
        keep(&mut self.parser, packets, false)
    }
}

fn keep(chain: &mut Offline, packets: &mut Vec<Tapped>, dropped: bool) -> Result<()> {
    let frame = |packet: &Tapped| Packet {
        bytes: packet.bytes.clone(),
        missing: packet.length - packet.bytes.len() as u32,
        now_ns: packet.time_ns,
    };
    let mut frames: Vec<_> = packets.iter().map(frame).collect();
    let mut verdicts = chain.run(&mut frames)?.into_iter();
    packets.retain(|_| (verdicts.next() == Some(Verdict::Drop)) == dropped);
    Ok(())
}
