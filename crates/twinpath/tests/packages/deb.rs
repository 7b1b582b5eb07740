//! The Debian package, from its installation to its purge.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::OnceLock;

use anyhow::{Context, ensure};
use twinpath_lab::{Namespace, require_program, require_root};

use crate::fixture::*;
use crate::machine::{Machine, USUAL_FOLDERS, checkout};

const INSTALL: &str = "dpkg --install /tmp/twinpath.deb";
const FILE: &str = "/etc/twinpath/twinpath.toml";
/// Not the default, nor that of the unit or of the file.
const EDGE: &str = "edge.1";

/// The package of the program under test, which is built once.
fn package() -> &'static PathBuf {
    static PACKAGE: OnceLock<PathBuf> = OnceLock::new();
    PACKAGE.get_or_init(|| {
        let mut build = Command::new(checkout("packaging/build-deb"));
        let path = succeed(build.args([PROGRAM, env!("CARGO_TARGET_TMPDIR")]));
        path.unwrap().trim_end().into()
    })
}

fn installed(network: &Namespace) -> Result<Option<Machine>> {
    require_program!("dpkg-shlibdeps");
    let Some(machine) = Machine::boot(network)? else {
        return Ok(None);
    };
    machine.put(package(), "/tmp/twinpath.deb")?;
    machine.run(INSTALL)?;
    Ok(Some(machine))
}

fn configure(machine: &Machine, mut config: Config) -> Result<()> {
    config.dataplane += USUAL_FOLDERS;
    let text = format!("name = 'edge.1'\n{config}");
    Ok(fs::write(machine.path(FILE), text)?)
}

fn property(machine: &Machine, name: &str) -> Result<String> {
    machine.run(&format!("systemctl show --value -p {name} twinpath"))
}

/// Runs `script`, and waits until another process is ready.
fn replace(machine: &Machine, script: &str) -> Result<()> {
    let old = machine.status(EDGE)?.pid;
    machine.run(script)?;
    eventually("another process is ready", || {
        let is_new = machine.status(EDGE).is_ok_and(|it| it.pid != old);
        Ok(is_new && property(machine, "ActiveState")? == "active")
    })
}

#[test]
fn starts_nothing_and_runs_the_demo() -> Result<()> {
    require_root!();
    let Some(machine) = installed(&Namespace::new()?)? else {
        return Ok(());
    };
    assert_eq!(property(&machine, "ActiveState")?, "inactive");
    assert_eq!(property(&machine, "UnitFileState")?, "disabled");
    machine.run("dpkg --verify twinpath | (! grep .); twinpath demo --seconds 4")?;

    let uncommented = format!("sed 's/^#\\([^ ]\\|  *\"\\)/\\1/' {FILE} >/tmp/first.toml");
    machine.run(&format!("{uncommented}; twinpath check -c /tmp/first.toml"))?;
    let site = "/usr/share/doc/twinpath/examples/private-5g/twinpath.toml";
    machine.run(&format!("twinpath check -c {site}"))?;

    let units = "twinpath.service twinpath@a.service twinpath-folders.service";
    let verify = format!("systemd-analyze verify --man=no {units} 2>&1");
    assert_eq!(machine.run(&verify)?, "");
    machine.run("systemd-analyze security --offline=yes --threshold=30 twinpath.service")?;
    Ok(())
}

#[test]
fn documents_and_completes_every_command() -> Result<()> {
    require_root!();
    require_program!("man");
    let Some(machine) = installed(&Namespace::new()?)? else {
        return Ok(());
    };
    let complete = |words: &str| {
        machine.run(&format!(
            "set +eu; . /usr/share/bash-completion/completions/twinpath
             COMP_WORDS=({words}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
             _twinpath twinpath \"${{COMP_WORDS[-1]}}\" \"${{COMP_WORDS[-2]}}\"
             echo \"${{COMPREPLY[@]}}\""
        ))
    };
    assert_eq!(complete("twinpath pla")?, "placement");
    assert_eq!(complete("twinpath status --js")?, "--json");

    let man = |page: &str| machine.run(&format!("man --warnings {page} 2>&1"));
    let main = man("twinpath")?;
    assert!(main.starts_with("TWINPATH(8)"), "{main}");
    assert!(
        main.contains("EXIT STATUS") && main.contains(FILE),
        "{main}"
    );
    let commands = complete("twinpath ''")?;
    let mut commands: Vec<_> = commands.split(' ').collect();
    commands.retain(|word| !word.starts_with('-') && *word != "help");
    assert!(commands.len() > 15, "{commands:?}");
    for command in commands {
        assert!(main.contains(&format!("twinpath-{command}(8)")), "{main}");
        let page = format!("/usr/share/man/man8/twinpath-{command}.8.gz");
        assert!(machine.path(&page).exists(), "{page}");
    }
    assert!(man("twinpath placement-set")?.contains("--interface"));
    Ok(())
}

#[test]
fn never_leaves_the_host_unfiltered_until_it_is_told_to() -> Result<()> {
    require_root!();
    let network = Network::new()?;
    let Some(machine) = installed(&network.host)? else {
        return Ok(());
    };
    let reserved = || network.host.sysctl(RESERVED_PORTS);
    let config = Config::balancer("kernel").changing_the_host();
    configure(&machine, config.clone())?;

    // Once this returns, packets are handled.
    machine.run("systemctl enable --now twinpath")?;
    let blocked = Blocked::start(&network)?;
    let pid = machine.status(EDGE)?.pid;
    let process = machine.run(&format!(
        "stat -c %U /proc/{pid}; grep CapBnd /proc/{pid}/status"
    ))?;
    assert_eq!(process, "twinpath\nCapBnd:\t000000c000007000");
    // This thread is not started if the sandbox denies it what it sends by.
    machine.run(&format!("grep -x fragments /proc/{pid}/task/*/comm"))?;
    assert_eq!(reserved()?, NAT_PORTS);

    let steady = Steady::start(&network.client, &SERVICES)?;
    let survives = |event: &str| {
        steady.advance()?;
        blocked.held_through(event)
    };
    let in_user_space = Config {
        placement: "user",
        ..config.clone()
    };
    configure(&machine, in_user_space.clone())?;
    machine.run("systemctl reload twinpath")?;
    assert_eq!(machine.status(EDGE)?.placed.active.to_string(), "user");
    survives("a reload")?;

    replace(&machine, "systemctl restart twinpath")?;
    survives("a restart")?;
    replace(&machine, INSTALL)?;
    survives("an upgrade")?;

    // What is in a killed worker's rings is lost, and here no datagram may be.
    configure(&machine, config.clone())?;
    machine.run("systemctl reload twinpath")?;
    replace(&machine, "systemctl kill --signal KILL twinpath")?;
    survives("a crash")?;

    fs::write(machine.path(FILE), "[[interface]]\nnmae = 'in0'\n")?;
    ensure!(
        !machine
            .attempt("systemctl reload twinpath")?
            .status
            .success()
    );
    assert_eq!(property(&machine, "ActiveState")?, "active");
    ensure!(
        !machine
            .attempt("systemctl restart twinpath")?
            .status
            .success()
    );
    survives("a restart with a mistake in the file")?;
    configure(&machine, config.clone())?;
    eventually("it has started by itself", || {
        Ok(property(&machine, "ActiveState")? == "active")
    })?;
    survives("the start after that")?;
    steady.finish()?;

    machine.run("systemctl stop twinpath")?;
    blocked.wait_until_it_passes()?;
    assert_eq!(reserved()?, "");
    Ok(())
}

#[test]
fn a_purge_leaves_nothing_of_what_was_kept() -> Result<()> {
    require_root!();
    let network = Network::new()?;
    let Some(machine) = installed(&network.host)? else {
        return Ok(());
    };
    let mut config = Config::balancer("kernel").changing_the_host();
    config.dataplane += "on_stop = 'keep'\n";
    configure(&machine, config)?;
    // Root's own use of the folders must not stand in the service's way.
    machine.run("systemctl enable --now twinpath; systemctl stop twinpath")?;
    machine.run("twinpath detach --name edge.1; systemctl start twinpath")?;
    let blocked = Blocked::start(&network)?;
    machine.run("systemctl stop twinpath")?;
    network.use_services()?;
    blocked.held_through("a stop with `keep`")?;

    machine.run("dpkg --remove twinpath")?;
    blocked.wait_until_it_passes()?;
    assert_eq!(network.host.sysctl(RESERVED_PORTS)?, "");
    assert!(machine.path(FILE).exists());

    machine.run("dpkg --purge twinpath")?;
    let places = "/etc /run /sys/fs/bpf /var/lib/{dpkg,systemd} /lib/systemd /usr/{bin,libexec}";
    let left = machine.run(&format!(
        "find {places} -name '*twinpath*'
         find /var/lib /usr/share/doc -maxdepth 1 -name twinpath
         ! grep twinpath /etc/passwd /etc/group"
    ))?;
    assert_eq!(left, "");
    Ok(())
}

/// With what asks most of the sandbox: a UPF, NAT, metrics, and a function that is loaded.
#[test]
fn the_template_runs_instances_side_by_side() -> Result<()> {
    require_root!();
    require_program!("clang");
    let network = Network::new()?;
    let Some(machine) = installed(&network.host)? else {
        return Ok(());
    };
    machine.run(
        "cd /etc/twinpath
         cp /usr/share/doc/twinpath/examples/private-5g/subscribers.rules .
         cp /usr/share/doc/twinpath/examples/private-5g/twinpath.toml site.toml
         printf '[dataplane]\\nplacement = \"user\"\\nmax_sessions = 1000\\n' >>site.toml
         printf '[metrics]\\nlisten = \"127.0.0.1:9464\"\\n' >>site.toml
         sed -i 's/ran0/in0/; s/wan0/out0/' site.toml
         ip link add lan0 up type veth peer name side0
         ip link set side0 up
         ip address add 198.19.0.1 dev lo

         twinpath build /usr/share/doc/twinpath/examples/rate-limiter/limiter.c -o limiter.tpf
         echo 'name = \"limit\"' >limit.toml
         sed s/in0/side0/ /usr/share/doc/twinpath/examples/rate-limiter/twinpath.toml >>limit.toml
         systemctl start twinpath@site twinpath@limit",
    )?;
    let site = machine.status("default")?;
    assert_eq!(site.placed.active.to_string(), "user");
    machine.run("twinpath placement set user --name limit; systemctl reload twinpath@limit")?;
    let log = machine.run("journalctl --unit 'twinpath@*'")?;
    for complaint in ["denied", "not permitted", "Read-only", "nothing is pinned"] {
        assert!(!log.contains(complaint), "{log}");
    }

    let limit = machine.status("limit")?.pid;
    machine.run(&format!("systemctl stop twinpath@site; {INSTALL}"))?;
    assert_ne!(machine.status("limit")?.pid, limit);
    let state = machine.attempt("systemctl is-active twinpath@site")?;
    assert_eq!(state.stdout, b"inactive\n");

    machine.run("dpkg --remove twinpath")?;
    assert!(!machine.run("ip link")?.contains("xdp"));
    Ok(())
}

#[test]
fn busy_polling_warns_until_it_has_its_drop_in() -> Result<()> {
    require_root!();
    let network = Network::new()?;
    let Some(machine) = installed(&network.host)? else {
        return Ok(());
    };
    let mut config = Config::chain("user", &["firewall"]);
    config.dataplane += "wait = 'busy-poll'\n";
    config.interfaces.truncate(1);
    configure(&machine, config)?;
    machine.run("systemctl start twinpath")?;
    eventually("the journal has a warning, and only that", || {
        let log = machine.run("journalctl --unit twinpath --priority warning --output cat")?;
        Ok(log.contains("cannot set napi_defer_hard_irqs") && !log.contains("INFO"))
    })?;

    let deferral = machine.run(
        "install -D -m 644 -t /etc/systemd/system/twinpath.service.d \
             /usr/share/doc/twinpath/examples/busy-poll.conf
         systemctl daemon-reload; systemctl stop twinpath; systemctl start twinpath
         cat /sys/class/net/in0/napi_defer_hard_irqs; systemctl stop twinpath",
    )?;
    assert_eq!(deferral, "2");
    Ok(())
}

#[test]
fn the_watchdog_replaces_a_process_that_hangs() -> Result<()> {
    require_root!();
    let network = Network::new()?;
    let Some(machine) = installed(&network.host)? else {
        return Ok(());
    };
    configure(&machine, Config::balancer("user"))?;
    machine.run(
        "mkdir /etc/systemd/system/twinpath.service.d; cd /etc/systemd/system/twinpath.service.d
         printf '[Service]\\nWatchdogSec=6\\nWatchdogSignal=KILL\\n' >soon.conf
         systemctl daemon-reload; systemctl start twinpath; systemctl reload twinpath",
    )?;
    let blocked = Blocked::start(&network)?;
    let mut connection = network.tcp(SERVICES[0])?;
    let backend = connection.backend()?;
    let fed = property(&machine, "WatchdogTimestampMonotonic")?;
    eventually("the watchdog is fed", || {
        Ok(property(&machine, "WatchdogTimestampMonotonic")? != fed)
    })?;
    assert_eq!(property(&machine, "NRestarts")?, "0");
    replace(&machine, "systemctl kill --signal STOP twinpath").context("it hangs on")?;
    assert_eq!(connection.backend()?, backend);
    blocked.held_through("a hang")
}
