//! Kubernetes' own programs, in a network namespace.

use std::env;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::ensure;
use serde_json::{Value, json};
use tempfile::TempDir;
use twinpath_lab::{Namespace, Process, skip, wait_until};

use crate::fixture::*;

pub const API_ADDRESS: &str = "198.19.9.1";

pub fn workspace() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

/// What `scripts/kube-fetch` has fetched, and a home for it.
pub struct Tools {
    pub bin: PathBuf,
    home: TempDir,
}

impl Tools {
    /// Gives none if the test must be skipped.
    pub fn find() -> Result<Option<Self>> {
        let path = |name, rest| env::var_os(name).map(|it| Path::new(&it).join(rest));
        let folder = path("TWINPATH_CACHE", "kubernetes")
            .or(path("XDG_CACHE_HOME", "twinpath/kubernetes"))
            .or(path("HOME", ".cache/twinpath/kubernetes"));
        let Some(folder) = folder.filter(|folder| folder.join("complete").exists()) else {
            skip::report_missing(
                "needs helm and Kubernetes: `make test` fetches them if micromamba is installed",
            );
            return Ok(None);
        };
        Ok(Some(Self {
            bin: folder.join("bin"),
            home: TempDir::new()?,
        }))
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }

    /// A line of plain words, run in the home. It knows none of the user's clusters.
    pub fn command(&self, namespace: &Namespace, line: &str) -> Command {
        let mut words = line.split_whitespace();
        let mut command = namespace.command(self.bin.join(words.next().unwrap_or_default()));
        command.args(words).current_dir(&self.home).env_clear();
        command.env("HOME", self.home.path());
        command.env("KUBECONFIG", self.path("kubeconfig"));
        command
    }

    /// Such a line, followed by the chart with these values.
    pub fn with_chart(&self, namespace: &Namespace, line: &str, values: &Value) -> Result<Command> {
        fs::write(self.path("values.json"), values.to_string())?;
        let mut command = self.command(namespace, line);
        command.arg(workspace().join("charts/twinpath"));
        command.args(["--values", "values.json"]);
        Ok(command)
    }
}

/// etcd and the API server.
pub struct ControlPlane {
    daemons: Vec<Process>,
    pub namespace: Namespace,
    pub tools: Tools,
}

impl ControlPlane {
    pub fn start(tools: Tools) -> Result<Self> {
        let namespace = Namespace::new()?;
        namespace
            .link("lo")?
            .add_address(&format!("{API_ADDRESS}/32"))?;
        let token = format!("{:032x}", fastrand::u128(..));
        fs::write(
            tools.path("tokens"),
            format!("{token},test,test,system:masters\n"),
        )?;
        let key = ["ecparam", "-genkey", "-noout", "-name", "prime256v1"];
        fs::write(
            tools.path("key"),
            succeed(Command::new("openssl").args(key))?,
        )?;
        let cluster = json!({
            "server": format!("https://{API_ADDRESS}:6443"),
            "certificate-authority": "apiserver.crt",
        });
        let kubeconfig = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "test",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        });
        fs::write(tools.path("kubeconfig"), kubeconfig.to_string())?;

        let mut it = Self {
            daemons: Vec::new(),
            namespace,
            tools,
        };
        it.spawn("etcd --data-dir etcd")?;
        // No controller runs that would make an account, or take a new node's taint away.
        it.spawn(&format!(
            "kube-apiserver --etcd-servers http://127.0.0.1:2379 --cert-dir . \
             --bind-address {API_ADDRESS} --advertise-address {API_ADDRESS} \
             --token-auth-file tokens --service-account-issuer test \
             --service-account-key-file key --service-account-signing-key-file key \
             --kubelet-preferred-address-types InternalIP \
             --disable-admission-plugins ServiceAccount,TaintNodesByCondition"
        ))?;
        let is_ready = || {
            std::thread::sleep(Duration::from_millis(300));
            it.run("kubectl get namespace default").is_ok()
                && it.run("kubectl get --raw /readyz").is_ok()
        };
        let log = || fs::read_to_string(it.tools.path("kube-apiserver.log")).unwrap_or_default();
        ensure!(
            wait_until(6 * PATIENCE, is_ready),
            "no API server:\n{}",
            log()
        );
        Ok(it)
    }

    /// Starts a program that runs as long as the rest.
    pub fn spawn(&mut self, line: &str) -> Result<()> {
        let name = line.split(' ').next().unwrap_or_default();
        let log = File::create(self.tools.path(&format!("{name}.log")))?;
        let mut command = self.tools.command(&self.namespace, line);
        (self.daemons).push(Process::spawn(
            command.stdout(log.try_clone()?).stderr(log),
        )?);
        Ok(())
    }

    pub fn run(&self, line: &str) -> Result<String> {
        succeed(&mut self.tools.command(&self.namespace, line))
    }

    pub fn helm(&self, words: &str, values: &Value) -> Result<String> {
        let line = format!("helm {words}");
        succeed(&mut self.tools.with_chart(&self.namespace, &line, values)?)
    }

    pub fn get(&self, what: &str) -> Result<Value> {
        Ok(serde_json::from_str(
            &self.run(&format!("kubectl get {what} -o json"))?,
        )?)
    }
}
