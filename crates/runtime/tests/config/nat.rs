//! A NAT's section, and how it fits the rest of the file.

use super::*;

const NAT: &str = "[nat]\ninside = ['198.18.0.0/16']\naddresses = ['198.51.100.1']\n";
const UPF: &str = "[upf]\nn3 = '192.0.2.1'\nue_pools = '198.18.0.0/17'\n";

fn chains(inside: &str, outside: &str) -> String {
    format!("{IN0}chain = [{inside}]\n[[interface]]\nname = 'out0'\nchain = [{outside}]\n")
}

fn both() -> String {
    chains("'nat'", "'nat'")
}

fn settings(text: &str) -> twinpath_rules::nat::Settings {
    let Loaded { config, warnings } = load(text).unwrap();
    assert_eq!(warnings, []);
    match &config.functions["nat"] {
        Function::Nat(settings) => settings.clone(),
        other => panic!("{other:?}"),
    }
}

#[test]
fn every_key_loads() {
    let nat = settings(&format!(
        "{}[nat]\ninside = '198.18.0.0/16'\naddresses = ['203.0.113.8/31', '198.51.100.1']\n\
         except = ['192.0.2.0/24']\nports = '2000 - 2999'\nmax_ports_per_host = 9\n\
         filtering = 'address-and-port-dependent'\noutside_interfaces = 'out0'\n\
         tcp_idle_seconds = 8000\ntcp_transitory_seconds = 30\nudp_idle_seconds = 120\n\
         icmp_idle_seconds = 61\n\
         forward = [{{ address = '203.0.113.9:53', to = '198.18.0.5', protocol = 'udp' }}]",
        both()
    ));
    assert_eq!(
        format!("{:?} {:?}", nat.addresses, nat.except),
        "[198.51.100.1, 203.0.113.8, 203.0.113.9] [192.0.2.0/24]"
    );
    assert_eq!(
        (nat.ports, nat.max_ports_per_host, nat.filters),
        (Some(2000..=2999), Some(9), true)
    );
    let it = nat.timeouts;
    assert_eq!(
        [it.tcp, it.tcp_transitory, it.udp, it.icmp],
        [8000, 30, 120, 61]
    );
    assert_eq!(nat.outside_interfaces, ["out0"]);
    let forward = nat.forwards[0];
    assert_eq!(
        (forward.protocol, forward.inside.to_string()),
        (17, "198.18.0.5:53".into())
    );
}

#[test]
fn a_wrong_setting_gets_its_place_and_a_cure() {
    let head = format!("{}[nat]\ninside = ['198.18.0.0/16']\naddresses = ", both());
    for (marked, cure) in [
        ("|[]", "is empty"),
        ("[|'2001:db8::1']", "IPv4 only"),
        ("['203.0.113.0/24', |'203.0.113.9']", "in the pool too"),
        ("[|'198.18.0.1']", "which is inside"),
        ("[|'203.0.0.0/19']", "limit of 4096"),
        ("[|'0.0.0.0/0']", "limit of 4096"),
        ("[|'127.0.0.1']", "cannot be the source"),
    ] {
        assert_error(&format!("{head}{marked}\n"), cure);
    }
    let web = "[[nat.forward]]\naddress = '198.51.100.1:80'\nto = '198.18.0.5'\n[[nat.forward]]";
    for (marked, cure) in [
        ("ports = |'80-2000'".into(), "from 1024"),
        ("ports = |'3000-2000'".into(), "the first and the last"),
        ("max_ports_per_host = |0".into(), "1 to 65535"),
        ("filtering = |'full-cone'".into(), "`endpoint-independent`"),
        ("outside_interfaces = |['out1']".into(), "`out0`"),
        ("outside_interfaces = |['in0', 'out0']".into(), "no inside"),
        (
            format!("{web}\naddress = |'198.51.100.1'\nto = '198.18.0.6'"),
            "address and port",
        ),
        (
            format!("{web}\naddress = |'198.51.100.2:1'\nto = '198.18.0.6'"),
            "not in the pool",
        ),
        (
            format!("{web}\naddress = '198.51.100.1:1'\nto = |'192.0.2.6'"),
            "not inside",
        ),
        (
            format!("{web}\naddress = |'198.51.100.1:80'\nto = '198.18.0.6'"),
            "twice",
        ),
        (
            format!("{web}\naddress = '198.51.100.1:1'\nto = |'198.18.0.5:80'"),
            "one source",
        ),
    ] {
        let marked: String = marked;
        assert_error(&format!("{}{NAT}{marked}\n", both()), cure);
    }
}

#[test]
fn what_does_not_fit_together_is_refused_with_the_reason() {
    let service = |address, backend| {
        format!("[[balancer.service]]\naddress = '{address}'\nbackends = ['{backend}']\n")
    };
    let forward = |address, protocol| {
        format!(
            "forward = [{{ address = '{address}', to = '198.18.0.5', protocol = '{protocol}' }}]\n"
        )
    };
    let (edge, mirror) = ("'upf', 'nat'", "'nat', 'upf'");
    let balancing = chains("'nat', 'balancer'", "'nat', 'balancer'");
    let second =
        "[function.more]\ntype = 'nat'\ninside = '198.19.0.0/16'\naddresses = '198.51.100.0/30'";
    for (chains, rest, reason) in [
        (
            chains("'nat'", "'router'"),
            String::new(),
            "the return side",
        ),
        (
            chains("'nat'", ""),
            "outside_interfaces = 'out0'".into(),
            "`out0` lacks `nat`",
        ),
        (
            chains("'nat', 'more'", "'nat', 'more'"),
            second.into(),
            "in the pool of `more` too",
        ),
        (
            chains(mirror, mirror),
            UPF.into(),
            "would leave untranslated",
        ),
        (chains(edge, edge), UPF.into(), "before `upf`"),
        (
            chains(edge, mirror),
            UPF.replace("'198.18.0.0/17'", "['198.18.0.0/17', '198.51.100.0/24']"),
            "the UPF's pool",
        ),
        (
            chains(edge, mirror),
            forward("198.51.100.1:2152", "udp") + &UPF.replace("192.0.2.1", "198.51.100.1"),
            "the UPF listens there",
        ),
        (
            balancing.clone(),
            service("198.51.100.1:8443", "192.0.2.9"),
            "could give out",
        ),
        (
            balancing.clone(),
            forward("198.51.100.1:80", "tcp") + &service("198.51.100.1:80", "192.0.2.9"),
            "service of `balancer` too",
        ),
        (
            balancing,
            service("198.51.100.1:80", "198.18.0.9"),
            "would take its replies",
        ),
    ] {
        let errors = load(format!("{chains}{NAT}{rest}")).map(drop).unwrap_err();
        assert_has(&errors, &[reason, "^", "help: "]);
        assert_eq!(errors.matches("error: ").count(), 1, "{errors}");
    }
}

#[test]
fn the_side_before_the_upf_is_outside_unless_the_file_says_otherwise() {
    let edge = chains("'upf', 'nat'", "'nat', 'upf'");
    let outside = |more| settings(&format!("{edge}{NAT}{more}\n{UPF}")).outside_interfaces;
    assert_eq!(outside(""), ["out0"]);
    assert_eq!(outside("outside_interfaces = []"), [""; 0]);
}

#[test]
fn what_may_be_meant_draws_a_warning() {
    let one = format!("{IN0}chain = ['nat']\n{NAT}");
    for (text, warning) in [
        (one.clone(), "the return side"),
        (format!("{}{NAT}udp_idle_seconds = 30", both()), "RFC 4787"),
    ] {
        let warnings = load(text).unwrap().warnings;
        assert_eq!(warnings.len(), 1);
        assert_has(&warnings[0].to_string(), &[warning]);
    }
    settings(&format!("{one}outside_interfaces = []"));

    let service = "[[balancer.service]]\naddress = '203.0.113.1:80'\nbackends = ['192.0.2.9']";
    let doubts = |outside| valid(&(chains("'balancer'", outside) + service)).doubts();
    assert_has(
        &doubts("")[0].to_string(),
        &["replies that arrive at `out0`"],
    );
    assert_eq!(doubts("'balancer'"), []);
}
