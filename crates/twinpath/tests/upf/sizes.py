"""Packets as large as their links allow, which a tunnel makes too large."""

import concurrent.futures
import fcntl
import os
import random
import select
import socket
import struct
import subprocess
import threading

from rig import N3, N3_V6, PATIENCE, Upf, family, inside, ip, same
from life import POOLS, UE, UE_V6
from traffic import G_PDU, Bearer, Gnb, Server, wrap

TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x400454CA, 1, 0x1000


def static(ue, teid, peer):
    return f'[[upf.session]]\nue = {ue!r}\nteid = {teid}\npeer = "{peer}"\nqfi = 9\n'


def full_packets_pass_both_ways():
    gnbs = [Gnb(), Gnb("2001:db8:3::2")]
    servers = [Server(), Server("2001:db8:6::2")]
    ues = [[UE, UE_V6], ["198.18.0.3", "2001:db8:100:3::2"]]
    sessions = (static(ues[n], n + 1, gnb.address) for n, gnb in enumerate(gnbs))
    with Upf(f'n3 = ["{N3}", "{N3_V6}"]\n{POOLS}{"".join(sessions)}') as upf:
        for _ in upf.placements():
            for teid, (gnb, addresses) in enumerate(zip(gnbs, ues), 1):
                for ue, server, headers in zip(addresses, servers, (28, 48)):
                    bearer = Bearer(ue, teid, gnb, teid, qfi=9)
                    # Either side of what just fits a tunnel of each family.
                    for size in (1436, 1437, 1456, 1457, 1500):
                        print(f"{size} bytes of {ue} through {gnb.address}")
                        same(bearer.exchange(server, b"x" * (size - headers)), size)


def attach_handset(gnb, teid, qfi=9):
    """Gives the namespace "ue" a device whose packets go through the tunnel."""
    with inside("ue"):
        device = os.open("/dev/net/tun", os.O_RDWR)
        fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH22x", b"ue0", IFF_TUN | IFF_NO_PI))
    ip("ue", "link set ue0 up")
    for address in (UE, UE_V6):
        ip("ue", f"address add {address} dev ue0")
    for version in ("-4", "-6"):
        ip("ue", f"{version} route add default dev ue0")
    header = wrap(teid, b"", qfi)

    def relay():
        while True:
            for ready in select.select([device, gnb.socket], [], [])[0]:
                if ready == device:
                    packet = os.read(device, 2000)
                    gnb.send(header[:2] + struct.pack("!H", len(packet) + 8) + header[4:] + packet)
                elif (message := gnb.socket.recv(2000))[1] == G_PDU:
                    os.write(device, message[len(header) :])

    threading.Thread(target=relay, daemon=True).start()


def transfer(address, server_in="dn", client_in="ue"):
    """Sends data each way between Linux's own TCPs. Returns the MSS that each end settled on."""
    data = random.Random(1).randbytes(300_000)
    with inside(server_in):
        listener = socket.create_server((address, 0), family=family(address))
    with inside(client_in):
        client = socket.create_connection(listener.getsockname()[:2], PATIENCE)
    server, _ = listener.accept()
    server.settimeout(PATIENCE)
    for sender, receiver in ((client, server), (server, client)):
        with concurrent.futures.ThreadPoolExecutor() as pool:
            pool.submit(sender.sendall, data)
            assert receiver.makefile("rb").read(len(data)) == data
    return [end.getsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG) for end in (client, server)]


def tcp_flows_with_a_clamped_mss():
    gnb = Gnb()
    session = static([UE, UE_V6], 1, gnb.address)
    # Segments then have no options, and the MSS reads as it was offered.
    with inside("ue"), open("/proc/sys/net/ipv4/tcp_timestamps", "w") as setting:
        setting.write("0")
    with Upf(f'n3 = "{N3}"\n{POOLS}{session}') as upf:
        attach_handset(gnb, 1)
        for clamp, mss, mss_v6 in (("", 1460, 1440), ("clamp_mss_to_mtu = 1400\n", 1360, 1340)):
            upf.configure(f'n3 = "{N3}"\n{clamp}{POOLS}{session}')
            upf.command("reload")
            for _ in upf.placements():
                same(transfer("198.51.100.2"), [mss] * 2)
                same(transfer("2001:db8:6::2"), [mss_v6] * 2)


def senders_may_leave_checksums_to_the_nic():
    """As on a new veth. What goes to Linux must not be summed where the checksum used to be."""
    for namespace, interface in (("ran", "ran0"), ("dn", "dn0")):
        with inside(namespace):
            subprocess.run(["ethtool", "-K", interface, "tx", "on"], check=True, capture_output=True)
    gnb = Gnb()
    with Upf(f'n3 = "{N3}"\n{POOLS}{static([UE, UE_V6], 1, gnb.address)}') as upf:
        attach_handset(gnb, 1)
        for _ in upf.placements():
            # The uplink too goes by way of Linux, until the server is resolved.
            ip("upf", "neighbour flush dev n6")
            transfer("198.51.100.2")
            transfer("2001:db8:6::2")
