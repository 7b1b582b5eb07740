//! Text files as people save them, turned into UTF-8 lines.
//!
//! A file is UTF-8, or UTF-16 if its byte order mark says so. A byte that does not fit becomes
//! [`BAD_BYTE`], which is harmless in a comment. Each parser refuses it anywhere else.

use std::io::{self, Read};

use encoding_rs::{Decoder, UTF_8};

/// The longest line of a list, in bytes of UTF-8 and without its end.
pub const MAX_LINE_BYTES: usize = 4096;
/// The most lines of a list. One without entries can be endless too.
pub const MAX_LINES: usize = 32_000_000;
/// The most bytes in those lines.
pub const MAX_TEXT_BYTES: usize = 2 << 30;

/// What stands for bytes that are not of the file's encoding.
pub const BAD_BYTE: char = char::REPLACEMENT_CHARACTER;
/// The help for a file in another encoding.
pub const SAVE_AS: &str = "save the whole file as UTF-8, or as UTF-16 with a byte order mark";

const CHUNK_BYTES: usize = 64 * 1024;

/// Decodes a whole file, and makes every line end an LF.
pub fn decode(bytes: &[u8]) -> String {
    let (text, ..) = UTF_8.decode(bytes);
    text.replace("\r\n", "\n").replace('\r', "\n")
}

/// The lines of a stream, read in bounded memory. LF, CRLF and CR each end one.
pub struct Lines<R> {
    input: R,
    decoder: Decoder,
    buffer: String,
    start: usize,
    more: bool,
}

/// One line, without its end.
pub struct Line<'a> {
    /// As UTF-8.
    pub text: &'a str,
    /// It is over [`MAX_LINE_BYTES`], and `text` may be only its beginning.
    pub too_long: bool,
}

impl<R: Read> Lines<R> {
    pub fn new(input: R) -> Self {
        Self {
            input,
            decoder: UTF_8.new_decoder(),
            buffer: String::new(),
            start: 0,
            more: true,
        }
    }

    /// `None` at the end.
    pub fn next_line(&mut self) -> io::Result<Option<Line<'_>>> {
        while self.more && self.buffer.len() - self.start < MAX_LINE_BYTES + "\r\n".len() {
            self.refill()?;
        }
        let rest = &self.buffer[self.start..];
        if rest.is_empty() {
            return Ok(None);
        }
        let len = memchr::memchr2(b'\n', b'\r', rest.as_bytes()).unwrap_or(rest.len());
        self.start += match rest.as_bytes()[len..] {
            [] => len,
            [b'\r', b'\n', ..] => len + 2,
            _ => len + 1,
        };
        Ok(Some(Line {
            text: &rest[..len],
            too_long: len > MAX_LINE_BYTES,
        }))
    }

    fn refill(&mut self) -> io::Result<()> {
        let mut chunk = Vec::with_capacity(CHUNK_BYTES);
        let mut input = self.input.by_ref().take(CHUNK_BYTES as u64);
        self.more = input.read_to_end(&mut chunk)? == CHUNK_BYTES;
        self.buffer.drain(..self.start);
        self.start = 0;
        // With this much room, the decoder takes the whole chunk.
        let room = self.decoder.max_utf8_buffer_length(chunk.len());
        self.buffer.reserve(room.expect("a chunk is small"));
        let _ = (self.decoder).decode_to_string(&chunk, &mut self.buffer, !self.more);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines(bytes: &[u8]) -> Vec<String> {
        let (mut lines, mut all) = (Lines::new(bytes), Vec::new());
        while let Some(line) = lines.next_line().unwrap() {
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
            let marked = format!("\u{feff}{text}");
            let little = utf16(&marked, u16::to_le_bytes);
            let big = utf16(&marked, u16::to_be_bytes);
            for bytes in [text.as_bytes(), marked.as_bytes(), &little, &big] {
                assert!(lines(bytes) == expected);
                assert!(decode(bytes) == text.replace('\r', ""));
            }
        }
    }

    #[test]
    fn utf16_cut_inside_a_character_shows_the_cut() {
        let bytes = utf16("\u{feff}/24", u16::to_le_bytes);
        assert_eq!(lines(&bytes[..7]), ["/2\u{fffd}"]);
    }
}
