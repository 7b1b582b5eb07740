//! No request waits for a change that compiles or loads.

use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Child, Output, Stdio};
use std::time::Duration;

use twinpath_lab::{Process, Signal, scaled};

use crate::fixture::*;

in_both_placements!(
    bans_and_queries_overtake_a_slow_reload,
    bans_and_queries_overtake_a_change_of_the_routes,
    a_change_of_backends_is_answered_during_a_reload,
    a_move_overtakes_a_reload_and_outlasts_it,
    a_confirm_amid_a_reload_is_for_what_runs,
    a_move_overtakes_a_rollback_and_a_confirm_comes_too_late,
    a_move_overtakes_the_chain_of_a_new_device,
    a_reload_overtakes_one_that_reads_compiles_or_loads,
    a_reload_that_overtakes_keeps_the_time_to_confirm,
    no_waiting_reload_outlasts_a_rollback,
    broken_files_leave_the_reload_under_way_alone,
);

fn start(net: &Network, config: &Config) -> Result<Instance> {
    let (file, mut program) = (ConfigFile::new(config)?, net.host.command(PROGRAM));
    program.env("TWINPATH_FAIL_POINTS", file.beside(""));
    let twinpath = Instance::start_with(program, file)?;
    net.warm()?;
    twinpath.catch_up()?;
    Ok(twinpath)
}

fn other_than(placement: &str) -> &'static str {
    match placement {
        "user" => "kernel",
        _ => "user",
    }
}

/// Holds a change up at one of its steps.
struct Stall(PathBuf, Option<fs::File>);

impl Stall {
    fn at(twinpath: &Instance, step: &str) -> Result<Self> {
        let pipe = twinpath.file.beside(step);
        nix::unistd::mkfifo(&pipe, nix::sys::stat::Mode::S_IRWXU)?;
        Ok(Self(pipe, None))
    }

    /// Returns once the instance is there.
    fn wait(&mut self) -> Result<()> {
        self.1 = Some(fs::File::create(&self.0)?);
        Ok(())
    }

    fn pass(mut self) -> Result<()> {
        self.1.iter_mut().try_for_each(|it| it.write_all(b"pass"))?;
        self.fail()
    }

    fn fail(self) -> Result<()> {
        Ok(fs::remove_file(&self.0)?)
    }
}

fn bans_and_queries_overtake_a_slow_reload(placement: &'static str) -> Result<()> {
    let net = Network::new()?;
    let config = Config::balancer(placement).backends(&[0]);
    let twinpath = Instance::start(&net.host, &config)?;
    net.warm()?;
    let reload = SlowReload::begin(&twinpath, &config.backends(&[1]))?;
    succeed(&mut twinpath.command("rule add 2001:db8:1::2"))?;
    let is_banned = || anyhow::Ok(!net.udp(SERVICES[1])?.answers()?);
    assert!(is_banned()?);
    assert_eq!(net.udp(SERVICES[0])?.echo(16)?, 0);
    assert_eq!(twinpath.status()?.interfaces[0].placed.active, placement);
    for listing in ["backend list", "sessions"] {
        assert!(succeed(&mut twinpath.command(listing))?.contains(BACKENDS[0][0]));
    }

    reload.finish()?;
    assert_eq!(net.udp(SERVICES[0])?.echo(16)?, 1);
    assert!(is_banned()?);
    Ok(())
}

fn a_change_of_backends_is_answered_during_a_reload(placement: &'static str) -> Result<()> {
    let net = Network::new()?;
    let mut config = Config::balancer(placement);
    config.tables = service(SERVICES[0], &BACKENDS[0]) + &service(SERVICES[1], &[]);
    let twinpath = start(&net, &config)?;
    let running = (0..100).map(|_| net.udp(SERVICES[0]));
    let running = running
        .flatten()
        .find(|it| it.echo(16).is_ok_and(|it| it == 0));
    let running = running.expect("a flow of the first backend");
    let mut stall = Stall::at(&twinpath, "compile")?;
    let mut reload = Process::spawn(twinpath.command("reload").stderr(Stdio::null()))?;
    stall.wait()?;

    let add = format!("backend add {} --service {}", BACKENDS[1][0], SERVICES[1]);
    let mut add = Process::spawn(
        twinpath
            .command(&add)
            .stdout(Stdio::null())
            .stderr(Stdio::null()),
    )?;
    let removed = twinpath
        .command(&format!("backend remove {}", BACKENDS[0][0]))
        .output()?;
    assert!(String::from_utf8(removed.stderr)?.contains("another change is under way"));
    assert!(add.wait_timeout(scaled(PATIENCE))?.success());
    assert_eq!(running.echo(16)?, 1);
    let uses_the_other =
        || (0..20).try_for_each(|_| net.udp(SERVICES[0])?.echo(16).map(|it| assert_eq!(it, 1)));
    uses_the_other()?;

    stall.fail()?;
    reload.wait_timeout(scaled(PATIENCE))?;
    twinpath.catch_up()?;
    assert_eq!(net.udp(SERVICES[1])?.echo(16)?, 0);
    uses_the_other()?;
    succeed(&mut twinpath.command(&format!(
        "backend add {} --service {}",
        BACKENDS[0][0], SERVICES[0]
    )))?;
    eventually("the first is back", || {
        Ok(net.udp(SERVICES[0])?.echo(16)? == 0)
    })
}

fn a_move_overtakes_a_reload_and_outlasts_it(placement: &'static str) -> Result<()> {
    let net = Network::new()?;
    let mut config = Config::balancer(placement);
    let twinpath = start(&net, &config)?;
    let carries = |engine| twinpath.carries(engine, || net.udp(SERVICES[0])?.echo(16).map(drop));
    let other = other_than(placement);
    let mut stall = Stall::at(&twinpath, "load")?;
    let mut failing = Process::spawn(twinpath.command("reload").stderr(Stdio::null()))?;
    stall.wait()?;
    twinpath.place(other)?;
    stall.fail()?;
    assert!(!failing.wait_timeout(scaled(PATIENCE))?.success());
    carries(other)?;

    twinpath.place(placement)?;
    config.rules.push("198.18.0.0/24".into());
    let reload = SlowReload::begin(&twinpath, &config)?;
    twinpath.place(other)?;
    reload.finish()?;
    carries(other)
}

fn bans_and_queries_overtake_a_change_of_the_routes(placement: &'static str) -> Result<()> {
    let net = Network::new()?;
    let twinpath = start(&net, &Config::balancer(placement))?;
    let mut stall = Stall::at(&twinpath, "egress")?;
    run(&net.host, "ip address add 198.18.7.1/32 dev lo")?;
    stall.wait()?;

    net.udp(SERVICES[1])?.echo(16)?;
    succeed(&mut twinpath.command("rule add 2001:db8:1::2"))?;
    assert!(!net.udp(SERVICES[1])?.answers()?);
    assert!(succeed(&mut twinpath.command("sessions"))?.contains(SERVICES[1]));
    let is_settling =
        || anyhow::Ok(succeed(&mut twinpath.command("status"))?.contains("being applied"));
    assert!(is_settling()?);
    let other = other_than(placement);
    succeed(&mut twinpath.command(&format!("placement set {other}")))?;
    assert!(twinpath.log().contains(&format!("in0: moved to {other}")));
    stall.fail()?;
    twinpath.catch_up()?;
    assert!(!is_settling()?);
    twinpath.carries(other, || net.udp(SERVICES[0])?.echo(16).map(drop))
}

fn a_confirm_amid_a_reload_is_for_what_runs(placement: &'static str) -> Result<()> {
    let (net, bpffs) = (Network::new()?, Bpffs::new()?);
    let with = |backend| bpffs.pinning(Config::balancer(placement).backends(&[backend]), "keep");
    let mut twinpath = start(&net, &with(0))?;
    let reload_around = |config: &Config, seconds: u64, confirm: &dyn Fn() -> Result<()>| {
        twinpath.file.write(config)?;
        let mut stall = Stall::at(&twinpath, "verify")?;
        let mut reload = twinpath.command(&format!("reload --confirm {seconds}"));
        let mut reload = Process::spawn(reload.stdout(Stdio::null()).stderr(Stdio::null()))?;
        stall.wait()?;
        confirm()?;
        stall.pass()?;
        assert!(reload.wait_timeout(scaled(PATIENCE))?.success());
        assert!(twinpath.status()?.unconfirmed.is_some());
        anyhow::Ok(())
    };
    reload_around(&with(1), 3600, &|| {
        assert_fails(&twinpath.command("confirm").output()?, &["still under way"]);
        Ok(())
    })?;
    let mut closed = with(0);
    closed.rules.push("drop udp from 192.0.2.2".into());
    let seconds = scaled(Duration::from_secs(3)).as_secs();
    reload_around(&closed, seconds, &|| {
        let output = twinpath.command("confirm").output()?;
        assert!(
            output.status.success() && output.stderr.is_empty(),
            "{output:?}"
        );
        Ok(())
    })?;

    // XDP and the next process both go back to the one that was confirmed.
    twinpath.stop(Signal::SIGKILL)?;
    assert!(!twinpath.log().contains("INFO rolled back"));
    eventually("XDP falls back", || net.udp(SERVICES[0])?.answers())?;
    assert_eq!(net.udp(SERVICES[0])?.echo(16)?, 1);
    twinpath.restart(&net.host)?;
    assert_eq!(net.udp(SERVICES[0])?.echo(16)?, 1);
    Ok(())
}

fn a_move_overtakes_a_rollback_and_a_confirm_comes_too_late(placement: &'static str) -> Result<()> {
    let net = Network::new()?;
    let config = Config::balancer(placement).backends(&[0]);
    let twinpath = start(&net, &config)?;
    let carries = |engine| twinpath.carries(engine, || net.udp(SERVICES[0])?.echo(16).map(drop));
    twinpath.file.write(&config.backends(&[1]))?;
    twinpath.command("reload --confirm 3600").output()?;

    // A change of backends loads no program.
    fs::write(twinpath.file.beside("verify"), "")?;
    succeed(&mut twinpath.command(&format!(
        "backend add 198.51.100.9:1 --service {}",
        SERVICES[0]
    )))?;
    succeed(&mut twinpath.command("backend remove 198.51.100.9:1"))?;
    fs::remove_file(twinpath.file.beside("verify"))?;

    // The first wait comes back, and must not undo the move.
    let mut stall = Stall::at(&twinpath, "compile")?;
    let mut second = twinpath.command("reload --confirm 3600");
    let mut second = Process::spawn(second.stderr(Stdio::null()))?;
    stall.wait()?;
    succeed(&mut twinpath.command("placement set hybrid --interface out0"))?;
    stall.fail()?;
    assert!(!second.wait_timeout(scaled(PATIENCE))?.success());

    let seconds = scaled(Duration::from_secs(2)).as_secs();
    twinpath
        .command(&format!("reload --confirm {seconds}"))
        .output()?;
    let mut stall = Stall::at(&twinpath, "compile")?;
    stall.wait()?;
    assert_fails(&twinpath.command("confirm").output()?, &["too late"]);
    let other = other_than(placement);
    succeed(&mut twinpath.command(&format!("placement set {other} --interface in0")))?;
    stall.pass()?;
    twinpath.catch_up()?;
    assert_eq!(net.udp(SERVICES[0])?.echo(16)?, 0);
    let ports = twinpath.status()?.interfaces.into_iter();
    assert_eq!(
        Vec::from_iter(ports.map(|it| it.placed.active)),
        [other, "hybrid"]
    );
    twinpath.place(other)?;
    carries(other)
}

fn a_move_overtakes_the_chain_of_a_new_device(placement: &'static str) -> Result<()> {
    let net = Network::new()?;
    let mut config = Config::balancer(placement);
    config
        .interfaces
        .push(("late0", "chain = ['firewall']".into()));
    let twinpath = start(&net, &config)?;
    let mut stall = Stall::at(&twinpath, "verify")?;
    run(&net.host, "ip link add late0 up type veth peer late1")?;
    stall.wait()?;
    let other = other_than(placement);
    succeed(&mut twinpath.command(&format!("placement set {other}")))?;
    net.udp(SERVICES[0])?.echo(16)?;
    stall.pass()?;
    eventually("every interface has its chain, and has moved", || {
        let mut ports = twinpath.status()?.interfaces.into_iter();
        Ok(ports.all(|it| it.no_chain.is_none() && it.placed.active == other))
    })?;
    twinpath.carries(other, || net.udp(SERVICES[0])?.echo(16).map(drop))
}

/// Begins a reload with `config`, and holds it alone up at `step`.
fn stalled_reload(
    twinpath: &Instance,
    (config, command): (&Config, &str),
    step: &str,
) -> Result<(fs::File, Child)> {
    twinpath.file.write(config)?;
    let mut stall = Stall::at(twinpath, step)?;
    let mut reload = twinpath.command(command);
    let reload = reload
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()?;
    stall.wait()?;
    let pipe = stall.1.take().expect("it has come there");
    stall.fail()?;
    Ok((pipe, reload))
}

fn resume((mut pipe, reload): (fs::File, Child)) -> Result<Output> {
    pipe.write_all(b"pass")?;
    drop(pipe);
    Ok(reload.wait_with_output()?)
}

fn a_reload_overtakes_one_that_reads_compiles_or_loads(placement: &'static str) -> Result<()> {
    let net = Network::new()?;
    run(&net.host, "ip link add late0 up type veth peer late1")?;
    let with = |backend| Config::balancer(placement).backends(&[backend]);
    let twinpath = start(&net, &with(0))?;
    let runs_whole = |backend| {
        twinpath.catch_up()?;
        assert_eq!(twinpath.status()?.interfaces.len(), 2);
        assert!(!run(&net.host, "ip link show late0")?.contains("xdp"));
        twinpath.carries(placement, || {
            let answered = net.udp(SERVICES[0])?.echo(16)?;
            assert_eq!(answered, backend);
            Ok(())
        })
    };
    let mut stale = with(0);
    stale.rules.push("drop udp from 192.0.2.2".into());
    let mut wider = stale.clone();
    (wider.interfaces).push(("late0", "chain = ['firewall']".into()));

    let reading = SlowReload::begin(&twinpath, &stale)?;
    fs::remove_file(twinpath.file.beside("twinpath.toml"))?;
    twinpath.reload(&with(1))?;
    reading.finish()?;
    runs_whole(1)?;

    for (config, step, backend) in [
        (&wider, "compile", 0),
        (&wider, "load", 1),
        (&stale, "verify", 0),
    ] {
        let first = stalled_reload(&twinpath, (config, "reload"), step)?;
        let second = stalled_reload(&twinpath, (&wider, "reload"), "compile")?;
        twinpath.reload(&with(backend.into()))?;
        assert_eq!(net.udp(SERVICES[0])?.echo(16)?, backend);
        for output in [resume(second)?, resume(first)?] {
            assert!(output.status.success(), "{output:?}");
            assert!(String::from_utf8(output.stderr)?.contains("a later reload"));
        }
        runs_whole(backend)?;
    }

    let first = stalled_reload(&twinpath, (&wider, "reload"), "compile")?;
    fs::write(twinpath.file.beside("prepare"), "")?;
    assert!(twinpath.reload(&with(1)).is_err());
    assert_fails(&resume(first)?, &["a later reload", "`prepare`"]);
    runs_whole(0)
}

fn a_reload_that_overtakes_keeps_the_time_to_confirm(placement: &'static str) -> Result<()> {
    let net = Network::new()?;
    let with = |backend| Config::balancer(placement).backends(&[backend]);
    let twinpath = start(&net, &with(0))?;
    let command = format!(
        "reload --confirm {}",
        scaled(Duration::from_secs(4)).as_secs()
    );
    let first = stalled_reload(&twinpath, (&with(1), &command), "compile")?;
    let second = twinpath.command("reload").output()?;
    assert!(String::from_utf8(second.stderr)?.contains("is rolled back"));
    assert_eq!(net.udp(SERVICES[0])?.echo(16)?, 1);
    assert!(String::from_utf8(resume(first)?.stderr)?.contains("is rolled back"));
    twinpath.wait_for_log("INFO rolled back")?;
    assert_eq!(net.udp(SERVICES[0])?.echo(16)?, 0);
    Ok(())
}

fn broken_files_leave_the_reload_under_way_alone(placement: &'static str) -> Result<()> {
    let net = Network::new()?;
    let with = |backend| Config::balancer(placement).backends(&[backend]);
    let twinpath = start(&net, &with(0))?;
    let first = stalled_reload(&twinpath, (&with(1), "reload --confirm 3600"), "compile")?;
    let mut broken = with(0);
    broken.rules.push("drop nonsense".into());
    twinpath.file.write(&broken)?;
    assert_fails(&twinpath.command("reload").output()?, &["nonsense"]);
    assert!(resume(first)?.status.success());
    assert_eq!(net.udp(SERVICES[0])?.echo(16)?, 1);
    assert!(twinpath.status()?.unconfirmed.is_some());
    Ok(())
}

fn no_waiting_reload_outlasts_a_rollback(placement: &'static str) -> Result<()> {
    let net = Network::new()?;
    let with = |backend| Config::balancer(placement).backends(&[backend]);
    let (file, mut program) = (ConfigFile::new(&with(0))?, net.host.command(PROGRAM));
    program.env("TWINPATH_FAIL_POINTS", file.beside(""));
    let process = file.launch(program, &["--watch"])?;
    let mut twinpath = Instance { process, file };
    eventually("it runs", || Ok(twinpath.status().is_ok()))?;
    net.warm()?;

    let seconds = scaled(Duration::from_secs(3)).as_secs();
    (twinpath.command(&format!("reload --confirm {seconds}"))).output()?;
    let stalled = (0..3).map(|_| stalled_reload(&twinpath, (&with(1), "reload"), "compile"));
    let stalled = stalled.collect::<Result<Vec<_>>>()?;
    let mut fourth = twinpath.command("reload");
    let fourth = fourth.stdout(Stdio::null()).stderr(Stdio::null());
    let mut fourth = Process::spawn(fourth)?;
    twinpath.process.signal(Signal::SIGHUP)?;
    let left = || anyhow::Ok(twinpath.status()?.unconfirmed.map(|it| it.seconds_left));
    eventually("the time runs out", || Ok(left()? == Some(0)))?;
    (stalled.into_iter().rev()).try_for_each(|it| resume(it).map(drop))?;
    fourth.wait_timeout(scaled(PATIENCE))?;

    twinpath.wait_for_log("INFO rolled back")?;
    // Longer than files must rest before `--watch` reloads them.
    std::thread::sleep(Duration::from_millis(1800));
    twinpath.catch_up()?;
    assert_eq!(net.udp(SERVICES[0])?.echo(16)?, 0);
    twinpath.file.write(&with(1))?;
    eventually("the next change is loaded", || {
        Ok(net.udp(SERVICES[0])?.echo(16)? == 1)
    })
}
