//! Gathers a [`RuleSet`] from rules in a configuration and the files that they include.

use std::io::{self, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};

use ipnet::IpNet;

use crate::diagnostic::{Diagnostic, Document, Report, quote};
use crate::parse::{self, Statement};
use crate::rule::Rule;
use crate::set::RuleSet;
use crate::text::{Lines, MAX_LINE_BYTES, MAX_LINES, MAX_TEXT_BYTES, SAVE_AS};

/// The most rules in one firewall.
pub const MAX_RULES: usize = 8_000_000;

/// The most files that may be open through one another's `include`.
const MAX_INCLUDE_DEPTH: usize = 16;

// Files without rules can include each other by the billion.
const MAX_INCLUDES: usize = 10_000;

/// Opens the files that `include` names.
pub trait Files {
    /// Opens `path`, which is joined to the directory of the including file already.
    fn open(&self, path: &Path) -> io::Result<Opened>;

    /// Hears how many rules came from `path` and from all that it includes.
    fn counted(&self, _path: &Path, _rules: usize) {}
}

pub struct Opened {
    /// Equal for every name of one file, so that a cycle is noticed.
    pub canonical_path: PathBuf,
    /// Its bytes. They are read in large pieces, and need no buffer.
    pub content: Box<dyn Read>,
}

/// Builds one [`RuleSet`]. The set is only of use if the report has no error afterwards.
pub struct Loader<'a> {
    files: &'a dyn Files,
    report: &'a mut Report,
    set: RuleSet,
    /// The canonical paths of the files being read, outermost first.
    open: Vec<PathBuf>,
    includes: usize,
    lines: usize,
    text_bytes: usize,
    /// Rules and errors so far. A file that adds none is empty.
    statements: usize,
    over_limit: bool,
}

/// A line of rules, and the way to point into it.
struct Site<'a> {
    path: &'a Path,
    number: usize,
    text: &'a str,
    locate: &'a dyn Fn(Range<usize>, Diagnostic) -> Diagnostic,
}

impl<'a> Loader<'a> {
    /// An empty set, whose errors and warnings will go to `report`.
    pub fn new(files: &'a dyn Files, report: &'a mut Report) -> Self {
        Self {
            files,
            report,
            set: RuleSet::default(),
            open: Vec::new(),
            includes: 0,
            lines: 0,
            text_bytes: 0,
            statements: 0,
            over_limit: false,
        }
    }

    /// Adds the lines of `value`, a string that is written at `span` of `document`.
    pub fn add(&mut self, document: &Document, span: Range<usize>, value: &str) {
        let mut unread = span.clone();
        for text in value.lines() {
            if self.stopped() {
                return;
            }
            // A line with escapes is not there to the letter: then the string is pointed at.
            let found = document.text()[unread.clone()].find(text);
            let start = found.map(|offset| unread.start + offset);
            unread.start = start.map_or(unread.end, |start| start + text.len());
            let site = Site {
                path: document.path(),
                number: document.line_number(start.unwrap_or(span.start)),
                text,
                locate: &|within, diagnostic| {
                    let exact = start.map(|start| start + within.start..start + within.end);
                    document.locate(exact.unwrap_or(span.clone()), diagnostic)
                },
            };
            match text.len() > MAX_LINE_BYTES {
                true => self.reject_line(&site, too_long()),
                false => self.line(&site),
            }
        }
    }

    pub fn finish(mut self) -> RuleSet {
        self.set.rules.shrink_to_fit();
        self.set.origins.shrink_to_fit();
        self.set
    }

    fn stopped(&self) -> bool {
        self.over_limit || self.report.is_full()
    }

    fn line(&mut self, site: &Site) {
        self.lines += 1;
        self.text_bytes += site.text.len();
        if self.lines > MAX_LINES || self.text_bytes > MAX_TEXT_BYTES {
            let gib = MAX_TEXT_BYTES >> 30;
            let limit = format!("{MAX_LINES} lines and {gib} GiB of text");
            return self.exceed(site, &limit, "strip the comments and blank lines");
        }
        match parse::statement(site.text) {
            Ok(Statement::Blank) => {}
            Ok(Statement::Rule(rule)) => self.rule(site, rule),
            Ok(Statement::Include { name, span }) => self.include(site, name, span),
            Err(fault) => self.reject(site, fault.span, fault.diagnostic),
        }
    }

    fn rule(&mut self, site: &Site, rule: Rule) {
        if self.set.rules.len() == MAX_RULES {
            let help = "merge neighbouring addresses into prefixes, or remove duplicates";
            return self.exceed(site, &format!("{MAX_RULES} rules"), help);
        }
        if let Some(warning) = mapped_address(&rule) {
            self.report.add((site.locate)(0..site.text.len(), warning));
        }
        self.statements += 1;
        self.set.rules.push(rule);
        self.set.origins.push(site.path, site.number as u32);
    }

    fn include(&mut self, site: &Site, name: &str, span: Range<usize>) {
        self.includes += 1;
        if self.includes > MAX_INCLUDES {
            return self.exceed(site, &format!("{MAX_INCLUDES} includes"), "join some files");
        }
        let path = site.path.parent().unwrap_or(Path::new("")).join(name);
        let before = self.statements;
        let first = self.set.rules.len();
        let read = self.file(&path);
        self.files.counted(&path, self.set.rules.len() - first);
        if let Err(error) = read {
            self.reject(site, span, error);
        } else if self.statements == before {
            let warning = Diagnostic::warning(
                format!("{} is empty: it holds no rules", quote(name)),
                "if it is a downloaded list, check that the download worked",
            );
            self.report.add((site.locate)(span, warning));
        }
    }

    /// An error that is returned concerns the whole file, and belongs at its `include`.
    fn file(&mut self, path: &Path) -> Result<(), Diagnostic> {
        let opened = self.files.open(path).map_err(|e| unreadable(path, &e))?;
        if self.open.contains(&opened.canonical_path) {
            return Err(Diagnostic::error(
                format!("include cycle: {} ends up including itself", path.display()),
                "remove this `include`",
            ));
        }
        if self.open.len() == MAX_INCLUDE_DEPTH {
            return Err(Diagnostic::error(
                format!("includes are nested deeper than the limit of {MAX_INCLUDE_DEPTH}"),
                "include this file from one nearer to the configuration",
            ));
        }
        self.open.push(opened.canonical_path);
        let result = self.content(path, opened.content);
        self.open.pop();
        result
    }

    fn content(&mut self, path: &Path, content: impl Read) -> Result<(), Diagnostic> {
        let mut lines = Lines::new(content);
        for number in 1.. {
            if self.stopped() {
                break;
            }
            let Some(line) = lines.next_line().map_err(|e| unreadable(path, &e))? else {
                break;
            };
            let site = Site {
                path,
                number,
                text: line.text,
                locate: &|span, diagnostic| diagnostic.at(path, number, line.text, span),
            };
            if number == 1 && line.text.contains('\0') && parse::statement(line.text).is_err() {
                return Err(Diagnostic::error(
                    format!("{} is not a text file", path.display()),
                    format!("unpack it if it is compressed, or {SAVE_AS}"),
                ));
            }
            if line.too_long {
                // Its end may never come, so the rest of the file is not looked for.
                self.reject_line(&site, too_long());
                break;
            }
            self.line(&site);
        }
        Ok(())
    }

    fn reject(&mut self, site: &Site, span: Range<usize>, error: Diagnostic) {
        self.statements += 1;
        self.report.add((site.locate)(span, error));
    }

    fn reject_line(&mut self, site: &Site, error: Diagnostic) {
        self.reject(site, 0..site.text.len(), error);
    }

    fn exceed(&mut self, site: &Site, limit: &str, help: &str) {
        self.over_limit = true;
        let message = format!("this line is beyond the limit of {limit} for one firewall");
        self.reject_line(site, Diagnostic::error(message, help));
    }
}

fn too_long() -> Diagnostic {
    Diagnostic::error(
        format!("this line is longer than the limit of {MAX_LINE_BYTES} bytes"),
        "put each rule or address on a line of its own, and split long comments",
    )
}

fn unreadable(path: &Path, error: &io::Error) -> Diagnostic {
    Diagnostic::error(
        format!("cannot read {}: {error}", path.display()),
        match error.kind() {
            io::ErrorKind::NotFound => "a name is relative to the file that includes it",
            io::ErrorKind::PermissionDenied => "make it readable for the user that runs twinpath",
            _ => "name an ordinary file of rules",
        },
    )
}

/// The logs of dual-stack servers write IPv4 clients as `::ffff:a.b.c.d`, and block lists are
/// made from logs. The whole range is left alone: lists of bogons name it on purpose.
fn mapped_address(rule: &Rule) -> Option<Diagnostic> {
    let ipv4 = [rule.from.net, rule.to.net]
        .iter()
        .find_map(|net| match net {
            Some(IpNet::V6(net)) if net.prefix_len() > 96 => net.addr().to_ipv4_mapped(),
            _ => None,
        })?;
    Some(Diagnostic::warning(
        "an IPv4-mapped address matches only IPv6 packets",
        format!("to match IPv4 packets, write `{ipv4}`"),
    ))
}
