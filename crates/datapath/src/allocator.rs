//! Where tables get their memory and their seeds.

use std::sync::Mutex;

use crate::Memory;
use crate::layout::tp_seed;

/// Makes arrays, and the seeds of their hashes.
pub(crate) struct Allocator {
    pub(crate) memory: Memory,
    /// Absent where senders must not be able to guess the seeds.
    repeatable: Option<Mutex<fastrand::Rng>>,
}

impl Allocator {
    pub(crate) fn secret() -> Self {
        let (memory, repeatable) = (Memory::Shared, None);
        Self { memory, repeatable }
    }

    pub(crate) fn is_repeatable(&self) -> bool {
        self.repeatable.is_some()
    }

    pub(crate) fn repeatable(memory: Memory) -> Self {
        let repeatable = Some(Mutex::new(fastrand::Rng::with_seed(1)));
        Self { memory, repeatable }
    }

    pub(crate) fn seed(&self) -> tp_seed {
        let mut seed = tp_seed { key: [0; 10] };
        let bytes = bytemuck::bytes_of_mut(&mut seed);
        match &self.repeatable {
            Some(rng) => rng.lock().expect("nothing panics with it").fill(bytes),
            None => getrandom::fill(bytes).expect("Linux has random numbers"),
        }
        seed
    }
}
