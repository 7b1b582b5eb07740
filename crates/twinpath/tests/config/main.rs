//! Configuration files, from bytes on disk to values and messages.

mod balancer;
mod nat;
mod upf;

use std::fs;
use std::path::Path;

use twinpath_balancer::service::{Backend, Protocol};
use twinpath_basic::{Demand, MacswapAction};
use twinpath_core::config::{self, Config, Dataplane, Placement, PolicyRules, Sockets, Wait};
use twinpath_core::loading;
use twinpath_core::loading::Loaded;
use twinpath_rules::rule::Action;

const IN0: &str = "[[interface]]\nname = \"in0\"\n";

const FULL: &str = r#"name = "edge" # café
[dataplane]
placement = "Kernel"
wait = "busy-poll"
sockets = "open"
cpus = [2, 3]
max_sessions = 2_000
on_stop = "keep"
pin_dir = "/run/bpf"
state_dir = "/srv/state"
policy_rules = "ignore"
host_filters = "ignore"

[[interface]]
name = "in0"
chain = ["wan", "web", "router", "macswap"]

[[interface]]
name = "out0"
placement = "user"
wait = "spin"
cpus = [5]

[function.wan]
type = "firewall"
default = "drop"
rules = ["allow udp", """
allow tcp
192.0.2.1"""]

[function.web]
type = "balancer"
udp_idle_seconds = 5

[[function.web.service]]
address = "[2001:db8::10]:80"
backends = ["2001:db8::2", { address = "[2001:db8::3]:8080", weight = 2 }]

[macswap]
action = "pass"
"#;

fn load_file(path: impl AsRef<Path>) -> Result<Loaded, config::Errors> {
    twinpath_core::kind::register(twinpath::BUILT_IN.into());
    loading::load(path)
}

fn load(bytes: impl AsRef<[u8]>) -> Result<Loaded, String> {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("t.toml");
    fs::write(&path, bytes).unwrap();
    load_file(&path).map_err(|errors| errors.to_string())
}

fn valid(text: &str) -> Config {
    load(text).unwrap().config
}

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "no {part:?} in:\n{text}");
    }
}

/// Expects one error, which begins where `marked` has its `|`.
#[track_caller]
fn assert_error(marked: &str, cure: &str) {
    let before = &marked[..marked.find('|').unwrap()];
    let line = before.matches('\n').count() + 1;
    let column = before.rsplit('\n').next().unwrap().chars().count() + 1;
    let errors = load(marked.replace('|', "")).map(drop).unwrap_err();
    assert_has(&errors, &[&format!("t.toml:{line}:{column}: "), "^", cure]);
    assert_eq!(errors.matches("error: ").count(), 1, "{errors}");
}

fn assert_is_full(config: &Config) {
    assert_eq!(config.name, "edge");
    let dataplane = Dataplane {
        placement: Placement::Kernel,
        wait: Wait::BusyPoll,
        cpus: vec![2, 3],
        sockets: Sockets::Open,
        max_sessions: 2000,
        on_stop: twinpath_core::config::OnStop::Keep,
        pin_dir: "/run/bpf".into(),
        state_dir: "/srv/state".into(),
        policy_rules: PolicyRules::Ignore,
        host_filters: config::HostFilterMode::Ignore,
    };
    assert_eq!(config.dataplane, dataplane);
    let effective = |name| {
        config
            .interface(name)
            .map(|i| (i.placement, i.wait, &i.cpus[..]))
    };
    let inherited = (Placement::Kernel, Wait::BusyPoll, &[2, 3][..]);
    assert_eq!(effective("in0"), Some(inherited));
    assert_eq!(
        effective("out0"),
        Some((Placement::User, Wait::Spin, &[5][..]))
    );
    assert_eq!(
        config.interfaces[0].chain,
        ["wan", "web", "router", "macswap"]
    );

    let sections = &config.functions;
    assert!(
        sections
            .iter()
            .map(|it| it.0)
            .eq(["macswap", "router", "wan", "web"])
    );
    let wan: &twinpath_firewall::Settings = sections.get("wan").unwrap();
    let web: &twinpath_balancer::Settings = sections.get("web").unwrap();
    assert_eq!(sections.get("macswap"), Some(&MacswapAction::Pass));
    assert_eq!(wan.default, Action::Drop);
    let rules: Vec<_> = wan.rules.rules.iter().map(ToString::to_string).collect();
    assert_eq!(rules, ["allow udp", "allow tcp", "drop from 192.0.2.1"]);
    let lines = [0, 1, 2].map(|index| wan.rules.origins.get(index).unwrap().line);
    assert_eq!(lines, [27, 28, 29]);
    assert_eq!((web.tcp_idle_seconds, web.udp_idle_seconds), (7440, 5));
    assert_eq!(web.services[0].protocol, Protocol::Tcp);
    let backends = [("[2001:db8::2]:80", 1), ("[2001:db8::3]:8080", 2)];
    let backends = backends.map(|(address, weight)| Backend {
        address: address.parse().unwrap(),
        weight,
        drain: false,
    });
    assert_eq!(web.services[0].backends, backends);
}

#[test]
fn every_key_loads_however_the_file_is_saved() {
    let windows = format!("\u{feff}{}", FULL.replace('\n', "\r\n"));
    for bytes in [
        FULL.into(),
        FULL.replace(" = ", "\u{a0}=\u{a0}").into(),
        windows.clone().into_bytes(),
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        windows.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        FULL.chars().map(|c| c as u8).collect(),
    ] {
        let loaded = load(bytes).unwrap();
        assert_eq!(loaded.warnings, []);
        assert_is_full(&loaded.config);
    }
}

#[test]
fn another_encoding_is_named_as_the_cause() {
    let latin_1 = [b"[dataplane]\nstate_dir = '/caf\xe9'\n", IN0.as_bytes()].concat();
    let unmarked = FULL.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for (bytes, cause) in [
        (latin_1, "t.toml:2:18: error: this line is not UTF-8"),
        (unmarked, "not a text file"),
    ] {
        let errors = load(bytes).unwrap_err();
        assert_has(&errors, &[cause, "UTF-16 with a byte order mark"]);
    }
}

#[test]
fn only_an_interface_is_required() {
    let config = valid(IN0);
    assert_eq!(config.name, "default");
    assert_eq!(config.dataplane, Dataplane::default());
    assert!(config.interfaces[0].chain.is_empty() && config.functions.iter().next().is_none());
    for text in ["", "interface = []"] {
        assert_has(&load(text).unwrap_err(), &["t.toml", "[[interface]]"]);
    }

    let config = valid(&format!("{IN0}chain = ['firewall']"));
    let firewall: &twinpath_firewall::Settings = config.functions.get("firewall").unwrap();
    assert_eq!(
        (firewall.default, firewall.rules.rules.len()),
        (Action::Allow, 0)
    );
}

#[test]
fn a_wrong_setting_gets_its_place_and_a_cure() {
    for (marked, cure) in [
        ("|chian = []", "did you mean `chain`"),
        ("chain = |'firewall'", "`chain = ['firewall']`"),
        ("chain = [|'firewal']", "did you mean `firewall`"),
        ("chain = ['router', |'router']", "twice"),
        ("chain = [|'nat']", "needs a section"),
        ("chain = [|firewall]", "needs quotes"),
        ("[[interface]]\nname = |in1", "needs quotes"),
        ("wait |'poll'", "TOML"),
        ("wait = |“poll”", "curly quotes"),
        ("placement = |'kernal'", "did you mean `kernel`"),
        ("cpus = [|-1]", "0 to 1023"),
        ("cpus = [1, |1]", "twice"),
        ("|name = 'in1'", "once"),
        ("|[[interface]]", "`name` is missing"),
        ("[[interface]]\nname = |'in0'", "twice"),
        ("[[interface]]\nname = |'sixteen-letters-'", "15 bytes"),
        ("[|firewal]", "did you mean `firewall`"),
        ("[metrics]\nlisten = |':9464'", "`0.0.0.0:9464`"),
        ("[metrics]\nlisten = |'127.0.0.1:0'", "with a port"),
        ("[metrics]\nmax_stall_seconds = |0", "1 to 3600"),
        ("[dataplane]\nstate_dir = |''", "is empty"),
        ("[dataplane]\npin_dir = |''", "is empty"),
        ("[dataplane]\non_stop = |'kepe'", "`keep`"),
        ("[dataplane]\nmax_sessions = |0", "1 to 16000000"),
        ("[dataplane]\nmax_sessions = |16_000_001", "1 to 16000000"),
        ("[dataplane]\nmax_sessions = |'5'", "without quotes"),
        ("[firewall]\ndefault = |'deny'", "`allow` or `drop`"),
        ("[firewall]\nrules = ['drop', \"drop |tpc\"]", "`tcp`"),
        ("[firewall]\nrules = ['''\ndrop\n drop |tpc''']", "`tcp`"),
        ("[firewall]\nrules = [|\"drop\\ttpc\"]", "`tcp`"),
        ("[firewall]\nrules = ['include |gone']", "cannot read"),
        ("[firewall]\nrules = ['include |.']", "directory"),
        ("[firewall]\nrules = ['include |/dev/zero']", "not a text"),
        ("|[function.x]", "`type` is missing"),
        ("[function.x]\npath = |'x.tpf'", "cannot read"),
        ("[function.x]\ntype = |'upf'", "only one UPF"),
        ("[function.x]\ntype = 'router'\n|rules = []", "no settings"),
        ("[function.|router]\ntype = 'router'", "built-in"),
        ("[function.|'a b']\ntype = 'router'", "letters"),
        ("[balancer]\ntcp_idle_seconds = |0", "1 to 1000000"),
        ("|[balancer.service]", "`[[balancer.service]]`"),
    ] {
        assert_error(&format!("{IN0}{marked}\n"), cure);
    }
    assert_error("|[interface]\nname = 'in0'", "`[[interface]]`");
    for name in ["", "../x", ".x", "é", &"x".repeat(33)] {
        assert_error(&format!("name = |'{name}'\n{IN0}"), "1 to 32");
    }
}

#[test]
fn several_errors_are_reported_together() {
    let text = FULL.replace("Kernel", "kern").replace("allow udp", "alow");
    assert_has(&load(text).unwrap_err(), &["t.toml:3:13", "t.toml:27:11"]);
}

#[test]
fn synthetic_is_a_type_and_leaves_its_name_free() {
    let head = format!("{IN0}chain = ['synthetic']\n[function.synthetic]\ntype = 'synthetic'\n");
    let config = valid(&format!("{head}checksums = 256\nmemory_kib = 8"));
    let demand: &Demand = config.functions.get("synthetic").unwrap();
    assert_eq!((demand.checksums, demand.memory_kib), (256, 8));
    assert_error(&format!("{head}checksums = |257"), "0 to 256");
    assert_error(&format!("{head}memory_kib = |1048577"), "0 to 1048576");
    assert_error(&format!("{head}|checksum = 1"), "did you mean `checksums`");
}

#[test]
fn settings_without_effect_draw_warnings() {
    let service = "[[balancer.service]]\naddress = '192.0.2.1:80'";
    let loaded = load(format!("{IN0}chain = ['balancer']\n[macswap]\n{service}")).unwrap();
    let warnings: String = loaded.warnings.iter().map(ToString::to_string).collect();
    assert_has(&warnings, &["no backends", "no chain names `macswap`"]);
    assert!(
        loaded
            .config
            .functions
            .iter()
            .map(|it| it.0)
            .eq(["balancer"])
    );
}

#[test]
fn each_limit_holds_to_the_unit() {
    let repeat = |count, item: &dyn Fn(usize) -> String| (0..count).map(item).collect::<String>();
    let interfaces = |count| repeat(count, &|n| format!("[[interface]]\nname = 'e{n}'\n"));
    let chain = |count| {
        let names = repeat(count, &|n| format!("'f{n}',"));
        let sections = repeat(count, &|n| format!("[function.f{n}]\ntype = 'router'\n"));
        format!("{IN0}chain = [{names}]\n{sections}")
    };
    let service = |index: usize, backends| {
        let list = repeat(backends, &|n| format!("'192.0.2.2:{}',", n + 1));
        let port = index + 1;
        format!("[[balancer.service]]\naddress = '192.0.2.1:{port}'\nbackends = [{list}]\n")
    };
    let services = |count| IN0.to_owned() + &repeat(count, &|n| service(n, 1));
    let backends = |count| IN0.to_owned() + &service(0, count);
    let total = |count| backends(count - 65_000) + &repeat(65, &|n| service(n + 1, 1000));
    let cases: [(usize, &dyn Fn(usize) -> String); 5] = [
        (256, &interfaces),
        (8, &chain),
        (16_384, &services),
        (1024, &backends),
        (65_535, &total),
    ];
    for (limit, text) in cases {
        valid(&text(limit));
        let errors = load(text(limit + 1)).map(drop).unwrap_err();
        assert_has(&errors, &[&format!("limit of {limit} ")]);
    }
    assert_has(
        &load_file("/dev/zero").unwrap_err().to_string(),
        &["64 MiB"],
    );
}

#[test]
fn includes_are_found_on_disk_and_cannot_hang() {
    let dir = tempfile::tempdir().unwrap();
    let path = |name| dir.path().join(name);
    let load_including = |name| {
        let text = format!("{IN0}chain = ['firewall']\n[firewall]\nrules = ['include {name}']");
        fs::write(path("t.toml"), text).unwrap();
        load_file(path("t.toml")).map_err(|errors| errors.to_string())
    };
    fs::create_dir(path("sub")).unwrap();
    fs::write(path("sub/loop"), "include ../sub/loop").unwrap();
    assert_has(
        &load_including("sub/loop").unwrap_err(),
        &["loop:1:9", "cycle"],
    );

    fs::write(path("empty"), "").unwrap();
    let warnings = load_including("empty").unwrap().warnings;
    assert_has(&warnings[0].to_string(), &["t.toml:5:19: warning", "empty"]);

    nix::unistd::mkfifo(&path("fifo"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    assert_has(&load_including("fifo").unwrap_err(), &["pipe"]);
}

#[test]
fn only_fixed_keys_need_a_restart() {
    let old = valid(FULL);
    for (from, to, keys) in [
        ("Kernel", "user", &[][..]),
        ("ignore", "linux", &[]),
        ("\"router\", ", "", &[]),
        ("allow udp", "drop udp", &[]),
        ("edge", "core", &["name"]),
        ("open", "auto", &["dataplane.sockets"]),
        ("2_000", "3_000", &["dataplane.max_sessions"]),
        ("/run/bpf", "bpf", &["dataplane.pin_dir"]),
        ("/srv/state", "state", &["dataplane.state_dir"]),
        ("busy-poll", "poll", &["dataplane.wait"]),
        ("[2, 3]", "[2]", &["dataplane.cpus"]),
        ("spin", "poll", &["wait of interface out0"]),
        ("cpus = [5]", "", &["cpus of interface out0"]),
        ("in0", "e0", &[]),
    ] {
        let new = valid(&FULL.replace(from, to));
        assert_eq!(old.needs_restart(&new), keys, "{from} to {to}");
    }
    let mut reordered = old.clone();
    reordered.interfaces.reverse();
    assert!(old.needs_restart(&reordered).is_empty());
}

#[test]
fn a_choice_is_spelt_alike_everywhere() {
    assert_eq!("busy-poll".parse(), Ok(Wait::BusyPoll));
    assert_eq!(Wait::BusyPoll.to_string(), "busy-poll");
    assert_eq!(serde_json::json!(Wait::BusyPoll), "busy-poll");
    let error = "elsewhere".parse::<Placement>().unwrap_err().to_string();
    assert_has(&error, &["not a placement", "`kernel`"]);
}

#[test]
fn the_examples_load_without_warnings() {
    let examples = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../examples");
    let paths = fs::read_dir(examples).unwrap().map(|e| e.unwrap().path());
    let paths: Vec<_> = paths
        .filter(|p| p.extension() == Some("toml".as_ref()))
        .collect();
    assert!(paths.len() >= 3);
    for path in paths {
        assert_eq!(load_file(&path).unwrap().warnings, []);
    }
}

#[test]
fn an_allow_established_that_would_miss_draws_a_warning() {
    let warnings = |lan: &[&str], wan: &[&str], default: &str| {
        let upf = "[upf]\nn3 = '192.0.2.1'\nue_pools = ['198.18.0.0/16']";
        let upf = if wan.contains(&"upf") { upf } else { "" };
        let text = format!(
            "{IN0}chain = {lan:?}\n[[interface]]\nname = 'out0'\nchain = {wan:?}\n\
             [function.wan]\ntype = 'firewall'\ndefault = '{default}'\n\
             rules = ['allow established']\n{upf}"
        );
        let warnings = load(text).unwrap().warnings;
        warnings.iter().map(ToString::to_string).collect::<String>()
    };
    let (lan, wan) = (["firewall", "router"], ["wan", "router"]);
    assert_eq!(warnings(&lan, &wan, "drop"), "");
    assert_has(&warnings(&lan, &wan, "allow"), &["t.toml:10:", "in vain"]);
    let unseen = warnings(&["router"], &wan, "drop");
    assert_has(&unseen, &["begin at `in0` meet no firewall"]);
    let access = ["upf", "firewall"];
    assert_eq!(warnings(&access, &["wan", "upf"], "drop"), "");
    let unlike = warnings(&access, &["upf", "wan"], "drop");
    assert_has(&unlike, &["both stand after `upf`"]);
}
