//! The control code's end of `c/core/host_conntrack.h`.

use std::net::IpAddr;
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::Zeroable;

use crate::address_filter::fold;
use crate::layout::{host_conntrack, tp_address_filter};
use crate::{Array, ArrayMut, Memory, Result};

/// The TCP connections whose FIN and RST go through Linux. A clone is the same set.
#[derive(Clone)]
pub struct HostConntrack(Array);

impl HostConntrack {
    pub(crate) fn new(memory: Memory) -> Result<Self> {
        Ok(Self(ArrayMut::<host_conntrack>::new(memory, 1)?.share()))
    }

    /// For a function that includes the header.
    pub fn array(&self) -> (&'static str, Array) {
        ("host_conntrack", self.0.clone())
    }

    /// Those between each of these pairs of hosts, and by chance a few more. False if there is none.
    pub fn set(&self, pairs: impl IntoIterator<Item = [IpAddr; 2]>) -> bool {
        let mut filter = tp_address_filter::zeroed();
        (pairs.into_iter()).for_each(|[one, other]| filter.add(fold(one) ^ fold(other)));
        let has_any = filter.word.iter().any(|&word| word != 0);
        let known = host_conntrack {
            has_any: has_any.into(),
            pairs: filter,
        };
        self.0.write(0, &known);
        has_any
    }

    pub fn set_all(&self) {
        (self.0.words().iter()).for_each(|word| word.store(u64::MAX, Relaxed));
    }
}
