//! Loads one program of an embedded object, with our maps in the place of its own.

use std::cell::RefCell;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Once;

use super::{back_edges, verify};
use libbpf_rs::{AsRawLibbpf, Object, ObjectBuilder, OpenObject, PrintLevel, libbpf_sys as bpf};

use crate::error::check;
use crate::layout::{TP_STAGE_STACKED, tp_stage};
use crate::{Dataplane, Error, Instance, Result, Verdict, early};

/// How much of the verifier's log an error shows.
const LOG_LINES: usize = 30;

thread_local! {
    static MESSAGES: RefCell<String> = const { RefCell::new(String::new()) };
}

/// Keeps libbpf from printing: its messages go into errors.
pub(super) fn catch_messages() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let keep = |_, message: String| MESSAGES.with_borrow_mut(|all| all.push_str(&message));
        libbpf_rs::set_print(Some((PrintLevel::Warn, keep)));
    });
}

/// Runs calls of libbpf. A failure comes with the end of what libbpf said meanwhile.
pub(crate) fn with_messages<T>(
    calls: impl FnOnce() -> libbpf_rs::Result<T>,
) -> std::result::Result<T, String> {
    catch_messages();
    MESSAGES.take();
    calls().map_err(|error| {
        let log = format!("{}{error:#}", MESSAGES.take());
        let lines: Vec<_> = log.lines().collect();
        lines[lines.len().saturating_sub(LOG_LINES)..].join("\n")
    })
}

pub struct Program(OwnedFd);

impl AsFd for Program {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Program {
    /// Loads the program `entry`. Sections of `constants` get their bytes, `maps` replace those of
    /// their names, and other maps are left out.
    pub fn load(
        function: &'static str,
        object: &[u8],
        entry: &str,
        constants: &[(&str, &[u8])],
        maps: &[(&str, BorrowedFd<'_>)],
    ) -> Result<Self> {
        let verify = |object: OpenObject| object.load().map(Ok);
        Self::load_by(verify, function, object, entry, constants, maps)
    }

    /// Likewise. `verify` hands the prepared object to the kernel, and may explain a refusal.
    fn load_by(
        verify: fn(OpenObject) -> libbpf_rs::Result<Result<Object, String>>,
        function: &'static str,
        object: &[u8],
        entry: &str,
        constants: &[(&str, &[u8])],
        maps: &[(&str, BorrowedFd<'_>)],
    ) -> Result<Self> {
        let load = || {
            let mut object = ObjectBuilder::default().open_memory(object)?;
            for mut program in object.progs_mut() {
                program.set_autoload(program.name() == entry);
            }
            for mut map in object.maps_mut() {
                let name = map.name().to_string_lossy().into_owned();
                if let Some((_, bytes)) = constants.iter().find(|(section, _)| *section == name) {
                    map.set_initial_value(bytes)?;
                } else if let Some((_, fd)) = maps.iter().find(|(given, _)| *given == name) {
                    map.reuse_fd(*fd)?;
                } else if !name.contains(".rodata") {
                    map.set_autocreate(false)?;
                }
            }
            // SAFETY: the object is open, and ours alone.
            let prepared = unsafe { bpf::bpf_object__prepare(object.as_libbpf_object().as_ptr()) };
            if prepared < 0 {
                return Err(libbpf_rs::Error::from_raw_os_error(-prepared));
            }
            for program in object.progs().filter(|program| program.autoload()) {
                // SAFETY: the object has just been prepared.
                unsafe { back_edges::pad(program.as_libbpf_object()) }?;
            }
            let object = match verify(object)? {
                Ok(object) => object,
                Err(explanation) => return Ok(Err(explanation)),
            };
            let program = object.progs().find(|program| program.name() == entry);
            let program = program.expect("the object has the entry that its loader names");
            Ok(Ok(program.as_fd().try_clone_to_owned()?))
        };
        let verified = with_messages(load).map_err(|log| Error::Refused { function, log })?;
        verified.map(Self).map_err(|explanation| Error::Unverified {
            function,
            explanation,
        })
    }

    pub(super) fn describe(&self) -> Result<bpf::bpf_prog_info> {
        let mut info = bpf::bpf_prog_info::default();
        let mut size = size_of_val(&info) as u32;
        // SAFETY: the kernel writes `size` bytes at most, and follows no null pointer in `info`.
        let result =
            unsafe { bpf::bpf_prog_get_info_by_fd(self.0.as_raw_fd(), &mut info, &mut size) };
        check(result, || "describe a BPF program".into()).map(|_| info)
    }

    /// How much of the verifier's budget of a million instructions it took.
    pub fn verified_instructions(&self) -> Result<u32> {
        Ok(self.describe()?.verified_insns)
    }

    /// Runs an XDP program on `frame`, `repeat` times over, with no interface. Gives the last
    /// verdict, and leaves in `frame` what the program made of it.
    pub fn run(&self, frame: &mut Vec<u8>, repeat: u32) -> Result<Verdict> {
        let mut output = [0; 4096];
        let mut options = bpf::bpf_test_run_opts {
            sz: size_of::<bpf::bpf_test_run_opts>() as _,
            data_in: frame.as_ptr().cast(),
            data_size_in: frame.len() as u32,
            data_out: output.as_mut_ptr().cast(),
            data_size_out: output.len() as u32,
            repeat: repeat as i32,
            ..Default::default()
        };
        // SAFETY: both buffers have the sizes given, and outlive the call.
        let result = unsafe { bpf::bpf_prog_test_run_opts(self.0.as_raw_fd(), &mut options) };
        check(result, || "run a BPF program on a frame".into())?;
        frame.clear();
        frame.extend_from_slice(&output[..options.data_size_out as usize]);
        Ok(match options.retval {
            bpf::XDP_PASS => Verdict::Linux,
            bpf::XDP_TX => Verdict::Bounce,
            bpf::XDP_REDIRECT => Verdict::Redirect,
            _ => Verdict::Drop,
        })
    }
}

/// Loads an instance as a stage of a chain.
pub(super) fn stage(
    dataplane: &Dataplane,
    instance: &Instance,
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
    instance: &Instance,
    object: &[u8],
    entry: &str,
    stage: &tp_stage,
    more_maps: &[(&str, BorrowedFd<'_>)],
) -> Result<Program> {
    let fragments: Vec<_> = dataplane.fragments.arrays("tp_fragments").collect();
    let mut maps = vec![("tp_lanes", dataplane.lanes.fd())];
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
    maps.extend(doorbell.map(|fd| ("tp_punt_bell", fd)));
    maps.extend(dataplane.early.iter().flat_map(early::Writer::maps));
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
