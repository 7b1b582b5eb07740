//! `run --watch`, with files that change in the ways in which programs change them.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::symlink;
use std::thread::sleep;
use std::time::Duration;

use twinpath_lab::{Process, Signal, require_root};

use crate::fixture::*;

/// Longer than files must rest before a reload.
const A_WHILE: Duration = Duration::from_millis(1800);

fn including(file: &str) -> Config {
    Config {
        rules: vec![format!("include {file}")],
        ..Config::chain("kernel", &["firewall"])
    }
}

fn watch(net: &Network, file: &ConfigFile) -> Result<Process> {
    file.launch(net.host.command(PROGRAM), &["--watch"])
}

fn start(net: &Network, file: ConfigFile) -> Result<Instance> {
    let process = watch(net, &file)?;
    let twinpath = Instance { process, file };
    eventually("it runs", || Ok(twinpath.status().is_ok()))?;
    Ok(twinpath)
}

fn blocking(backend: usize) -> String {
    let (address, _) = BACKENDS[0][backend].split_once(':').unwrap_or_default();
    format!("drop udp to {address}\n")
}

/// Waits until the firewall lets datagrams reach just these backends.
fn wait_for_open(net: &Network, due: [bool; 2]) -> Result<()> {
    eventually(&format!("the backends answer as {due:?}"), || {
        let [first, second] = BACKENDS[0].map(|backend| net.udp(backend)?.answers());
        Ok([first?, second?] == due)
    })
}

/// As the kubelet does it: no path that the configuration names is touched.
#[test]
fn a_config_map_is_followed_and_a_bad_one_is_logged_once() -> Result<()> {
    require_root!();
    let net = Network::new()?;
    let file = ConfigFile::new(&including("list"))?;
    let folder = file.beside("");
    let good = fs::read_to_string(folder.join("twinpath.toml"))?;
    let publish = |version: &str, config: &str, list: &str| {
        let old = fs::canonicalize(folder.join("..data"));
        fs::create_dir(folder.join(version))?;
        fs::write(folder.join(version).join("twinpath.toml"), config)?;
        fs::write(folder.join(version).join("list"), list)?;
        symlink(version, folder.join("..data_tmp"))?;
        fs::rename(folder.join("..data_tmp"), folder.join("..data"))?;
        old.map_or(Ok(()), fs::remove_dir_all)
    };
    publish("..1", &good, &blocking(0))?;
    fs::remove_file(folder.join("twinpath.toml"))?;
    for name in ["twinpath.toml", "list"] {
        symlink(format!("..data/{name}"), folder.join(name))?;
    }
    let twinpath = start(&net, file)?;
    wait_for_open(&net, [false, true])?;
    publish("..2", &good, &blocking(1))?;
    wait_for_open(&net, [true, false])?;

    publish("..3", &good, "dorp udp\n")?;
    twinpath.wait_for_log("dorp")?;
    sleep(A_WHILE);
    publish("..4", &good.replace("10_000", "20_000"), &blocking(0))?;
    twinpath.wait_for_log("needs a restart: dataplane.max_sessions")?;
    wait_for_open(&net, [true, false])?;

    publish("..5", &good, &blocking(0))?;
    wait_for_open(&net, [false, true])?;
    assert_eq!(twinpath.log().matches("the reload failed").count(), 2);
    assert_eq!(twinpath.log().matches("has changed").count(), 4);
    Ok(())
}

#[test]
fn an_editors_rename_a_late_include_and_a_slow_writer() -> Result<()> {
    require_root!();
    let net = Network::new()?;
    let file = ConfigFile::new(&including("first"))?;
    fs::write(file.beside("first"), blocking(0))?;
    let twinpath = start(&net, file)?;
    let path = |name| twinpath.file.beside(name);

    fs::rename(path("first"), path("first~"))?;
    fs::write(path("first"), blocking(1))?;
    wait_for_open(&net, [true, false])?;

    fs::write(path("first.new"), "include second\n")?;
    fs::rename(path("first.new"), path("first"))?;
    twinpath.wait_for_log("the reload failed")?;
    fs::write(path("second"), blocking(0))?;
    wait_for_open(&net, [false, true])?;

    // What it has written so far is valid, and would open the first backend.
    let mut download = File::create(path("second"))?;
    download.write_all(blocking(1).as_bytes())?;
    twinpath.wait_for_log("is being written")?;
    sleep(A_WHILE);
    wait_for_open(&net, [false, true])?;
    download.write_all(blocking(0).as_bytes())?;
    drop(download);
    // A late answer looks like none, so the probes alone could end the wait too soon.
    eventually("it reloads", || {
        Ok(twinpath.log().matches("INFO reloaded").count() == 3)
    })?;
    wait_for_open(&net, [false, false])?;
    assert_eq!(twinpath.log().matches("is being written").count(), 1);

    // A new file, whose first byte is long in coming.
    fs::remove_file(path("second"))?;
    let download = File::create(path("second"))?;
    eventually("it waits again", || {
        Ok(twinpath.log().matches("is being written").count() == 2)
    })?;
    wait_for_open(&net, [false, false])?;

    // It never comes, and so the list stays until somebody says otherwise.
    drop(download);
    twinpath.wait_for_log("has none of its 2 rules left")?;
    wait_for_open(&net, [false, false])?;
    succeed(&mut twinpath.command("reload"))?;
    wait_for_open(&net, [true, true])
}

#[test]
fn a_list_that_was_emptied_is_not_taken_by_a_restart_either() -> Result<()> {
    require_root!();
    let net = Network::new()?;
    let file = ConfigFile::new(&including("lists"))?;
    fs::write(file.beside("lists"), "include first\n")?;
    fs::write(file.beside("first"), blocking(1))?;
    let mut twinpath = start(&net, file)?;
    fs::write(twinpath.file.beside("first"), blocking(0))?;
    wait_for_open(&net, [false, true])?;

    // The download fails while no process runs, and is no better by the next start.
    for (signal, download, said) in [
        (Signal::SIGTERM, Some("<html>503</html>\n"), "first:1"),
        (Signal::SIGKILL, None, "No such file"),
        (Signal::SIGTERM, Some(""), "first has none of its 1 rules"),
    ] {
        twinpath.stop(signal)?;
        let list = twinpath.file.beside("first");
        download.map_or_else(|| fs::remove_file(&list), |text| fs::write(&list, text))?;
        twinpath.process = watch(&net, &twinpath.file)?;
        twinpath.wait_for_log("is running")?;
        assert!(twinpath.log().contains(said), "{said}");
        assert_eq!(twinpath.status()?.reloads_failed, 1);
        wait_for_open(&net, [false, true])?;
    }
    succeed(&mut twinpath.command("reload"))?;
    wait_for_open(&net, [true, true])?;
    twinpath.stop(Signal::SIGTERM)?;
    twinpath.process = watch(&net, &twinpath.file)?;
    twinpath.wait_for_log("is running")?;
    wait_for_open(&net, [true, true])
}
