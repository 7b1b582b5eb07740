//! The host's own rules hold: netfilter, qdiscs, IPsec and `rp_filter`.

mod conntrack;
mod conversations;
mod differential;
mod obeying;
pub mod packets;
mod returning;
mod telling;

use twinpath_host::filters::{Kind, Summary};
use twinpath_lab::Namespace;

use crate::fixture::*;

fn nft(host: &Namespace, script: &str) -> Result<()> {
    succeed(host.command("nft").arg(script)).map(drop)
}

/// Returns once these are all the kinds that `status` shows, and so once they are in force.
fn wait_for_filters(twinpath: &Instance, kinds: &[Kind]) -> Result<()> {
    eventually(&format!("the host's filters are {kinds:?}"), || {
        let filters = twinpath.status()?.host_filters;
        Ok(Vec::from_iter(Summary::all(&filters).map(Summary::kind)) == kinds)
    })
}

/// The packets that the fast path has forwarded, and those that were left to Linux.
fn fast_and_via_linux(twinpath: &Instance) -> Result<[u64; 2]> {
    let engines = twinpath.status()?.engines;
    let mut all = engines.kernel.verdicts;
    all += engines.user.verdicts;
    Ok([all.forwarded, all.via_linux])
}

fn ignoring(config: &Config) -> Config {
    Config {
        dataplane: format!("{}\nhost_filters = \"ignore\"", config.dataplane),
        ..config.clone()
    }
}
