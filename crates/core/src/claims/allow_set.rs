//! What a firewall may let in, for telling when it certainly drops something.

use std::net::{IpAddr, SocketAddr};

use twinpath_rules::rule::{Action, Endpoint, Protocol, Rule, TCP};

/// Each is held against every backend and forward, so a firewall with more is not judged.
const MAX_ALLOW_RULES: usize = 1000;
/// Ephemeral ports lie above the privileged ones.
const FIRST_EPHEMERAL: u16 = 1024;

/// Some TCP or UDP packets. An end that is `None` is a client.
#[derive(Clone, Copy)]
pub struct Packets {
    protocol: u8,
    from: Option<SocketAddr>,
    to: Option<SocketAddr>,
    /// They answer a connection that the host made.
    answers_host: bool,
}

impl Packets {
    /// Untracked ones from anybody. The unspecified address stands for one that is not known yet.
    pub fn to(protocol: u8, to: SocketAddr) -> Self {
        Self {
            protocol,
            from: None,
            to: Some(to),
            answers_host: false,
        }
    }

    /// Untracked replies, to an ephemeral port of anybody.
    pub fn from(protocol: u8, from: SocketAddr) -> Self {
        Self {
            protocol,
            from: Some(from),
            to: None,
            answers_host: false,
        }
    }

    /// The replies to the host's own TCP connections to `server`.
    pub fn replies_to_host(server: SocketAddr) -> Self {
        Self {
            answers_host: true,
            ..Self::from(TCP, server)
        }
    }

    fn may_match(&self, rule: &Rule) -> bool {
        if rule.established {
            return self.answers_host;
        }
        if self.to.is_none() && rule.to.ports.is_some_and(|it| it.last < FIRST_EPHEMERAL) {
            return false;
        }
        let fits = |end: Endpoint, address: Option<SocketAddr>| {
            address.is_none_or(|it| {
                end.net
                    .is_none_or(|net| net.contains(&it.ip()) || it.ip().is_unspecified())
                    && (end.ports).is_none_or(|p| (p.first..=p.last).contains(&it.port()))
            })
        };
        [Protocol::Any, Protocol::Number(self.protocol)].contains(&rule.protocol)
            && fits(rule.from, self.from)
            && fits(rule.to, self.to)
    }
}

/// The `allow` rules of a firewall that drops all else. `None` where anything may pass.
#[derive(Clone)]
pub struct AllowSet(Option<Vec<Rule>>);

impl AllowSet {
    pub const ANYTHING: &Self = &Self(None);

    pub fn of(default: Action, rules: &[Rule]) -> Self {
        let drops_all = |rule: &Rule| rule.action == Action::Drop && rule.matches_all();
        let end = rules.iter().position(drops_all);
        let end = end.or((default == Action::Drop).then_some(rules.len()));
        let allowing = end.map(|end| {
            let allowing = rules[..end].iter().filter(|it| it.action == Action::Allow);
            Vec::from_iter(allowing.take(MAX_ALLOW_RULES + 1).copied())
        });
        Self(allowing.filter(|rules| rules.len() <= MAX_ALLOW_RULES))
    }

    /// Whether it certainly drops all of `packets`.
    pub fn blocks(&self, packets: Packets) -> bool {
        (self.0.as_ref()).is_some_and(|rules| !rules.iter().any(|it| packets.may_match(it)))
    }

    /// Whether a rule opens it to some of `packets`.
    pub fn invites(&self, packets: Packets) -> bool {
        self.0.is_some() && !self.blocks(packets)
    }

    /// The first address of each source that a rule names.
    pub fn sources(&self) -> impl Iterator<Item = IpAddr> {
        (self.0.iter().flatten()).filter_map(|rule| Some(rule.from.net?.addr()))
    }

    /// Likewise, of the rules that may let some of `packets` in.
    pub fn senders(&self, packets: Packets) -> impl Iterator<Item = IpAddr> {
        let rules = self
            .0
            .iter()
            .flatten()
            .filter(move |it| packets.may_match(it));
        rules.filter_map(|rule| Some(rule.from.net?.addr()))
    }
}
