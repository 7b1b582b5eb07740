/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * Netfilter's conntrack must see the end of a connection that it knows. Else its entry would stay
 * for days, and take a new connection with the same ports past rules that have come meanwhile.
 */
#pragma once

#include <twinpath/address_filter.h>

#include "host_conntrack_layout.h"

TP_ARRAY(host_conntrack, struct host_conntrack);

/* Linux sees the old source and the new destination. */
tp_inline int conntrack_may_know_body(struct tp_ctx *ctx, u64 unused)
{
	const struct host_conntrack *known = host_conntrack_at(ctx, 0);
	const struct tp_headers *headers = tp_headers(ctx);
	u32 source = headers->flags & TP_REWRITTEN ? tp_fold_address(&ctx->packet->arrived.src)
						   : tp_fold_address(&headers->flow.src);

	return known && !(headers->flags & (TP_LATER_FRAGMENT | TP_VIA)) &&
	       tp_filter_may_hold(&known->pairs, source ^ tp_fold_address(&headers->flow.dst));
}
TP_COLD(conntrack_may_know, conntrack_may_know_body);

/* Whether it is a segment with one of the flags in `closing`, maybe of such a connection. */
tp_inline bool conntrack_must_see(struct tp_ctx *ctx, u8 closing)
{
	const struct host_conntrack *known;
	const struct tp_tcp *tcp;

	if (tp_flow(ctx)->protocol != TP_TCP)
		return false;
	known = host_conntrack_at(ctx, 0);
	if (tp_likely(!known || !tp_load(&known->has_any)))
		return false;
	tcp = tp_data(ctx, tp_headers(ctx)->l4, sizeof(*tcp));
	return tcp && tcp->flags & closing && conntrack_may_know(ctx, 0) == true;
}
