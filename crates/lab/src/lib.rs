//! Network namespaces and veth topologies, for tests and demos.
//!
//! Namespaces have no name and live only as long as something refers to them, so even a
//! process that is killed leaves nothing behind. Everything is done by system calls: no other
//! program is needed.
//!
//! ```no_run
//! use std::net::{TcpListener, TcpStream};
//! use twinpath_lab::{Namespace, Veth};
//!
//! let (client, server) = (Namespace::new()?, Namespace::new()?);
//! let (near, far) = Veth::new().connect(&client, "eth0", &server, "eth0")?;
//! near.add_address("192.0.2.1/24")?;
//! far.add_address("192.0.2.2/24")?;
//!
//! // A socket stays in the namespace where it was made, whichever thread uses it.
//! let listener = server.run(|| TcpListener::bind("192.0.2.2:80"))?;
//! let stream = client.run(|| TcpStream::connect("192.0.2.2:80"))?;
//! # anyhow::Ok(())
//! ```
//!
//! To put an instance in such a network, write a [`ConfigFile`] and launch it with a
//! [`Namespace::command`].

#![forbid(unsafe_code)]

mod borrow;
mod disk;
mod launcher;
mod link;
mod namespace;
mod netlink;
mod nic;
mod port;
mod process;
mod route;
pub mod skip;
mod time;
mod veth;
mod xdp;

pub use disk::SmallDisk;
pub use launcher::ConfigFile;
pub use link::Link;
pub use namespace::Namespace;
pub use nic::{Cable, Nics};
pub use port::PacketPort;
pub use process::Process;
pub use skip::shared_dir;
pub use time::{scaled, wait_until};
pub use twinpath_linux::ethtool::Offload;
pub use twinpath_linux::{Mac, Signal};
pub use veth::Veth;
