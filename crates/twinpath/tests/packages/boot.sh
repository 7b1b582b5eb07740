#!/bin/bash
# Usage: boot.sh ARCHIVE
#
# Run by boot.py in its guest, before systemd. Installs the package's files from ARCHIVE, and sets
# the machine up as a router with systemd-networkd and nftables.service.
set -euo pipefail
[[ -d /run/guest ]] || { echo "boot.sh: only a guest runs this" >&2 && exit 1; }

tar -C / --keep-directory-symlink -xf "$1"
systemd-sysusers twinpath.conf

# Of the real machine's own services and files, none is wanted.
for folder in /etc/systemd/{system,network} /etc/{sysctl,modules-load}.d /tmp /var/{tmp,log} \
	/lib/systemd/system/{multi-user,timers}.target.wants /lib/systemd/system-generators; do
	mkdir -p "$folder"
	mount -t tmpfs -o mode=755 tmpfs "$folder"
done
rm -f /etc/{fstab,machine-id} /.dockerenv
systemd-id128 new >/etc/machine-id
touch /etc/.updated /var/.updated

printf '%s\n' virtio_net >/etc/modules-load.d/nics.conf
printf '%s\n' net.ipv4.{ip_forward=1,icmp_ratemask=0} >/etc/sysctl.d/router.conf
echo 'flush ruleset' >/etc/nftables.conf
for nic in 0 1 2; do
	cat >/etc/systemd/network/eth$nic.network <<-END
		[Match]
		Name=eth$nic
		[Network]
		Address=198.18.$nic.1/24
		ConfigureWithoutCarrier=yes
		[Neighbor]
		Address=198.18.$nic.2
		LinkLayerAddress=02:00:00:00:0$nic:02
	END
done
cat >/etc/twinpath/twinpath.toml <<'END'
interface = [{ name = "eth0", chain = ["firewall"] }, { name = "eth2", chain = ["firewall"] }]
dataplane.placement = "kernel"
firewall.rules = ["drop udp to any port 9"]
metrics.listen = "198.18.0.1:9464"
END

cd /etc/systemd/system
# With /sys read-only it does not wait for udev, which the real machine may lack.
mkdir systemd-networkd.service.d
printf '[Service]\nReadOnlyPaths=/sys\n' >systemd-networkd.service.d/no-udev.conf
cat >late-driver.service <<'END'
[Unit]
After=network.target
SuccessAction=reboot
FailureAction=reboot
[Service]
Type=oneshot
ExecStart=modprobe e1000
ExecStart=sh -c 'until twinpath status | grep -q "^eth2 .*generic" && ip route | grep -q eth2; do sleep 1; done'
ExecStart=sleep 10
TimeoutStartSec=300
[Install]
WantedBy=multi-user.target
END
cat >witness.service <<END
[Unit]
DefaultDependencies=no
Before=twinpath.service shutdown.target
Conflicts=shutdown.target
[Service]
RemainAfterExit=yes
ExecStart=true
ExecStop=sleep 3
ExecStop=sh -c 'echo "chains after the stop: \$\$(ip link | grep -c prog/xdp)"'
ExecStop=journalctl --no-pager --output short-monotonic --identifier systemd --identifier twinpath
StandardOutput=file:$(echo /dev/vport*p1)
[Install]
WantedBy=multi-user.target
END
systemctl --root=/ --quiet enable twinpath nftables systemd-networkd late-driver witness
systemctl --root=/ --quiet disable systemd-networkd-wait-online
