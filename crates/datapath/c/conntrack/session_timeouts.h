/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* The states that a session goes through, and how long it lasts in each. */
#pragma once

#include "session_room.h"
#include "session_tcp.h"

/*
 * TCP is assured once the client acknowledges a reply, which a flood of SYNs never does. The rest
 * is with any packet after its first reply, so one question and its answer are not. Nor is a closed
 * session, so that a full table gives it up.
 */
tp_inline u32 session_next_state(u32 state, u32 side, u8 protocol, u8 tcp_flags)
{
	if (protocol != TP_TCP)
		return state & SESSION_REPLIED ? SESSION_ESTABLISHED
					       : state | (side ? SESSION_REPLIED : 0);
	return tcp_next_state(state, side, tcp_flags);
}

tp_inline u32 session_timeout(const struct session_timeouts *timeouts, u32 state, u8 protocol)
{
	bool established = session_is_established(state);

	if (protocol == TP_TCP) {
		if (tp_likely(state == SESSION_ESTABLISHED))
			return timeouts->tcp;
		if (session_is_closed(state))
			return timeouts->tcp_closed;
		return established ? timeouts->tcp_half_closed : timeouts->tcp_opening;
	}
	if (tp_likely(protocol == TP_UDP))
		return state & SESSION_REPLIED ? timeouts->udp : timeouts->udp_opening;
	if (protocol == TP_ICMPV4 || protocol == TP_ICMPV6)
		return timeouts->icmp;
	return state & SESSION_REPLIED ? timeouts->other : timeouts->udp_opening;
}

tp_inline u32 session_grain(const struct session_timeouts *timeouts, u32 state, u8 protocol)
{
	if (state != SESSION_ESTABLISHED)
		return 0;
	return protocol == TP_TCP   ? timeouts->tcp_grain
	       : protocol == TP_UDP ? timeouts->udp_grain
				    : 0;
}

/* One second is added, as `now` may be nearly over. */
tp_inline u32 session_expiry(const struct session_timeouts *timeouts, u32 state, u8 protocol,
			     u32 now)
{
	return (now + 1 + session_timeout(timeouts, state, protocol)) |
	       session_grain(timeouts, state, protocol);
}

/* One that is closed counts as old at once. */
tp_inline u32 session_age(const struct session_timeouts *timeouts, u64 control, u32 now)
{
	u32 state = tp_control_state(control), expiry = tp_control_expiry(control);
	u32 renewed = session_expiry(timeouts, state, session_protocol(control), now);

	return (renewed > expiry ? renewed - expiry : 0) +
	       (session_is_closed(state) ? SESSION_OLD_SECONDS : 0);
}
