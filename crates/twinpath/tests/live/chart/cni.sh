#!/bin/bash
# The network plugin of node.sh, for one pod. It stands for Multus and the SR-IOV plugin: the pod
# gets a veth, and the two NICs.
set -euo pipefail
PATH=/usr/sbin:/usr/bin

inside() {
	nsenter --net="$CNI_NETNS" "$@"
}

if [[ $CNI_COMMAND == VERSION ]]; then
	echo '{"cniVersion": "1.0.0", "supportedVersions": ["0.3.1", "1.0.0"]}'
elif [[ $CNI_COMMAND != ADD ]]; then
	exit
elif [[ $CNI_IFNAME == lo ]]; then
	inside ip link set lo up
	echo '{"cniVersion": "0.3.1"}'
else
	ip link add pod0 up type veth peer name eth0 netns "$CNI_NETNS"
	ip address add 198.19.8.1/24 dev pod0
	for port in eth0=198.19.8.2 in0=192.0.2.1 out0=198.51.100.1; do
		[[ $port == eth0* ]] || ip link set "${port%=*}" netns "$CNI_NETNS"
		inside ip link set "${port%=*}" up
		inside ip address add "${port#*=}/24" dev "${port%=*}"
	done
	inside sh -c 'echo 1 >/proc/sys/net/ipv4/ip_forward'
	echo '{"cniVersion": "1.0.0", "interfaces": [{"name": "eth0"}],
		"ips": [{"interface": 0, "address": "198.19.8.2/24"}]}'
fi
