/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* Sends packets on by Linux's routes, although no function rewrote them. */
#include <twinpath/function.h>

tp_inline enum tp_verdict router_act(struct tp_ctx *ctx)
{
	struct tp_headers *headers = tp_headers(ctx);
	const struct tp_flow *flow = &headers->flow;

	/* Only Linux knows what a router owes to options, and which VLANs this host is part of. */
	if (flow->family && !(headers->flags & TP_OPTIONS) &&
	    headers->l3 == sizeof(struct tp_eth) && tp_is_routable(&flow->src, flow->family) &&
	    tp_is_routable(&flow->dst, flow->family))
		headers->flags |= TP_ROUTE;
	return TP_NEXT;
}

TP_FUNCTION(.act = router_act);
