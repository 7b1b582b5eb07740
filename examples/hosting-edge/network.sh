#!/bin/sh
# An LACP bond of two ports, with the internet in VLAN 100 and the servers in VLAN 200.
set -eu

ip link add bond0 type bond mode 802.3ad miimon 100 lacp_rate fast xmit_hash_policy layer3+4
for port in eth0 eth1; do
	ip link set dev "$port" down
	ip link set dev "$port" master bond0
done
ip link set dev bond0 up

ip link add link bond0 name public up type vlan id 100
ip address add 192.0.2.1/24 dev public
ip address add 2001:db8:1::1/64 dev public
ip route add default via 192.0.2.254
ip route add default via 2001:db8:1::254

ip link add link bond0 name servers up type vlan id 200
ip address add 198.51.100.1/24 dev servers
ip address add 2001:db8:2::1/64 dev servers

sysctl -q -w net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1
