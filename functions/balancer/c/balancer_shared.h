/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * Services that other nodes balance too. A reply may come here for a connection that began
 * elsewhere. Its source says which service it is of, so it needs no session, and opens none.
 *
 * For that, `services` has two further kinds of entries, whose keys no request can have:
 *
 *	a backend	its port as the source port; `first_backend` has its service's address
 *	the host	no protocol; its own connections to the backends are no service's
 */
#pragma once

#include "balancer_state.h"

/* Gives 1 if the packet was such a reply. */
tp_inline int translate_stray_reply_body(struct tp_ctx *ctx, u64 unused)
{
	struct tp_flow *key = &tp_scratch(ctx)->session.other;
	const struct tp_flow *flow = tp_flow(ctx);
	const struct balancer_backend *service;
	const struct balancer_service *entry;

	if (!uses(ctx, BALANCER_SHARED))
		return false;
	*key = (struct tp_flow){ .dst = flow->src, .word = flow->word & ~0xffff0000ull };
	entry = find_entry(ctx, key);
	service = entry ? backends_at(ctx, entry->first_backend) : NULL;
	if (!service)
		return false;
	*key = (struct tp_flow){ .dst = flow->dst,
				 .word = tp_flow_word(0, 0, flow->family, 0, true) };
	if (find_entry(ctx, key))
		return false;
	*key = (struct tp_flow){ .src = service->address,
				 .dst = flow->dst,
				 .word = flow->word >> 16 << 16 | service->port_be };
	tp_barrier();
	tp_rewrite(ctx, key);
	tp_count(ctx, STRAY_REPLIES);
	return true;
}
TP_COLD(translate_stray_reply, translate_stray_reply_body);
