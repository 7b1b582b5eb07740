//! The native half: a shared library, loaded from the bytes that were checked.

use std::ffi::{CStr, CString, c_void};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::ptr::NonNull;

use nix::sys::memfd::{MFdFlags, memfd_create};

use super::{Mistake, mistake};
use crate::entry::{tp_batch, tp_function, tp_instance};
use crate::{Array, Dataplane, Result};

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
        // Nobody else can change a file in memory.
        let mut file = File::from(memfd_create(c"twinpath-function", MFdFlags::MFD_CLOEXEC)?);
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

/// A library's function.
pub(super) struct Native {
    run: unsafe extern "C" fn(*const tp_instance, *mut tp_batch),
    /// After the counters: the name and the element size of the array in each slot.
    slots: Vec<Option<(String, usize)>>,
    _library: Library,
}

// SAFETY: any thread may call and close a library, and this is not changed once it is made.
unsafe impl Send for Native {}
// SAFETY: as above.
unsafe impl Sync for Native {}

fn unloadable(cause: impl std::fmt::Display) -> Mistake {
    let message = format!("cannot load the function's native code: {cause}");
    mistake(message, "build it again with `twinpath build`")
}

impl Native {
    pub fn load(bytes: &[u8]) -> Result<Self, Mistake> {
        let library = Library::open(bytes).map_err(unloadable)?;
        // SAFETY: the handle is open, and `plugin.c` makes this symbol a `tp_function`.
        let function = unsafe {
            libc::dlsym(library.handle, c"tp_plugin".as_ptr())
                .cast::<tp_function>()
                .as_ref()
        };
        let function = function.ok_or_else(|| unloadable("it has no function"))?;
        let slots = function.arrays[1..].iter().map(|&info| {
            // SAFETY: each points to a constant, whose name is null or a string literal.
            unsafe {
                let name = CStr::from_ptr(NonNull::new((*info).name.cast_mut())?.as_ptr())
                    .to_string_lossy();
                Some((name.into_owned(), (*info).element_size as usize))
            }
        });
        Ok(Self {
            run: (function.run).ok_or_else(|| unloadable("it has no function"))?,
            slots: slots.collect(),
            _library: library,
        })
    }

    /// `arrays` in the order of the slots. Where the author's own use of `__COUNTER__` has left a
    /// slot free, there is a filler.
    pub fn arrange(
        &self,
        dataplane: &Dataplane,
        arrays: &[(String, Array)],
    ) -> Result<Vec<(String, Array)>> {
        let used = self.slots.iter().rposition(Option::is_some);
        let slots = self.slots[..used.map_or(0, |last| last + 1)].iter();
        let arranged = slots.map(|slot| {
            let Some((name, size)) = slot else {
                return Ok((String::new(), dataplane.array::<u64>(1)?.share()));
            };
            let fits = |it: &&(String, Array)| it.0 == *name && it.1.element_size() == *size;
            let misfit = || unloadable(format!("{name:?} is not as the file describes it"));
            Ok(arrays.iter().find(fits).ok_or_else(misfit)?.clone())
        });
        arranged.collect()
    }

    /// # Safety
    /// `instance` must have the function's settings, and the arrays that [`Self::arrange`] gave or
    /// copies of them. `batch` must be as a chain gives it.
    pub unsafe fn run(&self, instance: &tp_instance, batch: &mut tp_batch) {
        // SAFETY: by the file's fingerprint, the library has the same structs.
        unsafe { (self.run)(instance, batch) }
    }
}
