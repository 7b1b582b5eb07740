/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * Takes a fragment that has come before its first, which has the ports, out of its chain. The
 * process runs it through the chain later, so that no function need know of the order.
 */
#pragma once

#include <twinpath/punt.h>

#include "ingress.h"

TP_PUNT_RING(tp_early);
/* By port: the second until which somebody takes its fragments from the ring. */
TP_ARRAY(tp_early_leases, u64);

tp_inline bool tp_lacks_its_first(struct tp_ctx *ctx)
{
	return tp_unlikely(tp_headers(ctx)->flags & TP_LATER_FRAGMENT) && !tp_flow(ctx)->known;
}

/* Whether a first fragment could tell anything. Behind IPv6 options there may be any protocol. */
tp_inline bool tp_may_have_ports(const struct tp_flow *flow)
{
	u8 protocol = flow->protocol;

	return protocol == TP_TCP || protocol == TP_UDP || protocol == TP_SCTP ||
	       protocol == tp_icmp_protocol(flow->family) ||
	       (flow->family == 6 && protocol == TP_DEST_OPTIONS);
}

/* Gives 1 if the ring has the frame. Its note says how to find the first's record. */
tp_inline int tp_hold_body(struct tp_ctx *ctx, u64 unused)
{
	const struct tp_headers *headers = tp_headers(ctx);
	u64 note[2], *lease;

	if (!(tp_stage(ctx)->flags & TP_STAGE_HOLDS) || !tp_may_have_ports(&headers->flow))
		return false;
	lease = tp_early_leases_at(ctx, tp_stage(ctx)->port);
	if (!lease || tp_load(lease) <= tp_now_seconds(ctx))
		return false;
	note[0] = tp_fragment_word(headers, false);
	note[1] = headers->l3;
	return tp_punt(ctx, &tp_early_writer, note, 0, headers->end);
}
TP_COLD(tp_hold, tp_hold_body);
