//! The warnings about rules that cut the host off.

use twinpath_lab::require_program;

use super::*;

#[test]
fn gateways_and_backends_draw_warnings() -> Result<()> {
    require_root!();
    let net = Network::new()?;
    add_routes(&net.host, EVERYWHERE, FRONT, 2)?;
    let config = |rules: &[&str]| Config {
        rules: rules.iter().map(|it| it.to_string()).collect(),
        ..Config::balancer("kernel").backends(&[0])
    };
    let twinpath = Instance::start(&net.host, &config(&["192.0.2.0/24"]))?;
    let gateway = "`firewall` drops what the gateway 192.0.2.2 sends: `drop from 192.0.2.0/24`";
    assert!(twinpath.log().contains(&format!("{gateway} at ")));

    let warned = |rules: &[&str]| {
        let warnings = twinpath.reload(&config(rules))?;
        let who = [
            "gateway 192",
            "gateway 2001",
            "backend 198",
            "backend [2001",
        ];
        anyhow::Ok(who.map(|who| {
            warnings
                .lines()
                .any(|it| it.contains("drops") && it.contains(who))
        }))
    };
    assert_eq!(warned(&["198.51.100.0/24"])?, [false, false, true, false]);
    assert_eq!(warned(&["2001:db8::/32"])?, [false, true, false, true]);
    let rules = ["allow established", "198.51.100.0/24", "drop"];
    assert_eq!(warned(&rules)?, [false, true, false, false]);
    assert_eq!(warned(&["198.18.0.0/15"])?, [false; 4]);

    assert_eq!(order(&twinpath, "rule add 192.0.2.9")?, "");
    assert_eq!(order(&twinpath, "rule add drop udp to any port 53")?, "");
    let warning = order(&twinpath, "rule add 192.0.2.0/24")?;
    assert!(warning.contains(&format!("{gateway} from `rule add`")));
    order(&twinpath, "rule add allow from 198.51.100.2")?;
    assert_eq!(order(&twinpath, "rule add 198.51.100.0/24")?, "");
    // The trials have left no trace.
    let rules = ask(&twinpath, "rule list")?["rules"].take();
    assert_eq!(column(&rules, "packets"), json!([0, 0, 0, 0, 0]));
    Ok(())
}

#[test]
fn removing_the_rule_that_lets_the_caller_in_draws_a_warning() -> Result<()> {
    require_root!();
    let net = Network::new()?;
    let mut config = Config::chain("kernel", &["firewall"]);
    config.rules = vec!["drop tcp to any port 22".into()];
    let twinpath = Instance::start(&net.host, &config)?;
    for what in ["allow from 192.0.2.2", "--all"] {
        order(&twinpath, "rule add allow from 192.0.2.2")?;
        let mut remove = twinpath.command(&format!("rule remove {what}"));
        remove.env("SSH_CONNECTION", "192.0.2.2 50000 192.0.2.1 22");
        let said = String::from_utf8(remove.output()?.stderr)?;
        let warning = "warning: `firewall` drops ssh from 192.0.2.2";
        assert!(said.contains(warning), "{said}");
    }
    Ok(())
}

#[test]
fn who_cuts_their_own_ssh_off_is_told_and_gets_back_in() -> Result<()> {
    require_root!();
    let programs = [
        require_program!("ssh"),
        require_program!("ssh-keygen"),
        require_program!("sshd"),
    ];
    let net = Network::new()?;
    let mut config = Config::chain("kernel", &["firewall"]);
    let twinpath = Instance::start(&net.host, &config)?;
    let sshd = Sshd::start(&net, &twinpath.file, programs)?;
    // As under sudo. The shell stays, as the command's parent.
    let remotely = |address, words| {
        let name = &twinpath.file.name;
        let line = format!("env -i '{PROGRAM}' {words} --name {name} 2>&1; exit $?");
        sshd.login(address, &line)
    };
    assert_eq!(remotely(HOST[0], "reload")?, "reloaded\n");

    config.rules = vec!["drop tcp to any port 22".into()];
    twinpath.file.write(&config)?;
    let said = remotely(HOST[0], "reload --confirm 1")?;
    let warning = "`firewall` drops ssh from 192.0.2.2 to 192.0.2.1:22, by which you are logged in";
    assert!(said.contains(warning), "{said}");
    let said = remotely(HOST[1], "rule add 2001:db8:1::2 --for 1")?;
    assert!(said.contains("drops ssh from 2001:db8:1::2"), "{said}");
    twinpath.wait_for_log("INFO rolled back")?;
    assert!(twinpath.count("firewall.rule")? > 0);

    // This connection would live on, but the next would not.
    let rules = "rules = ['allow established']";
    (config.rules, config.tables) = (Vec::new(), format!("[firewall]\ndefault = 'drop'\n{rules}"));
    twinpath.file.write(&config)?;
    let said = remotely(HOST[0], "reload")?;
    assert!(said.contains(&format!("{warning}: its default")), "{said}");
    Ok(())
}

#[test]
fn shutting_out_vrrp_or_bgp_draws_a_warning() -> Result<()> {
    use socket2::{Domain, Socket, Type};
    use std::net::{TcpListener, TcpStream};

    require_root!();
    let net = Network::new()?;
    let raw = |domain| {
        net.host
            .run(|| Socket::new(domain, Type::RAW, Some(112.into())))
    };
    let vrrp = [raw(Domain::IPV4)?, raw(Domain::IPV6)?];
    vrrp[0].join_multicast_v4(&"224.0.0.18".parse()?, &HOST[0].parse()?)?;
    vrrp[1].join_multicast_v6(&"ff02::12".parse()?, net.in0.index())?;
    let _listeners = [&net.host, &net.servers].map(|it| it.run(|| TcpListener::bind("[::]:179")));
    let _called = net.client.run(|| TcpStream::connect((HOST[0], 179)))?;
    let _calling = net.host.run(|| TcpStream::connect("[2001:db8:2::2]:179"))?;
    let config = |rules: &[&str]| Config {
        tables: format!("[firewall]\ndefault = 'drop'\nrules = {rules:?}"),
        ..Config::chain("kernel", &["firewall"])
    };
    let warned = |said: String| {
        let who = ["VRRP to 224", "VRRP to ff02", "peer 192.0.2.2", "peer 2001"];
        who.map(|it| said.contains(it))
    };
    let twinpath = Instance::start(&net.host, &config(&[]))?;
    assert_eq!(warned(twinpath.log()), [true; 4]);
    let rules = ["allow established", "allow 112 from 192.0.2.7"];
    assert_eq!(
        warned(twinpath.reload(&config(&rules))?),
        [false, true, true, false]
    );
    let advised = [
        "allow 112",
        "allow tcp from 192.0.2.2 to any port 179",
        "allow tcp from 2001:db8:2::2 port 179",
    ];
    assert_eq!(warned(twinpath.reload(&config(&advised))?), [false; 4]);

    let [multicast, _] = vrrp;
    drop(multicast);
    let unicast = raw(Domain::IPV4)?;
    unicast.bind(&std::net::SocketAddr::new(HOST[0].parse()?, 0).into())?;
    assert!(twinpath.reload(&config(&[]))?.contains("VRRP to 192.0.2.1"));
    Ok(())
}
