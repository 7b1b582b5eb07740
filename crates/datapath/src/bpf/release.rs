//! What only the running kernel's version tells.

use std::sync::LazyLock;

use twinpath_linux::Kernel;

/// `None` if the version cannot be read.
static KERNEL: LazyLock<Option<Kernel>> = LazyLock::new(|| Kernel::running().ok());

pub(crate) fn tells_features() -> bool {
    KERNEL.as_ref().is_none_or(Kernel::tells_xdp_features)
}

/// Whether `XDP_TX` on a veth may fail to wake a peer that has GRO and no program. A redirect does
/// wake it, and costs more. Some stable kernels have the fix, f16b8c6a656e, but none says so.
pub(crate) fn veth_loses_tx() -> bool {
    KERNEL.as_ref().is_none_or(|it| !it.is_at_least([7, 3]))
}
