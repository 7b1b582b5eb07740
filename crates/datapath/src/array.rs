//! Arrays that BPF programs and this process both address.

use std::marker::PhantomData;
use std::num::NonZeroUsize;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytemuck::Pod;
use libbpf_rs::libbpf_sys as bpf;
use nix::sys::mman::{self, MapFlags, ProtFlags};

use crate::bpf::syscall::{MapShape, create_map, describe_map};
use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    /// In BPF maps, for both engines.
    Shared,
    /// In this process, for the user engine alone. It needs no privilege.
    Private,
}

struct Mapping {
    base: NonNull<u8>,
    len: u32,
    element_size: usize,
    map: Option<OwnedFd>,
}

// SAFETY: the mapping belongs to no thread. `ArrayMut` hands out references under the borrow
// rules, and `Array` makes only atomic accesses.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    fn new(memory: Memory, element_size: usize, len: usize) -> Result<Self> {
        let what = || format!("allocate a table of {} MiB", (len * element_size) >> 20);
        let len = u32::try_from(len.max(1)).map_err(|_| Error::System {
            what: what(),
            cause: std::io::Error::from_raw_os_error(libc::E2BIG),
        })?;
        let shape = MapShape {
            kind: bpf::BPF_MAP_TYPE_ARRAY,
            value_size: element_size as u32,
            entries: len,
            flags: bpf::BPF_F_MMAPABLE,
            ..MapShape::default()
        };
        let map = match memory {
            Memory::Shared => Some(create_map(c"tp_array", &shape, what)?),
            Memory::Private => None,
        };
        Self::of(map, element_size, len, what)
    }

    fn of(
        map: Option<OwnedFd>,
        element_size: usize,
        len: u32,
        what: impl FnOnce() -> String,
    ) -> Result<Self> {
        let Some(bytes) = NonZeroUsize::new(len as usize * element_size) else {
            return Err(Error::system(what(), nix::Error::EINVAL));
        };
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // Populated, or a worker would fault on each page: newer kernels map an array lazily.
        let shared = MapFlags::MAP_SHARED | MapFlags::MAP_POPULATE;
        // SAFETY: a new mapping, at an address of the kernel's choice.
        let base = unsafe {
            match &map {
                Some(map) => mman::mmap(None, bytes, access, shared, map, 0),
                None => mman::mmap_anonymous(None, bytes, access, MapFlags::MAP_PRIVATE),
            }
        };
        let base = base.map_err(|cause| Error::system(what(), cause))?.cast();
        Ok(Self {
            base,
            len,
            element_size,
            map,
        })
    }

    fn bytes(&self) -> usize {
        self.len as usize * self.element_size
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that `of` mapped, and nothing borrows it any more.
        let _ = unsafe { mman::munmap(self.base.cast(), self.bytes()) };
    }
}

/// An array that is being filled. No engine can see it yet, so it is a plain slice.
pub struct ArrayMut<T> {
    mapping: Mapping,
    element: PhantomData<T>,
}

impl<T: Pod> ArrayMut<T> {
    /// Makes `len` elements of zeroes, or one if `len` is 0, as BPF has no empty array.
    pub(crate) fn new(memory: Memory, len: usize) -> Result<Self> {
        const { assert!(size_of::<T>() > 0 && size_of::<T>() % 8 == 0) };
        let mapping = Mapping::new(memory, size_of::<T>(), len)?;
        Ok(Self {
            mapping,
            element: PhantomData,
        })
    }

    /// Gives the array to the engines.
    pub fn share(self) -> Array {
        Array(Arc::new(self.mapping))
    }
}

impl<T: Pod> Deref for ArrayMut<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        let Mapping { base, len, .. } = self.mapping;
        // SAFETY: `len` initialised, page-aligned elements, which only `self` can reach.
        unsafe { std::slice::from_raw_parts(base.as_ptr().cast(), len as usize) }
    }
}

impl<T: Pod> DerefMut for ArrayMut<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        let Mapping { base, len, .. } = self.mapping;
        // SAFETY: as in `deref`, and `self` is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(base.as_ptr().cast(), len as usize) }
    }
}

/// An array that the engines may be reading and writing. It is unmapped with its last clone.
#[derive(Clone)]
pub struct Array(Arc<Mapping>);

impl Array {
    /// For elements whose type is known only at run time.
    pub(crate) fn zeroed(memory: Memory, element_size: usize, len: usize) -> Result<Self> {
        assert!(element_size > 0 && element_size % 8 == 0);
        Ok(Self(Arc::new(Mapping::new(memory, element_size, len)?)))
    }

    /// Maps one that another process has made.
    pub(crate) fn of_map(map: OwnedFd) -> Result<Self> {
        let info = describe_map(map.as_fd())?;
        let what = || "map a pinned table".to_owned();
        if info.type_ != bpf::BPF_MAP_TYPE_ARRAY || info.value_size % 8 != 0 {
            let cause = std::io::ErrorKind::InvalidData.into();
            return Err(Error::System {
                what: what(),
                cause,
            });
        }
        let mapping = Mapping::of(Some(map), info.value_size as usize, info.max_entries, what)?;
        Ok(Self(Arc::new(mapping)))
    }

    /// The kernel's number for it.
    pub(crate) fn id(&self) -> Result<u32> {
        Ok(describe_map(self.fd())?.id)
    }

    pub(crate) fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// The number of elements, which is at least 1.
    pub fn count(&self) -> usize {
        self.0.len as usize
    }

    pub fn bytes(&self) -> usize {
        self.0.bytes()
    }

    /// The whole array, word by word.
    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is page-aligned and a whole number of words, and lives as long as
        // `self`. Since `share`, Rust reaches it only through these atomics.
        unsafe { std::slice::from_raw_parts(self.0.base.as_ptr().cast(), self.bytes() / 8) }
    }

    /// Copies the `index`th `T`. Each word is whole, but an engine may write between two words.
    pub fn read<T: Pod>(&self, index: usize) -> T {
        self.read_at(index * size_of::<T>())
    }

    pub(crate) fn read_at<T: Pod>(&self, offset: usize) -> T {
        const { assert!(size_of::<T>() % 8 == 0) };
        let mut value = T::zeroed();
        let words = &self.words()[offset / 8..][..size_of::<T>() / 8];
        for (bytes, word) in bytemuck::bytes_of_mut(&mut value)
            .chunks_exact_mut(8)
            .zip(words)
        {
            bytes.copy_from_slice(&word.load(Ordering::Relaxed).to_ne_bytes());
        }
        value
    }

    /// Replaces the `index`th `T`, word by word and in no order.
    pub fn write<T: Pod>(&self, index: usize, value: &T) {
        const { assert!(size_of::<T>() % 8 == 0) };
        let words = &self.words()[index * size_of::<T>() / 8..][..size_of::<T>() / 8];
        for (word, bytes) in words.iter().zip(bytemuck::bytes_of(value).chunks_exact(8)) {
            word.store(bytemuck::pod_read_unaligned(bytes), Ordering::Relaxed);
        }
    }

    pub(crate) fn element_size(&self) -> usize {
        self.0.element_size
    }

    pub(crate) fn span(&self) -> crate::entry::tp_span {
        crate::entry::tp_span {
            base: self.0.base.as_ptr().cast(),
            count: self.0.len,
        }
    }

    pub(crate) fn memory(&self) -> Memory {
        self.0
            .map
            .as_ref()
            .map_or(Memory::Private, |_| Memory::Shared)
    }

    pub(crate) fn fd(&self) -> BorrowedFd<'_> {
        self.0
            .map
            .as_ref()
            .expect("the kernel engine needs shared memory")
            .as_fd()
    }
}
