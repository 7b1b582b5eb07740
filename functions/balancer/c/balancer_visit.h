/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * A visit: a client goes to a backend's own address. If it reaches that backend through a service
 * from the same port, neither the backend nor its replies could tell the two apart. So the flow that
 * comes second is shown to the backend with another client port.
 *
 * A visit that comes second gets a session for that, whose service is the backend. One that comes
 * first passes as it is, and leaves only a mark for a new session to find.
 */
#pragma once

#include "balancer_dsr.h"

/*
 * By the hash of a visit's replies: a tag, above the second at which the mark ends. A later one takes
 * the place of an earlier, which its next packet renews. The first has the last end of all.
 */
TP_ARRAY(visits, u64);
TP_ARRAY(backend_filters, struct tp_address_filter);

/* Spares the call to what cannot be one. */
tp_inline bool may_be_visit(struct tp_ctx *ctx)
{
	const struct tp_address_filter *filter;

	if (!(tp_settings(ctx)->flags & BALANCER_DNAT))
		return false;
	filter = backend_filters_at(ctx, BALANCER_DNAT_BACKENDS);
	return filter && tp_filter_may_hold(filter, tp_fold_address(&tp_flow(ctx)->dst));
}

/*
 * Under `snat` and direct return the backend can tell a visit from a service's flow. But where Linux
 * forwards, it sees the same addresses and ports for both.
 */
tp_inline void mark_lookalike(struct tp_ctx *ctx)
{
	const struct tp_flow *flow = tp_flow(ctx);
	const struct tp_address_filter *filter;

	if (!uses(ctx, BALANCER_SNAT | BALANCER_DSR))
		return;
	filter = backend_filters_at(ctx, BALANCER_OTHER_BACKENDS);
	if (filter && (tp_filter_may_hold(filter, tp_fold_address(&flow->dst)) ||
		       tp_filter_may_hold(filter, tp_fold_address(&flow->src))))
		tp_headers(ctx)->flags |= TP_LOOKALIKE;
}

/* The mark of the visit whose replies are `other`, and its tag. */
tp_inline u64 *visit_mark(struct tp_ctx *ctx, u64 *tag)
{
	u64 hash = tp_hash_flow(&tp_settings(ctx)->visit_seed, &tp_scratch(ctx)->session.other);

	*tag = hash << 32;
	return visits_at(ctx, 1 + tp_hash_range(hash, BALANCER_VISITS));
}

tp_inline void mark_visit(struct tp_ctx *ctx)
{
	u32 state = session_tcp_flags(ctx) & TP_TCP_RST ? SESSION_CLOSED : SESSION_ESTABLISHED;
	u32 end = session_expiry(&tp_settings(ctx)->timeouts, state, tp_flow(ctx)->protocol,
				 tp_now_seconds(ctx));
	u64 tag, *mark = visit_mark(ctx, &tag), *last = visits_at(ctx, 0);

	if (!mark || !last || tp_load(mark) == (tag | end))
		return;
	tp_store(mark, tag | end);
	if (tp_load(last) < end)
		tp_store(last, end);
}

/* After session_begin(): whether a visit has the key that the draft's replies would have. */
tp_inline bool is_visiting(struct tp_ctx *ctx)
{
	struct session_work *work = &tp_scratch(ctx)->session;
	u64 tag, *mark = visits_at(ctx, 0), found;

	if (tp_likely(!mark || tp_load(mark) <= work->insert.now))
		return false;
	work->other.dst = tp_flow(ctx)->src;
	work->other.word |= tp_flow(ctx)->word >> 32 << 32;
	mark = visit_mark(ctx, &tag);
	found = mark ? tp_load(mark) ^ tag : 0;
	return !(found >> 32) && found > work->insert.now;
}

/* Gives 1 if the packet begins one that comes second, and a session has been drafted for it. */
tp_inline int follow_visit_body(struct tp_ctx *ctx, u64 unused)
{
	struct scratch *s = tp_scratch(ctx);
	const struct tp_hit *rival = &s->session.hit;

	s->session.other = tp_flow_reverse(tp_flow(ctx));
	if ((tp_flow(ctx)->protocol == TP_TCP &&
	     (session_tcp_flags(ctx) & (TCP_CONTROLS | TP_TCP_ACK)) != TP_TCP_SYN) ||
	    look_up(ctx, 0) != true) {
		mark_visit(ctx);
		return false;
	}
	if (!rival->side || is_direct(ctx, &rival->record) ||
	    tp_control_kind(rival->record.control) & SESSION_OWN_SOURCE)
		return false;
	s->hash = s->session.place.tag;
	s->cap = 0;
	session_begin(ctx, &sessions, tp_flow(ctx), &tp_settings(ctx)->timeouts, 0);
	return true;
}
TP_COLD(follow_visit, follow_visit_body);
