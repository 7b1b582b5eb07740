"""What subscribers and strangers may not do."""

import contextlib

from scapy.contrib import pfcp as p

from cores import Open5gs
from life import SETTINGS, UE, UE_V6
from rig import N3, N3_V6, Upf, same, udp, waiting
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
