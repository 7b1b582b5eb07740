//! Splits a line into words that know their place in it.

use std::ops::Range;

use super::Fault;
use crate::diagnostic::{Diagnostic, quote};

#[derive(Clone, Copy)]
pub(super) struct Word<'a> {
    pub text: &'a str,
    start: usize,
}

impl Word<'_> {
    #[inline]
    pub fn is(&self, keyword: &str) -> bool {
        self.text == keyword || self.text.eq_ignore_ascii_case(keyword)
    }

    pub fn span(&self) -> Range<usize> {
        self.start..self.start + self.text.len()
    }

    /// The parts before and after the first `separator`.
    #[inline]
    pub fn split(self, separator: char) -> (Self, Option<Self>) {
        let Some((head, tail)) = self.text.split_once(separator) else {
            return (self, None);
        };
        let tail = Self {
            text: tail,
            start: self.span().end - tail.len(),
        };
        (Self { text: head, ..self }, Some(tail))
    }

    #[cold]
    pub fn fault(&self, message: impl AsRef<str>, help: impl AsRef<str>) -> Fault {
        Fault {
            span: self.span(),
            diagnostic: Diagnostic::error(message, help),
        }
    }
}

/// The words of a line, up to its comment.
#[derive(Clone)]
pub(super) struct Words<'a> {
    line: &'a str,
    at: usize,
}

impl<'a> Words<'a> {
    pub fn new(line: &'a str) -> Self {
        Self { line, at: 0 }
    }

    pub fn next(&mut self) -> Option<Word<'a>> {
        // Nearly every word is plain ASCII between single spaces, and needs no decoding.
        let bytes = self.line.as_bytes();
        let start = self.at + usize::from(bytes.get(self.at) == Some(&b' '));
        let is_plain = |byte: &&u8| PLAIN[usize::from(**byte)];
        let end = start + bytes[start..].iter().take_while(is_plain).count();
        if end > start && matches!(bytes.get(end), None | Some(b' ')) {
            self.at = end;
            let text = &self.line[start..end];
            return Some(Word { text, start });
        }

        self.advance_while(is_space);
        let word = self.advance_while(|c| !is_space(c) && !begins_comment(c));
        (!word.text.is_empty()).then_some(word)
    }

    pub fn next_if(&mut self, keyword: &str) -> Option<Word<'a>> {
        let mut ahead = self.clone();
        let word = ahead.next().filter(|word| word.is(keyword))?;
        *self = ahead;
        Some(word)
    }

    /// The word that `keyword` cannot do without.
    pub fn after(&mut self, keyword: Word, what: &str, example: &str) -> Result<Word<'a>, Fault> {
        self.next().ok_or_else(|| {
            keyword.fault(
                format!("{} needs {what} after it", quote(keyword.text)),
                format!("for example `{} {example}`", keyword.text),
            )
        })
    }

    /// The rest of the line as a file name. In quotes, it may hold `#` and `;`.
    pub fn file_name(mut self, keyword: Word) -> Result<Word<'a>, Fault> {
        self.advance_while(is_space);
        let name = match self.line[self.at..].chars().next() {
            Some(open @ ('"' | '\'')) => self.quoted(open, open)?,
            Some('“') => self.quoted('“', '”')?,
            Some('‘') => self.quoted('‘', '’')?,
            _ => {
                let rest = self.advance_while(|c| !begins_comment(c));
                let text = rest.text.trim_end_matches(is_space);
                Word { text, ..rest }
            }
        };
        if name.text.is_empty() {
            let help = "for example `include blocklist.txt`";
            return Err(keyword.fault("`include` needs a file name after it", help));
        }
        match self.next() {
            None => Ok(name),
            Some(extra) => Err(extra.fault(
                format!("unexpected {} after the file name", quote(extra.text)),
                "write one `include` for each file",
            )),
        }
    }

    fn quoted(&mut self, open: char, close: char) -> Result<Word<'a>, Fault> {
        self.at += open.len_utf8();
        let name = self.advance_while(|c| c != close);
        if self.at == self.line.len() {
            let help = format!("add {close} after the name");
            return Err(name.fault("the file name has no closing quote", help));
        }
        self.at += close.len_utf8();
        Ok(name)
    }

    fn advance_while(&mut self, wanted: impl Fn(char) -> bool) -> Word<'a> {
        let (start, rest) = (self.at, &self.line[self.at..]);
        let text = &rest[..rest.find(|c| !wanted(c)).unwrap_or(rest.len())];
        self.at += text.len();
        Word { text, start }
    }
}

/// The bytes that are surely part of a word.
const PLAIN: [bool; 256] = {
    let (mut plain, mut byte) = ([false; 256], b'!');
    while byte <= b'~' {
        plain[byte as usize] = !begins_comment(byte as char);
        byte += 1;
    }
    plain
};

const fn begins_comment(c: char) -> bool {
    c == '#' || c == ';'
}

/// Besides white space: the end-of-file mark of DOS, the invisible marks that come along from a
/// web page, and the byte order mark in the middle of two joined files.
fn is_space(c: char) -> bool {
    !c.is_ascii_graphic()
        && (c.is_whitespace() || matches!(c, '\u{1a}' | '\u{200b}'..='\u{200f}' | '\u{feff}'))
}
