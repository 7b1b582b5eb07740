//! Plugins, as their authors and operators use them.

#[allow(dead_code, unused_imports)]
#[path = "../live/fixture/mod.rs"]
mod fixture;
#[allow(dead_code)]
#[path = "../replay/folder.rs"]
mod folder;

mod explain;
mod files;
mod guard;
mod interface;
mod language;
mod limiter;
mod listing;
mod mistakes;
mod rebuild;
mod reparse;
mod restarts;
mod tutorial;
mod values;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use self::fixture::{Config, ConfigFile, Instance, Network, PROGRAM, Result};
use self::folder::{Ended, Folder};

impl Ended {
    #[track_caller]
    fn succeeded(self) -> String {
        assert_eq!(self.status, 0, "{}", self.errors);
        self.output
    }
}

/// Builds `source` in a folder of its own, which draws no warning.
fn built(source: &str) -> Vec<u8> {
    let folder = Folder::new("");
    folder.write("f.c", source);
    let ended = folder.run("build --no-verify");
    assert_eq!((ended.status, &*ended.errors), (0, ""));
    fs::read(folder.path("f.tpf")).unwrap()
}

fn install(path: &Path, function: &[u8]) {
    fs::write(path, function).unwrap();
    fs::set_permissions(path, Permissions::from_mode(0o644)).unwrap();
}

/// A folder whose one chain is `f`, with `keys` in its section.
fn folder_with(function: &[u8], keys: &str) -> Folder {
    let chain = "[[interface]]\nname = 'in0'\nchain = ['f']\n";
    let folder = Folder::new(&format!("{chain}[function.f]\npath = 'f.tpf'\n{keys}"));
    install(&folder.path("f.tpf"), function);
    folder
}

/// A configuration with `f` in the chain of `in0`.
fn live_config(chain: &[&str], keys: &str) -> Config {
    let mut config = Config::chain("kernel", chain);
    config.interfaces[1].1.clear();
    config.tables = format!("[function.f]\npath = 'f.tpf'\n{keys}");
    config
}

fn start(net: &Network, function: &[u8], config: &Config) -> Result<Instance> {
    let file = ConfigFile::new(config)?;
    install(&file.beside("f.tpf"), function);
    Instance::start_with(net.host.command(PROGRAM), file)
}

/// Runs `twinpath table WORDS --json`.
fn table(twinpath: &Instance, words: &str) -> Result<serde_json::Value> {
    let said = fixture::succeed(&mut twinpath.command(&format!("table {words} --json")))?;
    Ok(serde_json::from_str(&said)?)
}
