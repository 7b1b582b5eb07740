#!/bin/bash
# Usage: node.sh TOOLS HOME
#
# Makes a Kubernetes node of the guest that node.rs starts. HOME has the kubeconfig and the images.
set -euo pipefail
[[ -d /run/guest ]] || { echo "node.sh: this is for a guest" >&2 && exit 1; }
PATH=$1:$PATH
cd "$2"

modprobe -a virtio_net tun
number=0
for port in mgmt0=198.19.9.2 in0=192.0.2.1 out0=198.51.100.1; do
	ip link set "eth$((number++))" name "${port%=*}" up
	ip address add "${port#*=}/24" dev "${port%=*}"
done
echo 1 >/proc/sys/net/ipv4/ip_forward

mount -t cgroup2 cgroup2 /sys/fs/cgroup
for folder in /var/lib /var/log /etc/cni/net.d /opt/cni/bin; do
	mkdir -p $folder
	mount -t tmpfs tmpfs $folder
done
mount --make-rshared /
ln -s "$(dirname "$0")/cni.sh" /opt/cni/bin/loopback
ln -s loopback /opt/cni/bin/test
echo '{"cniVersion": "1.0.0", "name": "test", "type": "test"}' >/etc/cni/net.d/test.conf

cat >/run/containerd.toml <<'END'
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:latest"
END
containerd --config /run/containerd.toml --log-level warn &
until [[ -S /run/containerd/containerd.sock ]]; do sleep 1; done
for image in pause twinpath; do
	ctr --namespace k8s.io images import $image.tar
done

# Its port is open to the test's namespace alone.
cat >/run/kubelet.yaml <<'END'
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
address: 198.19.9.2
cgroupDriver: cgroupfs
localStorageCapacityIsolation: false
makeIPTablesUtilChains: false
resolvConf: ""
syncFrequency: 10s
END
exec kubelet --config /run/kubelet.yaml --kubeconfig kubeconfig --hostname-override guest \
	--node-ip 198.19.9.2
