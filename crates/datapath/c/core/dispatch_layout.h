/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* What the control code, the workers and a port's XDP program tell each other: see dispatch.h. */
#pragma once

#include <twinpath/types.h>

/* A port's dispatch is one word of these. Zero keeps every packet in the kernel engine. */
enum tp_dispatch {
	TP_TO_USER = 1 << 0, /* packets go to the workers, from the queue at TP_QUEUE_SHIFT on */
	TP_BY_ADDRESS = 1 << 1, /* but only those that tp_split says pass through */
	TP_PREFILTERED = 1 << 2, /* and only those that the hottest drop rules let by */
	TP_AFTER_FIRST = 1 << 3, /* they go after the first function, which the workers skip */
	TP_DRAINING = 1 << 4, /* none go, but some may still wait in the rings */
};

#define TP_QUEUE_SHIFT 16

struct tp_port_state {
	u64 dispatch;
	u64 patience_jiffies; /* how long a packet may wait for a worker that takes none */
	u64 wire_frame_max; /* under generic XDP, a longer frame was merged from several */
	u64 replay_missing;
	u64 replay_now_ns;
};

/*
 * The frames of a queue's socket. With zero-copy the NIC receives into the same frames, so the
 * kernel engine must take over while enough are left for it.
 */
#define TP_QUEUE_FRAMES 2048
#define TP_TAKEOVER_BACKLOG (TP_QUEUE_FRAMES / 2)
#define TP_MAX_BACKLOG (TP_QUEUE_FRAMES * 3 / 4)

/* XDP writes the first cache line, and the queue's worker the second. */
struct tp_queue {
	u64 offered;
	u64 last_taken;
	u64 last_progress; /* the jiffy at which `taken` was last seen to move, or to be level */
	u64 taken_over;
	u64 takeovers;
	u64 kept; /* the packets that the kernel engine had in them */
	u64 unused[2];
	u64 taken;
	u64 unused_too[7];
};

#define TP_SPLIT_BITS 12
#define TP_SPLIT_MIXER 0x9e3779b1
#define TP_SPLIT_PORT_SETS 8

/* Both engines give the same verdict, so a wrong or half-written answer costs only time. */
struct tp_split {
	/* By a hash of the destination: 0 unless it is local, else its set of ports plus 1. */
	u8 local[1 << TP_SPLIT_BITS];
	/* The ports at which a local address passes traffic through. */
	u64 ports[TP_SPLIT_PORT_SETS][65536 / 64];
};
