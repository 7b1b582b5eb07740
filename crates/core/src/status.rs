//! What `status` and `replay` report. The field names are those of their JSON, and are kept.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::AddAssign;

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use twinpath_datapath::{Dataplane, Engine};
use twinpath_host::filters::HostFilter;

/// Counts by name.
pub type Counts = BTreeMap<String, u64>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    pub name: String,
    pub version: String,
    pub pid: u32,
    /// For how long it has handled packets.
    pub uptime_seconds: u64,
    /// Over all interfaces; `mixed` where they differ.
    #[serde(flatten)]
    pub placed: Placed,
    /// Over all interfaces.
    pub engines: Engines,
    /// In the order of the configuration.
    pub interfaces: Vec<InterfaceStatus>,
    /// What makes Linux forward in its place, or is bypassed.
    pub host_filters: Vec<HostFilter>,
    /// There if forwarding would outlive the process.
    pub pinned: Option<Pinned>,
    /// The files of its state that cannot be written, each with the cause.
    pub unsaved: BTreeMap<String, String>,
    /// The tables, pools and caps that evict or refuse flows.
    pub pressure: Vec<Pressure>,
    /// A change is half done, so packets may not meet all that this says yet.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub settling: bool,
    /// Since the start.
    pub reloads_failed: u64,
    /// Why an interface that lacks its chain would not be held shut, in a sentence.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unguarded: Option<String>,
    /// A sentence for each function that drops new flows until an interface has an address.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub no_address: Vec<String>,
    /// There while its configuration waits for `twinpath confirm`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unconfirmed: Option<Unconfirmed>,
    /// Over all interfaces.
    #[serde(flatten)]
    pub details: Details,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pinned {
    pub path: String,
    /// Whether this process began with those of another.
    pub adopted: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Placed {
    /// What was asked for.
    pub placement: String,
    /// What holds now.
    pub active: String,
    /// Why, in a sentence.
    pub reason: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct InterfaceStatus {
    pub name: String,
    pub chain: Vec<String>,
    #[serde(flatten)]
    pub placed: Placed,
    /// `native` or `generic`; `gone` if the interface is.
    pub xdp: String,
    /// `zero-copy`, `copy` or `closed`.
    pub sockets: String,
    /// How its workers wait now: `poll`, `spin` or `busy-poll`. None while sockets are closed.
    pub wait: Option<String>,
    /// They are to busy-poll, and only spin, as the driver gives the sockets no NAPI id.
    pub busy_poll_inert: bool,
    pub queues: u32,
    /// Whether `split` would tell its traffic apart by queue.
    pub can_steer: bool,
    /// The first queue of pass-through traffic, while it does.
    pub pass_through_queue: Option<u32>,
    /// The local flows that the NIC steers to their application's CPU.
    pub steered_flows: usize,
    /// Of a bond or a VLAN device: the ports beneath it that twinpath is attached to.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ports: Vec<PortStatus>,
    /// Why it is attached to such a device itself instead.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub not_beneath: Option<String>,
    /// Why no chain runs there, in a sentence: it is missing, has gone, or takes no program.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub no_chain: Option<String>,
    pub engines: Engines,
}

/// A port beneath a bond or a VLAN device.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PortStatus {
    /// What Linux calls it.
    pub name: String,
    /// Packets leave by it.
    pub active: bool,
    /// `zero-copy`, `copy` or `closed`.
    pub sockets: String,
    pub queues: u32,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Engines {
    pub kernel: EngineStatus,
    pub user: EngineStatus,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct EngineStatus {
    /// Since the start.
    #[serde(flatten)]
    pub verdicts: Verdicts,
    /// Over the last second.
    pub packets_per_second: u64,
}

/// Packets by what became of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Verdicts {
    /// The sum of the other four.
    pub packets: u64,
    pub dropped: u64,
    /// To Linux, untouched.
    pub passed: u64,
    /// Sent out by the fast path.
    pub forwarded: u64,
    /// Rewritten, and left to Linux to forward or to deliver.
    pub via_linux: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Details {
    /// Dropped packets by `source.reason`. The source is a function, `ingress` or `egress`.
    pub drops: Counts,
    /// Packets lost in sockets, before or after their verdict.
    pub lost: Counts,
    /// There while sockets are open.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub frames: Option<Frames>,
    /// Other events, by `source.event`.
    pub events: Counts,
    #[serde(flatten)]
    pub functions: Parts,
}

/// The keys that the kinds of function add to a report.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Parts(serde_json::Map<String, serde_json::Value>);

/// What is under one of those keys.
pub trait Part: Serialize + DeserializeOwned {
    const KEY: &str;
}

/// One for each function, by its name.
impl<T: Part> Part for BTreeMap<String, T> {
    const KEY: &str = T::KEY;
}

impl<T: Part> Part for Vec<T> {
    const KEY: &str = T::KEY;
}

impl Parts {
    pub fn put<T: Part>(&mut self, part: &T) {
        let value = serde_json::to_value(part).expect("a part has a form in JSON");
        self.0.insert(T::KEY.into(), value);
    }

    pub fn get<T: Part>(&self) -> Result<Option<T>> {
        let part = self.0.get(T::KEY).map(T::deserialize).transpose();
        part.with_context(|| format!("cannot understand `{}` in the instance's answer", T::KEY))
    }

    /// A part that has a `T` for each name.
    pub fn each<T: Part>(&self) -> Result<BTreeMap<String, T>> {
        self.get().map(Option::unwrap_or_default)
    }
}

/// Where the frames of the sockets' memory are. The parts add up while no packet moves.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Frames {
    pub total: usize,
    /// With the workers, and empty.
    pub free: usize,
    /// In fill and Rx rings, or with the NIC.
    pub receiving: usize,
    /// In Tx and completion rings. They are taken back when their queue next sends.
    pub sending: usize,
}

impl AddAssign for Verdicts {
    fn add_assign(&mut self, other: Self) {
        self.packets += other.packets;
        self.dropped += other.dropped;
        self.passed += other.passed;
        self.forwarded += other.forwarded;
        self.via_linux += other.via_linux;
    }
}

impl AddAssign for EngineStatus {
    fn add_assign(&mut self, other: Self) {
        self.verdicts += other.verdicts;
        self.packets_per_second += other.packets_per_second;
    }
}

impl Verdicts {
    pub fn of(dataplane: &Dataplane, port: u16, engine: Engine) -> Self {
        let totals = dataplane.totals(port, engine);
        let (dropped, passed, via_linux) = (totals.dropped, totals.passed, totals.delivered);
        let forwarded = totals.forwarded.saturating_sub(via_linux);
        Self {
            packets: dropped + passed + forwarded + via_linux,
            dropped,
            passed,
            forwarded,
            via_linux,
        }
    }
}

/// Adds to a count, and leaves out those that are zero.
pub fn tally(counts: &mut Counts, source: &str, name: &str, value: u64) {
    if value > 0 {
        *counts.entry(format!("{source}.{name}")).or_default() += value;
    }
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Resource {
    /// The room of `max_sessions`.
    Table,
    /// Those of a NAT's address, or of a balancer's source towards a backend.
    Ports,
    /// A service's `max_sessions`, or NAT's `max_ports_per_host`.
    Cap,
}

/// A resource for which flows have been evicted or refused in the last minute.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pressure {
    /// Whose it is. The firewalls share their table, under `firewall`.
    pub function: String,
    pub resource: Resource,
    /// Who held it when the pressure began, in words. None until that has been counted.
    pub filled_by: Option<String>,
}

impl fmt::Display for Pressure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = match self.resource {
            Resource::Table => "has a full table",
            Resource::Ports => "is short of ports",
            Resource::Cap => "has reached a cap",
        };
        let name = &self.function;
        write!(f, "`{name}` {what}, and evicts or refuses flows")?;
        (self.filled_by.iter()).try_for_each(|who| write!(f, "; it is filled by {who}"))
    }
}

/// What happens to a configuration that is not confirmed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Then {
    /// The last one that was confirmed comes back.
    RollBack,
    /// The instance detaches, and ends.
    Detach,
}

/// A configuration that waits for `twinpath confirm`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Unconfirmed {
    pub seconds_left: u64,
    pub then: Then,
}

impl fmt::Display for Unconfirmed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let then = match self.then {
            Then::RollBack => "the configuration is rolled back",
            Then::Detach => "the instance detaches",
        };
        match self.seconds_left {
            0 => write!(f, "the time to confirm has run out, so {then}"),
            left => write!(f, "{then} in {left} s, unless `twinpath confirm` comes"),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fill {
    /// Whose it is. The firewalls share theirs, under `firewall`.
    pub function: String,
    /// `sessions`, `mappings`, `connections`, or what a plugin calls it.
    pub table: String,
    /// Live ones.
    pub entries: u64,
    pub max_entries: u64,
    /// Those that gave way to new ones, if the table counts that.
    pub evicted: Option<u64>,
}
