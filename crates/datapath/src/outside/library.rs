//! The native half: a shared library, loaded from the bytes that were checked.

use std::ffi::{CStr, CString, c_void};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, FromRawFd};

use super::{Mistake, abi, mistake};
use crate::Array;
use crate::entry::{tp_batch, tp_instance};
use crate::layout::{self, tp_stage};

pub(super) fn stage(stage: &tp_stage) -> abi::tp_stage {
    let replay = stage.flags & layout::TP_STAGE_REPLAY != 0;
    abi::tp_stage {
        flags: if replay { abi::TP_STAGE_REPLAY } else { 0 },
        ports: stage.ports,
    }
}

/// A file in memory, which nobody else can change.
pub(super) fn memory_file() -> io::Result<File> {
    // SAFETY: the name is a C string.
    match unsafe { libc::memfd_create(c"twinpath-function".as_ptr(), libc::MFD_CLOEXEC) } {
        -1 => Err(io::Error::last_os_error()),
        // SAFETY: the descriptor is new, and ours.
        fd => Ok(unsafe { File::from_raw_fd(fd) }),
    }
}

struct Library {
    handle: *mut c_void,
    /// `dlopen` knows a library by its path, so no other may get this descriptor's number.
    _file: File,
}

impl Drop for Library {
    fn drop(&mut self) {
        // SAFETY: the handle is open, and no chain has the function any more.
        unsafe { libc::dlclose(self.handle) };
    }
}

impl Library {
    fn open(bytes: &[u8]) -> io::Result<Self> {
        let mut file = memory_file()?;
        file.write_all(bytes)?;
        let path = CString::new(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
        // SAFETY: none that can be checked. Whoever names a function's file trusts its code.
        let handle = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL) };
        if handle.is_null() {
            // SAFETY: after a failure there is a message, which is this thread's own.
            let cause = unsafe { CStr::from_ptr(libc::dlerror()) };
            return Err(io::Error::other(cause.to_string_lossy()));
        }
        Ok(Self {
            handle,
            _file: file,
        })
    }
}

/// A library's function, with the settings of one instance.
pub(super) struct Native {
    run: unsafe extern "C" fn(*const abi::tp_instance, *mut abi::tp_batch),
    instance: abi::tp_instance,
    _settings: Box<[u64]>,
    /// For each of its slots that is in use: the slot of the engine's instance with that array.
    slots: Vec<(usize, usize)>,
    _library: Library,
}

// SAFETY: its pointers are into what it owns, and it is not changed once it is made.
unsafe impl Send for Native {}
// SAFETY: as above.
unsafe impl Sync for Native {}

impl Native {
    /// Loads the code, and finds its arrays among `arrays` by their names. Each batch comes with
    /// the counters and then those arrays, or copies of them.
    pub fn load(
        bytes: &[u8],
        settings: &[u64],
        arrays: &[(String, Array)],
    ) -> Result<Self, Mistake> {
        let failed = |cause: &dyn std::fmt::Display| {
            let message = format!("cannot load the function's native code: {cause}");
            mistake(message, "build it again with `twinpath build`")
        };
        let library = Library::open(bytes).map_err(|cause| failed(&cause))?;
        // SAFETY: the handle is open, and by the interface this symbol is a `tp_function`.
        let function = unsafe {
            libc::dlsym(library.handle, c"tp_outside".as_ptr())
                .cast::<abi::tp_function>()
                .as_ref()
        };
        let function = function.ok_or_else(|| failed(&"it has no function"))?;
        let run = function.run.ok_or_else(|| failed(&"it has no function"))?;
        let settings = Box::<[u64]>::from(settings);
        // SAFETY: all zeroes is null pointers and empty spans.
        let mut instance: abi::tp_instance = unsafe { std::mem::zeroed() };
        instance.settings = settings.as_ptr().cast();
        let mut slots = vec![(0, 0)];
        for (slot, info) in function.arrays.into_iter().enumerate().skip(1) {
            // SAFETY: each points to a constant, whose name is null or a string literal.
            let Some((name, size)) = (unsafe {
                let info = &*info;
                (!info.name.is_null()).then(|| (CStr::from_ptr(info.name), info.element_size))
            }) else {
                continue;
            };
            let found = arrays
                .iter()
                .position(|(given, _)| given.as_bytes() == name.to_bytes());
            // A table's head may have grown since the build.
            let fits = |array: &Array| {
                array.element_size() == size as usize
                    || (array.count() == 1 && array.element_size() > size as usize)
            };
            let Some(given) = found.filter(|&given| fits(&arrays[given].1)) else {
                return Err(failed(&format!("{name:?} is not as the file describes it")));
            };
            slots.push((slot, given + 1));
        }
        Ok(Self {
            run,
            instance,
            _settings: settings,
            slots,
            _library: library,
        })
    }

    pub fn run(&self, engine: &tp_instance, batch: &mut tp_batch) {
        // SAFETY: it is plain pointers and numbers.
        let mut instance = unsafe { std::ptr::read(&self.instance) };
        for &(ours, theirs) in &self.slots {
            let (span, given) = (&mut instance.arrays[ours], &engine.arrays[theirs]);
            (span.base, span.count) = (given.base, given.count);
        }
        let mut outside = abi::tp_batch {
            stage: stage(&batch.stage),
            lane: batch
                .lane
                .wrapping_byte_add(std::mem::offset_of!(layout::tp_lane, number))
                .cast(),
            owner: batch.owner,
            active_count: batch.active_count,
            frames: batch.active[0].cast(),
            active: batch.active.as_mut_ptr().cast(),
        };
        // SAFETY: the frames begin as the interface's do, which `frozen.h` asserts.
        unsafe { (self.run)(&instance, &mut outside) };
        batch.active_count = outside.active_count;
    }
}
