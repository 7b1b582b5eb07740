//! A minimal XDP program, loaded with nothing but the `bpf` system call.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::{fmt, io};

use crate::error::require;
use crate::{Error, Interface, Receiver, Result, sys};

const CAPABILITIES: &str = "CAP_BPF and CAP_NET_ADMIN";

/// Where an XDP program runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hook {
    /// In the driver.
    Native,
    /// In the network stack. It works on every interface, slowly, and only in copy mode.
    Generic,
}

impl fmt::Display for Hook {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(match self {
            Self::Native => "native",
            Self::Generic => "generic",
        })
    }
}

/// An XDP program that hands every packet to its queue's socket, or to Linux if there is none.
///
/// It is detached when this is dropped or the process dies.
#[derive(Debug)]
pub struct Redirect {
    _link: OwnedFd,
    map: OwnedFd,
    interface: Interface,
    hook: Hook,
}

impl Redirect {
    /// Attaches the program at `hook`; `None` tries native, then generic.
    ///
    /// # Errors
    /// [`Error::Privilege`], [`Error::ProgramInTheWay`], [`Error::NoNativeXdp`].
    pub fn attach(interface: &Interface, hook: Option<Hook>) -> Result<Self> {
        let map = create_map(interface.rx_queues())
            .map_err(Error::privileged("create an XSKMAP", CAPABILITIES))?;
        let program = load(&map).map_err(Error::privileged("load an XDP program", CAPABILITIES))?;
        let attach = |hook| match link(&program, interface.index(), hook) {
            Ok(link) => Ok((link, hook)),
            Err(cause) => Err(refusal(interface, hook, cause)),
        };
        let (link, hook) = match attach(hook.unwrap_or(Hook::Native)) {
            Err(Error::NoNativeXdp { .. }) if hook.is_none() => attach(Hook::Generic),
            attached => attached,
        }?;
        Ok(Self {
            _link: link,
            map,
            interface: interface.clone(),
            hook,
        })
    }

    /// Where the program runs.
    pub fn hook(&self) -> Hook {
        self.hook
    }

    /// Sends the packets of `receiver`'s queue to it, until it closes or is removed.
    ///
    /// # Errors
    /// [`Error::Invalid`] if it is bound to another interface.
    pub fn insert(&self, receiver: &Receiver) -> Result<()> {
        const BPF_MAP_UPDATE_ELEM: u32 = 2;
        self.edit(
            BPF_MAP_UPDATE_ELEM,
            receiver,
            Some(&receiver.socket().as_raw_fd()),
        )
    }

    /// Gives the packets of `receiver`'s queue back to Linux.
    ///
    /// # Errors
    /// [`Error::Invalid`] if it is bound to another interface.
    pub fn remove(&self, receiver: &Receiver) -> Result<()> {
        const BPF_MAP_DELETE_ELEM: u32 = 3;
        self.edit(BPF_MAP_DELETE_ELEM, receiver, None)
    }

    fn edit(&self, command: u32, receiver: &Receiver, value: Option<&i32>) -> Result<()> {
        #[repr(C)]
        struct Element {
            map_fd: u32,
            padding: u32,
            key: u64,
            value: u64,
        }
        // The kernel would take the socket, and then drop its packets without counting them.
        let index = receiver.socket().interface().index();
        let allowed = "that of the program's interface";
        require(
            index == self.interface.index(),
            "the socket's ifindex",
            index,
            allowed,
        )?;
        let queue = receiver.socket().queue();
        let element = Element {
            map_fd: self.map.as_raw_fd() as u32,
            padding: 0,
            key: &raw const queue as u64,
            value: value.map_or(0, |value| std::ptr::from_ref(value) as u64),
        };
        // SAFETY: the kernel reads four bytes of key and of value, and both outlive the call.
        let edited = unsafe { bpf(command, &element) };
        edited
            .map(drop)
            .map_err(Error::privileged("update the XSKMAP", CAPABILITIES))
    }
}

fn refusal(interface: &Interface, hook: Hook, cause: io::Error) -> Error {
    let interface = interface.to_string();
    match cause.raw_os_error() {
        // EEXIST: the other program is at the other hook, or on an upper device.
        Some(libc::EBUSY | libc::EEXIST) => Error::ProgramInTheWay { interface },
        errno if hook == Hook::Native && errno != Some(libc::EPERM) => {
            Error::NoNativeXdp { interface, cause }
        }
        _ => Error::privileged("attach an XDP program", CAPABILITIES)(cause),
    }
}

fn create_map(queues: u32) -> io::Result<OwnedFd> {
    const BPF_MAP_CREATE: u32 = 0;
    const BPF_MAP_TYPE_XSKMAP: u32 = 17;
    let (key_size, value_size) = (4, 4);
    // SAFETY: the command follows no pointer, and returns a descriptor.
    unsafe {
        bpf_object(
            BPF_MAP_CREATE,
            &[BPF_MAP_TYPE_XSKMAP, key_size, value_size, queues],
        )
    }
}

#[repr(C)]
struct Instruction {
    opcode: u8,
    registers: u8,
    offset: i16,
    immediate: i32,
}

impl Instruction {
    fn new(opcode: u8, dst: u8, src: u8, offset: i16, immediate: i32) -> Self {
        // They are C bit fields, whose order follows the byte order.
        let registers = if cfg!(target_endian = "little") {
            src << 4 | dst
        } else {
            dst << 4 | src
        };
        Self {
            opcode,
            registers,
            offset,
            immediate,
        }
    }
}

/// `return bpf_redirect_map(&map, ctx->rx_queue_index, XDP_PASS);`
fn load(map: &OwnedFd) -> io::Result<OwnedFd> {
    const BPF_PROG_LOAD: u32 = 5;
    const BPF_PROG_TYPE_XDP: u32 = 6;
    const BPF_PSEUDO_MAP_FD: u8 = 1;
    #[repr(C)]
    struct Load {
        prog_type: u32,
        insn_cnt: u32,
        insns: u64,
        license: u64,
        log_version_and_flags: [u32; 6],
        prog_name: [u8; 16],
    }
    let program = [
        Instruction::new(0x61, 2, 1, 16, 0), // r2 = ctx->rx_queue_index
        Instruction::new(0x18, 1, BPF_PSEUDO_MAP_FD, 0, map.as_raw_fd()), // r1 = &map,
        Instruction::new(0x00, 0, 0, 0, 0),  // which takes two slots
        Instruction::new(0xb7, 3, 0, 0, 2),  // r3 = XDP_PASS
        Instruction::new(0x85, 0, 0, 0, 51), // r0 = bpf_redirect_map(r1, r2, r3)
        Instruction::new(0x95, 0, 0, 0, 0),  // return r0
    ];
    let load = Load {
        prog_type: BPF_PROG_TYPE_XDP,
        insn_cnt: program.len() as u32,
        insns: program.as_ptr() as u64,
        license: c"Dual MIT/GPL".as_ptr() as u64,
        log_version_and_flags: [0; 6],
        prog_name: *b"twinpath_xsk\0\0\0\0",
    };
    // SAFETY: the kernel reads `program` and a C string, and returns a descriptor.
    unsafe { bpf_object(BPF_PROG_LOAD, &load) }
}

fn link(program: &OwnedFd, ifindex: u32, hook: Hook) -> io::Result<OwnedFd> {
    const BPF_LINK_CREATE: u32 = 28;
    const BPF_XDP: u32 = 37;
    const XDP_FLAGS_SKB_MODE: u32 = 1 << 1;
    const XDP_FLAGS_DRV_MODE: u32 = 1 << 2;
    let flags = match hook {
        Hook::Native => XDP_FLAGS_DRV_MODE,
        Hook::Generic => XDP_FLAGS_SKB_MODE,
    };
    // SAFETY: the command follows no pointer, and returns a descriptor.
    unsafe {
        bpf_object(
            BPF_LINK_CREATE,
            &[program.as_raw_fd() as u32, ifindex, BPF_XDP, flags],
        )
    }
}

/// # Safety
/// `attr` must be the start of `command`'s member of `union bpf_attr`, with valid pointers. The
/// kernel takes the rest as zero.
unsafe fn bpf<T>(command: u32, attr: &T) -> io::Result<libc::c_long> {
    // SAFETY: the caller's promise.
    sys::check(unsafe { libc::syscall(libc::SYS_bpf, command, attr, size_of::<T>()) })
}

/// # Safety
/// As for [`bpf`], and `command` must return a new descriptor.
unsafe fn bpf_object<T>(command: u32, attr: &T) -> io::Result<OwnedFd> {
    // SAFETY: the caller's promise.
    unsafe { Ok(OwnedFd::from_raw_fd(bpf(command, attr)? as i32)) }
}
