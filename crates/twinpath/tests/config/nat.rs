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

fn settings(text: &str) -> twinpath_nat::tables::Settings {
    let Loaded { config, warnings } = load(text).unwrap();
    assert_eq!(warnings, []);
    config.functions.get("nat").cloned().unwrap()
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
fn an_interface_stands_for_its_address() {
    let head = format!("{}[nat]\ninside = '198.18.0.0/16'\naddresses = ", both());
    let forward = "[[nat.forward]]\nto = '198.18.0.5'\naddress = ";
    let nat = settings(&format!(
        "{head}['out0', '203.0.113.9']\n{forward}'out0:80'"
    ));
    assert_eq!(
        (&nat.interfaces[..], nat.addresses.len()),
        (&["out0".to_owned()][..], 1)
    );
    assert_eq!(
        nat.interface_forwards[0].1.inside.to_string(),
        "198.18.0.5:80"
    );
    let snat = "[[balancer.service]]\naddress = '203.0.113.10:80'\nmode = 'snat'\n\
                source = 'out0'\nbackends = ['198.51.100.2']";
    for (marked, cure) in [
        ("[|'198.51.100']".into(), "is not a prefix"),
        ("[|'gw.example.com']".into(), "is not a prefix"),
        ("['out0', |'out0']".into(), "twice"),
        (format!("'out0'\n{forward}|'in0:80'"), "not in the pool"),
        (
            format!("'out0'\n{forward}|'198.51.100.1:80'"),
            "not in the pool",
        ),
        (format!("'out0'\n{forward}|'out0:0'"), "address and port"),
    ] {
        let marked: String = marked;
        assert_error(&format!("{head}{marked}\n"), cure);
    }
    let mirrored = chains("'balancer', 'nat'", "'nat', 'balancer'");
    let head_with_balancer = head.replace(&both(), &mirrored);
    assert_error(
        &format!("{head_with_balancer}|'out0'\n{snat}\n"),
        "the same ports",
    );
    let warnings = load(format!("{head}'otu0'")).unwrap().warnings;
    assert!(warnings[0].to_string().contains("`out0`"), "{warnings:?}");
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
    let lint = |outside| loading::lint(&valid(&(chains("'balancer'", outside) + service)));
    assert_has(&lint("")[0].to_string(), &["replies that arrive at `out0`"]);
    assert_eq!(lint("'balancer'"), []);
}

/// All that `check` would say.
fn said(text: &str) -> String {
    match load(text) {
        Ok(Loaded { config, warnings }) => {
            let all = warnings.into_iter().chain(loading::lint(&config));
            all.map(|it| it.to_string()).collect()
        }
        Err(errors) => errors,
    }
}

/// With no `parts`, nothing may be said.
#[track_caller]
fn assert_said(text: &str, parts: &[&str]) {
    let said = said(text);
    assert_eq!(said.is_empty(), parts.is_empty(), "{text}\n{said}");
    assert_has(&said, parts);
}

fn service(backend: &str) -> String {
    format!("[[balancer.service]]\naddress = '203.0.113.10:80'\nbackends = ['{backend}']\n")
}

fn wan(rules: &str) -> String {
    format!("[function.wan]\ntype = 'firewall'\ndefault = 'drop'\nrules = [{rules}]\n")
}

#[test]
fn a_balancer_must_see_replies_in_the_reverse_order() {
    let (first, last) = ("'balancer', 'nat'", "'nat', 'balancer'");
    let named = "outside_interfaces = 'out0'\n";
    let (hidden, far) = (&service("198.18.0.3:7"), &service("192.0.2.9"));
    let snat = &format!("{far}mode = 'snat'\nsource = '203.0.113.2'");
    let excepted = &format!("except = '192.0.2.0/24'\n{far}");
    let chained = &format!(
        "forward = [{{ address = '198.51.100.1:80', to = '198.18.9.9' }}]\n{}",
        hidden.replace("203.0.113.10", "198.18.9.9")
    );
    let cure = r#"chain = ["balancer", "nat"]"#;
    for (lan, wan, outside, rest, parts) in [
        (first, last, named, hidden, &[][..]),
        (first, first, "", hidden, &[]),
        (last, first, "", hidden, &["error: ", "at `in0`", cure]),
        (last, first, named, hidden, &["error: ", "at `in0`", cure]),
        (last, last, named, hidden, &["error: ", "at `in0`", cure]),
        ("'nat'", first, named, hidden, &["error: ", cure]),
        (
            first,
            last,
            "",
            hidden,
            &["error: ", "if `out0` faces the outside"],
        ),
        (first, last, "", far, &[]),
        (last, first, "", far, &[]),
        (
            first,
            first,
            "",
            far,
            &["warning: ", "before `nat` on both"],
        ),
        (last, last, "", far, &["warning: ", "after `nat` on both"]),
        (first, first, "", snat, &[]),
        (first, first, "", excepted, &[]),
        (first, last, named, chained, &[]),
        (
            first,
            first,
            named,
            chained,
            &["error: ", "leads to the service"],
        ),
    ] {
        assert_said(&format!("{}{NAT}{outside}{rest}", chains(lan, wan)), parts);
    }
}

#[test]
fn firewalls_on_one_side_of_a_balancer_draw_a_warning_if_that_breaks_a_service() {
    let (before, after) = ("'firewall', 'balancer'", "'balancer', 'firewall'");
    for (lan, out, rule, parts) in [
        (
            before,
            "'wan', 'balancer'",
            "",
            &["both stand before `balancer`"][..],
        ),
        (
            after,
            "'balancer', 'wan'",
            "",
            &["both stand after `balancer`"],
        ),
        (after, "'wan', 'balancer'", "", &[]),
        (before, "'wan', 'balancer'", "'allow tcp to port 80'", &[]),
        (before, "'wan', 'balancer'", "'allow tcp from port 7'", &[]),
        (
            "'wan', 'balancer'",
            "'wan', 'balancer'",
            "'allow tcp to port 80'",
            &["both stand before"],
        ),
    ] {
        let wan = wan(&format!("'allow established', {rule}"));
        assert_said(&(chains(lan, out) + &service("192.0.2.9:7") + &wan), parts);
    }
}

#[test]
fn a_forward_that_a_firewall_shuts_draws_a_warning() {
    let forward = "forward = [{ address = '198.51.100.1:443', to = '198.18.0.5:8443' }]\n";
    let (after, before) = ("'nat', 'wan'", "'wan', 'nat'");
    let (inside, outside) = (
        "`allow tcp to 198.18.0.5 port 8443`",
        "`allow tcp to 198.51.100.1 port 443`",
    );
    for named in ["", "outside_interfaces = 'out0'\n"] {
        for (out, rules, parts) in [
            (
                after,
                "'allow established'",
                &["warning: `wan`", "at `out0`", inside][..],
            ),
            (after, "'allow tcp to port 443'", &[inside]),
            (after, "'allow udp', 'allow icmp'", &[inside]),
            (after, "'drop from any', 'allow tcp'", &[inside]),
            (after, "'allow tcp from 192.0.2.7 to port 8443'", &[]),
            (before, "'allow tcp to port 8443'", &[outside]),
            (before, "'allow to 198.51.100.0/24'", &[]),
        ] {
            let chains = chains("'firewall', 'nat'", out);
            assert_said(
                &format!("{chains}{NAT}{named}{forward}{}", wan(rules)),
                parts,
            );
        }
    }
    // An interface's address is not known yet.
    let by_name = format!("{NAT}{forward}").replace("198.51.100.1", "out0");
    for (rules, parts) in [
        (
            "'allow udp'",
            &["of out0:443", "`allow tcp to port 443`"][..],
        ),
        ("'allow tcp to 203.0.113.7 port 443'", &[]),
    ] {
        let chains = chains("'firewall', 'nat'", before);
        assert_said(&format!("{chains}{by_name}{}", wan(rules)), parts);
    }
    // What guards the inside is no obstacle to the outside.
    let lan = chains(before, "'nat'");
    for (named, rules) in [
        ("outside_interfaces = 'out0'\n", ""),
        ("", "'allow udp from 198.18.0.0/24'"),
    ] {
        assert_said(&format!("{lan}{NAT}{named}{forward}{}", wan(rules)), &[]);
    }
}

#[test]
fn probes_whose_replies_every_chain_drops_draw_a_warning() {
    let guarded = "'wan', 'balancer'";
    let probed = service("192.0.2.9:7") + "health = { port = 81 }\n";
    for (lan, rules, parts) in [
        (
            guarded,
            "'allow tcp from port 7'",
            &["probes of 192.0.2.9:81"][..],
        ),
        (guarded, "'allow tcp from port 81'", &[]),
        // Its replies may well come to a port that is allowed.
        (guarded, "'allow tcp to port 32768-60999'", &[]),
        (
            guarded,
            "'allow tcp to port 80'",
            &["probes of 192.0.2.9:81"],
        ),
        ("'balancer'", "", &[]),
    ] {
        assert_said(&(chains(lan, guarded) + &probed + &wan(rules)), parts);
    }
}

#[test]
fn an_except_of_everything_draws_a_warning() {
    for (except, parts) in [
        ("'0.0.0.0/0'", &["warning: ", "every destination"][..]),
        ("['128.0.0.0/1', '0.0.0.0/1']", &["every destination"]),
        ("'0.0.0.0/1'", &[]),
    ] {
        assert_said(&format!("{}{NAT}except = {except}", both()), parts);
    }
}
