//! The host settings that the chains need: those that twinpath changes, and those it only names.

use super::Instance;
use super::managers::running;

impl Instance {
    /// Changes what is twinpath's to change, and gives a warning for each thing that is not.
    pub(super) fn set_up_host(&mut self) -> Vec<String> {
        let now = running!(self);
        let devices = self
            .ports
            .iter()
            .filter_map(|it| now.host.links.get(it.ifindex));
        let down = devices.filter(|it| !it.up).map(|it| &it.name);
        let down = down
            .map(|name| format!("{name} is down; bring it up with `ip link set dev {name} up`"));
        let theirs = self
            .managers
            .iter_mut()
            .flat_map(|it| it.set_up_host(&now, &mut self.settings));
        let unresolved = self
            .config
            .functions
            .clone()
            .resolve(now.host.links)
            .warnings;
        down.chain(theirs).chain(unresolved).collect()
    }
}
