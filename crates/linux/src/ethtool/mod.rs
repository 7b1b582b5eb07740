//! The ethtool ioctl. Any socket serves to make a request, which acts on that socket's namespace.

pub mod steering;

use std::io;
use std::os::fd::{AsFd, AsRawFd};

const ETHTOOL_GTXCSUM: u32 = 0x16;
const ETHTOOL_GFLAGS: u32 = 0x25;
const ETHTOOL_GGRO: u32 = 0x2b;
const ETHTOOL_GCHANNELS: u32 = 0x3c;
const ETHTOOL_GSTRINGS: u32 = 0x1b;
const ETHTOOL_GSSET_INFO: u32 = 0x37;
const ETHTOOL_GFEATURES: u32 = 0x3a;
const ETH_SS_FEATURES: u32 = 4;
const ETH_FLAG_TXVLAN: u32 = 1 << 7;
const ETH_FLAG_RXVLAN: u32 = 1 << 8;
const ETH_FLAG_NTUPLE: u32 = 1 << 27;

/// `struct ethtool_channels`, the largest argument of the commands above: the
/// command, four maxima, then the Rx, Tx, other and combined counts.
/// `struct ethtool_value` is its first two words.
type Words = [u32; 9];

/// How many Rx queues are in use. Fails if the driver does not say.
pub(crate) fn rx_queues(socket: impl AsFd, name: &str) -> io::Result<u32> {
    let [.., rx, _tx, _other, combined] = call(socket, name, ETHTOOL_GCHANNELS, 0)?;
    Ok(rx + combined)
}

/// How many queues that both receive and send the NIC could have.
pub fn max_combined_queues(socket: impl AsFd, name: &str) -> io::Result<u32> {
    let [_, _rx, _tx, _other, combined, ..] = call(socket, name, ETHTOOL_GCHANNELS, 0)?;
    Ok(combined)
}

/// One line of `ethtool -k`.
#[derive(Clone, Copy, Default)]
pub struct Feature {
    pub can_change: bool,
    pub on: bool,
}

/// A feature's number differs between kernels, so it is looked up by name.
pub fn feature(socket: impl AsFd, interface: &str, wanted: &str) -> io::Result<Feature> {
    /// The words of a name, and those that describe 32 features.
    const NAME: usize = 8;
    const BLOCK: usize = 4;
    let mut sets = [ETHTOOL_GSSET_INFO, 0, 1 << ETH_SS_FEATURES, 0, 0];
    // SAFETY: this is `struct ethtool_sset_info`, with a count for the one set that it names.
    unsafe { ioctl(&socket, interface, &mut sets) }?;
    let [.., count] = sets;

    let mut names = vec![0; 3 + count as usize * NAME];
    names[..3].copy_from_slice(&[ETHTOOL_GSTRINGS, ETH_SS_FEATURES, count]);
    // SAFETY: `struct ethtool_gstrings` has room for all features, whose number never changes.
    unsafe { ioctl(&socket, interface, &mut names) }?;
    let is_wanted = |name: &[u32]| {
        let bytes = name.iter().flat_map(|word| word.to_ne_bytes());
        bytes.take_while(|&byte| byte != 0).eq(wanted.bytes())
    };
    let Some(bit) = names[3..].chunks(NAME).position(is_wanted) else {
        return Ok(Feature::default());
    };

    let blocks = count.div_ceil(32);
    let mut features = vec![0; 2 + blocks as usize * BLOCK];
    features[..2].copy_from_slice(&[ETHTOOL_GFEATURES, blocks]);
    // SAFETY: `struct ethtool_gfeatures` is followed by the blocks that it announces.
    unsafe { ioctl(&socket, interface, &mut features) }?;
    let has = |word: usize| features[2 + bit / 32 * BLOCK + word] >> (bit % 32) & 1 != 0;
    Ok(Feature {
        can_change: has(0),
        on: has(2),
    })
}

/// Work that an interface can take over from the stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Offload {
    /// On a veth this leaves TCP and UDP checksums unfinished, which XDP cannot tell.
    TxChecksum,
    /// 802.1Q tags travel beside the frame, where XDP does not see them.
    Vlan,
    /// A veth takes redirected frames only with this on, or with an XDP program of its own.
    Gro,
    /// The half of `Vlan` that takes tags out of received frames.
    RxVlan,
    /// Rules that choose a queue. Turning it off deletes them all.
    Ntuple,
}

impl Offload {
    /// The command that reads the switch, and its bits in the answer. The next command sets it.
    fn location(self) -> (u32, u32) {
        match self {
            Self::TxChecksum => (ETHTOOL_GTXCSUM, 1),
            Self::Vlan => (ETHTOOL_GFLAGS, ETH_FLAG_TXVLAN | ETH_FLAG_RXVLAN),
            Self::Gro => (ETHTOOL_GGRO, 1),
            Self::RxVlan => (ETHTOOL_GFLAGS, ETH_FLAG_RXVLAN),
            Self::Ntuple => (ETHTOOL_GFLAGS, ETH_FLAG_NTUPLE),
        }
    }
}

pub fn offload(socket: impl AsFd, name: &str, which: Offload) -> io::Result<bool> {
    let (get, bits) = which.location();
    Ok(call(socket, name, get, 0)?[1] & bits != 0)
}

/// Whether the NIC takes 802.1Q tags out of the frames that it receives.
pub fn rx_vlan_offload(socket: impl AsFd, name: &str) -> io::Result<bool> {
    offload(socket, name, Offload::RxVlan)
}

/// Asks for a change of that offload alone. A driver may overrule it and still report success.
pub fn request_offload(socket: impl AsFd, name: &str, which: Offload, on: bool) -> io::Result<()> {
    let (get, bits) = which.location();
    let others = call(&socket, name, get, 0)?[1] & !bits;
    call(
        &socket,
        name,
        get + 1,
        if on { others | bits } else { others },
    )
    .map(drop)
}

/// As [`request_offload`], but fails if the driver overrules it.
pub fn set_offload(socket: impl AsFd, name: &str, which: Offload, on: bool) -> io::Result<()> {
    request_offload(&socket, name, which, on)?;
    if offload(&socket, name, which)? != on {
        return Err(io::Error::other("the driver did not take the change"));
    }
    Ok(())
}

fn call(socket: impl AsFd, name: &str, command: u32, value: u32) -> io::Result<Words> {
    let mut words: Words = [command, value, 0, 0, 0, 0, 0, 0, 0];
    // SAFETY: none of this module's commands reads or writes more than `Words`.
    unsafe { ioctl(socket, name, &mut words) }?;
    Ok(words)
}

/// The interface's present name.
pub fn name_of(socket: impl AsFd, ifindex: u32) -> io::Result<String> {
    let mut request = ifreq("")?;
    request.ifr_ifru.ifru_ifindex = ifindex as i32;
    let fd = socket.as_fd().as_raw_fd();
    // SAFETY: the call takes an `ifreq`, and follows no pointer in it.
    nix::Error::result(unsafe { libc::ioctl(fd, libc::SIOCGIFNAME as _, &mut request) })?;
    let name = request.ifr_name.iter().take_while(|&&c| c != 0);
    String::from_utf8(name.map(|&c| c.to_ne_bytes()[0]).collect()).map_err(io::Error::other)
}

/// Makes the request in `words`, whose first is the command, and leaves the answer there.
///
/// # Safety
/// `words` must be as long as the struct of that command, with the arrays that it announces.
unsafe fn ioctl(socket: impl AsFd, name: &str, words: &mut [u32]) -> io::Result<()> {
    let mut request = ifreq(name)?;
    request.ifr_ifru.ifru_data = words.as_mut_ptr().cast();
    let fd = socket.as_fd().as_raw_fd();
    // SAFETY: `request` and `words` outlive the call, and the caller vouches for the length.
    nix::Error::result(unsafe { libc::ioctl(fd, libc::SIOCETHTOOL as _, &mut request) })?;
    Ok(())
}

/// A request about the interface `name`, otherwise zero.
pub(crate) fn ifreq(name: &str) -> io::Result<libc::ifreq> {
    if name.len() >= libc::IFNAMSIZ {
        return Err(io::Error::from_raw_os_error(libc::ENODEV));
    }
    // SAFETY: `ifreq` holds only integers and a raw pointer, for which zero is valid.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    for (to, from) in request.ifr_name.iter_mut().zip(name.bytes()) {
        *to = from as libc::c_char;
    }
    Ok(request)
}
