/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* What engines/tap.c hands to the control code. */
#pragma once

#include <twinpath/types.h>

/* The most that is kept of a frame. */
#define TP_TAP_BYTES 4096

/* The total that a packet was counted in. */
enum tp_fate {
	TP_FATE_DROPPED,
	TP_FATE_PASSED,
	TP_FATE_FORWARDED,
	TP_FATE_DELIVERED,
};

/* The frame's bytes follow it. */
struct tp_tap_head {
	u64 time_ns; /* monotonic */
	u32 length;
	u16 port;
	u16 fate;
};

/* Where a CPU keeps a frame while the chain changes it. */
struct tp_tap_cpu_slot {
	u64 lost;
	struct tp_tap_head head;
	u8 bytes[TP_TAP_BYTES];
};
