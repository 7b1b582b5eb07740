/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * Under direct return, a SYN may take the session of a connection that is not known to be over, and
 * no reply tells whether it was forged. If the backend changes by that, the displaced connection is
 * remembered here. Its segments are told by their sequence numbers, and still go to its backend.
 */
#pragma once

#include "balancer_dsr.h"

/* By the flow's place in the table of sessions. A later one takes the slot of an earlier. */
TP_ARRAY(displaced, struct balancer_displaced);

tp_inline struct balancer_displaced *displaced_slot(struct tp_ctx *ctx, u64 *place)
{
	const struct tp_place *own = &tp_scratch(ctx)->session.place;

	*place = (u64)own->bucket << 32 | own->tag;
	return displaced_at(ctx, own->bucket % BALANCER_DISPLACED);
}

/* Remembers the session in `hit`, which a SYN has just superseded. */
tp_inline int displace_body(struct tp_ctx *ctx, u64 unused)
{
	struct session_work *work = &tp_scratch(ctx)->session;
	const struct tcp_sequences *known = sessions_tcp_at(ctx, work->hit.index);
	u32 state = tp_control_state(work->hit.record.control);
	struct balancer_displaced old, *slot = displaced_slot(ctx, &old.place);

	if (!known || !slot || !is_direct(ctx, &work->hit.record) || !state ||
	    session_is_closed(state))
		return 0;
	old.backend = *backend_of(&work->hit.record);
	old.end = known->side[0].end;
	work->other = *tp_flow(ctx);
	if (choose_direct(ctx, 0) != true ||
	    !tp_addr_equal(backend_of(&work->hit.record), &old.backend))
		*slot = old;
	return 0;
}
TP_COLD(displace, displace_body);

/* Spares the call to the flows that have no slot. */
tp_inline bool may_be_displaced(struct tp_ctx *ctx)
{
	const struct balancer_displaced *slot;
	u64 place;

	if (!uses(ctx, BALANCER_DSR) || tp_flow(ctx)->protocol != TP_TCP)
		return false;
	slot = displaced_slot(ctx, &place);
	return slot && tp_unlikely(tp_load(&slot->place) == place);
}

/* Gives 1 if the segment is a displaced connection's. `hit` then has what wrap() needs. */
tp_inline int follow_displaced_body(struct tp_ctx *ctx, u64 unused)
{
	struct session_work *work = &tp_scratch(ctx)->session;
	const struct tp_tcp *tcp = tcp_header(ctx, tp_headers(ctx));
	const struct tcp_sequences *current;
	struct balancer_displaced *slot;
	struct tcp_segment segment;
	u64 place;

	slot = displaced_slot(ctx, &place);
	if (!uses(ctx, BALANCER_DSR) || !slot || !tcp)
		return false;
	segment = tcp_segment_of(ctx, tcp);
	if (segment.flags & TP_TCP_SYN || !tcp_is_close(segment.first, slot->end))
		return false;
	/* A true successor's numbers may pass by those of the old connection. */
	work->other = *tp_flow(ctx);
	current = look_up(ctx, 0) == true ? sessions_tcp_at(ctx, work->hit.index) : NULL;
	if (current && tcp_is_close(segment.first, current->side[0].end)) {
		if (TP_PREFETCHES)
			session_prefetch(ctx, &sessions);
		return false;
	}
	slot->end = segment.end;
	draft_direct(ctx, &slot->backend);
	return true;
}
TP_COLD(follow_displaced, follow_displaced_body);
