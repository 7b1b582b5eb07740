/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * Action lines. In a large table the kernel engine would wait for memory twice in a row, for the
 * bucket and then for the record. A line has the key and its translation together, for packets that
 * would leave the record as it is. The user engine prefetches instead, and only ends actions.
 *
 * An action's tag names what it was made from, and it holds while both of these do:
 *  - the record's expiry is the one that the packet would give it, which lasts for a grain;
 *  - the record's epoch has not risen. The epochs are dense, and so mostly in the cache.
 *
 * A writer reads the epoch before the session, and whoever changes that raises the epoch afterwards.
 * Packets remove only sessions that can have no action: unassured ones, and those long silent.
 */
#pragma once

#include "session_table.h"

#define SESSION_FAST_L3 sizeof(struct tp_eth)
#define SESSION_FAST_L4 (SESSION_FAST_L3 + sizeof(struct tp_ipv4))
#define SESSION_FAST_HEADERS                                                   \
	{                                                                      \
		.flow.family = 4, .l3 = SESSION_FAST_L3, .l4 = SESSION_FAST_L4 \
	}

/* A tag has, from the lowest bit up: the record's number and side, its epoch, and a stamp. */
#define SESSION_EPOCH_SHIFT 25
#define SESSION_STAMP_SHIFT 39
#define SESSION_WRITING 1 /* in the place of a tag */

/* After so many packets in a row that could have no action, a CPU expects another, and reads no line. */
#define SESSION_RUN_LIMIT 2

tp_inline struct session_line *session_line_at(struct tp_ctx *ctx, u32 index);
tp_inline struct session_run *session_run(struct tp_ctx *ctx);
/* NULL in any table but that of SESSION_LINES(). */
tp_inline u32 *session_epoch(struct tp_ctx *ctx, const struct session_table *table, u32 index);
tp_inline int session_write_line(struct tp_ctx *ctx, u64 entry);

#define SESSION_LINES(name)                                                                  \
	TP_ARRAY(name##_lines, struct session_line);                                         \
	TP_ARRAY(name##_epochs, struct session_epochs);                                      \
	TP_ARRAY(name##_runs, struct session_run);                                           \
	tp_inline struct session_line *session_line_at(struct tp_ctx *ctx, u32 index)        \
	{                                                                                    \
		return name##_lines_at(ctx, index);                                          \
	}                                                                                    \
	tp_inline struct session_run *session_run(struct tp_ctx *ctx)                        \
	{                                                                                    \
		return name##_runs_at(ctx, tp_lane(ctx) % SESSION_RUNS);                     \
	}                                                                                    \
	tp_inline u32 *session_epoch(struct tp_ctx *ctx, const struct session_table *table,  \
				     u32 index)                                              \
	{                                                                                    \
		struct session_epochs *epochs = NULL;                                        \
		if (table == &name && tp_settings(ctx)->timeouts.line_scale)                 \
			epochs = name##_epochs_at(ctx, index / 4);                           \
		if (!epochs)                                                                 \
			return NULL;                                                         \
		tp_opaque(epochs);                                                           \
		return &epochs->of_pair[index / 2 % 2];                                      \
	}                                                                                    \
	tp_inline int session_write_line_body(struct tp_ctx *ctx, u64 entry)                 \
	{                                                                                    \
		return session_write_action(ctx, &name, &tp_settings(ctx)->timeouts, entry); \
	}                                                                                    \
	TP_COLD(session_write_line, session_write_line_body)

/* Ends the actions of a record's lines. Call it after the change that has made them wrong. */
tp_inline void session_end_actions(struct tp_ctx *ctx, const struct session_table *sessions,
				   u32 index)
{
	u32 *epoch = session_epoch(ctx, sessions, index);

	if (epoch)
		tp_add(epoch, 1);
}

/* As tp_table_touch(), for the session in `hit`. */
tp_inline bool session_set(struct tp_ctx *ctx, const struct session_table *sessions, u32 state,
			   u32 expiry)
{
	struct tp_hit *hit = &sessions->work(ctx)->hit;

	if (!tp_table_touch(ctx, &sessions->table, hit, state, expiry))
		return false;
	tp_barrier();
	if (tp_control_state(hit->record.control) == SESSION_ESTABLISHED &&
	    (state != SESSION_ESTABLISHED ||
	     tp_control_expiry(expiry) < tp_control_expiry(hit->record.control)))
		session_end_actions(ctx, sessions, hit->index);
	return true;
}

/* `l3`, `l4` and `flags` in one load. With these, it is TCP or UDP over IPv4. */
tp_inline bool session_is_plain(const struct tp_headers *headers)
{
	const struct tp_headers plain = SESSION_FAST_HEADERS;

	return (*(const u64 *)&headers->l3 & ~((u64)(TP_UNSERVED | TP_LOOKALIKE) << 32)) ==
	       *(const u64 *)&plain.l3;
}

tp_inline bool session_has_lines(const struct session_timeouts *timeouts, u8 protocol)
{
	return !TP_PREFETCHES && timeouts->line_scale &&
	       session_grain(timeouts, SESSION_ESTABLISHED, protocol);
}

/* Counts the packet into its CPU's run, until session_end_run(). */
tp_inline bool session_expects_line(struct tp_ctx *ctx, const struct session_timeouts *timeouts)
{
	struct session_run *run;

	if (!session_has_lines(timeouts, tp_flow(ctx)->protocol) ||
	    !session_is_plain(tp_headers(ctx)))
		return false;
	run = session_run(ctx);
	return run && run->packets++ < SESSION_RUN_LIMIT;
}

tp_inline void session_end_run(struct tp_ctx *ctx)
{
	struct session_run *run = session_run(ctx);

	if (run)
		run->packets = 0;
}

/* Of a key that was prepared. */
tp_inline struct session_line *session_line_of(struct tp_ctx *ctx,
					       const struct session_table *sessions,
					       const struct session_timeouts *timeouts)
{
	const struct tp_place *place = &sessions->work(ctx)->place;

	return session_line_at(
		ctx,
		((u64)place->bucket * TP_BUCKET_SLOTS + place->first) * timeouts->line_scale >> 16);
}

/* The expiry that a packet gives an established session, and whether it is TCP. */
tp_inline u64 session_stamp(struct tp_ctx *ctx, const struct session_timeouts *timeouts,
			    u8 protocol)
{
	u32 expiry = session_expiry(timeouts, SESSION_ESTABLISHED, protocol, tp_now_seconds(ctx));

	return expiry / (SESSION_GRAIN + 1) * 2 + (protocol == TP_TCP);
}

tp_inline u32 session_entry_of(u64 tag)
{
	return tag % (1 << SESSION_EPOCH_SHIFT);
}

/* The tag that an action would get now, or zero. */
tp_inline u64 session_tag(struct tp_ctx *ctx, const struct session_table *sessions, u64 stamp,
			  u32 entry)
{
	u32 *epoch = session_epoch(ctx, sessions, entry >> 1);

	if (!epoch)
		return 0;
	return stamp << SESSION_STAMP_SHIFT | entry |
	       ((u64)tp_load_ordered(epoch) << SESSION_EPOCH_SHIFT) % (1ull << SESSION_STAMP_SHIFT);
}

/* Zero if the action has the flow's addresses and ports. */
tp_inline u64 session_action_differs(struct session_action *action, const struct tp_flow *flow)
{
	return (tp_load(&action->addresses) ^ (flow->src.word[0] | flow->dst.word[0] << 32)) |
	       (tp_load(&action->ports_be) ^ (u32)flow->word);
}

/* Gives the record's number and side, and the translation in `to`; or TP_NO_ENTRY. */
tp_inline u32 session_read_action(struct tp_ctx *ctx, const struct session_table *sessions,
				  const struct session_timeouts *timeouts, struct tp_flow *to)
{
	const struct tp_flow *flow = tp_flow(ctx);
	u64 stamp = session_stamp(ctx, timeouts, flow->protocol), way, tag, addresses;
	struct session_line *line = session_line_of(ctx, sessions, timeouts);
	struct session_action *action;

	if (!line)
		return TP_NO_ENTRY;
	/* A branch would be mispredicted, and only once the line has come. */
	way = session_action_differs(&line->way[0], flow);
	way |= -way;
	tp_opaque(way);
	action = &line->way[way >> 63];
	tag = tp_load_ordered(&action->tag);
	if (session_action_differs(action, flow))
		return TP_NO_ENTRY;
	addresses = tp_load(&action->to_addresses);
	to->src.word[0] = (u32)addresses;
	to->dst.word[0] = addresses >> 32;
	to->word = flow->word >> 32 << 32 | tp_load(&action->to_ports_be);
	if (tp_load_ordered(&action->tag) != tag || tag >> SESSION_STAMP_SHIFT != stamp ||
	    session_tag(ctx, sessions, stamp, session_entry_of(tag)) != tag)
		return TP_NO_ENTRY;
	return session_entry_of(tag);
}

/* Whether a way is being written, or has an action that still holds. */
tp_inline bool session_way_is_taken(struct tp_ctx *ctx, const struct session_table *sessions,
				    const struct session_timeouts *timeouts, u64 tag)
{
	u64 stamp = session_stamp(ctx, timeouts, tag >> SESSION_STAMP_SHIFT & 1 ? TP_TCP : TP_UDP);

	return tag == SESSION_WRITING ||
	       (tag >> SESSION_STAMP_SHIFT == stamp &&
		session_tag(ctx, sessions, stamp, session_entry_of(tag)) == tag);
}

/* Puts the packet's flow into its line. No other flow's action gives way, or they would take turns. */
tp_inline void session_put_action(struct tp_ctx *ctx, const struct session_table *sessions,
				  const struct session_timeouts *timeouts, u64 tag,
				  const struct tp_flow *to)
{
	struct session_line *line = session_line_of(ctx, sessions, timeouts);
	const struct tp_flow *flow = tp_flow(ctx);
	struct session_action *action;
	u64 old;

	if (!line)
		return;
	action = &line->way[0];
	old = tp_load(&action->tag);
	if (session_way_is_taken(ctx, sessions, timeouts, old)) {
		action = &line->way[1];
		old = tp_load(&action->tag);
		if (session_way_is_taken(ctx, sessions, timeouts, old))
			return;
	}
	if (tp_cas(&action->tag, old, SESSION_WRITING) != old)
		return;
	tp_store(&action->addresses, flow->src.word[0] | flow->dst.word[0] << 32);
	tp_store(&action->ports_be, flow->word);
	tp_store(&action->to_addresses, to->src.word[0] | to->dst.word[0] << 32);
	tp_store(&action->to_ports_be, to->word);
	tp_store_release(&action->tag, tag);
}
