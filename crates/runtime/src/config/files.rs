//! Reads the configuration file and the rule files from disk.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use toml::de::DeTable;
use twinpath_datapath::outside::{FunctionFile, Mistake};
use twinpath_rules::diagnostic::{Diagnostic, Document};
use twinpath_rules::load::{Files, Opened};
use twinpath_rules::text;

use super::{inputs, sources};

const MAX_CONFIG_BYTES: u64 = 64 << 20;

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
pub(super) fn read_function(path: &Path) -> Result<FunctionFile, Mistake> {
    let function = match sources::stored(path) {
        Some(copy) => {
            let mut bytes = Vec::new();
            // What is missing, the parser finds.
            let _ = copy.and_then(|mut it| it.content.read_to_end(&mut bytes));
            FunctionFile::parse(&bytes)
        }
        None => {
            inputs::note(path);
            FunctionFile::read(path)
        }
    };
    function.inspect(|it| sources::keep(path, &it.to_bytes()))
}

pub(super) fn read_document(path: &Path) -> Result<Document, Diagnostic> {
    let mut bytes = Vec::new();
    open(path, || Ok((path.into(), File::open(path)?)))
        .and_then(|file| {
            file.content
                .take(MAX_CONFIG_BYTES + 1)
                .read_to_end(&mut bytes)
        })
        .map_err(|error| unreadable(path, &error))?;
    let name = path.display();
    if bytes.len() as u64 > MAX_CONFIG_BYTES {
        let mib = MAX_CONFIG_BYTES >> 20;
        return Err(Diagnostic::error(
            format!("{name} is larger than the limit of {mib} MiB for a configuration"),
            "move rules to a file of their own: `rules = [\"include rules.txt\"]`",
        ));
    }
    let text = text::decode(&bytes);
    if text.lines().next().is_some_and(|line| line.contains('\0')) {
        return Err(Diagnostic::error(
            format!("{name} is not a text file"),
            "a configuration is TOML, saved as UTF-8 or UTF-16",
        ));
    }
    // Text pasted from a web page is laid out with non-breaking spaces, which TOML allows only
    // in strings and comments.
    let is_odd_space = |c: char| c.is_whitespace() && !c.is_ascii();
    if text.contains(is_odd_space) && DeTable::parse(&text).is_err() {
        return Ok(Document::new(path, text.replace(is_odd_space, " ")));
    }
    Ok(Document::new(path, text))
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
pub(super) struct Disk;

impl Files for Disk {
    fn open(&self, path: &Path) -> io::Result<Opened> {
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
