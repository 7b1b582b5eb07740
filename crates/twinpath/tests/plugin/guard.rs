//! What a plugin translates never leaves as it came. No engine has a part in this: it is nftables.

use twinpath_lab::{Namespace, Signal, Veth, require_program, require_root};

use crate::fixture::*;
use crate::{built, live_config, start};

const HIDES: &str = "#include <twinpath/function.h>
#include <twinpath/rewrite.h>
tp_inline enum tp_verdict act(struct tp_ctx *ctx)
{
	struct tp_flow to = *tp_flow(ctx);

	if (to.protocol == TP_UDP) {
		to.src.word[0] = tp_be32(0xc6336401);
		tp_rewrite(ctx, &to);
	}
	return TP_NEXT;
}
TP_FUNCTION(.act = act);
";

const PASSES: &str = "#include <twinpath/function.h>
tp_inline enum tp_verdict act(struct tp_ctx *ctx)
{
	return TP_NEXT;
}
TP_FUNCTION(.act = act);
";

#[test]
fn a_new_device_is_held_shut_only_for_a_plugin_that_rewrites() -> Result<()> {
    require_root!();
    require_program!("clang");
    require_program!("nft");
    require_program!("ip");
    for (source, first_seen) in [(HIDES, "198.51.100.1"), (PASSES, "192.0.2.2")] {
        let (net, beyond) = (Network::new()?, Namespace::new()?);
        net.host.set_sysctl("net.ipv4.ip_forward", "1")?;
        let rules = "table inet host { chain forwarded { type filter hook forward priority 0; \
                     tcp dport 25 drop; }; }";
        succeed(net.host.command("nft").arg(rules))?;
        let mut twinpath = start(&net, &built(source), &live_config(&["f"], ""))?;

        twinpath.process.signal(Signal::SIGSTOP)?;
        let (near, far) = Veth::new().connect(&net.host, "new0", &beyond, "eth0")?;
        add_addresses(&near, SIDE, 1)?;
        add_addresses(&far, SIDE, 2)?;
        run(&beyond, "ip route add default via 198.19.0.1")?;
        run(&net.client, "ip route add 198.19.0.0/24 via 192.0.2.1")?;
        let server = beyond.run(|| std::net::UdpSocket::bind("0.0.0.0:53"))?;
        server.set_read_timeout(Some(PATIENCE))?;
        let client = net.udp("198.19.0.2:53")?;
        client.send(b"too early")?;
        if source == HIDES {
            let guard_has = |text| Ok(run(&net.host, "nft list ruleset")?.contains(text));
            eventually("the guard drops it", || guard_has("counter packets 1 "))?;
            twinpath.process.signal(Signal::SIGCONT)?;
            eventually("the device has the program", || guard_has("new0"))?;
            client.send(b"in time")?;
        }
        let (_, from) = server.recv_from(&mut [0; 64])?;
        assert_eq!(from.ip().to_string(), first_seen);
        twinpath.process.signal(Signal::SIGCONT)?;
    }
    Ok(())
}
