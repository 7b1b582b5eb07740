/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * A translated connection in one record of a table, found from either direction.
 *
 * Side 0 is a packet from the client to the service, and side 1 one from the backend to the
 * client. A packet of either side is translated into the reply of the other.
 */
#pragma once

#include <twinpath/table.h>

#include "session_layout.h"

#define SESSION_HALF_OPEN_SECONDS 30
#define SESSION_HALF_CLOSED_SECONDS 240 /* RFC 5382, REQ-5 */
#define SESSION_CLOSED_SECONDS 10
#define SESSION_TOUCH_TRIES 3

#define SESSION_CLOSED (SESSION_FORWARD_DONE | SESSION_REVERSE_DONE)

/* The words of a record. Its kind is the protocol, and SESSION_IPV6. */
enum {
	SESSION_CLIENT = 0,
	SESSION_SERVICE = 2,
	SESSION_BACKEND = 4,
	SESSION_PORTS = 6
};
#define SESSION_IPV6 0x200

tp_inline struct tp_flow session_key(const struct tp_record *record, u32 side)
{
	const u64 *word = record->word;
	u32 kind = tp_control_kind(record->control);
	/* The protocol and the family, 4 or 6, are already side by side. */
	u64 rest = (u64)kind << 32 | tp_flow_word(0, 0, 4, 0, true);

	if (side)
		return (struct tp_flow){ { { word[SESSION_BACKEND], word[SESSION_BACKEND + 1] } },
					 { { word[SESSION_CLIENT], word[SESSION_CLIENT + 1] } },
					 { rest | word[SESSION_PORTS] >> 32 } };
	return (struct tp_flow){ { { word[SESSION_CLIENT], word[SESSION_CLIENT + 1] } },
				 { { word[SESSION_SERVICE], word[SESSION_SERVICE + 1] } },
				 { rest | (u32)word[SESSION_PORTS] } };
}

tp_inline void session_draft(struct tp_record *draft, const struct tp_flow *forward,
			     const struct tp_flow *reverse, u32 state, u32 expiry)
{
	u32 kind = forward->protocol | (forward->family == 6 ? SESSION_IPV6 : 0);

	__builtin_memcpy(&draft->word[SESSION_CLIENT], &forward->src, sizeof(forward->src));
	__builtin_memcpy(&draft->word[SESSION_SERVICE], &forward->dst, sizeof(forward->dst));
	__builtin_memcpy(&draft->word[SESSION_BACKEND], &reverse->src, sizeof(reverse->src));
	draft->word[SESSION_PORTS] = (u32)forward->word | reverse->word << 32;
	draft->control = tp_control(kind, state, expiry);
}

/* The flow that a packet which hit a session is to become. */
tp_inline struct tp_flow session_translation(const struct tp_hit *hit)
{
	struct tp_flow other = session_key(&hit->record, !hit->side);

	return tp_flow_reverse(&other);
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

/*
 * TCP is established once the client acknowledges a reply, which a flood of SYNs never does. UDP
 * is with its first reply. A closed session is not, so that a full table gives it up.
 */
tp_inline u32 session_next_state(u32 state, u32 side, u8 protocol, u8 tcp_flags)
{
	if (protocol != TP_TCP)
		return side ? SESSION_REPLIED | SESSION_ESTABLISHED : state;
	if (side)
		state |= SESSION_REPLIED;
	else if (state & SESSION_REPLIED && (tcp_flags & (TP_TCP_SYN | TP_TCP_ACK)) == TP_TCP_ACK)
		state |= SESSION_ESTABLISHED;
	if (tp_unlikely(tcp_flags & TP_TCP_FIN))
		state |= side ? SESSION_REVERSE_DONE : SESSION_FORWARD_DONE;
	if (tp_unlikely(tcp_flags & TP_TCP_RST))
		state |= SESSION_CLOSED;
	return (state & SESSION_CLOSED) == SESSION_CLOSED ? state & ~SESSION_ESTABLISHED : state;
}

/* One second is added, as `now` may be nearly over. */
tp_inline u32 session_expiry(const struct session_timeouts *timeouts, u32 state, u8 protocol,
			     u32 now)
{
	u32 idle = protocol == TP_TCP ? timeouts->tcp : timeouts->udp, most;

	if (tp_likely((state & (SESSION_ESTABLISHED | SESSION_CLOSED)) == SESSION_ESTABLISHED))
		return now + 1 + idle;
	if ((state & SESSION_CLOSED) == SESSION_CLOSED)
		most = SESSION_CLOSED_SECONDS;
	else if (state & SESSION_ESTABLISHED)
		most = SESSION_HALF_CLOSED_SECONDS;
	else
		most = SESSION_HALF_OPEN_SECONDS;
	return now + 1 + (idle < most ? idle : most);
}

/* Notes a packet in its session. Most packets change nothing, and so write nothing. */
tp_inline void session_touch(struct tp_ctx *ctx, const struct tp_table *table,
			     const struct session_timeouts *timeouts, struct tp_hit *hit,
			     u8 tcp_flags, u32 now)
{
#pragma nounroll
	for (u32 i = 0; i < SESSION_TOUCH_TRIES; i++) {
		u8 protocol = tp_flow(ctx)->protocol;
		u32 state = session_next_state(tp_control_state(hit->record.control), hit->side,
					       protocol, tcp_flags);

		if (tp_table_touch(ctx, table, hit, state,
				   session_expiry(timeouts, state, protocol, now)))
			return;
		tp_barrier();
	}
}
