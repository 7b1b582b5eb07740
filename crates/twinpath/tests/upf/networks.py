"""Where N3 and the data networks are."""

from scapy.layers.inet import ICMP

from cores import Open5gs
from life import SETTINGS, UE, UE_V6
from rig import N3, Upf, ip, same, until
from sizes import static
from smf import Smf
from traffic import Bearer, Gnb, Server, datagram, wrap


def n3_and_n6_share_an_interface():
    """And the gNBs are told another address, as behind a NAT."""
    gnb, servers = Gnb(), [Server("192.0.2.5", "ran"), Server("2001:db8:3::5", "ran")]
    settings = f'{SETTINGS}n3_advertise = "203.0.113.77"\nreachable = "192.0.2.5"'
    with Upf(settings, interfaces=["n3"]) as upf:
        session = Open5gs(Smf("192.0.2.4", N3, "ran").associate(), UE, UE_V6)
        same(session.chosen[2].ipv4, "203.0.113.77")
        session.activate(gnb, 0x10)
        for _ in upf.placements():
            for ue, server in list(zip((UE, UE_V6), servers)) * 3:
                Bearer(ue, session.teid, gnb, 0x10, qfi=1).exchange(server)


def two_networks_keep_apart():
    """Both have a server at one address, and the host's routes know only the first."""
    shared = "198.51.100.2"
    ip("ims", f"address add {shared}/32 dev lo")
    gnb, internet, ims = Gnb(), Server(shared), Server(shared, "ims")
    network = """
        [[upf.network]]
        name = "ims"
        ue_pools = ["198.19.0.0/16"]
        interface = "n6b"
        gateway = "203.0.113.2"
    """
    with Upf(SETTINGS + network, ["n3", "n6", "n6b"]) as upf:
        smf = Smf("192.0.2.4", N3, "ran").associate()
        bearers = []
        for teid, (ue, dnn) in enumerate([(UE, "internet"), ("198.19.0.2", "ims")], 1):
            session = Open5gs(smf, ue, dnn=dnn)
            session.activate(gnb, teid)
            bearers.append(Bearer(ue, session.teid, gnb, teid, qfi=1))

        def keep_apart():
            # Nothing but the instance itself has it resolved again.
            ip("upf", "neighbour flush dev n6b")
            until(lambda: "lladdr" in ip("upf", "neighbour show 203.0.113.2"))
            for payload in (b"first", b"second", b"x" * 1472):
                for bearer, server in zip(bearers, (internet, ims)):
                    bearer.exchange(server, payload)
            with upf.dropping(3):
                gnb.send(wrap(bearers[0].teid, datagram(UE, bearers[1].ue, b"astray"), qfi=1))
                internet.send(bearers[1].ue, b"astray")
                ims.send(bearers[0].ue, b"astray")
            for end in (gnb, internet, ims):
                end.expect_nothing()

        for _ in upf.placements():
            keep_apart()
        with upf.under_a_policy_rule():
            for _ in upf.placements():
                keep_apart()


def what_is_too_big_for_a_gateway_is_fragmented_or_answered():
    ip("upf", "link set n6b mtu 1300")
    gnb, server, ue = Gnb(), Server("203.0.113.3", "ims"), "198.19.0.2"
    network = """
        [[upf.network]]
        name = "ims"
        ue_pools = ["198.19.0.0/16"]
        gateway = "203.0.113.2"
    """
    with Upf(f'n3 = "{N3}"\n{network}\n{static(ue, 1, gnb.address)}', ["n3", "n6b"]) as upf:
        packet = datagram(ue, server.address, b"x" * 1300)
        for _ in upf.placements():
            packet.flags = 0
            gnb.send(wrap(1, packet))
            server.expect(ue, b"x" * 1300)
            packet.flags = "DF"
            gnb.send(wrap(1, packet))
            error = gnb.receive()[ICMP]
            same((error.type, error.code, error.nexthopmtu), (3, 4, 1300))
