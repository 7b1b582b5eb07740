//! Loads a function's program, with the maps that all stages share.

use std::os::fd::{AsFd, BorrowedFd};

use crate::bpf::{Program, has_metadata, verify};
use crate::layout::{TP_STAGE_METADATA, TP_STAGE_STACKED, tp_stage};
use crate::lower::LowerTables;
use crate::{Dataplane, FunctionInstance, PortOptions, Result};

/// Loads an instance as a stage of a chain.
pub(super) fn stage(
    dataplane: &Dataplane,
    instance: &FunctionInstance,
    entry: &str,
    stage: &tp_stage,
    more_maps: &[(&str, BorrowedFd<'_>)],
) -> Result<Program> {
    let made = instance.made.as_ref().and_then(|it| it.object.as_deref());
    let object = made.unwrap_or(instance.function.object);
    stage_of(dataplane, instance, object, entry, stage, more_maps)
}

/// Likewise, from any build of its function.
pub(super) fn stage_of(
    dataplane: &Dataplane,
    instance: &FunctionInstance,
    object: &[u8],
    entry: &str,
    stage: &tp_stage,
    more_maps: &[(&str, BorrowedFd<'_>)],
) -> Result<Program> {
    let fragments: Vec<_> = dataplane.fragments.arrays("tp_fragments").collect();
    let mut maps = vec![("tp_cpu_slots", dataplane.cpu_slots.fd())];
    maps.extend(
        fragments
            .iter()
            .map(|(name, array)| (name.as_str(), array.fd())),
    );
    maps.extend(
        instance
            .arrays
            .iter()
            .map(|(name, array)| (*name, array.fd())),
    );
    let doorbell = instance
        .doorbell
        .as_ref()
        .and_then(|doorbell| doorbell.ring_buffer());
    maps.extend(doorbell.map(|fd| ("tp_punt_doorbell", fd)));
    maps.extend(
        dataplane
            .early
            .iter()
            .flat_map(|it| it.maps("tp_early_doorbell")),
    );
    maps.extend(
        dataplane
            .headroom
            .iter()
            .map(|map| ("tp_headroom", map.as_fd())),
    );
    if let Some(lowers) = (dataplane.lowers()).filter(|_| stage.flags & TP_STAGE_STACKED != 0) {
        // They come before the port's own, and so are found first.
        maps.push(("tp_queues", lowers.queues.fd()));
        maps.push(("tp_sockets", lowers.sockets.as_fd()));
    }
    maps.extend(more_maps);
    let constants = [
        (".rodata.stage", bytemuck::bytes_of(stage)),
        (".rodata.settings", bytemuck::cast_slice(&instance.settings)),
    ];
    match &instance.made {
        Some(made) if !instance.is_rust() => {
            Program::load_by(verify::load, made.name, object, entry, &constants, &maps)
        }
        Some(made) => Program::load(made.name, object, entry, &constants, &maps),
        None => Program::load(instance.function.name, object, entry, &constants, &maps),
    }
}

impl LowerTables {
    /// Loads the program that drops frames with hidden tags, for TC ingress of the port `options.index`.
    pub fn tag_check(&self, dataplane: &Dataplane, options: PortOptions) -> Result<Program> {
        self.load(dataplane, options, "tp_hidden_tags")
    }

    /// Loads the program for the lower device that is the port `options.index`.
    pub(super) fn program(&self, dataplane: &Dataplane, options: PortOptions) -> Result<Program> {
        self.load(dataplane, options, "tp_lower_head")
    }

    fn load(&self, dataplane: &Dataplane, options: PortOptions, entry: &str) -> Result<Program> {
        let object = include_bytes!(concat!(env!("OUT_DIR"), "/lower.bpf.o"));
        let mut stage = dataplane.stage(
            PortOptions {
                index: 0,
                ..options
            },
            false,
        );
        stage.port = options.index.into();
        // A test run would give the note back as a part of the frame.
        if has_metadata() && !options.replay {
            stage.flags |= TP_STAGE_METADATA;
        }
        let constants = [(".rodata.stage", bytemuck::bytes_of(&stage))];
        let maps = [
            ("tp_chains", self.chains.as_fd()),
            ("tp_lowers", self.ways.fd()),
            ("tp_hidden", self.hidden.fd()),
            ("tp_cpu_slots", dataplane.cpu_slots.fd()),
        ];
        Program::load("lower", object, entry, &constants, &maps)
    }
}
