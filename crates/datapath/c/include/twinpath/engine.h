/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* The engines' own state. Functions reach it only through the platform header. */
#pragma once

#include "types.h"

#define TP_MAX_PORTS 256

/* The packets of one port whose verdict one CPU slot gave. */
struct tp_totals {
	u64 dropped;
	u64 passed;
	u64 forwarded;
	u64 malformed[TP_FAULTS]; /* a part of `dropped` */
	u64 chain_gone; /* likewise: the rest of the chain was unloaded under the packet */
	u64 delivered; /* a part of `forwarded`: rewritten, and given to Linux */
	u64 preparsed; /* by XDP, for a worker */
};

/*
 * A CPU slot is whatever runs one packet at a time: a CPU in the kernel engine, a worker in the user
 * engine. Only the CPU slot writes here, so counting needs no atomic instruction.
 */
struct tp_cpu_slot {
	/* The kernel engine's packet. Off the stack, it survives tail calls, and the verifier
	 * does not track its contents, so that paths through the parser merge again. */
	struct tp_packet packet;
	u64 number;
	u64 phase; /* a worker's: odd while it runs a batch that may read retired entries */
	u64 now_ns; /* a CPU's copy of the clock, which holds while the kernel is at `jiffy` */
	u64 jiffy;
	u64 unused[5];
	struct tp_totals totals[TP_MAX_PORTS];
};

_Static_assert(offsetof(struct tp_cpu_slot, totals) % 64 == 0,
	       "CPU slots must not share a cache line");

enum tp_stage_flag {
	TP_STAGE_LAST = 1 << 0, /* no function follows */
	TP_STAGE_REPLAY = 1 << 1, /* time and length come from a capture */
	TP_STAGE_GENERIC = 1 << 2, /* generic XDP, which meets re-injected packets again */
	TP_STAGE_VETH = 1 << 3, /* packets may have TP_PARTIAL_CHECKSUM */
	TP_STAGE_HEADROOM = 1 << 4, /* some ports are left through engines/headroom.c */
	TP_STAGE_METADATA = 1 << 5, /* XDP may leave its parse before a frame, or have left it */
	TP_STAGE_STACKED = 1 << 6, /* frames come from engines/lower.c */
	TP_STAGE_VETH_LOSES_TX = 1 << 7, /* on this kernel, unless its peer runs XDP too */
	TP_STAGE_HOLDS = 1 << 8, /* there is a ring for core/early.h */
	TP_STAGE_NO_LINK_HEADER = 1 << 12, /* at TC, on a device that is not Ethernet */
};

/* Where a function stands. In the kernel engine these are constants to the verifier. */
struct tp_stage {
	u32 flags; /* enum tp_stage_flag */
	u32 port;
	u32 ports;
	u32 socket_frame_max; /* a longer frame does not fit a socket's buffer */
	u64 reinject_mark; /* a secret trailer on re-injected frames, under generic XDP */
};

/* A writer that holds a lock is named by its process id, or by this, which is above them all. */
#define TP_OWNER_KERNEL 0x40000000
