//! The Helm chart: what it renders, and what a real API server makes of that.

mod control_plane;
mod node;

use std::fs;
use std::process::{Command, Output};

use anyhow::Context;
use serde_json::{Value, json};
use twinpath_core::config;
use twinpath_core::loading;
use twinpath_lab::{Namespace, require_program, require_root};

use self::control_plane::{ControlPlane, Tools, workspace};
use crate::fixture::*;

const SMALL: &str = "[[interface]]\nname = 'in0'\nchain = ['firewall']\n";
/// What YAML, a template and a shell would each take for their own.
const ODD: &str = "\"'$(id) {{ .Release.Name }} \\ é\u{200b}\t: #";

fn values(config: &str, mut more: Value) -> Value {
    more["image"]["repository"] = "twinpath".into();
    more["config"] = config.into();
    more
}

fn example(name: &str) -> Result<String> {
    Ok(fs::read_to_string(workspace().join("examples").join(name))?)
}

fn template(tools: &Tools, values: &Value) -> Result<Output> {
    let mut helm = tools.with_chart(&Namespace::new()?, "helm template edge", values)?;
    Ok(helm.output()?)
}

fn load(path: impl AsRef<std::path::Path>) -> Result<loading::Loaded> {
    twinpath_core::kind::register(twinpath::BUILT_IN.into());
    Ok(loading::load(path)?)
}

/// What twinpath makes of the rendered configuration, and the pod's digest of it.
fn render(tools: &Tools, text: &str) -> Result<(config::Config, String)> {
    let output = template(tools, &values(text, json!({})))?;
    anyhow::ensure!(output.status.success(), "{output:?}");
    let rendered = String::from_utf8(output.stdout)?;
    let string_after = |key| {
        let (_, rest) = rendered.split_once(key).context(key)?;
        let mut strings = serde_json::Deserializer::from_str(rest).into_iter::<String>();
        anyhow::Ok(strings.next().context(key)??)
    };
    fs::write(tools.path("rendered.toml"), string_after("twinpath.toml:")?)?;
    let loaded = load(tools.path("rendered.toml"))?;
    Ok((loaded.config, string_after("restart-keys\":")?))
}

#[test]
fn a_configuration_keeps_its_meaning_and_only_restart_keys_roll_the_pods() -> Result<()> {
    require_root!();
    let Some(tools) = Tools::find()? else {
        return Ok(());
    };
    for name in ["balancer.toml", "nat.toml", "upf-static.toml"] {
        let due = load(workspace().join("examples").join(name))?.config;
        let (got, _) = render(
            &tools,
            &format!("\u{feff}{}", example(name)?.replace('\n', "\r\n")),
        )?;
        let parts = |it: config::Config| (it.interfaces, it.functions);
        assert_eq!(parts(got), parts(due), "{name}");
    }

    let text = r#"
        [dataplane]
        [[interface]]
        name = "ran0"
        chain = ["upf", "firewall"]
        [[interface]]
        name = "wan0"
        chain = ["firewall", "upf"]
        [upf]
        n4 = "127.0.0.7"
        n3 = "192.0.2.1"
        ue_pools = ["198.18.0.0/16"]
        clamp_mss_to_mtu = 1400
        [firewall]
        rules = ["drop tcp to any port 25"]
    "#;
    let (before, digest) = render(&tools, text)?;
    assert_eq!(before.metrics.map(|it| it.max_stall.as_secs()), Some(120));
    let mut rolled = 0;
    for (old, new) in [
        ("port 25", "port 26"),
        ("1400", "1300"),
        ("/16", "/15"),
        ("[dataplane]", "[dataplane]\nplacement = 'user'"),
        ("[dataplane]", "name = 'other'\n[dataplane]"),
        ("[dataplane]", "[dataplane]\nmax_sessions = 2_000_000"),
        ("[dataplane]", "[dataplane]\nsockets = 'open'"),
        ("[dataplane]", "[dataplane]\nwait = 'spin'"),
        ("[dataplane]", "[metrics]\nmax_stall_seconds = 9"),
        ("name = \"ran0\"", "name = 'ran0'\ncpus = [1]"),
        ("name = \"wan0\"", "name = 'wan1'"),
        ("n3 = \"192.0.2.1", "n3 = \"192.0.2.9"),
        ("127.0.0.7", "127.0.0.8"),
        ("[upf]", "[upf]\nmax_sessions = 9"),
    ] {
        assert!(text.contains(old), "{old}");
        let (after, new_digest) = render(&tools, &text.replace(old, new))?;
        let restarts = !before.needs_restart(&after).is_empty();
        assert_eq!(new_digest != digest, restarts, "{new}");
        rolled += usize::from(restarts);
    }
    assert_eq!(rolled, 9);
    Ok(())
}

#[test]
fn bad_values_are_refused_with_their_names() -> Result<()> {
    require_root!();
    let Some(tools) = Tools::find()? else {
        return Ok(());
    };
    let with = |more| values(SMALL, more);
    let beginning = |text: &str| values(&format!("{text}\n{SMALL}"), json!({}));
    for (values, cause) in [
        (json!({"config": SMALL}), "image.repository is empty"),
        (values("", json!({})), "config is empty"),
        (values("name = 'a'", json!({})), "no [[interface]]"),
        (beginning("\nname = "), "config is not TOML: toml: line 2"),
        (beginning("name = '$(id)'"), "config has the name"),
        (beginning("dataplane.pin_dir = '/a'"), "node.pinDir"),
        (beginning("metrics.listen = '[::]:1'"), "metrics.port"),
        (with(json!({"mode": "multus"})), "multus.networks is empty"),
        (with(json!({"mdoe": "node"})), "mdoe"),
        (with(json!({"node": {"onStop": "stay"}})), "onStop"),
        (with(json!({"files": {"../a": ""}})), "../a"),
        (
            with(json!({"files": {"twinpath.toml": ""}})),
            "twinpath.toml",
        ),
    ] {
        assert_fails(&template(&tools, &values)?, &[cause]);
    }
    Ok(())
}

/// Writes a ConfigMap's files out, and gives what `check` says of them.
fn check(cluster: &ControlPlane, name: &str) -> Result<String> {
    let folder = tempfile::tempdir()?;
    let map = cluster.get(&format!("configmap {name}"))?;
    for (name, text) in map["data"].as_object().context("no data")? {
        fs::write(folder.path().join(name), text.as_str().context("no text")?)?;
    }
    let mut check = Command::new(PROGRAM);
    succeed(
        check
            .args(["check", "-c", "twinpath.toml"])
            .current_dir(&folder),
    )
}

/// It stands for the Prometheus operator's, and takes any `spec`.
fn define_service_monitors(cluster: &ControlPlane) -> Result<()> {
    let schema = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    let definition = json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {"name": "servicemonitors.monitoring.coreos.com"},
        "spec": {
            "group": "monitoring.coreos.com", "scope": "Namespaced",
            "names": {"kind": "ServiceMonitor", "plural": "servicemonitors"},
            "versions": [
                {"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": schema}},
            ],
        },
    });
    fs::write(cluster.tools.path("crd.json"), definition.to_string())?;
    cluster.run("kubectl create -f crd.json")?;
    (cluster.run("kubectl wait --for condition=Established -f crd.json")).map(drop)
}

#[test]
fn an_api_server_takes_both_forms_and_twinpath_their_configuration() -> Result<()> {
    require_root!();
    require_program!("openssl");
    let Some(tools) = Tools::find()? else {
        return Ok(());
    };
    let cluster = ControlPlane::start(tools)?;
    define_service_monitors(&cluster)?;
    let config = format!("{SMALL}[firewall]\nrules = ['''include list # {ODD}''']");
    let list = format!("  # {ODD}\n192.0.2.7\r\n#\n#---\n\n");
    let mut node = values(
        &config,
        json!({
            "files": {"list": list, "1": "---\nkind: Secret\n"},
            "binaryFiles": {"a.tpf": "AP8="},
            "podAnnotations": {"note": ODD},
            "podLabels": {"tier": "1"},
            "metrics": {"serviceMonitor": {"enabled": true, "labels": {"release": "true"}}},
        }),
    );
    cluster.helm("lint --strict", &node)?;
    // With no node, the pod that checks would never end.
    cluster.helm("install edge --no-hooks", &node)?;
    fs::write(
        cluster.tools.path("hooks"),
        cluster.run("helm get hooks edge")?,
    )?;
    let hooks = cluster.run("kubectl create --dry-run=server -f hooks")?;
    assert!(hooks.contains("pod/twinpath-edge-check"), "{hooks}");

    let said = check(&cluster, "twinpath-edge")?;
    assert!(said.contains("1 rule"), "{said}");
    let map = cluster.get("configmap twinpath-edge")?;
    assert_eq!(map["data"]["list"], list);
    assert_eq!(map["data"]["1"], node["files"]["1"]);
    assert_eq!(map["binaryData"], node["binaryFiles"]);
    let pod = &cluster.get("daemonset twinpath-edge")?["spec"]["template"];
    assert_eq!(pod["metadata"]["annotations"]["note"], ODD);
    assert_eq!(pod["spec"]["hostNetwork"], true);
    let container = &pod["spec"]["containers"][0];
    assert_eq!(
        container["image"],
        concat!("twinpath:", env!("CARGO_PKG_VERSION"))
    );
    assert_eq!(container["securityContext"]["privileged"], Value::Null);

    let monitor = &cluster.get("servicemonitor twinpath-edge")?["spec"];
    let labels = monitor["selector"]["matchLabels"].as_object();
    let labels = labels
        .into_iter()
        .flatten()
        .map(|(key, it)| format!("{key}={it}"));
    let labels = labels.collect::<Vec<_>>().join(",").replace('"', "");
    let service = &cluster.get(&format!("services -l {labels}"))?["items"][0]["spec"];
    assert_eq!(service["ports"][0]["name"], monitor["endpoints"][0]["port"]);
    assert_eq!(
        service["ports"][0]["targetPort"],
        container["ports"][0]["name"]
    );

    let generation =
        || anyhow::Ok(cluster.get("daemonset twinpath-edge")?["metadata"]["generation"].take());
    node["files"]["list"] = "192.0.2.7\n192.0.2.8".into();
    cluster.helm("upgrade edge --no-hooks", &node)?;
    assert!(check(&cluster, "twinpath-edge")?.contains("2 rules"));
    assert_eq!(generation()?, 1);
    cluster.helm("upgrade edge --no-hooks --set node.onStop=detach", &node)?;
    assert_eq!(generation()?, 2);

    let network = |name| json!({"name": name, "interface": name, "resource": "example.com/vf"});
    let multus = values(
        &example("balancer.toml")?,
        json!({
            "mode": "multus", "userEngine": false, "metrics": {"address": "::"},
            "multus": {"replicas": 2, "networks": [network("in0"), network("out0")]},
        }),
    );
    cluster.helm("lint --strict", &multus)?;
    // The longest name that Helm takes.
    cluster.helm(
        &format!("install 5g.{} --no-hooks", "a".repeat(50)),
        &multus,
    )?;
    let deployment = &cluster.get("deployments")?["items"][0];
    check(
        &cluster,
        deployment["metadata"]["name"].as_str().context("no name")?,
    )?;
    let pod = &deployment["spec"]["template"];
    let networks = pod["metadata"]["annotations"]["k8s.v1.cni.cncf.io/networks"].as_str();
    let networks: Value = serde_json::from_str(networks.context("no networks")?)?;
    assert_eq!(networks[1], json!({"name": "out0", "interface": "out0"}));
    assert_ne!(pod["spec"]["hostNetwork"], true);
    let container = &pod["spec"]["containers"][0];
    assert_eq!(container["resources"]["limits"]["example.com/vf"], "2");
    let capabilities = json!({"drop": ["ALL"], "add": ["BPF", "PERFMON", "NET_ADMIN"]});
    assert_eq!(container["securityContext"]["capabilities"], capabilities);
    Ok(())
}
