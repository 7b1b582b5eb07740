/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* Swaps a frame's MAC addresses: the least work that touches a packet. */
#include <twinpath/function.h>

#include "macswap_layout.h"

enum {
	MACSWAP_DROPPED
};

TP_SETTINGS(struct macswap_settings);
TP_COUNTERS([MACSWAP_DROPPED] = TP_DROPS("action"));

tp_inline enum tp_verdict macswap_act(struct tp_ctx *ctx)
{
	struct tp_eth *eth = tp_data(ctx, 0, sizeof(*eth));
	struct tp_mac dst;

	/* Linux would take a swapped frame for another host's. */
	if (!eth || tp_settings(ctx)->verdict == TP_NEXT)
		return TP_NEXT;
	dst = eth->dst;
	eth->dst = eth->src;
	eth->src = dst;
	return tp_settings(ctx)->verdict == TP_DROP ? tp_drop(ctx, MACSWAP_DROPPED) : TP_BOUNCE;
}

TP_FUNCTION(.act = macswap_act);
