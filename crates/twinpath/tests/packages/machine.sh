#!/bin/bash
# Usage: machine.sh FOLDER
#
# Run as process 1 of new mount, PID, cgroup, IPC and UTS namespaces, in a test's network namespace.
# Boots systemd on a throwaway overlay of the root, which it mounts in the empty FOLDER.
#
# Nothing of the real machine can be changed from there: /sys and /proc/sys are read-only but for
# the network namespace's parts, /dev has only harmless devices, and cgroups are a subtree.
set -euo pipefail

mount -t tmpfs tmpfs "$1"
cd "$1"
mkdir upper work root
mount -t overlay -o lowerdir=/,upperdir=upper,workdir=work overlay root
cd root

mount -t proc proc proc
mount --bind proc/sys/net proc/sys/net
for path in proc/{sys,irq,bus,sysrq-trigger}; do
	[[ -e $path ]] || continue
	mount --rbind "$path" "$path"
	mount -o remount,bind,ro "$path"
done
mount -t sysfs sysfs sys
mount --bind sys/devices/virtual/net sys/devices/virtual/net
mount -o remount,bind,ro sys
mount -t cgroup2 cgroup2 sys/fs/cgroup
# As systemd mounts it outside a container.
mount -t bpf -o mode=700 bpf sys/fs/bpf

mount -t tmpfs -o mode=755 tmpfs run
mount -t tmpfs tmpfs tmp
mount -t tmpfs -o mode=755 tmpfs dev
mkdir dev/{net,pts,shm}
for device in null zero full random urandom tty net/tun; do
	cp -a "/dev/$device" "dev/$device"
	# Which is what udev does.
	chmod 666 "dev/$device"
done
mount -t devpts -o newinstance,ptmxmode=666 devpts dev/pts
ln -s pts/ptmx dev/ptmx

# Of the real machine's services only the journal starts, and none is kept from starting.
mount -t tmpfs -o mode=755 tmpfs etc/systemd/system
rm -rf lib/systemd/system/*.wants etc/{fstab,machine-id} usr/sbin/policy-rc.d
rm -rf etc/dpkg/dpkg.cfg.d lib/systemd/system-generators var/log/journal
systemd-id128 new >etc/machine-id
printf '[Unit]\nWants=basic.target systemd-journald.service\n' >etc/systemd/system/default.target

pivot_root . mnt
umount --lazy /mnt
exec env -i container=test "$(command -v setpriv)" \
	--bounding-set -sys_module,-sys_time,-sys_boot,-sys_rawio,-syslog,-audit_control,-audit_read \
	/lib/systemd/systemd
