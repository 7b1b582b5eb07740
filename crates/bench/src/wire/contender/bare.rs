//! A bare XDP program: the floor under every other contender's cost.

use anyhow::{Result, ensure};
use twinpath_datapath::bench::wire::{self, Attached};

use super::{Running, Site, Task, attach};

struct Bare(Vec<(Attached, &'static str)>);

pub fn start(task: Task, site: &Site) -> Result<Box<dyn Running>> {
    ensure!(task != Task::Txpush, "XDP cannot send unasked");
    let program = wire::bare(task == Task::L2fwd)?;
    let links = site.ports.iter().map(|port| attach(&program, port));
    Ok(Box::new(Bare(links.collect::<Result<_>>()?)))
}

impl Running for Bare {
    fn mode(&self) -> String {
        self.0[0].1.into()
    }
}
