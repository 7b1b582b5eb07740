//! The emulated NICs of `scripts/guest -n DRIVER`: two cables, with a NIC at each end.
//!
//! A test borrows them into its namespaces, so tests that use them run one at a time.

use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_packet_route::link::{LinkAttribute, LinkFlags, LinkMessage, State};

use crate::{Link, Namespace, wait_until};

/// An emulated igb takes some seconds to negotiate.
const LINK_TIME: Duration = Duration::from_secs(10);
/// `scripts/guest` begins each address so, and adds the driver's first letter, the cable and the
/// end. No other interface is ever taken.
const MAC_PREFIX: [u8; 3] = [0x02, b't', b'p'];

/// Returns from the test unless it runs in a guest with NICs. Evaluates to the [`Nics`].
#[macro_export]
macro_rules! require_nics {
    () => {
        match $crate::Nics::of_guest() {
            Some(nics) => nics,
            None => $crate::skip!("needs the emulated NICs of a guest: run `make test-vm`"),
        }
    };
}

/// The kind of NIC that this run is to use.
#[derive(Clone, Debug)]
pub struct Nics {
    /// `igb`, which has a queue for each CPU, or `virtio`, which has one.
    pub driver: String,
    /// The mode that their sockets must get on this kernel: `zero-copy` or `copy`.
    pub sockets: String,
}

impl Nics {
    /// `None` unless this is a guest that was told to use NICs.
    pub fn of_guest() -> Option<Self> {
        let setting = |name| env::var(name).ok().filter(|value| !value.is_empty());
        Some(Self {
            driver: setting("TWINPATH_TEST_NIC")?,
            sockets: setting("TWINPATH_TEST_SOCKETS")?,
        })
    }

    /// Moves the ends of cable 0 or 1 into two namespaces, under these names, and brings them up.
    /// They carry frames after [`Link::wait_for_nic`].
    pub fn connect(&self, cable: u8, ends: [(&Namespace, &str); 2]) -> Result<Cable> {
        let home = Namespace::current()?;
        let mut lent = Vec::new();
        for (end, (namespace, name)) in (0..).zip(ends) {
            let spare = self.find(&home, cable, end)?;
            let link = move_link(&spare, namespace, name)?;
            lent.push(Loan { link, spare });
        }
        lent.iter().try_for_each(|loan| loan.link.set_up())?;
        Ok(Cable(lent))
    }

    fn find(&self, home: &Namespace, cable: u8, end: u8) -> Result<Link> {
        let suffix = [self.driver.as_bytes()[0], cable, end];
        let names = fs::read_dir("/sys/class/net")?.flatten();
        names
            .filter_map(|entry| home.link(entry.file_name().to_str()?).ok())
            .find(|link| link.mac() == *[MAC_PREFIX, suffix].as_flattened())
            .with_context(|| format!("cable {cable} of {} is missing or in use", self.driver))
    }
}

/// Two NICs that are cabled together. Dropping it gives them back, down and without addresses.
#[derive(Debug)]
pub struct Cable(Vec<Loan>);

impl Cable {
    /// In the order in which they were asked for.
    pub fn ends(&self) -> [Link; 2] {
        [0, 1].map(|end| self.0[end].link.clone())
    }
}

#[derive(Debug)]
struct Loan {
    link: Link,
    /// What it was before.
    spare: Link,
}

impl Drop for Loan {
    fn drop(&mut self) {
        // Linux would give it back too, but only when the namespace's last connection has expired.
        if let Err(error) = move_link(&self.link, self.spare.namespace(), self.spare.name()) {
            eprintln!("{error:#}");
        }
    }
}

fn move_link(link: &Link, to: &Namespace, name: &str) -> Result<Link> {
    let mut message = LinkMessage::default();
    message.header.index = link.index();
    message.attributes = vec![
        LinkAttribute::NetNsFd(to.as_fd().as_raw_fd()),
        LinkAttribute::IfName(name.to_owned()),
    ];
    (link.namespace().request(Message::SetLink(message), 0))
        .with_context(|| format!("cannot move {} to another namespace", link.name()))?;
    to.link(name)
}

impl Link {
    /// Whether it is one of the guest's [`Nics`].
    pub fn is_nic(&self) -> bool {
        self.mac().starts_with(&MAC_PREFIX)
    }

    /// Waits until a NIC has its link, which it may also lose when an XDP program comes or goes.
    pub fn wait_for_nic(&self) -> Result<()> {
        // The flag falls at once, and the state rises only when frames are let through.
        let linked = |message: LinkMessage| {
            message.header.flags.contains(LinkFlags::LowerUp)
                && (message.attributes).contains(&LinkAttribute::OperState(State::Up))
        };
        let describe = || self.namespace().describe_link(self.name());
        let came = wait_until(LINK_TIME, || describe().is_ok_and(linked));
        ensure!(came, "{} has no link", self.name());
        Ok(())
    }
}
