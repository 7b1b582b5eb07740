/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* What session_tcp.h knows of a connection. An array has one for each record of a table. */
#pragma once

#include <twinpath/types.h>

/* How far one side has got, as of the last segment that was checked. */
struct tcp_progress {
	u32 end; /* of what it has sent */
	u32 acked; /* by the other side; until then, where it began */
};

struct tcp_sequences {
	/* The record's generation plus one. With any other, the rest is of an earlier session. */
	u32 life;
	struct tcp_progress side[2];
	/* The end of the last segment that did not fit. In a closed session, the number of its RST. */
	u32 claim;
	u16 claimed_at; /* in ticks of 2^TCP_TICK_SHIFT ns */
	u8 claim_kind; /* the segment's SYN, FIN and RST, and TCP_CLAIM_BY << its side; or zero */
	u8 history; /* TCP_KNOWN if `side` is, TCP_HELD, and the state that a RST has ended */
	/* The control code's: it equals the life of a session whose backend is removed or down. */
	u32 orphaned;
};

_Static_assert(sizeof(struct tcp_sequences) == 32, "none lies across two cache lines");
