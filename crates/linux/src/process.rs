//! Processes and threads: how a child starts, and what others are doing.

use std::ffi::{OsStr, OsString};
use std::iter::successors;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::os::unix::thread::JoinHandleExt;
use std::process::Command;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use nix::errno::Errno;
use nix::sched::{CloneFlags, CpuSet, sched_setaffinity, setns};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{SigSet, Signal};
use nix::time::ClockId;
use nix::unistd::{Pid, getpid, getppid};
use procfs::process::Process;

/// More than any chain of shells, and an end to one that changes while it is read.
const MAX_ANCESTORS: usize = 64;

/// Has the command start in a network namespace.
pub fn start_in(command: &mut Command, namespace: Arc<OwnedFd>) {
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(move || Ok(setns(&namespace, CloneFlags::CLONE_NEWNET)?)) };
}

/// Has the command start on `cpus`, and without the signals that this process has blocked.
pub fn start_on(command: &mut Command, cpus: CpuSet) {
    let prepare = move || {
        sched_setaffinity(Pid::from_raw(0), &cpus)?;
        Ok(SigSet::empty().thread_set_mask()?)
    };
    // SAFETY: the closure makes two system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(prepare) };
}

/// Has the kernel kill the command's process when the thread that starts it ends.
pub fn die_with_thread(command: &mut Command) {
    let parent = getpid();
    let arm = move || {
        set_pdeathsig(Signal::SIGKILL)?;
        // No signal comes for a parent that died before the line above.
        if getppid() != parent {
            return Err(Errno::ESRCH.into());
        }
        Ok(())
    };
    // SAFETY: the closure makes two system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(arm) };
}

/// The values with which this process and its ancestors got an environment variable, nearest first.
pub fn inherited(variable: &str) -> impl Iterator<Item = OsString> {
    let parent = |process: &Process| Process::new(process.stat().ok()?.ppid).ok();
    let ancestors = successors(Process::myself().ok(), parent).take(MAX_ANCESTORS);
    ancestors.filter_map(move |process| process.environ().ok()?.remove(OsStr::new(variable)))
}

/// By a signal or a debugger.
pub fn is_stopped(pid: i32) -> bool {
    let stat = Process::new(pid).and_then(|process| process.stat());
    stat.is_ok_and(|stat| matches!(stat.state, 'T' | 't'))
}

/// For how long a thread has run. `None` once it has ended.
pub fn cpu_time<T>(thread: &JoinHandle<T>) -> Option<Duration> {
    let mut clock = 0;
    // SAFETY: the thread has not been joined, and `clock` is valid to write.
    let failed = unsafe { libc::pthread_getcpuclockid(thread.as_pthread_t(), &mut clock) };
    (failed == 0).then(|| ClockId::from_raw(clock).now().ok().map(Duration::from))?
}

/// Has a thread run ahead of every ordinary one: `SCHED_FIFO`, at its lowest priority.
pub fn make_realtime(thread: i32) -> Result<(), Errno> {
    let lowest = libc::sched_param { sched_priority: 1 };
    // SAFETY: the kernel reads one `sched_param`.
    Errno::result(unsafe { libc::sched_setscheduler(thread, libc::SCHED_FIFO, &lowest) }).map(drop)
}

/// Gives Linux the free memory that the allocator would otherwise keep, which after compiling
/// something large is much.
pub fn release_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it touches only free memory.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// The CPU time of the calling thread.
pub fn own_cpu_time() -> Duration {
    let now = nix::time::ClockId::CLOCK_THREAD_CPUTIME_ID.now();
    now.map(Duration::from).unwrap_or_default()
}
