//! For tests: a kind of function that does nothing but read lists of rules.

use std::fs;
use std::path::PathBuf;

use twinpath_rules::load::Loader;
use twinpath_rules::set::RuleSet;

use crate::claims::Claims;
use crate::config::files::Disk;
use crate::config::walk::Walker;
use crate::function::{Build, Function, Section};
use crate::kind;
use crate::kind::{Kind, Parse};

struct Lists;

impl Kind for Lists {
    fn name(&self) -> &str {
        "firewall"
    }

    fn parse(&self, walker: &mut Walker, section: &Parse) -> Option<Box<dyn Section>> {
        let item = walker.list(section.table.get("rules")).pop()?;
        let line = walker.string(item)?;
        let mut loader = Loader::new(&Disk, walker.report);
        loader.add(walker.document, item.span(), line);
        Some(Box::new(loader.finish()))
    }
}

impl Section for RuleSet {
    fn claims(&self) -> Claims {
        Claims::Nothing
    }

    fn build(&self, _: &Build) -> anyhow::Result<Box<dyn Function>> {
        anyhow::bail!("it is only read")
    }
}

pub fn register() {
    kind::register(vec![&Lists]);
}

/// A folder, a configuration in it, and the path of the rules that it includes.
pub fn including_a_list() -> (tempfile::TempDir, PathBuf, PathBuf) {
    register();
    let folder = tempfile::tempdir().unwrap();
    let [main, list] = ["main.toml", "list"].map(|name| folder.path().join(name));
    let text = "[[interface]]\nname = 'in0'\nchain = ['firewall']\n\
                    [firewall]\nrules = ['include list']";
    fs::write(&main, text).unwrap();
    (folder, main, list)
}
