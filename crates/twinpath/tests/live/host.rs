//! The host stays a host.

use std::fs;
use std::net::TcpStream;

use twinpath_lab::{Process, require_program};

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
    let file = |name| twinpath.file.beside(name).display().to_string();
    for key in ["host", "user"] {
        let options = ["-q", "-t", "ed25519", "-N", "", "-f", &file(key)];
        succeed(net.host.command(&keygen).args(options))?;
    }
    let (host_key, user_key) = (file("host"), file("user"));
    let settings = format!(
        "HostKey {host_key}\nAuthorizedKeysFile {user_key}.pub\nStrictModes no\nPidFile none\n\
         PasswordAuthentication no\nPermitUserRC no\nForceCommand echo $SSH_CONNECTION\n"
    );
    fs::write(file("sshd_config"), settings)?;
    let known = format!("* {}", fs::read_to_string(file("host.pub"))?);
    fs::write(file("known_hosts"), known)?;

    // It wants /run/sshd, and gets a /run of its own for that.
    let script = r#"mount -t tmpfs run /run && mkdir -m 755 /run/sshd && exec "$@""#;
    let mut sshd = net.host.command("unshare");
    sshd.args(["--mount", "sh", "-c", script, "sh"]);
    sshd.arg(server).args(["-D", "-f"]);
    let _sshd = Process::spawn(sshd.arg(file("sshd_config")))?;
    for address in HOST {
        let listens = || Ok(net.host.run(|| TcpStream::connect((address, 22)).is_ok()));
        eventually("sshd listens", listens)?;
        let mut login = net.client.command(&ssh);
        login.args(["-F", "none", "-i", &user_key, "-l", "root"]);
        login.args([
            "-oBatchMode=yes",
            "-oIdentityAgent=none",
            "-oConnectTimeout=60",
        ]);
        login.arg(format!("-oUserKnownHostsFile={}", file("known_hosts")));
        let said = succeed(login.args([address, "true"]))?;
        assert!(said.ends_with(&format!(" {address} 22\n")), "{said}");
    }
    let user = twinpath.status()?.engines.user.verdicts;
    assert_eq!(user.passed > 0, placement == "user");
    Ok(())
}
