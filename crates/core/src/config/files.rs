//! Reads the configuration file and the rule files from disk.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use toml::de::DeTable;
use toml_parser::Source;
use toml_parser::lexer::TokenKind;
use twinpath_datapath::plugin::{FunctionFile, Mistake};
use twinpath_rules::diagnostic::{Diagnostic, Document};
use twinpath_rules::load::{Files, Opened};
use twinpath_rules::text;

use super::{inputs, sources};

const MAX_CONFIG_BYTES: u64 = 64 << 20;
// The parser takes about 100 bytes for a token and 1 KiB for a table, however short their text is.
// With these limits it stays under 1 GiB. A rule in a list is four tokens.
const MAX_TOKENS: usize = 5_000_000;
const MAX_NESTS: usize = 400_000;

/// Opens a file or its stored copy. `from_disk` gives the file's canonical path too.
fn open(
    path: &Path,
    from_disk: impl FnOnce() -> io::Result<(PathBuf, File)>,
) -> io::Result<Opened> {
    let opened = sources::stored(path).unwrap_or_else(|| {
        inputs::note(path);
        from_disk().map(|(canonical_path, file)| Opened {
            canonical_path,
            content: Box::new(file),
        })
    });
    Ok(sources::copying(path, opened?))
}

/// Reads a built function, or its stored copy.
pub fn read_function(path: &Path) -> Result<FunctionFile, Mistake> {
    let function = match sources::stored(path) {
        Some(copy) => {
            let mut bytes = Vec::new();
            // What is missing, the parser finds.
            let _ = copy.and_then(|mut it| it.content.read_to_end(&mut bytes));
            FunctionFile::parse(path, &bytes)
        }
        None => {
            inputs::note(path);
            FunctionFile::read(path)
        }
    };
    function.inspect(|it| sources::keep(path, &it.to_bytes()))
}

pub fn read_document(path: &Path) -> Result<Document, Diagnostic> {
    let mut bytes = Vec::new();
    open(path, || Ok((path.into(), File::open(path)?)))
        .and_then(|file| {
            file.content
                .take(MAX_CONFIG_BYTES + 1)
                .read_to_end(&mut bytes)
        })
        .map_err(|error| unreadable(path, &error))?;
    if bytes.len() as u64 > MAX_CONFIG_BYTES {
        return Err(too_large(path, &format!("{} MiB", MAX_CONFIG_BYTES >> 20)));
    }
    let mut text = text::decode(&bytes);
    drop(bytes);
    if text.lines().take(2).any(|line| line.contains('\0')) {
        let message = format!("{} is not a text file", path.display());
        let help = format!("a configuration is TOML; {}", text::SAVE_AS);
        return Err(Diagnostic::error(message, help));
    }
    check_size(path, &text)?;
    // Text pasted from a web page is laid out with non-breaking spaces, which TOML allows only
    // in strings and comments.
    let is_odd_space = |c: char| c.is_whitespace() && !c.is_ascii();
    if text.contains(is_odd_space) && DeTable::parse(&text).is_err() {
        text = text.replace(is_odd_space, " ");
        check_size(path, &text)?;
    }
    let document = Document::new(path, text);
    check_encoding(&document).map(|()| document)
}

/// The lexer allocates nothing.
fn check_size(path: &Path, text: &str) -> Result<(), Diagnostic> {
    use TokenKind::{Dot, LeftCurlyBracket, LeftSquareBracket};
    let mut nests = 0;
    for (tokens, token) in Source::new(text).lex().enumerate() {
        nests += usize::from([Dot, LeftCurlyBracket, LeftSquareBracket].contains(&token.kind()));
        if tokens > MAX_TOKENS {
            return Err(too_large(path, &format!("{MAX_TOKENS} TOML tokens")));
        } else if nests > MAX_NESTS {
            return Err(too_large(path, &format!("{MAX_NESTS} tables and lists")));
        }
    }
    Ok(())
}

fn too_large(path: &Path, limit: &str) -> Diagnostic {
    let name = path.display();
    Diagnostic::error(
        format!("{name} is larger than the limit of {limit} for a configuration"),
        "move rules to a file of their own: `rules = [\"include rules.txt\"]`",
    )
}

/// In a string, a bad byte would pass for part of a name or a path.
fn check_encoding(document: &Document) -> Result<(), Diagnostic> {
    let tokens = Source::new(document.text()).lex();
    for token in tokens.filter(|it| it.kind() != TokenKind::Comment) {
        let (start, end) = (token.span().start(), token.span().end());
        if let Some(at) = document.text()[start..end].find(text::BAD_BYTE) {
            let span = start + at..start + at + text::BAD_BYTE.len_utf8();
            let error = Diagnostic::error("this line is not UTF-8 text", text::SAVE_AS);
            return Err(document.locate(span, error));
        }
    }
    Ok(())
}

fn unreadable(path: &Path, error: &io::Error) -> Diagnostic {
    Diagnostic::error(
        format!("cannot read {}: {error}", path.display()),
        match error.kind() {
            io::ErrorKind::PermissionDenied => "make it readable for the user that runs twinpath",
            _ => "give the path of a configuration file, in TOML",
        },
    )
}

/// Rule files in the file system.
pub struct Disk;

impl Files for Disk {
    fn open(&self, path: &Path) -> io::Result<Opened> {
        if let Some(blank) = sources::blank(path) {
            return Ok(blank);
        }
        open(path, || {
            // Neither a pipe without a writer nor a terminal may hang a reload.
            let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
            let file = File::options().read(true).custom_flags(flags).open(path)?;
            if file.metadata()?.file_type().is_fifo() {
                return Err(io::Error::other("a reload could not read this pipe again"));
            }
            Ok((fs::canonicalize(path)?, file))
        })
    }

    fn counted(&self, path: &Path, rules: usize) {
        sources::counted(path, rules);
    }
}
