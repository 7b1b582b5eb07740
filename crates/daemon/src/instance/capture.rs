//! Puts a tap into both engines for as long as a client reads it.

use std::sync::Weak;

use anyhow::{Result, ensure};
use tracing::info;
use twinpath_datapath::PortOptions;
use twinpath_datapath::kernel::{Front, FrontKind};
use twinpath_datapath::tap::Tap;

use super::Instance;
use crate::capture::{Feed, Wish};

pub(super) struct Capture {
    tap: Tap,
    /// All by default.
    port: Option<usize>,
    /// By port, the interfaces that its file describes. A reload may bring others.
    names: Vec<String>,
    feed: Weak<()>,
}

impl Instance {
    /// Returns once packets are captured.
    pub(super) fn start_capture(&mut self, wish: &Wish) -> Result<Feed> {
        self.tend_capture()?;
        ensure!(
            self.capture.is_none(),
            "another capture is running\nhelp: an instance has one at a time; stop that one"
        );
        let wanted = wish.interface.as_deref();
        let port = wanted.map(|name| self.config.port_of(name)).transpose()?;
        let (tap, reader) = Tap::new(&self.dataplane)?;
        let names = self.config.interfaces.iter().map(|it| it.name.clone());
        let names: Vec<_> = names.collect();
        let feed = Feed::new(reader, names.clone(), wish)?;
        // From here, a failure drops the feed, and so has the rest undone.
        self.capture = Some(Capture {
            tap,
            port,
            names,
            feed: feed.life(),
        });
        info!("a capture has begun");
        self.follow_capture()?;
        Ok(feed)
    }

    pub(super) fn tap_of(&self, port: usize) -> Option<Tap> {
        let capture = self.capture.as_ref()?;
        let is_known = *capture.names.get(port)? == self.config.interfaces[port].name;
        (is_known && capture.port.is_none_or(|only| only == port)).then(|| capture.tap.clone())
    }

    pub(super) fn tap_front(&self, port: PortOptions) -> Result<Option<Front>> {
        let load = |tap| Front::tap(&self.dataplane, port, &tap);
        Ok(self.tap_of(port.index.into()).map(load).transpose()?)
    }

    fn follow_capture(&mut self) -> Result<()> {
        self.swap_fronts(FrontKind::Tap, Self::tap_front)?;
        self.renew_user_chains()
    }

    /// Takes the tap out if its client has gone.
    pub(super) fn tend_capture(&mut self) -> Result<()> {
        if (self.capture.as_ref()).is_none_or(|it| it.feed.strong_count() > 0) {
            return Ok(());
        }
        self.end_capture()
    }

    /// Takes the tap out, if there is one.
    pub(super) fn end_capture(&mut self) -> Result<()> {
        let capture = self.capture.take();
        if capture.is_none() {
            return Ok(());
        }
        // After a failure it is tried again.
        (self.follow_capture()).inspect_err(|_| self.capture = capture)?;
        info!("the capture has ended");
        Ok(())
    }
}
