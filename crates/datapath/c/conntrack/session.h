/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * Connection tracking, for the balancer, NAT and the firewall.
 *
 * A function has a `struct session_work session` in its scratch, and declares SESSION_TABLE(name,
 * key, sharing). A packet's key is its flow if that is TCP or UDP, else session_key_of().
 *
 *	find	session_prepare(), with the key
 *	ahead	session_prefetch()
 *	act	session_follow(); or session_begin(), then session_open()
 *		session_find_quoted() of session_icmp.h, for an ICMP error
 *
 * It declares SESSION_TCP() for the table that its flows are in, and calls session_opened() after
 * it has opened one there.
 *
 * These leave the session in `hit`. A function that translates then calls session_translation()
 * and tp_rewrite(), or session_translate_error().
 */
#pragma once

#include <twinpath/rewrite.h>

#include "session_touch.h"

#define SESSION_CONTENDED_TRIES 3
/* As an expiry. Zero would say that the index no longer has the record. */
#define SESSION_LONG_AGO 1

/* Whether a flow is its own key. */
tp_inline bool session_has_ports(const struct tp_flow *flow)
{
	return flow->known && (flow->protocol == TP_TCP || flow->protocol == TP_UDP);
}

/*
 * False for what has no session: a frame that is not IP, a fragment with unknown ports, and ICMP
 * but for queries. A query's identifier stands for the port of the host that asks. A protocol
 * without ports is told by its addresses.
 */
tp_inline bool session_key_of(const struct tp_flow *flow, struct tp_flow *key)
{
	u8 protocol = flow->protocol, family = flow->family;
	u32 ports = flow->word;

	if (protocol == tp_icmp_protocol(family)) {
		if (!flow->known || !tp_is_icmp_query(family, flow->icmp_type))
			return false;
		if (tp_is_icmp_request(family, flow->icmp_type))
			ports >>= 16;
	} else if (!flow->known &&
		   (!family || protocol == TP_TCP || protocol == TP_UDP || protocol == TP_SCTP)) {
		return false;
	}
	*key = (struct tp_flow){ flow->src,
				 flow->dst,
				 { tp_flow_word(ports, protocol, family, 0, true) } };
	return true;
}

/* Zero for a packet without a TCP header. */
tp_inline u8 session_tcp_flags(struct tp_ctx *ctx)
{
	const struct tp_tcp *tcp =
		tp_flow(ctx)->protocol == TP_TCP ? tcp_header(ctx, tp_headers(ctx)) : NULL;

	return tcp ? tcp->flags : 0;
}

tp_inline void session_prefetch(struct tp_ctx *ctx, const struct session_table *sessions)
{
	struct session_work *work = sessions->work(ctx);
	const struct tp_tcp *tcp;

	work->aimed = tp_table_aim(ctx, &sessions->table, &work->place);
	if (tp_flow(ctx)->protocol != TP_TCP)
		return;
	tcp = tcp_header(ctx, tp_headers(ctx));
	if (tp_unlikely(!tcp))
		return;
	work->glance = tcp_glance(ctx, tcp);
	tp_prefetch(session_sequences_if(ctx, sessions, work->aimed >> 1, work->glance.signs));
}

/* Has the session in `hit` expire, and leaves its record for session_revive(). */
tp_inline void session_end(struct tp_ctx *ctx, const struct session_table *sessions)
{
	struct session_work *work = sessions->work(ctx);

	session_set(ctx, sessions, 0, SESSION_LONG_AGO);
	work->insert.index = work->hit.index;
}

/*
 * Finds the session of a packet whose key was prepared, and notes the packet in it. `before`, if
 * not NULL, gets what session_touch() gives; or SESSION_SUPERSEDED, with the ended session in `hit`.
 */
tp_inline bool session_follow(struct tp_ctx *ctx, const struct session_table *sessions,
			      const struct tp_flow *key, const struct session_timeouts *timeouts,
			      u64 *before)
{
	struct session_work *work = sessions->work(ctx);
	u64 old;
	u32 now;

	if (!tp_table_may_hold(ctx, &sessions->table, &work->place))
		return false;
	now = tp_now_seconds(ctx);
	if (!tp_table_get(ctx, &sessions->table, key, &work->place, now, &work->hit))
		return false;
	/* With an identifier of zero, a request has the key of a reply. */
	if (key != tp_flow(ctx) && key->protocol == tp_icmp_protocol(key->family) &&
	    work->hit.side == tp_is_icmp_request(key->family, tp_flow(ctx)->icmp_type))
		return false;
	if (tp_flow(ctx)->protocol == TP_TCP) {
		old = session_touch_tcp(ctx, sessions, timeouts, now);
		if (tp_unlikely(old == SESSION_SUPERSEDED)) {
			session_end(ctx, sessions);
			if (before)
				*before = old;
			return false;
		}
	} else {
		old = session_touch(ctx, sessions, timeouts, now);
	}
	if (before)
		*before = old;
	tp_barrier();
	if (session_has_lines(timeouts, tp_flow(ctx)->protocol) &&
	    session_is_plain(tp_headers(ctx)) &&
	    tp_control_state(work->hit.record.control) == SESSION_ESTABLISHED)
		session_write_line(ctx, work->hit.index << 1 | work->hit.side);
	tp_barrier();
	return true;
}

/*
 * Drafts, in `insert.draft`, the session that a packet with `key` begins. The replies come from the
 * source of `other`, with its ports. `state` is zero, or SESSION_REPLIED for one whose replies
 * will not be seen.
 */
tp_inline void session_begin(struct tp_ctx *ctx, const struct session_table *sessions,
			     const struct tp_flow *key, const struct session_timeouts *timeouts,
			     u32 state)
{
	struct session_work *work = sessions->work(ctx);
	u32 now = tp_now_seconds(ctx);

	state = session_next_state(state, 0, key->protocol, session_tcp_flags(ctx));
	session_draft(&work->insert.draft, key, &work->other, state,
		      session_expiry(timeouts, state, key->protocol, now));
	work->insert.now = now;
}

/*
 * A connection from the ports of one that has ended mostly has the same record. That then begins a
 * new life where it is. The index may be stale, as the record must prove to be such a one.
 */
tp_inline bool session_revive(struct tp_ctx *ctx, const struct session_table *sessions)
{
	struct session_work *work = sessions->work(ctx);
	struct tp_record *record = sessions->table.record(ctx, work->insert.index);
	const struct tp_record *draft = &work->insert.draft;
	u64 control, differences;

	if (!record)
		return false;
	control = tp_load_ordered(&record->control);
	differences = (control ^ tp_control(tp_control_kind(draft->control), 0, SESSION_LONG_AGO)) %
		      TP_GENERATION;
	if (differences)
		return false;
#pragma unroll
	for (u32 i = 0; i < TP_RECORD_WORDS; i++)
		differences |= tp_load(&record->word[i]) ^ draft->word[i];
	return !differences &&
	       tp_cas(&record->control, control,
		      (tp_control_generation(control) + TP_GENERATION) | draft->control) == control;
}

/*
 * Inserts the draft. `hit` then has the session after TP_INSERTED, and after TP_EXISTS that of the
 * CPU slot which was quicker. After TP_CLASH, the caller may change the source port and try again.
 */
tp_inline enum tp_insert_result
session_open_for(struct tp_ctx *ctx, const struct session_table *sessions, bool for_host)
{
	struct session_work *work = sessions->work(ctx);
	int result = TP_CONTENDED;

	if (sessions->pick && tp_flow(ctx)->protocol == TP_TCP && session_revive(ctx, sessions))
		result = TP_INSERTED;
#pragma nounroll
	for (u32 i = 0; i < SESSION_CONTENDED_TRIES && result == TP_CONTENDED; i++) {
		if (sessions->pick && sessions->pick(ctx, for_host) != true)
			return TP_FULL;
		if (sessions->pick && tp_flow(ctx)->protocol == TP_TCP)
			tp_fetch_early(session_sequences(ctx, sessions, work->insert.other.index));
		if (!sessions->pick || sessions->claim(ctx, 0) == true)
			result = sessions->insert(ctx, 0);
	}
	if (result == TP_INSERTED) {
		work->hit.record = work->insert.draft;
		work->hit.index = work->insert.index;
		work->hit.side = 0;
	} else if (result == TP_EXISTS) {
		work->hit = work->insert.other;
	}
	return result;
}

/* For a flow that is not the host's own. */
tp_inline enum tp_insert_result session_open(struct tp_ctx *ctx,
					     const struct session_table *sessions)
{
	return session_open_for(ctx, sessions, false);
}

/* For the packet that has just inserted the session in `hit`. */
tp_inline void session_opened(struct tp_ctx *ctx)
{
	if (tp_flow(ctx)->protocol == TP_TCP)
		session_check_tcp(ctx, true);
}

/* The key that a packet which hit the session in `hit` is to have. */
tp_inline struct tp_flow session_translation(struct tp_ctx *ctx,
					     const struct session_table *sessions)
{
	const struct tp_hit *hit = &sessions->work(ctx)->hit;
	struct tp_flow other = tp_table_key(ctx, &sessions->table, &hit->record, !hit->side);

	return tp_flow_reverse(&other);
}
