/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* Linux's routes and links, as the control code mirrors them for egress.c. */
#pragma once

#include <twinpath/types.h>

/* What the routes' trie gives: one of these, or a route's first hop plus EGRESS_FIRST_HOP. */
#define EGRESS_LINUX 0
#define EGRESS_LOCAL 1
#define EGRESS_FIRST_HOP 2

#define EGRESS_NO_PORT 0xffff

/* In a neighbour's state: a packet went to it since the control code last looked. */
#define EGRESS_NEIGHBOUR_USED 2

struct egress_settings {
	u64 offline; /* there are no interfaces: a packet for the routes counts as sent */
	u64 stacked; /* some interface is a bond or a VLAN */
};

/* A route with several next hops has a row of these, in proportion to their weights. */
struct egress_hop {
	struct tp_addr gateway;
	u32 ifindex;
	u32 mtu;
	u32 row; /* in the first: the length of the row */
	u16 port;
	u16 gateway_family; /* zero if the destination is on the link */
};

struct egress_port {
	struct tp_addr address[2]; /* the source of ICMP errors, IPv4 and IPv6; zero for none */
	u16 mac[3];
	u8 generic;
	u8 takes_xdp_frames;
	u32 has_vlans;
	u32 mtu;
};

struct egress_limit {
	u64 due_ns;
};
