//! Flow descriptions: the part of RFC 6733's IPFilterRule that TS 29.212 5.4.2 allows.
//!
//! ```text
//! permit out|in PROTOCOL from ADDRESS [PORTS] to ADDRESS [PORTS]
//! ```

use std::fmt;
use std::iter::Peekable;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::str::{FromStr, SplitAsciiWhitespace};

use ipnet::IpNet;

/// A flow between a subscriber and a remote host.
///
/// `permit out` names the remote host first and `permit in` the subscriber. Both read into the
/// same value, which is printed the first way.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FlowDescription {
    /// `None` is written `ip`, and matches all.
    pub protocol: Option<u8>,
    /// The source of the downlink.
    pub remote: End,
    /// The source of the uplink.
    pub subscriber: End,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct End {
    pub address: Address,
    /// Any of these; or any port, if there are none.
    pub ports: Vec<RangeInclusive<u16>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Address {
    /// Any, of either family.
    #[default]
    Any,
    /// The subscriber's own.
    Assigned,
    /// Those of a prefix, which has no host bits.
    Prefix(IpNet),
}

/// Text that is no flow description.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{why}, found {}", if found.is_empty() { "the end".into() } else { format!("{found:?}") })]
pub struct ParseError {
    /// What would have worked.
    pub why: &'static str,
    /// The word at fault; empty at the end of the text.
    pub found: String,
}

struct Words<'a>(Peekable<SplitAsciiWhitespace<'a>>);

impl Words<'_> {
    fn read<T>(
        &mut self,
        why: &'static str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<T, ParseError> {
        let word = self.0.next().unwrap_or_default();
        parse(word).ok_or_else(|| ParseError {
            why,
            found: word.chars().take(64).collect(),
        })
    }

    fn expect(&mut self, wanted: &str, why: &'static str) -> Result<(), ParseError> {
        self.read(why, |word| (word == wanted).then_some(()))
    }

    fn end(&mut self) -> Result<End, ParseError> {
        let address = self.read(
            "expected an address, a prefix, `any` or `assigned`",
            address,
        )?;
        let next = self.0.peek().and_then(|word| word.bytes().next());
        let ports = if next.is_some_and(|first| first.is_ascii_digit()) {
            let list = |word: &str| word.split(',').map(port_range).collect();
            self.read("expected ports such as 80,8000-8099", list)?
        } else {
            Vec::new()
        };
        Ok(End { address, ports })
    }
}

/// As `str::parse`, but without a sign.
fn number<T: FromStr>(word: &str) -> Option<T> {
    word.parse().ok().filter(|_| !word.starts_with('+'))
}

fn protocol(word: &str) -> Option<Option<u8>> {
    Some(match word {
        "ip" => None,
        "icmp" => Some(1),
        "tcp" => Some(6),
        "udp" => Some(17),
        // ipfw, where the syntax comes from, reads 0 as `ip`.
        _ => Some(number(word)?).filter(|&number| number != 0),
    })
}

fn address(word: &str) -> Option<Address> {
    Some(match (word, word.split_once('/')) {
        ("any", _) => Address::Any,
        ("assigned", _) => Address::Assigned,
        (_, None) => Address::Prefix(word.parse::<IpAddr>().ok()?.into()),
        (_, Some((address, length))) => {
            let prefix = IpNet::new(address.parse().ok()?, number(length)?).ok()?;
            Address::Prefix(prefix.trunc())
        }
    })
}

fn port_range(text: &str) -> Option<RangeInclusive<u16>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    Some(number(first)?..=number(last)?).filter(|range| !range.is_empty())
}

impl FromStr for FlowDescription {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let mut words = Words(text.split_ascii_whitespace().peekable());
        words.expect("permit", "expected `permit`")?;
        let downlink = words.read("expected `out` or `in`", |word| match word {
            "out" => Some(true),
            "in" => Some(false),
            _ => None,
        })?;
        let protocol = words.read("expected `ip` or a protocol number", protocol)?;
        words.expect("from", "expected `from`")?;
        let from = words.end()?;
        words.expect("to", "expected `to`")?;
        let to = words.end()?;
        words.expect("", "expected nothing after the destination")?;
        let (remote, subscriber) = if downlink { (from, to) } else { (to, from) };
        Ok(Self {
            protocol,
            remote,
            subscriber,
        })
    }
}

impl fmt::Display for FlowDescription {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.protocol {
            Some(number) => write!(f, "permit out {number}")?,
            None => f.write_str("permit out ip")?,
        }
        write!(f, " from {} to {}", self.remote, self.subscriber)
    }
}

impl fmt::Display for End {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.address {
            Address::Any => f.write_str("any")?,
            Address::Assigned => f.write_str("assigned")?,
            Address::Prefix(prefix) => write!(f, "{prefix}")?,
        }
        for (at, range) in self.ports.iter().enumerate() {
            write!(f, "{}{}", if at == 0 { ' ' } else { ',' }, range.start())?;
            if range.start() != range.end() {
                write!(f, "-{}", range.end())?;
            }
        }
        Ok(())
    }
}
