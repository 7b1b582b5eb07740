//! Free frames that no worker holds.
//!
//! A frame is freed by whichever worker sees its transmission complete, so frames drift from one
//! worker to another. Each keeps a stock between two marks, and trades here in bulk.

use std::sync::Mutex;

use twinpath_datapath::user::BATCH;
use twinpath_xsk::Frame;

use super::lock;

const LEAST_KEPT: usize = BATCH;
pub(super) const MOST_KEPT: usize = 8 * BATCH;

pub(super) struct Pool(Mutex<Vec<Frame>>);

impl Pool {
    /// It never allocates for up to `capacity` frames.
    pub fn new(mut frames: Vec<Frame>, capacity: usize) -> Self {
        frames.reserve(capacity - frames.len());
        Self(Mutex::new(frames))
    }

    pub fn count(&self) -> usize {
        lock(&self.0).len()
    }

    /// Brings `stock` to the middle between the marks, if it is beyond one.
    pub fn balance(&self, stock: &mut Vec<Frame>) {
        const MIDDLE: usize = (LEAST_KEPT + MOST_KEPT) / 2;
        if stock.len() > MOST_KEPT {
            // The last were freed last, and are the likeliest to be in this core's cache.
            lock(&self.0).extend(stock.drain(..stock.len() - MIDDLE));
        } else if stock.len() < LEAST_KEPT {
            let mut pool = lock(&self.0);
            let from = pool.len().saturating_sub(MIDDLE - stock.len());
            stock.extend(pool.drain(from..));
        }
    }
}
