//! As much of HTTP/1.1 as scrapers and probes need: one GET or HEAD a connection.

use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::sync::Arc;

use crate::door::Guest;

const MAX_REQUEST_BYTES: usize = 16 << 10;
const MAX_HEADERS: usize = 100;
/// How much of what follows a request is read, and thrown away.
const MAX_SURPLUS_BYTES: u64 = 1 << 20;

pub(super) const OK: &str = "200 OK";
const BAD_REQUEST: &str = "400 Bad Request";
pub(super) const NOT_FOUND: &str = "404 Not Found";
const BAD_METHOD: &str = "405 Method Not Allowed";
const TOO_SLOW: &str = "408 Request Timeout";
const TOO_LARGE: &str = "431 Request Header Fields Too Large";
pub(super) const UNAVAILABLE: &str = "503 Service Unavailable";

pub(super) struct Response {
    status: &'static str,
    content_type: &'static str,
    body: Arc<str>,
}

impl Response {
    pub fn text(status: &'static str, text: &str) -> Self {
        Self {
            status,
            content_type: "text/plain; charset=utf-8",
            body: format!("{text}\n").into(),
        }
    }

    pub fn metrics(body: Arc<str>) -> Self {
        Self {
            status: OK,
            content_type: "text/plain; version=0.0.4; charset=utf-8",
            body,
        }
    }

    fn send(&self, mut guest: &Guest, with_body: bool) -> io::Result<()> {
        let head = format!(
            "HTTP/1.1 {}\r\nContent-Type: {}\r\nContent-Length: {}\r\nAllow: GET, HEAD\r\n\
             X-Content-Type-Options: nosniff\r\nConnection: close\r\n\r\n",
            self.status,
            self.content_type,
            self.body.len()
        );
        guest.write_all(head.as_bytes())?;
        if with_body {
            guest.write_all(self.body.as_bytes())?;
        }
        guest.socket.shutdown(Shutdown::Write)
    }
}

/// Gives the path, and whether the reply is to have a body.
fn read_request(mut guest: &Guest) -> Result<(String, bool), Response> {
    let too_large = || Response::text(TOO_LARGE, "a request has up to 16 KiB, and 100 headers");
    let not_http = || Response::text(BAD_REQUEST, "this port speaks HTTP/1.1, without TLS");
    let (mut bytes, mut length) = (vec![0; MAX_REQUEST_BYTES], 0);
    while length < bytes.len() {
        length += match guest.read(&mut bytes[length..]) {
            Ok(read @ 1..) => read,
            Err(error) if error.kind() == ErrorKind::Interrupted => continue,
            Err(error) if error.kind() == ErrorKind::TimedOut => {
                return Err(Response::text(TOO_SLOW, "the request took too long"));
            }
            _ => return Err(not_http()),
        };
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        match request.parse(&bytes[..length]) {
            Ok(status) if status.is_partial() => continue,
            Ok(_) => {}
            Err(httparse::Error::TooManyHeaders) => break,
            Err(_) => return Err(not_http()),
        }
        let path = request.path.and_then(|target| target.split('?').next());
        return match request.method {
            Some(method @ ("GET" | "HEAD")) => Ok((path.unwrap_or("").into(), method == "GET")),
            _ => Err(Response::text(BAD_METHOD, "use GET")),
        };
    }
    Err(too_large())
}

/// Replies to one request, with what `answer` gives for its path.
pub(super) fn serve(guest: &Guest, answer: impl FnOnce(&str) -> Response) {
    let sent = match read_request(guest) {
        Ok((path, with_body)) => {
            guest.has_asked();
            answer(&path).send(guest, with_body)
        }
        Err(refusal) => refusal.send(guest, true),
    };
    // To close with bytes unread is a reset, which can cost the client its reply. If a client
    // cannot be answered, there is nobody to tell.
    let _ = sent.and_then(|()| io::copy(&mut guest.take(MAX_SURPLUS_BYTES), &mut io::sink()));
}

pub(super) fn refuse(guest: &Guest) {
    let _ = Response::text(UNAVAILABLE, "there are too many clients; try again").send(guest, true);
}
