//! The fields of settings, keys and values: from text into bytes, and back.

use std::net::{IpAddr, Ipv6Addr};
use std::ops::Range;

use ipnet::{IpNet, Ipv4Net, Ipv6Net};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// A C type, as far as users can read and write it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shape {
    /// In bytes.
    pub size: usize,
    /// In the order of the C.
    pub fields: Vec<Field>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Field {
    /// As users write it.
    pub name: String,
    /// In bytes.
    pub offset: usize,
    pub size: usize,
    #[serde(flatten)]
    pub kind: Kind,
    /// The least and the most that a number may be.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub range: Option<(i128, i128)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Kind {
    Unsigned,
    Signed,
    /// An unsigned one in network byte order.
    BigEndian,
    /// `bool`.
    Bool,
    /// An enum.
    Choice {
        /// Each with its number.
        words: Vec<(String, u32)>,
    },
    /// `struct tp_ip`.
    Address,
    /// `struct tp_prefix`.
    Prefix,
    /// `struct tp_mac`.
    Mac,
    /// An array of `char`, which ends with a zero.
    Text,
}

impl Shape {
    /// Whether each field lies within it, and has a size that its kind can have.
    pub(super) fn is_sound(&self) -> bool {
        self.fields.iter().all(|field| {
            let fits = match field.kind {
                Kind::Address => field.size == 16,
                Kind::Prefix => field.size == 32,
                Kind::Mac => field.size == 6,
                Kind::Text => field.size > 0,
                _ => matches!(field.size, 1 | 2 | 4 | 8),
            };
            fits && field.offset.saturating_add(field.size) <= self.size
        })
    }

    pub fn field(&self, name: &str) -> Option<&Field> {
        self.fields.iter().find(|field| field.name == name)
    }

    /// Each field of `bytes`, by name.
    pub fn show(&self, bytes: &[u8]) -> Map<String, Value> {
        let fields = self.fields.iter();
        fields.map(|f| (f.name.clone(), f.show(bytes))).collect()
    }
}

fn mapped(address: IpAddr) -> [u8; 16] {
    match address {
        IpAddr::V4(v4) => v4.to_ipv6_mapped().octets(),
        IpAddr::V6(v6) => v6.octets(),
    }
}

fn number(text: &str) -> Option<i128> {
    let text = text.replace('_', "");
    let radix = [("0x", 16), ("0o", 8), ("0b", 2)].into_iter();
    let mut radix = radix.filter_map(|(start, radix)| Some((text.strip_prefix(start)?, radix)));
    let (digits, radix) = radix.next().unwrap_or((&text, 10));
    i128::from_str_radix(digits, radix).ok()
}

impl Field {
    pub(super) fn span(&self) -> Range<usize> {
        self.offset..self.offset + self.size
    }

    /// Whether TOML has its values in quotes.
    pub fn is_quoted(&self) -> bool {
        !self.is_number() && self.kind != Kind::Bool
    }

    pub(super) fn is_number(&self) -> bool {
        matches!(self.kind, Kind::Unsigned | Kind::Signed | Kind::BigEndian)
    }

    fn bounds(&self) -> (i128, i128) {
        let bits = self.size * 8;
        let (least, most) = match self.kind {
            Kind::Signed => (-1 << (bits - 1), (1 << (bits - 1)) - 1),
            _ => (0, (1 << bits) - 1),
        };
        self.range
            .map_or((least, most), |(from, to)| (least.max(from), most.min(to)))
    }

    /// Whether it is no number, or in `whole` one that it may be.
    pub fn is_in_range(&self, whole: &[u8]) -> bool {
        !self.is_number() || self.encode(&self.show(whole).to_string()).is_some()
    }

    /// Makes a number that is out of its range the least that it may be.
    pub(super) fn bring_into_range(&self, whole: &mut [u8]) {
        if !self.is_in_range(whole) {
            let _ = self.parse(&self.bounds().0.to_string(), whole);
        }
    }

    /// What may be written for it, as a phrase.
    pub fn wants(&self) -> String {
        match &self.kind {
            Kind::Unsigned | Kind::Signed | Kind::BigEndian => {
                let (least, most) = self.bounds();
                format!("a whole number from {least} to {most}")
            }
            Kind::Bool => "true or false".into(),
            Kind::Choice { words } => {
                let words: Vec<_> = words.iter().map(|(word, _)| format!("`{word}`")).collect();
                format!("one of {}", words.join(", "))
            }
            Kind::Address => "an address, as 192.0.2.1 or 2001:db8::1".into(),
            Kind::Prefix => "a prefix, as 192.0.2.0/24 or 2001:db8::/32".into(),
            Kind::Mac => "an Ethernet address, as 02:00:00:00:00:01".into(),
            Kind::Text => format!("text of up to {} bytes", self.size - 1),
        }
    }

    /// Stores `text` into its place in `whole`. False if it is not what [`Self::wants`] says.
    #[must_use]
    pub fn parse(&self, text: &str, whole: &mut [u8]) -> bool {
        let bytes = self.encode(text);
        bytes.is_some_and(|mut bytes| {
            bytes.resize(self.size, 0);
            whole[self.span()].copy_from_slice(&bytes);
            true
        })
    }

    fn encode(&self, text: &str) -> Option<Vec<u8>> {
        Some(match &self.kind {
            Kind::Unsigned | Kind::Signed | Kind::BigEndian => {
                let (least, most) = self.bounds();
                let number = number(text).filter(|n| (least..=most).contains(n))?;
                let mut bytes = number.to_le_bytes()[..self.size].to_vec();
                if self.kind == Kind::BigEndian {
                    bytes.reverse();
                }
                bytes
            }
            Kind::Bool => vec![text.parse::<bool>().ok()?.into()],
            Kind::Choice { words } => {
                let (_, number) = words.iter().find(|(word, _)| word == text)?;
                number.to_le_bytes().into()
            }
            Kind::Address => mapped(text.parse().ok()?).into(),
            Kind::Prefix => {
                let whole = || text.parse::<IpAddr>().map(IpNet::from);
                let prefix: IpNet = text.parse().or_else(|_| whole()).ok()?;
                let host_bits = u32::from(prefix.max_prefix_len() - prefix.prefix_len());
                let mask = u128::MAX.checked_shl(host_bits).unwrap_or(0);
                [mapped(prefix.network()), mask.to_be_bytes()].concat()
            }
            Kind::Mac => {
                let parts = text
                    .split([':', '-'])
                    .map(|part| u8::from_str_radix(part, 16).ok());
                parts
                    .collect::<Option<Vec<_>>>()
                    .filter(|all| all.len() == 6)?
            }
            Kind::Text => (text.len() < self.size).then(|| text.into())?,
        })
    }

    /// Reads it from its place in `whole`.
    pub fn show(&self, whole: &[u8]) -> Value {
        let bytes = &whole[self.span()];
        let from_top = |number: u128, byte: &u8| number << 8 | u128::from(*byte);
        let big = |bytes: &[u8]| bytes.iter().fold(0, from_top);
        let little = bytes.iter().rev().fold(0, from_top) as u64;
        match &self.kind {
            Kind::Unsigned => little.into(),
            Kind::Signed => {
                let spare = 64 - self.size * 8;
                ((little as i64) << spare >> spare).into()
            }
            Kind::BigEndian => (big(bytes) as u64).into(),
            Kind::Bool => (little != 0).into(),
            Kind::Choice { words } => {
                let word = words
                    .iter()
                    .find(|(_, number)| u64::from(*number) == little);
                word.map_or(little.into(), |(word, _)| word.as_str().into())
            }
            Kind::Address => Ipv6Addr::from(big(bytes)).to_canonical().to_string().into(),
            Kind::Prefix => {
                let address = Ipv6Addr::from(big(&bytes[..16]));
                let length = big(&bytes[16..]).leading_ones() as u8;
                match address.to_ipv4_mapped().zip(length.checked_sub(96)) {
                    Some((v4, length)) => Ipv4Net::new_assert(v4, length).to_string().into(),
                    None => Ipv6Net::new_assert(address, length).to_string().into(),
                }
            }
            Kind::Mac => {
                let parts: Vec<_> = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
                parts.join(":").into()
            }
            Kind::Text => {
                let text = bytes.split(|byte| *byte == 0).next().unwrap_or_default();
                String::from_utf8_lossy(text).into()
            }
        }
    }
}
