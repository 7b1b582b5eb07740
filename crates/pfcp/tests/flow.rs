//! The text of flow descriptions.

use twinpath_pfcp::flow::{Address, FlowDescription};

fn parse(text: &str) -> FlowDescription {
    text.parse().unwrap()
}

#[test]
fn every_part_is_read() {
    let flow = parse("permit out 17 from 198.51.100.7/24 53,8000-8099 to assigned 5060");
    assert_eq!(flow.protocol, Some(17));
    let prefix = "198.51.100.0/24".parse().unwrap();
    assert_eq!(flow.remote.address, Address::Prefix(prefix));
    assert_eq!(flow.remote.ports, [53..=53, 8000..=8099]);
    assert_eq!(flow.subscriber.address, Address::Assigned);
    assert_eq!(flow.subscriber.ports, [5060..=5060]);
}

#[test]
fn permit_in_names_the_subscriber_first() {
    assert_eq!(
        parse("permit  in tcp from any to 2001:db8::1 443").to_string(),
        "permit out 6 from 2001:db8::1/128 443 to any"
    );
}

#[test]
fn errors_name_the_word() {
    for (text, found) in [
        ("deny out ip from any to any", "deny"),
        ("permit out 256 from any to any", "256"),
        ("permit out ip from !192.0.2.1 to any", "!192.0.2.1"),
        ("permit out ip from 192.0.2.0/33 to any", "192.0.2.0/33"),
        ("permit out 6 from any 9-8 to any", "9-8"),
        ("permit out 6 from any 80,+81 to any", "80,+81"),
        ("permit out 6 from any to any 65536", "65536"),
        ("permit out 6 from any to any established", "established"),
        ("permit out 6 from any", ""),
    ] {
        assert_eq!(text.parse::<FlowDescription>().unwrap_err().found, found);
    }
    let error = "permit \x1b".parse::<FlowDescription>().unwrap_err();
    assert_eq!(
        error.to_string(),
        r#"expected `out` or `in`, found "\u{1b}""#
    );
}

#[test]
fn whatever_parses_prints_and_parses_back() {
    let seeds = [
        "permit out 17 from 198.51.100.0/24 53,8000-8099 to assigned 1-2",
        "permit in ip from any to 2001:db8::ffff:192.0.2.1/100 7",
    ];
    let mut random = fastrand::Rng::with_seed(1);
    let mut parsed = 0;
    for round in 0..50_000 {
        let mut text: Vec<char> = seeds[round % 2].chars().collect();
        for _ in 0..random.usize(1..4) {
            let at = random.usize(..text.len());
            let new = random.choice("0123456789,-/:. af\0é".chars().collect::<Vec<_>>());
            text.splice(at..at + random.usize(..2), new.filter(|_| random.bool()));
        }
        if let Ok(flow) = String::from_iter(text).parse::<FlowDescription>() {
            assert_eq!(parse(&flow.to_string()), flow);
            parsed += 1;
        }
    }
    assert!((5_000..45_000).contains(&parsed), "{parsed}");
}
