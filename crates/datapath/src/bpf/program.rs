//! Loads one program of an embedded object, with our maps in the place of its own.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use libbpf_rs::{AsRawLibbpf, Object, ObjectBuilder, OpenObject, libbpf_sys as bpf};

use super::back_edges;
use super::messages::with_messages;
use crate::error::check;
use crate::{Error, Result, Verdict};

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
    pub(crate) fn load_by(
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

    pub(crate) fn describe(&self) -> Result<bpf::bpf_prog_info> {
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
        let done = self.test_run(frame, &mut output, repeat)?;
        frame.clear();
        frame.extend_from_slice(&output[..done.data_size_out as usize]);
        Ok(match done.retval {
            bpf::XDP_PASS => Verdict::Linux,
            bpf::XDP_TX => Verdict::Bounce,
            bpf::XDP_REDIRECT => Verdict::Redirect,
            _ => Verdict::Drop,
        })
    }

    pub(crate) fn test_run(
        &self,
        frame: &[u8],
        output: &mut [u8],
        repeat: u32,
    ) -> Result<bpf::bpf_test_run_opts> {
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
        Ok(options)
    }
}
