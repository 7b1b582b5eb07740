/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * An interface that is a bond or a VLAN is `stacked`: its frames come and go by the devices beneath
 * it, the lower devices. Those are the ports that follow the interfaces. See lower.h.
 */
#pragma once

#include <twinpath/types.h>

#define TP_MAX_LOWERS 32
/* The lower devices share one map of sockets and one array of queues, in which each has so many. */
#define TP_LOWER_QUEUES 1024
#define TP_VLAN_IDS 4096

/* A way is an interface's number plus 1, with these flags. Zero is the way to Linux. */
enum tp_way {
	TP_WAY_INTERFACE = 0x1ff,
	TP_WAY_POP = 1 << 14, /* the interface is the VLAN of the frame's tag */
	TP_WAY_STANDBY = 1 << 15, /* Linux is not expected to take it from this device */
};

struct tp_lower {
	u16 untagged;
	u16 guard; /* the way of any VLAN here, in whose totals disguised frames count */
	u16 unused[2];
	u16 tagged[2][TP_VLAN_IDS]; /* 802.1Q, and 802.1ad */
};

/* What a frame had on its way in. */
struct tp_arrival {
	u32 tag; /* as on the wire, type first; zero if none was taken off */
	u32 way;
};

struct tp_member {
	u32 ifindex;
	u16 port;
	u16 takes_xdp_frames;
};

/* How frames leave an interface. It changes word by word, so every member is always usable. */
struct tp_exit {
	struct tp_member member[TP_MAX_LOWERS];
	u32 tag;
	u16 members;
	u8 stacked;
	u8 bonded; /* it takes a process to follow its members */
};
