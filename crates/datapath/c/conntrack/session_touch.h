/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* Notes a packet in the session that it has hit: its state, its expiry, and TCP's numbers. */
#pragma once

#include "session_line.h"

#define SESSION_TOUCH_TRIES 3

/* What session_check_tcp() gives in the place of a control word. */
#define SESSION_SUPERSEDED 1 /* the segment needs a session of its own */
#define SESSION_OVERTAKEN (-1) /* another CPU has changed the session first */

tp_inline int session_check_tcp(struct tp_ctx *ctx, u64 is_first);
/* NULL in any table but that of SESSION_TCP(). */
tp_inline struct tcp_sequences *session_sequences(struct tp_ctx *ctx,
						  const struct session_table *table, u32 index);

/* `one_way` says whether the replies of the session in `record` never pass here. */
#define SESSION_TCP(name, one_way)                                                            \
	TP_ARRAY(name##_tcp, struct tcp_sequences);                                           \
	tp_inline struct tcp_sequences *session_sequences(                                    \
		struct tp_ctx *ctx, const struct session_table *table, u32 index)             \
	{                                                                                     \
		return table == &name ? name##_tcp_at(ctx, index) : NULL;                     \
	}                                                                                     \
	SESSION_LINES(name);                                                                  \
	tp_inline bool session_is_one_way(struct tp_ctx *ctx, const struct tp_record *record) \
	{                                                                                     \
		return one_way;                                                               \
	}                                                                                     \
	tp_inline int session_check_tcp_body(struct tp_ctx *ctx, u64 is_first)                \
	{                                                                                     \
		return session_touch_checked(ctx, &name, &tp_settings(ctx)->timeouts,         \
					     name##_tcp_at(ctx, name.work(ctx)->hit.index),   \
					     is_first);                                       \
	}                                                                                     \
	TP_COLD(session_check_tcp, session_check_tcp_body)

/*
 * Notes a packet but for TCP in the session in `hit`. Most packets change nothing, and so write nothing. If
 * this one did, `hit` has the new control word, and the result is the old one; else it is zero.
 */
tp_inline u64 session_touch(struct tp_ctx *ctx, const struct session_table *sessions,
			    const struct session_timeouts *timeouts, u32 now)
{
	struct tp_hit *hit = &sessions->work(ctx)->hit;

#pragma nounroll
	for (u32 i = 0; i < SESSION_TOUCH_TRIES; i++) {
		u8 protocol = tp_flow(ctx)->protocol;
		u64 old = hit->record.control;
		u32 state = session_next_state(tp_control_state(old), hit->side, protocol, 0);
		u32 expiry = session_expiry(timeouts, state, protocol, now);
		u32 low = tp_control(0, state, expiry);

		if (tp_likely(low == (u32)old))
			break;
		/* Replies alone make a session assured only if they go on into another second. */
		if (protocol != TP_TCP && hit->side && tp_control_state(old) & SESSION_REPLIED &&
		    expiry == tp_control_expiry(old))
			break;
		if (session_set(ctx, sessions, state, expiry)) {
			hit->record.control = old >> 32 << 32 | low;
			return old;
		}
		tp_barrier();
	}
	return 0;
}

/* The low half of the control word after a segment with this effect. */
tp_inline u32 session_after(const struct session_timeouts *timeouts, u64 control, u32 effect,
			    bool one_way, u32 now)
{
	u32 state = effect & TCP_RENEWS ? effect & TCP_STATE : tp_control_state(control);
	/* A backend may think for long before its first byte. */
	u32 timeout = one_way && state == SESSION_REPLIED
			      ? timeouts->tcp_half_closed
			      : session_timeout(timeouts, state, TP_TCP);
	u32 renewed = (now + 1 + timeout) | session_grain(timeouts, state, TP_TCP);
	u32 last_period = (renewed & ~tcp_period_mask(timeout)) - 1;
	u32 expiry = effect & TCP_RENEWS ? renewed : tp_control_expiry(control);

	return tp_control(0, state,
			  effect & TCP_CHECK_NEXT && last_period < expiry ? last_period : expiry);
}

/*
 * The body of session_check_tcp(), for the session in `hit`. It gives the low half of what
 * session_touch() would, or SESSION_SUPERSEDED. A first segment has left its mark in the draft.
 */
tp_inline int session_touch_checked(struct tp_ctx *ctx, const struct session_table *sessions,
				    const struct session_timeouts *timeouts,
				    struct tcp_sequences *known, bool is_first)
{
	struct tp_hit *hit = &sessions->work(ctx)->hit;
	struct tp_record *record = sessions->table.record(ctx, hit->index);
	const struct tp_tcp *tcp = tcp_header(ctx, tp_headers(ctx));
	u64 old = hit->record.control;
	struct tcp_check check;
	u32 effect, low;

	if (!known || !record || !tcp)
		return 0;
	check = (struct tcp_check){ .segment = tcp_segment_of(ctx, tcp),
				    .known = known,
				    .own = &known->side[hit->side & 1],
				    .peer = &known->side[~hit->side & 1],
				    .side = hit->side & 1,
				    .state = tp_control_state(old),
				    .one_way = session_is_one_way(ctx, &hit->record) };
	if (check.one_way && check.side)
		return 0;
	effect = tcp_check(&check, (is_first ? tp_load(&record->control) : old) / TP_GENERATION + 1,
			   tp_now_ns(ctx) >> TCP_TICK_SHIFT);
	tp_opaque(effect);
	if (is_first)
		return 0;
	if (effect & TCP_SUPERSEDES)
		return SESSION_SUPERSEDED;
	/* Neither this nor the time is held across the check, for want of stack. */
	tp_barrier();
	old = hit->record.control;
	low = session_after(timeouts, old, effect, check.one_way, tp_now_seconds(ctx));
	if (low == (u32)old)
		return 0;
	if (!session_set(ctx, sessions, tp_control_state(low), low))
		return SESSION_OVERTAKEN;
	hit->record.control = old >> 32 << 32 | low;
	return old;
}

/*
 * The numbers of record `index` if `flags` is not zero, or else any that are in the cache. Which
 * segments have PSH is as good as random, so a branch would cost more than the load.
 */
tp_inline struct tcp_sequences *
session_sequences_if(struct tp_ctx *ctx, const struct session_table *sessions, u32 index, u32 flags)
{
	return session_sequences(ctx, sessions, index & -!!flags);
}

/* For a segment that goes unchecked. No stray can take its side out of the block. */
tp_inline void session_note_push(struct tp_ctx *ctx, const struct session_table *sessions,
				 struct tcp_glance glance, u32 index, u32 side)
{
	u32 push = glance.signs, nowhere;
	struct tcp_sequences *known;
	struct tcp_progress *own;

	/* BPF has no conditional move. */
	if (!TP_PREFETCHES && !push)
		return;
	known = session_sequences_if(ctx, sessions, index, push);
	if (!known)
		return;
	tp_barrier();
	own = &known->side[side & 1];
	if (TP_PREFETCHES)
		tp_store(tcp_is_next(own, glance.end) & push / TP_TCP_PSH ? &own->end : &nowhere,
			 glance.end);
	else if (tcp_is_next(own, glance.end))
		own->end = glance.end;
}

/* Notes a TCP segment in the session in `hit`, and gives what session_check_tcp() does. */
tp_inline u32 session_touch_tcp(struct tp_ctx *ctx, const struct session_table *sessions,
				const struct session_timeouts *timeouts, u32 now)
{
	const struct tp_tcp *tcp = tcp_header(ctx, tp_headers(ctx));
	struct tp_hit *hit = &sessions->work(ctx)->hit;
	u64 old = hit->record.control;
	u32 state = tp_control_state(old), timeout = session_timeout(timeouts, state, TP_TCP);
	u32 expiry = session_expiry(timeouts, state, TP_TCP, now);
	u32 change = expiry ^ tp_control_expiry(old);

	if (!tcp)
		return 0;
	if (tp_likely(!tcp_asks_for_check(tcp_glance(ctx, tcp)) &&
		      tcp_may_skip_check(state, hit->side, session_is_one_way(ctx, &hit->record)) &&
		      change <= tcp_period_mask(timeout))) {
		session_note_push(ctx, sessions, tcp_glance(ctx, tcp), hit->index, hit->side);
		if (tp_likely(!change) || !session_set(ctx, sessions, state, expiry))
			return 0;
		hit->record.control = old ^ change;
		return old;
	}
#pragma nounroll
	for (u32 i = 0; i < SESSION_TOUCH_TRIES; i++) {
		int result = session_check_tcp(ctx, false);

		if (result != SESSION_OVERTAKEN)
			return result;
	}
	return 0;
}
