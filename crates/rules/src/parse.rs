//! The grammar of one line of rules. Nothing is allocated unless the line is wrong.

mod value;
mod words;

use std::ops::Range;
use std::path::Path;
use std::str::FromStr;

use self::words::{Word, Words};
use crate::diagnostic::{Diagnostic, Errors, Report, closest, quote, suggest};
use crate::rule::{Action, Endpoint, ICMPV4, ICMPV6, Protocol, Rule, SCTP, TCP, UDP};
use crate::text::{BAD_BYTE, SAVE_AS};

const GRAMMAR: &str =
    "allow|drop [PROTOCOL] [from ADDRESS [port P[-Q]]] [to ADDRESS [port P[-Q]]] [type N]";

pub(crate) enum Statement<'a> {
    Blank,
    Rule(Rule),
    Include { name: &'a str, span: Range<usize> },
}

/// A diagnostic, and the bytes of the line that it is about.
pub(crate) struct Fault {
    pub span: Range<usize>,
    pub diagnostic: Diagnostic,
}

pub(crate) fn statement(line: &str) -> Result<Statement<'_>, Fault> {
    let statement = parse(Words::new(line));
    let read = match &statement {
        Ok(Statement::Include { span, .. }) | Err(Fault { span, .. }) => &line[..span.end],
        Ok(_) => "",
    };
    debris(read).map_or(statement, Err)
}

/// What an editor does not show, and is the real cause of a fault or of a file that is not found.
fn debris(text: &str) -> Option<Fault> {
    let (at, found) = text.match_indices(['\0', '\x1b', BAD_BYTE]).next()?;
    let diagnostic = match found {
        "\0" => Diagnostic::error("this line holds a NUL byte", SAVE_AS),
        "\x1b" => Diagnostic::error(
            "this line holds a terminal's colour codes",
            "write the file again without them, as with `grep --color=never`",
        ),
        _ => Diagnostic::error("this line is not UTF-8 text", SAVE_AS),
    };
    let span = at..at + found.len();
    Some(Fault { span, diagnostic })
}

fn parse(mut words: Words<'_>) -> Result<Statement<'_>, Fault> {
    let Some(first) = words.next() else {
        return Ok(Statement::Blank);
    };
    if first.is("allow") {
        rule(Action::Allow, words).map(Statement::Rule)
    } else if first.is("drop") {
        rule(Action::Drop, words).map(Statement::Rule)
    } else if first.is("include") {
        let name = words.file_name(first)?;
        Ok(Statement::Include {
            name: name.text,
            span: name.span(),
        })
    } else if value::resembles_address(first) {
        bare_address(first, words).map(Statement::Rule)
    } else {
        Err(unknown_statement(first))
    }
}

impl FromStr for Rule {
    type Err = Diagnostic;

    /// Parses one rule or bare address.
    fn from_str(line: &str) -> Result<Self, Diagnostic> {
        match statement(line) {
            Ok(Statement::Rule(rule)) => Ok(rule),
            Ok(_) => Err(Diagnostic::error(
                format!("{} is not a rule", quote(line)),
                format!("a rule is `{GRAMMAR}`"),
            )),
            Err(fault) => Err(fault.diagnostic.at(Path::new("rule"), 1, line, fault.span)),
        }
    }
}

impl Rule {
    /// Parses a list that cannot include others. `path` is what errors call it. It stops
    /// at one rule more than `most`.
    pub fn parse_lines(path: &Path, text: &str, most: usize) -> Result<Vec<Self>, Errors> {
        let (mut rules, mut report) = (Vec::new(), Report::default());
        for (number, line) in (1..).zip(text.lines()) {
            match statement(line) {
                _ if report.is_full() || rules.len() > most => break,
                Ok(Statement::Blank) => {}
                Ok(Statement::Rule(rule)) => rules.push(rule),
                Ok(Statement::Include { span, .. }) => {
                    let message = "only the configuration can include a file";
                    let error = Diagnostic::error(message, "give that file's lines in its place");
                    report.add(error.at(path, number, line, span));
                }
                Err(fault) => report.add(fault.diagnostic.at(path, number, line, fault.span)),
            }
        }
        report.finish().map(|_| rules)
    }
}

fn matching_all(action: Action) -> Rule {
    Rule {
        action,
        protocol: Protocol::Any,
        from: Endpoint::default(),
        to: Endpoint::default(),
        icmp_type: None,
        established: false,
    }
}

fn bare_address(address: Word, mut words: Words) -> Result<Rule, Fault> {
    let mut rule = matching_all(Action::Drop);
    rule.from.net = value::address(address)?;
    match words.next() {
        None => Ok(rule),
        Some(extra) => Err(extra.fault(
            format!("unexpected {} after an address", quote(extra.text)),
            format!(
                "put one address on each line and `#` before a comment, \
                 or write a whole rule: `drop from {} ...`",
                address.text
            ),
        )),
    }
}

fn rule(action: Action, mut words: Words) -> Result<Rule, Fault> {
    let mut rule = matching_all(action);
    if let Some(word) = words.next_if("established") {
        return established(action, word, words);
    }
    let mut protocol_word = None;
    let (mut has_from, mut has_to, mut has_type) = (false, false, false);

    while let Some(word) = words.next() {
        let at_start = protocol_word.is_none() && !(has_from || has_to || has_type);
        if word.is("from") {
            once(&mut has_from, word)?;
            rule.from = endpoint(word, &mut words, &rule, protocol_word)?;
        } else if word.is("to") {
            once(&mut has_to, word)?;
            rule.to = endpoint(word, &mut words, &rule, protocol_word)?;
        } else if word.is("type") {
            once(&mut has_type, word)?;
            rule.icmp_type = Some(icmp_type(word, &mut words, rule.protocol)?);
        } else if let (true, Some(protocol)) = (at_start, value::protocol(word)) {
            rule.protocol = protocol?;
            protocol_word = Some(word);
        } else {
            return Err(unexpected(word, at_start));
        }
    }
    Ok(rule)
}

fn established(action: Action, keyword: Word, mut words: Words) -> Result<Rule, Fault> {
    if action == Action::Drop {
        return Err(keyword.fault(
            "`established` goes only with `allow`",
            "to cut connections off, put a `drop` rule for them before `allow established`",
        ));
    }
    match words.next() {
        Some(extra) => Err(not_alone(extra)),
        None => Ok(Rule {
            established: true,
            ..matching_all(action)
        }),
    }
}

fn not_alone(word: Word) -> Fault {
    word.fault(
        "`allow established` takes no protocol, address or port",
        "it matches all replies; put `drop` rules for the exceptions before it",
    )
}

fn once(seen: &mut bool, keyword: Word) -> Result<(), Fault> {
    if std::mem::replace(seen, true) {
        let message = format!("{} appears twice", quote(keyword.text));
        return Err(keyword.fault(message, "write one rule for each"));
    }
    Ok(())
}

/// What follows `from` or `to`, checked against the `rule` so far.
fn endpoint(
    keyword: Word,
    words: &mut Words,
    rule: &Rule,
    protocol_word: Option<Word>,
) -> Result<Endpoint, Fault> {
    let mut endpoint = Endpoint::default();
    let word = words.after(keyword, "an address", "192.0.2.0/24")?;
    let port_keyword = if word.is("port") {
        Some(word)
    } else {
        endpoint.net = value::address(word)?;
        if let Some(net) = endpoint.net {
            check_version(word, net.addr().is_ipv4(), rule, protocol_word)?;
        }
        words.next_if("port")
    };
    if let Some(keyword) = port_keyword {
        let (Protocol::Any | Protocol::Number(TCP | UDP | SCTP)) = rule.protocol else {
            return Err(keyword.fault(
                format!("protocol {} has no ports to match", rule.protocol),
                "`port` goes with `tcp`, `udp`, `sctp` or `any`; ICMP takes `type N`",
            ));
        };
        endpoint.ports = Some(value::ports(words.after(keyword, "a number", "443")?)?);
    }
    Ok(endpoint)
}

/// Refuses an address with which the rule could match no packet.
fn check_version(
    address: Word,
    is_ipv4: bool,
    rule: &Rule,
    protocol_word: Option<Word>,
) -> Result<(), Fault> {
    let other = rule.from.net.or(rule.to.net);
    if other.is_some_and(|other| other.addr().is_ipv4() != is_ipv4) {
        return Err(address.fault(
            "this rule mixes IPv4 and IPv6 addresses",
            "write one rule for each IP version, or use `any` on one side",
        ));
    }
    let (version, wrong, right) = match is_ipv4 {
        true => (4, "icmpv6", "icmpv4"),
        false => (6, "icmpv4", "icmpv6"),
    };
    if protocol_word.is_some_and(|word| word.is(wrong)) {
        return Err(address.fault(
            format!("`{wrong}` does not go with an IPv{version} address"),
            format!("use `{right}`, or `icmp`, which covers both versions"),
        ));
    }
    Ok(())
}

fn icmp_type(keyword: Word, words: &mut Words, protocol: Protocol) -> Result<u8, Fault> {
    let (Protocol::Icmp | Protocol::Number(ICMPV4 | ICMPV6)) = protocol else {
        return Err(keyword.fault(
            "`type` is only for ICMP",
            "name `icmp`, `icmpv4` or `icmpv6` as the protocol, as in `drop icmpv4 type 8`",
        ));
    };
    value::icmp_type(words.after(keyword, "a number", "8")?)
}

#[cold]
fn unknown_statement(word: Word) -> Fault {
    const KEYWORDS: [&str; 3] = ["allow", "drop", "include"];
    let help = match word.text.to_lowercase().as_str() {
        "accept" | "permit" | "pass" => "did you mean `allow`?".to_owned(),
        "deny" | "block" | "reject" => "did you mean `drop`?".to_owned(),
        "default" => "set `default = \"drop\"` or `\"allow\"` in the configuration".to_owned(),
        text if text.starts_with("//") => "a comment begins with `#` or `;`".to_owned(),
        text if text.starts_with('<') => "this looks like a web page; save the list as text".into(),
        text => match closest(text, &KEYWORDS) {
            Some(keyword) => format!("did you mean `{keyword}`?"),
            None => "begin with `allow`, `drop`, `include`, an address, or `#`".to_owned(),
        },
    };
    word.fault(
        format!("a rule cannot begin with {}", quote(word.text)),
        help,
    )
}

#[cold]
fn unexpected(word: Word, at_start: bool) -> Fault {
    const CLAUSES: [&str; 4] = ["from", "to", "port", "type"];
    const AT_START: [&str; 10] = [
        "tcp",
        "udp",
        "icmp",
        "icmpv4",
        "icmpv6",
        "sctp",
        "any",
        "from",
        "to",
        "established",
    ];
    let text = word.text.to_lowercase();
    let help = match text.as_str() {
        "established" => return not_alone(word),
        "related" | "established,related" | "related,established" | "state" => {
            "`allow established` matches replies, and related ICMP errors too".to_owned()
        }
        "port" | "dport" | "sport" => "write `to port N` or `from port N`".to_owned(),
        "src" | "source" => "did you mean `from`?".to_owned(),
        "dst" | "destination" => "did you mean `to`?".to_owned(),
        "all" | "ip" if at_start => "did you mean `any`?".to_owned(),
        _ if value::resembles_address(word) => {
            let address = quote(word.text);
            format!("put `from` or `to` before {address}; each takes one address")
        }
        _ if at_start => format!(
            "{}; give other protocols by number, such as 47 for GRE or 50 for ESP",
            suggest(&text, &AT_START)
        ),
        _ if value::protocol(word).is_some() => format!("a rule is `{GRAMMAR}`"),
        _ => match closest(&text, &CLAUSES) {
            Some(keyword) => format!("did you mean `{keyword}`?"),
            None => format!("a rule is `{GRAMMAR}`"),
        },
    };
    word.fault(format!("unexpected {}", quote(word.text)), help)
}
