//! The values in a rule: addresses, ports, protocols and ICMP types.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::str::FromStr;

use ipnet::IpNet;

use super::Fault;
use super::words::Word;
use crate::diagnostic::{closest, quote};
use crate::rule::{PROTOCOL_NAMES, Ports, Protocol};

/// Whether a complaint about `word` had better speak of addresses than of keywords.
pub(super) fn resembles_address(word: Word) -> bool {
    word.text.contains(['.', ':']) && !word.text.starts_with(['<', '/']) || word.is("any")
}

/// An address or prefix, less its host bits. `None` is `any`.
pub(super) fn address(word: Word) -> Result<Option<IpNet>, Fault> {
    if word.is("any") {
        return Ok(None);
    }
    let (host, length) = word.split('/');
    let Ok(address) = host.text.parse::<IpAddr>() else {
        let message = format!("{} is not an address", quote(word.text));
        return Err(word.fault(message, address_help(host.text)));
    };
    let Some(length) = length else {
        return Ok(Some(address.into()));
    };
    match decimal(length)?.and_then(|length| IpNet::new(address, length).ok()) {
        Some(net) => Ok(Some(net.trunc())),
        None => Err(word.fault(
            format!("{} has no valid prefix length", quote(word.text)),
            length_help(address, length.text),
        )),
    }
}

#[cold]
fn address_help(text: &str) -> String {
    let is_address = |text: &str| text.parse::<IpAddr>().is_ok();
    let octets: Option<Vec<u8>> = text.split('.').map(|part| part.parse().ok()).collect();
    let before = |separator| text.split(separator).next().is_some_and(is_address);
    let bare = text.trim_matches(['[', ']', '"', '\'', ',']);

    if let Some(&[a, b, c, d]) = octets.as_deref() {
        let plain = Ipv4Addr::new(a, b, c, d);
        format!(
            "leading zeros are ambiguous, as some tools read octal; in decimal, write `{plain}`"
        )
    } else if let Ok(socket) = text.parse::<SocketAddr>() {
        let (host, port) = (socket.ip(), socket.port());
        format!("after `from` or `to`, write `{host} port {port}`")
    } else if is_address(bare) {
        format!("write `{bare}`, with nothing around it")
    } else if before('-') {
        "write a range of addresses as prefixes, such as `192.0.2.0/25`, one in each rule".into()
    } else if before(',') {
        "write one address in each rule, and `#` before a comment".into()
    } else if before('%') {
        "leave out the zone: a rule applies on every interface whose chain has it".into()
    } else if text == "*" || text.eq_ignore_ascii_case("all") || closest(text, &["any"]).is_some() {
        "did you mean `any`?".into()
    } else if text.contains(char::is_alphabetic) && !text.contains(':') {
        "host names are not looked up: write an IPv4 or IPv6 address, a prefix, or `any`".into()
    } else {
        "write an address such as `192.0.2.1` or `2001:db8::1`, \
         a prefix such as `192.0.2.0/24`, or `any`"
            .into()
    }
}

#[cold]
fn length_help(address: IpAddr, length: &str) -> String {
    let from_mask = length.parse().ok().map(ipnet::ip_mask_to_prefix);
    match (from_mask, address) {
        (Some(Ok(length)), _) => format!("write the mask as a length: `{address}/{length}`"),
        (_, IpAddr::V4(_)) => "an IPv4 prefix length is 0 to 32".to_owned(),
        (_, IpAddr::V6(_)) => "an IPv6 prefix length is 0 to 128".to_owned(),
    }
}

pub(super) fn ports(word: Word) -> Result<Ports, Fault> {
    if let Some(port) = decimal(word)? {
        let (first, last) = (port, port);
        return Ok(Ports { first, last });
    }
    let (first, last) = match word.split('-') {
        (_, None) => word.split('–'), // As a word processor writes a range.
        range => range,
    };
    let (Some(first), Some(last)) = (decimal(first)?, decimal(last.unwrap_or(first))?) else {
        return Err(word.fault(
            format!("{} is not a port or a range of ports", quote(word.text)),
            match word.text.contains(',') {
                true => "write one rule for each port or range",
                false => "write a number from 0 to 65535, or a range such as `1024-2047`",
            },
        ));
    };
    if first > last {
        return Err(word.fault(
            format!("the range {} is reversed", quote(word.text)),
            format!("write `{last}-{first}`"),
        ));
    }
    Ok(Ports { first, last })
}

/// `None` if `word` is neither the name of a protocol nor a number.
pub(super) fn protocol(word: Word) -> Option<Result<Protocol, Fault>> {
    if let Some((_, protocol)) = PROTOCOL_NAMES.iter().find(|(name, _)| word.is(name)) {
        return Some(Ok(*protocol));
    }
    is_digits(word).then(|| {
        decimal(word)?.map(Protocol::Number).ok_or_else(|| {
            word.fault(
                format!("{} is not a protocol number", quote(word.text)),
                "a protocol number is 0 to 255; for a port, write `to port N`",
            )
        })
    })
}

pub(super) fn icmp_type(word: Word) -> Result<u8, Fault> {
    decimal(word)?.ok_or_else(|| {
        word.fault(
            format!("{} is not an ICMP type", quote(word.text)),
            "write a number from 0 to 255; an echo request is 8 in ICMPv4 and 128 in ICMPv6",
        )
    })
}

fn is_digits(word: Word) -> bool {
    word.text.bytes().all(|byte| byte.is_ascii_digit())
}

/// `None` if `word` is no number that fits `T`.
fn decimal<T: FromStr>(word: Word) -> Result<Option<T>, Fault> {
    if !is_digits(word) {
        return Ok(None);
    }
    if word.text.len() > 1 && word.text.starts_with('0') {
        return Err(word.fault(
            format!("{} has a leading zero", quote(word.text)),
            "leading zeros are ambiguous, as some tools read octal; write plain decimal",
        ));
    }
    Ok(word.text.parse().ok())
}
