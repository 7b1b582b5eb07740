"""The host's own rules hold for subscribers: nftables, IPsec and the reverse-path filter."""

import json
import pathlib
import socket
import struct
import subprocess
import threading
import time

from scapy.contrib import pfcp as p

from cores import ACCESS, CORE, Free5gc, Open5gs, far, pdr, towards, tunnel
from life import POOLS, SETTINGS, UE, UE_V6, sleep_and_wake, solicit_router
from restarts import Pinned
from rig import CONFIG, N3, PATIENCE, TWINPATH, Upf, inside, ip, log, same, tap, until, waiting
from sizes import attach_handset, static, transfer
from smf import Session, Smf
from traffic import SERVER_PORT, Bearer, Gnb, Server, datagram, wrap

IGNORING = '[dataplane]\nhost_filters = "ignore"'
SHUT_PORT = 7001
# Only subscribers may begin, and Linux can tell that only if it sees both directions unwrapped.
RULES = f"""
table inet host {{
    counter refused {{}}
    chain forward {{
        type filter hook forward priority 0; policy drop
        udp dport {SHUT_PORT} counter name refused drop
        ct state established,related accept
        iifname "twinupf*" accept
        counter name refused
    }}
}}
"""


def nft(script):
    subprocess.run(["nft", "-f", "-"], input=script, text=True, check=True)


def refused():
    listing = subprocess.check_output("nft -j list counter inet host refused", shell=True)
    return json.loads(listing)["nftables"][1]["counter"]["packets"]


def be_strict():
    pathlib.Path("/proc/sys/net/ipv4/conf/all/rp_filter").write_text("1")


def settled(upf, text, times=1):
    """Waits for a line of the log, and then for the control thread to finish what it tells of."""
    until(lambda: log().count(text) >= times)
    upf.status()


def in_fast_path(bearer, server):
    """Whether an exchange stays off the TUN device. It does not until the neighbours are known."""
    device = tap("upf", "twinupf0")
    bearer.exchange(server, b"which way?")
    return not any(b"which way?" in packet for packet, _ in waiting(device))


def explained(upf, teid):
    return json.loads(upf.command(f"explain --json --teid {teid} udp {UE} 198.51.100.2:7001"))


def relay(smf, teid, to):
    """A session of an SGW-U, in one direction."""
    own = p.IE_FTEID(V4=1, TEID=teid, ipv4=N3)
    onward = far(1, p.IE_ApplyAction(FORW=1), towards(CORE, tunnel(*to)))
    return Session(smf, [pdr(1, 1, 1, ACCESS, [own], [p.IE_OuterHeaderRemoval(header=0)]), onward])


def nftables_sees_subscribers_unwrapped():
    be_strict()
    gnb, anchor, smf_tunnels = Gnb(), Gnb("192.0.2.3"), Gnb("192.0.2.4")
    servers, stranger = [Server(), Server("2001:db8:6::2")], Server("198.51.100.3")
    shut = Server(port=SHUT_PORT)
    with Upf(SETTINGS) as upf:
        smf = Smf("192.0.2.4", N3, "ran").associate()
        session = Open5gs(smf, UE, UE_V6)
        session.activate(gnb, 0x10)
        bearers = [Bearer(ue, session.teid, gnb, 0x10, qfi=1) for ue in (UE, UE_V6)]
        until(lambda: in_fast_path(bearers[0], shut))
        nft(RULES)
        settled(upf, "the UPF's packets go through Linux")

        way = explained(upf, session.teid)
        same((way["outcome"], [it["kind"] for it in way["host_filters"]]), ("linux", ["netfilter"]))

        # This one is in no pool.
        metered = Free5gc(smf, "198.19.7.7")
        metered.activate(gnb, 0x20)
        stray = Bearer(metered.ue, metered.teid, gnb, 0x20, qfi=9)
        relay(smf, 0x7000, (anchor.address, 0x30))
        for _ in upf.placements():
            before = refused()
            bearers[0].send(shut, b"refused")
            stranger.send(UE, b"unasked")
            until(lambda: refused() == before + 2)
            for bearer, server in zip(bearers, servers):
                for payload in (b"small", b"x" * 1452):
                    bearer.exchange(server, payload)
            shut.expect_nothing()

            metered.query(2)
            size = stray.exchange(servers[0], b"x" * 1000)
            same(metered.query(2)[2:], ((size, size), (1, 1)))
            gnb.send(wrap(session.teid, datagram(UE, stray.ue, b"next door"), qfi=1))
            stray.expect(b"next door")
            gnb.send(wrap(0x7000, datagram("198.19.8.8", "198.51.100.2", b"relayed")))
            anchor.expect(0x30, None, b"relayed")

            sleep_and_wake(upf, session, bearers[0], servers[0])
            bearers[1].gnb_teid = bearers[0].gnb_teid
            solicit_router(session, bearers[0], smf_tunnels)
            with upf.dropping(2):
                Bearer("198.18.0.9", session.teid, gnb, 0, qfi=1).send(servers[0], b"forged")
                Gnb("198.51.100.4", "dn").send(wrap(session.teid, datagram(UE, UE, b""), qfi=1))
            gnb.expect_nothing()
        metered.delete()
        same(ip("upf", f"route show {metered.ue}"), "")

        CONFIG.write_text(CONFIG.read_text().replace("[dataplane]", IGNORING))
        upf.command("reload")
        until(lambda: in_fast_path(bearers[0], shut))
        CONFIG.write_text(CONFIG.read_text().replace(IGNORING, "[dataplane]"))
        upf.command("reload")
        assert not in_fast_path(bearers[0], servers[0])
        nft("delete table inet host")
        until(lambda: in_fast_path(bearers[0], shut))
        settled(upf, "the UPF's packets take the fast path again", 2)


def no_packet_is_lost_as_a_rule_comes_and_goes():
    """The second subscriber is in no pool."""
    gnb, server = Gnb(), Server()
    rule = "chain forward { type filter hook forward priority 0; tcp dport 25 drop; }"
    with Upf(SETTINGS) as upf:
        smf, bearers = Smf("192.0.2.4", N3, "ran").associate(), []
        for teid, ue in enumerate([UE, "198.19.7.7"], 1):
            session = Open5gs(smf, ue)
            session.activate(gnb, teid)
            bearers.append(Bearer(ue, session.teid, gnb, teid, qfi=1))

        def come_and_go(times):
            nft(f"table inet host {{ {rule}; }}")
            settled(upf, "the UPF's packets go through Linux", times)
            nft("delete table inet host")
            settled(upf, "take the fast path again", times)

        for times, _ in enumerate(upf.placements(), 1):
            until(lambda: in_fast_path(bearers[0], server))
            changer = threading.Thread(target=come_and_go, args=[times])
            changer.start()
            while changer.is_alive():
                for bearer in bearers:
                    bearer.exchange(server)
            same(log().count("take the fast path again"), times)
            assert in_fast_path(bearers[1], server)


def nothing_is_forwarded_while_forwarding_is_off():
    switch = pathlib.Path("/proc/sys/net/ipv4/ip_forward")
    gnb, server = Gnb(), Server()
    with Upf(SETTINGS) as upf:
        session = Open5gs(Smf("192.0.2.4", N3, "ran").associate(), UE, UE_V6)
        session.activate(gnb, 0x10)
        bearer = Bearer(UE, session.teid, gnb, 0x10, qfi=1)
        until(lambda: in_fast_path(bearer, server))
        switch.write_text("0")
        settled(upf, "the UPF's packets go through Linux")
        same([it["kind"] for it in explained(upf, session.teid)["host_filters"]], ["forwarding_off"])
        for _ in upf.placements():
            bearer.send(server, b"up")
            server.send(UE, b"down")
        until(lambda: upf.status()["events"]["egress.slow_host_filter"] >= 4)
        server.expect_nothing()
        gnb.expect_nothing()
        switch.write_text("1")
        settled(upf, "the UPF's packets take the fast path again")
        until(lambda: in_fast_path(bearer, server))


def the_uplink_follows_the_forwarding_of_the_n3_interface():
    def switch(key, value):
        pathlib.Path("/proc/sys/net/ipv4", key).write_text(str(value))

    switch("ip_forward", 0)
    switch("conf/n3/forwarding", 1)
    switch("conf/n6/forwarding", 1)
    gnb, server = Gnb(), Server()
    with Upf(f'n3 = "{N3}"\n{POOLS}{static(UE, 1, gnb.address)}') as upf:
        bearer = Bearer(UE, 1, gnb, 1, qfi=9)
        for _ in upf.placements():
            bearer.exchange(server, b"x" * 1452)
        switch("conf/n3/forwarding", 0)
        settled(upf, "the UPF's packets go through Linux")
        for _ in upf.placements():
            bearer.send(server, b"up")
            server.send(UE, b"down")
            bearer.expect(b"down")
            server.expect_nothing()
        switch("conf/n3/forwarding", 1)


def tunnels_meet_an_egress_chain():
    gnbs, server, ues = [Gnb(), Gnb("192.0.2.3")], Server(), [UE, "198.18.0.3"]
    sessions = static(ues[0], 1, gnbs[0].address) + static(ues[1], 2, gnbs[1].address)
    hook = 'type filter hook egress device "n3" priority 0'
    with Upf(f'n3 = "{N3}"\n{POOLS}{sessions}') as upf:
        until(lambda: in_fast_path(Bearer(UE, 1, gnbs[0], 1, qfi=9), server))
        nft(f"table netdev host {{ chain out {{ {hook}; ip daddr {gnbs[0].address} drop; }}; }}")
        settled(upf, "the UPF's packets go through Linux")
        for _ in upf.placements():
            server.send(UE, b"refused")
            Bearer(ues[1], 2, gnbs[1], 2, qfi=9).exchange(server)
            gnbs[0].expect_nothing()


def explain_names_a_rule_of_the_other_ip_version():
    gnb, server = Gnb(), Server()
    with Upf(f'n3 = "{N3}"\n{POOLS}{static(UE, 1, gnb.address)}') as upf:
        nft("table ip6 host { chain guard { type filter hook forward priority 0; counter; }; }")
        settled(upf, "the UPF's packets go through Linux")
        same([it["name"] for it in explained(upf, 1)["host_filters"]], ["nftables chain ip6 host guard"])
        Bearer(UE, 1, gnb, 1, qfi=9).exchange(server)


def tcp_passes_the_hosts_rules():
    """The firewall after `upf` would drop the tunnel, were it shown that."""
    be_strict()
    nft(RULES)
    gnb = Gnb()
    upf = Upf(f'n3 = "{N3}"\n{POOLS}clamp_mss_to_mtu = 1400\n{static([UE, UE_V6], 1, gnb.address)}')
    text = CONFIG.read_text().replace('["upf"]', '["upf", "firewall"]', 1)
    CONFIG.write_text(f'{text}[firewall]\nrules = ["drop udp"]\n')
    with upf:
        attach_handset(gnb, 1)
        for _ in upf.placements():
            for address in ("198.51.100.2", "2001:db8:6::2"):
                assert max(transfer(address)) <= 1360
            with upf.dropping(1):
                gnb.send(wrap(1, datagram(UE, "198.51.100.2", b"the firewall's")))


def conntrack_sees_the_end_of_a_connection_that_it_knows():
    def states():
        return subprocess.check_output("conntrack -L -p tcp".split(), text=True, stderr=subprocess.DEVNULL)

    nft("table inet own { chain input { type filter hook input priority 0; ct state new accept; }; }")
    gnb = Gnb()
    with Upf(f'n3 = "{N3}"\n{POOLS}{static([UE, UE_V6], 1, gnb.address)}') as upf:
        attach_handset(gnb, 1)
        with inside("dn"):
            listener = socket.create_server(("198.51.100.2", 0))
        for times, _ in enumerate(upf.placements(), 1):
            nft(RULES)
            settled(upf, "the UPF's packets go through Linux", times)
            with inside("ue"):
                clients = [socket.create_connection(listener.getsockname(), PATIENCE) for _ in range(2)]
            servers = [listener.accept()[0] for _ in clients]
            nft("delete table inet host")
            settled(upf, "take the fast path again", times)
            same(states().count("ESTABLISHED"), 2)
            transfer("198.51.100.2")
            clients[0].close()
            servers[1].setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            servers[1].close()
            until(lambda: "ESTABLISHED" not in states())


def a_gateway_gets_what_the_rules_allow():
    """Both networks have a server at one address, and the host's routes know only the first."""
    be_strict()
    nft(RULES)
    shared = "198.51.100.2"
    for address in (f"{shared}/32", "2001:db8:6::2/128"):
        ip("ims", f"address add {address} dev lo nodad")
    gnb, internet = Gnb(), Server(shared)
    servers = [Server(shared, "ims"), Server("2001:db8:6::2", "ims")]
    ues = ["198.19.0.2", "2001:db8:200:2::2"]
    network = """
        [[upf.network]]
        name = "ims"
        ue_pools = ["198.19.0.0/16", "2001:db8:200::/48"]
        interface = "n6b"
        gateway = ["203.0.113.2", "2001:db8:7::2"]
    """
    sessions = static(UE, 1, gnb.address) + static(ues, 2, gnb.address)
    with Upf(f'n3 = "{N3}"\n{POOLS}{network}\n{sessions}', ["n3", "n6", "n6b"]) as upf:
        bearers = [Bearer(ue, 2, gnb, 2, qfi=9) for ue in ues]
        for _ in upf.placements():
            Bearer(UE, 1, gnb, 1, qfi=9).exchange(internet)
            for bearer, server in zip(bearers, servers):
                bearer.exchange(server)
            before = refused()
            gnb.send(wrap(2, datagram(ues[0], shared, b"refused", SHUT_PORT)))
            until(lambda: refused() == before + 1)
            with upf.dropping(2):
                internet.send(ues[0], b"astray")
                servers[0].send(UE, b"astray")
        assert "policy routing" not in log()

        # With no way to its gateway, the uplink must not take the host's routes.
        ip("upf", "address delete 203.0.113.1/24 dev n6b")
        bearers[0].send(servers[0], b"astray")
        Bearer(UE, 1, gnb, 1, qfi=9).exchange(internet)
        ip("upf", "address add 203.0.113.1/24 dev n6b")
        until(lambda: "via 203.0.113.2" in ip("upf", "route show table all"))
        upf.status()
        bearers[0].exchange(servers[0])


def ignored_rules_stop_no_uplink_on_the_slow_path():
    """A tunnel's fragments go there. So does what is too big for a gateway."""
    be_strict()
    nft("table inet host { chain forward { type filter hook forward priority 0; policy drop; }; }")
    ip("upf", "link set n6b mtu 1300")
    ip("ims", "address add 198.51.100.2/32 dev lo")
    gnb, ims_ue = Gnb(), "198.19.0.2"
    servers = [Server(), Server("2001:db8:6::2"), Server("198.51.100.2", "ims")]
    network = """
        [[upf.network]]
        name = "ims"
        ue_pools = ["198.19.0.0/16"]
        gateway = "203.0.113.2"
    """
    sessions = static([UE, UE_V6], 1, gnb.address) + static(ims_ue, 2, gnb.address)
    upf = Upf(f'n3 = "{N3}"\n{POOLS}{network}\n{sessions}', ["n3", "n6", "n6b"])
    CONFIG.write_text(CONFIG.read_text().replace("[dataplane]", IGNORING))
    payload = bytes(range(242)) * 6

    def send_all():
        for ue, teid, server in zip((UE, UE_V6, ims_ue), (1, 1, 2), servers):
            packet = datagram(ue, server.address, payload)
            if teid == 2:
                packet.flags = 0
            gnb.send(wrap(teid, packet))
            yield ue, server

    with upf:
        for _ in upf.placements():
            for ue, server in send_all():
                server.expect(ue, payload)
            Bearer(UE, 1, gnb, 1, qfi=9).exchange(servers[0])
        CONFIG.write_text(CONFIG.read_text().replace(IGNORING, "[dataplane]"))
        upf.command("reload")
        for _, server in send_all():
            server.expect_nothing()


def nothing_that_ipsec_covers_passes_in_the_clear():
    """And all else passes, in spite of the rules that are to be ignored."""
    nft("table inet host { chain forward { type filter hook forward priority 0; policy drop; }; }")
    gnb, other_gnb = Gnb(), Gnb("192.0.2.3")
    server, other_server = Server(), Server("198.51.100.3")
    other = "198.18.0.3"
    sessions = static(UE, 1, gnb.address) + static(other, 2, other_gnb.address)
    upf = Upf(f'n3 = "{N3}"\n{POOLS}{sessions}')
    CONFIG.write_text(CONFIG.read_text().replace("[dataplane]", IGNORING))
    covered, clear = Bearer(UE, 1, gnb, 1, qfi=9), Bearer(other, 2, other_gnb, 2, qfi=9)

    def protect(ours, theirs, inward):
        template = "tmpl src 198.51.100.1 dst 198.51.100.5 proto esp mode tunnel"
        ip("upf", f"xfrm policy add src {theirs} dst {ours} dir {inward} {template}")
        ip("upf", f"xfrm policy add src {ours} dst {theirs} dir out {template}")

    with upf:
        protect("203.0.113.0/24", "203.0.114.0/24", "fwd")
        for number, policy in enumerate(
            [(N3, gnb.address, "in"), ("198.18.0.0/16", server.address, "fwd")], 1
        ):
            until(lambda: in_fast_path(covered, server))
            warnings = log().count("may cover the UPF's packets")
            protect(*policy)
            settled(upf, "may cover the UPF's packets", warnings + 1)
            same({it["kind"] for it in explained(upf, 1)["host_filters"]}, {"ipsec"})
            for _ in upf.placements():
                covered.send(server, b"in the clear")
                covered.send(server, b"in fragments" * 121)
                server.send(UE, b"in the clear")
                # These follow them through the one thread.
                clear.exchange(other_server)
                clear.exchange(other_server)
                server.expect_nothing()
                gnb.expect_nothing()
            ip("upf", "xfrm policy flush")
            settled(upf, "take the fast path again", number)


def a_policy_that_comes_back_at_once_holds():
    gnb, server = Gnb(), Server()
    upf = Upf(f'n3 = "{N3}"\n{POOLS}{static(UE, 1, gnb.address)}')
    template = "tmpl src 198.51.100.1 dst 198.51.100.5 proto esp mode tunnel"
    add = f"xfrm policy add src {N3} dst {gnb.address} dir out {template}"

    def send_and_count_warnings():
        server.send(UE, b"in the clear")
        return log().count("may cover the UPF's packets")

    with upf:
        until(lambda: in_fast_path(Bearer(UE, 1, gnb, 1, qfi=9), server))
        ip("upf", add)
        for number in range(1, 4):
            settled(upf, "may cover the UPF's packets", number)
            ip("upf", "xfrm policy flush")
            # It says so before it loads the programs that lack the policy.
            until(lambda: log().count("take the fast path again") == number)
            ip("upf", add)
            # For it to hear of that, should those be in place already.
            time.sleep(0.1)
            until(lambda: send_and_count_warnings() > number)
        gnb.expect_nothing()


def no_downlink_takes_the_default_route_while_no_process_runs():
    ip("upf", "route add default via 203.0.113.2")
    ip("upf", "-6 route add default via 2001:db8:7::2")
    nft(RULES.replace("policy drop", "policy accept"))
    gnb, servers, upstream = Gnb(), [Server(), Server("2001:db8:6::2")], Server("203.0.113.2", "ims")
    with Pinned(SETTINGS) as upf:
        smf = Smf("192.0.2.4", N3, "ran").associate()
        sessions = [Open5gs(smf, UE, UE_V6), Open5gs(smf, "198.19.7.7")]
        for session in sessions:
            session.activate(gnb, 0x10)
        ends = [(UE, 0, 0), (UE_V6, 0, 1), ("198.19.7.7", 1, 0)]
        ends = [(Bearer(ue, sessions[n].teid, gnb, 0x10, qfi=1), servers[m]) for ue, n, m in ends]
        upf.end()
        beyond = tap("ims", "ims0")
        for bearer, server in ends:
            server.send(bearer.ue, b"a subscriber's")
        servers[0].socket.sendto(b"another's", (upstream.address, SERVER_PORT))
        upstream.expect(servers[0].address, b"another's")
        upf.start()
        same([frame for frame, _ in waiting(beyond) if b"a subscriber's" in frame], [])
        for bearer, server in ends:
            bearer.exchange(server)
        upf.end()
        subprocess.check_call([TWINPATH, "detach", "-c", CONFIG])
        assert "blackhole" not in ip("upf", "route show table all")
        upf.start()
