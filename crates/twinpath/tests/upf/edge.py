"""Subscribers and the applications on the UPF's own server."""

import socket
import subprocess

from life import POOLS, UE, UE_V6
from rig import N3, PATIENCE, Upf, family, inside, ip, same, until
from sizes import attach_handset, static, transfer
from traffic import Gnb

LOCAL = ["198.19.0.1", "2001:db8:8::1"]
# The namespace "ims" stands for a container: no chain runs on its link.
CONTAINER = ["203.0.113.2", "2001:db8:7::2"]


def handset_and_settings():
    for address in LOCAL:
        ip("upf", f"address add {address} dev lo")
    gnb = Gnb()
    attach_handset(gnb, 1)
    return f'n3 = "{N3}"\n{POOLS}local = {LOCAL!r}\n{static([UE, UE_V6], 1, gnb.address)}'


def every_placement(upf):
    for placement in ("kernel", "user", "hybrid", "split"):
        print(f"placement {placement}")
        upf.place(placement)
        yield placement


def subscribers_reach_the_host_and_its_containers():
    for namespace, interface in (("ims", "ims0"), ("upf", "n6b"), ("upf", "n3")):
        with inside(namespace):
            subprocess.run(["ethtool", "-K", interface, "tx", "on"], check=True, capture_output=True)
    with Upf(handset_and_settings()) as upf:
        for _ in every_placement(upf):
            for namespace, addresses in (("upf", LOCAL), ("ims", CONTAINER)):
                for address in addresses:
                    transfer(address, server_in=namespace)


def the_host_and_its_containers_reach_subscribers():
    with Upf(handset_and_settings()) as upf:
        for address, source in zip((UE, UE_V6), LOCAL):
            with socket.socket(family(address), socket.SOCK_DGRAM) as probe:
                probe.connect((address, 9))
                same(probe.getsockname()[0], source)
        for _ in every_placement(upf):
            for address in (UE, UE_V6):
                for namespace in ("upf", "ims"):
                    transfer(address, server_in="ue", client_in=namespace)
                ping = ["ping", "-n", "-c", "1", "-w", str(int(PATIENCE)), address]
                subprocess.run(ping, check=True, capture_output=True)

        # Linux removes the routes that name an address together with it.
        ip("upf", f"address delete {LOCAL[0]}/32 dev lo")
        transfer(UE, server_in="ue", client_in="ims")
        ip("upf", f"address add {LOCAL[0]} dev lo")
        until(lambda: f"src {LOCAL[0]}" in ip("upf", "route show dev twinupf0"))
        transfer(UE, server_in="ue", client_in="upf")
