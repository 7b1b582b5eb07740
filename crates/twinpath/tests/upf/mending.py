"""What the host lacks at the start, or loses later."""

import http.client

from cores import Open5gs
from life import POOLS, UE, UE_V6
from rig import CONFIG, N3, Upf, ip, log, same, udp, until
from sizes import static
from smf import Smf
from traffic import Bearer, Gnb, Server, datagram, wrap


def readiness():
    connection = http.client.HTTPConnection("127.0.0.1", 9464)
    connection.request("GET", "/readyz")
    response = connection.getresponse()
    return response.status, response.read().decode()


def the_device_and_its_routes_come_back():
    local = ["198.19.0.1", "2001:db8:8::1"]
    for address in local:
        ip("upf", f"address add {address} dev lo")
    until(lambda: f"local {local[1]}" in ip("upf", "-6 route show table local"))
    gnb, applications = Gnb(), [Server(address, "upf") for address in local]
    with Upf(f'n3 = "{N3}"\n{POOLS}local = {local!r}\n{static([UE, UE_V6], 1, gnb.address)}'):

        def routes():
            return sorted(ip("upf", "route show table all").splitlines())

        whole = routes()
        for harm, text in (
            ("link delete twinupf0", "was deleted"),
            ("link set twinupf0 down", "was set down"),
            ("route flush dev twinupf0", "has lost routes"),
            ("-6 route flush dev twinupf0", "has lost routes"),
            ("route flush type blackhole", "has lost routes"),
        ):
            print(harm)
            before = log().count(text)
            ip("upf", harm)
            until(lambda: log().count(text) > before and routes() == whole)
            for ue, application in zip((UE, UE_V6), applications):
                Bearer(ue, 1, gnb, 1, qfi=9).exchange(application)


def addresses_may_come_after_the_start():
    ip("upf", f"address delete {N3}/24 dev n3")
    upf = Upf(f'n3 = "{N3}"\nn4 = "{N3}"\n{POOLS}')
    CONFIG.write_text(CONFIG.read_text() + '[metrics]\nlisten = "127.0.0.1:9464"\n')
    gnb, server, snmp = Gnb(), Server(), udp("ran", "192.0.2.5", 161)
    with upf:
        for key in ("n3", "n4"):
            assert f"`{key}`: {N3} is not an address of this host" in log(), log()
        status, text = readiness()
        assert status == 503 and N3 in text, text
        ip("upf", f"address add {N3}/24 dev n3")
        until(lambda: readiness()[0] == 200)
        session = Open5gs(Smf("192.0.2.4", N3, "ran").associate(), UE)
        session.activate(gnb, 0x10)
        for _ in upf.placements():
            Bearer(UE, session.teid, gnb, 0x10, qfi=1).exchange(server)
            with upf.dropping(2):
                packet = datagram(UE, snmp.getsockname()[0], b"get", 161)
                gnb.send(wrap(session.teid, packet, qfi=1))
                Gnb("198.51.100.4", "dn").send(wrap(session.teid, packet, qfi=1))
            same(upf.status()["drops"].keys(), {"upf.forbidden_destination", "upf.wrong_interface"})
        ip("upf", f"address delete {N3}/24 dev n3")
        until(lambda: readiness()[0] == 503)
