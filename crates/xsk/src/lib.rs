//! AF_XDP sockets, UMEM and rings behind a safe batch API.
//!
//! # One packet at a time
//! A [`Port`] takes over an interface and copies packets in and out.
//!
//! ```no_run
//! let mut port = twinpath_xsk::Port::open("eth0")?;
//! let mut packet = [0; 4096];
//! let len = port.recv(&mut packet)?;
//! port.send(&packet[..len])?;
//! # Ok::<(), twinpath_xsk::Error>(())
//! ```
//!
//! # In batches
//! A [`Umem`] is packet memory, cut into [`Frame`]s. Whoever holds a `Frame` owns its bytes.
//! Handing it to the kernel consumes it, and it comes back as a new value:
//!
//! ```text
//! free list --fill--> kernel --recv--> your code --send--> kernel --complete--> free list
//! ```
//!
//! Frames move freely between threads and between all sockets of their UMEM, so forwarding
//! copies nothing. No batch call locks, and none allocates while its `Vec` has room.
//!
//! ```no_run
//! use twinpath_xsk::{Interface, Mode, Hook, Redirect, SocketOptions, UmemOptions, Waiter};
//!
//! let eth0 = Interface::by_name("eth0")?;
//! let (umem, mut free) = UmemOptions::new().suit(&eth0).create(8192)?;
//! let redirect = Redirect::attach(&eth0, None)?;
//! let forced = (redirect.hook() == Hook::Generic).then_some(Mode::Copy);
//! let (mut rx, mut tx) = SocketOptions::new().mode(forced).bind(&umem, &eth0, 0, &mut free)?;
//! redirect.insert(&rx)?;
//!
//! let mut waiter = Waiter::new();
//! let mut batch = Vec::with_capacity(64);
//! loop {
//!     if tx.in_flight() == 0 {
//!         waiter.wait([&rx], None, None)?;
//!     }
//!     rx.recv(&mut batch, 64);
//!     for frame in &mut batch {
//!         umem.packet_mut(frame)[..12].rotate_left(6); // swap the MAC addresses
//!     }
//!     tx.send(&mut batch);
//!     free.append(&mut batch); // drop what found no room
//!     tx.flush()?;
//!     tx.complete(&mut free);
//!     rx.fill(&mut free);
//! }
//! # Ok::<(), twinpath_xsk::Error>(())
//! ```
//!
//! [`Redirect`] is optional: a [`Socket`] lends its descriptor to any XSKMAP.

mod bind;
mod error;
mod frame;
mod interface;
mod memory;
mod port;
mod redirect;
mod ring;
mod rx;
mod socket;
mod sys;
mod tx;
mod umem;
mod wait;

pub use bind::SocketOptions;
pub use error::{Error, Result};
pub use frame::Frame;
pub use interface::Interface;
pub use memory::Pages;
pub use port::Port;
pub use redirect::{Hook, Redirect};
pub use rx::Receiver;
pub use socket::{Mode, Socket, Statistics, Wait};
pub use tx::Sender;
pub use umem::{Umem, UmemOptions};
pub use wait::{Ready, Waiter};
