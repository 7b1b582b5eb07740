//! Prints a listing page by page, so that a million entries need no memory.

use std::io::Write;

use anyhow::Result;
use serde::Serialize;

/// Continues a JSON array that has `listed` items, with one item on each line.
pub fn json_items(out: &mut impl Write, listed: usize, items: &[impl Serialize]) -> Result<()> {
    for (nth, item) in (listed..).zip(items) {
        let comma = if nth == 0 { "" } else { "," };
        write!(out, "{comma}\n{}", serde_json::to_string(item)?)?;
    }
    Ok(())
}
