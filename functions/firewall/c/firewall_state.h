/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* The connections behind `allow established`. All firewalls share one table of them. */
#pragma once

#include "conntrack/session_fast_path.h"

SESSION_TABLE(fw_connections, session_key_narrow, SESSION_BY_SERVICE_AND_HOST);
SESSION_TCP(fw_connections, false);

enum fw_flow_state {
	FW_UNTRACKED,
	FW_UNANSWERED, /* from the side that began it, before any reply */
	FW_ESTABLISHED,
};

tp_inline void fw_prepare_connection(struct tp_ctx *ctx)
{
	struct tp_flow key;

	if (session_key_of(tp_flow(ctx), &key))
		session_prepare(ctx, &fw_connections, &key);
	else
		tp_scratch(ctx)->session.place = (struct tp_place){ .bucket = ~0u };
}

tp_inline enum fw_flow_state fw_state_of(const struct tp_hit *hit)
{
	return hit->side || tp_control_state(hit->record.control) & SESSION_REPLIED ? FW_ESTABLISHED
										    : FW_UNANSWERED;
}

/* Notes a packet in its connection, if it has one. */
tp_inline int fw_follow_body(struct tp_ctx *ctx, u64 is_prepared)
{
	const struct tp_hit *hit = &tp_scratch(ctx)->session.hit;
	struct tp_flow *key = &tp_scratch(ctx)->session.other;

	if (!session_key_of(tp_flow(ctx), key))
		return FW_UNTRACKED;
	tp_barrier();
	if (!TP_PREFETCHES && !is_prepared)
		session_prepare(ctx, &fw_connections, key);
	if (!session_follow(ctx, &fw_connections, key, &tp_settings(ctx)->timeouts, NULL))
		return FW_UNTRACKED;
	return fw_state_of(hit);
}
TP_COLD(fw_follow, fw_follow_body);

/* Likewise, by the short cut if it can. */
tp_inline int fw_follow_fast(struct tp_ctx *ctx)
{
	const struct tp_hit *hit = &tp_scratch(ctx)->session.hit;
	struct session_fast local = {}, *fast;
	enum session_outcome outcome;

	if (tp_flow(ctx)->family != 4 || !session_has_ports(tp_flow(ctx)))
		return fw_follow(ctx, false);
	if (!TP_PREFETCHES)
		session_prepare(ctx, &fw_connections, tp_flow(ctx));
	fast = session_fast_room(ctx, &fw_connections, &local);
	outcome = session_follow_fast(ctx, &fw_connections, &tp_settings(ctx)->timeouts, TP_FOREVER,
				      false, false, fast);
	if (outcome != SESSION_FOLLOWED)
		return outcome == SESSION_ABSENT ? FW_UNTRACKED : fw_follow(ctx, true);
	if (tp_unlikely(fast->before))
		return fw_state_of(hit);
	return fast->flags & (TP_REPLY | TP_TRACKED) ? FW_ESTABLISHED : FW_UNANSWERED;
}

tp_inline int fw_is_related_body(struct tp_ctx *ctx, u64 unused)
{
	return session_find_quoted(ctx, &fw_connections);
}
TP_COLD(fw_is_related, fw_is_related_body);

/* The short cut takes no packet that `is_inner`, and there it would only use up the stack. */
tp_inline bool fw_is_established(struct tp_ctx *ctx, bool is_inner)
{
	if (tp_unlikely(tp_is_icmp_error(tp_flow(ctx))))
		return fw_is_related(ctx, 0) == true;
	return (is_inner ? fw_follow(ctx, false) : fw_follow_fast(ctx)) == FW_ESTABLISHED;
}

/* No answer comes to a reset or to the reply of a query, and none from a group's address. */
tp_inline bool fw_awaits_answer(struct tp_ctx *ctx)
{
	const struct tp_flow *flow = tp_flow(ctx);
	u8 first = flow->dst.word[0];

	if (flow->family == 4 ? first >= 224 : first == 0xff)
		return false;
	if (flow->protocol == tp_icmp_protocol(flow->family))
		return tp_is_icmp_request(flow->family, flow->icmp_type);
	return !(session_tcp_flags(ctx) & TP_TCP_RST);
}

/* Any packet can begin one, so that connections which are older than the table go on. */
tp_inline int fw_open_body(struct tp_ctx *ctx, u64 is_from_host)
{
	struct session_work *work = &tp_scratch(ctx)->session;
	enum tp_insert_result result;
	struct tp_flow key;

	if (!fw_awaits_answer(ctx) || !session_key_of(tp_flow(ctx), &key))
		return 0;
	work->other = tp_flow_reverse(&key);
	session_begin(ctx, &fw_connections, &key, &tp_settings(ctx)->timeouts, 0);
	result = session_open_for(ctx, &fw_connections, is_from_host);
	if (result == TP_INSERTED) {
		session_opened(ctx);
		tp_count(ctx, FW_TRACKED);
	} else if (result == TP_FULL || result == TP_CONTENDED) {
		tp_count(ctx, FW_NOT_TRACKED);
	}
	return 0;
}
TP_COLD(fw_open, fw_open_body);

/* For a packet that goes on its way. */
tp_inline void fw_track(struct tp_ctx *ctx, bool is_from_host)
{
	if (fw_follow(ctx, false) == FW_UNTRACKED)
		fw_open(ctx, is_from_host);
}
