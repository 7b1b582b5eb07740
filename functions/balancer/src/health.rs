//! A health check as a value, and what it makes of an HTTP answer.

use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::time::Duration;

/// The most of an answer that is looked at for its status.
pub const MAX_HEAD: usize = 8192;

/// How a service's backends are probed.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Check {
    /// Without it, a probe passes once it has connected.
    pub http: Option<Http>,
    /// A TCP port; by default each backend's own.
    pub port: Option<u16>,
    /// From the start of one probe to that of the next.
    pub interval: Duration,
    /// For the whole of a probe.
    pub timeout: Duration,
    /// So many passes in a row bring a backend back.
    pub rise: u32,
    /// So many failures in a row take it out.
    pub fall: u32,
}

/// A request, and the answers that pass.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Http {
    /// It passed [`is_one_word`].
    pub path: String,
    /// Likewise. By default the address that is probed.
    pub host: Option<String>,
    /// The statuses that pass.
    pub status: Vec<RangeInclusive<u16>>,
}

/// Whether `text` can stand in a request without ending its field or its line.
pub fn is_one_word(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_graphic())
}

impl Check {
    /// Where the probes of `backend` go.
    pub fn address(&self, backend: SocketAddr) -> SocketAddr {
        SocketAddr::new(backend.ip(), self.port.unwrap_or(backend.port()))
    }
}

impl Http {
    /// What is sent to `address`.
    pub fn request(&self, address: SocketAddr) -> String {
        let host = self.host.clone().unwrap_or_else(|| address.to_string());
        format!(
            "GET {} HTTP/1.1\r\nHost: {host}\r\nUser-Agent: twinpath\r\nAccept: */*\r\n\
             Connection: close\r\n\r\n",
            self.path
        )
    }

    /// Judges the start of an answer; `None` if it takes more. No reason quotes the answer.
    pub fn judge(&self, answer: &[u8]) -> Option<Result<(), String>> {
        const SHAPE: &[u8] = b"HTTP/1.0 000";
        let mut rest = &answer[..answer.len().min(MAX_HEAD)];
        loop {
            let fits = |(&byte, &wanted): (&u8, &u8)| match wanted {
                b'0' => byte.is_ascii_digit(),
                _ => byte == wanted,
            };
            let after = rest.get(SHAPE.len());
            if !rest.iter().zip(SHAPE).all(fits) || after.is_some_and(|b| !b" \r\n".contains(b)) {
                return Some(Err("the answer is not HTTP".into()));
            }
            if after.is_none() {
                break;
            }
            let digits = rest[SHAPE.len() - 3..SHAPE.len()].iter();
            let status = digits.fold(0, |sum, digit| sum * 10 + u16::from(digit - b'0'));
            if self.status.iter().any(|range| range.contains(&status)) {
                return Some(Ok(()));
            }
            if status / 100 != 1 {
                return Some(Err(format!("HTTP status {status}")));
            }
            // An interim answer comes before the real one: RFC 9110 15.2.
            match rest.windows(4).position(|four| four == b"\r\n\r\n") {
                Some(end) => rest = &rest[end + 4..],
                None => break,
            }
        }
        (answer.len() >= MAX_HEAD).then(|| Err(format!("no final status in {MAX_HEAD} bytes")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_is_judged_by_its_final_status() {
        let http = Http {
            path: "/".into(),
            host: None,
            status: vec![200..=299, 401..=401],
        };
        let hints = "HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n";
        for (answer, verdict) in [
            ("", None),
            ("HTTP/1.1 20", None),
            ("HTTP/1.1 200", None),
            (hints, None),
            ("HTTP/1.1 204\r\n", Some(Ok(()))),
            ("HTTP/1.0 401 Who?", Some(Ok(()))),
            (&format!("{hints}HTTP/1.1 200 OK"), Some(Ok(()))),
            ("HTTP/1.1 302 Found", Some(Err("HTTP status 302"))),
            ("HTTP/1.1 2000 OK", Some(Err("the answer is not HTTP"))),
            ("SSH-2.0", Some(Err("the answer is not HTTP"))),
            (
                &hints.repeat(300),
                Some(Err("no final status in 8192 bytes")),
            ),
        ] {
            let verdict = verdict.map(|verdict| verdict.map_err(str::to_owned));
            assert_eq!(http.judge(answer.as_bytes()), verdict, "{answer}");
        }
    }
}
