//! The device that a port has, which it can lose, and which can change under it.

use anyhow::{Result, ensure};
use tracing::{info, warn};
use twinpath_datapath::kernel::{self, XdpFeatures, XdpLink, XdpMode};
use twinpath_datapath::{Dataplane, PortOptions};
use twinpath_host::{Link, LinkKind, Links, mac_text};
use twinpath_xsk::Interface;

use super::{Port, explain};

/// How packets come to a port's chain.
pub(crate) enum Hold {
    Xdp(XdpLink),
    /// From the devices beneath a bond or a VLAN.
    LowerDevices,
}

impl Hold {
    pub fn replace(&self, chain: &kernel::Chain) -> twinpath_datapath::Result<()> {
        match self {
            Self::Xdp(link) => link.replace(chain.head()),
            Self::LowerDevices => chain.enter(),
        }
    }
}

/// A device with a chain on it.
pub(crate) struct Attached {
    link: Hold,
    chain: kernel::Chain,
    options: PortOptions,
    zero_copy: Option<bool>,
}

impl Attached {
    /// Attaches the chain that `load` gives: natively if the driver can, else generically.
    pub fn new(
        link: &Link,
        mut options: PortOptions,
        mut load: impl FnMut(PortOptions) -> Result<kernel::Chain>,
    ) -> Result<Self> {
        if options.stacked {
            let chain = load(options)?;
            chain.enter()?;
            return Ok(Self {
                link: Hold::LowerDevices,
                chain,
                options,
                zero_copy: None,
            });
        }
        (options.veth, options.generic) = (link.kind == LinkKind::Veth, false);
        let mut chain = load(options)?;
        let mut attached = XdpLink::attach(&chain, link.ifindex, XdpMode::Native);
        if attached
            .as_ref()
            .is_err_and(|error| error.errno() == Some(libc::EOPNOTSUPP))
        {
            options.generic = true;
            chain = load(options)?;
            attached = XdpLink::attach(&chain, link.ifindex, XdpMode::Generic);
        }
        let attached = attached.map_err(|error| explain(link, &error))?;
        if options.generic {
            warn!(
                "{}: its driver takes no native XDP program, so it runs generic XDP, which is slower",
                link.name
            );
        }
        let zero_copy = match options.generic || options.veth {
            true => Some(false),
            false => XdpFeatures::of(link.ifindex)
                .filter(|can| !can.zero_copy)
                .map(|_| false),
        };
        Ok(Self {
            link: Hold::Xdp(attached),
            chain,
            options,
            zero_copy,
        })
    }

    /// Attaches a lower device's program, which must run natively.
    pub fn lower(dataplane: &Dataplane, link: &Link, options: PortOptions) -> Result<Self> {
        Self::new(link, options, |options| {
            ensure!(
                !options.generic,
                "{} takes no native XDP program",
                link.name
            );
            Ok(kernel::Chain::of_lower(dataplane, options)?)
        })
    }
}

/// The link of a port that is becoming its own lower device, and the chain that runs there
/// meanwhile.
pub(crate) struct Handover(Hold, Option<kernel::Chain>, PortOptions, Option<bool>);

impl Handover {
    /// Puts a lower device's program into the link, between two packets.
    pub fn complete(self, dataplane: &Dataplane, index: u16) -> Result<Attached> {
        let Self(link, _last, was, zero_copy) = self;
        let options = PortOptions {
            index,
            veth: was.veth,
            ..PortOptions::default()
        };
        let chain = kernel::Chain::of_lower(dataplane, options)?;
        link.replace(&chain)?;
        kernel::wait_for_programs()?;
        Ok(Attached {
            link,
            chain,
            options,
            zero_copy,
        })
    }
}

/// A device, as the log last told of it.
#[derive(Default)]
pub(super) struct Seen {
    link: Link,
    /// Rx and Tx.
    queues: Option<(u32, u32)>,
    /// It has been up at some time.
    served: bool,
}

impl Seen {
    pub fn of(link: &Link) -> Self {
        Self {
            link: link.clone(),
            queues: queues_of(link),
            served: link.up,
        }
    }
}

fn queues_of(link: &Link) -> Option<(u32, u32)> {
    let interface = Interface::by_name(&link.name).ok()?;
    (interface.index() == link.ifindex).then(|| (interface.rx_queues(), interface.tx_queues()))
}

/// What [`Port::follow`] has found to be different.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct News {
    pub gone: bool,
    /// Whether it is up, or has a carrier.
    pub state: bool,
    pub mtu: bool,
    pub queues: bool,
    pub name: bool,
}

impl Port {
    /// Gives a port that has no device the one that `attached` was made on.
    pub fn take(&mut self, link: &Link, attached: Attached) {
        (self.link, self.chain) = (Some(attached.link), Some(attached.chain));
        (self.options, self.zero_copy) = (attached.options, attached.zero_copy);
        (self.name, self.ifindex) = (link.name.clone(), link.ifindex);
        self.seen = Seen::of(link);
        self.queues = link.rx_queues;
        self.maps.set_mtu(link.mtu);
    }

    /// Has a port that is attached natively run `chain` from the lower devices instead, once its
    /// own device is one.
    pub fn hand_over(&mut self, chain: kernel::Chain) -> Result<Option<Handover>> {
        chain.enter()?;
        let (was, last) = (self.options, self.chain.replace(chain));
        self.options.stacked = true;
        let link = self.link.replace(Hold::LowerDevices);
        Ok(link.map(|link| Handover(link, last, was, self.zero_copy)))
    }

    /// Gives up the device. Dropping the result takes the program off it, which would else follow
    /// it into another namespace.
    pub fn release(&mut self) -> Option<Hold> {
        // No link has this index, while the old one may pass to a stranger.
        self.ifindex = 0;
        self.link.take()
    }

    /// Has a port without a device wait for its first, by this name.
    pub fn forget_device(&mut self, name: &str) {
        (self.name, self.seen, self.queues) = (name.into(), Seen::default(), 1);
    }

    pub fn has_had_a_device(&self) -> bool {
        self.seen.link.ifindex != 0
    }

    /// What to say of its next device, in words that follow the name.
    pub fn arrival(&self) -> &'static str {
        match self.has_had_a_device() {
            true => "is back",
            false => "is there",
        }
    }

    /// Whether its device has been up while it was the port's.
    pub fn has_served(&self) -> bool {
        self.seen.served
    }

    /// Whether sockets should be bound to its device now. While that is down, a driver may refuse
    /// them, or refuse zero-copy.
    pub fn takes_sockets(&self) -> bool {
        self.has_program() && self.seen.link.up
    }

    /// Whether `ethtool -L` has been at work, which Linux does not announce.
    pub fn has_other_queues(&self) -> bool {
        !self.is_gone() && queues_of(&self.seen.link).is_some_and(|it| Some(it) != self.seen.queues)
    }

    /// Takes in what has become of the device, and logs it. One that has gone is the caller's to
    /// [release](Self::release).
    pub fn follow(&mut self, links: &Links) -> News {
        if self.is_gone() {
            return News::default();
        }
        let same = |link: &&Link| link.returns == self.seen.link.returns;
        let Some(link) = links.get(self.ifindex).filter(same) else {
            warn!(
                "{} has gone, and gets its chain again when it is back",
                self.name
            );
            return News {
                gone: true,
                ..News::default()
            };
        };
        let (name, was) = (&link.name, &self.seen.link);
        let queues = queues_of(link).or(self.seen.queues);
        let news = News {
            gone: false,
            state: link.trouble() != was.trouble(),
            mtu: link.mtu != was.mtu,
            queues: queues != self.seen.queues,
            name: *name != self.name,
        };
        if news.name {
            info!("{} is now called {name}", self.name);
            self.name.clone_from(name);
        }
        match link.trouble() {
            _ if !news.state => {}
            Some(trouble) => warn!("{name} {trouble}"),
            None => info!("{name} is up"),
        }
        if link.mac != was.mac {
            info!("{name}: its MAC address is now {}", mac_text(link.mac));
        }
        if news.mtu {
            info!("{name}: its MTU is now {}", link.mtu);
            self.maps.set_mtu(link.mtu);
        }
        if let Some((rx, tx)) = queues.filter(|_| news.queues) {
            info!("{name}: its queues are now {rx} to receive and {tx} to send");
            self.queues = rx;
        }
        self.seen = Seen {
            link: link.clone(),
            queues,
            served: self.seen.served || link.up,
        };
        news
    }
}
