apiVersion: v2
name: twinpath
description: Network functions written once, run in XDP and over AF_XDP
type: application
version: 0.1.0
appVersion: "0.1.0"
keywords: [xdp, af_xdp, firewall, load-balancer, nat, upf]
