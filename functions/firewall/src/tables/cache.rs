//! Makes room for the verdict cache before the trees.

use twinpath_datapath::layout::{self, fw_cache_load, fw_cache_set};

use super::ranked::MAX_PER_CPU_BYTES;
use super::{Error, MAX_RULES, Tables};

/// For each CPU slot. More would crowd the rest out of a core's own cache.
const BYTES: usize = 256 << 10;

// An entry has 27 bits for a verdict and its sign.
const _: () = assert!(MAX_RULES << layout::FW_RANK_SHIFT < 1 << 26);

pub fn compile(tables: &mut Tables<'_>, is_wanted: bool) -> Result<(), Error> {
    let (dataplane, slots) = (tables.dataplane, tables.dataplane.cpu_slot_count());
    let bytes = BYTES.min(MAX_PER_CPU_BYTES / slots.next_power_of_two());
    let slots = if is_wanted { slots } else { 0 };
    let sets = usize::from(is_wanted) * bytes / size_of::<fw_cache_set>();
    tables.settings.cache_sets = sets as u32;
    let cache = dataplane.array::<fw_cache_set>(sets * slots)?.share();
    let loads = dataplane.array::<fw_cache_load>(slots)?.share();
    (tables.arrays).extend([("fw_cache", cache), ("fw_cache_loads", loads)]);
    Ok(())
}
