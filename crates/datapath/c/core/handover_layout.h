/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
#pragma once

#include <twinpath/types.h>

enum handover_counter {
	HANDOVER_NO_WORKER,
	HANDOVER_NO_ROOM,
};

/* Tells a worker that a frame has a note, and at which function of which chain to go on. */
struct handover_ticket {
	u64 mark; /* a secret, so that no sender can write a note */
	u64 function; /* a number that no other instance of a function has had */
};

/* In front of the frame: what the functions so far have learnt about it. */
struct handover_note {
	struct handover_ticket ticket;
	struct tp_headers headers;
	struct tp_flow arrived; /* or `via` */
	u32 sender_be;
	u32 unused;
};
