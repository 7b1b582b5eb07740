//! The rule language, from bytes in files to rules and messages.

use std::io::{self, Cursor, Read};
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use ipnet::IpNet;
use proptest::option;
use proptest::prelude::*;
use twinpath_rules::diagnostic::{Document, Report};
use twinpath_rules::load::{Files, Loader, MAX_RULES, Opened};
use twinpath_rules::rule::{Action, Endpoint, Ports, Protocol, Rule};
use twinpath_rules::set::RuleSet;

struct Generated<F>(F);

impl<F: Fn(&str) -> Option<Box<dyn Read>>> Files for Generated<F> {
    fn open(&self, path: &Path) -> io::Result<Opened> {
        Ok(Opened {
            canonical_path: PathBuf::from(path),
            content: self.0(path.to_str().unwrap()).ok_or(io::ErrorKind::NotFound)?,
        })
    }
}

/// The rules and the warnings, or the errors.
type Outcome = Result<(RuleSet, String), String>;

/// Loads `include a`.
fn load_with(open: impl Fn(&str) -> Option<Box<dyn Read>>) -> Outcome {
    let document = Document::new(Path::new("top"), "include a".to_owned());
    let (files, mut report) = (Generated(open), Report::default());
    let mut loader = Loader::new(&files, &mut report);
    loader.add(&document, 0..document.text().len(), document.text());
    let set = loader.finish();
    let warnings = report.finish().map_err(|errors| errors.to_string())?;
    Ok((set, warnings.iter().map(ToString::to_string).collect()))
}

fn content(bytes: impl Into<Vec<u8>>) -> Option<Box<dyn Read>> {
    Some(Box::new(Cursor::new(bytes.into())))
}

fn load(files: &[(&str, &str)]) -> Outcome {
    load_with(|path| content(files.iter().find(|(name, _)| *name == path)?.1))
}

fn texts(set: &RuleSet) -> Vec<String> {
    set.rules.iter().map(Rule::to_string).collect()
}

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "no {part:?} in:\n{text}");
    }
}

#[test]
fn a_rule_becomes_its_fields() {
    let ports = |first, last| Some(Ports { first, last });
    let expected = Rule {
        action: Action::Allow,
        protocol: Protocol::Number(6),
        from: Endpoint {
            net: "192.0.2.0/24".parse().ok(),
            ports: ports(1024, 65535),
        },
        to: Endpoint {
            net: None,
            ports: ports(22, 22),
        },
        icmp_type: None,
        established: false,
    };
    let text = "allow tcp from 192.0.2.77/24 port 1024-65535 to any port 22";
    assert_eq!(text.parse(), Ok(expected));
}

#[test]
fn spellings_of_one_rule_agree() {
    for (written, meant) in [
        ("192.0.2.1", "drop from 192.0.2.1"),
        ("2001:DB8::1/32;SBL1", "drop from 2001:db8::/32"),
        ("any", "drop"),
        ("ALLOW Any FROM any TO ANY", "allow"),
        ("\tdrop\u{a0}17  to port 53# dns", "drop udp to any port 53"),
        ("drop to port 1–2 from ::1", "drop from ::1 to any port 1-2"),
        ("drop 1 type 8", "drop icmpv4 type 8"),
        ("drop 58 type 0", "drop icmpv6 type 0"),
        ("drop 132 from port 0", "drop sctp from any port 0"),
        ("drop 47 to 192.0.2.9/0", "drop 47 to 0.0.0.0/0"),
    ] {
        assert_eq!(written.parse::<Rule>().unwrap().to_string(), meant);
    }
}

#[test]
fn a_wrong_rule_gets_its_column_and_a_cure() {
    // `|` marks where the fault begins.
    for (marked, cure) in [
        ("|alow tcp", "did you mean `allow`"),
        ("|deny tcp", "did you mean `drop`"),
        ("|inclde b", "did you mean `include`"),
        ("|// note", "begins with `#`"),
        ("|<!DOCTYPE html>", "web page"),
        ("|\x1b[31m192.0.2.1", "colour codes"),
        ("192.|\0", "NUL byte"),
        ("drop |tpc", "did you mean `tcp`"),
        ("drop |gre", "47"),
        ("drop |256", "0 to 255"),
        ("drop tcp |form any", "did you mean `from`"),
        ("drop tcp |port 22", "`to port N`"),
        ("drop |192.0.2.1", "`from` or `to`"),
        ("drop from any |tcp", "[PROTOCOL] [from"),
        ("drop |from", "needs an address"),
        ("drop to any |port # 22", "needs a number"),
        ("drop to ::1 |to ::2", "twice"),
        ("drop icmp to any |port 1", "`type N`"),
        ("drop 47 from |port 1", "`tcp`, `udp`, `sctp`"),
        ("drop tcp |type 8", "only for ICMP"),
        ("drop |type 8", "only for ICMP"),
        ("drop icmp type |256", "0 to 255"),
        ("drop from 192.0.2.1 to |::1", "each IP version"),
        ("drop icmpv4 from |::1", "use `icmpv6`"),
        ("drop icmpv6 to |192.0.2.1", "use `icmpv4`"),
        ("drop to port |90-80", "`80-90`"),
        ("drop to port |65536", "0 to 65535"),
        ("drop to port |80-", "0 to 65535"),
        ("drop to port |+80", "0 to 65535"),
        ("drop to port |80,443", "one rule for each"),
        ("drop to port 1-|010", "octal"),
        ("|192.0.2.010", "`192.0.2.10`"),
        ("|192.0.2.256", "such as `192.0.2.1`"),
        ("|192.0.2.0/33", "0 to 32"),
        ("|192.0.2.0/", "0 to 32"),
        ("|::/129", "0 to 128"),
        ("|192.0.2.0/255.255.255.0", "`192.0.2.0/24`"),
        ("|192.0.2.1-192.0.2.9", "prefixes"),
        ("192.0.2.1 |192.0.2.2", "one address on each line"),
        ("drop to |192.0.2.1:80", "`192.0.2.1 port 80`"),
        ("drop to |example.com", "host names"),
        ("drop |established", "only with `allow`"),
        ("allow established |tcp", "takes no protocol"),
        ("allow tcp |established", "takes no protocol"),
        ("allow |establised", "`established`"),
        ("|include ; none", "needs a file name"),
        ("include \"|b", "closing quote"),
        ("include |b", "cannot read b"),
    ] {
        let line = marked.replace('|', "");
        let errors = load(&[("a", &format!("# first\n{line}\n"))]).unwrap_err();
        let shown = line.replace('\x1b', "\\u{1b}").replace('\0', "\\u{0}");
        let place = format!("a:2:{}: error", marked.find('|').unwrap() + 1);
        assert_has(&errors, &[&place, &shown, "^", cure]);
    }
}

#[test]
fn files_load_as_people_save_them() {
    let text = "# café\n\n192.0.2.1 ; one\nALLOW\tudp\n192.0.2.1";
    let utf16 = |text: &str, order: fn(u16) -> [u8; 2]| -> Vec<u8> {
        text.encode_utf16().flat_map(order).collect()
    };
    let windows = format!("\u{feff}{}\r\n", text.replace('\n', "\r\n"));
    for bytes in [
        text.into(),
        text.replace('\n', "\r").into(),
        text.replace("ALLOW", "\u{feff}allow").into(),
        format!("{windows}\u{1a}").into(),
        utf16(&windows, u16::to_le_bytes),
        utf16(&windows, u16::to_be_bytes),
        text.replace('\t', "\u{a0}").into(),
        text.chars().map(|c| c as u8).collect(),
    ] {
        let (set, warnings) = load_with(|_| content(bytes.clone())).unwrap();
        let address = "drop from 192.0.2.1";
        assert_eq!(texts(&set), [address, "allow udp", address]);
        assert_eq!(set.origins.get(2).unwrap().to_string(), "a:5");
        assert_eq!(warnings, "");
    }
}

#[test]
fn another_encoding_is_named_as_the_cause() {
    let unmarked = |order: fn(u16) -> [u8; 2]| {
        Vec::from_iter("# a list\n192.0.2.1\n".encode_utf16().flat_map(order))
    };
    for (bytes, cause) in [
        (
            b"allow\xa0udp".into(),
            "a:1:6: error: this line is not UTF-8",
        ),
        (b"192.0.2.0/24\xa0".into(), "not UTF-8"),
        (b"include caf\xe9".into(), "not UTF-8"),
        (unmarked(u16::to_le_bytes), "NUL byte"),
        (unmarked(u16::to_be_bytes), "not a text file"),
    ] {
        let errors = load_with(|_| content(bytes.clone())).unwrap_err();
        assert_has(&errors, &[cause, "UTF-16 with a byte order mark"]);
    }
}

#[test]
fn includes_nest_in_place_and_are_relative() {
    let (set, _) = load(&[
        ("a", "drop 2\nInclude lists/My List.txt # why\ndrop 5"),
        ("lists/My List.txt", "\ninclude '#1.txt'\ndrop 4"),
        ("lists/#1.txt", "drop 3"),
    ])
    .unwrap();
    assert_eq!(texts(&set), ["drop 2", "drop 3", "drop 4", "drop 5"]);
    let origins = (0..5).filter_map(|index| Some(set.origins.get(index)?.to_string()));
    let expected = ["a:1", "lists/#1.txt:1", "lists/My List.txt:3", "a:3"];
    assert_eq!(origins.collect::<Vec<_>>(), expected);

    let late = set.error(2, "too wide", "narrow it").to_string();
    assert_has(&late, &["My List.txt:3:1: error: too wide", "drop 4"]);
}

#[test]
fn doubtful_input_draws_a_warning() {
    let warnings = |text| load(&[("a", text)]).unwrap().1;
    assert_has(&warnings(""), &["top:1:9: warning", "empty"]);
    assert_has(&warnings("\u{feff}# nothing\n"), &["empty"]);
    assert_has(&warnings("::ffff:192.0.2.1"), &["a:1:1", "`192.0.2.1`"]);
    assert_eq!(warnings("::ffff:0:0/96"), "");
}

#[test]
fn a_cycle_is_refused_and_a_repeat_is_not() {
    let errors = load(&[("a", "include b"), ("b", "include a")]).unwrap_err();
    assert_has(&errors, &["b:1:9", "cycle"]);
    let (set, _) = load(&[("a", "include b\ninclude b"), ("b", "drop")]).unwrap();
    assert_eq!(set.rules.len(), 2);
}

/// Repeats its text for ever.
struct Endless(Cursor<String>);

impl Read for Endless {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if self.0.position() == self.0.get_ref().len() as u64 {
            self.0.set_position(0);
        }
        self.0.read(out)
    }
}

#[test]
fn endless_input_meets_a_limit() {
    let refusal = |text: &str| {
        load_with(|_| Some(Box::new(Endless(Cursor::new(text.repeat(1000)))))).unwrap_err()
    };
    assert_has(&refusal("\0"), &["top:1:9", "not a text file"]);
    assert_has(&refusal("x"), &["a:1:1", "4096 bytes"]);
    assert_has(&refusal("x\n"), &["a:10:1", "stopped after 10 errors"]);
    assert_has(&refusal("\n"), &["32000000 lines"]);
    let place = format!("a:{}:1", MAX_RULES + 1);
    assert_has(&refusal("drop\n"), &[&place, "8000000 rules"]);

    let deep = load_with(|name| content(format!("include {name}a")));
    assert_has(&deep.unwrap_err(), &["limit of 16"]);
    let wide = load_with(|name| match name.len() {
        12 => content("drop"),
        _ => content(format!("include {name}a\n").repeat(10)),
    });
    assert_has(&wide.unwrap_err(), &["10000 includes"]);
}

#[test]
fn the_longest_line_loads() {
    assert!(load(&[("a", &format!("{:4096}\r\n", "drop"))]).is_ok());
    assert!(load(&[("a", &format!("{:4097}\r\n", "drop"))]).is_err());
}

fn endpoint(ipv4: bool) -> impl Strategy<Value = Endpoint> {
    let net = (any::<u128>(), 0..=128u8).prop_map(move |(bits, len)| match ipv4 {
        true => IpNet::new_assert(IpAddr::V4((bits as u32).into()), len / 4).trunc(),
        false => IpNet::new_assert(IpAddr::V6(bits.into()), len).trunc(),
    });
    let ports = any::<(u16, u16)>().prop_map(|(a, b)| Ports {
        first: a.min(b),
        last: a.max(b),
    });
    (option::of(net), option::of(ports)).prop_map(|(net, ports)| Endpoint { net, ports })
}

proptest! {
    #[test]
    fn a_printed_rule_parses_back(
        (mut from, mut to) in any::<bool>().prop_flat_map(|v4| (endpoint(v4), endpoint(v4))),
        action in prop_oneof![Just(Action::Allow), Just(Action::Drop)],
        protocol in prop_oneof![
            Just(Protocol::Any),
            Just(Protocol::Icmp),
            prop::sample::select(&[0, 1, 6, 17, 47, 58, 132, 255]).prop_map(Protocol::Number),
        ],
        icmp_type: Option<u8>,
    ) {
        if !matches!(protocol, Protocol::Any | Protocol::Number(6 | 17 | 132)) {
            (from.ports, to.ports) = (None, None);
        }
        let is_icmp = matches!(protocol, Protocol::Icmp | Protocol::Number(1 | 58));
        let rule = Rule { action, protocol, from, to, icmp_type: icmp_type.filter(|_| is_icmp), established: false };
        prop_assert_eq!(rule.to_string().parse(), Ok(rule));
    }

    #[test]
    fn any_bytes_load_or_get_a_placed_error(
        words in "(drop|include|from|to|port|type|icmp|::1|[0-9./'“–-]{1,4}| | |.){0,12}",
        noise in prop::collection::vec(any::<u8>(), 0..8),
    ) {
        let bytes = [words.as_bytes(), &noise].concat();
        if let Err(errors) = load_with(|name| content(bytes.clone()).filter(|_| name == "a")) {
            prop_assert!(errors.starts_with("a:") || errors.starts_with("top:"));
            prop_assert!(errors.chars().all(|c| c == '\n' || !c.is_control()));
        }
    }
}
