//! A plugin in a chain, and before the verifier.

use anyhow::{Result, anyhow};
use twinpath_core::claims::Claims;
use twinpath_core::config::Config;
use twinpath_core::function::{Build, Function, Section};
use twinpath_datapath::plugin::{FunctionFile, Plugin, Setup, Store};
use twinpath_datapath::{FunctionInstance, PinnedState};

#[derive(Clone, Debug, PartialEq)]
pub struct Settings(pub Setup);

impl Section for Settings {
    fn claims(&self) -> Claims {
        Claims::Unknown {
            rewrites: self.0.file.manifest().rewrites,
        }
    }

    fn build(&self, build: &Build) -> Result<Box<dyn Function>> {
        let dataplane = build.dataplane;
        Ok(Box::new(Loaded(match build.previous() {
            Some(Loaded(old)) => Plugin::new(dataplane, &self.0, Some(old))?,
            None => Plugin::after(
                dataplane,
                &self.0,
                &Store::restore(dataplane.restored(), build.name),
            )?,
        })))
    }

    fn describe(&self) -> Option<String> {
        let fields = self.0.file.manifest().settings.fields.iter();
        let settings = fields.map(|it| format!(", {} = {}", it.name, it.show(&self.0.settings)));
        Some(format!("plugin{}", settings.collect::<String>()))
    }

    /// That would load its code.
    fn is_built_by_check(&self) -> bool {
        false
    }
}

pub struct Loaded(pub Plugin);

impl Function for Loaded {
    fn instance(&self) -> &FunctionInstance {
        self.0.instance()
    }

    fn pin(&self, name: &str, pinned: &mut PinnedState) {
        Store::pin_into(self.0.stores(), name, pinned);
    }
}

/// Has the kernel verify those of `config`, each with its settings, and says so in a line.
pub fn verify(config: &Config) -> Result<Vec<String>> {
    let lines = config
        .functions
        .of()
        .map(|(name, Settings(setup))| match verified(setup) {
            Err(error) if error.errno() == Some(libc::EPERM) => Err(anyhow!(
                "the verifier needs privileges\nhelp: run this with sudo, or without `--verify`"
            )),
            verified => Ok(format!("{name}: {}", verified?)),
        });
    lines.collect()
}

/// Likewise, with the defaults. `None` if that needs more privileges.
pub fn verify_file(file: &FunctionFile) -> Result<Option<String>> {
    match verified(&Setup::new(file.clone())) {
        Err(error) if error.errno() == Some(libc::EPERM) => Ok(None),
        verified => Ok(Some(verified?)),
    }
}

fn verified(setup: &Setup) -> twinpath_datapath::Result<String> {
    let percent = setup.verify()?.div_ceil(10_000);
    Ok(format!(
        "the verifier accepts it, with {percent}% of its budget"
    ))
}
