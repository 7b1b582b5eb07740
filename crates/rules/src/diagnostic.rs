//! Errors and warnings that point at the input: place, faulty text, and what would work.

use std::fmt::{self, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};

/// How many errors, and how many warnings, a [`Report`] keeps.
const MAX_REPORTED: usize = 10;

/// Characters shown before the fault, of it, and after it.
const EXCERPT_CHARS: usize = 80;

/// One error or warning. Its `Display` is plain text of several lines, free of control characters.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Diagnostic {
    is_warning: bool,
    message: String,
    help: String,
    place: Option<Box<Place>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Place {
    path: PathBuf,
    line: usize,
    column: usize,
    excerpt: String,
    underline: Range<usize>,
}

impl Diagnostic {
    /// An error. `help` says what would work.
    pub fn error(message: impl AsRef<str>, help: impl AsRef<str>) -> Self {
        Self {
            is_warning: false,
            message: printable(message.as_ref()),
            help: printable(help.as_ref()),
            place: None,
        }
    }

    /// A warning: the input loads, but may not do what was meant.
    pub fn warning(message: impl AsRef<str>, help: impl AsRef<str>) -> Self {
        Self {
            is_warning: true,
            ..Self::error(message, help)
        }
    }

    /// Points at the bytes `span` of `text`, which is line number `line` of `path`.
    pub(crate) fn at(mut self, path: &Path, line: usize, text: &str, span: Range<usize>) -> Self {
        let start = floor_boundary(text, span.start);
        let end = floor_boundary(text, span.end).max(start);
        let column = text[..start].chars().count() + 1;

        let mut excerpt = match text[..start].char_indices().nth_back(EXCERPT_CHARS) {
            Some((cut, _)) => format!("...{}", printable(&text[cut..start])),
            None => printable(&text[..start]),
        };
        let from = excerpt.len();
        excerpt += &shorten(&text[start..end]);
        let underline = from..excerpt.len();
        excerpt += &shorten(&text[end..]);

        self.place = Some(Box::new(Place {
            path: path.to_owned(),
            line,
            column,
            excerpt,
            underline,
        }));
        self
    }
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (level, label) = match self.is_warning {
            true => (Level::WARNING, "warning"),
            false => (Level::ERROR, "error"),
        };
        let Some(place) = &self.place else {
            return write!(f, "{label}: {}\n  = help: {}", self.message, self.help);
        };
        // The first line has the form that editors jump to.
        let path = printable(&place.path.to_string_lossy());
        let (line, column) = (place.line, place.column);
        writeln!(f, "{path}:{line}:{column}: {label}: {}", self.message)?;

        let snippet = Snippet::source(&place.excerpt)
            .line_start(line)
            .annotation(AnnotationKind::Primary.span(place.underline.clone()));
        let group = Group::with_level(level)
            .element(snippet)
            .element(Level::HELP.message(&self.help));
        // The excerpt is short already, and must not be cut a second time.
        f.write_str(&Renderer::plain().term_width(4096).render(&[group]))
    }
}

impl std::error::Error for Diagnostic {}

/// Collects the first few errors and warnings of a load.
#[derive(Debug, Default)]
pub struct Report {
    errors: Vec<Diagnostic>,
    warnings: Vec<Diagnostic>,
    warnings_left_out: usize,
}

impl Report {
    /// Keeps `diagnostic` if there is room for it.
    pub fn add(&mut self, diagnostic: Diagnostic) {
        match diagnostic.is_warning {
            true if self.warnings.len() < MAX_REPORTED => self.warnings.push(diagnostic),
            true => self.warnings_left_out += 1,
            false if !self.is_full() => self.errors.push(diagnostic),
            false => {}
        }
    }

    /// Whether further errors would go unreported, so that reading on is pointless.
    pub fn is_full(&self) -> bool {
        self.errors.len() == MAX_REPORTED
    }

    /// The warnings, if there was no error.
    pub fn finish(mut self) -> Result<Vec<Diagnostic>, Errors> {
        if !self.errors.is_empty() {
            return Err(Errors(self.errors));
        }
        if self.warnings_left_out > 0 {
            self.warnings.push(Diagnostic::warning(
                format!("{} more like these", self.warnings_left_out),
                "resolve the warnings above to see the rest",
            ));
        }
        Ok(self.warnings)
    }
}

/// The errors that stopped a load; at least one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Errors(Vec<Diagnostic>);

impl From<Diagnostic> for Errors {
    fn from(error: Diagnostic) -> Self {
        Self(vec![error])
    }
}

impl fmt::Display for Errors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, error) in self.0.iter().enumerate() {
            let gap = if index == 0 { "" } else { "\n\n" };
            write!(f, "{gap}{error}")?;
        }
        if self.0.len() == MAX_REPORTED {
            write!(f, "\n\nstopped after {MAX_REPORTED} errors")?;
        }
        Ok(())
    }
}

impl std::error::Error for Errors {}

/// A file held whole, which turns byte offsets into lines and columns.
#[derive(Debug)]
pub struct Document {
    path: PathBuf,
    text: String,
    line_starts: Vec<usize>,
}

impl Document {
    /// `text` has LF line ends, as [`crate::text::decode`] gives them.
    pub fn new(path: &Path, text: String) -> Self {
        let after_newlines = memchr::memchr_iter(b'\n', text.as_bytes()).map(|at| at + 1);
        Self {
            path: path.to_owned(),
            line_starts: [0].into_iter().chain(after_newlines).collect(),
            text,
        }
    }

    /// The name that the file was opened by.
    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    /// The number, from 1, of the line that holds the byte at `offset`.
    pub fn line_number(&self, offset: usize) -> usize {
        self.line_starts.partition_point(|&start| start <= offset)
    }

    /// The line that holds the byte at `offset`, without its end.
    pub fn line(&self, offset: usize) -> &str {
        let number = self.line_number(offset);
        let next = self.line_starts.get(number);
        &self.text[self.line_starts[number - 1]..next.map_or(self.text.len(), |next| next - 1)]
    }

    /// Makes `diagnostic` point at `span`, or at the first line of it.
    pub fn locate(&self, span: Range<usize>, diagnostic: Diagnostic) -> Diagnostic {
        let number = self.line_number(span.start);
        let base = self.line_starts[number - 1];
        let within = span.start - base..span.end.saturating_sub(base);
        diagnostic.at(&self.path, number, self.line(span.start), within)
    }
}

/// The user's text in backquotes, cut to a length that suits a message.
pub fn quote(text: &str) -> String {
    format!("`{}`", shorten(text))
}

/// Help for a word that is none of `choices`: the likeliest of them, and then all of them.
pub fn suggest(word: &str, choices: &[&str]) -> String {
    let mut list = String::new();
    for (index, choice) in choices.iter().enumerate() {
        list += match index {
            0 => "",
            _ if index + 1 == choices.len() => " or ",
            _ => ", ",
        };
        list += &quote(choice);
    }
    match closest(word, choices) {
        Some(choice) if choices.len() == 1 => format!("did you mean `{choice}`?"),
        Some(choice) => format!("did you mean `{choice}`? Use {list}"),
        None => format!("use {list}"),
    }
}

/// The choice that `word` is a likely slip for.
pub(crate) fn closest<'a>(word: &str, choices: &[&'a str]) -> Option<&'a str> {
    if word.len() > EXCERPT_CHARS {
        return None;
    }
    let word = word.to_lowercase();
    let distance = |choice: &str| strsim::osa_distance(&word, &choice.to_lowercase());
    let candidates = choices.iter().map(|&choice| (distance(choice), choice));
    candidates
        .filter(|(distance, choice)| *distance <= choice.len().div_ceil(3).min(3))
        .min_by_key(|(distance, _)| *distance)
        .map(|(_, choice)| choice)
}

fn shorten(text: &str) -> String {
    match text.char_indices().nth(EXCERPT_CHARS) {
        Some((cut, _)) => printable(&text[..cut]) + "...",
        None => printable(text),
    }
}

/// Escapes what would steer a terminal, reorder a line, or not show at all.
fn printable(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    for c in text.chars() {
        let hidden = matches!(c, '\u{ad}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}')
            || matches!(c, '\u{2060}'..='\u{2069}' | '\u{feff}');
        if c == '\t' {
            out.push(' ');
        } else if c.is_control() || hidden {
            let _ = write!(out, "{}", c.escape_default());
        } else {
            out.push(c);
        }
    }
    out
}

fn floor_boundary(text: &str, offset: usize) -> usize {
    (0..=offset.min(text.len()))
        .rfind(|&at| text.is_char_boundary(at))
        .unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn render(text: &str, span: Range<usize>) -> String {
        let document = Document::new(Path::new("a.toml"), text.to_owned());
        let error = Diagnostic::error("wrong", "right");
        document.locate(span, error).to_string()
    }

    #[test]
    fn shows_place_text_and_cure() {
        let expected = "\
a.toml:2:3: error: wrong
  |
2 | é bad word
  |   ^^^
  |
  = help: right";
        assert_eq!(render("one\né bad word\nthree", 7..10), expected);
    }

    #[test]
    fn a_long_line_is_cut_and_keeps_its_column() {
        let text = format!("{0}bad{0}", "x".repeat(5000));
        let shown = render(&text, 5000..5003);
        assert!(shown.starts_with("a.toml:1:5001:"), "{shown}");
        assert!(shown.contains("xbadx") && shown.len() < 500, "{shown}");
    }

    proptest::proptest! {
        #[test]
        fn any_text_renders_without_control_characters(
            text in "(?s).{0,300}", start in 0..400usize, len in 0..400usize,
        ) {
            let shown = render(&text, start..start + len);
            assert!(shown.chars().all(|c| c == '\n' || !c.is_control()), "{shown:?}");
        }
    }
}
