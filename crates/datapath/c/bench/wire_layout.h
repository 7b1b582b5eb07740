/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* What the traffic generator shares with the program that counts what comes back. */
#pragma once

#include <twinpath/types.h>

#define SINK_CPU_SLOTS 256
/* Order is followed in this many flows. */
#define SINK_FLOWS 4096
#define SINK_DELAYS 65536

#define STAMP_MAGIC 0x74776e70
/* The sender's clock was read for this very packet. */
#define STAMP_TIMED 1
/* The packet should not have come back. */
#define STAMP_STRAY 2

/* The last bytes of each frame, where they survive translation and tunnels. */
struct sink_stamp {
	u32 magic;
	u8 trial;
	u8 flags;
	/* SINK_FLOWS or more for a flow whose order is not followed. */
	u16 flow;
	u32 sequence;
	u32 sent_ns;
};

struct sink_control {
	u32 trial;
	/* Count and drop frames with no stamp too, and not leave them to Linux. */
	u32 takes_all;
	u64 delay_count;
};

/* One CPU's counts, on a cache line of their own. */
struct sink_cpu_slot {
	u64 received;
	u64 reordered;
	u64 strays;
	u64 unstamped;
	u64 unused[4];
};
