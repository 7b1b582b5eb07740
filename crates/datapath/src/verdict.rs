//! The outcome of a chain, in either engine.

/// Where a frame goes when the chain is done with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Drop,
    /// To Linux, as if it had just arrived.
    Linux,
    /// Back out of the port that it came in by.
    Bounce,
    /// Out of another port.
    Redirect,
}
