//! A namespace's own view of `/sys/class/net`.

use anyhow::Result;
use twinpath_lab::Namespace;

use crate::fixture::succeed;

/// The `napi_defer_hard_irqs` and `gro_flush_timeout` of an interface.
pub fn deferral(namespace: &Namespace, name: &str) -> Result<Vec<u32>> {
    let script = r#"mount -t sysfs sys /sys && cd "/sys/class/net/$1" &&
        cat napi_defer_hard_irqs gro_flush_timeout"#;
    let mut unshare = namespace.command("unshare");
    let text = succeed(unshare.args(["--mount", "sh", "-c", script, "sh", name]))?;
    text.lines().map(|line| Ok(line.parse()?)).collect()
}
