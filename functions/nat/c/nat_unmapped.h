/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * Protocols such as GRE, ESP and SCTP, of which NAT changes only the address. A flow has a session
 * and no mapping, so a peer can have one such flow with each outside address.
 *
 * That flow may be the host's own. It then has a session that translates nothing, or an inside host
 * could have the peer's packets for the host sent to itself.
 */
#pragma once

#include "nat_state.h"

#define NAT_DCCP 33
#define NAT_UDP_LITE 136

tp_inline bool nat_maps(u8 protocol)
{
	return protocol == TP_TCP || protocol == TP_UDP || protocol == TP_ICMPV4;
}

/* These have the addresses in a checksum of their own, or stay on their link. */
tp_inline bool nat_would_break(u8 protocol)
{
	return protocol == TP_AH || protocol == NAT_DCCP || protocol == NAT_UDP_LITE ||
	       protocol == TP_ICMPV6 || protocol == TP_IGMP;
}

tp_inline bool nat_is_hosts_own(const struct tp_record *session)
{
	return session->word[SESSION_CLIENT] == session->word[SESSION_SOURCE];
}

/* For a packet that the host sends from an address of the pool. It ousts any inside host's flow. */
tp_inline int nat_claim_body(struct tp_ctx *ctx, u64 unused)
{
	const struct session_timeouts *timeouts = &tp_settings(ctx)->timeouts;
	struct scratch *s = tp_scratch(ctx);
	struct session_work *work = &s->session;

	if (!session_key_of(tp_flow(ctx), &s->key))
		return 0;
	s->now = tp_now_seconds(ctx);
	work->other = tp_flow_reverse(&s->key);
	if (nat_find_session(ctx)) {
		if (nat_is_hosts_own(&work->hit.record))
			return tp_table_touch(ctx, &sessions.table, &work->hit, SESSION_ESTABLISHED,
					      session_expiry(timeouts, SESSION_ESTABLISHED,
							     s->key.protocol, s->now));
		sessions.remove(ctx, 0);
	}
	nat_draft(ctx, &s->key, s->key.src.word[0], s->key.sport_be, SESSION_ESTABLISHED,
		  session_expiry(timeouts, SESSION_ESTABLISHED, s->key.protocol, s->now));
	return session_open(ctx, &sessions);
}
TP_COLD(nat_claim, nat_claim_body);
