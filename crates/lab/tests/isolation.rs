//! Threads and processes end up in the right namespace, and do not outlive their owner.

use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, panic, thread};

use anyhow::Result;
use twinpath_lab::{Namespace, Process, Signal, require_root};

const TIMEOUT: Duration = Duration::from_secs(5);

fn here() -> PathBuf {
    fs::read_link("/proc/thread-self/ns/net").unwrap()
}

#[test]
fn a_thread_returns_home_even_from_a_panic() -> Result<()> {
    require_root!();
    let home = here();
    let namespace = Namespace::new()?;
    assert_ne!(namespace.run(here), home);
    assert!(panic::catch_unwind(|| namespace.run(|| panic!("on purpose"))).is_err());
    assert_eq!(here(), home);
    Ok(())
}

#[test]
fn settings_stay_in_their_namespace() -> Result<()> {
    require_root!();
    let (changed, other) = (Namespace::new()?, Namespace::new()?);
    changed.set_sysctl("net.ipv4.ip_forward", "1")?;
    assert_eq!(changed.sysctl("net/ipv4/ip_forward")?, "1");
    assert_eq!(other.sysctl("net.ipv4.ip_forward")?, "0");
    assert!(other.sysctl("kernel.ostype").is_err());
    Ok(())
}

#[test]
fn a_bare_command_dies_with_its_thread() -> Result<()> {
    require_root!();
    let mut command = Namespace::new()?.command("sleep");
    let starter = thread::spawn(move || command.arg("60").spawn());
    let status = starter.join().unwrap()?.wait()?;
    assert_eq!(status.signal(), Some(libc::SIGKILL));
    Ok(())
}

#[test]
fn a_process_lives_as_long_as_its_guard() -> Result<()> {
    require_root!();
    let namespace = Namespace::new()?;
    let start = || Process::spawn(namespace.command("sleep").arg("60"));

    let mut process = thread::scope(|scope| scope.spawn(start).join().unwrap())?;
    let inside = fs::read_link(format!("/proc/{}/ns/net", process.id()))?;
    assert_eq!(inside, namespace.run(here));
    assert!(process.wait_timeout(Duration::from_millis(50)).is_err());
    process.signal(Signal::SIGTERM)?;
    assert_eq!(process.wait_timeout(TIMEOUT)?.signal(), Some(libc::SIGTERM));
    assert!(process.signal(Signal::SIGTERM).is_err());

    let id = start()?.id();
    assert!(!Path::new(&format!("/proc/{id}")).exists());
    Ok(())
}
