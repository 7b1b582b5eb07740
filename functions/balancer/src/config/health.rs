//! A service's `health` table.

use std::ops::RangeInclusive;
use std::time::Duration;

use twinpath_core::config::choice::Choices;
use twinpath_core::config::walk::{Item, Table, Walker};
use twinpath_rules::diagnostic::quote;

use crate::health::{Check, Http, is_one_word};
use crate::service::Protocol;

const INTERVAL_MS: u32 = 2000;
const TIMEOUT_MS: u32 = 1000;
const MILLISECONDS: RangeInclusive<u32> = 50..=3_600_000;
const RISE: u32 = 2;
const FALL: u32 = 3;
const STREAKS: RangeInclusive<u32> = 1..=100;
const STATUSES: RangeInclusive<u32> = 200..=599;
const MAX_TEXT: usize = 1024;

const HTTP_KEYS: [&str; 3] = ["path", "host", "status"];
const OTHER_KEYS: [&str; 6] = ["type", "port", "interval_ms", "timeout_ms", "rise", "fall"];

/// Whether it is HTTP.
const TYPES: Choices<bool> = Choices {
    what: "a type of health check",
    words: &[("tcp", false), ("http", true)],
    unavailable: &["https", "udp", "icmp", "grpc"],
};

pub(super) fn read(walker: &mut Walker, item: Item, protocol: Protocol) -> Option<Check> {
    // `health = "tcp"` is short for `health = { type = "tcp" }`.
    let (table, kind) = match item.is_table() {
        true => {
            let table = walker.table(item, &[&OTHER_KEYS[..], &HTTP_KEYS].concat())?;
            let kind = table.get("type");
            (table, kind)
        }
        false => (Table::default(), Some(item)),
    };
    let http_key = HTTP_KEYS.iter().find_map(|key| table.get(key));
    let is_http = walker.choice(kind, &TYPES).unwrap_or(http_key.is_some());
    if let Some(key) = http_key.filter(|_| !is_http) {
        let message = format!("a TCP check has no {}", quote(key.key));
        walker.error(key.key_span(), message, "write `type = \"http\"`");
    }
    if protocol == Protocol::Udp && table.get("port").is_none() {
        walker.error(
            item.key_span(),
            "checks use TCP, so that of a UDP service needs a `port`",
            "name a TCP port of the backends, as in `health = { port = 53 }`",
        );
    }

    let mut number = |key, range| walker.integer(table.get(key)?, range);
    let interval = number("interval_ms", MILLISECONDS).unwrap_or(INTERVAL_MS);
    let timeout = number("timeout_ms", MILLISECONDS).unwrap_or(TIMEOUT_MS);
    Some(Check {
        port: number("port", 1..=u16::MAX.into()).map(|port| port as u16),
        interval: Duration::from_millis(interval.into()),
        timeout: Duration::from_millis(timeout.into()),
        rise: number("rise", STREAKS).unwrap_or(RISE),
        fall: number("fall", STREAKS).unwrap_or(FALL),
        http: is_http.then(|| http(walker, &table)),
    })
}

fn http(walker: &mut Walker, table: &Table) -> Http {
    let path = table.get("path").and_then(|item| {
        let path = word(walker, item, "write a space as `%20`, and others likewise")?;
        if !path.starts_with('/') {
            let help = "write only the URL's path, as in `/healthz`";
            walker.error(item.span(), "a path begins with `/`", help);
        }
        Some(path)
    });
    let host = (table.get("host"))
        .and_then(|item| word(walker, item, "write one name, as in `www.example.com`"));
    let status = table.get("status");
    if let Some(item) = status.filter(Item::is_empty_list) {
        let help = "list those that pass, as in `status = [200, 204]`";
        walker.error(item.span(), "no status would pass", help);
    }
    let listed = walker.one_or_list(status).into_iter();
    let listed = listed.filter_map(|item| walker.integer(item, STATUSES));
    Http {
        path: path.unwrap_or("/".into()),
        host,
        status: match status {
            Some(_) => listed.map(|code| code as u16..=code as u16).collect(),
            None => vec![200..=399],
        },
    }
}

/// Text that goes into the request as it is.
fn word(walker: &mut Walker, item: Item, help: &str) -> Option<String> {
    let (text, key) = (walker.string(item)?, quote(item.key));
    if text.len() > MAX_TEXT {
        let message = format!("{key} is beyond the limit of {MAX_TEXT} bytes");
        walker.error(item.span(), message, "shorten it");
    } else if !is_one_word(text) {
        let message = format!("{key} takes visible ASCII characters, without spaces or line ends");
        walker.error(item.span(), message, help);
    } else {
        return Some(text.to_owned());
    }
    None
}
