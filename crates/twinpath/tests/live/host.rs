//! The host stays a host.

use twinpath_lab::require_program;

use crate::fixture::*;

in_both_placements!(it_answers_and_asks, it_takes_an_ssh_login);

fn it_answers_and_asks(placement: &'static str) -> Result<()> {
    require_program!("ping");
    let net = Network::new()?;
    // These drop a packet that seems to come from any interface but its own.
    net.host.set_sysctl("net.ipv4.conf.all.rp_filter", "1")?;
    let twinpath = Instance::start(&net.host, &Config::chain(placement, &["firewall"]))?;
    for address in HOST {
        ping(&net.client, address)?;
    }
    ping(&net.client, "-s 5000 192.0.2.1")?;
    ping(&net.host, "-I out0 ff02::1")?;
    for backend in [BACKENDS[0][0], BACKENDS[1][0]] {
        Tcp::connect(&net.host, backend)?.exchange(large() / 8, large() / 8)?;
    }
    let user = twinpath.status()?.engines.user.verdicts;
    assert_eq!(user.passed > 0, placement == "user");
    Ok(())
}

fn it_takes_an_ssh_login(placement: &'static str) -> Result<()> {
    let (ssh, keygen) = (require_program!("ssh"), require_program!("ssh-keygen"));
    let server = require_program!("sshd");
    let net = Network::new()?;
    let twinpath = Instance::start(&net.host, &Config::balancer(placement))?;
    let sshd = Sshd::start(&net, &twinpath.file, [ssh, keygen, server])?;
    for address in HOST {
        let said = sshd.login(address, "echo $SSH_CONNECTION")?;
        assert!(said.ends_with(&format!(" {address} 22\n")), "{said}");
    }
    let user = twinpath.status()?.engines.user.verdicts;
    assert_eq!(user.passed > 0, placement == "user");
    Ok(())
}
