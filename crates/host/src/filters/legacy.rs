//! The tables of iptables-legacy, ip6tables-legacy and ebtables-legacy, which announce nothing.
//!
//! To ask for a table is to load its module and to make it. So only those are asked for that
//! Linux lists as made.

use std::path::Path;
use std::{fs, io};

use bytemuck::{Pod, Zeroable};
use socket2::{Domain, Socket, Type};
use twinpath_linux::sockopt::Iptables;

use super::Kind;
use super::facts::{Devices, Filter};
use crate::Family;

/// The size of `struct ipt_get_entries`: a name, a size and padding.
const ENTRIES_HEADER_BYTES: usize = 40;
/// The size of `struct xt_entry_target`, which a standard target's verdict follows.
const TARGET_HEADER_BYTES: usize = 32;
const VERDICT_ACCEPT: i32 = -libc::NF_ACCEPT - 1;
const HOOKS: [(i32, &str); 3] = [
    (libc::NF_INET_PRE_ROUTING, "PREROUTING"),
    (libc::NF_INET_FORWARD, "FORWARD"),
    (libc::NF_INET_POST_ROUTING, "POSTROUTING"),
];

/// How iptables and ip6tables differ.
pub(super) struct Flavour {
    pub program: &'static str,
    family: Family,
    /// Of its module, and of its files in /proc/net.
    prefix: &'static str,
    domain: Domain,
    level: i32,
    /// The size of a rule without matches, up to its target.
    entry_bytes: usize,
}

pub(super) const IPTABLES: Flavour = Flavour {
    program: "iptables-legacy",
    family: Family::V4,
    prefix: "ip",
    domain: Domain::IPV4,
    level: libc::IPPROTO_IP,
    entry_bytes: 112,
};

pub(super) const IP6TABLES: Flavour = Flavour {
    program: "ip6tables-legacy",
    family: Family::V6,
    prefix: "ip6",
    domain: Domain::IPV6,
    level: libc::IPPROTO_IPV6,
    entry_bytes: 168,
};

/// `struct ipt_getinfo`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Info {
    name: [u8; 32],
    valid_hooks: u32,
    /// By hook: where its first rule is, and where its policy.
    hook_entry: [u32; 5],
    underflow: [u32; 5],
    num_entries: u32,
    size: u32,
}

fn is_loaded(module: &str) -> bool {
    Path::new(&format!("/sys/module/{module}/initstate")).exists()
}

impl Flavour {
    pub fn read(&self) -> io::Result<Vec<Filter>> {
        let mut filters = Vec::new();
        for table in self.tables()?.lines() {
            filters.extend(self.read_table(table)?);
        }
        Ok(filters)
    }

    fn tables(&self) -> io::Result<String> {
        let prefix = self.prefix;
        // Only root's group may read the list, but a table cannot be there without its module.
        let has_no_modules = || {
            let mut tables = ["filter", "nat", "mangle", "raw", "security"].into_iter();
            is_loaded(&format!("{prefix}_tables"))
                && !tables.any(|table| is_loaded(&format!("{prefix}table_{table}")))
        };
        let file = format!("net/{prefix}_tables_names");
        match fs::read_to_string(format!("/proc/thread-self/{file}")) {
            Ok(tables) => Ok(tables),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(String::new()),
            Err(_) if has_no_modules() => Ok(String::new()),
            Err(error) => Err(io::Error::other(format!("/proc/{file}: {error}"))),
        }
    }

    fn read_table(&self, table: &str) -> io::Result<Vec<Filter>> {
        let socket = Socket::new(self.domain, Type::DGRAM, None)?;
        let mut info = Info::zeroed();
        (info.name.iter_mut().zip(table.bytes())).for_each(|(to, byte)| *to = byte);
        self.get(&socket, Iptables::Info, bytemuck::bytes_of_mut(&mut info))?;
        let hooks = HOOKS.map(|(hook, name)| (hook as usize, name)).into_iter();
        let hooks = hooks.filter(|(hook, _)| info.valid_hooks & 1 << hook != 0);
        let filter = |chain, note| {
            let name = format!("{} chain {table} {chain}{note}", self.program);
            Filter::everywhere(Kind::Netfilter, name, Some(self.family))
        };
        let with_rules = (hooks.clone())
            .filter(|&(hook, _)| info.hook_entry[hook] != info.underflow[hook])
            .map(|(_, chain)| filter(chain, ""));
        let mut filters: Vec<_> = with_rules.collect();
        // A policy can only be had with the whole table, and would not change the answer.
        if !filters.is_empty() {
            return Ok(filters);
        }
        let mut entries = vec![0; ENTRIES_HEADER_BYTES + info.size as usize];
        let request = [&info.name[..], &info.size.to_ne_bytes()].concat();
        entries[..request.len()].copy_from_slice(&request);
        self.get(&socket, Iptables::Entries, &mut entries)?;
        for (hook, chain) in hooks {
            let policy = ENTRIES_HEADER_BYTES + info.underflow[hook] as usize;
            let verdict = policy + self.entry_bytes + TARGET_HEADER_BYTES;
            if entries.get(verdict..verdict + 4) != Some(&VERDICT_ACCEPT.to_ne_bytes()) {
                filters.push(filter(chain, " (policy drop)"));
            }
        }
        Ok(filters)
    }

    fn get(&self, socket: &Socket, question: Iptables, buffer: &mut [u8]) -> io::Result<()> {
        match question.ask(socket, self.level, buffer) {
            // The table was replaced between the two calls.
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                Err(io::ErrorKind::Interrupted.into())
            }
            outcome => outcome,
        }
    }
}

/// Linux has no list of these tables, so each counts while its module is loaded.
pub(super) fn ebtables() -> Vec<Filter> {
    let modules = ["ebtable_broute", "ebtable_filter", "ebtable_nat"].into_iter();
    let filter = |module| {
        let name = format!("ebtables-legacy, whose module {module} is loaded");
        Filter {
            devices: Devices::Bridges,
            ..Filter::everywhere(Kind::Netfilter, name, None)
        }
    };
    modules.filter(|it| is_loaded(it)).map(filter).collect()
}
