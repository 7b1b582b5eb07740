/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* Linux's routes, links and filters, as the control code mirrors them for egress.c. */
#pragma once

#include <twinpath/address_filter_layout.h>

/* What the routes' trie gives: one of these, or a route's first hop plus EGRESS_FIRST_HOP. */
#define EGRESS_LINUX 0
#define EGRESS_LOCAL 1
#define EGRESS_UNKNOWN 2 /* Linux routes, and the trie has little but the host's addresses */
#define EGRESS_FIRST_HOP 3

#define EGRESS_NO_PORT 0xffff
/* The most hops in the row of a multipath route that are searched for an interface. */
#define EGRESS_MAX_ROW 256
/* The most devices above one port whose frames it knows. */
#define EGRESS_MAX_UPPERS 64

/* The first word of deferred_stand_in() for IPv6: 100:0:0:1::/64, the dummy prefix of RFC 9780. */
#define EGRESS_STAND_IN_PREFIX 0x0100000000000001ull

#define EGRESS_NEIGHBOUR_HINTS 65536

/* In a neighbour's state: a packet went to it since the control code last looked. */
#define EGRESS_NEIGHBOUR_USED 2

/* What the host does with a device's packets. The first four are for IPv4; the next bit is IPv6's. */
enum egress_flag {
	EGRESS_FILTERED = 1 << 0, /* rules must see what arrives */
	EGRESS_CLOSED = 1 << 2, /* it does not forward what arrives */
	EGRESS_IGNORED = 1 << 4, /* either of these, but `host_filters = "ignore"` */
	EGRESS_SHAPED = 1 << 6, /* a qdisc or a filter must see what leaves */
	EGRESS_RP_LOOSE = 1 << 8,
	EGRESS_RP_STRICT = 1 << 9,
	EGRESS_INDIRECT = 1 << 10, /* a bridge or a VLAN, whose frames only Linux can judge */
	EGRESS_IPSEC = 1 << 11, /* some policy protects packets */
	EGRESS_NO_TUNNELS = 1 << 12, /* one protects the UPF's, which it must leave to Linux */
	EGRESS_FILTERS_TUNNELS = 1 << 13, /* rules at an egress, which a TC redirect would skip */
};

#define EGRESS_EITHER(flags) ((flags) | (flags) << 1)

struct egress_settings {
	u64 offline; /* there are no interfaces: a packet for the routes counts as sent */
	u64 stacked; /* some interface is a bond or a VLAN */
	struct tp_address_filter own; /* the host's IPv4 addresses */
	u64 tun_ifindex; /* where subscribers' packets are routed to, or zero */
	u64 feeds_linux; /* with `offline`: whoever runs the chain gives Linux what it sends */
	u64 has_many_routes; /* more than a core's cache holds */
};

/* A route with several next hops has a row of these, in proportion to their weights. */
struct egress_hop {
	struct tp_addr gateway;
	u32 ifindex; /* of the port, or of a macvlan above it */
	u32 mtu;
	u32 row; /* in the first: the length of the row */
	u16 port;
	u16 gateway_family; /* zero if the destination is on the link */
	u16 mac[3]; /* that device's */
	u16 lacks_hook; /* postrouting.c could not be attached to it */
};

/* What Linux takes a frame with this destination to have arrived at. */
struct egress_device {
	u16 mac[3];
	u16 flags; /* enum egress_flag; the control code may add some under traffic */
	u32 ifindex;
	u32 unused;
};

struct egress_port {
	struct egress_device own;
	u32 ifindex;
	u32 mtu;
	u16 first_upper;
	u16 uppers;
	u8 generic;
	u8 takes_xdp_frames;
	u16 has_vlans;
	struct tp_addr address[2]; /* the source of ICMP errors, IPv4 and IPv6; zero for none */
};

struct egress_limit {
	u64 due_ns;
};
