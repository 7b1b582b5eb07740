"""examples/private-5g, with an SMF, and a handset whose TCP is Linux's own."""

import contextlib
import pathlib
import shutil
import socket
import types

from scapy.layers.inet import IP, TCP, UDP, fragment

from cores import Open5gs
from filters import RULES, SHUT_PORT, be_strict, nft, refused, relay
from life import UE
from moves import moving
from rig import CONFIG, N3, PATIENCE, Upf, inside, ip, same, udp, until, waiting
from sizes import attach_handset
from smf import Smf
from traffic import Gnb, datagram, wrap

EXAMPLE = pathlib.Path(__file__).parents[4] / "examples/private-5g"
PUBLIC, SERVER, APPLICATION = "198.51.100.1", "198.51.100.2", "198.19.0.1"
# The namespace "ims" stands for the LAN.
LAN, DESK = "ims", "203.0.113.2"


class Site(Upf):
    """`settings` is the address of NAT's pool."""

    def configure(self, settings):
        for old, new in (("n3", "ran0"), ("n6", "wan0"), ("n6b", "lan0")):
            rename(old, new)
        ip("upf", f"address add {APPLICATION} dev lo")
        shutil.copy(EXAMPLE / "subscribers.rules", ".")
        text = (EXAMPLE / "twinpath.toml").read_text().replace(f'["{PUBLIC}"]', f'["{settings}"]')
        head = f'name = "{self.name}"\n[dataplane]\nmax_sessions = 1000\nstate_dir = "state"\n'
        CONFIG.write_text(head + text)

    def __enter__(self):
        super().__enter__()
        gnb = Gnb()
        self.smf = Smf("127.0.0.4", "127.0.0.7", "upf").associate()
        session = Open5gs(self.smf, UE)
        session.activate(gnb, 0x10)
        attach_handset(gnb, session.teid, qfi=1)
        return self


def rename(old, new):
    """Linux 6.1 renames only what is down."""
    ip("upf", f"link set {old} down")
    ip("upf", f"link set {old} name {new} up")
    until(lambda: "state UP" in ip("upf", f"link show {new}"))


def connect(client_in="ue", server_in="dn", to=(SERVER, 0), seen_as=PUBLIC):
    with inside(server_in):
        listener = socket.create_server(to)
    with inside(client_in):
        client = socket.create_connection(listener.getsockname(), PATIENCE)
    server, (address, _) = listener.accept()
    same(address, seen_as)
    server.settimeout(PATIENCE)
    return client, server


def exchange(client, server):
    data = bytes(range(250)) * 80
    for sender, receiver in ((client, server), (server, client)):
        sender.sendall(data)
        assert receiver.makefile("rb").read(len(data)) == data


def reaches_what_its_readme_says():
    with Site(PUBLIC) as site:
        log = pathlib.Path("log").read_text()
        assert "warning:" not in log, log
        with inside("ue"):
            handset = socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_RAW)
        internet = udp("dn", SERVER, 7)
        for _ in site.placements():
            exchange(*connect("ue", "upf", (APPLICATION, 8080), UE))
            exchange(*connect("ue", LAN, (DESK, 0), UE))
            exchange(*connect(LAN, "ue", (UE, 0), DESK))
            exchange(*connect(LAN, "upf", (APPLICATION, 8080), DESK))
            exchange(*connect(LAN, "dn"))
            exchange(*connect("upf", "dn"))

            with dropping_by(site, "upf.forbidden_destination"):
                handset.sendto(bytes(IP(src=UE, dst="192.0.2.2") / TCP(dport=22)), ("192.0.2.2", 0))
            # Mail, the application's host, and another subscriber.
            forbidden = [(SERVER, 25), (APPLICATION, 22), ("198.18.0.3", 22)]
            for address, port in forbidden:
                with dropping_by(site, "subscribers.rule"):
                    handset.sendto(bytes(IP(src=UE, dst=address) / TCP(dport=port)), (address, 0))
            for address in (PUBLIC, APPLICATION, DESK, UE):
                with dropping_by(site, "wan.default"):
                    internet.sendto(b"unasked", (address, 22))


@contextlib.contextmanager
def dropping_by(site, reason):
    before = site.status()["drops"].get(reason, 0)
    yield
    until(lambda: site.status()["drops"].get(reason, 0) > before)


def carries_tcp_in_both_engines_and_across_moves():
    with Site(PUBLIC) as site:
        connections = []
        for _ in site.placements():
            connections.append(connect())
            exchange(*connections[-1])
        with moving(site) as enough:
            while not enough():
                for connection in connections:
                    exchange(*connection)
        for placement in ("hybrid", "split"):
            site.place(placement)
            site.command("reload")
            for connection in connections:
                exchange(*connection)
        nat = site.status()["nats"]["nat"]
        same((nat["sessions"], nat["hosts"]), (2, [{"address": UE, "mappings": 2, "sessions": 2}]))


def admits_only_replies_and_turns_a_hairpin():
    routed = "198.51.101.1"
    with Site(routed) as site:
        server, stranger = udp("dn", SERVER, 7), udp("dn", "198.51.100.3", 7)
        with inside("dn"):
            raw = socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_RAW)
        for _ in site.placements():
            first, second = udp("ue", UE, 0), udp("ue", UE, 0)
            # Each is in fragments, and the tunnel's packets are too.
            first.sendto(b"x" * 4000, (SERVER, 7))
            data, public = server.recvfrom(65535)
            same((data, public[0]), (b"x" * 4000, routed))
            with site.dropping(2):
                stranger.sendto(b"to the mapping", public)
                stranger.sendto(b"to the subscriber", first.getsockname())
            server.sendto(b"y" * 4000, public)
            same(first.recvfrom(65535), (b"y" * 4000, (SERVER, 7)))

            reply = IP(src=SERVER, dst=routed, id=public[1]) / UDP(sport=7, dport=public[1])
            for piece in reversed(fragment(reply / (b"z" * 4000), 1480)):
                raw.sendto(bytes(piece), (routed, 0))
            same(first.recvfrom(65535), (b"z" * 4000, (SERVER, 7)))

            second.sendto(b"round", public)
            [(data, source)] = until(lambda: waiting(first))
            same((data, source[0]), (b"round", routed))


def is_its_own_sgw_u():
    """As in a 4G core on one server. Each packet passes the UPF twice."""
    be_strict()
    with Site(PUBLIC) as site:
        smf, enb = site.smf, Gnb("192.0.2.3")
        ue, server = "198.18.0.3", udp("dn", SERVER, 7)
        relay(smf, 0x7001, (enb.address, 0x30))
        anchor = Open5gs(smf, ue)
        anchor.activate(types.SimpleNamespace(address=N3), 0x7001)
        relay(smf, 0x7000, (N3, anchor.teid))
        for _ in site.placements():
            for payload in (b"small", b"x" * 1452):
                enb.send(wrap(0x7000, datagram(ue, SERVER, payload, 7), qfi=1))
                data, public = server.recvfrom(65535)
                same((data, public[0]), (payload, PUBLIC))
                server.sendto(payload, public)
                enb.expect(0x30, 1, payload)
        assert "upf.to_slow_path" not in site.status()["events"]


def works_under_the_hosts_rules():
    be_strict()
    nft(RULES)
    with Site(PUBLIC) as site:
        handset, server = udp("ue", UE, 0), udp("dn", SERVER, 7)
        for _ in site.placements():
            exchange(*connect())
            exchange(*connect("ue", "upf", (APPLICATION, 8080), UE))
            handset.sendto(b"x" * 4000, (SERVER, 7))
            data, public = server.recvfrom(65535)
            same((data, public[0]), (b"x" * 4000, PUBLIC))
            server.sendto(b"y" * 4000, public)
            same(handset.recvfrom(65535), (b"y" * 4000, (SERVER, 7)))
            before = refused()
            handset.sendto(b"refused", (SERVER, SHUT_PORT))
            until(lambda: refused() > before)
            with dropping_by(site, "subscribers.rule"):
                handset.sendto(b"the firewall's", (APPLICATION, 22))
        assert site.status()["events"]["egress.slow_host_filter"] > 0
