//! The monotonic clock as BPF reads it.
//!
//! A time namespace shifts the clock of a process, but not that of its programs. Every time that
//! both sides compare, or that a later process may read, must come from here.

use std::fs;
use std::sync::LazyLock;

use nix::sys::time::TimeValLike;
use nix::time::ClockId;

const SECOND_NS: i64 = 1_000_000_000;

/// By how much this process's clock is ahead of the kernel's.
static OFFSET_NS: LazyLock<i64> = LazyLock::new(|| {
    let own = fs::read_link("/proc/self/ns/time").ok();
    // The file is about the namespace that a process's children get, which need not be its own.
    let parent = std::os::unix::process::parent_id().to_string();
    let tells =
        |process: &&str| fs::read_link(format!("/proc/{process}/ns/time_for_children")).ok() == own;
    let offsets = ["self", &parent].into_iter().find(tells);
    let offsets =
        offsets.and_then(|it| fs::read_to_string(format!("/proc/{it}/timens_offsets")).ok());
    offsets.as_deref().and_then(monotonic_offset).unwrap_or(0)
});

/// From the lines of `timens_offsets`: a clock, seconds, and nanoseconds that are never negative.
fn monotonic_offset(offsets: &str) -> Option<i64> {
    let line = offsets
        .lines()
        .find_map(|it| it.strip_prefix("monotonic"))?;
    let mut numbers = line.split_whitespace().map(|it| it.parse::<i64>().ok());
    Some(numbers.next()?? * SECOND_NS + numbers.next()??)
}

fn read(clock: ClockId) -> u64 {
    let time = clock.now().expect("both clocks always exist");
    (time.num_nanoseconds() - *OFFSET_NS) as u64
}

/// The clock that both engines read: monotonic, as of the last timer tick.
pub fn now_ns() -> u64 {
    read(ClockId::CLOCK_MONOTONIC_COARSE)
}

/// The same clock, to the nanosecond.
pub fn monotonic_ns() -> u64 {
    read(ClockId::CLOCK_MONOTONIC)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_offset_is_read_with_its_sign_and_its_fraction() {
        let offsets = "monotonic        -120 500000000\nboottime            7         0\n";
        assert_eq!(monotonic_offset(offsets), Some(-119_500_000_000));
    }
}
