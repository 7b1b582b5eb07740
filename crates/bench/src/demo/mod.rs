//! Demos that need nothing but this program and root.
//!
//! Each builds a network of anonymous namespaces, runs a real instance in it, and checks what it
//! saw. A demo has a folder; the files beside this one are for all of them.

mod edge;
mod pace;
mod screen;
mod upf;

use anyhow::{Result, ensure};
use nix::unistd::geteuid;

pub use self::edge::run as edge;
use self::screen::Screen;
pub use self::upf::run as upf;
use crate::harness::interrupt::Interrupt;

/// What every demo does first, before it has a thread or anything to clean up.
fn begin() -> Result<(Screen, Interrupt)> {
    ensure!(
        geteuid().is_root(),
        "the demo needs root, to make network namespaces and to load XDP programs\n\
         help: run it with sudo; it touches none of this machine's interfaces"
    );
    Ok((Screen::new(), Interrupt::catch()?))
}
