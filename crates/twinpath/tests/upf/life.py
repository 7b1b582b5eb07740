"""Sessions from their establishment to their deletion."""

from scapy.contrib import gtp, pfcp as p
from scapy.layers.inet6 import ICMPv6ND_RA, ICMPv6ND_RS, IPv6

from cores import Free5gc, Open5gs
from rig import N3, Upf, same, until
from smf import Smf, one, usage
from traffic import ERROR_INDICATION, Bearer, Gnb, Server, datagram, inner, qfi_of, wrap

POOLS = 'ue_pools = ["198.18.0.0/16", "2001:db8:100::/48"]\n'
SETTINGS = f'n4 = "{N3}"\nn3 = "{N3}"\n{POOLS}'
UE, UE_V6 = "198.18.0.2", "2001:db8:100:2::2"
VOICE = "permit out 17 from 198.51.100.2 41000-41010 to assigned"


def buffered(upf):
    return upf.status()["upf"]["buffered_packets"]


def sleep_and_wake(upf, session, bearer, server):
    """Returns the bytes that were delivered."""
    payloads = [b"held %d" % n for n in range(21)]
    session.idle()
    for payload in payloads[:-1]:
        server.send(bearer.ue, payload)
    session.expect_paging(session.paged_pdr)
    until(lambda: buffered(upf) == 20)
    session.smf.expect_no_report()
    bearer.gnb.expect_nothing()
    bearer.gnb_teid += 1
    session.activate(bearer.gnb, bearer.gnb_teid)
    server.send(bearer.ue, payloads[-1])
    return sum(bearer.expect(payload) for payload in payloads)


def hand_over(session, bearer, target):
    """Of a session that also has flow 2."""
    source, old_teid = bearer.gnb, bearer.gnb_teid
    bearer.gnb, bearer.gnb_teid = target, old_teid + 0x100
    session.activate(target, bearer.gnb_teid, handover=True)
    for qfi in (2, bearer.qfi):
        source.expect_end_marker(old_teid, qfi)


def expect_gone(upf, bearer, server):
    with upf.dropping(1):
        server.send(bearer.ue, b"too late")
    bearer.gnb.expect_nothing()
    same(upf.status()["upf"]["sessions"], 0)


def solicit_router(session, bearer, smf_tunnels):
    link_local = "fe80::2"
    solicitation = IPv6(src=link_local, dst="ff02::2") / ICMPv6ND_RS()
    bearer.gnb.send(wrap(bearer.teid, solicitation, qfi=1))
    message = smf_tunnels.receive()
    same((message.teid, qfi_of(message)), (session.SMF_TEID, None))
    same(bytes(inner(message)), bytes(solicitation))

    advertisement = IPv6(src="fe80::1", dst=link_local) / ICMPv6ND_RA()
    smf_tunnels.send(wrap(session.chosen[3].TEID, advertisement))
    message = bearer.gnb.receive()
    same((message.teid, qfi_of(message)), (bearer.gnb_teid, 1))
    same(bytes(inner(message)), bytes(advertisement))


def of_an_open5gs_session():
    """With the SMF on the same host, at the addresses that Open5GS comes with."""
    source, target, smf_tunnels = Gnb(), Gnb("192.0.2.3"), Gnb("127.0.0.4", "upf")
    server, server_v6, voice = Server(), Server("2001:db8:6::2"), Server(port=41005)
    with Upf(f'n4 = "127.0.0.7"\nn3 = "{N3}"\n{POOLS}') as upf:
        smf = Smf("127.0.0.4", "127.0.0.7", "upf").associate()
        for _ in upf.placements():
            session = Open5gs(smf, UE, UE_V6, threshold=10_000)
            same((session.chosen[2].ipv4, session.chosen[4].TEID), (N3, session.teid))
            session.activate(source, 0x10)
            bearer = Bearer(UE, session.teid, source, 0x10, qfi=1)
            down = bearer.exchange(server)

            solicit_router(session, bearer, smf_tunnels)
            down += Bearer("2001:db8:100:2::99", session.teid, source, 0x10, 1).exchange(server_v6)

            session.add_flow(VOICE, qfi=2)
            same(session.chosen[6].TEID, session.teid)
            session.activate(source, 0x10)
            voice_down = Bearer(UE, session.teid, source, 0x10, qfi=2).exchange(voice)
            down += bearer.exchange(server)

            for _ in range(2):
                down += sleep_and_wake(upf, session, bearer, server)
            hand_over(session, bearer, target)
            while down < 10_000:
                down += bearer.exchange(server, b"x" * 1000)
            same(usage(session.report()), [(1, {"VOLTH"}, (0, down), None)])
            source.expect_nothing()

            down = bearer.exchange(server)
            same([report.bytes for report in session.delete()], [(0, down), (0, voice_down)])
            expect_gone(upf, bearer, server)


def of_a_free5gc_session():
    source, target, server, voice = Gnb(), Gnb("192.0.2.3"), Server(), Server(port=41005)
    with Upf(SETTINGS) as upf:
        smf = Smf("192.0.2.4", N3, "ran").associate()
        for _ in upf.placements():
            session = Free5gc(smf, UE)
            bearer = Bearer(UE, session.teid, source, 0x10, qfi=9)
            server.send(UE, b"early")
            until(lambda: buffered(upf) == 1)
            session.activate(source, 0x10)
            early, size = bearer.expect(b"early"), bearer.exchange(server)
            same(session.query(2)[2:], ((size, size + early), (1, 2)))

            session.add_flow(VOICE, qfi=2)
            Bearer(UE, session.teid, source, 0x10, qfi=2).exchange(voice)
            hand_over(session, bearer, target)
            bearer.exchange(server)
            source.expect_nothing()
            # SNDEM is still set, and the tunnel stays: no end marker is due.
            session.idle()
            server.send(UE, b"wake up")
            session.expect_paging(session.paged_pdr)
            session.activate(target, bearer.gnb_teid)
            late = bearer.expect(b"wake up")

            before_qos, after_qos = session.delete()
            same(before_qos[2:], ((3 * size, 3 * size + early + late), (3, 5)))
            same(after_qos[2:], ((2 * size, 2 * size + late), (2, 3)))
            expect_gone(upf, bearer, server)

        session = Free5gc(smf, UE, period=1)
        same([report[:2] for report in usage(session.report())], [(1, {"PERIO"}), (2, {"PERIO"})])


def echoes_and_error_indications():
    gnb, server = Gnb(), Server()
    with Upf(SETTINGS) as upf:
        smf = Smf("192.0.2.4", N3, "ran").associate()
        for _ in upf.placements():
            gnb.send(gtp.GTP_U_Header(gtp_type=1, S=1, seq=77))
            echo = gnb.receive()
            same((echo.gtp_type, echo.seq, bytes(echo.payload)), (2, 77, b"\x0e\0"))

            session = Free5gc(smf, UE)
            session.activate(gnb, 0x10)
            address = gtp.IE_GSNAddress(length=4, ipv4_address=gnb.address)
            indication = gtp.GTPErrorIndication(IE_list=[gtp.IE_TEIDI(TEIDI=0x10), address])
            gnb.send(gtp.GTP_U_Header(gtp_type=ERROR_INDICATION, S=1) / indication)
            remote = one(one(session.report(), p.IE_ErrorIndicationReport), p.IE_FTEID)
            same((remote.TEID, remote.ipv4), (0x10, gnb.address))
            session.delete()

    # With no SMF that could be about to restore its sessions, none is held back.
    with Upf(f'n3 = "{N3}"') as upf:
        for _ in upf.placements():
            gnb.send(wrap(0xBAD, datagram(UE, server.address, b"lost")))
            message = gnb.receive()
            same((message.gtp_type, message.teid), (ERROR_INDICATION, 0))
            teid, address = message[gtp.GTPErrorIndication].IE_list
            same((teid.TEIDI, address.ipv4_address), (0xBAD, N3))
        server.expect_nothing()
