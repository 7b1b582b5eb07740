//! `[dataplane]` and `[[interface]]`, as validated plain values.

pub mod choice;

use std::path::PathBuf;

pub use self::choice::{
    Attach, HostFilterMode, OnStop, Placement, PolicyRules, Sockets, Steering, UnknownChoice, Wait,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Dataplane {
    /// Of the interfaces that do not set their own.
    pub placement: Placement,
    /// Of the interfaces that do not set their own.
    pub wait: Wait,
    /// Of the interfaces that do not set their own.
    pub cpus: Vec<usize>,
    /// Whether sockets are kept under the kernel placement.
    pub sockets: Sockets,
    pub max_sessions: u32,
    /// Whether forwarding outlives a stop.
    pub on_stop: OnStop,
    /// A bpffs.
    pub pin_dir: PathBuf,
    /// Has a folder for each instance's files.
    pub state_dir: PathBuf,
    /// Who routes on a host with policy rules or VRFs.
    pub policy_rules: PolicyRules,
    /// Who forwards what would meet the host's netfilter rules, qdiscs or tc filters.
    pub host_filters: HostFilterMode,
}

impl Default for Dataplane {
    fn default() -> Self {
        Self {
            placement: Placement::Auto,
            wait: Wait::Auto,
            cpus: Vec::new(),
            sockets: Sockets::Auto,
            max_sessions: 1_000_000,
            on_stop: OnStop::Detach,
            pin_dir: PathBuf::from("/sys/fs/bpf"),
            state_dir: PathBuf::from("/var/lib/twinpath"),
            policy_rules: PolicyRules::Linux,
            host_filters: HostFilterMode::Linux,
        }
    }
}

/// An interface, with what it inherits from [`Dataplane`] filled in.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    /// Linux's name for it.
    pub name: String,
    /// Names of functions, in the order in which a packet meets them.
    pub chain: Vec<String>,
    pub placement: Placement,
    pub wait: Wait,
    /// The CPUs for its workers. Empty means those near the NIC.
    pub cpus: Vec<usize>,
    /// What its NIC is made to steer under `split`.
    pub steering: Steering,
    /// The first queue of pass-through traffic, if the operator does the steering.
    pub pass_through_queue: Option<u16>,
    /// Where its chain is attached, if it is a bond or a VLAN device.
    pub attach: Attach,
}

impl Interface {
    pub fn has(&self, function: &str) -> bool {
        self.chain.iter().any(|name| name == function)
    }

    /// What a running instance has in the place of an interface that a reload has removed.
    pub fn vacant() -> Self {
        Self {
            name: String::new(),
            chain: Vec::new(),
            placement: Placement::Kernel,
            wait: Wait::Auto,
            cpus: Vec::new(),
            steering: Steering::Off,
            pass_through_queue: None,
            attach: Attach::Auto,
        }
    }

    pub fn is_vacant(&self) -> bool {
        self.name.is_empty()
    }
}
