//! A short list of indices that needs no allocation.

use std::fmt;
use std::ops::Deref;

use serde::{Serialize, Serializer};

/// Up to `N` indices, read as a slice.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Indices<const N: usize> {
    len: u8,
    items: [u8; N],
}

impl<const N: usize> Indices<N> {
    /// `None` if there are more than `N`.
    pub fn new(indices: &[u8]) -> Option<Self> {
        let mut items = [0; N];
        items.get_mut(..indices.len())?.copy_from_slice(indices);
        let len = indices.len().try_into().ok()?;
        Some(Self { len, items })
    }
}

impl<const N: usize> Default for Indices<N> {
    fn default() -> Self {
        Self {
            len: 0,
            items: [0; N],
        }
    }
}

impl<const N: usize> Deref for Indices<N> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.items[..usize::from(self.len)]
    }
}

impl<const N: usize> fmt::Debug for Indices<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}

impl<const N: usize> Serialize for Indices<N> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.iter())
    }
}
