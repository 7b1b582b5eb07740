//! The memory behind a UMEM: on the largest pages there are, near the NIC.

use std::ptr::NonNull;
use std::{fmt, fs, io};

use crate::sys::Mapping;

const HUGE_PAGE: usize = 2 << 20;

/// The pages behind a [`Umem`](crate::Umem).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pages {
    /// 2 MiB pages from the pool that `vm.nr_hugepages` reserves.
    Huge,
    /// Transparent huge pages were asked for; the kernel gives as many as it can find.
    Transparent,
    /// Ordinary pages.
    Normal,
}

impl fmt::Display for Pages {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(match self {
            Self::Huge => "huge pages",
            Self::Transparent => "transparent huge pages",
            Self::Normal => "normal pages",
        })
    }
}

/// Zeroed, page-aligned memory.
#[derive(Debug)]
pub struct Memory {
    mapping: Mapping,
    /// Bytes of the mapping before the first huge page boundary.
    skip: usize,
    pub pages: Pages,
    pub node: Option<u32>,
}

impl Memory {
    pub fn new(len: usize, huge: bool, node: Option<u32>) -> io::Result<Self> {
        if !huge {
            return Ok(Self::place(Mapping::private(len, 0)?, Pages::Normal, node));
        }
        let len = len.next_multiple_of(HUGE_PAGE);
        Self::reserved(len, node).or_else(|_| Self::transparent(len, node))
    }

    fn reserved(len: usize, node: Option<u32>) -> io::Result<Self> {
        let mapping = Mapping::private(len, libc::MAP_HUGETLB | libc::MAP_HUGE_2MB)?;
        let memory = Self::place(mapping, Pages::Huge, node);
        // A cgroup's limit on huge pages bites at the first touch. Better an error now than
        // SIGBUS later.
        memory.mapping.advise(libc::MADV_POPULATE_WRITE)?;
        Ok(memory)
    }

    fn transparent(len: usize, node: Option<u32>) -> io::Result<Self> {
        let mapping = Mapping::private(len + HUGE_PAGE, 0)?;
        // The advice is accepted even where it will never be followed.
        let enabled = fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled");
        let advised = mapping.advise(libc::MADV_HUGEPAGE).is_ok()
            && !enabled.is_ok_and(|setting| setting.contains("[never]"));
        let pages = if advised {
            Pages::Transparent
        } else {
            Pages::Normal
        };
        let skip = mapping.start().addr().get().wrapping_neg() % HUGE_PAGE;
        Ok(Self {
            skip,
            ..Self::place(mapping, pages, node)
        })
    }

    fn place(mapping: Mapping, pages: Pages, node: Option<u32>) -> Self {
        // Containers often forbid `mbind`, and memory on the wrong node still works.
        let node = node.filter(|&node| mapping.prefer_node(node).is_ok());
        Self {
            mapping,
            skip: 0,
            pages,
            node,
        }
    }

    #[inline]
    pub fn start(&self) -> NonNull<u8> {
        // SAFETY: `skip` is zero, or less than the huge page that was mapped in excess.
        unsafe { self.mapping.start().add(self.skip) }
    }
}
