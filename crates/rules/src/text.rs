//! Text files as people save them, turned into UTF-8 lines.
//!
//! UTF-16 is recognised by its byte order mark, or by the zero byte in its first character.
//! Anything else is UTF-8, in which a stray byte counts as Latin-1. That is right for a
//! non-breaking space, and harmless for a comment in any other encoding.

use std::io::{self, Read};

/// The longest line of rules, in bytes of UTF-8 and without its end.
pub const MAX_LINE_BYTES: usize = 4096;

const CHUNK_BYTES: u64 = 64 * 1024;

/// Decodes a whole file, and makes every line end an LF.
pub fn decode(bytes: &[u8]) -> String {
    let mut decoder = Decoder::new(bytes);
    let mut utf8 = Vec::with_capacity(bytes.len());
    while decoder.read_chunk(&mut utf8).expect("a slice reads") {}
    let mut scratch = String::new();
    let text = as_text(&utf8, &mut scratch);
    text.replace("\r\n", "\n").replace('\r', "\n")
}

fn as_text<'a>(bytes: &'a [u8], scratch: &'a mut String) -> &'a str {
    if let Ok(text) = std::str::from_utf8(bytes) {
        return text;
    }
    scratch.clear();
    for chunk in bytes.utf8_chunks() {
        scratch.push_str(chunk.valid());
        scratch.extend(chunk.invalid().iter().map(|&byte| char::from(byte)));
    }
    scratch
}

#[derive(Clone, Copy)]
enum Encoding {
    Bytes,
    Utf16(fn([u8; 2]) -> u16),
}

impl Encoding {
    /// The encoding of a file that begins with `head`, and the length of its byte order mark.
    fn detect(head: &[u8]) -> (Self, usize) {
        match head {
            [0xef, 0xbb, 0xbf, ..] => (Self::Bytes, 3),
            [0xff, 0xfe, ..] => (Self::Utf16(u16::from_le_bytes), 2),
            [0xfe, 0xff, ..] => (Self::Utf16(u16::from_be_bytes), 2),
            [1..=0xff, 0, ..] => (Self::Utf16(u16::from_le_bytes), 0),
            [0, 1..=0xff, ..] => (Self::Utf16(u16::from_be_bytes), 0),
            _ => (Self::Bytes, 0),
        }
    }
}

struct Decoder<R> {
    input: R,
    encoding: Option<Encoding>,
    /// Read, and not yet decoded.
    raw: Vec<u8>,
}

impl<R: Read> Decoder<R> {
    fn new(input: R) -> Self {
        Self {
            input,
            encoding: None,
            raw: Vec::new(),
        }
    }

    /// Appends to `out`, and returns whether more may follow.
    fn read_chunk(&mut self, out: &mut Vec<u8>) -> io::Result<bool> {
        let mut chunk = self.input.by_ref().take(CHUNK_BYTES);
        let more = chunk.read_to_end(&mut self.raw)? as u64 == CHUNK_BYTES;
        let encoding = *self.encoding.get_or_insert_with(|| {
            let (encoding, mark_len) = Encoding::detect(&self.raw);
            self.raw.drain(..mark_len);
            encoding
        });
        let Encoding::Utf16(unit) = encoding else {
            out.append(&mut self.raw);
            return Ok(more);
        };

        let mut whole = self.raw.len() & !1;
        let unit_at = |at: usize| unit([self.raw[at], self.raw[at + 1]]);
        if more && (0xd800..0xdc00).contains(&unit_at(whole - 2)) {
            whole -= 2; // The other half of this surrogate pair is in the next chunk.
        }
        for c in char::decode_utf16((0..whole).step_by(2).map(unit_at)) {
            let c = c.unwrap_or(char::REPLACEMENT_CHARACTER);
            out.extend_from_slice(c.encode_utf8(&mut [0; 4]).as_bytes());
        }
        self.raw.drain(..whole);
        // Half a character is a newline that a byte-minded tool added, or else a cut. A cut must
        // not pass for a shorter address.
        if !more && !matches!(self.raw[..], [] | [b'\n' | b'\r']) {
            out.extend_from_slice("\u{fffd}".as_bytes());
        }
        Ok(more)
    }
}

/// The lines of a stream, read in bounded memory. LF, CRLF and CR each end one.
pub(crate) struct Lines<R> {
    decoder: Decoder<R>,
    buffer: Vec<u8>,
    start: usize,
    more: bool,
    scratch: String,
}

/// One line, without its end.
pub(crate) struct Line<'a> {
    pub text: &'a str,
    /// It is over [`MAX_LINE_BYTES`], and `text` may be only its beginning.
    pub too_long: bool,
}

impl<R: Read> Lines<R> {
    pub fn new(input: R) -> Self {
        Self {
            decoder: Decoder::new(input),
            buffer: Vec::new(),
            start: 0,
            more: true,
            scratch: String::new(),
        }
    }

    pub fn next(&mut self) -> io::Result<Option<Line<'_>>> {
        const WINDOW: usize = MAX_LINE_BYTES + "\r\n".len();
        while self.more && self.buffer.len() - self.start < WINDOW {
            self.buffer.drain(..self.start);
            self.start = 0;
            self.more = self.decoder.read_chunk(&mut self.buffer)?;
        }
        let rest = &self.buffer[self.start..];
        let window = &rest[..rest.len().min(WINDOW)];
        if window.is_empty() {
            return Ok(None);
        }
        let len = memchr::memchr2(b'\n', b'\r', window).unwrap_or(window.len());
        self.start += match window[len..] {
            [] => len,
            [b'\r', b'\n', ..] => len + 2,
            _ => len + 1,
        };
        Ok(Some(Line {
            text: as_text(&window[..len], &mut self.scratch),
            too_long: len > MAX_LINE_BYTES,
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines(bytes: &[u8]) -> Vec<String> {
        let (mut lines, mut all) = (Lines::new(bytes), Vec::new());
        while let Some(line) = lines.next().unwrap() {
            assert!(!line.too_long);
            all.push(line.text.to_owned());
        }
        all
    }

    fn utf16(text: &str, order: fn(u16) -> [u8; 2]) -> Vec<u8> {
        text.encode_utf16().flat_map(order).collect()
    }

    #[test]
    fn line_ends_and_surrogates_survive_every_chunk_boundary() {
        for shift in 0..8 {
            let text = format!("#{}\n{}", " ".repeat(shift), "a😀\r\n".repeat(40_000));
            let expected: Vec<_> = text.lines().collect();
            for mark in ["", "\u{feff}"] {
                let marked = format!("{mark}{text}");
                let little = utf16(&marked, u16::to_le_bytes);
                let big = utf16(&marked, u16::to_be_bytes);
                for bytes in [marked.as_bytes(), &little, &big] {
                    assert!(lines(bytes) == expected);
                    assert!(decode(bytes) == text.replace('\r', ""));
                }
            }
        }
    }

    #[test]
    fn stray_bytes_are_latin_1() {
        assert_eq!(lines(b"a\xa0b\rcaf\xe9"), ["a\u{a0}b", "café"]);
    }

    #[test]
    fn utf16_cut_inside_a_character_shows_the_cut() {
        let bytes = utf16("/24", u16::to_le_bytes);
        assert_eq!(lines(&bytes[..5]), ["/2\u{fffd}"]);
    }
}
