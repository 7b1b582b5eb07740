//! Spends CPU time and cache misses, and changes nothing.

use anyhow::Result;
use twinpath_core::claims::Claims;
use twinpath_core::config::walk::Walker;
use twinpath_core::function::{Build, Function, Section};
use twinpath_core::kind::{Kind, Naming, Parse};
use twinpath_datapath::{self as datapath, Dataplane, FunctionInstance, built_in, layout};

/// What `synthetic` spends on each packet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Demand {
    /// How often the TCP or UDP checksum is worked out.
    pub checksums: u32,
    /// The size of an array, of which one random cache line is read and written; 0 for none.
    pub memory_kib: u32,
}

impl Demand {
    /// The most of each.
    pub const MAX: Self = Self {
        checksums: layout::SYNTHETIC_MAX_CHECKSUMS,
        memory_kib: 1 << 20,
    };
}

/// A demand beyond [`Demand::MAX`] is cut down to that.
pub fn synthetic(dataplane: &Dataplane, demand: Demand) -> datapath::Result<FunctionInstance> {
    type Line = layout::synthetic_line;
    let kib = demand.memory_kib.min(Demand::MAX.memory_kib);
    let settings = layout::synthetic_settings {
        checksums: demand.checksums,
        lines: kib * (1024 / size_of::<Line>() as u32),
    };
    let lines = dataplane.array::<Line>(settings.lines as usize)?.share();
    let draws = dataplane.array::<Line>(dataplane.cpu_slot_count())?.share();
    let arrays = [("synthetic_lines", lines), ("synthetic_draws", draws)];
    FunctionInstance::new(dataplane, &built_in::SYNTHETIC, &settings, arrays)
}

pub struct SyntheticKind;

impl Kind for SyntheticKind {
    fn name(&self) -> &str {
        "synthetic"
    }

    fn naming(&self) -> Naming {
        Naming::Typed
    }

    fn parse(&self, walker: &mut Walker, &Parse { table, .. }: &Parse) -> Option<Box<dyn Section>> {
        walker.check_keys(table, &["checksums", "memory_kib"]);
        let mut number = |key, most| walker.integer(table.get(key)?, 0..=most);
        Some(Box::new(Demand {
            checksums: number("checksums", Demand::MAX.checksums).unwrap_or(0),
            memory_kib: number("memory_kib", Demand::MAX.memory_kib).unwrap_or(0),
        }))
    }
}

impl Section for Demand {
    fn claims(&self) -> Claims {
        Claims::Nothing
    }

    fn build(&self, build: &Build) -> Result<Box<dyn Function>> {
        Ok(Box::new(synthetic(build.dataplane, *self)?))
    }
}
