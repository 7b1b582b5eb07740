/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * A service's cap on sessions. Nothing is told when a session expires, so it is not a count: the
 * service has that many slots, and each session holds one. A slot names one life of a record, and is
 * free once that is over. So only a session's first packet has any work with it.
 */
#pragma once

#include "balancer_state.h"

#define CAP_TRIES 64

/* Zero, or the high half of a record's control word, and its number plus one. */
TP_ARRAY(cap_slots, u64);

/* Gives 1 if a slot is free. If it is the best so far, it goes into `slot` and `holder`. */
tp_inline int consider_slot_body(struct tp_ctx *ctx, u64 at)
{
	struct scratch *s = tp_scratch(ctx);
	struct tp_insert *insert = &s->session.insert;
	const u64 *slot = cap_slots_at(ctx, at);
	struct tp_record *record;
	u64 holder, control;
	bool is_free;

	if (!slot)
		return false;
	holder = tp_load(slot);
	record = sessions.table.record(ctx, (u32)holder - 1);
	control = record ? tp_load(&record->control) : 0;
	is_free = !tp_control_same(control, holder) || tp_control_expiry(control) <= insert->now;
	if (!is_free &&
	    (!record || !session_search_weigh(ctx, &s->session.search, &tp_settings(ctx)->timeouts,
					      record, control, insert->now, true)))
		return false;
	s->slot = at;
	s->holder = holder;
	insert->other.index = (u32)holder - 1;
	insert->other.record.control = control;
	return is_free;
}
TP_COLD(consider_slot, consider_slot_body);

/* Ends the session that holds the best slot. */
tp_inline int evict_holder_body(struct tp_ctx *ctx, u64 unused)
{
	if (!tp_table_remove(ctx, &sessions.table, &tp_scratch(ctx)->session.insert.other))
		return false;
	tp_count(ctx, EVICTED_AT_CAP);
	return true;
}
TP_COLD(evict_holder, evict_holder_body);

/* Gives 1 if `slot` is now free, after the oldest unassured session has given way if need be. */
tp_inline int find_slot_body(struct tp_ctx *ctx, u64 dice)
{
	struct scratch *s = tp_scratch(ctx);
	struct session_search *search = &s->session.search;

	if (!uses(ctx, BALANCER_CAPPED))
		return false;
	*search = (struct session_search){ .cursor = dice * 0x9e3779b97f4a7c15 >> 32 };
#pragma nounroll
	for (u32 i = 0; i < CAP_TRIES && search->candidates < SESSION_PLENTY; i++) {
		search->cursor = (search->cursor + SESSION_STRIDE) % s->cap;
		if (consider_slot(ctx, s->first_slot + search->cursor) == true)
			return true;
	}
	return search->rank && evict_holder(ctx, 0) == true;
}
TP_COLD(find_slot, find_slot_body);

/* Gives 1 if the new session in `hit` has got a slot. Else it has been removed. */
tp_inline int take_slot_body(struct tp_ctx *ctx, u64 unused)
{
	struct scratch *s = tp_scratch(ctx);
	struct tp_hit *hit = &s->session.hit;
	struct tp_record *record = sessions.table.record(ctx, hit->index);

	if (!uses(ctx, BALANCER_CAPPED) || !record)
		return false;
	/* An insert does not tell the generation. */
	hit->record.control |= tp_control_generation(tp_load(&record->control));
#pragma nounroll
	for (u32 i = 0; i < SESSION_CONTENDED_TRIES; i++) {
		u64 *slot;

		if (find_slot(ctx, s->hash + tp_flow(ctx)->word + s->session.insert.now + i) !=
		    true)
			break;
		slot = cap_slots_at(ctx, s->slot);
		if (slot && tp_cas(slot, s->holder,
				   hit->record.control >> 32 << 32 | (hit->index + 1)) == s->holder)
			return true;
	}
	sessions.remove(ctx, 0);
	return false;
}
TP_COLD(take_slot, take_slot_body);
