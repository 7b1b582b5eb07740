/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * Connection tracking, for the balancer, NAT and the firewall.
 *
 * A function has a `struct session_work session` in its scratch, and declares SESSION_TABLE(name,
 * key). A packet's key is its flow if that is TCP or UDP, and session_key_of() in general.
 *
 *	find	session_prepare(), with the key
 *	ahead	session_prefetch()
 *	act	session_follow(); or session_begin(), then session_open()
 *		session_find_quoted(), for an ICMP error
 *
 * These leave the session in `hit`. A function that translates then calls session_translation()
 * and tp_rewrite(), or session_translate_error().
 */
#pragma once

#include <twinpath/quote.h>
#include <twinpath/rewrite.h>

#include "session_record.h"

#define SESSION_TOUCH_TRIES 3
#define SESSION_CONTENDED_TRIES 3

struct session_work {
	struct tp_place place;
	struct tp_hit hit;
	struct tp_flow other; /* the reverse key of a new session, or the key of a quoted packet */
	union {
		struct tp_insert insert;
		struct tp_headers quoted;
	};
};

/* Always a constant, so these calls are inlined. */
struct session_table {
	struct tp_table table;
	struct session_work *(*work)(struct tp_ctx *ctx);
	int (*insert)(struct tp_ctx *ctx, u64 unused);
	int (*remove)(struct tp_ctx *ctx, u64 unused);
};

/* `key` is session_key, or a quicker one of session_record.h that fits all of the table's records. */
#define SESSION_TABLE(name, key)                                                                 \
	TP_TABLE_ARRAYS(name);                                                                   \
	static const struct tp_table name##_table = TP_TABLE_IN(name, 2, NULL, key);             \
	tp_inline struct session_work *name##_work(struct tp_ctx *ctx)                           \
	{                                                                                        \
		return &tp_scratch(ctx)->session;                                                \
	}                                                                                        \
	tp_inline int name##_insert_body(struct tp_ctx *ctx, u64 unused)                         \
	{                                                                                        \
		return tp_table_insert(ctx, &name##_table, &name##_work(ctx)->insert);           \
	}                                                                                        \
	tp_inline int name##_remove_body(struct tp_ctx *ctx, u64 unused)                         \
	{                                                                                        \
		return tp_table_remove(ctx, &name##_table, &name##_work(ctx)->hit);              \
	}                                                                                        \
	TP_COLD(name##_insert, name##_insert_body);                                              \
	TP_COLD(name##_remove, name##_remove_body);                                              \
	static const struct session_table name = { TP_TABLE_IN(name, 2, NULL, key), name##_work, \
						   name##_insert, name##_remove }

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
	const struct tp_headers *headers = tp_headers(ctx);
	const u8 *flags;

	if (headers->flow.protocol != TP_TCP || headers->flags & TP_LATER_FRAGMENT)
		return 0;
	flags = tp_data(ctx, headers->l4 + offsetof(struct tp_tcp, flags), 1);
	return flags ? *flags : 0;
}

tp_inline bool session_is_closed(u32 state)
{
	return (state & SESSION_CLOSED) == SESSION_CLOSED;
}

/*
 * TCP is firm once the client acknowledges a reply, which a flood of SYNs never does. The rest is
 * with its first reply. A closed session is not, so that a full table gives it up.
 */
tp_inline u32 session_next_state(u32 state, u32 side, u8 protocol, u8 tcp_flags)
{
	if (protocol != TP_TCP)
		return side ? SESSION_ESTABLISHED : state;
	if (side)
		state |= SESSION_REPLIED;
	else if (state & SESSION_REPLIED && (tcp_flags & (TP_TCP_SYN | TP_TCP_ACK)) == TP_TCP_ACK)
		state |= SESSION_FIRM;
	if (tp_unlikely(tcp_flags & TP_TCP_FIN))
		state |= side ? SESSION_REVERSE_DONE : SESSION_FORWARD_DONE;
	if (tp_unlikely(tcp_flags & TP_TCP_RST))
		state |= SESSION_CLOSED;
	return session_is_closed(state) ? state & ~SESSION_FIRM : state;
}

tp_inline u32 session_timeout(const struct session_timeouts *timeouts, u32 state, u8 protocol)
{
	bool established = (state & SESSION_ESTABLISHED) == SESSION_ESTABLISHED;

	if (protocol == TP_TCP) {
		if (tp_likely(state == SESSION_ESTABLISHED))
			return timeouts->tcp;
		if (session_is_closed(state))
			return timeouts->tcp_closed;
		return established ? timeouts->tcp_half_closed : timeouts->tcp_opening;
	}
	if (tp_likely(protocol == TP_UDP))
		return established ? timeouts->udp : timeouts->udp_opening;
	if (protocol == TP_ICMPV4 || protocol == TP_ICMPV6)
		return timeouts->icmp;
	return established ? timeouts->other : timeouts->udp_opening;
}

/* One second is added, as `now` may be nearly over. */
tp_inline u32 session_expiry(const struct session_timeouts *timeouts, u32 state, u8 protocol,
			     u32 now)
{
	return now + 1 + session_timeout(timeouts, state, protocol);
}

tp_inline void session_prepare(struct tp_ctx *ctx, const struct session_table *sessions,
			       const struct tp_flow *key)
{
	struct tp_place *place = &sessions->work(ctx)->place;

	tp_table_place(ctx, &sessions->table, key, place);
	tp_table_prefetch_bucket(ctx, &sessions->table, place);
}

tp_inline void session_prefetch(struct tp_ctx *ctx, const struct session_table *sessions)
{
	tp_table_prefetch_record(ctx, &sessions->table, &sessions->work(ctx)->place);
}

/* Looks a key up that was not prepared, and changes nothing. */
tp_inline bool session_get(struct tp_ctx *ctx, const struct session_table *sessions,
			   const struct tp_flow *key, u32 now)
{
	struct session_work *work = sessions->work(ctx);

	tp_table_place(ctx, &sessions->table, key, &work->place);
	return tp_table_get(ctx, &sessions->table, key, &work->place, now, &work->hit);
}

/*
 * Notes a packet in the session in `hit`. Most packets change nothing, and so write nothing. If
 * this one did, `hit` has the new control word, and the result is the old one; else it is zero.
 */
tp_inline u64 session_touch(struct tp_ctx *ctx, const struct session_table *sessions,
			    const struct session_timeouts *timeouts, u8 tcp_flags, u32 now)
{
	struct tp_hit *hit = &sessions->work(ctx)->hit;

#pragma nounroll
	for (u32 i = 0; i < SESSION_TOUCH_TRIES; i++) {
		u8 protocol = tp_flow(ctx)->protocol;
		u64 old = hit->record.control;
		u32 state =
			session_next_state(tp_control_state(old), hit->side, protocol, tcp_flags);
		u32 expiry = session_expiry(timeouts, state, protocol, now);
		u32 low = tp_control(0, state, expiry);

		if (tp_likely(low == (u32)old))
			break;
		if (tp_table_touch(ctx, &sessions->table, hit, state, expiry)) {
			hit->record.control = old >> 32 << 32 | low;
			return old;
		}
		tp_barrier();
	}
	return 0;
}

/*
 * Finds the session of a packet whose key was prepared, and notes the packet in it. `before`, if
 * not NULL, gets what session_touch() gives.
 */
tp_inline bool session_follow(struct tp_ctx *ctx, const struct session_table *sessions,
			      const struct tp_flow *key, const struct session_timeouts *timeouts,
			      u64 *before)
{
	struct session_work *work = sessions->work(ctx);
	u8 tcp_flags;
	u64 old;
	u32 now;

	if (!tp_table_may_hold(ctx, &sessions->table, &work->place))
		return false;
	now = tp_now_seconds(ctx);
	if (!tp_table_get(ctx, &sessions->table, key, &work->place, now, &work->hit))
		return false;
	tcp_flags = session_tcp_flags(ctx);
	/* A SYN begins a new connection if this one is closed, or closing and the client's. */
	if (tp_unlikely((tcp_flags & (TP_TCP_SYN | TP_TCP_ACK)) == TP_TCP_SYN)) {
		u32 state = tp_control_state(work->hit.record.control);

		if (work->hit.side ? session_is_closed(state) : state & SESSION_CLOSED) {
			sessions->remove(ctx, 0);
			return false;
		}
	}
	/* With an identifier of zero, a request has the key of a reply. */
	if (key != tp_flow(ctx) && key->protocol == tp_icmp_protocol(key->family) &&
	    work->hit.side == tp_is_icmp_request(key->family, tp_flow(ctx)->icmp_type))
		return false;
	old = session_touch(ctx, sessions, timeouts, tcp_flags, now);
	if (before)
		*before = old;
	tp_barrier();
	return true;
}

/*
 * Drafts, in `insert.draft`, the session that a packet with `key` begins. The replies come from the
 * source of `other`, with its ports. `state` is zero, or SESSION_FIRM for a session that is never
 * to be evicted, or SESSION_REPLIED for one whose replies will not be seen.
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
 * Inserts the draft. `hit` then has the session after TP_INSERTED, and after TP_EXISTS that of the
 * lane which was quicker. After TP_CLASH, the caller may change the source port and try again.
 */
tp_inline enum tp_insert_result session_open(struct tp_ctx *ctx,
					     const struct session_table *sessions)
{
	struct session_work *work = sessions->work(ctx);
	int result = TP_CONTENDED;

#pragma nounroll
	for (u32 i = 0; i < SESSION_CONTENDED_TRIES && result == TP_CONTENDED; i++)
		result = sessions->insert(ctx, 0);
	if (result == TP_INSERTED) {
		work->hit.record = work->insert.draft;
		work->hit.index = work->insert.index;
		work->hit.side = 0;
	} else if (result == TP_EXISTS) {
		work->hit = work->insert.other;
	}
	return result;
}

/* The key that a packet which hit the session in `hit` is to have. */
tp_inline struct tp_flow session_translation(struct tp_ctx *ctx,
					     const struct session_table *sessions)
{
	const struct tp_hit *hit = &sessions->work(ctx)->hit;
	struct tp_flow other = tp_table_key(ctx, &sessions->table, &hit->record, !hit->side);

	return tp_flow_reverse(&other);
}

/*
 * Parses the quote of an ICMP error into `quoted`, and puts the key of the quoted packet's replies
 * into `other`. False if the error is not on its way to the sender of a packet that has a key.
 */
tp_inline bool session_parse_quote(struct tp_ctx *ctx, struct session_work *work)
{
	struct tp_flow key;

	if (!tp_parse_quote(ctx, &work->quoted) || !session_key_of(&work->quoted.flow, &key))
		return false;
	work->other = tp_flow_reverse(&key);
	tp_barrier();
	return true;
}

/*
 * Finds the session that an ICMP error is about. It neither renews nor ends it: RFC 5508, REQ-6.
 * Call it from TP_COLD.
 */
tp_inline bool session_find_quoted(struct tp_ctx *ctx, const struct session_table *sessions)
{
	struct session_work *work = sessions->work(ctx);

	return session_parse_quote(ctx, work) &&
	       session_get(ctx, sessions, &work->other, tp_now_seconds(ctx));
}

/* Then translates the error, quote and all. */
tp_inline void session_translate_error(struct tp_ctx *ctx, const struct session_table *sessions)
{
	struct session_work *work = sessions->work(ctx);

	tp_barrier();
	work->other = tp_table_key(ctx, &sessions->table, &work->hit.record, !work->hit.side);
	tp_barrier();
	tp_rewrite_icmp_error(ctx, &work->quoted, &work->other);
}
