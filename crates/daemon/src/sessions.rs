//! Lists and ends the connections that functions track. The thread of the
//! client that asks walks the tables.
//! The field names are those of the JSON, and are kept.

use std::net::SocketAddr;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use twinpath_core::function::Functions;
use twinpath_core::probe::Tuple;
use twinpath_core::sessions::Sessions;
use twinpath_datapath::layout::{
    SESSION_ASSURED, SESSION_CLOSED, SESSION_ESTABLISHED, SESSION_REPLIED,
};
use twinpath_datapath::{Entry, Flow, now_ns, seconds};
use twinpath_linux::conntrack::Established;
use twinpath_rules::diagnostic::quote;
use twinpath_rules::rule::{TCP, UDP};

const MAX_PAGE: usize = 4096;

/// Which sessions to list or end. What is left out may be anything.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Filter {
    /// A balancer, a NAT or any firewall.
    pub function: Option<String>,
    /// The IP protocol number.
    pub protocol: Option<u8>,
    /// An address or a prefix, for either end, before or after translation.
    pub address: Option<String>,
    /// Likewise, a port.
    pub port: Option<u16>,
    pub state: Option<State>,
}

/// How far a session has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum State {
    /// Its handshake is not complete, or it has had no reply.
    Opening,
    Established,
    /// One side has sent a FIN.
    Closing,
    /// Both have, or one has reset it.
    Closed,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Connection {
    /// Whose it is. The firewalls share theirs, under `firewall`.
    pub function: String,
    /// As the client sends it. For NAT, that is the inside host.
    #[serde(flatten)]
    pub packet: Tuple,
    /// The source that it is translated to, if any.
    pub translated_source: Option<SocketAddr>,
    /// The backend that it goes to, if any.
    pub translated_destination: Option<SocketAddr>,
    pub state: State,
    /// When it ends, unless another packet comes.
    pub expires_seconds: u32,
}

/// Some sessions, in no order.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Page {
    pub sessions: Vec<Connection>,
    /// Where it goes on; none after the last.
    pub next: Option<u64>,
}

struct Source<'a> {
    name: &'a str,
    sessions: &'a dyn Sessions,
}

impl Source<'_> {
    /// With no name yet, as most may be filtered out.
    fn session(&self, entry: &Entry, now: u32) -> Connection {
        let (forward, reverse) = (Flow::from(entry.key()), Flow::from(entry.reverse_key()));
        // Under direct return, no reply is ever seen.
        let (source, destination, proof) = match self.sessions.tunnel_of(entry) {
            Some(backend) => (forward.src, backend, SESSION_ASSURED),
            _ if forward.protocol == TCP => (reverse.dst, reverse.src, SESSION_ESTABLISHED),
            _ => (reverse.dst, reverse.src, SESSION_REPLIED),
        };
        let state = match entry.state() & SESSION_CLOSED {
            SESSION_CLOSED => State::Closed,
            0 if entry.state() & proof != proof => State::Opening,
            0 => State::Established,
            _ => State::Closing,
        };
        Connection {
            function: String::new(),
            packet: forward.into(),
            translated_source: (source != forward.src).then_some(source),
            translated_destination: (destination != forward.dst).then_some(destination),
            state,
            expires_seconds: entry.expiry() - now - 1,
        }
    }
}

fn sources<'a>(functions: &'a Functions, only: Option<&str>) -> Result<Vec<Source<'a>>> {
    let (mut sources, named) = (Vec::<Source>::new(), only.and_then(|it| functions.find(it)));
    for (name, function, sessions) in functions.sessions() {
        let is_named = named.is_some_and(|it| std::ptr::eq(it, function));
        if (is_named || only.is_none_or(|it| it == name))
            && sources.iter().all(|it| it.name != name)
        {
            sources.push(Source { name, sessions });
        }
    }
    ensure!(
        only.is_none() || !sources.is_empty(),
        "the instance has no function {} that tracks connections\n\
         help: balancers and NATs do, and firewalls once one has `allow established`",
        quote(only.unwrap_or_default())
    );
    Ok(sources)
}

fn matcher(filter: &Filter) -> Result<impl Fn(&Connection) -> bool> {
    let net = filter.address.as_deref().map(prefix).transpose();
    let net = net.map_err(anyhow::Error::msg)?;
    Ok(move |it: &Connection| {
        let translated = it
            .translated_source
            .into_iter()
            .chain(it.translated_destination);
        let ends = translated.chain([it.packet.source, it.packet.destination]);
        filter
            .protocol
            .is_none_or(|protocol| protocol == it.packet.protocol)
            && filter.state.is_none_or(|state| state == it.state)
            && net.is_none_or(|net| ends.clone().any(|end| net.contains(&end.ip())))
            && (filter.port).is_none_or(|port| ends.clone().any(|end| end.port() == port))
    })
}

/// Ends the sessions that `filter` selects, and counts them.
pub(crate) fn flush(functions: &Functions, filter: &Filter) -> Result<usize> {
    let (wanted, now) = (matcher(filter)?, seconds(now_ns()));
    let flush = |source: &Source| {
        let entries = source.sessions.table().entries(now);
        let mut entries = entries.filter(|entry| wanted(&source.session(entry, now)));
        source.sessions.end(&mut entries, now)
    };
    let sources = sources(functions, filter.function.as_deref())?;
    Ok(sources.iter().map(flush).sum())
}

/// The answered TCP and UDP sessions, as Linux sees them on the slow path.
pub(crate) fn established(functions: &Functions) -> impl Iterator<Item = Established> {
    let now = seconds(now_ns());
    let each = sources(functions, None).into_iter().flatten();
    let sessions = each.flat_map(move |source| {
        let (sessions, entries) = (source.sessions, source.sessions.table().entries(now));
        let two_way = entries.filter(move |it| sessions.tunnel_of(it).is_none());
        two_way.map(move |it| source.session(&it, now))
    });
    sessions.filter_map(|it| {
        let Tuple {
            protocol,
            source,
            destination,
        } = it.packet;
        let client = it.translated_source.filter(|it| it.ip() == source.ip());
        (it.state == State::Established && [TCP, UDP].contains(&protocol)).then(|| Established {
            protocol,
            ends: [
                client.unwrap_or(source),
                it.translated_destination.unwrap_or(destination),
            ],
            seconds: it.expires_seconds,
        })
    })
}

/// Up to `limit` sessions, from 0 or from where an earlier page said.
pub(crate) fn page(
    functions: &Functions,
    filter: &Filter,
    from: u64,
    limit: usize,
) -> Result<Page> {
    let wanted = matcher(filter)?;
    let (sources, now) = (
        sources(functions, filter.function.as_deref())?,
        seconds(now_ns()),
    );
    let mut sessions = Vec::new();
    // The high half of a place is the table's number, and the low half the record's.
    for (number, source) in (0..).zip(&sources).skip((from >> 32) as usize) {
        let first = if number == from >> 32 { from as u32 } else { 0 };
        for entry in source.sessions.table().entries_from(first, now) {
            let mut session = source.session(&entry, now);
            if !wanted(&session) {
                continue;
            }
            if sessions.len() == limit.min(MAX_PAGE) {
                let next = Some(number << 32 | entry.place() as u64);
                return Ok(Page { sessions, next });
            }
            session.function = source.name.into();
            sessions.push(session);
        }
    }
    let next = None;
    Ok(Page { sessions, next })
}

/// Reads [`Filter::address`].
pub fn prefix(text: &str) -> Result<ipnet::IpNet, &'static str> {
    let host = text.parse::<std::net::IpAddr>().map(Into::into);
    (host.or_else(|_| text.parse())).map_err(|_| "write 192.0.2.7, 192.0.2.0/24 or 2001:db8::/32")
}
