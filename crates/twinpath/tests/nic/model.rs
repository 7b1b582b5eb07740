//! Runs programs on the NIC of `model.c`.

use std::fs;
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;
use twinpath_lab::Namespace;

use crate::fixture::*;

/// `ETH_FLAG_NTUPLE`, which is the first word of the model's state.
const NTUPLE: u32 = 1 << 27;

pub struct Model {
    host: Namespace,
    traits: &'static str,
    folder: TempDir,
}

impl Model {
    /// With no rules, the default table, and ntuple-filters on or off.
    pub fn new(host: &Namespace, traits: &'static str, ntuple: bool) -> Result<Self> {
        let folder = TempDir::new_in(env!("CARGO_TARGET_TMPDIR"))?;
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/nic/model.c");
        let mut clang = Command::new("clang");
        clang.args(["-shared", "-fPIC", "-Wall"]).arg(source);
        succeed(clang.arg("-o").arg(folder.path().join("model.so")))?;
        let state = if ntuple { NTUPLE } else { 0 };
        fs::write(folder.path().join("state"), state.to_ne_bytes())?;
        let host = host.clone();
        Ok(Self {
            host,
            traits,
            folder,
        })
    }

    pub fn command(&self, program: &str) -> Command {
        let mut command = self.host.command(program);
        command
            .env("LD_PRELOAD", self.folder.path().join("model.so"))
            .env("MODEL_STATE", self.folder.path().join("state"))
            .env("MODEL_LOG", self.folder.path().join("log"))
            .env("MODEL_TRAITS", self.traits);
        command
    }

    pub fn start(&self, config: &Config) -> Result<Instance> {
        Instance::start_with(self.command(PROGRAM), ConfigFile::new(config)?)
    }

    pub fn ethtool(&self, words: &str) -> Result<String> {
        succeed(self.command("ethtool").args(words.split(' ')))
    }

    /// The rules, as ethtool lists them.
    pub fn rules(&self) -> Result<String> {
        self.ethtool("-n in0")
    }

    /// The feature, every rule, every table, and whether it is the default.
    pub fn state(&self) -> Result<Vec<u8>> {
        // A first request gives the file its full length.
        self.rules()?;
        Ok(fs::read(self.folder.path().join("state"))?)
    }

    /// The bytes of each request that has changed a rule or a table.
    pub fn requests(&self) -> Result<Vec<String>> {
        let log = fs::read_to_string(self.folder.path().join("log"))?;
        Ok(log.lines().map(str::to_owned).collect())
    }

    /// Checks that these are just what ethtool sends to a NIC of this kind for `commands`.
    pub fn assert_requests_are(&self, commands: &[String]) -> Result<()> {
        let twin = Self::new(&self.host, self.traits, true)?;
        for command in commands {
            twin.ethtool(command)?;
        }
        let (ours, theirs) = (self.requests()?, twin.requests()?);
        for ((ours, theirs), command) in ours.iter().zip(&theirs).zip(commands) {
            assert_eq!(ours, theirs, "for `ethtool {command}`");
        }
        assert_eq!((ours.len(), theirs.len()), (commands.len(), commands.len()));
        Ok(())
    }
}
