//! A NIC's ntuple rules and RSS tables, through the ethtool ioctl of `linux/ethtool.h`.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::net::UnixDatagram;

use crate::ethtool::{self, Offload};

const GRXRINGS: u32 = 0x2d;
const GRXCLSRLCNT: u32 = 0x2e;
const GRXCLSRULE: u32 = 0x2f;
const GRXCLSRLALL: u32 = 0x30;
const SRXCLSRLDEL: u32 = 0x31;
const SRXCLSRLINS: u32 = 0x32;
const GRSSH: u32 = 0x46;
const SRSSH: u32 = 0x47;
const FLOW_RSS: u32 = 0x2000_0000;
const LOC_SPECIAL: u32 = 0x8000_0000;
const LOC_ANY: u32 = u32::MAX;
const CONTEXT_ALLOC: u32 = u32::MAX;

/// The fields of `struct ethtool_rxnfc`, in words.
mod rxnfc {
    pub const DATA: usize = 2;
    pub const FLOW_TYPE: usize = 4;
    pub const VALUES: usize = 5;
    pub const MASKS: usize = 23;
    pub const RING: usize = 42;
    pub const LOCATION: usize = 44;
    /// Also the RSS context.
    pub const COUNT: usize = 46;
    pub const LOCATIONS: usize = 47;
    pub const SIZE: usize = 48;
}

/// Those of `struct ethtool_rxfh`.
mod rxfh {
    pub const CONTEXT: usize = 1;
    pub const ENTRIES: usize = 2;
    pub const TABLE: usize = 6;
}

/// One end of a flow. Many NICs match a field whole or not at all, so there are no prefixes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct End {
    pub address: Option<IpAddr>,
    pub port: Option<u16>,
}

impl From<SocketAddr> for End {
    fn from(end: SocketAddr) -> Self {
        Self {
            address: Some(end.ip()),
            port: Some(end.port()),
        }
    }
}

/// The packets that a rule takes. At least one end has an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Match {
    /// Else UDP.
    pub tcp: bool,
    pub src: End,
    pub dst: End,
}

impl Match {
    pub fn is_ipv4(&self) -> bool {
        matches!(self.dst.address.or(self.src.address), Some(IpAddr::V4(_)))
    }

    /// Whether it takes every packet that `other` does.
    pub fn covers(&self, other: &Self) -> bool {
        let covers = |ours: End, theirs: End| {
            (ours.address.is_none() || ours.address == theirs.address)
                && (ours.port.is_none() || ours.port == theirs.port)
        };
        self.tcp == other.tcp && covers(self.src, other.src) && covers(self.dst, other.dst)
    }

    /// `TCP_V4_FLOW` and its kin.
    pub fn flow_type(&self) -> u32 {
        (if self.is_ipv4() { 1 } else { 5 }) + u32::from(!self.tcp)
    }

    /// The values and the masks of `struct ethtool_tcpip4_spec` or `ethtool_tcpip6_spec`.
    fn encode(&self) -> [Vec<u8>; 2] {
        let width = if self.is_ipv4() { 4 } else { 16 };
        let address = |end: End| match end.address? {
            IpAddr::V4(address) => Some(address.octets().to_vec()),
            IpAddr::V6(address) => Some(address.octets().to_vec()),
        };
        let port = |end: End| Some(end.port?.to_be_bytes().to_vec());
        let (mut values, mut masks) = (Vec::new(), Vec::new());
        for (field, width) in [
            (address(self.src), width),
            (address(self.dst), width),
            (port(self.src), 2),
            (port(self.dst), 2),
        ] {
            masks.extend(vec![if field.is_some() { 0xff } else { 0 }; width]);
            values.extend(field.unwrap_or(vec![0; width]));
        }
        [values, masks]
    }
}

/// Where a rule sends packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Queue(u32),
    /// Spread by an RSS table other than the main one.
    Context(u32),
}

/// A rule as the driver reports it, which need not be as it was given.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Stored(Vec<u32>);

impl Stored {
    /// The beginning of every rule for `packets`: its type and its values.
    pub fn of(packets: Match) -> Self {
        let [values, _] = packets.encode();
        let words = values.chunks_exact(4);
        let words = words.map(|it| u32::from_ne_bytes([it[0], it[1], it[2], it[3]]));
        Self([packets.flow_type()].into_iter().chain(words).collect())
    }

    /// Whether it has such a beginning, whatever its target.
    pub fn takes(&self, packets: &Self) -> bool {
        let mut words = self.0.clone();
        words[0] &= !FLOW_RSS;
        words.starts_with(&packets.0)
    }
}

/// The places for rules. Of two that match, the lower wins.
pub struct Locations {
    /// `None` if the driver chooses among them itself.
    pub size: Option<u32>,
    pub used: Vec<u32>,
}

/// An interface of the namespace in which this was made, whatever its name becomes.
pub struct Nic {
    socket: UnixDatagram,
    ifindex: u32,
}

impl Nic {
    pub fn new(ifindex: u32) -> io::Result<Self> {
        let socket = UnixDatagram::unbound()?;
        Ok(Self { socket, ifindex })
    }

    /// Fails once the interface has gone.
    pub fn name(&self) -> io::Result<String> {
        ethtool::name_of(&self.socket, self.ifindex)
    }

    pub fn ntuple(&self) -> io::Result<bool> {
        ethtool::offload(&self.socket, &self.name()?, Offload::Ntuple)
    }

    pub fn ntuple_can_change(&self) -> io::Result<bool> {
        Ok(ethtool::feature(&self.socket, &self.name()?, "rx-ntuple-filter")?.can_change)
    }

    /// Turning it off deletes every rule.
    pub fn set_ntuple(&self, on: bool) -> io::Result<()> {
        ethtool::set_offload(&self.socket, &self.name()?, Offload::Ntuple, on)
    }

    /// Makes a request with `struct ethtool_rxnfc`, followed by room for `locations`.
    fn classify(
        &self,
        command: u32,
        locations: u32,
        fill: impl FnOnce(&mut [u32]),
    ) -> io::Result<Vec<u32>> {
        let mut words = vec![0; rxnfc::SIZE + locations as usize];
        (words[0], words[rxnfc::COUNT]) = (command, locations);
        fill(&mut words);
        // SAFETY: only GRXCLSRLALL goes beyond the struct, by as many words as it was told of.
        unsafe { ethtool::ioctl(&self.socket, &self.name()?, &mut words) }?;
        Ok(words)
    }

    pub fn queues(&self) -> io::Result<u32> {
        Ok(self.classify(GRXRINGS, 0, |_| {})?[rxnfc::DATA])
    }

    pub fn rule_count(&self) -> io::Result<u32> {
        Ok(self.classify(GRXCLSRLCNT, 0, |_| {})?[rxnfc::COUNT])
    }

    pub fn locations(&self) -> io::Result<Locations> {
        let summary = self.classify(GRXCLSRLCNT, 0, |_| {})?;
        let all = self.classify(GRXCLSRLALL, summary[rxnfc::COUNT], |_| {})?;
        let used = all[rxnfc::LOCATIONS..].iter().copied();
        Ok(Locations {
            size: (summary[rxnfc::DATA] & LOC_SPECIAL == 0).then_some(all[rxnfc::DATA]),
            used: used.take(all[rxnfc::COUNT] as usize).collect(),
        })
    }

    pub fn rule(&self, location: u32) -> io::Result<Stored> {
        let answer = self.classify(GRXCLSRULE, 0, |words| words[rxnfc::LOCATION] = location)?;
        Ok(Stored(answer[rxnfc::FLOW_TYPE..].to_vec()))
    }

    /// Gives the rule's location. It replaces any rule at `location`.
    pub fn insert(&self, packets: Match, target: Target, location: Option<u32>) -> io::Result<u32> {
        let answer = self.classify(SRXCLSRLINS, 0, |words| {
            words[rxnfc::FLOW_TYPE] = packets.flow_type();
            for (at, bytes) in [rxnfc::VALUES, rxnfc::MASKS]
                .into_iter()
                .zip(packets.encode())
            {
                for (word, bytes) in words[at..].iter_mut().zip(bytes.chunks_exact(4)) {
                    *word = u32::from_ne_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]);
                }
            }
            words[rxnfc::LOCATION] = location.unwrap_or(LOC_ANY);
            match target {
                Target::Queue(queue) => words[rxnfc::RING] = queue,
                Target::Context(context) => {
                    words[rxnfc::FLOW_TYPE] |= FLOW_RSS;
                    words[rxnfc::COUNT] = context;
                }
            }
        })?;
        Ok(answer[rxnfc::LOCATION])
    }

    pub fn delete(&self, location: u32) -> io::Result<()> {
        self.classify(SRXCLSRLDEL, 0, |words| words[rxnfc::LOCATION] = location)
            .map(drop)
    }

    /// Makes a request with `struct ethtool_rxfh` that leaves the key and the hash function alone.
    fn hash(&self, command: u32, context: u32, table: &[u32]) -> io::Result<Vec<u32>> {
        let mut words = [&[0; rxfh::TABLE], table].concat();
        (words[0], words[rxfh::CONTEXT]) = (command, context);
        words[rxfh::ENTRIES] = table.len() as u32;
        // SAFETY: the struct is followed by the table that it announces, and announces no key.
        unsafe { ethtool::ioctl(&self.socket, &self.name()?, &mut words) }?;
        Ok(words)
    }

    /// The queue for each hash value, in the main table.
    pub fn table(&self) -> io::Result<Vec<u32>> {
        let entries = self.hash(GRSSH, 0, &[])?[rxfh::ENTRIES];
        let mut answer = self.hash(GRSSH, 0, &vec![0; entries as usize])?;
        Ok(answer.split_off(rxfh::TABLE))
    }

    /// Context 0 is the main table, which an empty `table` resets. Any other is then deleted.
    pub fn set_table(&self, context: u32, table: &[u32]) -> io::Result<()> {
        self.hash(SRSSH, context, table).map(drop)
    }

    pub fn new_context(&self, table: &[u32]) -> io::Result<u32> {
        Ok(self.hash(SRSSH, CONTEXT_ALLOC, table)?[rxfh::CONTEXT])
    }
}
