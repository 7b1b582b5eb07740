"""The two ends of a subscriber's traffic: a gNB, and a server in a data network."""

from scapy.contrib.gtp import GTP_U_Header, GTPPDUSessionContainer
from scapy.layers.inet import IP, UDP
from scapy.layers.inet6 import IPv6

from rig import N3, N3_V6, same, udp, waiting

ECHO_REQUEST, ERROR_INDICATION, END_MARKER, G_PDU = 1, 26, 254, 255
# No dissector claims these.
UE_PORT, SERVER_PORT = 40001, 40002


def datagram(source, destination, payload, port=SERVER_PORT):
    header = IPv6 if ":" in source else IP
    return header(src=source, dst=destination) / UDP(sport=UE_PORT, dport=port) / payload


def wrap(teid, packet, qfi=None):
    header = GTP_U_Header(gtp_type=G_PDU, teid=teid)
    if qfi is not None:
        header.E, header.next_ex = 1, 0x85
        header /= GTPPDUSessionContainer(type=1, QFI=qfi)
    return bytes(header / bytes(packet))


def inner(message):
    return message[IPv6 if IPv6 in message else IP]


def qfi_of(message):
    return message[GTPPDUSessionContainer].QFI if message.E else None


class Gnb:
    """The far end of tunnels."""

    def __init__(self, address="192.0.2.2", namespace="ran"):
        self.address = address
        self.socket = udp(namespace, address, 2152)
        self.upf = (N3_V6 if ":" in address else N3, 2152)

    def send(self, message):
        self.socket.sendto(bytes(message), self.upf)

    def receive(self):
        data, source = self.socket.recvfrom(65535)
        same(source[0], self.upf[0])
        message = GTP_U_Header(data)
        same(message.length, len(data) - 8)
        return self.receive() if message.gtp_type == ECHO_REQUEST else message

    def expect(self, teid, qfi, payload):
        message = self.receive()
        same((message.gtp_type, message.teid, qfi_of(message)), (G_PDU, teid, qfi))
        same(bytes(inner(message)[UDP].payload), payload)
        return inner(message)

    def expect_end_marker(self, teid, qfi):
        message = self.receive()
        same((message.gtp_type, message.teid, qfi_of(message)), (END_MARKER, teid, qfi))

    def expect_nothing(self):
        same([data for data, _ in waiting(self.socket) if data[1] != ECHO_REQUEST], [])


class Server:
    """An ordinary socket, so that Linux checks what it is sent."""

    def __init__(self, address="198.51.100.2", namespace="dn", port=SERVER_PORT):
        self.address, self.port = address, port
        self.socket = udp(namespace, address, port)

    def send(self, ue, payload):
        self.socket.sendto(payload, (ue, UE_PORT))

    def expect(self, ue, payload):
        data, source = self.socket.recvfrom(65535)
        same((source[0], data), (ue, payload))

    def expect_nothing(self):
        same(waiting(self.socket), [])


class Bearer:
    """One subscriber's way through the UPF."""

    def __init__(self, ue, teid, gnb, gnb_teid, qfi=None):
        self.ue, self.teid, self.gnb, self.gnb_teid, self.qfi = ue, teid, gnb, gnb_teid, qfi

    def send(self, server, payload):
        packet = datagram(self.ue, server.address, payload, server.port)
        self.gnb.send(wrap(self.teid, packet, self.qfi))
        return len(packet)

    def expect(self, payload):
        packet = self.gnb.expect(self.gnb_teid, self.qfi, payload)
        same(packet.dst, self.ue)
        return len(packet)

    def exchange(self, server, payload=b"there and back"):
        """Sends a packet each way, and returns its size."""
        size = self.send(server, payload)
        server.expect(self.ue, payload)
        server.send(self.ue, payload)
        same(self.expect(payload), size)
        return size
