#!/usr/bin/env python3
"""Usage: boot.py PROGRAM [6.1|latest]

Boots a guest with systemd and the package of PROGRAM, and shuts it down, while packets arrive from
before its kernel runs until its power is off. None that the firewall forbids may be answered or
forwarded. The guest has three NICs, whose cables end in sockets of this script:

    eth0   is there from the beginning
    eth1   leads to where packets are forwarded
    eth2   gets its driver only after the network is up
"""

import collections
import ipaddress
import pathlib
import socket
import struct
import subprocess
import sys
import tempfile
import time

HERE = pathlib.Path(__file__).resolve().parent
CHECKOUT = HERE.parents[3]
DEVICES = ["virtio-net-pci", "virtio-net-pci", "e1000"]
ENTRANCES = [0, 2]
ALLOWED, FORBIDDEN = 7, 9
ICMP, UDP = 1, 17


def mac(nic, end):
    return bytes([2, 0, 0, 0, nic, end])


def address(nic, end):
    return ipaddress.ip_address(f"198.18.{nic}.{end}").packed


def datagram(nic, destination, port):
    """A frame for a NIC of the guest, which is end 1 of each cable."""
    header = struct.pack("!BBHIBB", 0x45, 0, 46, 0, 64, UDP)
    addresses = address(nic, 2) + destination
    checksum = -int.from_bytes(header + addresses, "big") % 0xFFFF
    udp = struct.pack("!HHHH18x", 1000 + nic, port, 26, 0)
    ethernet = mac(nic, 1) + mac(nic, 2) + b"\x08\x00"
    return ethernet + header + checksum.to_bytes(2, "big") + addresses + udp


def fate(frame):
    """For a frame from the guest that one of our datagrams caused: what, at which NIC and port."""
    if frame[12:14] != b"\x08\x00":
        return None
    what, packet = "forwarded", frame[14:]
    if packet[9] == ICMP and packet[20:22] == b"\x03\x03":
        what, packet = "answered", packet[28:]
    source, port = struct.unpack("!HH", packet[20:24])
    return (what, source - 1000, port) if packet[9] == UDP else None


def boot(folder, archive, kernel):
    """Gives the guest's output, and how many packets met each fate."""
    cables, command = [], [CHECKOUT / "scripts/guest", "-b"]
    for nic, device in enumerate(DEVICES):
        cable = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        cable.bind(f"{folder}/ours{nic}")
        cable.setblocking(False)
        cables.append(cable)
        ends = f"local.type=unix,local.path={folder}/its{nic}"
        ends += f",remote.type=unix,remote.path={folder}/ours{nic}"
        command += ["-q-netdev", f"-qdgram,id=n{nic},{ends}"]
        command += ["-q-device", f"-q{device},netdev=n{nic},mac={mac(nic, 1).hex(':')},romfile="]
    frames = [
        (nic, datagram(nic, destination, port))
        for nic in ENTRANCES
        for destination in (address(nic, 1), address(1, 2))
        for port in (FORBIDDEN, ALLOWED)
    ]
    fates = collections.Counter()
    with open(f"{folder}/output", "w+") as output:
        guest = subprocess.Popen([*command, kernel, HERE / "boot.sh", archive], stdout=output)
        while guest.poll() is None:
            time.sleep(0.02)
            for nic, frame in frames:
                try:
                    cables[nic].sendto(frame, f"{folder}/its{nic}")
                except (BlockingIOError, ConnectionRefusedError, FileNotFoundError):
                    pass  # The NIC is down, or QEMU is yet to come or has gone.
            for cable in cables:
                try:
                    while True:
                        fates[fate(cable.recv(2048))] += 1
                except BlockingIOError:
                    pass
        output.seek(0)
        said = output.read()
    print(said)
    assert guest.returncode == 0, f"the guest failed with {guest.returncode}"
    return said, fates


def main(program, kernel="latest"):
    with tempfile.TemporaryDirectory() as folder:
        build = [CHECKOUT / "packaging/build-deb", program, folder]
        package = subprocess.check_output(build, text=True).strip()
        with open(f"{folder}/package.tar", "wb") as archive:
            subprocess.run(["dpkg-deb", "--fsys-tarfile", package], stdout=archive, check=True)
        said, fates = boot(folder, archive.name, kernel)
    for what in "answered", "forwarded":
        for nic in ENTRANCES:
            allowed, forbidden = fates[what, nic, ALLOWED], fates[what, nic, FORBIDDEN]
            print(f"eth{nic}: {what} {allowed} allowed packets, and {forbidden} forbidden ones")
            assert allowed > 0 and forbidden == 0
    for line in "eth2 is missing", "eth2 is there, and has its chain", "chains after the stop: 2":
        assert line in said, f"the guest did not say {line!r}"
    assert "ordering cycle" not in said
    print("ok")


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    main(*sys.argv[1:])
