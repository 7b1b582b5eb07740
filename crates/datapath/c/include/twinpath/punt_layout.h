/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* How the ring of punt.h lies in memory. Rust is generated from this. */
#pragma once

#include "types.h"

/* With its head, a slot is a page. */
#define TP_PUNT_BYTES 4064

struct tp_punt_ring {
	u64 reserved; /* slots that writers have ever taken */
	u64 asleep; /* 1 if the reader waits for the doorbell */
	u32 slots; /* a power of two, or zero */
	u32 eventfd; /* the user engine's doorbell */
	u64 unused[5];
	u64 taken; /* slots that the reader has ever given back */
	u64 unused_too[7];
};

struct tp_punt_head {
	u64 sequence; /* once the slot is whole: the value of `reserved` that its writer left */
	u64 note[2];
	u32 length;
	u32 port;
};

struct tp_punt_slot {
	struct tp_punt_head head;
	u8 bytes[TP_PUNT_BYTES];
};
