"""examples/mobile-edge.toml, with a handset whose TCP is Linux's own."""

import pathlib
import socket

from scapy.layers.inet import IP, UDP, fragment

from life import UE
from moves import moving
from rig import CONFIG, PATIENCE, Upf, inside, same, udp, until, waiting
from sizes import attach_handset, static
from traffic import Gnb

EXAMPLE = pathlib.Path(__file__).parents[4] / "examples/mobile-edge.toml"
PUBLIC, SERVER = "198.51.100.1", "198.51.100.2"


class Edge(Upf):
    """`settings` is the pool's address."""

    def configure(self, settings):
        text = EXAMPLE.read_text().replace('"ran0"', '"n3"').replace('"wan0"', '"n6"')
        text = text.replace(f'["{PUBLIC}"]', f'["{settings}"]')
        sizes = '[dataplane]\nmax_sessions = 1000\nstate_dir = "state"\n'
        CONFIG.write_text(f'name = "{self.name}"\n{text}{sizes}{static(UE, 1, "192.0.2.2")}')


def connect():
    with inside("dn"):
        listener = socket.create_server((SERVER, 0))
    with inside("ue"):
        client = socket.create_connection(listener.getsockname(), PATIENCE)
    server, (address, _) = listener.accept()
    same(address, PUBLIC)
    server.settimeout(PATIENCE)
    return client, server


def exchange(client, server):
    data = bytes(range(250)) * 80
    for sender, receiver in ((client, server), (server, client)):
        sender.sendall(data)
        assert receiver.makefile("rb").read(len(data)) == data


def carries_tcp_in_both_engines_and_across_moves():
    gnb = Gnb()
    with Edge(PUBLIC) as edge:
        attach_handset(gnb, 1)
        connections = []
        for _ in edge.placements():
            connections.append(connect())
            exchange(*connections[-1])
        with moving(edge) as enough:
            while not enough():
                for connection in connections:
                    exchange(*connection)
        for placement in ("hybrid", "split"):
            edge.place(placement)
            edge.command("reload")
            for connection in connections:
                exchange(*connection)
        nat = edge.status()["nats"]["nat"]
        same((nat["sessions"], nat["hosts"]), (2, [{"address": UE, "mappings": 2}]))


def admits_only_replies_and_turns_a_hairpin():
    gnb = Gnb()
    routed = "198.51.101.1"
    with Edge(routed) as edge:
        attach_handset(gnb, 1)
        server, stranger = udp("dn", SERVER, 7), udp("dn", "198.51.100.3", 7)
        with inside("dn"):
            raw = socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_RAW)
        for _ in edge.placements():
            first, second = udp("ue", UE, 0), udp("ue", UE, 0)
            # Each is in fragments, and the tunnel's packets are too.
            first.sendto(b"x" * 4000, (SERVER, 7))
            data, public = server.recvfrom(65535)
            same((data, public[0]), (b"x" * 4000, routed))
            with edge.dropping(2):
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
