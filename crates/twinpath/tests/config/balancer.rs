//! A balancer's services, modes and health checks.

use super::*;

#[test]
fn a_wrong_service_gets_its_place_and_a_cure() {
    let head = format!("{IN0}[[balancer.service]]\naddress = ");
    for (marked, cure) in [
        ("|'192.0.2.1'", "`192.0.2.1:80`"),
        ("|'192.0.2.1:0'", "1 to 65535"),
        ("|'0.0.0.0:80'", "unicast"),
        ("|'[ff02::1]:80'", "unicast"),
        ("|'[fe80::1%2]:80'", "zone"),
        ("|'[::ffff:192.0.2.1]:80'", "`192.0.2.1:80`"),
        ("'192.0.2.1:80'\nprotocol = |'sctp'", "`tcp` or `udp`"),
        (
            "'[::1]:1'\n[[balancer.service]]\naddress = |'[::1]:1'",
            "twice",
        ),
    ] {
        assert_error(&format!("{head}{marked}"), cure);
    }
    for (marked, cure) in [
        ("|'example.com:80'", "host names"),
        ("|'[2001:db8::1]:80'", "IP version"),
        ("'192.0.2.2', |'192.0.2.2:80'", "weight = 2"),
        ("{ address = '192.0.2.2', weight = |1001 }", "0 to 1000"),
        ("{ address = '192.0.2.2', |wieght = 1 }", "`weight`?"),
    ] {
        assert_error(
            &format!("{head}'192.0.2.1:80'\nbackends = [{marked}]"),
            cure,
        );
    }
}

#[test]
fn a_wrong_mode_or_health_check_gets_its_place_and_a_cure() {
    let head = format!("{IN0}[[balancer.service]]\naddress = '192.0.2.1:80'\n");
    let direct = "mode = 'dsr'\nsource = '192.0.2.9'\n";
    for (marked, cure) in [
        ("mode = |'dr'", "`dsr`"),
        ("affinity = |'ip'", "`client`"),
        (&format!("{direct}|shared = true"), "only the mode `dnat`"),
        (
            "backends = ['192.0.2.2']\nshared = true\n[[balancer.service]]\n\
             address = |'192.0.2.3:80'\nbackends = ['192.0.2.2']",
            "another port for each service",
        ),
        ("|source = '192.0.2.9'", "mode = \"snat\""),
        (
            "mode = |'snat'\nbackends = ['192.0.2.2']",
            "needs an IPv4 `source`",
        ),
        ("mode = 'snat'\nsource = |'2001:db8::1'", "IP version"),
        ("mode = 'snat'\nsource = |'192.0.2.0/24'", "plain addresses"),
        (
            "mode = 'snat'\nsource = ['192.0.2.9', |'192.0.2.9']",
            "twice",
        ),
        (
            "mode = 'snat'\nsource = |'192.0.2.2'\nbackends = ['192.0.2.2']",
            "a backend's",
        ),
        (
            &format!("{direct}backends = [|'192.0.2.2:8080']"),
            "cannot change the port",
        ),
        (
            &format!("{direct}backends = [|'192.0.2.1']"),
            "service's address",
        ),
        (
            "mode = 'dsr'\nsource = |'192.0.2.9'\nbackends = ['2001:db8::2']",
            "an IPv6 `source`",
        ),
        (
            "mode = 'dsr'\nsource = '2001:db8::1'\nbackends = [|'2001:db8::']",
            "a network",
        ),
        (
            "mode = 'dsr'\nsource = |'192.0.2.1'",
            "drop what comes from it",
        ),
        (
            "mode = 'dsr'\nsource = ['192.0.2.8', |'192.0.2.9']",
            "one source for each",
        ),
        (
            "backends = [{ address = '192.0.2.2', drain = |'yes' }]",
            "`true` or `false`",
        ),
        ("[balancer]\nsource_ports = |'80-90'", "61000-65535"),
        ("[balancer]\nsource_ports = |'5000-4000'", "61000-65535"),
        ("max_sessions = |0", "1 to 16000000"),
        (
            "[firewall]\ntcp_idle_seconds = 60\n[function.wan]\ntype = 'firewall'\ntcp_idle_seconds = |90",
            "set it in one of them",
        ),
        ("health = |'https'", "not available"),
        ("protocol = 'udp'\n|health = 'tcp'", "needs a `port`"),
        ("health = { type = 'tcp', |path = '/' }", "type = \"http\""),
        ("health = { path = |'healthz' }", "begins with `/`"),
        ("health = { path = |'/ HTTP/1.0' }", "%20"),
        ("health = { host = |\"a\\r\\nCookie: b\" }", "line ends"),
        ("health = { status = |[] }", "no status"),
        ("health = { status = [200, |99] }", "200 to 599"),
        ("health = { interval_ms = |2 }", "50 to 3600000"),
        ("health = { fall = |0 }", "1 to 100"),
    ] {
        assert_error(&format!("{head}{marked}"), cure);
    }
}

#[test]
fn a_backend_on_loopback_draws_a_warning() {
    let service = "[[balancer.service]]\naddress = '192.0.2.1:80'\nbackends = ['127.0.0.1']";
    let loaded = load(format!("{IN0}chain = ['balancer']\n{service}")).unwrap();
    let mut warnings = loaded.warnings.iter().map(ToString::to_string);
    assert!(warnings.any(|warning| warning.contains("another of the host's addresses")));
}
