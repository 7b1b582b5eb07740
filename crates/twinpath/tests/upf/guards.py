"""What subscribers and strangers may not do."""

import contextlib

from scapy.contrib import pfcp as p

from cores import Open5gs
from life import POOLS, SETTINGS, UE, UE_V6, solicit_router
from rig import N3, N3_V6, Upf, ip, log, same, udp, until, waiting
from sizes import static
from smf import STAMP, Smf
from traffic import SERVER_PORT, Bearer, Gnb, Server, datagram, wrap


def forged_sources_are_dropped():
    gnb, server, server_v6 = Gnb(), Server(), Server("2001:db8:6::2")
    with Upf(SETTINGS) as upf:
        smf = Smf("192.0.2.4", N3, "ran").associate()
        # Its uplink PDR names no address.
        session = Open5gs(smf, UE, UE_V6)
        Open5gs(smf, "198.18.0.3", "2001:db8:100:3::2")
        session.activate(gnb, 0x10)
        for _ in upf.placements():
            for honest, forged, target in (
                (UE, "198.18.0.3", server),
                (UE, "203.0.113.2", server),
                (UE_V6, "2001:db8:100:3::2", server_v6),
            ):
                with upf.dropping(1):
                    Bearer(forged, session.teid, gnb, 0x10, qfi=1).send(target, b"forged")
                Bearer(honest, session.teid, gnb, 0x10, qfi=1).exchange(target)


def subscribers_reach_only_what_is_local():
    offered = ["203.0.113.1", "2001:db8:7::1"]
    hidden = [N3, N3_V6, "198.51.100.1", "2001:db8:6::1", "127.0.0.1", "198.51.100.255"]
    gnb, everywhere = Gnb(), udp("upf", "::", 40003)
    applications = [Server(address, "upf") for address in offered]
    other = "198.18.0.3"
    sessions = static([UE, UE_V6], 1, gnb.address) + static(other, 2, gnb.address)
    with Upf(f"{SETTINGS}local = {offered!r}\n{sessions}") as upf:

        def probe():
            # A packet of the second size comes in fragments, and so by the slow path.
            for payload in (b"let me in", b"x" * 1452):
                with upf.dropping(len(hidden)):
                    for address in hidden:
                        ue = UE_V6 if ":" in address else UE
                        gnb.send(wrap(1, datagram(ue, address, payload, 40003)))
                for ue, application in zip((UE, UE_V6), applications):
                    Bearer(ue, 1, gnb, 1, qfi=9).exchange(application, payload)
            same(waiting(everywhere), [])

        for _ in upf.placements():
            probe()
            gnb.send(wrap(1, datagram(UE, other, b"next door", SERVER_PORT)))
            Bearer(other, 2, gnb, 2, qfi=9).expect(b"next door")

        with upf.under_a_policy_rule():
            for _ in upf.placements():
                probe()


def only_listed_peers_speak_pfcp():
    with Upf(f'{SETTINGS}pfcp_peers = ["192.0.2.4", "198.51.100.0/24"]') as upf:
        listed, stranger = Smf("192.0.2.4", N3, "ran"), Smf("192.0.2.5", N3, "ran")
        # Its address is listed, but it speaks from the data network.
        outsider, outside_gnb = Smf("198.51.100.4", N3, "dn"), Gnb("198.51.100.4", "dn")
        for _ in upf.placements():
            with upf.dropping(3):
                for smf in (stranger, outsider):
                    smf.send(p.PFCPAssociationSetupRequest, [smf.node_id, STAMP])
                outside_gnb.send(wrap(1, datagram(UE, "198.51.100.2", b"from outside")))
            listed.associate()
            same(waiting(stranger.socket) + waiting(outsider.socket), [])
            same([smf["address"] for smf in upf.status()["upf"]["smfs"]], ["192.0.2.4:8805"])


def a_data_network_has_no_smf_unless_it_is_listed():
    n4 = "198.19.0.4"
    ip("upf", f"address add {n4} dev lo")
    # The third link has no chain.
    outsiders = [Smf("198.51.100.4", n4, "dn"), Smf("203.0.113.4", n4, "ims")]
    ip("dn", "address add 192.0.2.5/32 dev lo")
    impostor = Smf("192.0.2.5", n4, "dn")
    gnb, smf_tunnels = Gnb(), Gnb("198.51.100.4", "dn")
    settings = f'n4 = "{n4}"\nn3 = "{N3}"\n{POOLS}'

    def refusals():
        status = upf.status()
        by_socket = status["upf"]["counts"].get("pfcp.wrong_interface", 0)
        return status["drops"].get("upf.wrong_interface", 0) + by_socket

    def expect_refused(smfs):
        before = refusals()
        for smf in smfs:
            smf.send(p.PFCPAssociationSetupRequest, [smf.node_id, STAMP])
        until(lambda: refusals() == before + len(smfs))

    with Upf(settings) as upf:
        for _ in upf.placements():
            expect_refused([*outsiders, impostor])
        same(upf.status()["upf"]["smfs"], [])
        assert "list it in `pfcp_peers`" in log()
        Smf("192.0.2.4", n4, "ran").associate()
        Smf("127.0.0.4", n4, "upf").associate()

        upf.configure(f'{settings}pfcp_peers = ["198.51.100.4", "192.0.2.5"]')
        upf.command("reload")
        session = Open5gs(outsiders[0].associate(), UE, UE_V6)
        session.activate(gnb, 0x10)
        bearer = Bearer(UE, session.teid, gnb, 0x10, qfi=1)
        for _ in upf.placements():
            expect_refused([impostor])
            solicit_router(session, bearer, smf_tunnels)
            with upf.dropping(2):
                forged = datagram(UE, "198.51.100.2", b"from outside")
                smf_tunnels.send(wrap(session.teid, forged, qfi=1))
                Gnb("198.51.100.5", "dn").send(wrap(session.chosen[3].TEID, forged))


def subscribers_reach_no_base_station_and_no_smf():
    """The SMF is on the data network. One base station is behind a router, and has no session."""
    ip("ran", "address add 198.19.3.2/32 dev lo")
    ip("upf", "route add 198.19.3.0/24 via 192.0.2.3")
    gnb, internet = Gnb(), Server()
    closed = [gnb.address, "192.0.2.5", "198.19.3.2", "2001:db8:3::2"]
    closed = [Server(address, "ran") for address in closed] + [Server("198.51.100.4")]
    settings = f'n4 = "198.19.0.4"\nn3 = "{N3}"\npfcp_peers = "198.51.100.4"\n{POOLS}'
    ip("upf", "address add 198.19.0.4 dev lo")
    with Upf(settings) as upf:
        session = Open5gs(Smf("198.51.100.4", "198.19.0.4", "dn").associate(), UE, UE_V6)
        session.activate(gnb, 0x10)

        def bearer(server):
            return Bearer(UE_V6 if ":" in server.address else UE, session.teid, gnb, 0x10, qfi=1)

        def probe(closed, reachable):
            for _ in upf.placements():
                # A packet of the second size comes in fragments, and so by the slow path.
                for payload in (b"get", b"x" * 1452):
                    with upf.dropping(len(closed) + 1):
                        for server in closed:
                            bearer(server).send(server, payload)
                        gnb.send(wrap(session.teid, datagram(UE, "198.51.100.4", payload, 8805), 1))
                    for server in reachable:
                        bearer(server).exchange(server, payload)
            for server in closed:
                server.expect_nothing()

        probe(closed, [internet])
        upf.configure(f'{settings}reachable = ["198.51.100.4", "192.0.2.4/30"]')
        upf.command("reload")
        probe([closed[0], *closed[2:4]], [internet, closed[1], closed[4]])


def no_session_takes_an_address_of_the_host():
    with Upf(SETTINGS) as upf:
        smf = Smf("192.0.2.4", N3, "ran").associate()
        for addresses in (["198.51.100.1"], [UE, "2001:db8:6::99"]):
            with contextlib.suppress(AssertionError):
                Open5gs(smf, *addresses)
            same(upf.sessions()["total"], 0)
            assert "this host's" in str(upf.status()["upf"]["last_refusal"])
        # Merely being outside the pools is no fault.
        Open5gs(smf, "198.19.7.7")
        same(upf.sessions()["total"], 1)
