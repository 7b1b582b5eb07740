//! What only the running kernel's version tells.

use std::sync::LazyLock;

/// `None` if the version cannot be read.
fn is_at_least(version: [u32; 2]) -> Option<bool> {
    static RELEASE: LazyLock<Option<String>> =
        LazyLock::new(|| std::fs::read_to_string("/proc/sys/kernel/osrelease").ok());
    let numbers = RELEASE.as_ref()?.split(|c: char| !c.is_ascii_digit());
    Some(numbers.map_while(|it| it.parse::<u32>().ok()).ge(version))
}

/// Whether it says what a driver can do with XDP. An older kernel must not be asked: for each
/// question it would run `modprobe`, and wait.
pub(super) fn tells_features() -> bool {
    is_at_least([6, 3]).unwrap_or(true)
}

/// Whether `XDP_TX` on a veth may fail to wake a peer that has GRO and no program. A redirect does
/// wake it, and costs more. Some stable kernels have the fix, f16b8c6a656e, but none says so.
pub(crate) fn veth_loses_tx() -> bool {
    !is_at_least([7, 3]).unwrap_or(false)
}
