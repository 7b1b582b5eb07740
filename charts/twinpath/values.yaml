# docs/kubernetes.md is the manual.

image:
  # Required: where you have pushed the image of `make image`.
  repository: ""
  # The chart's appVersion unless set.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Required: a twinpath.toml, as text (`--set-file config=edge.toml`). The chart sets
# dataplane.on_stop, pin_dir and state_dir, metrics.listen, and the name if there is none.
config: ""
# What it includes: text by file name, such as `blocklist.txt: "192.0.2.7"`.
files: {}
# The same in base64, for plugins.
binaryFiles: {}
# Runs `twinpath check` in a pod before each install and upgrade.
check: true

# `node` is a DaemonSet on the nodes' own interfaces.
# `multus` is a Deployment on interfaces that Multus gives to each pod.
mode: node

node:
  # With `keep` the kernel engine forwards while there is no pod, even after `helm uninstall`.
  # Upgrade to `detach` before you uninstall.
  onStop: keep
  # Folders of the node. The first must be a mounted bpffs.
  pinDir: /sys/fs/bpf
  stateDir: /var/lib/twinpath
  updateStrategy:
    type: RollingUpdate

multus:
  replicas: 1
  # Required in this mode. Each has the `name` of a NetworkAttachmentDefinition, the `interface`
  # as the configuration names it, and the device plugin's `resource` if it has one. Other keys,
  # such as `namespace`, `ips` and `mac`, go to Multus as they are.
  networks: []
  # A further pod would need further virtual functions, and could not share a fixed address.
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: 1

# With false, the pod has neither NET_RAW, IPC_LOCK nor /dev/net/tun, and `kernel` is the default
# placement. The UPF needs them too.
userEngine: true
# Lets twinpath set the sysctls of its interfaces, through a mount of /proc/sys/net.
setSysctls: true

metrics:
  # In `node` mode this is on the node. With 127.0.0.1, only the kubelet's probes reach it.
  # Empty means that in `node` mode without a ServiceMonitor, and else 0.0.0.0.
  address: ""
  port: 9464
  serviceMonitor:
    # Needs the Prometheus operator's CRDs.
    enabled: false
    interval: 30s
    labels: {}

# How long a start or a reload may take before a restart. Millions of rules need more.
startupSeconds: 120
# How long a new pod must be ready before a rollout goes on to the next.
minReadySeconds: 5
logLevel: info

# Tables count as the pod's memory. A CPU limit would throttle the workers.
resources:
  requests:
    cpu: 100m
    memory: 256Mi

podSecurityContext:
  seccompProfile:
    type: RuntimeDefault
podAnnotations: {}
podLabels: {}
nodeSelector: {}
affinity: {}
tolerations: []
priorityClassName: ""
# For included files that are too large for a ConfigMap.
extraVolumes: []
extraVolumeMounts: []
